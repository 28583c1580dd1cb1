"""What actorlite does in a process must not disturb the user's own work on the GPU."""

import asyncio
import threading
import time

import pytest
import torch

import actorlite as al
from cast import LARGE, Worker, workers
from support import run_script, stores

pytestmark = pytest.mark.gpu

HALF_A_SECOND = 10**9  # GPU cycles


async def test_a_graph_capture_survives_all_that_is_done_in_the_background(runtime):
    def prepare(self, theirs):
        self.count = torch.zeros(1, device="cuda") + 1
        self.view = al.get(theirs[0], view=True).result()
        self.out = al.empty(LARGE, torch.float32, device="cuda")
        self.captured, self.go_on = threading.Event(), threading.Event()

    async def capture(self):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            self.count += 1
            del self.view, self.out
            self.captured.set()
            await asyncio.to_thread(self.go_on.wait)
            self.count += 1
        graph.replay()
        return self.count.item()

    engine, other = await workers(2, gpus=0.5)
    dropped, kept, theirs = engine.tensor(1, 64 * LARGE), engine.tensor(2), other.tensor(3)
    await al.call(engine, prepare, [theirs])
    capturing = al.call(engine, capture)
    assert await al.call(engine, lambda self: self.captured.is_set())
    del dropped, theirs
    assert (await kept).mean() == 2 and await other.total(kept) == 2 * LARGE
    for actor in (engine, other):
        await al.trim(actor)
    await al.call(engine, lambda self: self.go_on.set())
    assert await capturing == 3
    await stores(other, 0)


async def test_a_cupy_capture_survives_a_view_that_is_dropped(runtime):
    def capture(self, refs):
        import cupy

        count, view = cupy.zeros(1) + 1, al.get(refs[0], view=True).result()
        with cupy.cuda.Stream(non_blocking=True) as stream:
            cupy.add(count, 1, out=count), stream.synchronize(), stream.begin_capture()
            del view
            assert al.stats().result() and not threading.Event().wait(0.2)
            cupy.add(count, 1, out=count)
            stream.end_capture().launch()
            return float(count[0])

    engine, other = await workers(2, gpus=0.5)
    assert await al.call(engine, capture, [other.tensor()]) == 3


async def test_python_goes_on_while_a_mapping_is_closed_behind_a_long_kernel(runtime):
    def longest_pause(_):
        torch.cuda._sleep(4 * HALF_A_SECOND)
        longest, last, done = 0, time.monotonic(), torch.cuda.Event()
        done.record()
        while not done.query():
            time.sleep(0.002)
            longest, last = max(longest, time.monotonic() - last), time.monotonic()
        return longest

    producer, reader = await workers(2, gpus=0.5)
    await reader.total(producer.tensor())
    await stores(producer, 0)
    await al.call(reader, lambda _: torch.cuda._sleep(1))
    pause = al.call(reader, longest_pause)
    await al.trim(producer)
    assert await pause < 1  # of the kernel's two seconds


async def test_reads_and_snapshots_are_ordered_with_cupys_per_thread_stream(runtime):
    def stall_and_fill(self, fill):
        import cupy

        if not hasattr(self, "target"):
            self.target = cupy.zeros(LARGE, "f4")
        with torch.cuda.stream(torch.cuda.ExternalStream(cupy.cuda.Stream.ptds.ptr)):
            torch.cuda._sleep(HALF_A_SECOND // 2)
        self.target.fill(fill)

    def publish(self, fill):
        stall_and_fill(self, fill)
        return al.put(self.target, copy=fill % 2 == 0)

    def read(self, refs, route):
        stall_and_fill(self, -1)
        return float(al.get(refs[0], into=self.target, transport=route).result()[-1])

    env = {"CUPY_CUDA_PER_THREAD_DEFAULT_STREAM": "1"}
    producer, reader = await workers(2, gpus=0.5, env=env)
    for fill, route in enumerate(["cuda_ipc"] * 4 + ["nixl"] * 2):
        ref = await al.call(producer, publish, fill)
        assert await al.call(reader, read, [ref], route) == fill


async def test_pinned_memory_is_read_and_written_after_the_copies_that_are_queued_on_it(runtime):
    def offload(self, fill, size):
        torch.cuda._sleep(HALF_A_SECOND // 4)
        return self.tensor(fill, size).to("cpu", non_blocking=True)

    def refill(self, refs):
        pinned = torch.ones(LARGE).pin_memory()
        torch.cuda._sleep(HALF_A_SECOND // 4)
        uploaded = pinned.cuda(non_blocking=True)
        al.get(refs[0], into=pinned).result()
        return uploaded.mean().item(), pinned.mean().item()

    async def publish(self, channel, fill, lazily):
        weights = {"w": offload(self, fill, LARGE)}
        return await channel.publish(iter(weights.items()) if lazily else weights)

    actor, channel = await al.options(gpus=0.5).spawn(Worker), al.WeightChannel()
    for fill, size in enumerate([LARGE, LARGE, LARGE, 4, 4]):
        assert (await al.call(actor, offload, fill, size)).tolist() == [fill] * size
    as_numpy = al.call(actor, lambda self: offload(self, 5, 2 * LARGE).numpy()[::2])
    assert set(await as_numpy) == {5}
    for _ in range(2):
        assert await al.call(actor, refill, [al.put(torch.zeros(LARGE))]) == (1, 0)
    for fill, lazily in (6, False), (7, True):
        version, target = await al.call(actor, publish, channel, fill, lazily), torch.zeros(LARGE)
        await channel.pull({"w": target}, newer_than=version - 1)
        assert target.unique().tolist() == [fill]
    await channel.close()


def test_no_kind_of_tensor_starts_cuda_in_the_driver(tmp_path):
    source = """
        import warnings, torch, actorlite as al
        from torch.testing._internal.two_tensor import TwoTensor
        from actorlite_transports.memory import cuda

        warnings.simplefilter("ignore")  # that these kinds are new, or old

        class Dispatching(torch.Tensor):
            @classmethod
            def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
                return super().__torch_dispatch__(func, types, args, kwargs or {})

        class Maker:
            def make(self):
                x, points = torch.arange(12.0, device="cuda").reshape(4, 3), torch.zeros(4).long()
                return [
                    torch.nested.nested_tensor([x[:1], x[1:]], layout=torch.jagged),
                    torch.nested.nested_tensor([x[:1], x[1:]]),
                    x.to_sparse(),
                    x.to_sparse_csr(),
                    torch.quantize_per_tensor(x, 0.5, 3, torch.quint8),
                    torch.quantize_per_channel(x, x[:, 0] * 0 + 1, points.cuda(), 0, torch.qint8),
                    TwoTensor(x, x + 1),
                    x.as_subclass(Dispatching),
                ]

            def devices(self, values):
                return {value.device.type for value in values}

        with al.start():
            maker, other = al.options(gpus=0.5, logs="off").spawn_group(Maker, 2).result()
            print(other.devices(ref := maker.make()).result())
            got = ref.result()
        dense = [got[0].values(), got[1].values(), got[2].to_dense(), got[3].to_dense()]
        dense += [got[4].dequantize(), got[5].dequantize(), got[6].a, got[7]]
        print({value.device.type for value in got}, {value.sum().item() for value in dense})
        print(torch.cuda.is_initialized(), cuda.has_context(0))
    """
    said = run_script(tmp_path, source)
    assert said.splitlines() == ["{'cuda'}", "{'cpu'} {66.0}", "False False"]
