"""Running out of room, and not running out of it."""

import resource
import shutil
import subprocess

import numpy as np
import psutil
import pytest

import actorlite as al
from actorlite._calls.process import Process
from actorlite_transports.memory import host
from cast import LARGE, Worker, workers
from support import run_script, stores


async def test_trim_gives_back_what_is_unused_mappings_included_and_nothing_else(runtime):
    def slabs(pid):
        with open(f"/proc/{pid}/maps") as maps:
            return len({line.split()[4] for line in maps if "memfd:actorlite" in line})

    producer, reader = await workers(2)
    pids = await producer.pid(), await reader.pid()
    kept = producer.array(2)
    assert await reader.total(kept, producer.array(1, 8 * LARGE)) == 10 * LARGE
    await stores(producer, 1)
    assert list(map(slabs, pids)) == [2, 2]
    await al.trim(reader), await al.trim(producer)
    assert list(map(slabs, pids)) == [1, 1]
    assert (await al.stats(producer)).reserved_bytes == 2 << 20
    assert await reader.total(kept) == 2 * LARGE


async def test_when_shared_memory_is_refused_the_error_has_sizes_and_nothing_is_lost(runtime):
    actor = await al.spawn(Worker)
    kept = actor.array(2)
    await al.call(actor, lambda _: resource.setrlimit(resource.RLIMIT_FSIZE, (4 << 20,) * 2))
    with pytest.raises(al.StoreFullError, match=r"8,388,608 more bytes.* holds 1,048,576 in 1"):
        await actor.array(size=8 * LARGE)
    assert await actor.total(kept, actor.array()) == 3 * LARGE


async def test_a_value_larger_than_the_hosts_free_memory_is_refused_before_it_is_touched(runtime):
    untouched = [np.zeros(1 << 30, np.uint8) for _ in range(psutil.virtual_memory().total >> 30)]
    with pytest.raises(al.StoreFullError, match="are available"):
        al.put([*untouched, np.zeros(2 << 30, np.uint8)])
    assert (await al.stats()).bytes == 0


async def test_idle_slabs_make_way_and_a_reader_with_no_room_says_so(runtime, monkeypatch):
    al.put(np.ones(LARGE))  # leaves an idle slab of 2 MiB
    store = Process.current.objects.pool.arenas.shared
    monkeypatch.setattr(host, "available_memory", lambda: (9 << 20) - store.reserved)
    ref = al.put(np.ones(LARGE * 4))
    with pytest.raises(al.StoreFullError, match="reader has no room"):
        await al.get(ref, transport="tcp")
    assert (await ref).sum() == (await al.get(ref, view=True)).sum() == LARGE * 4


def test_a_containers_memory_limit_counts_and_its_file_cache_does_not(tmp_path):
    figures = {"max": "1000\n", "current": "900\n", "stat": "active_file 20\ninactive_file 30\n"}
    for name, text in figures.items():
        (tmp_path / f"memory.{name}").write_text(text)
    assert host.available_memory(str(tmp_path)) == 150
    (tmp_path / "memory.max").write_text("max\n")
    assert host.available_memory(str(tmp_path)) > 1 << 20


def test_a_small_dev_shm_and_few_descriptors_hold_ten_thousand_objects(tmp_path):
    private_shm = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=64m x /dev/shm && exec "$@"',
        "sh",
    ]
    if not shutil.which("unshare") or subprocess.run([*private_shm, "true"]).returncode:
        pytest.skip("cannot make a mount namespace")
    source = """
        import resource, shutil, numpy, actorlite as al

        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))

        class Actor:
            def make(self, n):
                return numpy.full(4096, n)

        with al.start():
            actor = al.spawn(Actor).result()
            refs = [actor.make(n) for n in range(10_000)]
            views = [al.get(ref, view=True).result() for ref in refs]
            stats = al.stats(actor).result()
            print(all(view[-1] == n for n, view in enumerate(views)), stats.objects, stats.bytes)
            print(shutil.disk_usage("/dev/shm").total)
    """
    assert run_script(tmp_path, source, prefix=private_shm) == "True 10000 327680000\n67108864\n"


@pytest.mark.parametrize(
    ("route", "gpus"),
    [
        *((route, 0) for route in ("shm", "tcp", "nixl")),
        *(
            pytest.param(route, 0.5, marks=[pytest.mark.gpu, pytest.mark.whole_gpu])
            for route in ("cuda_ipc", "nixl")
        ),
    ],
)
@pytest.mark.timeout(400)
async def test_ten_thousand_rounds_leave_everything_flat(runtime, route, gpus):
    def make(self, n):
        size = 1 + n * 7919 % (LARGE // 2)
        return al.put((self.tensor if gpus else self.array)(n, size), copy=n % 4 > 0)

    def rounds(_, producer, numbers):
        for n in numbers:
            value = al.get(al.call(producer, make, n).result(), transport=route, view=n % 3 == 0)
            assert float(value.result()[-1]) == n

    def usage(_):
        stats, process = al.stats().result(), psutil.Process()
        gpu = 0
        if gpus:
            import torch

            free, total = torch.cuda.mem_get_info()
            gpu = total - free
        return np.array([process.memory_info().rss, gpu, process.num_fds(), stats.nixl_regions])

    actors = producer, reader = await workers(2, gpus=gpus, env={"OMP_NUM_THREADS": "1"})
    measured = []
    for numbers in (range(1000), range(1000, 11_000)):
        await al.call(reader, rounds, producer, numbers)
        await stores(producer, 0)
        await al.trim(producer), await al.trim(reader)
        measured.append([await al.call(actor, usage) for actor in actors])
    growth = np.subtract(*measured[::-1])
    print(f"growth in (host, GPU, descriptors, registrations), by {route}:", growth.tolist())
    assert (growth <= [8 << 20, 8 << 20, 2, 0]).all()
