"""One suite that every route passes. The producer and the reader are real processes."""

import asyncio
import gc
import os
import re
import signal

import numpy as np
import pytest
import samples
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import actorlite as al
from actorlite._data import copier
from cast import LARGE, Worker, read_array, workers
from support import stores

ON_HOST = ["local", "shm", "tcp", "nixl", "nixl over tcp"]
ON_GPU = [
    pytest.param(f"{route} on gpu", marks=pytest.mark.gpu)
    for route in ("local", "cuda_ipc", "shm", "tcp", "nixl")
]


class Route:
    def __init__(self, title):
        self.title = title
        self.name, self.gpu = title.split()[0], title.endswith("on gpu")
        env = {"UCX_TLS": "tcp"} if title == "nixl over tcp" else {}
        self.options = al.options(env={**env, "OMP_NUM_THREADS": "1"}, gpus=0.25 * self.gpu)

    async def pair(self):
        if self.name == "local":
            return [await self.options.spawn(Worker)] * 2
        return await asyncio.gather(self.options.spawn(Worker), self.options.spawn(Worker))


@pytest.fixture(params=ON_HOST + ON_GPU)
def route(request, runtime):
    return Route(request.param)


@pytest.fixture(params=ON_HOST[1:])
async def impatient(request, nothing_is_left_over):
    async with al.start(read_timeout=2):
        yield Route(request.param)


async def test_any_value_arrives_bit_for_bit_in_every_way_of_reading(route):
    def publish(_, recipe, copy):
        return al.put(samples.build(recipe), copy=copy)

    def compare(_, ref, recipe, how, name):
        # So that small tensors are cut into several pieces too.
        copier.STAGED_ON_HOST = copier.STAGED_ON_GPU = 64 << 10
        expected = samples.build(recipe)
        into = samples.transform(expected, samples.blank_like) if how == "into" else None
        got = al.get(ref, transport=name, into=into, view=how == "view").result()
        return samples.same(got, expected) and (into is None or got is into)

    producer, reader = await route.pair()
    kinds = (
        [("torch", "cuda"), ("cupy", "cuda")] if route.gpu else [("torch", "cpu"), ("numpy", "cpu")]
    )

    @settings(
        max_examples=60 if route.gpu else 150, phases=["generate"] if route.gpu else tuple(Phase)
    )
    @given(samples.values(kinds), st.booleans(), st.sampled_from(["copy", "view", "into"]))
    def check(recipe, copy, how):
        ref = al.call(producer, publish, recipe, copy).result()
        assert al.call(reader, compare, al.by_ref(ref), recipe, how, route.name).result()

    check()
    assert set((await al.stats(reader)).received) - {"inline"} == {route.name}


async def test_concurrent_reads_of_reused_memory_each_get_their_own_values(route):
    def publish(self, fill, size):
        make = self.tensor if al.context().gpus else self.array
        return al.put({"a": make(fill, size), "b": make(-fill, 9)}, copy=fill % 2 == 0)

    async def read(_, ref, name):
        value = await al.get(ref, transport=name)
        return [(len(t), t.min().item(), t.max().item()) for t in value.values()]

    async def one(n):
        size = 1 + n * 7919 % (2 * LARGE)  # addresses come back, smaller and larger
        ref = await al.call(producer, publish, n, size)
        assert await al.call(reader, read, al.by_ref(ref), name) == [(size, n, n), (9, -n, -n)]

    (producer, reader), name = await route.pair(), route.name
    for batch in range(0, 96, 8):
        await asyncio.gather(*map(one, range(batch, batch + 8)))
    await stores(producer, 0)
    for actor in (producer, reader):
        await al.trim(actor)
        stats = await al.stats(actor)
        assert (stats.reserved_bytes, stats.nixl_regions) == (0, 0)


async def test_a_changed_live_tensor_gives_an_error_and_not_torn_values(route):
    def publish(self):
        self.live = self.tensor(1)
        return al.put(self.live, copy=False)

    def read(_, ref, name):
        return al.get(ref, transport=name).result().sum().item()

    producer, reader = await route.pair()
    ref = al.by_ref(await al.call(producer, publish))
    assert await al.call(reader, read, ref, route.name) == LARGE
    await al.call(producer, lambda self: self.live[5:6].add_(1).item())
    with pytest.raises(al.TransferError, match=r"float32 tensor of shape \(262144,\) was changed"):
        await al.call(reader, read, ref, route.name)


@pytest.mark.parametrize("copy", [True, False])
async def test_a_producer_killed_during_reads_gives_right_values_or_typed_errors(impatient, copy):
    async def read_and_kill(_, ref, name, pid):
        await al.get(ref, transport=name)
        reads = [al.get(ref, transport=name) for _ in range(12)]
        await reads[0]
        os.kill(pid, signal.SIGKILL)
        results = await asyncio.gather(*reads, return_exceptions=True)
        return {type(r) if isinstance(r, Exception) else bool((r == 3).all()) for r in results}

    producer, reader = await impatient.pair()
    ref = al.by_ref(await al.call(producer, lambda s: al.put(s.array(3, 32 * LARGE), copy=copy)))
    outcomes = await al.call(reader, read_and_kill, ref, impatient.name, await producer.pid())
    assert True in outcomes and outcomes <= {True, al.ObjectLostError}
    await al.kill(producer)
    with pytest.raises(al.ObjectLostError):
        await al.call(reader, read_array, ref, impatient.name)


async def test_a_reader_killed_during_reads_leaves_the_producer_free(impatient, capsys):
    def read_and_die(_, ref, name):
        al.get(ref, transport=name).result()
        reads = [al.get(ref, transport=name) for _ in range(12)]
        reads[0].result()
        os.kill(os.getpid(), signal.SIGKILL)

    producer, reader = await impatient.pair()
    ref = await al.call(producer, lambda self: al.put(self.array(3, 32 * LARGE), copy=False))
    with pytest.raises(al.ActorDiedError):
        await al.call(reader, read_and_die, al.by_ref(ref), impatient.name)
    successor = await impatient.options.spawn(Worker)
    try:
        assert await al.call(successor, read_array, al.by_ref(ref), impatient.name) == {3}
    except al.ObjectLostError:
        await al.kill(producer)  # so that all of its output has come
        by_ucx = re.search(r"ucp_request.inl:\d+ +Fatal: unexpected error", capsys.readouterr().err)
        if by_ucx and impatient.title == "nixl over tcp":
            pytest.xfail("UCX aborts when it cannot send a reply: a limit in docs/transports.md")
        raise
    del ref
    gc.collect()
    await stores(producer, 0)


async def test_a_producer_stopped_mid_read_gives_an_error_and_no_late_write(impatient):
    async def read_and_stop(self, ref, small, name, pid):
        self.buffer = np.zeros(128 * LARGE, np.float32)
        for _ in range(20):  # reads that end at once must not make the next one less careful
            await al.get(small, transport=name)
        await al.get(ref, transport=name, into=self.buffer)
        self.buffer[:] = 0
        for _ in range(10):
            reading = al.get(ref, transport=name, into=self.buffer)
            while not self.buffer[0]:  # the first bytes have landed
                await asyncio.sleep(0)
            os.kill(pid, signal.SIGSTOP)
            try:
                await reading
                assert (self.buffer == 3).all()  # the producer had done its part before it stopped
            finally:
                self.buffer[:] = 0
            os.kill(pid, signal.SIGCONT)

    (producer, reader), name = await impatient.pair(), impatient.name
    ref = al.by_ref(await al.call(producer, lambda s: al.put(s.array(3, 128 * LARGE), copy=False)))
    small, pid = al.by_ref(producer.array(3, 4096)), await producer.pid()
    try:
        with pytest.raises(al.TransferError, match="has not answered a read"):
            await al.call(reader, read_and_stop, ref, small, name, pid)
    finally:
        os.kill(pid, signal.SIGCONT)
    assert await al.call(reader, read_array, ref, name) == {3}
    assert not await al.call(reader, lambda self: self.buffer.any())


@pytest.mark.parametrize("route", ON_HOST, indirect=True)
async def test_a_cancelled_read_ends_only_after_its_writes_have_stopped(route):
    async def cancel_mid_read(_, ref, name):
        buffer = np.zeros(128 * LARGE, np.float32)
        task = asyncio.ensure_future(al.get(ref, transport=name, into=buffer))
        while not buffer[0]:
            await asyncio.sleep(0)
        while task.cancel():  # again and again, as anyio does
            await asyncio.sleep(0)
        buffer[:] = 0
        await al.get(ref, transport=name)  # time for a stray write to land
        return buffer.any()

    producer, reader = await route.pair()
    ref = await al.call(producer, lambda self: al.put(self.array(3, 128 * LARGE), copy=False))
    assert not await al.call(reader, cancel_mid_read, al.by_ref(ref), route.name)


async def test_a_forced_route_that_cannot_serve_says_why(runtime):
    (producer,) = await workers(1)
    theirs, mine = producer.array(), al.put(torch.ones(LARGE))
    for ref, name, reason in [
        (theirs, "cuda_ipc", "needs both the tensor and its reader on a GPU"),
        (theirs, "Local ", "only in the process that stores the value"),
        (theirs, "inline", "only host tensors of a few KiB"),
        (mine, "nixl", "only between two processes"),
    ]:
        with pytest.raises(al.TransferError, match=reason):
            await al.get(ref, transport=name)
    for name in ("shm", "tcp"):
        assert (await al.get(mine, transport=name)).sum() == LARGE
    with pytest.raises(ValueError, match="Did you mean 'nixl'"):
        al.get(theirs, transport="nixel")
