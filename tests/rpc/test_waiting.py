"""Whoever waits reads the sockets itself: a blocked thread, a user's loop, or an idle actor."""

import asyncio
import concurrent.futures
import gc
import logging
import os
import signal
import textwrap
import threading
import time

import psutil
import pytest
import uvloop

import actorlite as al
from actorlite._calls.process import Process
from actorlite._cluster.node import agent
from actorlite._rpc.waiting import PATIENT_SECONDS
from cast import LARGE, Worker, workers
from support import ROOT, eventually, has_noted, run_script, stores

HANG = 20  # seconds


async def awaited(operation):
    async with asyncio.timeout(HANG):
        return await operation


async def blocked_on(operation):
    return operation.result(timeout=HANG)


either_way = pytest.mark.parametrize("wait", [awaited, blocked_on])


async def call_often(actor, wait=awaited, first=0, count=100):
    """Make quick calls, after which both ends read for themselves."""
    for n in range(first, first + count):
        assert await wait(actor.echo(n)) == n


async def in_threads(*works, run=asyncio.run):
    """Run each coroutine on a thread and a loop of its own."""
    loop = asyncio.get_running_loop()
    with concurrent.futures.ThreadPoolExecutor(len(works)) as threads:
        return await asyncio.gather(*(loop.run_in_executor(threads, run, work) for work in works))


def descriptors():
    gc.collect()
    return psutil.Process().num_fds()


# Signals. Each of these tests is a script, so that a deadlock fails that test alone.

PRELUDE = """
import asyncio, contextlib, faulthandler, gc, itertools, random, signal, sys, threading, time
import actorlite as al
from cast import Worker

faulthandler.dump_traceback_later(120, exit=True)
sys.unraisablehook = lambda it: it.exc_type in RAISED or sys.__unraisablehook__(it)
random.seed(0)
RAISED = KeyboardInterrupt, TimeoutError, al.SerializationError  # the last, while unpickling

class Noter(Worker):
    def noted(self, n):
        self.log.append(n)
        return n

def throw():
    raise random.choice([KeyboardInterrupt, TimeoutError])

def by_timer(handler):
    '''Have a real signal run the handler soon. Returns a function that calls that off.'''
    armed = [True]
    signal.signal(signal.SIGALRM, lambda *_: armed and armed.pop() and handler())
    signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-6, 400e-6))
    return armed.clear

def by_step(handler, step, counts=lambda frame: True):
    '''Run the handler at one of the points where Python looks for signals.

    A timer seldom hits a gap of a few instructions, and this can visit each in turn.
    '''
    steps = itertools.count()

    def on_event(frame, event, _):
        is_ours = frame.f_globals.get("__name__", "").startswith("actorlite")
        if event in ("call", "c_return") and is_ours and counts(frame) and next(steps) == step:
            sys.setprofile(None)
            handler()

    sys.setprofile(on_event)
    return lambda: sys.setprofile(None)

def nothing_is_stored(*actors):
    deadline = time.monotonic() + 20
    while any(left := [al.stats(actor).result().objects for actor in (None, *actors)]):
        assert time.monotonic() < deadline, left
        gc.collect()
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=":")
    return lambda source: run_script(tmp_path, PRELUDE + textwrap.dedent(source))


def test_an_interrupt_at_any_instant_loses_no_call_or_answer_and_repeats_none(run):
    script = """
        def interrupt(call, n, arm, made):
            try:
                disarm = arm()
                made[n] = call(n)
                made[n].result()
                disarm()
            except RAISED:
                caught.append(n)

        def check(steps, call, is_right, *noters):
            made = {}
            for n in range(steps + 80):
                one.forget().result(timeout=20)  # so that the next answer is this thread's to read
                arm = lambda: by_step(throw, n) if n < steps else by_timer(throw)
                interrupt(call, n, arm, made)
                assert n not in made or is_right(made[n].result(timeout=20), n), n
            for noter in noters:
                log = noter.notes().result(timeout=20)
                assert log == sorted(set(log)) and set(log) >= set(made), log
            al.call(group, lambda self: self.log.clear()).result()
            assert caught
            caught.clear()

        with al.start():
            one, two = group = al.spawn_group(Noter, 2).result()
            caught = []
            check(100, one.noted, lambda value, n: value == n, one)
            check(220, group.noted, lambda value, n: value == [n, n], one, two)
            check(200, lambda n: two.noted(one.noted(n)), lambda value, n: value == n, one, two)
            check(200, lambda n: one.array(n, 3000), lambda value, n: (value == n).all())
            check(200, lambda n: two.total(one.array(n, 3000)), lambda value, n: value == n * 3000)
            nothing_is_stored(one, two)
        print("done")
    """
    assert run(script) == "done\n"


def test_a_handler_that_raises_in_one_tasks_wait_leaves_no_other_task_asleep(run):
    script = """
        from actorlite._rpc import waiting

        async def bystand(ref):
            return await ref

        def is_under_main(frame):
            '''Anywhere else the exception would land in asyncio, which does not survive that.'''
            return frame and (frame.f_code is main.__code__ or is_under_main(frame.f_back))

        async def main(n):
            others, mine = actor.echo(n), actor.echo(-n)
            other = asyncio.create_task(bystand(others))
            with contextlib.suppress(*RAISED):
                disarm = by_step(throw, n % 100, is_under_main)
                await mine
                disarm()
            assert await mine == -n
            await asyncio.wait([other], timeout=10)
            assert other.done(), "its answer has come, and it has not been woken"

        waiting.SPIN_SECONDS = waiting._BUSY_TURN = 0.02  # so that a busy machine spins too
        with al.start():
            actor = al.spawn(Worker).result()
            for n in range(300):
                actor.forget().result(timeout=20)
                asyncio.run(main(n))
        print("done")
    """
    assert run(script) == "done\n"


def test_a_signal_handler_may_call_and_wait_in_the_middle_of_a_read(run):
    script = """
        async def call():
            return await asyncio.wait_for(actor.echo("nested"), 20)

        def blocks():
            nested.append(actor.echo("nested").result(timeout=20))

        def awaits():
            nested.append(asyncio.run(call()))

        with al.start():
            actor, nested, numbers = al.spawn(Noter).result(), [], itertools.count()
            for handler, step in itertools.product([blocks, awaits], range(240)):
                actor.forget().result(timeout=20)
                refs = {n: actor.noted(n) for n in itertools.islice(numbers, 2)}
                disarm = by_timer(handler) if step % 2 else by_step(handler, step // 2)
                assert [ref.result(timeout=20) for ref in refs.values()] == list(refs)
                disarm()
            assert set(nested) == {"nested"}
            assert actor.notes().result() == list(range(next(numbers)))
        print("done")
    """
    assert run(script) == "done\n"


def test_a_signal_handler_that_waits_in_the_middle_of_a_read_costs_another_thread_no_answer(run):
    script = """
        async def fail_often():
            while not ended.is_set():
                refs = actor.echo(1), actor.fail(KeyError())
                async with asyncio.timeout(10):
                    with contextlib.suppress(KeyError):
                        await refs[0], await refs[1]

        def is_taking(frame):
            return frame.f_code.co_name in ("_take", "consume") and "link" in frame.f_back.f_locals

        def handler():
            assert actor.echo("nested").result(timeout=10) == "nested"

        with al.start():
            actor, ended = al.spawn(Worker).result(), threading.Event()
            thread = threading.Thread(target=asyncio.run, args=[fail_often()])
            thread.start()
            try:
                for n in range(700):
                    ref = actor.echo(n)
                    disarm = by_step(handler, n % 2, is_taking)
                    assert ref.result(timeout=10) == n
                    disarm()
            finally:
                ended.set()
                thread.join()
        print("done")
    """
    assert run(script) == "done\n"


# Several waiters


async def test_threads_and_loops_that_wait_at_once_each_get_their_own_answers(runtime):
    async def call(base, wait):
        for n in range(base, base + 80):
            assert await wait(one.echo(n)) == n
            assert await wait(two.echo(one.echo(-n))) == -n
            if not n % 10:
                assert await wait(group.echo(n)) == [n, n]
                with pytest.raises(KeyError, match=str(n)):
                    await wait(one.fail(KeyError(n)))

    async def two_tasks(base):
        await asyncio.gather(call(base, awaited), call(base + 500, awaited))

    one, two = group = await al.spawn_group(Worker, 2)
    await asyncio.gather(
        in_threads(call(1000, blocked_on), call(2000, blocked_on), two_tasks(3000)),
        in_threads(two_tasks(4000), run=uvloop.run),
        call(5000, awaited),
    )


async def test_a_long_wait_holds_up_no_other_and_ends_whoever_reads_its_answer(runtime):
    actor = await al.spawn(Worker)
    for gate, wait in enumerate([awaited, blocked_on]):
        ref = actor.after(gate, gate)
        waits = asyncio.gather(awaited(ref), in_threads(awaited(ref), blocked_on(ref)))
        await call_often(actor)
        await call_often(actor, wait)
        await wait(actor.open(gate))
        assert await waits == [gate, [gate, gate]]


async def test_a_task_that_calls_for_ever_leaves_a_server_its_turns_and_can_be_cancelled(runtime):
    async def call_for_ever():
        while True:
            calls.append(await actor.echo(1))

    async def serve(reader, writer):
        async for line in reader:
            writer.write(line)
        writer.close()
        served.set()

    actor, calls, served = await al.spawn(Worker), [], asyncio.Event()
    task = asyncio.create_task(call_for_ever())
    async with asyncio.timeout(HANG), await asyncio.start_server(serve, "127.0.0.1") as server:
        reader, writer = await asyncio.open_connection(*server.sockets[0].getsockname())
        requests = 0
        while requests < 200 or len(calls) < 200:
            requests += 1
            writer.write(b"%d\n" % requests)
            assert int(await reader.readline()) == requests
        writer.close()
        await served.wait()
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
    await call_often(actor)


async def test_a_wait_that_times_out_leaves_the_answer_to_the_next(runtime):
    actor = await al.spawn(Worker)
    for n, seconds in enumerate([0, 1e-4, 0.03]):
        await call_often(actor)
        ref = actor.after(n, n)
        with pytest.raises(TimeoutError):
            ref.result(timeout=seconds)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(ref, seconds)
        actor.open(n)
        assert (ref.result(timeout=HANG), await awaited(ref)) == (n, n)


# Nobody waits


@pytest.mark.parametrize("method", ["step", "block"], ids=["the same method", "another"])
async def test_an_actor_that_blocks_after_quick_calls_still_serves(runtime, tmp_path, method):
    class Stepper(Worker):
        def step(self, *files):
            return files and self.block(*files)

    started, release = tmp_path / "started", tmp_path / "release"
    actor = await al.spawn(Stepper)
    stored = actor.array(3)
    await al.wait([stored])
    for _ in range(200):
        await actor.step()
    running, queued = getattr(actor, method)(started, release), actor.note("cancelled")
    await eventually(started.exists)
    cancelling = al.cancel(queued)
    assert (await awaited(al.stats(actor))).objects == 1
    assert (await awaited(stored)).sum() == 3 * LARGE
    assert (await awaited(al.get(stored, transport="tcp"))).sum() == 3 * LARGE
    del stored
    await stores(actor, 0)
    assert (await al.wait([running], timeout=0))[0] == []
    release.touch()
    await awaited(cancelling)
    assert await actor.notes() == []


async def test_an_answer_that_comes_while_nobody_waits_is_still_read(runtime):
    actor, logged = await al.spawn(Worker), threading.Event()
    handler, log = logging.Handler(), logging.getLogger("actorlite")
    handler.emit = lambda record: "dropped unread" in record.getMessage() and logged.set()
    log.addHandler(handler)
    try:
        for wait in (awaited, blocked_on):
            await call_often(actor, wait)
            actor.fail(KeyError())
            assert logged.wait(HANG)  # which holds up this loop too
            logged.clear()
    finally:
        log.removeHandler(handler)


async def test_a_caller_that_blocks_after_quick_calls_still_serves_its_arguments(runtime, tmp_path):
    async def call_and_block(self, other):
        for n in range(100):
            await other.echo(n)
        other.keep(self.array(2)), other.keep(al.put(5)), other.note("kept")
        self.block(tmp_path / "started", tmp_path / "release")

    caller, other = await workers(2)
    running = al.call(caller, call_and_block, other)
    await has_noted(other, "kept")
    assert await al.call(other, lambda self: (self.kept[0].sum(), self.kept[1])) == (2 * LARGE, 5)
    assert (await al.wait([running], timeout=0))[0] == []
    (tmp_path / "release").touch()
    await running


# Order and meaning


@either_way
async def test_every_kind_of_call_and_answer_keeps_its_meaning_among_quick_ones(runtime, wait):
    actor, long = await al.spawn(Worker), "long" * 100_000
    for n in range(20):
        await call_often(actor, wait, count=10)
        assert await wait(actor.echo(long)) == long
        assert (await wait(actor.array(n, 10))).sum() == n * 10
        assert await wait(actor.total(actor.array(n))) == n * LARGE
        assert await wait((await wait(actor.echo([al.put(n)])))[0]) == n
        actor.note(n)
        await wait(actor.note_async(-n))
        with pytest.raises(KeyError):
            await wait(actor.fail(KeyError(n)))
    assert await actor.notes() == [m for n in range(20) for m in (n, -n)]


async def test_large_calls_and_answers_keep_their_places_among_small_ones(runtime):
    actor, sizes = await al.spawn(Worker), [0, 1, 95 << 10, 5, 500 << 10, 0, 4000, 2 << 20]
    values = [bytes([n]) * sizes[n % len(sizes)] for n in range(64)]
    for wait in (awaited, blocked_on):
        await call_often(actor, wait)
        refs = [(actor.note(n, value), actor.echo(value))[1] for n, value in enumerate(values)]
        await wait(refs[-1])
        assert (await al.wait(refs, count=len(refs), timeout=0))[1] == []
        assert [await wait(ref) for ref in refs] == values
    assert await actor.notes() == [*range(64)] * 2


async def test_a_streams_items_keep_their_order_whatever_they_carry(runtime):
    class Source(Worker):
        def items(self, count):
            for n in range(count):
                extras = {3: bytes(200 << 10), 7: self.array(n, 3000), 11: [al.put(n)]}
                yield n, extras.get(n % 16)

    actor, seen = await al.spawn(Source), []
    async for n, _ in actor.items(200):
        seen.append(n if n % 5 else await actor.echo(n))
    for n, _ in actor.items(200):
        seen.append(n if n % 5 else actor.echo(n).result(timeout=HANG))
    assert seen == [*range(200)] * 2


# Ends


@either_way
async def test_a_death_during_a_wait_is_an_error(runtime, wait):
    crashing, killed, killer = await workers(3)
    await call_often(crashing, wait)
    with pytest.raises(al.ActorDiedError, match="code 3"):
        await wait(crashing.crash())
    pid = await killed.pid()
    await call_often(killed, wait)
    ref = killed.hang()
    al.call(killer, lambda _: os.kill(pid, signal.SIGKILL))
    with pytest.raises(al.ActorDiedError, match="SIGKILL"):
        await wait(ref)
    await call_often(killer, wait)


async def test_a_shutdown_ends_every_wait():
    async def ends(wait, operation):
        waiting.release()
        with pytest.raises(al.ActorDiedError):
            await wait(operation)

    await al.start()
    group, waiting = await al.spawn_group(Worker, 1), threading.Semaphore(0)
    calls = [group[0].hang(), group.hang()]
    waits = [ends(wait, call) for wait in (awaited, blocked_on) for call in calls]
    ended = asyncio.gather(in_threads(*waits), ends(awaited, calls[0]))
    for _ in range(5):
        await eventually(lambda: waiting.acquire(blocking=False))
    await call_often(group[0])
    await al.shutdown()
    await ended


def test_short_lived_loops_leave_no_descriptor():
    with al.start():
        actor = al.spawn(Worker).result()
        uvloop.run(call_often(actor))
        before = descriptors()
        for n in range(100):
            (asyncio.run if n % 2 else uvloop.run)(call_often(actor, count=3))
        assert descriptors() <= before


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_loops_that_are_dropped_without_being_closed_leave_no_descriptor():
    with al.start():
        actor = al.spawn(Worker).result()
        actor.echo(0).result()
        before = descriptors()
        for _ in range(50):
            asyncio.new_event_loop().run_until_complete(call_often(actor, count=3))
        assert descriptors() <= before


async def test_short_lived_runtimes_on_one_loop_leave_no_descriptor():
    before = descriptors()
    for _ in range(3):
        async with al.start():
            actor = await al.spawn(Worker)
            await call_often(actor, awaited, count=10)
            await call_often(actor, blocked_on, count=10)
    await eventually(lambda: descriptors() <= before)  # with the last handle still held


@pytest.mark.gpu
async def test_a_gpu_actor_that_has_spun_between_calls_falls_asleep_after_the_last(runtime):
    async def is_asleep():
        before = process.cpu_times()
        await asyncio.sleep(0.2)
        return process.cpu_times() == before

    actor = await al.options(gpus=1).spawn(Worker)
    process = psutil.Process(await actor.pid())
    for n in range(200):
        await asyncio.sleep(0.003)
        assert await al.call(actor, lambda _, value: time.sleep(0.002) or value, al.put(n)) == n
    await eventually(is_asleep)


@pytest.mark.parametrize("cpus", [2, 64])
async def test_a_driver_spins_longer_only_for_a_gpu_actor_on_a_host_with_spare_cpus(
    eight_cudas, runtime, monkeypatch, cpus
):
    def is_patient():
        reader = Process.current.links.waiter.reader_of(asyncio.get_running_loop())
        return reader.wait_credit.extra_seconds == PATIENT_SECONDS

    monkeypatch.setattr(agent, "usable_cpus", lambda: cpus)
    await al.spawn(Worker)
    assert not is_patient()
    await al.options(gpus=1).spawn(Worker)
    assert is_patient() == (cpus == 64)
