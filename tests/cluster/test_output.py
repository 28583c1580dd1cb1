import io
import sys
import threading

import pytest

import actorlite as al
from actorlite._cluster.node import printing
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
