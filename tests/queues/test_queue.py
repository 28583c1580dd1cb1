"""Queues between real processes."""

import asyncio
import itertools
import os
import random

import numpy as np
import pytest

import actorlite as al
from actorlite._calls.process import Process
from actorlite._queues import service
from cast import LARGE, Worker, workers
from support import eventually, freeze, stores

pytestmark = pytest.mark.usefixtures("runtime")


async def counts(queue):
    stats = await queue.stats()
    return stats.size, stats.dropped, stats.lost


async def test_items_leave_in_order_and_a_closed_queue_gives_what_is_left():
    def produce(_, queue):
        for n in range(500):
            queue.put(n).result()
        queue.close().result()

    queue, (putter, getter) = al.Queue(maxsize=8), await workers(2)
    al.call(putter, produce, queue)
    assert [await queue.get(), queue.get().result(), *await queue.get_many(8)] == list(range(10))
    assert await al.call(getter, lambda _, q: [*itertools.islice(q, 485)], queue) == [
        *range(10, 495)
    ]
    assert await anext(queue) == 495 and await queue.get_many(8) == [496, 497, 498, 499]
    assert [item async for item in queue] == list(queue) == []
    for operation in (queue.get(), queue.get_many(2), queue.put(1)):
        with pytest.raises(al.QueueClosedError):
            await operation


async def test_tensors_go_straight_from_putter_to_getter_and_are_then_freed():
    def produce(self, queue):
        queue.put(array := self.array(1)).result()
        array[:] = 9

    queue, (putter, getter, source) = al.Queue(), await workers(3)
    await al.call(putter, produce, queue)
    await queue.put(source.array(2))
    await queue.put(al.by_ref(ref := al.put(3)))
    assert await al.call(getter, lambda _, q: [a.sum() for a in q.get_many(2).result()], queue) == [
        LARGE,
        2 * LARGE,
    ]
    assert await queue.get() == ref and not (await al.stats()).received
    assert (await al.stats(getter)).received == {"shm": 8 * LARGE}
    await stores(putter, 0)
    await stores(source, 0)


@pytest.mark.gpu
async def test_a_gpu_tensor_goes_by_cuda_ipc():
    queue, (putter, getter) = al.Queue(2), await workers(2, gpus=0.5)
    al.call(putter, lambda self, q: [q.put(self.tensor(n)).result() for n in range(20)], queue)
    got = al.call(getter, lambda _, q: [next(q).unique().tolist() for _ in range(20)], queue)
    assert await got == [[n] for n in range(20)]
    assert set((await al.stats(getter)).received) == {"cuda_ipc"}


async def test_a_putter_waits_for_room_and_a_put_that_is_given_up_adds_nothing():
    queue = al.Queue(maxsize=1)
    await queue.put(0)
    with pytest.raises(TimeoutError, match="no room"):
        await queue.put(np.ones(LARGE), timeout=0)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(queue.put(np.ones(LARGE)), 0.01)
    await stores(None, 0)
    waiting, refused = queue.put(1), queue.put(2)
    assert await counts(queue) == (1, 0, 0) and await queue.get() == 0
    await waiting
    await queue.close()
    with pytest.raises(al.QueueClosedError):
        await refused
    assert list(queue) == [1]


async def test_a_get_that_is_given_up_takes_no_item():
    queue = al.Queue()
    with pytest.raises(TimeoutError, match="in time"):
        await queue.get(timeout=0)
    polled = queue.get()
    with pytest.raises(TimeoutError, match="has taken none"):
        polled.result(timeout=0.01)
    for n in range(3):
        await queue.put(n)
    with pytest.raises(TimeoutError):
        await queue.get_many(4, timeout=0.01)
    dropped = queue.get_many(2)
    assert await counts(queue) == (1, 0, 0)
    await queue.close()
    assert await queue.get(timeout=0) == 2
    waiting = queue.get()  # which is not told of the end, as items may yet come back
    del dropped
    assert [await waiting, await polled, await polled] == [0, 1, 1]


async def test_older_versions_are_dropped_and_counted_which_makes_room():
    queue = al.Queue(maxsize=2)
    puts = [queue.put(n, version=None if n == 1 else n) for n in range(6)]
    assert await queue.get_many(2, min_version=4) == [1, 4]
    await asyncio.gather(*puts)
    assert await counts(queue) == (1, 3, 0)


async def test_the_items_of_a_dead_putter_are_skipped_and_counted():
    def produce(self, queue):
        return [queue.put(item).result() for item in (self.array(), "small")]

    queue, (first, second) = al.Queue(), await workers(2)
    await al.call(first, lambda self, q: q.put(self.array()).result(), queue)
    await queue.put("kept")
    await al.call(second, produce, queue)
    lent = queue.get_many(2)
    await queue.stats()
    await asyncio.gather(al.kill(first), al.kill(second))
    await queue.put("last")
    assert await lent == ["kept", "last"] and await counts(queue) == (0, 0, 3)


async def test_an_item_that_no_getter_can_read_fails_one_and_the_others_stay():
    class Poison:
        def __reduce__(self):
            return int, ("x",)

    queue, source = al.Queue(), await al.spawn(Worker)
    for item in (0, Poison(), source.fail(KeyError("this")), source.after("go", 3)):
        await queue.put(item)
    with pytest.raises(al.SerializationError):
        await queue.get_many(2)
    assert await queue.get() == 0
    with pytest.raises(KeyError, match="this"):
        await queue.get()
    with pytest.raises(TimeoutError):
        await queue.get(timeout=0)
    await source.open("go")
    assert await queue.get() == 3


@pytest.mark.parametrize("error", [MemoryError, al.StoreFullError, al.QueueClosedError])
async def test_a_failed_ref_is_used_up_and_ends_no_loop_whatever_its_error(error):
    queue, source = al.Queue(), await al.spawn(Worker)
    for item in (source.fail(error("its own")), source.fail(error("its own")), 1):
        await queue.put(item)
    with pytest.raises(error, match="its own"):
        next(queue)
    with pytest.raises(error, match="its own"):
        await anext(queue)
    assert await queue.get() == 1


@pytest.mark.parametrize("runtime", [{"read_timeout": 0.3}], indirect=True)
async def test_a_queue_ends_with_its_home_and_a_time_limit_outlasts_a_silent_one():
    home = await al.spawn(Worker)
    queue = await al.call(home, lambda _: al.Queue())
    await queue.put(1)
    assert await queue.get() == 1
    waiting = queue.get()
    await freeze(await home.pid())
    with pytest.raises(TimeoutError, match="does not answer"):
        await queue.get(timeout=0)
    await al.kill(home)
    for operation in (waiting, queue.put(1), queue.stats()):
        with pytest.raises(al.ActorDiedError, match="The queue has ended with the process"):
            await operation
    await queue.close()


async def test_a_queue_that_no_process_has_frees_its_items():
    queue, putter = al.Queue(), await al.spawn(Worker)
    await al.call(putter, lambda self, q: q.put(self.array()).result(), queue)
    await stores(putter, 1)
    del queue
    await stores(putter, 0)
    assert not service.of(Process.current).queues


async def test_misuse_is_refused():
    queue = al.Queue(2)
    for misuse, error, text in [
        (lambda: al.Queue(-1), ValueError, "maxsize"),
        (lambda: queue.get_many(3), ValueError, "at most 2 items"),
        (lambda: queue.get_many(0), ValueError, "count"),
        (lambda: queue.put(1, version="3"), TypeError, "version must be a number"),
        (lambda: queue.get(min_version=float("nan")), ValueError, "min_version"),
        (lambda: queue.get(timeout="1"), TypeError, "timeout"),
        (lambda: queue.put(n for n in ()), al.SerializationError, "item"),
    ]:
        with pytest.raises(error, match=text):
            misuse()
    assert await counts(queue) == (0, 0, 0)


class Party:
    """Writes each item to a file as it is put or got, so that the record outlasts a kill."""

    def __init__(self, queue, folder, name):
        self.queue, self.name, self.chance = queue, name, random.Random(name)
        self.file = os.open(folder / name, os.O_WRONLY | os.O_CREAT)

    async def impatiently(self, make):
        """Give the outcome in a list, which is empty if the wait was given up."""
        seconds, how = self.chance.random() / 1000, self.chance.randrange(3)
        try:
            if how == 0:
                return [await make(timeout=seconds)]
            task = asyncio.ensure_future(make())
            await asyncio.sleep(seconds * (how - 1))
            task.cancel()
            return [await task]
        except (TimeoutError, asyncio.CancelledError):
            return []

    async def put(self, count):
        for n in range(count):
            item = f"{self.name}-{n}", np.full(LARGE if n % 10 == 0 else 1, n, np.int32)
            if await self.impatiently(lambda item=item, **limit: self.queue.put(item, **limit)):
                os.write(self.file, f"{item[0]}\n".encode())

    async def get(self):
        def take(**limit):
            return self.queue.get_many(self.chance.randint(1, 3), **limit)

        try:
            while True:
                for name, array in itertools.chain(*await self.impatiently(take)):
                    assert array.min() == array.max() == int(name.partition("-")[2])
                    os.write(self.file, f"{name}\n".encode())
        except al.QueueClosedError:
            return


@pytest.mark.parametrize("killed", ["", "put", "get"])
async def test_no_item_comes_twice_or_is_lost_to_a_wait_that_is_given_up(tmp_path, killed):
    def lines(pattern):
        return [line for path in tmp_path.glob(pattern) for line in path.read_text().split()]

    queue, names = al.Queue(maxsize=4), [f"{role}{n}" for role in ("put", "get") for n in range(4)]
    spawns = (al.spawn(Party, queue, tmp_path, name) for name in names)
    parties = dict(zip(names, await asyncio.gather(*spawns), strict=True))
    calls = {n: party.put(600) if "put" in n else party.get() for n, party in parties.items()}
    for n in range(2 * bool(killed)):
        await eventually(lambda n=n: len(lines("get*")) > 100 * (n + 1))
        calls.pop(f"{killed}{n}")._slot.mark_seen()
        await al.kill(parties[f"{killed}{n}"])
    putting = [call for name, call in calls.items() if "put" in name]
    while (await al.wait(putting, count=len(putting), timeout=0.01))[1]:
        assert (await queue.stats()).size <= 4 + 4 * 3  # and what the getters have given back
    await queue.close()
    await al.gather(calls.values())
    put, got, lost = set(lines("put*")), lines("get*"), (await queue.stats()).lost
    missing = put - set(got)
    assert len(set(got)) == len(got) > 300
    if killed == "get":
        assert len(missing) <= 2 * 16  # those that each had been lent
    else:
        assert len(missing) <= lost and {name[:4] for name in missing} <= {"put0", "put1"}
    assert killed == "put" or not lost
    await al.kill(al.Group(parties.values()))
