"""Pools: who gets a call, waiting for room, retries, and changing the members."""

import asyncio
import os

import numpy as np
import pytest

import actorlite as al
from cast import LARGE, Worker, workers
from support import eventually, has_noted, run_script

pytestmark = pytest.mark.usefixtures("runtime")


class Replica(Worker):
    is_doomed = False

    def doom(self):
        self.is_doomed = True

    def ask(self, *_):
        return os._exit(1) if self.is_doomed else os.getpid()

    async def count(self, items, dies_at=0, gate=None):
        try:
            for n in range(items):
                if n == dies_at and self.is_doomed:
                    await self.after(gate) if gate else os._exit(1)
                    os._exit(1)
                yield al.context().rank, n
        finally:
            self.log.append("closed")


def replicas(count, **options):
    return asyncio.gather(*(al.options(**options).spawn(Replica) for _ in range(count)))


async def test_calls_past_the_limit_wait_in_the_caller_and_take_the_first_free_place():
    first, second = await workers(2)
    pool = al.Pool([first, second], max_in_flight=1)
    held = [pool.any.after("go"), pool.any.after("go")]
    array = np.ones(LARGE)
    calls = [pool.any.note(n) for n in range(50)] + [pool.any.echo(array)]
    array[:] = 2  # its snapshot was taken at the call
    total = first.total(calls[-1])
    await al.cancel(calls.pop(7))
    await second.open("go")
    assert await total == LARGE and await second.notes() == [n for n in range(50) if n != 7]
    await first.open("go")
    await al.gather(held)
    assert await first.notes() == []


async def test_a_cancelled_call_keeps_its_place_until_it_has_stopped(tmp_path):
    pool = al.Pool(await workers(1), max_in_flight=1)
    blocked = pool.any.block(tmp_path / "began", tmp_path / "go")
    await eventually((tmp_path / "began").exists)
    al.cancel(blocked)
    removal = pool.remove(pool.members[0])
    with pytest.raises(TimeoutError):
        removal.result(timeout=0.1)
    (tmp_path / "go").touch()
    await removal


@pytest.mark.parametrize("limit", [None, 2])
async def test_a_member_that_fails_fast_gets_no_more_than_an_even_share(limit):
    async def ask(_):
        if al.context().rank == 2:
            raise RuntimeError("an illegal memory access")
        await asyncio.sleep(0.01)

    async def client():
        outcomes = [
            await asyncio.gather(al.call(pool.any, ask), return_exceptions=True) for _ in range(30)
        ]
        return sum(outcome != [None] for outcome in outcomes)

    pool = al.Pool(await al.spawn_group(Worker, 3), max_in_flight=limit)
    assert 0 < sum(await asyncio.gather(*(client() for _ in range(12)))) <= 120


async def test_a_pool_whose_members_all_fail_still_sends_them_its_calls():
    pool = al.Pool(await workers(2), max_in_flight=1)
    outcomes = await asyncio.gather(
        *(pool.any.fail(KeyError()) for _ in range(200)), return_exceptions=True
    )
    assert {type(outcome) for outcome in outcomes} == {KeyError}
    assert await pool.any.echo(1) == 1


async def test_a_call_is_sent_again_after_a_death_and_never_after_an_exception(caplog):
    group = al.Group(await replicas(3))
    pids, pool = await group.pid(), al.Pool(group, retries=2)
    await group[:2].doom()
    assert await al.gather([pool.any.ask(np.ones(LARGE)) for _ in range(9)]) == [pids[2]] * 9
    with pytest.raises(ZeroDivisionError):
        await al.call(pool.any, lambda self: self.note("ran") or 1 / 0)
    assert await group[2].notes() == ["ran"] and not caplog.text
    await group[2].doom()
    calls = [al.Pool(group, retries=10**9, max_in_flight=1).any.ask() for _ in range(3)]
    for outcome in await asyncio.gather(*calls, return_exceptions=True):
        assert isinstance(outcome, al.ActorDiedError)


@pytest.mark.parametrize("limit", [None, 1])
@pytest.mark.parametrize("through", ["the pool", "another actor", "the survivor's handle"])
async def test_a_call_that_is_sent_again_is_not_stuck_behind_one_that_waits_for_it(limit, through):
    doomed, sound, other = await replicas(3)
    await doomed.doom()
    pool = al.Pool([doomed, sound], max_in_flight=limit, retries=1)
    first = pool.any.ask()
    if through == "the survivor's handle":
        second = sound.echo(first)
    else:
        second = pool.any.echo(first if through == "the pool" else other.echo(first))
    assert await second == await sound.pid()


async def test_a_sound_member_is_not_rested_for_a_few_bad_requests():
    busy, idle = await workers(2)
    handle = al.balance([busy, idle])
    with busy.hang():
        for successes, failures in [(0, 2), (8, 8)]:
            for _ in range(successes):
                await handle.pid()
            for _ in range(failures):
                await asyncio.gather(handle.fail(KeyError()), return_exceptions=True)
            assert await handle.pid() == await idle.pid()


async def test_a_resting_member_gets_a_call_in_the_end_if_no_other_takes_it():
    pool = al.Pool(await workers(2), max_in_flight=1)
    with pool.any.hang():
        for _ in range(3):
            await asyncio.gather(pool.any.fail(KeyError()), return_exceptions=True)
        assert await al.gather([pool.any.echo(n) for n in range(5)]) == list(range(5))


async def test_an_urgent_call_needs_no_place_and_a_stop_finishes_the_calls_that_wait():
    (only,) = await workers(1)
    pool = al.Pool([only], max_in_flight=1)
    calls = [pool.any.after("go", 0), pool.any.echo(1), pool.any.open("go")]
    assert await pool.any.urgent_notes() == []
    await al.stop(pool.any)
    assert await al.gather(calls) == [0, 1, None]


async def test_rank_0_of_a_member_may_wait_for_a_rank_whose_items_are_dropped(tmp_path):
    async def steps(_):
        rank = al.context().rank
        for n in range(5):
            (tmp_path / f"{rank}-{n}").touch()
            while not (tmp_path / f"{1 - rank}-{n}").exists():
                await asyncio.sleep(0.001)
            await asyncio.sleep(0.02 * rank)
            yield n

    pool = al.Pool([await al.options(stream_ahead=1).spawn_group(Worker, 2)])
    assert list(al.call(pool.any, steps)) == list(range(5))


async def test_many_waiting_calls_fail_when_the_last_member_dies():
    pool = al.Pool(await workers(1), max_in_flight=1)
    calls = [pool.any.hang(), *(pool.any.pid() for _ in range(3000))]
    await al.kill(pool.any)
    outcomes = await asyncio.gather(*calls, return_exceptions=True)
    assert {type(outcome) for outcome in outcomes} == {al.ActorDiedError}


async def test_waiting_calls_go_to_a_member_once_it_has_restarted():
    busy, crashing = await replicas(2, max_restarts=1)
    pool = al.Pool([busy], max_in_flight=1)
    with pool.any.hang():
        pool.add(crashing)
        with pytest.raises(al.ActorDiedError):
            await pool.any.crash()
        assert await pool.any.about("restarts") == [1]


async def test_a_stream_is_sent_again_only_if_it_has_given_no_item():
    doomed, late, sound = await replicas(3)
    await al.Group([doomed, late]).doom()
    stream = al.Pool([doomed, sound], retries=1).any.count(100)
    assert [n async for _, n in stream] == list(range(100))
    stream = al.Pool([late, sound], retries=1).any.count(100, 1, "die")
    assert await anext(stream) == (0, 0)
    late.open("die")._slot.mark_seen()
    with pytest.raises(al.ActorDiedError):
        await anext(stream)


@pytest.mark.parametrize("how", ["close", "drop", "cancel", "raise"])
async def test_a_pools_stream_ends_as_any_does_and_frees_its_place(how):
    pool = al.Pool(await replicas(1), max_in_flight=1, retries=1)
    stream, never, waiting = (pool.any.count(10**9 if how != "raise" else "x") for _ in range(3))
    await never.aclose()
    assert list(never) == []
    if how == "raise":
        for each in (stream, waiting):
            with pytest.raises(TypeError, match="integer"):
                await anext(each)
            assert list(each) == []
        return
    assert next(stream) == (0, 0)
    if how == "close":
        await stream.aclose()
    elif how == "cancel":
        await al.cancel(stream)
        with pytest.raises(al.CallCancelledError):
            next(stream)
    del stream
    async with waiting:
        assert await anext(waiting) == (0, 0)
    assert await pool.any.notes() == ["closed"] * 2


@pytest.mark.parametrize("lockstep", [False, True])
async def test_a_group_is_one_member_and_is_called_as_a_group(lockstep):
    group, other = await asyncio.gather(
        al.options(lockstep=lockstep).spawn_group(Replica, 2), al.spawn(Replica)
    )
    pool = al.Pool([group], max_in_flight=1)
    assert await al.gather([pool.any.about("rank") for _ in range(3)]) == [[[0], [1]]] * 3
    arrays = pool.any.array(al.scatter([1, 2]))
    assert await other.total(arrays[1]) == 2 * LARGE and [a[0] for a in await arrays] == [1, 2]
    assert list(pool.any.count(300)) == [(0, n) for n in range(300)]
    streams = pool.any.count(3)
    assert [list(streams[rank]) for rank in (1, 0)] == [[(r, n) for n in range(3)] for r in (1, 0)]
    with pytest.raises(KeyError):
        await pool.any.fail(KeyError())
    pool.add(other)
    assert {str(await pool.any.echo(1)) for _ in range(4)} == {"1", "[1, 1]"}
    with pytest.raises(TypeError, match="groups of one size"):
        pool.any.echo(al.scatter([1, 2]))


async def test_a_groups_call_is_sent_again_though_a_ranks_error_comes_before_the_death():
    async def collective(self):
        if self.is_doomed and not al.context().rank:
            raise RuntimeError("Connection closed by peer")
        await asyncio.sleep(0.05)
        yield self.ask()

    group, sound = await asyncio.gather(al.spawn_group(Replica, 2), al.spawn(Replica))
    await group.doom()
    assert list(al.call(al.Pool([group, sound], retries=1).any, collective)) == [await sound.pid()]


async def test_a_rolling_update_waits_for_calls_in_flight_and_loses_none():
    first, second = await workers(2)
    pool = al.Pool([first])
    running = pool.any.after("go", "done")

    async def update():
        async with pool.paused(first):
            await first.note("updated")
            await first.after("resume")

    updating = asyncio.create_task(update())
    await asyncio.sleep(0)
    waiting = pool.any.note("later")
    assert await first.notes() == []
    await first.open("go")
    await has_noted(first, "updated")
    assert await running == "done" and await first.notes() == ["updated"]
    await first.open("resume")
    await asyncio.gather(updating, waiting)
    pool.add(second)
    with pool.paused(first):
        assert {await pool.any.pid() for _ in range(4)} == {await second.pid()}
    with pool.any.hang(), pool.any.hang():
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.01), pool.paused(first):
                pytest.fail("it has a call in flight")
        assert len({await pool.any.pid() for _ in range(4)}) == 2


async def test_a_removed_member_finishes_its_calls_and_an_empty_pool_says_so():
    (only,) = await workers(1)
    pool = al.Pool([only], max_in_flight=1)
    running, waiting = pool.any.after("go", "done"), pool.any.pid()
    removal = pool.remove(only)
    for call in (lambda: waiting, pool.any.pid, al.Pool([]).any.anything):
        with pytest.raises(al.ActorDiedError, match="The pool is empty"):
            await call()
    await only.open("go")
    await removal
    assert await running == "done" and pool.members == []
    pool.add(only)
    assert await pool.any.pid() == await only.pid()


async def test_sending_a_pool_sends_a_copy():
    first, second = await workers(2)
    pool = al.Pool([first, second], max_in_flight=3, retries=1)

    async def shrink(_, pool):
        await pool.remove(pool.members[1])
        return {await pool.any.pid() for _ in range(3)}

    assert await al.call(second, shrink, pool) == {await first.pid()}
    assert pool.members == [first, second]


async def test_misuse_is_refused():
    first, second = await workers(2)
    pool = al.Pool([first])
    for misuse, error, text in [
        (lambda: al.Pool(first), TypeError, "a group, or a list"),
        (lambda: al.Pool([1]), TypeError, "takes an actor's handle"),
        (lambda: al.Pool([first], max_in_flight=0), ValueError, "1 or more"),
        (lambda: al.Pool([first], retries="2"), TypeError, "retries"),
        (lambda: pool.add(first), ValueError, "already"),
        (lambda: pool.remove(second), ValueError, "not in the pool"),
        (lambda: pool.paused(0), TypeError, "handle or a group"),
        (lambda: pool.any.ecko, AttributeError, "Did you mean 'echo'"),
        (lambda: al.stop(pool), TypeError, "pool.any"),
    ]:
        with pytest.raises(error, match=text):
            misuse()


def test_a_call_that_waits_at_shutdown_fails(tmp_path):
    source = """
        import actorlite as al

        with al.start():
            pool = al.Pool([al.spawn(dict).result()])
            pool.paused(pool.members[0]).__enter__()
            waiting = pool.any.clear()
        try:
            waiting.result()
        except al.ActorDiedError as error:
            print(error)
    """
    assert "shut down while this call waited in a pool" in run_script(tmp_path, source)


def test_calls_that_are_unfinished_at_shutdown_are_not_logged(tmp_path):
    source = """
        import time, actorlite as al

        class Sleeper:
            def sleep(self):
                time.sleep(60)

        with al.start():
            members = [al.spawn_group(Sleeper, 2).result(), al.spawn(Sleeper).result()]
            pools = [al.Pool(members, max_in_flight=1, retries=n) for n in (0, 1)]
            calls = [pool.any.sleep() for pool in pools for _ in range(3)]
            calls += [al.submit(time.sleep, 60) for _ in range(100)]
        print(len(calls))
    """
    assert run_script(tmp_path, source) == "106\n"
