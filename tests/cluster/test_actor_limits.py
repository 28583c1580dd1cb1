"""`call_timeout` and `memory_limit`, and what is left of actors that have died."""

import asyncio
import contextlib
import os
import re
import subprocess
import sys
import time

import pytest

import actorlite as al
from actorlite._calls import routing
from actorlite._calls.process import Process
from actorlite._cluster.control import actors
from actorlite._rpc import dispatch
from actorlite._rpc.messages import Call
from cast import Worker
from support import has_noted, is_gone

MIB = 1 << 20


class Slow(Worker):
    def sleep(self, seconds):
        time.sleep(seconds)

    def loop_in_c(self):
        re.fullmatch("(a+)+b", "a" * 99)

    async def ignore_cancels(self):
        while True:
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.sleep(9)

    async def count(self):
        yield 1
        await self.hang()

    @al.batch(max_size=2)
    def sleep_together(self, seconds):
        time.sleep(seconds[0])
        return seconds

    @al.batch(max_size=2, wait=0.1)
    async def nap_together(self, seconds):
        await asyncio.sleep(seconds[0])
        return seconds

    @al.batch(wait=1.2)
    def wait_for_others(self, values):
        return values


async def test_an_async_call_that_runs_too_long_is_cancelled_and_its_actor_lives(runtime):
    actor = await al.options(call_timeout=0.2).spawn(Slow)
    pid, hanging, stream = await actor.pid(), actor.hang("first"), actor.count()
    with pytest.raises(
        al.CallTimeoutError, match=r"Slow.hang\(\) ran past its call_timeout of 0.2 s"
    ):
        await hanging
    assert await anext(stream) == 1
    with pytest.raises(al.CallTimeoutError):
        await anext(stream)
    await has_noted(actor, "first ended", "hang ended")
    with pytest.raises(al.CallTimeoutError):
        await actor.sleep(0.3)  # which ends by itself, before it would be killed
    assert await actor.pid() == pid and not issubclass(al.CallTimeoutError, TimeoutError)


async def test_waiting_for_an_argument_a_turn_or_init_does_not_count(runtime):
    class SlowToStart(Slow):
        def __init__(self):
            time.sleep(1.2)

    actor, other = await al.options(call_timeout=1).spawn(SlowToStart), await al.spawn(Slow)
    calls = [actor.sleep(0.1) for _ in range(12)] + [actor.echo(other.sleep(2.4))]
    assert await al.gather(calls) == [None] * 13


@pytest.mark.parametrize("options", [{}, {"threads": 1}, {"lockstep": True}], ids=str)
async def test_waiting_for_a_batch_does_not_count(runtime, options):
    group = await al.options(call_timeout=1, **options).spawn_group(Slow, 2)
    calls = [group.wait_for_others(0.1)]
    calls += [call(0.1) for call in (group.nap_together, group.sleep_together) for _ in range(24)]
    assert await asyncio.gather(*calls) == [[0.1, 0.1]] * 49


@pytest.mark.parametrize("options", [{}, {"max_concurrency": 2}, {"lockstep": True}], ids=str)
async def test_an_async_batch_that_runs_too_long_is_cancelled_and_its_actor_lives(runtime, options):
    group = await al.options(call_timeout=0.5, **options).spawn_group(Slow, 2)
    for _ in range(2):  # the first call to a method takes another path
        first, second = group.nap_together(99), group.nap_together(99)
        for ref in (*first, *second):
            with pytest.raises(al.CallTimeoutError, match=r"nap_together\(\) ran past its"):
                await ref
        assert await group.nap_together(0) == [0, 0]


async def test_every_rank_in_lockstep_reports_the_time_out_of_one(runtime):
    async def outlast_rank_0(self):
        if al.context().rank:
            Process.current.links.handlers[Call].__self__.runner.timeouts._running.clear()
        await self.hang()

    group = await al.options(call_timeout=0.2, lockstep=True).spawn_group(Slow, 2)
    for ref in al.call(group, outlast_rank_0):
        with pytest.raises(al.CallTimeoutError):
            await ref


@pytest.mark.parametrize(
    ("call", "options"),
    [
        (lambda actor: actor.sleep(99), {}),
        (lambda actor: actor.sleep(99), {"threads": 1}),
        (lambda actor: actor.loop_in_c(), {"preload": []}),
        (lambda actor: actor.ignore_cancels(), {}),
        (lambda actor: actor.sleep_together(99), {"threads": 1}),
    ],
    ids=["sleeps", "on a thread", "holds the GIL", "ignores the cancel", "a plain batch"],
)
async def test_a_call_that_cannot_be_cancelled_has_its_process_killed(runtime, call, options):
    actor = await al.options(call_timeout=0.2, max_restarts=1, **options).spawn(Slow)
    pid, stuck = await actor.pid(), call(actor)
    with pytest.raises(al.CallTimeoutError, match=r"ran past its call_timeout of 0\.2 s"):
        await stuck
    assert await actor.pid() != pid and is_gone(pid)


async def test_calls_behind_one_that_is_killed_are_told_why(runtime):
    actor = await al.options(call_timeout=0.1).spawn(Slow)
    stuck, behind = actor.loop_in_c(), actor.echo(1)
    with pytest.raises(
        al.ActorDiedError, match=r"as loop_in_c\(\) ran past its call_timeout"
    ) as caught:
        await behind
    assert "out-of-memory" not in str(caught.value)
    with pytest.raises(al.CallTimeoutError):
        await stuck


def allocate(self):
    while len(self.kept) < 100:
        self.kept.append(b"x" * (10 * MIB))
    time.sleep(60)


def in_subprocesses(self, detached):
    source = f"import os, time; {detached} and os.fork() and os._exit(0); x = b'x' * {80 * MIB}; time.sleep(60)"
    self.kept = [subprocess.Popen([sys.executable, "-c", source]) for _ in range(3)]
    time.sleep(60)


@pytest.mark.parametrize("how", [(allocate,), (in_subprocesses, False), (in_subprocesses, True)])
async def test_an_actor_is_killed_past_its_memory_limit_and_the_error_says_so(runtime, how):
    actor = await al.options(memory_limit="200 MiB").spawn(Worker)
    text = r"took [\d,]+ MiB, and its memory_limit is 200 MiB"
    with pytest.raises(al.ActorDiedError, match=text) as caught:
        await al.call(actor, *how)
    assert "out-of-memory" not in str(caught.value)


async def test_pages_that_forked_children_share_count_once(runtime):
    def fork(self):
        self.kept = b"x" * (100 * MIB)
        for pid in [os.fork() or time.sleep(0.5) or os._exit(0) for _ in range(4)]:
            os.waitpid(pid, 0)

    assert await al.call(await al.options(memory_limit=2e8).spawn(Worker), fork) is None


@pytest.mark.parametrize("option", ["memory_limit", "store_limit"])
def test_sizes_are_taken_as_people_type_them(option):
    for nbytes, texts in {
        2 * 10**9: [2e9, "2e9", "2GB", " 2 gb\n", "2G", "2_000_000_000", "2000000000 bytes"],
        2 << 30: ["2GiB", "2 gib", "2Gi", "2048MiB"],
        512 * 10**6: ["512 mb", ".512GB", "512000 kB"],
        None: [None],
    }.items():
        assert {al.options(**{option: text}) for text in texts} == {al.options(**{option: nbytes})}
    for bad in [
        "",
        "GB",
        "2 gigs",
        "1,5GB",
        "-1GB",
        "1e999GB",
        "2iB",
        "2.5",
        2.5,
        -1,
        "9" * 10_000,
    ]:
        with pytest.raises(ValueError, match=option):
            al.options(**{option: bad})


async def test_a_size_works_for_the_runtime_and_nonsense_limits_are_refused():
    async with al.start(store_limit="1 MiB"):
        with pytest.raises(al.StoreFullError, match="1,048,576"):
            al.put(bytes(2 * MIB))
    for options in ({"memory_limit": 512}, {"call_timeout": 0}, {"call_timeout": float("nan")}):
        with pytest.raises(ValueError, match=next(iter(options))):
            al.options(**options)


async def test_old_deaths_are_forgotten_and_their_actors_still_give_errors(monkeypatch):
    for module in (dispatch, actors, routing):
        monkeypatch.setattr(module, "MOST_REMEMBERED", 4)
    async with al.start():
        other, dead, refs = await al.spawn(Worker), [], []
        for n in range(16):
            dead.append(await al.options(preload=["cast"], max_restarts=n % 2).spawn(Worker))
            refs.append(dead[-1].echo(1) if n else dead[-1].array())
            await al.wait(refs[-1:]), await al.kill(dead[-1]), await al.watch(dead[-1])
        process = Process.current
        assert len(process.links.by_peer) <= 6 and len(process.router._ends) <= 4
        for actor in dead[:2]:
            with pytest.raises(al.ActorDiedError, match="ended long ago"):
                await actor.echo(1)
            with pytest.raises(al.ActorDiedError, match="ended long ago"):
                await al.call(other, lambda _, actor: actor.echo(1).result(), actor)
            assert "long ago" in (await al.watch(actor)).reason
        with pytest.raises(al.ObjectLostError):
            await refs[0]
        with pytest.raises(al.ActorDiedError, match=r"al\.kill"):
            await dead[-1].echo(1)
