"""For `consumer.use(producer.make())`, the producer sends the outcome straight to the consumer.

The `runtime` fixture checks after each test that nothing is left in any store.
"""

import asyncio
import contextlib
import ctypes
import itertools
import os
import signal
import sys

import cloudpickle
import psutil
import pytest

import actorlite as al
from cast import LARGE, Box, Worker, workers
from support import eventually, freeze, has_noted, stores

pytestmark = pytest.mark.usefixtures("runtime")

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # or each actor would import pytest

HANG = 20  # seconds
SMALL = 16  # elements, which travel inside a message


async def awaited(operation):
    async with asyncio.timeout(HANG):
        return await operation


async def blocked_on(operation):
    return operation.result(timeout=HANG)


async def make(self, gate, method, *args):
    """In a producer: wait for the gate, and then return what one of its methods does."""
    await self.after(gate)
    return getattr(self, method)(*args)


def note_total(self, label, *tensors):
    self.note((label, self.total(*tensors)))


async def have_arrived(*actors):
    """Wait until the actors have read all that this process has sent them."""
    for actor in actors:
        await al.stats(actor)


@contextlib.asynccontextmanager
async def stopped(actor):
    pid = await actor.pid()
    await freeze(pid)
    try:
        yield
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            psutil.Process(pid).resume()


@contextlib.asynccontextmanager
async def held_in_a_plain_method(actor, folder):
    started, release = folder / "started", folder / "release"
    running = actor.block(started, release)
    await eventually(started.exists)
    try:
        yield
    finally:
        release.touch()
    await running
    started.unlink(), release.unlink()


async def chain(self, producer, consumers, gate, *recipe):
    """In a caller: have each consumer note the total of what the producer is to make."""
    made = al.call(producer, make, gate, *recipe)
    self.kept = [al.call(consumer, note_total, gate, made) for consumer in consumers]
    await have_arrived(producer, *consumers)


async def kept_calls(self):
    await asyncio.gather(*self.kept)
    self.forget()


# The caller is off the path


@pytest.mark.parametrize("kind", ["array", "tensor"])
async def test_a_value_reaches_its_consumer_while_the_caller_is_stopped(kind):
    caller, producer, consumer = await workers(3)
    await asyncio.gather(*(al.wait([getattr(a, kind)(0, 1)]) for a in (producer, consumer)))
    for size in (SMALL, LARGE):
        await al.call(caller, chain, producer, [consumer], size, kind, 2, size)
        async with stopped(caller):
            await producer.open(size)
            await has_noted(consumer, (size, 2 * size))
        await awaited(al.call(caller, kept_calls))
        await stores(producer, 0)


async def test_several_consumers_and_the_producer_itself_get_it_while_the_caller_is_stopped():
    caller, *consumers = await workers(4)
    producer = consumers[0]
    for size in (SMALL, LARGE):
        await al.call(caller, chain, producer, consumers, size, "array", 3, size)
        async with stopped(caller):
            await producer.open(size)
            for consumer in consumers:
                await has_noted(consumer, (size, 3 * size))
        await awaited(al.call(caller, kept_calls))
    for consumer in consumers:
        assert await consumer.notes() == [(SMALL, 3 * SMALL), (LARGE, 3 * LARGE)]


# Values


@pytest.mark.parametrize("wait", [awaited, blocked_on])
async def test_each_argument_gets_its_own_value_and_the_caller_gets_them_too(wait):
    one, two, three = group = await al.spawn_group(Worker, 3)
    for n in range(8):
        first, second, inner = one.echo(n), two.echo(-n), one.echo("inner")
        call = three.arguments(first, al.put("put"), second, first, [inner], last=three.echo("own"))
        (*args, [ref]), kwargs = await wait(call)
        assert (args, kwargs) == ([n, "put", -n, n], {"last": "own"})
        assert [await wait(each) for each in (first, second, ref)] == [n, -n, "inner"]
        assert await wait(one.echo(three.echo(two.echo(one.echo(one.echo(n)))))) == n
        assert await wait(group.total(one.array(n), two.array(1, SMALL))) == [n * LARGE + SMALL] * 3
    for size in (100 << 10, 500 << 10, 2 << 20):
        assert await wait(two.echo(al.call(one, lambda _, n: b"x" * n, size))) == b"x" * size


async def test_chains_that_are_all_made_before_any_is_awaited_give_the_right_values():
    producer, consumer = await workers(2)
    refs = [consumer.echo(producer.echo(n)) for n in range(2000)]
    totals = [consumer.total(producer.array(n, 3000)) for n in range(100)]
    assert await awaited(asyncio.gather(*refs)) == list(range(2000))
    assert await awaited(asyncio.gather(*totals)) == [n * 3000 for n in range(100)]


async def test_a_stream_and_a_constructor_can_be_consumers():
    class Repeater(Worker):
        def repeat(self, array):
            yield from [array.sum()] * 3

    producer = await al.spawn(Worker)
    spawning = al.spawn(Repeater, al.call(producer, make, "init", "array", 2))
    await producer.open("init")
    consumer = await awaited(spawning)
    assert await al.call(consumer, lambda self: self.kept[0].sum()) == 2 * LARGE
    stream = consumer.repeat(al.call(producer, make, "stream", "array", 3))
    await producer.open("stream")
    assert [total async for total in stream] == [3 * LARGE] * 3


async def test_refs_inside_a_value_live_for_as_long_as_the_consumer_keeps_them():
    async def boxed(self, gate, foreign):
        await self.after(gate)
        return Box([al.put(self.array(2)), *foreign])

    async def keep(self, box):
        self.keep(box)

    async def totals(self):
        return [self.total(await ref) for ref in self.kept[0].item]

    producer, other = await workers(2)
    for gate, consumer in enumerate([other, producer]):
        foreign = [other.array(3), al.put(await other.array(4))]
        kept = al.call(consumer, keep, al.call(producer, boxed, gate, foreign))
        await producer.open(gate)
        await awaited(kept)
        del foreign, kept
        await have_arrived(producer, other)
        assert await al.call(consumer, totals) == [2 * LARGE, 3 * LARGE, 4 * LARGE]
        await consumer.forget()
        for actor in (producer, other, None):
            await stores(actor, 0)


async def test_a_producer_may_hear_of_a_consumer_many_calls_after_its_own_has_ended():
    def call_late(self, producer, consumer, gate, size):
        """Stop between the two calls, and keep the GIL so that the first answer stays unread."""
        send_signal, interval = getattr(ctypes.PyDLL(None), "raise"), sys.getswitchinterval()
        sys.setswitchinterval(HANG)
        made = al.call(producer, make, gate, "array", 2, size)
        send_signal(signal.SIGSTOP)
        total = consumer.total(made)
        sys.setswitchinterval(interval)
        return total.result()

    caller, producer, consumer = await workers(3)
    process = psutil.Process(await caller.pid())
    await al.call(caller, lambda _, *actors: [a.pid().result() for a in actors], producer, consumer)
    for gate, (size, later) in enumerate(itertools.product([SMALL, LARGE], [1, 100])):
        total = al.call(caller, call_late, producer, consumer, gate, size)
        await eventually(lambda: process.status() == psutil.STATUS_STOPPED)
        await producer.open(gate)
        for n in range(later):
            await producer.echo(n)
        process.resume()
        assert await awaited(total) == 2 * size


# Lifetimes


async def test_a_value_stays_stored_until_a_busy_consumer_has_read_it(tmp_path):
    producer, consumer = await workers(2)
    async with held_in_a_plain_method(consumer, tmp_path):
        total = consumer.total(al.call(producer, make, "go", "array", 2))
        await producer.open("go")
        await stores(producer, 1)
        for n in range(30):  # which would reuse its memory
            assert (await producer.array(-n))[0] == -n
    assert await awaited(total) == 2 * LARGE


async def test_a_long_call_does_not_keep_stored_what_it_has_read(tmp_path):
    def hold(self, array):
        self.block(tmp_path / "started", tmp_path / "release")
        return self.total(array)

    producer, consumer = await workers(2)
    hanging = consumer.hang("async", al.call(producer, make, "async", "array"))
    await producer.open("async")
    await has_noted(consumer, "async began")
    await stores(producer, 0)
    holding = al.call(consumer, hold, al.call(producer, make, "plain", "array", 2))
    await producer.open("plain")
    await eventually((tmp_path / "started").exists)
    await stores(producer, 0)
    assert (await al.wait([hanging, holding], timeout=0))[0] == []
    (tmp_path / "release").touch()
    assert await holding == 2 * LARGE
    await al.cancel(hanging)


# Failures


async def test_a_producers_error_is_the_consumers_though_another_argument_is_unfinished(caplog):
    producer, consumer = await workers(2)
    unfinished = producer.hang()
    for wait in (awaited, blocked_on):
        for actor in (consumer, producer):
            with pytest.raises(KeyError, match="quick"):
                await wait(actor.note("ran", producer.fail(KeyError("quick"))))
        failing = al.call(producer, make, wait.__name__, "fail", KeyError("slow"))
        call = consumer.note("ran", unfinished, failing)
        await have_arrived(consumer)
        await producer.open(wait.__name__)
        with pytest.raises(KeyError, match="slow"):
            await wait(call)
    assert await consumer.notes() == []
    assert not caplog.records
    await al.cancel(unfinished)


async def test_cancelling_the_producers_call_fails_the_consumers(tmp_path):
    producer, consumer = await workers(2)
    running = producer.hang()
    call = consumer.note("ran", running)
    await has_noted(producer, "hang began")
    await al.cancel(running)
    with pytest.raises(al.CallCancelledError):
        await awaited(call)
    async with held_in_a_plain_method(producer, tmp_path):
        queued = producer.array()
        call = consumer.note("ran", queued)
        al.cancel(queued)
        with pytest.raises(al.CallCancelledError):
            await blocked_on(call)
    assert await consumer.notes() == []


async def test_a_producer_that_is_killed_before_it_sends_fails_the_consumers_call():
    producer, consumer = await workers(2)
    call, later = consumer.note("ran", producer.hang()), consumer.note("later")
    await has_noted(producer, "hang began")
    os.kill(await producer.pid(), signal.SIGKILL)
    with pytest.raises(al.ActorDiedError, match="SIGKILL"):
        await awaited(call)
    await awaited(later)
    assert await consumer.notes() == ["later"]


async def test_a_producer_that_is_killed_after_it_sends_takes_only_its_stored_tensors(tmp_path):
    producer, consumer = await workers(2)
    async with held_in_a_plain_method(consumer, tmp_path):
        made = [al.call(producer, make, "go", "array", 2, size) for size in (SMALL, LARGE)]
        small, large = [consumer.total(ref) for ref in made]
        await producer.open("go")
        await al.wait(made, count=2)
        await al.kill(producer)
    assert await awaited(small) == 2 * SMALL
    with pytest.raises(al.ObjectLostError):
        await awaited(large)


async def test_a_killed_caller_leaves_no_call_waiting_and_nothing_stored():
    caller, producer, consumer = await workers(3)
    await al.call(caller, chain, producer, [consumer], "go", "array")
    await al.call(caller, lambda _, actor: actor.note("later") and None, consumer)
    await al.call(caller, lambda _, actor: al.stats(actor).result() and None, consumer)
    await al.kill(caller)
    await has_noted(consumer, "later")
    await producer.open("go")
    await producer.echo(0)
    await stores(producer, 0)
    assert await consumer.notes() == ["later"]


async def test_a_killed_consumer_costs_the_producer_and_the_other_consumers_nothing():
    producer, killed, other = await workers(3)
    made = al.call(producer, make, "go", "array", 2)
    lost, total = killed.total(made), other.total(made)
    await have_arrived(producer, killed)
    await al.kill(killed)
    await producer.open("go")
    with pytest.raises(al.ActorDiedError):
        await awaited(lost)
    assert await awaited(total) == (await awaited(made)).sum() == 2 * LARGE
    del made
    await stores(producer, 0)


@pytest.mark.parametrize("limit", [None, 1])
async def test_calls_run_in_order_after_one_that_was_cancelled_while_it_waited(limit):
    producer, consumer = await asyncio.gather(
        al.spawn(Worker), al.options(max_concurrency=limit).spawn(Worker)
    )
    expected = []
    for behind in (0, 1, 5):
        made = al.call(producer, make, behind, "array", 2)
        waiting = consumer.note("cancelled", made)
        later = [consumer.note((behind, n)) for n in range(behind)]
        await have_arrived(consumer)
        await awaited(al.cancel(waiting))
        await awaited(asyncio.gather(*later))
        with pytest.raises(al.CallCancelledError):
            await waiting
        again = consumer.total(made)
        await producer.open(behind)
        assert await awaited(again) == 2 * LARGE
        expected += [(behind, n) for n in range(behind)]
    assert await consumer.notes() == expected


# Order


@pytest.mark.parametrize(("method", "limit"), [("note", None), ("note", 4), ("note_async", 1)])
async def test_calls_start_in_the_order_made_though_their_values_come_in_another(method, limit):
    producer, consumer = await asyncio.gather(
        al.spawn(Worker), al.options(max_concurrency=limit).spawn(Worker)
    )
    note = getattr(consumer, method)
    for n in range(0, 200, 2):
        note(producer.echo(n))
        await note(n + 1)
    for n in range(200, 220, 2):
        note(producer.after(n, n)), note(n + 1)
    for n in reversed(range(200, 220, 2)):
        await producer.open(n)
    assert await awaited(consumer.notes()) == list(range(220))


async def test_a_waiting_async_call_is_overtaken_unless_it_is_a_groups():
    producer, consumer = await workers(2)
    first = consumer.note_async(producer.after("alone", "overtaken"))
    await awaited(consumer.note("overtakes"))
    await producer.open("alone")
    await awaited(first)
    ranks = al.Group([consumer]).note_async(producer.after("group", "group"))
    last = consumer.note("last")
    await have_arrived(consumer)
    await producer.open("group")
    await awaited(asyncio.gather(ranks, last))
    assert await consumer.notes() == ["overtakes", "overtaken", "group", "last"]


async def test_a_waiting_call_holds_up_neither_another_caller_nor_an_urgent_call():
    producer, consumer = await workers(2)
    waiting = consumer.note(producer.after("go", "waited"))
    await have_arrived(consumer)
    await awaited(al.call(producer, lambda _, actor: actor.note("other").result(), consumer))
    assert await awaited(consumer.urgent_notes()) == ["other"]
    await producer.open("go")
    await awaited(waiting)
    assert await consumer.notes() == ["other", "waited"]


async def test_a_stop_finishes_a_call_that_still_waits_for_its_value():
    producer, consumer = await workers(2)
    call = consumer.echo(producer.after("go", 7))
    stopping = al.stop(consumer, grace=HANG)
    await producer.open("go")
    assert await awaited(call) == 7
    await stopping


async def test_a_group_call_fails_with_its_first_failure_while_other_ranks_still_run():
    async def fail_on(self, rank, *_):
        if al.context().rank == rank:
            raise KeyError(rank)
        await self.hang()

    group = await al.spawn_group(Worker, 3)
    for wait in (awaited, blocked_on):
        for rank in range(3):
            with group.hang() as unfinished:
                refs = list(unfinished)
                refs[rank] = group[0].fail(KeyError(rank))
                for results in al.call(group, fail_on, rank), group.echo(al.scatter(refs)):
                    with results, pytest.raises(KeyError, match=f"On rank {rank} of 3"):
                        await wait(results)
