"""The paths between two GPUs, on real CUDA. One actor knows the one GPU by another UUID."""

import pytest
import torch

import actorlite as al
from actorlite._calls.process import Process
from actorlite._data.destinations import Devices
from actorlite_transports.memory import cuda, driver
from cast import LARGE, workers

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("runtime")]

EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
NO_PEER_ACCESS = 217


def take_another_identity(_):
    cuda.gpus()[0] = "GPU-the-other"
    Process.current.objects.reader.devices = Devices(("GPU-the-other",))


def refuse(self, function, code):
    self.refusals = []
    setattr(driver.library(), function, lambda *_: self.refusals.append(code) or code)


async def on_two_gpus(**options):
    producer, reader = await workers(2, gpus=0.5, **options)
    await al.call(reader, take_another_identity)
    return producer, reader


def publish(self, fill):
    self.live = self.tensor(fill, 12 * LARGE)
    return al.put(self.live, copy=False)


async def test_values_go_by_cuda_ipc_and_a_view_is_a_copy():
    def view(self, refs):
        self.kept = al.get(refs[0], view=True).result()

    producer, reader = await on_two_gpus()
    for fill in range(4):
        assert await reader.total(producer.tensor(fill)) == fill * LARGE
        assert await reader.total(al.view(producer.tensor(fill))) == fill * LARGE
    await al.call(reader, view, [await al.call(producer, publish, 1)])
    await al.call(producer, lambda self: self.live.zero_().sum().item())
    assert await al.call(reader, lambda self: self.kept.mean().item()) == 1
    stats = await al.stats(reader)
    assert (set(stats.received), stats.held_bytes) == ({"cuda_ipc"}, 0)


@pytest.mark.parametrize("env", [{}, EXPANDABLE], ids=["plain", "expandable"])
async def test_weights_are_read_in_place_by_the_batched_copy(env):
    def tensors(self, seed):
        if not hasattr(self, "weights"):
            sizes = [1, 17, 4095, 16400, 70_001, 131_089, 30 << 20] * 5
            empty = (torch.empty(size + 3, dtype=torch.uint8, device="cuda") for size in sizes)
            self.weights = {f"w{n}": t[3 * (n % 3 == 0) :] for n, t in enumerate(empty)}
        torch.manual_seed(seed)
        return {name: torch.randint_like(t, 256) for name, t in self.weights.items()}

    async def send(self, seed):
        for name, tensor in tensors(self, seed).items():
            self.weights[name].copy_(tensor)
        return await channel.publish(self.weights, readers=1)

    async def pull(self, seed):
        expected = tensors(self, seed)
        await channel.pull(self.weights, newer_than=seed)
        return all(torch.equal(self.weights[name], expected[name]) for name in expected)

    (producer, reader), channel = await on_two_gpus(env=env), al.WeightChannel()
    for seed in range(3):
        sent = al.call(producer, send, seed)
        assert await al.call(reader, pull, seed) and await sent == seed + 1
    assert (await al.stats(producer)).reserved_bytes == 0
    assert set((await al.stats(reader)).received) == {"cuda_ipc"}
    await channel.close()


@pytest.mark.parametrize("runtime", [{"transports": ["cuda_ipc", "shm"]}], indirect=True)
@pytest.mark.parametrize(("code", "tries"), [(NO_PEER_ACCESS, 1), (driver.OUT_OF_MEMORY, 3)])
async def test_a_refused_mapping_falls_through_and_is_remembered_if_it_will_last(code, tries):
    producer, reader = await on_two_gpus()
    await al.call(reader, refuse, "cuIpcOpenMemHandle_v2", code)
    for fill in range(3):
        assert await reader.total(producer.tensor(fill)) == fill * LARGE
    assert set((await al.stats(reader)).received) == {"shm"}
    assert await al.call(reader, lambda self: len(self.refusals)) == tries


@pytest.mark.parametrize("runtime", [{"transports": ["nixl", "shm"]}], indirect=True)
@pytest.mark.parametrize(("tls", "route"), [("all", "nixl"), ("tcp,cuda_copy", "shm")])
async def test_nixl_serves_two_gpus_only_if_it_need_not_emulate(tls, route):
    producer, reader = await on_two_gpus(env={"UCX_TLS": tls})
    for fill, size in enumerate([LARGE, 1, 64 * LARGE]):
        assert await reader.total(producer.tensor(fill, size)) == fill * size
    assert set((await al.stats(reader)).received) == {route}


@pytest.mark.parametrize(
    ("side", "function"),
    [(0, "cuMemExportToShareableHandle"), (1, "cuMemImportFromShareableHandle")],
)
async def test_an_expandable_segment_that_cannot_be_mapped_is_staged(side, function):
    producer, reader = actors = await on_two_gpus(env=EXPANDABLE)
    await al.call(actors[side], refuse, function, NO_PEER_ACCESS)
    for fill in (1, 2):
        assert await reader.total(await al.call(producer, publish, fill)) == fill * 12 * LARGE
    assert (await al.stats(producer)).reserved_bytes
    assert set((await al.stats(reader)).received) == {"cuda_ipc"}
