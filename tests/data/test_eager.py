"""An actor reads from a GPU by itself, even by `al.get` or a view, once the memory is mapped.

Each test runs on a GPU, and on the stand-ins for CUDA and CuPy.
"""

import asyncio
import os
import random
import signal

import numpy as np
import pytest

import actorlite as al
from actorlite._calls.process import Process
from support import count_transfers, eventually, freeze, stores

SIZE = 100_000
WARM_UP = 3  # reads, which map the memory and open the pin table
ROUTES = ["cuda_ipc", "shm", "tcp"]  # NIXL would look for a real driver
HALF_A_SECOND = 10**9  # GPU cycles

both = pytest.mark.parametrize(
    "library", ["stand-in", *(pytest.param(n, marks=pytest.mark.gpu) for n in ("torch", "cupy"))]
)
torch_only = pytest.mark.parametrize("library", [pytest.param("torch", marks=pytest.mark.gpu)])


class Side:
    def __init__(self, library):
        self.library, self.ref, self.counted = library, None, count_transfers()
        self.own = {"a": self.full(0), "b": self.full(0)}

    def full(self, fill, size=SIZE):
        if self.library == "torch":
            import torch

            return torch.full((size,), float(fill), device="cuda")
        import cupy

        return cupy.asarray(np.full(size, fill, np.float32))

    async def publish(self, fill, copy=False, **more):
        if self.ref is not None:
            await al.revoke(self.ref, timeout=20)
        self.own["a"][:], self.own["b"][:] = fill, -fill
        self.ref = al.put({**self.own, **more}, copy=copy)
        self.means(self.own)  # so that it is complete, however busy the GPU is
        return [self.ref]

    def means(self, value):
        return {k: v if type(v) is int else float(v.sum()) / len(v[:]) for k, v in value.items()}

    async def read(self, refs, **how):
        return self.means(await al.get(refs[0], **how))

    async def fill(self, refs):
        return await self.read(refs, into=self.own)

    def keep(self, refs):
        self.refs = refs  # and so what it learns of their values

    def count(self):
        earlier, self.counted = self.counted, count_transfers()
        return self.counted - earlier

    def pid(self):
        return os.getpid()


@pytest.fixture
async def pair(request, library, nothing_is_left_over):
    """A producer, and a reader that has mapped both its tensors and its store."""
    if library == "stand-in":
        request.getfixturevalue("eight_cudas")
    async with al.start(transports=ROUTES, read_timeout=3):
        spawns = (al.options(gpus=0.5).spawn(Side, library) for _ in range(2))
        producer, reader = await asyncio.gather(*spawns)
        for copy in [False, True] * WARM_UP:
            await reader.fill(await producer.publish(0, copy))
        await reader.count()
        yield producer, reader


async def listed(producer, reader, *args, **kwargs):
    """Publish a value, and read it once. A first read may come before the GPU has finished it."""
    refs = await producer.publish(*args, **kwargs)
    await reader.keep(refs), await reader.read(refs), await reader.count()
    return refs


@both
async def test_an_actor_reads_with_choices_and_no_transfer(pair):
    producer, reader = pair
    for fill, copy in enumerate([False, True] * 3):
        refs, whole = await listed(producer, reader, fill, copy), {"a": fill, "b": -fill}
        before = (await al.stats(reader)).received["cuda_ipc"]
        assert await reader.fill(refs) == await reader.read(refs, transport="cuda_ipc") == whole
        assert await reader.read(refs, select=["b"]) == {"b": -fill}
        assert await al.call(reader, lambda self, refs: self.means(refs[0].result()), refs) == whole
        assert await reader.count() == 0
        assert (await al.stats(reader)).received["cuda_ipc"] - before == 7 * 4 * SIZE
    await al.call(producer, lambda self: al.revoke(self.ref, timeout=20).result())
    await stores(producer, 0)


@both
async def test_into_gets_plain_items_and_small_host_tensors_too(pair):
    def read(self, refs, **more):
        return self.means(al.get(refs[0], into={**self.own, **more}).result())

    producer, reader = pair
    refs = await listed(producer, reader, 1, step=7)
    assert await al.call(reader, read, refs, step=0) == {"a": 1, "b": -1, "step": 7}
    refs = await listed(producer, reader, 2, host=np.ones(3))
    assert await al.call(reader, read, refs, host=np.zeros(3)) == {"a": 2, "b": -2, "host": 1}


@both
async def test_a_target_that_does_not_match_is_refused_unwritten(pair):
    def read(self, refs):
        into = {"a": self.full(9), "b": self.full(9, SIZE // 2)}
        with pytest.raises(ValueError, match="Nothing has been written"):
            al.get(refs[0], into=into).result()
        return self.means(into)

    producer, reader = pair
    assert await al.call(reader, read, await listed(producer, reader, 1)) == {"a": 9, "b": 9}


@both
async def test_a_read_that_races_the_next_publish_gives_its_own_value_or_an_error(pair):
    def read_until_lost(self, refs, fill):
        with pytest.raises(al.ObjectLostError, match="revoke"):
            while True:
                assert self.means(al.get(refs[0], into=self.own).result())["a"] == fill

    producer, reader = pair
    refs = await producer.publish(0)
    for fill in range(30):
        reading = al.call(reader, read_until_lost, refs, fill)
        await al.stats(reader)
        refs = await producer.publish(fill + 1)
        await reading


@both
async def test_a_read_that_is_never_awaited_or_has_company_holds_up_no_revoke(pair):
    async def start(self, refs):
        self.unawaited = al.get(refs[0], into=self.own)

    async def stay(self):
        await asyncio.Event().wait()

    async def check(fill):
        await al.call(reader, start, await listed(producer, reader, fill))
        await producer.publish(0)
        assert await al.call(reader, lambda self: self.means(self.unawaited.result())["a"]) == fill

    producer, reader = pair
    await check(1)
    company = al.call(reader, stay)
    await check(2)
    await al.cancel(company)


@both
async def test_a_silent_or_dead_producer_cannot_vouch_for_a_live_read(pair):
    async def give_up(self, refs):
        read = al.get(refs[0], into=self.own)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(read, 0.05)
        with pytest.raises(al.TransferError, match="cancelled"):
            await read

    producer, reader = pair
    pid, refs = await producer.pid(), await listed(producer, reader, 1)
    await freeze(pid)
    try:
        await al.call(reader, give_up, refs)
        with pytest.raises(al.TransferError, match="has not answered"):
            await reader.fill(refs)
        reading = reader.fill(refs)
    finally:
        os.kill(pid, signal.SIGKILL)
    with pytest.raises(al.ObjectLostError):
        await reading


@both
async def test_a_view_that_is_kept_names_its_holder_and_a_brief_one_holds_nothing(pair):
    def revoke(self, timeout):
        al.revoke(self.ref, timeout).result()

    async def names_the_reader():
        with pytest.raises(TimeoutError) as caught:
            await al.call(producer, revoke, 0.01)
        return f"(pid {await reader.pid()})" in str(caught.value)

    producer, reader = pair
    for fill in range(3):
        [ref] = await listed(producer, reader, fill, copy=True)
        assert await reader.means(al.view(ref)) == {"a": fill, "b": -fill}
    await al.call(reader, lambda self, views: setattr(self, "views", views), al.view(ref))
    assert await reader.count() == 0
    await eventually(names_the_reader)
    assert await al.call(reader, lambda self: self.means(self.__dict__.pop("views"))["a"]) == 2
    await al.call(producer, revoke, 20)
    await stores(producer, 0)


@both
async def test_a_result_is_read_whole_whether_or_not_another_call_follows_at_once(pair):
    def ends(_, tensor):
        return float(tensor[0]), float(tensor[-1])

    producer, reader = pair
    for fills in [1], [2], [3, 4, 5]:
        refs = [al.call(reader, ends, producer.full(fill, 17 << 20)) for fill in fills]
        assert await al.gather(refs) == [(fill, fill) for fill in fills]


@both
async def test_an_error_of_cuda_fails_the_read_and_holds_up_nothing(pair):
    def break_copies(_):
        from actorlite_transports.memory import cuda, driver

        def fail(*_):
            raise driver.CudaError(710)

        cuda.enqueue_copies = fail

    producer, reader = pair
    refs = await listed(producer, reader, 1, copy=True)
    await al.call(reader, break_copies)
    for read in reader.means(refs[0]), reader.fill(refs):
        with pytest.raises(al.TransferError, match="CudaError"):
            await read
    await producer.publish(2)


@both
async def test_queued_calls_do_not_all_copy_their_arguments_before_the_first_runs(pair):
    def received(*_):
        return Process.current.objects.engine.received()["cuda_ipc"] // (4 * SIZE)

    producer, reader = pair
    [ref] = await listed(producer, reader, 1, copy=True)
    before = await al.call(reader, received)
    counts = await al.gather([al.call(reader, received, ref["a"]) for _ in range(40)])
    assert max(count - before - position for position, count in enumerate(counts)) <= 2


@both
@pytest.mark.parametrize("copy", [False, True])
async def test_a_loop_of_reads_lets_the_actors_other_work_run(pair, copy):
    async def read_once(self, refs):
        told = []
        asyncio.get_running_loop().call_soon(told.append, True)
        await al.get(refs[0], into=self.own)
        return told.copy()

    producer, reader = pair
    assert await al.call(reader, read_once, await listed(producer, reader, 1, copy))


@pytest.mark.parametrize("library", ["stand-in"])
@pytest.mark.parametrize("copy", [False, True])
async def test_reads_that_are_interrupted_at_any_instant_leave_nothing_pinned(pair, copy):
    def read(self, refs, fill):
        interrupted, rng = 0, random.Random(fill)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for _ in range(200):
            try:
                try:
                    signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-5, 6e-4))
                    value = al.get(refs[0], into=rng.choice([self.own, None])).result()
                finally:
                    signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                interrupted += 1
            else:
                assert self.means(value) == {"a": fill, "b": -fill}
        return interrupted

    producer, reader = pair
    for fill in range(5):
        assert await al.call(reader, read, await listed(producer, reader, fill, copy), fill)
    await al.call(producer, lambda self: al.revoke(self.ref, timeout=20).result())
    await stores(producer, 0)


@torch_only
async def test_a_refused_read_does_not_count_as_a_change_to_its_target(pair):
    def read(self, refs):
        before = self.own["a"]._version
        with pytest.raises(al.ObjectLostError):
            al.get(refs[0], into=self.own).result()
        return self.own["a"]._version - before

    producer, reader = pair
    refs = await listed(producer, reader, 1)
    await producer.publish(2)
    assert await al.call(reader, read, refs) == 0


@torch_only
async def test_a_change_before_a_queued_copy_has_run_is_an_error(pair):
    async def start_behind_other_work(self, refs):
        import torch

        torch.cuda._sleep(2 * HALF_A_SECOND)
        self.reading = al.get(refs[0], into=self.own)

    producer, reader = pair
    refs = await listed(producer, reader, 1)
    await al.call(reader, start_behind_other_work, refs)
    await al.call(producer, lambda self: self.own["b"].add_(1).ndim)
    for read in al.call(reader, lambda self: self.reading.result()), reader.fill(refs):
        with pytest.raises(al.TransferError, match="was changed"):
            await read
    assert await reader.count() == 0


@torch_only
@pytest.mark.parametrize("copy", [False, True])
async def test_a_revoke_waits_for_a_copy_that_is_queued_on_the_readers_stream(pair, copy):
    def start_behind_other_work(self, refs):
        import torch

        with torch.cuda.stream(stream := torch.cuda.Stream()):
            torch.cuda._sleep(HALF_A_SECOND)
            self.reading = al.get(refs[0], into=self.own), stream

    def finish(self):
        read, stream = self.reading
        read.result(), stream.synchronize()
        return self.means(self.own), self.count()

    producer, reader = pair
    await al.call(reader, start_behind_other_work, await listed(producer, reader, 1, copy))
    await producer.publish(2, copy)
    assert await al.call(reader, finish) == ({"a": 1, "b": -1}, 0)
