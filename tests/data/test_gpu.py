"""CUDA tensors. The test process is the driver, and must never start CUDA."""

import asyncio
import os
import signal
import sys
from pathlib import Path

import pytest
import torch

import actorlite as al
from actorlite._data import pool
from cast import LARGE, Box, Worker, workers
from support import eventually, run_script, stores

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("runtime")]

HALF_A_SECOND = 10**9  # GPU cycles


@pytest.fixture(autouse=True)
def the_driver_starts_no_cuda():
    yield
    assert not torch.cuda.is_initialized() and "cupy" not in sys.modules


async def test_an_actor_sees_the_gpu_that_it_was_given_and_others_see_none():
    def look(_):
        return al.context().gpus[0].uuid, f"GPU-{torch.cuda.get_device_properties(0).uuid}"

    ours, torchs = await al.call(await al.options(gpus=0.5).spawn(Worker), look)
    assert ours == torchs
    assert await al.call(await al.spawn(Worker), lambda _: torch.cuda.device_count()) == 0


async def test_on_one_gpu_tensors_move_by_cuda_ipc_and_do_not_change():
    def make(self):
        self.made = self.tensor(1)
        return self.made, self.tensor(1, size=3)

    def look(_, pair):
        total = sum(t.sum().item() for t in pair)
        pair[0].zero_()
        return total, [str(t.device) for t in pair]

    producer, consumer = await workers(2, gpus=0.5)
    ref = al.call(producer, make)
    await al.call(producer, lambda self: self.made.zero_().sum().item())
    for reader in (consumer, consumer, producer):
        assert await al.call(reader, look, ref) == (LARGE + 3, ["cuda:0"] * 2)
    assert (await al.stats(consumer)).received == {"cuda_ipc": 2 * 4 * (LARGE + 3)}
    assert (await al.stats(producer)).received == {"local": 4 * (LARGE + 3)}
    assert "memfd:actorlite" not in Path(f"/proc/{await producer.pid()}/maps").read_text()


@pytest.mark.parametrize(
    ("runtime", "route"), [({}, "shm"), ({"transports": ["tcp"]}, "tcp")], indirect=["runtime"]
)
async def test_a_process_with_no_gpu_reads_any_mix_on_the_cpu(route):
    def mix(self):
        large = torch.arange(20_000_003, device="cuda")  # several staged pieces
        return {"gpu": [large, self.tensor(2, 5)], "cpu": Box(torch.ones(LARGE)), "plain": (1,)}

    producer, bystander = await al.options(gpus=0.5).spawn(Worker), await al.spawn(Worker)
    ref = al.call(producer, mix)
    value = await ref
    assert torch.equal(value["gpu"][0], torch.arange(20_000_003))
    assert value["gpu"][1].tolist() == [2] * 5 and value["plain"] == (1,)
    assert value["cpu"].item.sum() == LARGE
    stats = await al.stats()
    assert (stats.bytes, stats.received) == (0, {route: 8 * 20_000_003 + 20 + 4 * LARGE})
    assert await bystander.total(producer.tensor(3)) == 3 * LARGE


@pytest.mark.parametrize(
    ("runtime", "route"),
    [({}, "cuda_ipc"), ({"transports": ["shm"]}, "shm"), ({"transports": ["tcp"]}, "tcp")],
    indirect=["runtime"],
)
async def test_every_route_delivers_cuda_tensors_to_the_readers_gpu(route):
    def samples():
        base = torch.arange(512 * 512, device="cuda").reshape(512, 512)
        tensors = [base, base.t(), base[::3, 1::2], base[0, 0], base[:0], base[0].expand(4, -1)]
        tensors += [base.bfloat16()[0, :3], base.double(), (base * 1j).conj(), base > 5]
        return [*tensors, torch.nn.Parameter(base.float()), base.cpu()]

    def compare(_, got):
        return [
            (type(a), a.device, a.dtype) == (type(b), b.device, b.dtype) and torch.equal(a, b)
            for a, b in zip(got, samples(), strict=True)
        ]

    producer, consumer = await workers(2, gpus=0.5)
    assert all(await al.call(consumer, compare, al.call(producer, lambda _: samples())))
    assert (await al.stats(consumer)).received[route] > 8 << 20


async def test_snapshots_and_reads_are_ordered_on_the_current_streams():
    def produce(self, fill):
        with torch.cuda.stream(self.side):
            tensor = torch.zeros(LARGE, device="cuda")
            torch.cuda._sleep(HALF_A_SECOND)
            ref = al.put(tensor.fill_(fill))  # not yet filled
            tensor.fill_(-1)
        return ref

    def consume(self, ref):
        with torch.cuda.stream(self.side):
            torch.cuda._sleep(2 * HALF_A_SECOND)
            self.sum = ref.result().sum()  # not yet copied

    def finish(self):
        self.side.synchronize()
        return self.sum.item()

    producer, consumer = actors = await workers(2, gpus=0.5)
    for actor in actors:
        await al.call(actor, lambda self: setattr(self, "side", torch.cuda.Stream()))
    for fill in (2, 3):  # the first round loads kernels and maps memory, which synchronizes
        await al.call(consumer, consume, al.by_ref(await al.call(producer, produce, fill)))
        for _ in range(3):
            await producer.tensor(-5)  # would take the same block, were it free
        assert await al.call(consumer, finish) == fill * LARGE


async def test_device_overrides_where_tensors_arrive():
    def devices(_, refs, device):
        return [str(al.get(ref, device=device).result().device) for ref in refs]

    producer, consumer = await workers(2, gpus=0.5)
    refs = [producer.tensor(), al.put(torch.ones(LARGE)), al.put(torch.ones(2))]
    for reader in (consumer, producer):
        assert await al.call(reader, devices, refs, None) == ["cuda:0", "cpu", "cpu"]
        assert await al.call(reader, devices, refs, " CPU") == ["cpu"] * 3
        assert await al.call(reader, devices, refs, torch.device("cuda")) == ["cuda:0"] * 3


async def test_a_producer_killed_before_its_copy_ran_gives_an_error_and_not_a_tensor():
    def stall(self):
        tensor = self.tensor(7)
        torch.cuda._sleep(10 * HALF_A_SECOND)
        return tensor

    producer, consumer = await workers(2, gpus=0.5)
    assert await consumer.total(producer.tensor(1)) == LARGE
    pid, ref = await producer.pid(), al.call(producer, stall)
    await al.wait([ref])
    result = consumer.total(ref)
    assert (await al.wait([result], timeout=0.2))[0] == []
    os.kill(pid, signal.SIGKILL)
    with pytest.raises(al.ObjectLostError):
        await result
    assert await consumer.total(consumer.tensor(2)) == 2 * LARGE


@pytest.mark.whole_gpu
async def test_gpu_memory_comes_back_when_slabs_idle_or_their_producer_dies():
    def free(_):
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]

    async def has_come_back():
        await al.call(consumer, free)
        return await al.call(consumer, free) > before - (100 << 20)

    producer, consumer = await workers(2, gpus=0.5)
    await al.call(producer, lambda _: setattr(pool, "IDLE_SECONDS", 0))
    await consumer.total(producer.tensor())
    before = await al.call(consumer, free)
    for _ in range(3):
        assert await consumer.total(producer.tensor(0, 1 << 29)) == 0
    await stores(producer, 0)
    await al.call(producer, free)
    await eventually(has_come_back)
    kept = producer.tensor(0, 1 << 29)
    await consumer.total(kept)
    await al.kill(producer)
    await eventually(has_come_back)


async def test_many_reads_in_flight_each_get_their_own_values():
    def uniform(_, tensor):
        return tensor.min().item(), tensor.max().item(), len(tensor)

    producer, consumer = await workers(2, gpus=0.5)
    sizes = [1 + (n * 7919) % (4 * LARGE) for n in range(500)]
    refs = [al.call(consumer, uniform, producer.tensor(n, size)) for n, size in enumerate(sizes)]
    assert await asyncio.gather(*refs) == [(n, n, size) for n, size in enumerate(sizes)]


async def test_torchs_tensors_need_no_cupy(tmp_path):
    (tmp_path / "cupy.py").write_text("raise ImportError('not installed')")
    producer, reader = await workers(2, gpus=0.5, env={"PYTHONPATH": str(tmp_path)})
    assert await reader.total(producer.tensor()) == LARGE
    assert (await al.stats(reader)).received == {"cuda_ipc": 4 * LARGE}


def test_a_driver_that_uses_the_gpu_itself(tmp_path):
    source = """
        import torch, actorlite as al

        class Actor:
            def double(self, tensor):
                return tensor * 2

        with al.start():
            actor = al.options(gpus=1).spawn(Actor).result()
            mine = torch.ones(1000, device="cuda")
            doubled = actor.double(mine)
            print(al.put(mine).result().device, doubled.result().device)
            print(al.get(doubled, device="cuda").result().sum())
            print(*sorted(al.stats().result().received), *al.stats(actor).result().received)
    """
    lines = ["cuda:0 cpu", "tensor(2000., device='cuda:0')", "cuda_ipc local shm cuda_ipc"]
    assert run_script(tmp_path, source).splitlines() == lines
