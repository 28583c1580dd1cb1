import io
import itertools
import re
import sys
import threading

import pexpect
import pytest
from hypothesis import given
from hypothesis import strategies as st

import actorlite as al
from actorlite._cluster.node import output, printing
from cast import Worker
from support import eventually, run_script


async def test_a_blocked_stdout_holds_up_no_actor_and_what_is_dropped_is_counted(
    runtime, monkeypatch, capsys
):
    class Stalled(io.StringIO):
        def write(self, text):
            unblocked.wait()
            return super().write(text)

    unblocked, stdout = threading.Event(), Stalled()
    monkeypatch.setattr(printing, "BACKLOG", 1000)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stdout)
        actor = await al.spawn(Worker)
        await al.call(actor, lambda _: print("a line\n" * 200_000, end=""))
        unblocked.set()
        await al.stop(actor)
    notes = await eventually(lambda: capsys.readouterr().err)
    dropped = sum(int(note.split()[1].replace(",", "")) for note in notes.splitlines())
    assert dropped and dropped + stdout.getvalue().count("a line\n") == 200_000


def speak(_):
    import ctypes
    import os

    ctypes.CDLL(None).printf(b"from C\n")
    os.write(2, b"\xff raw\r\nbar 1%\rbar 2%\n")
    os.system("echo from a child")


async def test_output_is_captured_at_the_descriptors_and_a_name_stays_on_one_line(runtime, capsys):
    actor = await al.options(name="a\nb\x1b[2J\0").spawn(Worker)
    prefix = rf"(a\nb\x1b[2J\x00 pid={await actor.pid()}) "
    await al.call(actor, speak)
    await al.stop(actor)
    out, err = (text.splitlines() for text in capsys.readouterr())
    assert out == [f"{prefix}from C", f"{prefix}from a child"]
    assert err == [f"{prefix}{line}" for line in ("\ufffd raw", "bar 1%", "bar 2%")]


@pytest.mark.parametrize("logs", ["off", " File\n"])
async def test_output_can_go_to_a_file_or_nowhere_and_still_explains_a_crash(
    runtime, capsys, tmp_path, monkeypatch, logs
):
    monkeypatch.chdir(tmp_path)
    actor = await al.options(logs=logs, name="../../up $(x)").spawn(Worker)
    await al.call(actor, lambda _: print("filler\n" * 100_000))
    await al.call(actor, speak)
    with pytest.raises(al.ActorDiedError, match="from a child"):
        await actor.crash()
    assert tuple(capsys.readouterr()) == ("", "")
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert [(f.parent.name, f.name[:5], b"from C\n" in f.read_bytes()) for f in files] == (
        [] if logs == "off" else [("actorlite-logs", "up-x-", True)]
    )


async def test_a_log_folder_that_cannot_be_made_is_an_error(runtime):
    options = al.options(logs="file", env={"ACTORLITE_LOG_DIR": "/proc/nowhere"})
    with pytest.raises(al.ActorDiedError, match="/proc/nowhere"):
        await options.spawn(Worker)


def test_a_flood_with_no_line_break_does_not_exhaust_the_driver(tmp_path):
    source = """
        import os, resource, sys, actorlite as al

        class Loud:
            def shout(self):
                for _ in range(1000):
                    os.write(1, b"x" * 1_000_000)

        report, sys.stdout = sys.stdout, open(os.devnull, "w")
        sys.stderr = sys.stdout
        with al.start():
            al.spawn(Loud).result().shout().result()
        print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0], file=report)
    """
    assert int(run_script(tmp_path, source)) < 100_000  # KiB


def screen(text):
    """Return the lines that a terminal would be left with."""
    lines, row, column = [""], 0, 0
    for part in re.findall(r"\x1b\[\??\d*\w|[^\x1b]", text):
        if part == "\n":
            row, column = row + 1, 0
            lines += [""] * (row == len(lines))
        elif part == "\r":
            column = 0
        elif part == "\x1b[A":
            row -= 1
        elif part == "\x1b[K":
            lines[row] = lines[row][:column]
        elif len(part) == 1:
            lines[row] = lines[row][:column].ljust(column) + part + lines[row][column + 1 :]
            column += 1
    return [re.sub(r" pid=\d+|\|.*\|| \[.*", "", line).rstrip() for line in lines if line.strip()]


def test_a_progress_bar_is_redrawn_in_place_on_a_terminal(tmp_path):
    (tmp_path / "script.py").write_text("""if True:
        import tqdm, actorlite as al

        class Trainer:
            def begin(self):
                self.bar = tqdm.tqdm(total=20, desc="epochs", mininterval=0)
                self.bar.update(7)

            def finish(self):
                for _ in range(13):
                    list(tqdm.trange(5, desc="inner", leave=False, mininterval=0))
                    self.bar.update()
                self.bar.close()

        with al.start():
            trainer, other = al.spawn(Trainer).result(), al.options(name="B").spawn(Trainer).result()
            trainer.begin()
            input()
            al.call(other, lambda _: print("a line")), al.stop(other).result()
            trainer.finish().result()
    """)
    options = {"cwd": tmp_path, "encoding": "utf-8", "echo": False}
    with pexpect.spawn(sys.executable, ["script.py"], **options) as child:
        child.logfile_read = io.StringIO()
        child.expect("7/20")  # with nothing written after it
        child.sendline()
        child.expect(pexpect.EOF)
    assert screen(child.logfile_read.getvalue()) == [
        "(Trainer) epochs:  35% 7/20",
        "(B) a line",
        "(Trainer) epochs: 100% 20/20",
    ]


@given(st.lists(st.sampled_from(["a", "é", "\r", "\n", "\r\n"])), st.data())
def test_however_output_is_cut_each_line_shows_its_text_after_one_prefix(parts, data):
    raw, prefixer = "".join(parts).encode(), output.Prefixer("> ")
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, len(raw))))), len(raw)]
    text = "".join(prefixer.feed(raw[start:stop]) for start, stop in itertools.pairwise(cuts))
    shown = [line for line in screen(text + prefixer.feed(b"", is_last=True)) if line != ">"]
    assert shown == [f"> {line}" for line in screen(raw.decode())]
