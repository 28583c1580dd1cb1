import io
import sys
import threading

import actorlite as al
from actorlite._cluster import output
from cast import Worker
from support import eventually


async def test_a_blocked_stdout_holds_up_no_actor_and_what_is_dropped_is_counted(
    runtime, monkeypatch, capsys
):
    class Stalled(io.StringIO):
        def write(self, text):
            unblocked.wait()
            return super().write(text)

    unblocked, stdout = threading.Event(), Stalled()
    monkeypatch.setattr(output, "BACKLOG", 1000)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", stdout)
        actor = await al.spawn(Worker)
        await al.call(actor, lambda _: print("a line\n" * 200_000, end=""))
        unblocked.set()
        await al.stop(actor)
    notes = await eventually(lambda: capsys.readouterr().err)
    dropped = sum(int(note.split()[1].replace(",", "")) for note in notes.splitlines())
    assert dropped and dropped + stdout.getvalue().count("a line\n") == 200_000
