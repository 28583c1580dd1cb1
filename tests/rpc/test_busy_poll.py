"""Calls in quick succession, whose messages the waiting threads read for themselves."""

import asyncio
import threading
import time

import pytest

import actorlite as al
from actorlite._rpc import busy_poll
from cast import LARGE, Worker, workers
from support import signals


def keep_every_poll(instance=None, patch=setattr):
    """For long enough that a busy machine does not miss them. Counts the messages so taken."""
    taken, consume = [], busy_poll.BusyPoll.consume
    patch(busy_poll, "LONGEST", 0.02)
    patch(busy_poll.Pace, "watched", lambda *_: None)
    patch(busy_poll.BusyPoll, "consume", lambda self: taken.append(1) or consume(self))
    if instance is not None:
        instance.taken = taken
    return taken


@pytest.fixture
def taken(monkeypatch):
    return keep_every_poll(patch=monkeypatch.setattr)


@pytest.fixture
async def actor(runtime, taken):
    actor = await al.spawn(Worker)
    await al.call(actor, keep_every_poll)
    for n in range(20):
        assert await actor.echo(n) == n
    return actor


def test_polls_start_after_quick_waits_and_back_off_when_they_miss():
    pace, runs = busy_poll.Pace(), []
    for _ in range(100):
        pace.waited(1e-4)
        pace.waited(1)
    assert not pace.quick
    for _ in range(10):
        runs.append(0)
        while not pace.quick:
            pace.waited(1e-4)
            runs[-1] += 1
        for _ in range(4):
            assert pace.quick
            pace.watched(False)
    assert runs == [2, 4, 8, 16, 32, 64, 128, 256, 512, 512]


async def test_every_kind_of_reply_and_call_keeps_its_meaning(actor, taken):
    for n in range(30):
        assert (await actor.echo(n), actor.echo(-n).result()) == (n, -n)
        assert await actor.echo("long" * 100_000) == "long" * 100_000
        assert await actor.total(actor.array(n)) == n * LARGE
        assert await (await actor.echo([al.put(n)]))[0] == n
        actor.note(n)
        await actor.note_async(-n)
        with pytest.raises(KeyError):
            await actor.fail(KeyError(n))
    assert await actor.notes() == [m for n in range(30) for m in (n, -n)]
    assert taken and await al.call(actor, lambda self: self.taken)


async def test_the_loop_turns_at_each_await_and_the_task_can_be_cancelled(actor, taken):
    async def call_for_ever():
        while True:
            calls.append(await actor.echo(1))

    calls, turns = [], 0
    task = asyncio.create_task(call_for_ever())
    while len(calls) < 200:
        await asyncio.sleep(0)
        turns += 1
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled() and turns >= 100 and taken


async def test_concurrent_callers_are_not_made_to_take_turns(runtime, taken):
    async def call_often(actor):
        for n in range(200):
            assert await actor.echo(n) == n

    first, second = await workers(2)
    waiting = asyncio.ensure_future(second.after("gate"))
    await asyncio.sleep(0)
    await call_often(first)
    assert not taken
    await second.open("gate")
    await waiting


async def test_threads_that_share_a_link_each_get_their_own_replies(actor):
    def call_often(base):
        for n in range(base, base + 500):
            wrong.extend({actor.echo(n).result()} - {n})

    wrong, threads = [], [threading.Thread(target=call_often, args=[n]) for n in (0, 1000, 2000)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong


async def test_a_death_during_a_poll_is_an_error(actor):
    with pytest.raises(al.ActorDiedError, match="code 3"):
        await actor.crash()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("handler", [KeyboardInterrupt, TimeoutError, "blocks", "awaits"])
async def test_a_signal_during_a_poll_loses_no_reply(actor, handler, taken):
    async def call():
        return await asyncio.wait_for(actor.echo("nested"), 20)

    def on_signal(*_):
        if armed and busy_poll.this_thread.end_poll is not None:
            armed.clear()
            if handler == "blocks":
                nested.append(actor.echo("nested").result(timeout=20))
            elif handler == "awaits":
                nested.append(asyncio.run(call()))
            else:
                raise handler

    def call_until_signalled():
        armed.append(True)
        while armed:
            refs.append(actor.note(len(refs)))
            refs[-1].result()

    armed, nested, refs, caught = [], [], [], 0
    loop = asyncio.get_running_loop()
    asyncio._set_running_loop(None)  # as in a script that is not async
    try:
        with signals(on_signal):
            for _ in range(150):
                try:
                    call_until_signalled()
                except (KeyboardInterrupt, TimeoutError):
                    caught += 1
    finally:
        asyncio._set_running_loop(loop)
    assert [ref.result(timeout=20) for ref in refs] == [None] * len(refs)
    assert await actor.notes() == list(range(len(refs)))
    assert nested == ["nested"] * 150 if isinstance(handler, str) else caught > 100


async def test_a_reply_that_another_call_waits_for_is_left_to_the_io_thread(actor, taken):
    other = await al.spawn(Worker)
    taken.clear()
    for n in range(50):
        ref = al.call(actor, lambda _, n: time.sleep(0.005) or n, n)
        dependent = other.echo(ref)
        was_pending = not ref._slot.done
        assert ref.result() == n and not (was_pending and taken)
        assert await dependent == n
        taken.clear()
