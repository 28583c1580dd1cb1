"""A waiter copies a small object itself, once its producer's memory is mapped."""

import threading

import numpy as np
import pytest
import torch

import actorlite as al
from cast import Worker, workers
from support import count_transfers, stores

pytestmark = pytest.mark.usefixtures("runtime")

SIZE = 5000  # floats: too many to travel inside the message
WARM_UP = 3  # reads, which map the memory and open the pin table


def mixed(_, fill):
    columns = torch.full((50, 100), fill, dtype=torch.int16).t()
    array = np.arange(SIZE) + fill
    return {"array": array, "tied": array, "columns": columns, "empty": np.ones(0), "n": fill}


def check_mixed(_, value, fill):
    assert np.array_equal(value["array"], np.arange(SIZE) + fill) and value["n"] == fill
    assert value["tied"] is value["array"] and value["empty"].shape == (0,)
    assert value["columns"].stride() == (1, 100) and (value["columns"] == fill).all()
    value["array"][:] = -1  # which no other reader may see


async def test_await_and_result_read_a_small_value_with_no_transfer():
    actor = await al.spawn(Worker)
    for fill in range(WARM_UP):
        await al.call(actor, mixed, fill)
    count_transfers()
    before = (await al.stats()).received["shm"]
    for fill in range(10):
        ref = al.call(actor, mixed, fill)
        check_mixed(None, await ref, fill), check_mixed(None, ref.result(), fill)
    assert count_transfers() == 0
    assert (await al.stats()).received["shm"] - before == 20 * 10 * SIZE


async def test_an_actor_reads_small_arguments_with_no_transfer():
    producer, consumer = await workers(2)
    for fill in range(10):
        if fill == WARM_UP:
            await al.call(consumer, count_transfers)
        ref = al.call(producer, mixed, fill)
        for _ in "unfinished", "finished":
            await al.call(consumer, check_mixed, ref, fill)
        await al.call(consumer, check_mixed, mixed(None, fill), fill)
    assert await al.call(consumer, count_transfers) == 0


async def test_a_group_call_reads_small_values_itself_and_large_ones_by_transfers():
    group = await al.spawn_group(Worker, 3)
    for fill in range(WARM_UP):
        await group.array(fill, SIZE)
    count_transfers()
    for sizes, transfers in ([SIZE] * 3, 0), ([SIZE, SIZE, 100 * SIZE], 1):
        arrays = await group.array(al.scatter([4, 5, 6]), al.scatter(sizes))
        assert [(len(a), set(a)) for a in arrays] == list(zip(sizes, [{4}, {5}, {6}], strict=True))
        assert count_transfers() == transfers


async def test_a_small_read_that_races_a_revoke_gives_the_value_or_an_error():
    def publish(self, fill):
        self.ref = al.put(np.full(10 * SIZE, fill, np.float32))
        return [self.ref]

    def replace(self):
        al.revoke(self.ref).result()
        self.ref = al.put(np.full(10 * SIZE, -1, np.float32))

    def read_until_lost(ref, fill):
        with pytest.raises(al.ObjectLostError, match="revoke"):
            while True:
                assert (ref.result() == fill).all()

    actor = await al.spawn(Worker)
    for fill in range(50):
        [ref] = await al.call(actor, publish, fill)
        assert (await ref == fill).all()
        replaced = al.call(actor, replace)
        read_until_lost(ref, fill)
        await replaced
    await al.stop(actor)


async def test_a_small_value_is_lost_with_its_producer():
    actor = await al.spawn(Worker)
    ref = actor.array(1, SIZE)
    for _ in range(WARM_UP):
        await ref
    await al.kill(actor)
    with pytest.raises(al.ObjectLostError):
        await ref


async def test_a_tensor_read_in_inference_mode_is_an_ordinary_one():
    ref = al.call(await al.spawn(Worker), lambda _: torch.ones(SIZE))
    with torch.inference_mode():
        assert not any(ref.result().is_inference() for _ in range(2 * WARM_UP))


async def test_threads_read_one_small_value_at_once():
    def read():
        totals.extend(ref.result().sum() for _ in range(200))

    actor, totals = await al.spawn(Worker), []
    ref = actor.array(2, SIZE)
    threads = [threading.Thread(target=read) for _ in range(4)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert totals == [2 * SIZE] * 800
    ref = None
    await stores(actor, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["torch", "cupy"])
async def test_a_small_gpu_tensor_is_read_on_the_readers_stream_with_no_transfer(library):
    def make(_, fill):
        import cupy

        if library == "cupy":
            return cupy.full(1000, fill), cupy.zeros(0)
        return torch.full((1000,), fill, device="cuda"), torch.zeros(0, device="cuda")

    def total(_, pair):
        return int(pair[0].sum()), type(pair[0]).__module__, len(pair[1])

    producer, consumer = await workers(2, gpus=0.5)
    await al.call(consumer, count_transfers)
    for fill in range(200):
        assert await al.call(consumer, total, al.call(producer, make, fill)) == (
            1000 * fill, library, 0
        )  # fmt: skip
    ref = al.call(producer, make, 1)
    await al.call(consumer, total, ref)  # so that it is complete, however busy the GPU is
    before = await al.call(consumer, count_transfers)
    assert [(await al.call(consumer, total, ref))[0] for _ in range(5)] == [1000] * 5
    assert await al.call(consumer, count_transfers) == before
    assert (await al.stats(consumer)).received == {"cuda_ipc": 206 * 8000}


@pytest.mark.gpu
async def test_a_snapshot_is_not_reused_while_a_readers_copy_waits_on_its_stream():
    def read_behind_other_work(self, refs):
        for _ in range(WARM_UP):
            refs[0].result()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**9)
            self.read = refs.pop().result()

    def total(self):
        torch.cuda.synchronize()
        return self.read.sum().item()

    producer, consumer = await workers(2, gpus=0.5)
    await al.call(consumer, read_behind_other_work, [producer.tensor(1, 1000)])
    for _ in range(50):
        await al.wait([producer.tensor(2, 1000)])
    assert await al.call(consumer, total) == 1000
    await stores(producer, 0)
