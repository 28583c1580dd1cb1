"""`al.empty`, `al.view` and kept mappings, on a GPU."""

import pytest
import torch

import actorlite as al
from actorlite._calls.process import Process
from cast import LARGE, Worker, workers
from support import eventually, stores

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("runtime")]

HALF_A_SECOND = 10**9  # GPU cycles
MIB = 1 << 20


def empty(size=LARGE):
    return al.empty(size, torch.float32, device=al.context().device)


async def test_a_tensor_goes_from_producer_to_reader_with_no_copy():
    def make(_, fill):
        return {"x": empty().fill_(fill), "small": torch.ones(3, device="cuda")}

    def look(_, batch):
        return batch["x"].mean().item(), batch["small"].is_cuda, torch.cuda.memory_allocated() < MIB

    producer = await al.options(gpus=0.5, store_limit=3 * MIB // 2).spawn(Worker)
    reader = await al.options(gpus=0.5).spawn(Worker)
    for fill in range(4):
        assert await al.call(reader, look, al.view(al.call(producer, make, fill))) == (fill, 1, 1)
        await stores(producer, 0)
        assert await al.call(reader, look, al.call(producer, make, fill)) == (fill, True, False)
        await stores(producer, 0)
    assert (await al.call(producer, make, 9)["x"]).mean() == 9  # on the host, in the driver


async def test_a_tensor_that_is_kept_is_copied_and_one_that_is_published_is_not_staged():
    def make(self):
        self.out = empty().fill_(1)
        return self.out, al.put(self.out, copy=False)

    def read(_, pair):
        into = al.get(pair[1], into=torch.zeros(LARGE, device="cuda")).result()
        return into.mean().item()

    env = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    producer, reader = await workers(2, gpus=0.5, env=env)
    ref = al.call(producer, make)
    assert await al.call(reader, read, ref) == 1
    assert (await al.stats(producer)).reserved_bytes == 2 * MIB
    await al.call(producer, lambda self: self.__dict__.pop("out").fill_(2).sum().item())
    assert await reader.total(al.view(ref[0])) == LARGE


async def test_its_memory_is_ordered_on_streams():
    def slowly(self, fill):
        out = empty()
        torch.cuda._sleep(HALF_A_SECOND // 2)
        return out.fill_(fill)

    def drop_while_in_use(self):
        side, first = torch.cuda.Stream(), empty().fill_(1)
        first.sum(), torch.cuda.synchronize()  # the first kernels load, which synchronizes
        with torch.cuda.stream(side):
            torch.cuda._sleep(HALF_A_SECOND)
            total = first.sum()
        del first
        al.stats().result()
        later = [empty().fill_(-1) for _ in range(4)]
        side.synchronize()
        return total.item(), later[0].sum().item()

    def look_slowly(self, view):
        torch.cuda._sleep(HALF_A_SECOND // 2)
        self.kept.append(view.sum())  # and the view is dropped before this runs

    producer, reader = await workers(2, gpus=0.5)
    assert await al.call(producer, drop_while_in_use) == (LARGE, -LARGE)
    for fill in (1, 2, 3):
        ref = al.call(producer, slowly, fill)
        await al.wait([ref])
        await al.call(producer, lambda _: torch.cuda.synchronize() if fill == 3 else None)  # noqa: B023
        await al.call(reader, look_slowly, al.view(ref))
        del ref
        await al.call(producer, lambda _: len([empty().fill_(-1) for _ in range(4)]))
    assert await al.call(reader, lambda self: [t.item() / LARGE for t in self.kept]) == [1, 2, 3]


async def test_an_idle_reader_waits_for_a_large_snapshot_and_never_reads_it_early():
    def make(_, fill, cycles, hands_over):
        out = empty(128 * LARGE) if hands_over else torch.empty(128 * LARGE, device="cuda")
        torch.cuda._sleep(cycles)
        return out.fill_(fill)

    def extremes(_, tensor):
        return tensor.min().item(), tensor.max().item()

    producer, reader = await workers(2, gpus=0.5)
    for fill in range(48):
        ref = al.call(producer, make, fill, 10**7 * (fill % 11 == 0), fill % 2)
        assert await al.call(reader, extremes, al.view(ref) if fill % 3 else ref) == (fill, fill)


async def test_a_loop_that_allocates_behind_a_busy_gpu_takes_bounded_memory():
    def churn(_):
        torch.cuda._sleep(HALF_A_SECOND)
        for _ in range(40):
            empty(128 * LARGE).fill_(1)
        return al.stats().result().reserved_bytes

    def misuse(_):
        with pytest.raises(ValueError, match="Give a torch dtype"):
            al.empty(3, "f4", device="cuda")
        with pytest.raises(al.StoreFullError):
            empty(1 << 40)
        return empty(0).is_cuda

    actor = await al.options(gpus=0.5).spawn(Worker)
    assert await al.call(actor, churn) <= 8 * 128 * MIB and await al.call(actor, misuse)


def publish(self, fill, size=LARGE):
    if not hasattr(self, "live"):
        self.live = self.tensor(0, size)
    self.ref = al.put(self.live.fill_(fill), copy=False)
    return self.ref


def revoke(self):
    al.revoke(self.__dict__.pop("ref")).result()


def mappings(_):
    mapped = Process.current.objects.engine.transports["cuda_ipc"]._mappings
    return [region for peer in mapped.values() for regions in peer.values() for region in regions]


async def test_a_buffer_that_is_published_again_stays_mapped_until_it_is_let_go():
    async def step(fill):
        ref = await al.call(producer, publish, fill)
        assert await reader.total(ref) == fill * LARGE
        await al.call(producer, revoke)
        return await al.call(reader, mappings)

    async def is_unmapped():
        return not await al.call(reader, mappings)

    producer, reader = await workers(2, gpus=0.5)
    assert await step(1) == await step(2) == await step(3) != []
    await al.trim(producer)
    assert await is_unmapped() and await step(4)
    await al.call(producer, lambda self: self.live.untyped_storage().resize_(0).nbytes())
    await eventually(is_unmapped, seconds=4)  # and so before it has been idle for long
    await al.call(producer, lambda self: delattr(self, "live"))
    assert await step(5)
    await al.call(producer, lambda self: delattr(self, "live"))
    await eventually(is_unmapped, seconds=4)


@pytest.mark.whole_gpu
async def test_torch_really_frees_a_buffer_that_readers_had_kept_mapped():
    def free(self):
        before = torch.cuda.mem_get_info()[0]
        del self.live
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0] - before

    producer, reader = await workers(2, gpus=0.5)
    for fill in (1, 2):
        await reader.total(al.view(await al.call(producer, publish, fill, 2048 * LARGE)))
        await al.call(producer, revoke)
    assert await al.call(reader, mappings) and await al.call(producer, free) >= 2000 * MIB
