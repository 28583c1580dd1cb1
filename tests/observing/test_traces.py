"""Timelines of a whole runtime."""

import asyncio
import collections
import itertools
import json
import os

import pytest

import actorlite as al
from actorlite._core import timeline
from cast import LARGE, Worker
from support import eventually, has_noted, run_script

ODD = 'a"b/c\nd</script>\\ 日本'


def load(path):
    """The events, and the slices as (process, kind, name)."""
    events = json.loads(path.read_text())["traceEvents"]
    titles = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    slices = [e for e in events if e["ph"] == "X"]
    named = ((titles[e["pid"]].partition(" (pid")[0], e["cat"], e["name"]) for e in slices)
    return events, collections.Counter(named)


async def test_a_trace_has_the_calls_waits_and_transfers_of_every_process(runtime, tmp_path):
    early = await al.options(name=ODD).spawn(Worker)
    await early.echo("before")
    async with al.trace(tmp_path / "trace.json"):
        late = await al.spawn(Worker)
        gated = [late.after("gate") for _ in range(5)]
        assert await late.total(early.array()) == LARGE
        late.open("gate")
        await asyncio.gather(*gated)
        await al.stop(late)
        hanging = early.hang()
        await has_noted(early, "hang began")
    await early.echo("after")
    await al.cancel(hanging)
    events, slices = load(tmp_path / "trace.json")
    assert not [name for _, _, name in slices if "echo" in name] and not timeline.on
    assert slices["The driver", "call", "Worker.after"] == slices["Worker", "run", "after"] == 5
    assert slices["The driver", "wait", "Worker.total"] == slices[ODD, "run", "array"] == 1
    assert slices["Worker", "run", "__init__"] == slices[ODD, "run", "hang"] == 1
    (transfer,) = [e for e in events if e.get("cat") == "transfer"]
    assert (transfer["name"], transfer["args"]["bytes"]) == ("shm", 4 * LARGE)
    starts, ends = ({e["id"]: e["ts"] for e in events if e["ph"] == ph} for ph in "sf")
    assert starts.keys() == ends.keys() and all(starts[id] < ends[id] for id in starts)
    by_track = sorted((e["tid"], e["ts"], e["dur"]) for e in events if e["ph"] == "X")
    assert all(a[0] != b[0] or a[1] + a[2] <= b[1] for a, b in itertools.pairwise(by_track))


async def test_an_actor_can_trace_and_there_is_one_trace_at_a_time(runtime, tmp_path):
    def begin(self, path):
        self.tracing = al.trace(path).__enter__()

    path, other = tmp_path / "trace.json", tmp_path / "other.json"
    other.write_text("kept")
    actor = await al.spawn(Worker)
    await al.call(actor, begin, path)
    for refused in (other, path, tmp_path / "new.json"):
        with pytest.raises(ValueError, match="traced already"), al.trace(refused):
            pass
    await al.call(actor, lambda self: self.tracing.__exit__())
    assert load(path)[1]["The driver", "call", "Worker.<lambda>"] == 1
    assert other.read_text() == "kept" and not (tmp_path / "new.json").exists()
    await al.call(actor, begin, path)
    await al.kill(actor)  # which ends its trace
    await eventually(lambda: not timeline.on)
    with al.trace(other), pytest.raises(ValueError, match="tracing already"), al.trace(path):
        pass
    assert load(other)


async def test_a_trace_is_whole_after_an_error_a_death_and_a_shutdown(runtime, tmp_path):
    actor, victim = await al.spawn(Worker), await al.spawn(Worker)
    with pytest.raises(KeyError), al.trace(tmp_path / "trace.json"):
        with pytest.raises(al.ActorDiedError):
            await victim.crash()
        await actor.echo(1)
        await al.shutdown()
        raise KeyError
    slices = load(tmp_path / "trace.json")[1]
    assert slices["Worker", "run", "echo"] == slices["The driver", "wait", "Worker.crash"] == 1


def test_a_forked_child_can_leave_the_block(tmp_path):
    source = """
        import os, sys, warnings, actorlite as al

        warnings.simplefilter("ignore")
        with al.start(), al.trace("trace.json"):
            al.spawn(dict).result()
            if not os.fork():
                sys.exit()
            print(os.wait()[1])
    """
    assert run_script(tmp_path, source) == "0\n" and load(tmp_path / "trace.json")[1]


async def test_a_path_that_cannot_be_written_is_an_error(runtime, tmp_path):
    with pytest.raises(FileNotFoundError), al.trace(tmp_path / "missing" / "trace.json"):
        pass
    with pytest.raises(TypeError, match="path of a file"):
        al.trace(None)
    if os.path.exists("/dev/full"):
        with pytest.raises(OSError, match="No space left"), al.trace("/dev/full"):
            pass
    assert not timeline.on
