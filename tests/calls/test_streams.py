"""Generators as streams."""

import asyncio
import contextlib
import functools
import gc
import itertools
import os
import signal

import anyio
import numpy as np
import pytest

import actorlite as al
from actorlite._api.spawning import STREAM_AHEAD
from actorlite._worker.stream_sender import WINDOW_BYTES
from cast import LARGE, Worker
from support import eventually, freeze, has_noted, stores

pytestmark = pytest.mark.usefixtures("runtime")


def passing_through(method):
    return functools.wraps(method)(lambda *args, **kwargs: method(*args, **kwargs))


class Source(Worker):
    made = 0

    def plain(self, count=None, make=None, error=None):
        self.log.append("began")
        try:
            for n in range(count) if count is not None else itertools.count():
                self.made += 1
                yield make(n) if make else n
            if error:
                raise error
        finally:
            self.log.append("closed")

    async def awaiting(self, *args, gate=None, **kwargs):
        with contextlib.closing(self.plain(*args, **kwargs)) as items:
            for item in items:
                if gate:
                    await self.after(gate)
                yield item

    decorated = passing_through(awaiting)

    def count_made(self):
        return self.made


@pytest.fixture
async def source(runtime):
    return await al.spawn(Source)


@pytest.fixture(params=["plain", "awaiting"])
def generate(request, source):
    return getattr(source, request.param)


async def test_items_arrive_in_order_by_async_for_and_by_for(generate):
    assert [n async for n in generate(1000)] == list(generate(1000)) == list(range(1000))
    assert list(generate(0)) == [] and isinstance(generate(0), al.Stream)


async def test_a_decorated_generator_a_function_and_a_group_stream_too(source):
    def extension(self, start):
        yield from (start, self.pid())

    assert list(source.decorated(2)) == list(al.call(source, Source.plain, 2)) == [0, 1]
    assert list(al.call(source, extension, al.put(5))) == [5, await source.pid()]
    assert list(al.balance([source]).plain(1)) == [0]
    assert [list(stream) for stream in al.Group([source] * 2).plain(al.scatter([1, 2]))] == [
        [0],
        [0, 1],
    ]


async def test_items_hold_tensors_and_refs_and_do_not_change(source, generate):
    other = await al.spawn(Worker)

    def make_with(ref):
        def make(n):
            buffer[:] = n
            return buffer, other.echo(n), ref

        buffer = np.zeros(LARGE)
        return make

    seen = [
        (a.sum(), await r, await s) async for a, r, s in generate(40, make_with(other.echo("x")))
    ]
    assert seen == [(n * LARGE, n, "x") for n in range(40)]
    assert (await al.stats()).received == {"shm": 40 * 8 * LARGE}


async def test_an_error_arrives_after_the_items_before_it(source, generate):
    seen = []
    with pytest.raises(KeyError, match="late") as caught:
        async for n in generate(50, error=KeyError("late")):
            seen.append(n)
    assert seen == list(range(50)) and "in plain" in str(caught.value.__cause__)
    stream = generate(3, lambda n: n if n < 2 else __import__("threading").Lock())
    assert [next(stream), next(stream)] == [0, 1]
    with pytest.raises(al.SerializationError, match="yield from Source"):
        next(stream)
    assert list(stream) == [] and (await source.notes()).count("closed") == 2
    with pytest.raises(TypeError, match="unexpected keyword"):
        list(source.plain(wrong=1))


async def test_a_crash_arrives_after_the_items_that_had_come(source):
    stream = source.plain(5)
    assert await anext(stream) == 0
    endless = source.plain()
    await eventually(lambda: source.count_made().result() == 5 + STREAM_AHEAD)
    await al.kill(source)
    assert (
        list(stream) == [1, 2, 3, 4]
        and list(itertools.islice(endless, STREAM_AHEAD))[-1] == STREAM_AHEAD - 1
    )
    with pytest.raises(al.ActorDiedError):
        next(endless)


@pytest.mark.parametrize(("size", "ahead"), [(0, STREAM_AHEAD), (WINDOW_BYTES // 4, 4)])
async def test_a_slow_reader_bounds_its_own_stream_and_no_other(source, generate, size, ahead):
    async with generate(make=lambda n: np.zeros(size, np.uint8)) as slow:
        await eventually(lambda: source.count_made().result() == ahead)
        assert len(list(generate(500))) == 500
        assert await source.count_made() == ahead + 500
        assert (await al.stats(source)).bytes == ahead * size
        for _ in range(2 * ahead):
            await anext(slow)
    await stores(source, 0)


@pytest.mark.parametrize("how", ["aclose", "async with", "with", "break", "drop", "al.cancel"])
async def test_leaving_a_stream_closes_its_generator(source, generate, how):
    gc.disable()
    try:
        streams = [generate(make=lambda n: np.ones(LARGE))]
        await anext(streams[0])
        if how in ("aclose", "al.cancel"):
            await (streams[0].aclose() if how == "aclose" else al.cancel(streams[0]))
            assert await source.notes() == ["began", "closed"]
            with (
                contextlib.nullcontext()
                if how == "aclose"
                else pytest.raises(al.CallCancelledError)
            ):
                assert list(streams[0]) == []
        elif how == "async with":
            async with streams[0]:
                pass
            assert await source.notes() == ["began", "closed"]
        elif how == "with":
            with streams[0]:
                pass
        elif how == "break":
            async for _ in streams.pop():
                break
        else:
            streams.clear()
        await has_noted(source, "closed")
        await stores(source, 0)
    finally:
        gc.enable()


async def test_a_reader_cancelled_before_the_first_item_closes_it_even_under_anyio(source):
    async def read(stream):
        async with stream:
            await anext(stream)

    streams = [source.awaiting(gate="never") for _ in range(2)]
    await eventually(lambda: source.count_made().result() == 2)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(anext(streams[0]), 0.01)
    with pytest.raises(al.CallCancelledError, match="before its end"):
        await anext(streams[0])
    with anyio.move_on_after(0.01):
        await read(streams[1])
    await eventually(lambda: source.notes().result().count("closed") == 2)


async def test_a_generator_that_swallows_the_cancellation_is_still_closed(source):
    async def stubborn(self):
        try:
            while True:
                with contextlib.suppress(asyncio.CancelledError):
                    await self.hang()
                yield
        finally:
            await asyncio.sleep(0)
            self.log.append("closed")

    stream = al.call(source, stubborn)
    await has_noted(source, "hang began")
    await stream.aclose()
    assert "closed" in await source.notes()


async def test_a_dead_readers_streams_are_closed(source):
    reader = await al.spawn(Worker)
    await al.call(reader, lambda self: self.keep(s := source.plain()) or next(s))
    await al.kill(reader)
    await has_noted(source, "closed")


async def test_a_stream_holds_a_slot_and_one_closed_in_the_queue_never_begins():
    source = await al.options(max_concurrency=1).spawn(Source)
    first, second, after = source.plain(), source.plain(), source.echo(1)
    await anext(first)
    await second.aclose()
    assert not (await al.wait([after], timeout=0.05))[0]
    await first.aclose()
    assert await after == 1 and await source.notes() == ["began", "closed"]


async def test_a_generator_that_never_awaits_lets_other_calls_in(source):
    async def drain():
        async for _ in source.awaiting():
            pass

    task = asyncio.create_task(drain())
    await eventually(lambda: source.count_made().result() > 10 * STREAM_AHEAD)
    task.cancel()
    await has_noted(source, "closed")


async def test_misuse_of_a_stream_says_what_to_do(source):
    with pytest.raises(TypeError, match="async for"):
        await source.plain(1)
    with pytest.raises(TypeError, match="read by the process that opened it"):
        source.echo(source.plain(1))
    with pytest.raises(RuntimeError, match="same actor"):
        await al.call(source, lambda _: list(al.context().handle.plain(1)))


async def test_a_thousand_streams_with_hang_ups_leave_nothing_open(source):
    async def client(n):
        async with source.awaiting(100) as stream:
            return [await anext(stream) for _ in range(100 if n % 3 else n % 7)]

    results = await asyncio.gather(*map(client, range(1000)))
    assert all(got == list(range(100 if n % 3 else n % 7)) for n, got in enumerate(results))
    notes = await source.notes()
    assert notes.count("began") == notes.count("closed")
    assert await al.call(source, lambda _: len(asyncio.all_tasks())) == 1


async def test_a_stream_flows_while_a_gigabyte_moves_between_the_same_processes(source):
    size = 1 << 30
    ref = await al.call(source, lambda _: al.put(np.zeros(size, np.uint8), copy=False))
    target = np.ones(size, np.uint8)
    reading, during = asyncio.ensure_future(al.get(ref, into=target, transport="tcp")), 0
    async for _ in source.awaiting():
        during += bool(not target[0] and target[-1])
        if reading.done():
            break
    assert during > 2 * STREAM_AHEAD and not (await reading)[:: os.sysconf("SC_PAGESIZE")].any()


@pytest.mark.parametrize(("size", "taken"), [(0, STREAM_AHEAD // 2), (WINDOW_BYTES // 2, 3)])
async def test_a_finally_that_awaits_runs_to_its_end(source, size, taken):
    async def careful(self):
        try:
            while True:
                yield np.zeros(size, np.uint8)
        finally:
            await asyncio.sleep(0.002)
            self.log.append("closed")

    for _ in range(10):
        async with al.call(source, careful) as stream:
            for _ in range(taken):
                await anext(stream)
    assert await source.notes() == ["closed"] * 10


async def test_a_generator_pauses_before_it_has_filled_its_store():
    def frames(self):
        for n in range(40):
            yield np.full(1 << 20, n, np.uint8)

    actor = await al.options(store_limit="16 MiB").spawn(Source)
    stream = al.call(actor, frames)
    for _ in range(30):
        await actor.pid()  # each gives the generator a turn
    assert [frame[0] async for frame in stream] == list(range(40))


async def test_a_slow_generator_that_never_awaits_lets_an_urgent_call_in_after_each_item(source):
    stream = source.awaiting(make=lambda n: __import__("time").sleep(0.05))
    await anext(stream)
    assert await al.call(source, al.urgent(lambda self: self.made)) < STREAM_AHEAD // 2
    await al.cancel([stream])


async def test_a_method_that_returns_a_generator_is_told_to_yield(source):
    with pytest.raises(al.SerializationError, match="yield from"):
        await al.call(source, lambda self: self.plain())


async def test_a_stream_that_has_lost_an_item_never_ends_normally(generate):
    class Unloadable:
        def __reduce__(self):
            return int, ("not a number",)

    stream = generate(5, lambda n: Unloadable() if n == 1 else n)
    assert await anext(stream) == 0
    with pytest.raises(al.SerializationError):
        await anext(stream)
    for _ in range(2):
        with pytest.raises(al.CallCancelledError, match=r"before its end.*SerializationError"):
            await anext(stream)


@pytest.mark.parametrize("runtime", [{"read_timeout": 1, "transports": ["tcp"]}], indirect=True)
async def test_a_stream_whose_item_timed_out_never_ends_normally(source):
    pid, stream = await source.pid(), source.plain(3, lambda n: np.full(LARGE, n))
    await has_noted(source, "closed"), await freeze(pid)
    try:
        with pytest.raises(al.TransferError):
            await anext(stream)
    finally:
        os.kill(pid, signal.SIGCONT)
    with pytest.raises(al.CallCancelledError, match="before its end"):
        await anext(stream)


@pytest.mark.parametrize("ahead", [1, 5, 300])
async def test_stream_ahead_sets_how_far_a_generator_runs_ahead(ahead):
    def numbers(self):
        for self.made in itertools.count(1):
            yield self.made

    actor = await al.options(stream_ahead=ahead).spawn(Worker)
    async with al.call(actor, numbers) as stream:
        await eventually(lambda: al.call(actor, lambda self: vars(self).get("made") == ahead))
        for _ in range(20):
            assert await al.call(actor, lambda self: self.made) == ahead
        assert list(itertools.islice(stream, 1000)) == list(range(1, 1001))
    with pytest.raises(ValueError, match="stream_ahead must be a whole number, 1 or more"):
        al.options(stream_ahead=0)
