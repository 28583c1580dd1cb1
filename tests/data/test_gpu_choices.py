"""Live tensors, views and `into=` on a GPU, and GPUs that are short of something."""

import asyncio
import os
import signal

import numpy as np
import pytest
import torch

import actorlite as al
from actorlite._data import copier
from cast import LARGE, Worker, workers
from support import stores

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("runtime")]

HALF_A_SECOND = 10**9  # GPU cycles
EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


def publish(self, fill, size=LARGE):
    self.live = self.tensor(fill, size)
    return al.put(self.live, copy=False)


async def test_a_learner_views_a_live_batch_with_no_copy_at_all():
    def look(self, ref):
        before = torch.cuda.memory_allocated()
        self.view = al.get(ref, view=True).result()
        return self.view.sum().item(), torch.cuda.memory_allocated() - before

    producer, learner = await workers(2, gpus=0.5)
    ref = await al.call(producer, publish, 2)
    assert await al.call(learner, look, al.by_ref(ref)) == (2 * LARGE, 0)
    assert (await al.stats(producer)).reserved_bytes == 0
    await al.call(producer, lambda self: self.live.fill_(3).sum().item())  # breaks the rules
    assert await al.call(learner, lambda self: self.view.sum().item()) == 3 * LARGE
    with pytest.raises(TimeoutError, match="by Worker"):
        await al.call(producer, lambda _, ref: al.revoke(ref, 0.1).result(), al.by_ref(ref))
    await al.call(learner, lambda self: delattr(self, "view"))
    await al.call(producer, lambda _, ref: al.revoke(ref).result(), al.by_ref(ref))
    assert (await al.stats(producer)).objects == 0


@pytest.mark.parametrize(
    ("route", "env"), [("cuda_ipc", {}), ("cuda_ipc", EXPANDABLE), ("nixl", {})]
)
async def test_an_address_that_comes_back_gives_the_new_data(route, env):
    def republish(self, fill, size):
        if hasattr(self, "ref"):
            al.revoke(self.ref).result()
            self.live.untyped_storage().resize_(0)
        torch.cuda.empty_cache()
        self.ref = publish(self, fill, size)
        return self.ref, self.live.data_ptr()

    def read(_, ref):
        tensor = al.get(ref, transport=route).result()
        return tensor.min().item(), tensor.max().item(), len(tensor)

    (producer, reader), addresses = await workers(2, gpus=0.5, env=env), []
    for fill, mib in enumerate([64, 64, 32, 128, 64, 64]):
        ref, address = await al.call(producer, republish, fill, mib * LARGE)
        assert await al.call(reader, read, al.by_ref(ref)) == (fill, fill, mib * LARGE)
        addresses.append(address)
    assert len(set(addresses)) < len(addresses)
    await al.call(producer, lambda self: delattr(self, "ref"))


@pytest.mark.parametrize("side", ["producer", "reader"])
async def test_expandable_segments_need_no_setting_and_no_ptrace(side):
    def forbid_ptrace(_):
        import ctypes

        libc, nothing = ctypes.CDLL(None), (ctypes.c_uint32 * 6)()
        header = (ctypes.c_uint32 * 2)(0x20080522, 0)
        return libc.prctl(4, 0, 0, 0, 0), libc.capset(header, nothing)  # not dumpable, no rights

    def make(self, copy):
        self.live = torch.arange(count, device="cuda")
        return al.put([self.live, self.live[5:9]], copy=copy)

    def read(_, ref, route):
        into = [torch.empty(n, dtype=torch.int64, device="cuda") for n in (count, 4)]
        expected = torch.arange(count, device="cuda")
        reads = [
            al.get(ref, transport=route, **how) for how in ({}, {"view": True}, {"into": into})
        ]
        return all(
            torch.equal(whole, expected) and torch.equal(part, expected[5:9])
            for whole, part in (read.result() for read in reads)
        )

    count = copier.STAGED_ON_GPU  # eight staged pieces
    producer, reader = await asyncio.gather(
        *(
            al.options(gpus=0.5, env=EXPANDABLE if name == side else {}).spawn(Worker)
            for name in ("producer", "reader")
        )
    )
    for actor in (producer, reader):
        assert await al.call(actor, forbid_ptrace) == (0, 0)
    for copy in (False, True):
        ref = al.by_ref(await al.call(producer, make, copy))
        assert await al.call(reader, read, ref, None)
        assert copy or not (await al.stats(producer)).reserved_bytes
        assert await al.call(reader, read, ref, "nixl")
        if not copy:  # three reads at once, each with two pieces, and half a one for its last bytes
            staged = (await al.stats(producer)).reserved_bytes
            windows = staged / copier.STAGED_ON_GPU
            assert 0 < windows <= 7.5 if side == "producer" else not windows, windows
    assert set((await al.stats(reader)).received) == {"cuda_ipc", "nixl"}


async def test_a_kernel_still_writing_or_still_reading_is_waited_for():
    def produce(self, fill):
        with torch.cuda.stream(self.side):
            tensor = torch.zeros(LARGE, device="cuda")
            torch.cuda._sleep(HALF_A_SECOND)
            return al.put(tensor.fill_(fill), copy=fill % 2 == 0)

    def consume(self, ref):
        view = al.get(ref, view=True).result()
        with torch.cuda.stream(self.side):
            torch.cuda._sleep(2 * HALF_A_SECOND)
            self.sum = view.sum()  # and the view is dropped before this runs

    def scribble(self):
        with torch.cuda.stream(self.side):
            return [self.tensor(-5) for _ in range(3)]

    def finish(self):
        self.side.synchronize()
        return self.sum.item()

    producer, consumer = actors = await workers(2, gpus=0.5)
    for actor in actors:
        await al.call(actor, lambda self: setattr(self, "side", torch.cuda.Stream()))
    for fill in (1, 2, 3, 4):
        await al.call(consumer, consume, al.by_ref(await al.call(producer, produce, fill)))
        for _ in range(3):
            await al.call(producer, scribble)
        assert await al.call(consumer, finish) == fill * LARGE


async def test_a_view_outlives_its_producer():
    def keep_views(self, refs):
        self.kept = [al.get(ref, view=True).result() for ref in refs]

    producer, reader = await workers(2, gpus=0.5)
    await al.call(reader, keep_views, [producer.tensor(2), await al.call(producer, publish, 3)])
    await al.kill(producer)
    await al.call(reader, lambda self: self.tensor(9, 256 * LARGE).sum().item())
    assert await al.call(reader, lambda self: self.total(*self.kept)) == 5 * LARGE
    await reader.forget()
    assert await reader.total(reader.tensor()) == LARGE


@pytest.mark.parametrize("route", ["cuda_ipc", "nixl"])
async def test_a_producer_killed_during_reads_leaves_the_reader_alive(route):
    async def read_and_kill(_, ref, pid):
        await al.get(ref, transport=route)
        reads = [al.get(ref, transport=route) for _ in range(12)]
        await reads[0]
        os.kill(pid, signal.SIGKILL)
        results = await asyncio.gather(*reads, return_exceptions=True)
        return {type(r) if isinstance(r, Exception) else bool((r == 3).all()) for r in results}

    producer, reader = await workers(2, gpus=0.5)
    ref = al.by_ref(producer.tensor(3, 256 * LARGE))
    outcomes = await al.call(reader, read_and_kill, ref, await producer.pid())
    assert True in outcomes and outcomes <= {True, al.ObjectLostError}
    assert await reader.total(reader.tensor()) == LARGE


async def test_cupy_arrays_are_values_on_their_own_streams_and_numpy_on_the_host():
    def make(_):
        import cupy

        with cupy.cuda.Stream(non_blocking=True) as stream:
            array = cupy.zeros(LARGE, "f4")
            with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
                torch.cuda._sleep(HALF_A_SECOND)
            array += 2
            return al.put(array)

    def kinds(_, theirs, hosts):
        import cupy

        into = torch.zeros(LARGE, device="cuda")
        with cupy.cuda.Stream(non_blocking=True):
            got = [theirs.result(), al.get(hosts, device="cuda").result(), hosts.result()]
            got.append(al.get(theirs, into=into).result())
            return [(type(value).__module__, float(value.sum())) for value in got]

    producer, reader = await workers(2, gpus=0.5)
    await al.call(producer, make)  # the first kernels load, which synchronizes
    ref = await al.call(producer, make)
    got = await al.call(reader, kinds, al.by_ref(ref), al.by_ref(al.put(np.full(LARGE, 2, "f4"))))
    assert got == [(name, 2 * LARGE) for name in ("cupy", "cupy", "numpy", "torch")]
    here = await ref
    assert type(here) is np.ndarray and here.sum() == 2 * LARGE
    assert (await al.get(ref, into=torch.zeros(LARGE))).sum() == 2 * LARGE


@pytest.mark.whole_gpu
async def test_a_full_gpu_takes_the_host_or_says_so_and_loses_nothing(capsys):
    def fill_up(self):
        self.large = self.tensor(2, 1024 * LARGE)
        self.rest = torch.empty(
            torch.cuda.mem_get_info()[0] - (300 << 20), dtype=torch.uint8, device="cuda"
        )

    producer, reader = await workers(2, gpus=0.5)
    earlier = producer.tensor(1)
    await reader.total(earlier)
    await al.call(producer, fill_up)
    refs = [al.call(producer, lambda self: self.large) for _ in range(2)]
    assert (await refs[1]).sum() == 2 * 1024 * LARGE
    with pytest.raises(al.StoreFullError, match=r"reader has no room.*GiB"):
        await reader.total(refs[0])
    assert await reader.total(earlier) == LARGE
    await al.stop(producer)
    assert capsys.readouterr().err.count("stored in host memory") == 1


@pytest.mark.whole_gpu
@pytest.mark.parametrize(
    ("route", "env"), [("cuda_ipc", {}), ("cuda_ipc", EXPANDABLE), ("nixl", {})]
)
async def test_revoked_and_trimmed_memory_is_unmapped_in_its_reader(route, env):
    def free(_):
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]

    async def round(size):
        for ref in (await al.call(producer, publish, 1, size), producer.tensor(1, size)):
            await al.call(
                reader, lambda _, r: len(al.get(r, transport=route).result()), al.by_ref(ref)
            )
        del ref
        await al.call(producer, lambda self: delattr(self, "live"))
        await stores(producer, 0)
        await al.trim(producer), await al.trim(reader)
        return min([await al.call(actor, free) for actor in (producer, reader, producer)][1:])

    producer, reader = await workers(2, gpus=0.5, env=env)
    for actor in (producer, reader):
        await al.call(actor, lambda self: self.tensor().sum().item())
    before = await al.call(reader, free)
    first = await round(2048 * LARGE)
    assert before - first < 300 << 20 and first - await round(2048 * LARGE) < 100 << 20
