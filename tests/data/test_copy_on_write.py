"""Large host tensors arrive with no copy, and are still the reader's own."""

import ctypes
import mmap
import os
import random
import re
import resource
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import actorlite as al
from actorlite._data import holds
from actorlite_transports.memory import copy_on_write
from cast import LARGE, Worker, workers
from support import eventually, is_mapped, run_script, script, slab_bytes, stores

MIB = 1 << 20


async def replace_freed_objects(producer):
    """Have the producer write over whatever it takes to be free, and give back what it can."""
    await stores(producer, 0)
    later = [producer.array(-1, size) for size in (LARGE, 4 * LARGE, LARGE // 8) * 3]
    await al.wait(later, count=len(later))
    del later
    await stores(producer, 0), await al.trim(producer)


async def holds_nothing(reader):
    """The helper that has delivered a value has it too, until that thread next gets the GIL."""

    async def check():
        return (await al.stats(reader)).held_bytes == 0

    await eventually(check)


@pytest.mark.parametrize("make", ["array", "tensor"])
async def test_each_read_is_writable_and_disturbs_no_other(runtime, make):
    producer = await al.spawn(Worker)
    ref = getattr(producer, make)(1)
    first, second = await ref, await ref
    assert is_mapped(first) and is_mapped(second)
    first[5] = 7
    assert (first[5], second[5], (await ref)[5]) == (7, 1, 1)
    del first
    await al.trim()
    assert (await ref)[5] == 1 and await producer.total(ref) == LARGE
    assert (await al.stats()).received == {"shm": 4 * 4 * LARGE}


async def test_more_reads_of_one_object_than_there_are_layers_are_each_their_own(runtime):
    ref = al.put(np.zeros(LARGE))
    arrays = [await ref for _ in range(copy_on_write.MOST_LAYERS + 3)]
    for n, array in enumerate(arrays):
        array[::1000] = n
    assert [set(array[::1000]) for array in arrays] == [{n} for n in range(len(arrays))]
    assert sum(map(is_mapped, arrays)) == copy_on_write.MOST_LAYERS


async def test_a_tensor_outlives_its_ref_a_revoke_and_its_producer(runtime):
    producer = await al.spawn(Worker)
    ref = await al.call(producer, lambda self: al.put(self.array(2)))
    put, returned = await ref, await producer.array(3)
    await al.call(producer, lambda _, ref: al.revoke(ref, 10).result(), al.by_ref(ref))
    await replace_freed_objects(producer)
    await al.kill(producer), await al.trim()
    assert is_mapped(put) and (put == 2).all() and (returned == 3).all()


async def test_what_a_reader_holds_counts_as_its_own_and_not_the_producers(runtime):
    producer, reader = await al.options(store_limit=3 * MIB).spawn(Worker), await al.spawn(Worker)
    for n in range(8):
        await reader.keep(producer.array(n))
        await stores(producer, 0)
    await al.trim(producer)
    theirs = await al.stats(producer)
    assert theirs.bytes == 0 and theirs.reserved_bytes < 2 * MIB
    assert (await al.stats(reader)).held_bytes == 8 * MIB
    assert await al.call(reader, lambda self: [a.mean() for a in self.kept]) == list(range(8))
    await reader.forget()
    await holds_nothing(reader)
    await al.trim(reader), await al.trim(producer)
    assert slab_bytes(await producer.pid(), await reader.pid()) == 0


async def test_held_bytes_counts_copies_and_views_too(runtime):
    ref = (await al.spawn(Worker)).array()
    kept = [await al.get(ref, transport="tcp"), await al.get(ref, view=True)]
    assert (await al.stats()).held_bytes == 2 * MIB
    kept.clear()
    await holds_nothing(None)


async def test_eight_readers_of_one_object_use_its_memory_once(runtime):
    def private_bytes():
        return sum(each.memory_info().rss - each.memory_info().shared for each in processes)

    readers = await al.spawn_group(Worker, 8)
    await readers.total(al.put(np.ones(LARGE)))
    processes = list(map(psutil.Process, await readers.pid()))
    before = private_bytes()
    await readers.keep(al.put(np.ones(64 * LARGE, "f4")))
    assert await al.call(readers, lambda self: self.total(*self.kept)) == [64 * LARGE] * 8
    assert private_bytes() - before < 16 * MIB
    assert slab_bytes(os.getpid(), *(each.pid for each in processes)) <= 70 * MIB


async def test_a_steady_exchange_reuses_its_memory_and_its_mappings(runtime):
    producer, reader = await workers(2)
    for n in range(200):
        assert await reader.total(producer.array(n, 4 * LARGE)) == n * 4 * LARGE
    pids = await producer.pid(), await reader.pid()
    assert slab_bytes(*pids) <= 64 * MIB
    assert Path(f"/proc/{pids[1]}/maps").read_text().count("memfd:actorlite") <= 20


async def test_a_reader_that_writes_gets_copies_for_a_while(runtime, monkeypatch):
    async def read(written):
        array = await ref
        assert (array == 1).all()
        array[:written] = 0
        mapped = is_mapped(array)
        del array
        await al.trim()
        return mapped

    monkeypatch.setattr(holds, "COPIED_READS", 2)
    ref = (await al.spawn(Worker)).array()
    if not Path("/proc/self/pagemap").exists():
        pytest.skip("this kernel has no page map, so nobody sees the writes")
    assert [await read(1) for _ in range(3)] == [True] * 3
    assert [await read(LARGE) for _ in range(4)] == [True, False, False, True]


async def test_without_a_page_map_writes_are_still_discarded(runtime, monkeypatch):
    monkeypatch.setattr(copy_on_write.Layer, "written", lambda *_: None)
    producer = await al.spawn(Worker)
    for n in range(6):
        array = await producer.array(n)
        assert is_mapped(array) and (array == n).all()
        array[:] = -1
        del array
        await al.trim()


async def test_a_reader_that_locks_its_memory_sees_no_stale_page(runtime):
    def lock_slabs(_):
        """Do what mlockall() would, to the private mappings alone."""
        maps = Path("/proc/self/maps").read_text()
        spans = re.findall(r"(\w+)-(\w+) rw-p .*memfd:actorlite", maps)
        spans = [(int(start, 16), int(stop, 16) - int(start, 16)) for start, stop in spans]
        return [ctypes.CDLL(None).mlock(*map(ctypes.c_size_t, span)) for span in spans]

    producer, reader = await workers(2)
    await reader.total(producer.array(1))
    await stores(producer, 0), await al.trim(reader)
    if await al.call(reader, lock_slabs) != [0]:
        pytest.skip("this process may not lock memory")
    assert [await reader.total(producer.array(n)) for n in (2, 3, 4)] == [
        n * LARGE for n in (2, 3, 4)
    ]


async def test_a_live_tensor_is_copied_since_its_producer_will_change_it(runtime):
    source = al.empty(LARGE, "f4")
    source[:] = 1
    array = await (ref := al.put(source, copy=False))
    await al.revoke(ref)
    source[:] = 2
    assert (array == 1).all()


async def test_a_tensor_stays_as_it_was_after_its_client_has_disconnected(tmp_path):
    source = """
        import actorlite as al

        with al.connect(input()):
            array = al.lookup("maker").result().array(1).result()
        print("left")
        input()
        print(array.min(), array.max())
    """
    async with al.start() as runtime:
        maker = await al.options(name="maker").spawn(Worker)
        with script(tmp_path, source, stdin=-1) as client:
            print(runtime.address, file=client.stdin, flush=True)
            assert client.stdout.readline() == "left\n"
            await replace_freed_objects(maker)
            assert client.communicate("\n", timeout=30)[0] == "1.0 1.0\n"
        await al.trim(maker)
        assert slab_bytes(await maker.pid()) == 0


@pytest.mark.parametrize("child", ["pass", "os.closerange(wait + 2, 1000)"])
@pytest.mark.parametrize("ending", ["pass", "al.kill(maker).result()"])
def test_a_forked_childs_tensor_stays_after_the_parent_has_dropped_it(tmp_path, child, ending):
    source = f"""
        import os, warnings
        wait, go = os.pipe()
        import numpy as np, actorlite as al

        class Maker:
            def array(self, n):
                return np.full(1 << 17, n)

        warnings.simplefilter("ignore", DeprecationWarning)  # of fork() with threads
        with al.start():
            maker = al.spawn(Maker).result()
            array, other = maker.array(1).result(), maker.array(5).result()
            if not (child := os.fork()):
                {child}
                os.read(wait, 1)
                os._exit(int(array.min() + array.max()))
            del array
            al.trim().result()
            later = [maker.array(7) for _ in range(4)]
            al.wait(later, count=4).result()
            del later
            al.trim(maker).result()
            {ending}
            al.trim().result()
            os.write(go, b".")
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), other.mean())
    """
    assert run_script(tmp_path, source) == "2 5.0\n"


async def test_a_small_survivor_of_a_dead_producer_keeps_only_its_own_pages(runtime):
    def make(self):
        return [self.array(n, LARGE // 4) for n in range(400)]

    def keep_one(self, arrays, n):
        self.kept.append(arrays[n])

    producer, first, second = await workers(3)
    ref = al.call(producer, make)
    await al.call(first, keep_one, ref, 7), await al.call(second, keep_one, ref, 300)
    pids = await first.pid(), await second.pid()
    assert slab_bytes(*pids) >= 100 * MIB
    await al.kill(producer)
    await eventually(lambda: slab_bytes(*pids) == MIB // 2)
    assert await al.call(second, lambda self: set(self.kept[0])) == {300}
    await al.kill(second)
    await eventually(lambda: slab_bytes(pids[0]) == MIB // 4)
    assert await al.call(first, lambda self: set(self.kept[0])) == {7}


async def test_a_dead_producers_pages_stay_for_another_process_that_has_a_view(runtime):
    producer, viewer = await workers(2)
    ref = al.call(producer, lambda self: [self.array(1), self.array(2)])
    await viewer.keep(al.view(ref))
    mine = await ref[0]
    await al.kill(producer), await al.trim()
    assert await al.call(viewer, lambda self: self.total(*self.kept[0])) == 3 * LARGE
    await viewer.forget()
    await eventually(lambda: slab_bytes(os.getpid()) == mine.nbytes)


async def test_a_result_that_outlives_the_runtime_keeps_only_its_own_pages():
    async with al.start():
        maker = await al.spawn(Worker)
        kept = (await al.call(maker, lambda self: [self.array(n) for n in range(8)]))[3]
    assert (kept == 3).all()
    is_resident = np.zeros(8 * MIB // mmap.PAGESIZE, "u1")
    slab = map(ctypes.c_size_t, (kept.ctypes.data - 3 * MIB, 8 * MIB))
    assert ctypes.CDLL(None).mincore(*slab, is_resident.ctypes) == 0
    assert (is_resident & 1).sum() * mmap.PAGESIZE == MIB


async def test_a_replay_buffer_stays_within_its_memory_mappings_and_descriptors(runtime):
    def make(self, first, sizes):
        return [np.full(size, first + n, "f4") for n, size in enumerate(sizes)]

    def add(self, arrays, slots):
        for array, slot in zip(arrays, slots, strict=True):
            if slot < len(self.kept):
                self.kept[slot] = array
            else:
                self.kept.append(array)

    def limit_descriptors(_):
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))

    def private_bytes():
        return process.memory_info().rss - process.memory_info().shared

    choose, buffer, model, made = random.Random(0), await al.spawn(Worker), {}, 0
    await al.call(buffer, limit_descriptors), await buffer.total(np.ones(LARGE))
    process = psutil.Process(await buffer.pid())
    before = private_bytes()
    for turn in range(8):
        pair = await workers(2)
        for producer in pair * 10:
            sizes = choose.choices([300, 5_000, 17_000, 70_000, 600_000], [20, 20, 50, 9, 1], k=100)
            slots = [n if n < 10_000 else choose.randrange(10_000) for n in range(made, made + 100)]
            await al.call(buffer, add, al.call(producer, make, made, sizes), slots)
            model |= {s: (made + n, made + n, sizes[n]) for n, s in enumerate(slots)}
            made += 100
        if turn < 7:
            await al.kill(pair[0]), await al.stop(pair[1])
    for actor in (buffer, *pair):
        await al.trim(actor)
    pids = [await actor.pid() for actor in (buffer, *pair)]
    most = 1.5 * 4 * sum(size for _, _, size in model.values()) + 64 * MIB
    assert slab_bytes(*pids) + private_bytes() - before <= most
    assert len(process.memory_maps(grouped=False)) < 2000 and process.num_fds() < 100
    summary = await al.call(buffer, lambda self: [(a.min(), a.max(), len(a)) for a in self.kept])
    assert summary == [model[slot] for slot in range(10_000)]


async def test_a_received_tensor_trains_like_any_other(runtime):
    weights = (await (await al.spawn(Worker)).tensor(2)).requires_grad_()
    (weights * weights).sum().backward()
    torch.optim.SGD([weights], lr=0.25).step()
    assert is_mapped(weights.detach()) and (weights == 1).all()


async def test_an_argument_is_ordinary_although_its_actor_is_in_inference_mode(runtime):
    def enter(self):
        self.mode = torch.inference_mode()
        self.mode.__enter__()

    reader, ref = await al.spawn(Worker), al.put(torch.ones(LARGE))
    await al.call(reader, enter)
    assert not any([await al.call(reader, lambda _, t: t.is_inference(), ref) for _ in range(4)])


async def test_an_argument_that_has_come_is_read_while_another_is_pending(runtime):
    producer, slow, reader = await workers(3)
    for _ in range(3):
        await reader.total(producer.array())
    await stores(producer, 0)
    total = reader.total(producer.array(), slow.after("go", np.ones(3)))

    async def has_read_it():
        return (await al.stats(reader)).received["shm"] == 4 * MIB

    await eventually(has_read_it)
    await al.kill(producer), await slow.open("go")
    assert await total == LARGE + 3


def test_a_forked_child_that_starts_a_runtime_reuses_what_it_has_viewed(tmp_path):
    source = """
        import os, numpy as np, actorlite as al

        if os.fork():
            raise SystemExit(os.waitstatus_to_exitcode(os.wait()[1]))
        with al.start():
            addresses = set()
            for _ in range(5):
                addresses.add(al.get(al.put(np.ones(1 << 17)), view=True).result().ctypes.data)
                while al.stats().result().objects:
                    pass
            print(len(addresses))
    """
    assert run_script(tmp_path, source) == "1\n"
