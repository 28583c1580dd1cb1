"""Routes on a host with eight GPUs, through stand-ins for CUDA. The processes are real."""

import asyncio
import os
import socket

import numpy as np
import pytest

import actorlite as al
from actorlite._calls.process import Process
from support import eventually, stores

ROUTES = {"transports": ["cuda_ipc", "shm", "tcp"]}  # NIXL would look for a real driver
pytestmark = pytest.mark.parametrize("runtime", [ROUTES], indirect=True, ids=["no nixl"])

SIZE = 700_000  # floats, in two pieces of an expandable segment
EXPANDABLE = {"STAND_IN_EXPANDABLE": "1"}


class Side:
    def make(self, fill, size=SIZE, device=None):
        import cupy

        with cupy.cuda.Device(int(al.context().device[5:]) if device is None else device):
            return cupy.asarray(np.full(size, fill, np.float32))

    def publish(self, fill):
        self.live = self.make(fill)
        return al.put(self.live, copy=False)

    def look(self, array):
        import libcuda

        return float(array.sum()) / SIZE, libcuda.visible[array.device.id]

    def read(self, refs, **how):
        self.kept = al.get(refs[0], **how).result()
        return self.look(self.kept)

    def record(self, name):
        import libcuda

        return getattr(libcuda, name)

    async def send(self, channel, fill):
        self.weights = getattr(self, "weights", None) or self.model()
        for array in self.weights.values():
            array.host[:] = fill
        return await channel.publish(self.weights, readers=1)

    async def pull(self, channel, seen):
        self.weights = getattr(self, "weights", None) or self.model()
        await channel.pull(self.weights, newer_than=seen)
        return {float(value) for array in self.weights.values() for value in array.host}

    def model(self):
        return {f"w{n}": self.make(0, 100 + n) for n in range(20)}


async def on_gpus(*indices, **options):
    bundles = await al.placement_group([{"gpus": 1}] * 8)
    placement = [bundles[index] for index in indices]
    return await al.options(gpus=1, placement=placement, **options).spawn_group(Side, len(indices))


@pytest.mark.parametrize("mask", [True, False, "group"])
async def test_two_gpus_use_cuda_ipc_and_no_process_starts_on_the_others(
    eight_cudas, runtime, mask
):
    producer, reader = pair = await on_gpus(5, 6, mask_gpus=mask)
    for fill in range(3):
        assert await reader.look(producer.make(fill)) == (fill, 6)
        assert await reader.look(await producer.publish(fill)) == (fill, 6)
    assert (await producer.make(7)).mean() == 7  # here, on the host
    assert (await al.stats(reader)).received == {"cuda_ipc": 6 * 4 * SIZE}
    assert await pair.record("contexts") == [{5}, {6}]
    assert await pair.record("peer_access") == [set(), {(6, 5)}]
    assert await reader.record("copies") == [("memcpy", 5, 6)] * 6


async def test_a_read_leaves_its_thread_on_the_actors_own_device(eight_cudas, runtime):
    def device_after_reading(self, refs):
        self.read(refs)
        return self.record("current")()

    producer, reader = await on_gpus(5, 6, mask_gpus=False)
    assert await al.call(reader, device_after_reading, [producer.make(1)]) == 6


async def test_subclasses_pickle_in_their_own_ways_once_cuda_has_started(eight_cudas, runtime):
    def make(self):
        import copyreg
        import threading

        import torch

        class Locked(torch.Tensor):
            __torch_dispatch__ = classmethod(lambda *_: NotImplemented)

        copyreg.pickle(Locked, lambda _: (str, ("as registered",)))
        locked = torch.Tensor._make_wrapper_subclass(Locked, (1,))
        locked.lock = threading.Lock()
        self.make(0)
        return torch.nn.LazyLinear(3), locked

    lazy, locked = await al.call(await al.options(gpus=1).spawn(Side), make)
    assert lazy.has_uninitialized_params() and locked == "as registered"


async def test_a_call_that_lasts_does_not_keep_its_arguments_snapshot(eight_cudas, runtime):
    async def wait(self, array):
        self.go_on = asyncio.Event()
        await self.go_on.wait()
        return self.look(array)

    producer, reader = await on_gpus(1, 2)
    await reader.look(producer.make(1))
    waiting = al.call(reader, wait, producer.make(2))
    await eventually(lambda: al.call(reader, lambda self: hasattr(self, "go_on")))
    await stores(producer, 0)
    await al.call(reader, lambda self: self.go_on.set())
    assert await waiting == (2, 2)


async def test_a_reader_of_views_alone_needs_no_helper_once_it_is_warm(eight_cudas, runtime):
    def count_transfers(self):
        engine, self.transfers = Process.current.objects.engine, []
        create = engine.create
        engine.create = lambda *args: self.transfers.append(0) or create(*args)

    producer, reader = [await al.options(gpus=0.5).spawn(Side) for _ in range(2)]
    await al.call(reader, count_transfers)
    await al.wait([ref := producer.make(1)])
    assert [await reader.look(al.view(ref)) for _ in range(5)] == [(1, 0)] * 5
    assert await al.call(reader, lambda self: len(self.transfers)) <= 2
    assert await reader.record("copies") == []


async def test_a_view_of_another_gpus_tensor_is_a_copy(eight_cudas, runtime):
    producer, reader = await on_gpus(1, 2)
    for fill in range(2):
        assert await reader.look(al.view(producer.make(fill))) == (fill, 2)
    await reader.read([await producer.publish(1)], view=True)
    await al.call(producer, lambda self: self.live.host.fill(0))
    assert await al.call(reader, lambda self: self.look(self.kept)) == (1, 2)
    assert await reader.record("copies") == [("memcpy", 1, 2)] * 3


@pytest.mark.parametrize("env", [{}, EXPANDABLE], ids=["plain", "expandable"])
async def test_weights_go_between_two_gpus_in_place_by_one_kernel(eight_cudas, runtime, env):
    (producer, reader), channel = await on_gpus(2, 1, env=env), al.WeightChannel()
    for fill in (1, 2, 3):
        sent = producer.send(channel, fill)
        assert await reader.pull(channel, fill - 1) == {fill} and await sent == fill
    assert (await reader.record("copies"))[-40:] == [("kernel", 2, 1)] * 40
    assert await producer.record("copies") == []
    await channel.close()


async def test_without_peer_access_the_next_route_serves_and_only_those_gpus(eight_cudas, runtime):
    await al.options(gpus=3).spawn(Side)
    producer, reader = await al.options(gpus=2).spawn(Side), await al.options(gpus=1).spawn(Side)
    for fill in range(3):  # GPU 5 can reach 4 and not 3
        for device in (0, 1):
            assert await reader.look(producer.make(fill, device=device)) == (fill, 5)
    assert (await al.stats(reader)).received == {"shm": 12 * SIZE, "cuda_ipc": 12 * SIZE}
    assert await reader.record("refusals") == [3]
    with pytest.raises(al.TransferError, match=r"cannot go by cuda_ipc: .* cannot be mapped"):
        await reader.read([producer.make(1)], transport="cuda_ipc")


async def test_an_actors_two_gpus_copy_directly_and_each_maps_for_itself(eight_cudas, runtime):
    both, other = await al.options(gpus=2).spawn(Side), await al.options(gpus=1).spawn(Side)
    assert await both.read([both.make(4)], device="cuda:1") == (4, 1)
    assert await both.record("copies") == [("memcpy", 0, 0), ("memcpy", 0, 1)]
    assert await both.record("peer_access") == {(1, 0)}
    theirs = other.make(5)
    for device in (0, 1, 0):
        assert await both.read([theirs], device=device) == (5, device)
    assert await both.record("peer_access") == {(1, 0), (0, 2), (1, 2)}


async def test_an_expandable_segment_is_mapped_until_it_is_let_go(eight_cudas, runtime):
    def mapped(self):
        return [each.gpu for each in self.record("_memory").values()].count(0)

    async def is_unmapped():
        return not await al.call(reader, mapped)

    producer, reader = await on_gpus(0, 1, env=EXPANDABLE)
    assert await reader.look(await producer.publish(3)) == (3, 1)
    assert await producer.record("copies") == [] and await al.call(reader, mapped) == 2
    await al.call(producer, lambda self: delattr(self, "live"))
    await eventually(is_unmapped)


async def test_a_segment_that_is_refused_is_staged_and_a_stranger_gets_none(eight_cudas, runtime):
    def refuse(_):
        import libcuda

        libcuda.cuMemImportFromShareableHandle = lambda *_: libcuda.refusals.append(0) or 801

    def socket_name(_):
        server = Process.current.objects.engine.transports["cuda_ipc"]._segments
        return server._listener.getsockname()

    producer, reader = await on_gpus(0, 1, env=EXPANDABLE)
    await al.call(reader, refuse)
    for fill in (1, 2):
        assert await reader.look(await producer.publish(fill)) == (fill, 1)
    assert (await al.stats(reader)).received == {"cuda_ipc": 8 * SIZE}
    assert await reader.record("refusals") == [0]
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as stranger:
        stranger.connect(await al.call(producer, socket_name))
        stranger.send(os.urandom(16))
        assert socket.recv_fds(stranger, 100, 1)[:2] == (b"", [])
