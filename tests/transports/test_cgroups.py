"""The limits of a process's cgroups, read from a stand-in tree."""

import os
import threading

import psutil
import pytest

from actorlite_transports.memory import host
from actorlite_transports.memory.limits import available_memory, usable_cpus

MIB = 1 << 20


@pytest.fixture
def tree(tmp_path):
    def make(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")
        return str(tmp_path), str(tmp_path / "membership")

    return make


def v2(folder, limit, usage, cache=0):
    return {
        f"{folder}/memory.max": limit,
        f"{folder}/memory.current": usage,
        f"{folder}/memory.stat": f"anon 1\nactive_file {cache}\ninactive_file 0",
    }


def v1(folder, limit, usage, cache=0):
    return {
        f"memory/{folder}/memory.limit_in_bytes": limit,
        f"memory/{folder}/memory.usage_in_bytes": usage,
        f"memory/{folder}/memory.stat": f"total_active_file 0\ntotal_inactive_file {cache}",
    }


@pytest.mark.parametrize(
    ("files", "membership", "unlimited"),
    [(v2, "0::/slurm/job 7/step", "max"), (v1, "4:memory:/slurm/job 7/step\n0::/", 1 << 62)],
)
def test_the_tightest_of_its_own_cgroup_and_the_ancestors_counts(
    tree, files, membership, unlimited
):
    made = {
        **files("slurm", 900 * MIB, 100 * MIB),
        **files("slurm/job 7", 100 * MIB, 90 * MIB, cache=20 * MIB),
        **files("slurm/job 7/step", unlimited, 50 * MIB),
        **files("slurm/job 8", MIB, MIB),
    }
    assert available_memory(*tree(membership, made)) == 30 * MIB


def test_a_container_finds_its_limit_at_the_root(tree):
    assert available_memory(*tree("0::/docker/1234", v2(".", 64 * MIB, 4 * MIB))) == 60 * MIB


def test_with_no_cgroup_the_machine_is_the_limit(tmp_path):
    nowhere = str(tmp_path / "none")
    assert 0 < available_memory(nowhere, nowhere) <= psutil.virtual_memory().total
    assert usable_cpus(nowhere, nowhere) == len(os.sched_getaffinity(0))


@pytest.mark.parametrize(
    ("membership", "files", "cpus"),
    [
        ("0::/job/step", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}, 3),
        ("0::/job", {"job/cpu.max": "6400000 100000"}, 16),
        ("3:cpu,cpuacct:/job", {"cpu.cfs_quota_us": 50000, "cpu.cfs_period_us": 100000}, 1),
        ("3:cpu,cpuacct:/job", {"cpu.cfs_quota_us": -1, "cpu.cfs_period_us": 100000}, 16),
    ],
)
def test_a_cpu_quota_caps_the_allowed_cpus(tree, monkeypatch, membership, files, cpus):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    folder = "cpu,cpuacct/job/" * membership.startswith("3")
    assert usable_cpus(*tree(membership, {folder + n: text for n, text in files.items()})) == cpus


def test_memory_that_is_admitted_counts_before_its_pages_are_touched(tree, monkeypatch):
    admitted, go_on = threading.Event(), threading.Event()
    where = tree("0::/job", v2("job", 100 * MIB, 0))

    def slow_to_touch():
        if threading.current_thread() is first:
            admitted.set()
            go_on.wait(20)
        return available_memory(*where)

    monkeypatch.setattr(host, "available_memory", slow_to_touch)
    slab = host.PrivateSlab(120 * MIB)
    first = threading.Thread(target=slab.commit, args=(0, 60 * MIB))
    first.start()
    admitted.wait(20)
    try:
        with pytest.raises(MemoryError, match=f"only {40 * MIB:,} are available"):
            slab.commit(60 * MIB, 60 * MIB)
    finally:
        go_on.set()
        first.join()
    slab.commit(60 * MIB, 60 * MIB)
