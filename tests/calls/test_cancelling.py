"""Cancellation, urgent methods and back-pressure."""

import asyncio
import os
import signal

import anyio
import numpy as np
import pytest

import actorlite as al
from actorlite._calls import routing
from cast import LARGE, Worker, workers
from support import eventually, freeze, has_noted, stores

pytestmark = pytest.mark.usefixtures("runtime")


async def test_a_running_call_is_cancelled_for_every_reader(caplog):
    actor, third = await workers(2)
    ref = actor.hang()
    dependent, awaiting = third.echo(ref), al.call(third, lambda _, r: r.result(), al.by_ref(ref))
    await has_noted(actor, "hang began")
    await al.cancel(ref)
    assert await actor.notes() == ["hang began", "hang ended"]
    for reader in (ref, dependent, awaiting):
        with pytest.raises(al.CallCancelledError, match=r"Worker\.hang\(\) was cancelled"):
            await reader
    al.cancel(actor.hang())
    assert not caplog.text


async def test_any_holder_of_the_ref_may_cancel():
    actor, third = await workers(2)
    ref = actor.hang()
    await has_noted(actor, "hang began")
    await al.call(third, lambda _, r: al.cancel(r).result(), al.by_ref(ref))
    assert "hang ended" in await actor.notes()
    with pytest.raises(al.CallCancelledError):
        await ref


@pytest.mark.parametrize("limit", [None, 1])
async def test_a_call_queued_behind_a_plain_method_fails_at_once_and_never_starts(tmp_path, limit):
    (actor,) = await workers(1, max_concurrency=limit)
    running = actor.block(tmp_path / "started", tmp_path / "release")
    await eventually((tmp_path / "started").exists)
    queued = [actor.note("plain"), actor.note_async("async"), actor.note("data", np.ones(LARGE))]
    kept, ends = actor.note("kept"), [al.cancel(ref) for ref in (*queued, running)]
    for ref in (*queued, running):
        with pytest.raises(al.CallCancelledError):
            await ref
    await al.stats(actor)  # its I/O thread has read the cancels
    (tmp_path / "release").touch()
    await asyncio.gather(kept, *ends)
    assert await actor.notes() == ["kept"]
    await stores(None, 0)


@pytest.mark.parametrize("method", ["note", "note_async"])
@pytest.mark.parametrize("limit", [None, 1])
async def test_a_call_whose_argument_does_not_exist_yet_is_cancelled_alone(method, limit):
    source, actor = await al.spawn(Worker), *await workers(1, max_concurrency=limit)
    argument = source.after("go", 5)
    waiting, behind = getattr(actor, method)(argument), actor.note("behind")
    await al.cancel(waiting)
    await behind
    await source.open("go")
    assert await actor.echo(argument) == 5 and await actor.notes() == ["behind"]


async def test_cancelling_what_has_ended_changes_nothing():
    actor = await al.spawn(Worker)
    with actor.echo(1) as ref:
        await ref
    await al.cancel(ref), await al.cancel(put := al.put(2))
    assert (await ref, await put) == (1, 2)
    with pytest.raises(TypeError, match="takes a Ref"):
        al.cancel(actor)


async def test_a_cancel_that_races_its_answer_leaks_nothing():
    actor = await al.options(max_concurrency=2).spawn(Worker)
    for turn in range(300):
        with actor.array(turn) as ref:
            await al.wait([ref], timeout=turn % 10 * 1e-4)
    del ref
    await stores(actor, 0)
    assert await asyncio.gather(actor.after("both", 1), actor.open("both")) == [1, None]


async def test_leaving_the_block_cancels_down_a_chain_even_inside_a_cancelled_anyio_scope():
    async def relay(_, inner):
        with inner.hang() as ref:
            await ref

    async def handler():
        with al.call(outer, relay, inner) as ref:
            await ref

    outer, inner = await workers(2)
    async with anyio.create_task_group() as group:
        group.start_soon(handler)
        await has_noted(inner, "hang began")
        group.cancel_scope.cancel()
    await has_noted(inner, "hang ended")


async def test_a_failure_while_cleaning_up_is_logged(capsys):
    async def sloppy(self):
        try:
            await self.hang()
        finally:
            raise KeyError("in clean-up")

    actor = await al.spawn(Worker)
    ref = al.call(actor, sloppy)
    await has_noted(actor, "hang began")
    await al.cancel(ref)
    await al.stop(actor)
    assert "in clean-up" in capsys.readouterr().err


@pytest.mark.parametrize("limit", [1, 2])
async def test_an_urgent_call_gets_through_when_every_slot_is_taken(limit):
    class Engine(Worker):
        @al.urgent
        async def release(self, gate, _):
            await self.open(gate)

        async def asks_itself(self):
            return await al.context().handle.urgent_notes()

    actor = await al.options(max_concurrency=limit).spawn(Engine)
    calls = [actor.after("go", n) for n in range(5)]
    await actor.release(al.put("go"), np.ones(LARGE))
    assert await asyncio.gather(*calls) == list(range(5))
    assert await actor.asks_itself() == []


@pytest.mark.parametrize("kind", ["plain", "async"])
async def test_an_urgent_call_skips_queued_plain_calls(tmp_path, kind):
    @al.urgent
    async def count(self):
        await asyncio.sleep(0)
        return self.log

    def slow(self):
        self.block(tmp_path / "started", tmp_path / "release")
        __import__("time").sleep(0.002)
        self.log.append(0)

    actor = await al.spawn(Worker)
    queue = [al.call(actor, slow) for _ in range(100)]
    await eventually((tmp_path / "started").exists)
    urgent = actor.urgent_notes() if kind == "plain" else al.call(actor, count)
    await al.stats(actor)
    (tmp_path / "release").touch()
    assert len(await urgent) <= 5
    await asyncio.gather(*queue)


def test_urgent_goes_on_a_method():
    with pytest.raises(TypeError, match="goes on a method"):
        al.urgent(property())


async def test_calls_past_max_pending_are_refused_and_the_rest_are_kept():
    actor = await al.options(max_pending=3).spawn(Worker)
    calls = [actor.hang(n) for n in range(3)]
    with pytest.raises(al.QueueFullError, match=r"3 unfinished calls.*max_pending"):
        await actor.note("refused", np.ones(LARGE))
    assert len(await actor.urgent_notes()) <= 3
    await al.cancel(calls[0])
    assert [await actor.echo(n) for n in range(200)] == list(range(200))
    assert "refused" not in await actor.notes()
    await al.kill(actor), await asyncio.gather(*calls, return_exceptions=True)


@pytest.mark.parametrize(("bound", "value"), [("MOST_CALLS", 20), ("MOST_BYTES", 1 << 20)])
async def test_a_caller_does_not_queue_without_end_for_an_actor_that_reads_nothing(
    monkeypatch, bound, value
):
    monkeypatch.setattr(routing, bound, value)
    actor = await al.spawn(Worker)
    await freeze(pid := await actor.pid())
    calls = [actor.note(n, bytes(500_000)) for n in range(100)]
    with pytest.raises(al.QueueFullError, match="was not sent"):
        await calls[-1]
    os.kill(pid, signal.SIGCONT)
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    assert await actor.notes() == [n for n, error in enumerate(outcomes) if error is None] != []
