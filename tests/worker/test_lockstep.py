"""Groups in lockstep. Most ranks here only write down what they run, and so need no torch."""

import asyncio
import contextlib
import os
import sys
import textwrap
import time
import types

import numpy as np
import pytest

import actorlite as al
from actorlite._calls import submit
from actorlite._calls.process import Process
from actorlite._worker.ordered_sender import MOST_UNREAD, MOST_UNREAD_BYTES
from cast import LARGE, Worker
from support import eventually, freeze, has_noted, offline, script


class Rank(Worker):
    def steps(self, name, count=10**9, size=0):
        try:
            for n in range(count):
                self.log.append((name, n))
                yield np.zeros(size, np.uint8) if size else n
        finally:
            self.log.append((name, "end"))

    async def async_steps(self, name, count=10**9):
        for n in self.steps(name, count):
            yield n


def ranks(size=2, **options):
    return al.options(lockstep=True, **options).spawn_group(Rank, size)


async def one_log(group):
    """The log of every rank, which must be the same."""
    first, *others = await group.notes()
    assert others == [first] * len(others)
    return first


async def drive(_, group, name, rounds=40):
    async def request(n):
        await asyncio.sleep(n % 7 / 1000)
        ref = group.note((name, n), np.ones(LARGE) if n % 5 == 0 else None)
        if n % 3 == 0:
            al.cancel(ref if n % 2 else ref[n % 4 // 2])
        streams = (group.steps if n % 4 else group.async_steps)(f"{name}{n}", 100)
        async with streams[n % len(streams)] as stream:
            async for item in stream:
                if item == n * 3:
                    break
        await al.wait(ref, count=len(ref))

    await asyncio.gather(*map(request, range(rounds)))


@pytest.mark.parametrize("options", [{}, {"threads": 2}, {"max_concurrency": 2}], ids=str)
async def test_calls_steps_and_cancels_from_three_processes_run_in_one_order(runtime, options):
    group, *drivers = await asyncio.gather(ranks(3, **options), al.spawn(Worker), al.spawn(Worker))
    others = al.call(al.Group(drivers), drive, group, al.scatter(["a", "b"]))
    await asyncio.gather(drive(None, group, "c"), others)
    log = await one_log(group)
    for name in "abc":
        assert {(name, n) for n in range(40) if n % 3} <= set(log)
        assert {(f"{name}{n}", "end") for n in range(1, 40, 4)} <= set(log)


async def test_some_of_the_ranks_keep_one_order_while_the_leader_is_busy(runtime, tmp_path):
    group, other = await asyncio.gather(ranks(3), al.spawn(Worker))
    blocked = group[0].block(tmp_path / "began", tmp_path / "go")
    await eventually((tmp_path / "began").exists)
    await asyncio.gather(drive(None, group[1:], "a"), al.call(other, drive, group[:0:-1], "b"))
    assert len(await one_log(group[1:])) > 1000
    (tmp_path / "go").touch()
    await blocked


async def test_bursts_of_quick_calls_from_two_processes_run_in_one_order(runtime):
    async def bursts(_, group, name):
        for burst in range(10):
            calls = [(group if n % 9 else group[:2]).note((name, burst, n)) for n in range(100)]
            al.cancel(calls.pop(50))
            group[0].echo(al.put(1))
            await asyncio.gather(*calls)

    group, other = await asyncio.gather(ranks(3), al.spawn(Worker))
    await asyncio.gather(bursts(None, group, "a"), al.call(other, bursts, group, "b"))
    log = await one_log(group[:2])
    assert await group[2].notes() == [entry for entry in log if entry[2] % 9]
    assert sorted(log, key=lambda entry: entry[0]) == sorted(log) and len(log) >= 1980


async def test_calls_to_one_rank_keep_their_place_among_the_groups(runtime):
    group, source = await asyncio.gather(ranks(), al.spawn(Worker))
    calls = [group[1].note(0, source.after("go"))]
    calls += [group.note(n)[1] if n % 3 else group[1].note(n) for n in range(1, 200)]
    await source.open("go")
    await al.gather(calls)
    assert await group[1].notes() == list(range(200))


@pytest.mark.parametrize("argument", [None, np.ones(LARGE)], ids=["small", "tensor"])
@pytest.mark.parametrize("slow", [0, 1])
async def test_a_cancelled_call_runs_on_every_rank_or_on_none(runtime, tmp_path, slow, argument):
    group = await ranks()
    group[slow].block(tmp_path / "began", tmp_path / "go")
    await eventually((tmp_path / "began").exists)
    ending = al.cancel(call := group.note("cancelled", argument))
    with pytest.raises(al.CallCancelledError):
        await call
    await al.stats(group[slow])  # so it has heard
    (tmp_path / "go").touch()
    await ending
    assert await one_log(group) == []


async def test_a_call_that_one_rank_has_begun_runs_on_the_other_though_cancelled(runtime, tmp_path):
    group, other = await asyncio.gather(ranks(), al.spawn(Worker))
    await group.notes()
    await al.call(
        other, lambda _, rank: rank.block(tmp_path / "a", tmp_path / "go") and None, group[1]
    )
    await eventually((tmp_path / "a").exists)
    call = group.note("ran")
    await call[0]
    ending = al.cancel(call)
    (tmp_path / "go").touch()
    await ending
    assert await one_log(group) == ["ran"]


async def test_a_call_that_waits_for_an_argument_on_one_rank_can_be_cancelled_on_another(runtime):
    group, source = await asyncio.gather(ranks(), al.spawn(Worker))
    with source.after("never") as never:
        call = group.note("waits", al.scatter([0, never]))
        await al.cancel(call[0])
        await al.cancel(call[1])
    assert await one_log(group) == []


async def test_a_call_that_one_rank_cannot_run_is_run_by_none(runtime):
    group, source = await asyncio.gather(ranks(max_pending=2), al.spawn(Worker))
    call = group.note("failed", al.scatter([0, source.fail(KeyError("this"))]))
    with pytest.raises(KeyError, match="this"):
        await call[1]
    with pytest.raises(al.CallCancelledError, match=r"could not get its arguments \(Rank\[1\]\)"):
        await call[0]
    for full in group:
        with full.hang(), full.hang():
            call = group.note("refused")
            for ref in call:
                with pytest.raises(al.QueueFullError):
                    await ref
        await al.call(full, al.urgent(lambda self: self.gates.clear()))
        await eventually(lambda full=full: al.call(full, al.urgent(lambda s: len(s.log) == 4)))
    assert not {"failed", "refused"} & set(await one_log(group))


@pytest.mark.parametrize("argument", [None, np.ones(LARGE)], ids=["small", "tensor"])
@pytest.mark.parametrize("how", ["interrupted", "killed"])
async def test_a_call_that_reaches_only_some_ranks_is_run_by_none(runtime, how, argument):
    def call_one_rank(_, group):
        def send_and_fail(*arguments):
            sent = send(*arguments)
            sent._slot.carrier.send_buffer.flush()
            submit.send = send
            os._exit(1) if how == "killed" else 1 / 0

        group.notes().result()
        send, submit.send = submit.send, send_and_fail
        try:
            group.note("half", argument)
        except ZeroDivisionError:
            return group.note("next").result()

    group, caller = await asyncio.gather(ranks(), al.spawn(Worker))
    await al.wait([done := al.call(caller, call_one_rank, group)])
    done._slot.mark_seen()
    assert await one_log(group) == ([] if how == "killed" else ["next"])
    await asyncio.wait_for(al.stop(group, grace=60), 30)  # no rank is left holding the call


@pytest.mark.parametrize("read", [0, 1])
async def test_reading_one_stream_advances_all_and_closing_it_ends_all_at_one_step(runtime, read):
    group = await ranks()
    streams = group.steps("s")
    assert [await anext(streams[read]) for _ in range(500)] == list(range(500))
    await streams[read].aclose()
    log, others = await one_log(group), []
    with pytest.raises(al.CallCancelledError, match="another rank's was closed"):
        async for item in streams[1 - read]:
            others.append(item)
    assert log == [*(("s", n) for n in others), ("s", "end")] and len(others) >= 500


@pytest.mark.parametrize("read", [0, 1])
async def test_the_other_ranks_streams_may_be_dropped_and_the_last_closes_them_all(runtime, read):
    group = await ranks()
    stream = group.steps("s")[read]
    for n in range(MOST_UNREAD + 500):
        assert await anext(stream) == n
    del stream
    await has_noted(group[1 - read], ("s", "end"))
    await one_log(group)


@pytest.mark.parametrize(("size", "most"), [(0, MOST_UNREAD), (MOST_UNREAD_BYTES // 64, 64)])
async def test_a_stream_that_is_left_unread_fails_at_its_bound_and_alone(runtime, size, most):
    group = await ranks(stream_ahead=4)
    first, second = group.steps("s", most + 100, size)
    assert sum(1 for _ in first) == most + 100
    await has_noted(group[1], ("s", "end"))
    count = 0
    with pytest.raises(al.QueueFullError, match="unread items"):
        for _ in second:
            count += 1
    assert most - 1 <= count <= most + 4


async def test_generators_may_differ_in_length(runtime):
    group = await ranks(3)
    streams = group.steps("s", al.scatter([0, 300, 100]))
    assert [len(list(stream)) for stream in streams] == [0, 300, 100]


async def test_a_dead_readers_streams_end_at_one_step(runtime):
    group, reader = await asyncio.gather(ranks(), al.spawn(Worker))
    await al.call(reader, lambda self, g: self.keep(s := g.steps("s")) or next(s[1]), group)
    await al.kill(reader)
    await has_noted(group[0], ("s", "end"))
    await one_log(group)


async def test_the_other_ranks_go_on_when_one_has_ended(runtime):
    for ending in (0, 2):
        group = await ranks(3)
        rest = al.Group([rank for n, rank in enumerate(group) if n != ending])
        streams = rest.steps("s", 500)
        assert await anext(streams[0]) == 0
        await freeze((await group[ending].about("pid"))[0])
        call = group.echo(np.ones(LARGE))
        await al.kill(group[ending])
        assert (await call[1]).sum() == LARGE and len(list(streams[1])) == 500
        assert await rest.echo(1) == [1, 1]
        call[ending]._slot.mark_seen()


async def test_without_lockstep_a_dropped_stream_closes_only_its_own_rank(runtime):
    group = await al.spawn_group(Rank, 2)
    first, second = group.steps("s")
    assert await anext(second) == 0
    del second
    await has_noted(group[1], ("s", "end"))
    assert [await anext(first) for _ in range(200)] == list(range(200))


@pytest.mark.parametrize("dying", [0, 2])
async def test_one_ranks_death_restarts_every_rank_with_a_new_port(runtime, dying):
    group = await ranks(3, max_restarts=2)
    seen = [await group.about("restarts", "MASTER_PORT", "pid")]
    for _ in range(2):
        with pytest.raises(al.ActorDiedError, match="being restarted"):
            await group[dying].crash()
        al.cancel(group.note("cancelled")[1])  # while it is held for the new processes
        seen.append(await group.about("restarts", "MASTER_PORT", "pid"))
        await drive(None, group, "a", rounds=5)
        assert "cancelled" not in await one_log(group)
    for restarts, each in enumerate(seen):
        assert {(count, port) for count, port, _ in each} == {(restarts, each[0][1])}
    assert len({each[0][1] for each in seen}) == 3
    assert len({pid for each in seen for *_, pid in each}) == 9
    with pytest.raises(al.ActorDiedError, match="will not be again"):
        await group[dying].crash()
    with pytest.raises(al.ActorDiedError, match="will not be again"):
        await group.pid()


async def test_a_group_is_not_restarted_without_a_rank_that_has_been_killed(runtime):
    group = await ranks(max_restarts=-1)
    await al.kill(group[0])
    with pytest.raises(al.ActorDiedError):
        await group[1].crash()
    assert "cannot be restarted without Rank[0]" in (await al.watch(group[1])).reason


async def test_without_lockstep_only_the_dead_rank_restarts_and_the_others_do_not_wait(
    runtime, tmp_path
):
    class Slow(Rank):
        def __init__(self):
            if al.context().restarts:
                self.block(tmp_path / "began", tmp_path / "go")

    group = await al.options(max_restarts=1).spawn_group(Slow, 2)
    with pytest.raises(al.ActorDiedError):
        await group[1].crash()
    call = group.about("restarts")
    assert await call[0] == [0]
    (tmp_path / "go").touch()
    assert await call == [[0], [1]]


async def test_a_skipped_call_ends_no_other_calls_turn(runtime):
    def slow(self, n):
        self.log.append(("began", n))
        time.sleep(0.002)
        self.log.append(("ended", n))

    async def skip(_, group):
        for _ in range(200):
            await al.cancel(group.note_async("skipped", al.put(1))[1])

    group, other = await asyncio.gather(ranks(threads=2), al.spawn(Worker))
    streams = [al.call(group, lambda s: (yield from (slow(s, n) for n in range(60)))) for _ in "ab"]
    await al.call(other, skip, group)
    assert [len(list(each[0])) for each in streams] == [60, 60]
    steps = [entry[0] for entry in await one_log(group) if entry != "skipped"]
    assert steps == ["began", "ended"] * 120


@pytest.mark.parametrize("stall", [0, 0.5], ids=["prompt driver", "busy driver"])
async def test_a_rank_that_has_restarted_alone_as_the_process_group_was_made_restarts_all(
    runtime, tmp_path, stall
):
    def join(self):
        sys.modules["torch.distributed"] = types.SimpleNamespace(is_initialized=lambda: True)
        if al.context().rank:
            self.block(tmp_path / "second", tmp_path / "first")  # the rendezvous
            os._exit(1)
        self.block(tmp_path / "first", tmp_path / "go")

    group = await al.options(max_restarts=1).spawn_group(Rank, 2)
    joining = al.call(group, join)
    with pytest.raises(al.ActorDiedError):
        await joining[1]
    assert await group[1].about("restarts") == [1]
    Process.current.links.io.call(lambda: (tmp_path / "go").touch() or time.sleep(stall))
    await asyncio.gather(joining[0], return_exceptions=True)

    async def has_restarted():
        [restarts] = await asyncio.gather(group.about("restarts"), return_exceptions=True)
        return restarts == [[1], [2]]

    await eventually(has_restarted)
    await drive(None, group, "a", rounds=5)
    await one_log(group)


async def test_a_process_group_that_is_made_right_after_a_restart_is_kept(runtime):
    def join(self):
        sys.modules["torch.distributed"] = types.SimpleNamespace(is_initialized=lambda: True)

    group = await al.options(max_restarts=1).spawn_group(Rank, 2)
    await group.notes()
    with pytest.raises(al.ActorDiedError):
        await group[1].crash()
    assert await group[1].about("restarts") == [1]
    await al.call(group, join)
    await drive(None, group, "a", rounds=5)
    await one_log(group)
    assert await group.about("restarts") == [[0], [1]]


async def test_with_threads_a_lost_argument_stops_all_ranks_and_a_call_to_itself_fails(runtime):
    group, source = await asyncio.gather(ranks(threads=2), al.spawn(Worker))
    await al.wait([array := source.array()])
    await al.kill(source)
    call = group.note("split", al.scatter([0, array]))
    for ref, error in zip(call, (al.CallCancelledError, al.ObjectLostError), strict=True):
        with pytest.raises(error):
            await ref
    assert await one_log(group) == []
    with pytest.raises(RuntimeError, match="own group, which is in lockstep"):
        await al.call(group, lambda _, group: group.pid().result(), group)


async def test_a_generator_that_swallows_its_cancellation_ends_all_the_same(runtime):
    async def stubborn(self):
        while True:
            yield
            with contextlib.suppress(asyncio.CancelledError):
                await self.after("never")

    streams = al.call(await ranks(), stubborn)
    await asyncio.gather(*map(anext, streams))
    await al.cancel(streams)


async def test_the_calls_that_a_caller_has_made_run_though_it_has_ended(runtime, tmp_path):
    def call_and_go(_, group):
        group[1].block(tmp_path / "began", tmp_path / "go")
        [group.note(n) for n in range(3)]
        return [al.stats(rank).result() and None for rank in group]

    group, caller = await asyncio.gather(ranks(), al.spawn(Worker))
    await al.call(caller, call_and_go, group)
    await al.kill(caller)
    (tmp_path / "go").touch()
    await has_noted(group[1], 2)
    assert await one_log(group) == [0, 1, 2]


async def test_without_lockstep_a_dropped_stream_stops_waiting_for_its_argument(runtime):
    group, source = await asyncio.gather(al.spawn_group(Rank, 2), al.spawn(Worker))
    with source.after("never") as never:
        kept = group.steps(al.scatter(["s", never]))[0]
        assert await group[1].echo(1) == 1 and await anext(kept) == 0


async def test_calls_to_a_rank_that_is_gone_fail_while_more_are_made(runtime):
    group = await al.options(max_restarts=1).spawn_group(Rank, 2)
    await group.pid()
    await al.kill(group[1])
    first, deadline = group.pid()[1], time.monotonic() + 20
    while not first._slot.done and time.monotonic() < deadline:
        group.pid()[1]._slot.mark_seen()
    assert first._slot.done
    with pytest.raises(al.ActorDiedError):
        await first


def test_the_option_is_checked():
    with pytest.raises(TypeError, match="lockstep must be True, False or None, not 'yes'"):
        al.options(lockstep="yes")


COLLECTIVES = """
    import asyncio, datetime, os, random, sys, actorlite as al

    BACKEND, STEPS = {!r}, {}

    class Shard:
        def join(self):
            # NCCL refuses two ranks on one GPU, unless each claims a host of its own.
            os.environ.update(NCCL_HOSTID=os.environ["RANK"], NCCL_SOCKET_IFNAME="lo")
            import torch.distributed as dist
            dist.init_process_group(BACKEND, timeout=datetime.timedelta(seconds=60))

        def total(self, value):
            import torch
            summed = torch.tensor([value], device=al.context().device)
            torch.distributed.all_reduce(summed)
            if summed.item() != 2 * value:  # even if nobody is left to read it
                os._exit(7)
            return summed.item()

        def generate(self, request, steps):
            try:
                for step in range(steps):
                    yield self.total(1000 * request + step)
            finally:
                self.total(-request)

    class Driver:
        async def drive(self, group, seed):
            chance, steps = random.Random(seed), 0

            async def client(requests):
                nonlocal steps
                for request in requests:
                    if steps >= STEPS / 2:
                        return
                    await asyncio.sleep(chance.random() / 100)
                    call = group.total(request)
                    length, rank = chance.randrange(1, 120), chance.randrange(2)
                    streams, stop = group.generate(request, length), chance.randrange(2 * length)
                    if request % 3 == 0:
                        al.cancel(call if request % 2 else call[rank])
                    else:
                        assert await call == [2 * request] * 2
                    stream = streams[rank]
                    if request % 5 == 0:
                        del streams
                    for step in range(min(stop, length)):
                        assert await anext(stream) == 2 * (1000 * request + step)
                        steps += 1
                    if request % 4:
                        await stream.aclose()
                    streams = stream = None

            requests = iter(range(seed * 10**6, 10**9))
            await asyncio.gather(*(client(requests) for _ in range(8)))
            return steps

    async def main():
        async with al.start():
            gpus = 0.5 * (BACKEND == "nccl")
            options = al.options(logs="off", gpus=gpus, max_restarts=1, env=dict(NCCL_IB_DISABLE="1"))
            group, drivers = await asyncio.gather(options.spawn_group(Shard, 2), al.spawn_group(Driver, 2))
            await group.join()
            print(sum(await drivers.drive(group, al.scatter([1, 2]))) >= STEPS)
            await al.wait([crash := al.call(group[1], lambda _: os._exit(1))])
            await asyncio.gather(crash, return_exceptions=True)
            await group.join()
            print(await group.total(21))

    asyncio.run(main())
"""


@pytest.mark.parametrize(
    ("backend", "steps"), [("gloo", 10_000), pytest.param("nccl", 600, marks=pytest.mark.gpu)]
)
def test_collectives_are_never_crossed_by_two_drivers_that_cancel_and_hang_up(
    tmp_path, backend, steps
):
    source = textwrap.dedent(COLLECTIVES).format(backend, steps)
    with script(tmp_path, source, prefix=offline() if backend == "gloo" else ()) as process:
        out, err = process.communicate(timeout=150)
    assert out == "True\n[42, 42]\n", err
    assert [line.rpartition(". ")[2] for line in err.splitlines()] == ["Restarting it."] * 2
