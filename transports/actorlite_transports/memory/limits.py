"""Finds how much memory and CPU this process may use, under its cgroup and that one's ancestors."""

import contextlib
import math
import os
from collections.abc import Iterator

_MOUNT, _MEMBERSHIP = "/sys/fs/cgroup", "/proc/self/cgroup"
# By cgroup version: the files of the limit and of the usage, and the prefix in memory.stat.
_MEMORY_FILES = {
    1: ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    2: ("memory.max", "memory.current", ""),
}
_NO_FIGURE = OSError, KeyError, ValueError  # the file is missing, or it says "max"


def available_memory(mount: str = _MOUNT, membership: str = _MEMBERSHIP) -> float:
    """Return the bytes that can still be taken. File cache counts as free."""
    free = math.inf
    with contextlib.suppress(*_NO_FIGURE):
        free = _figures("/proc/meminfo")["MemAvailable:"] * 1024
    for version, folder in _cgroups("memory", mount, membership):
        limit, usage, prefix = _MEMORY_FILES[version]
        with contextlib.suppress(*_NO_FIGURE):
            room = int(_read(f"{folder}/{limit}")) - int(_read(f"{folder}/{usage}"))
            if room < free:
                stat = _figures(f"{folder}/memory.stat")
                free = min(
                    free, room + stat[f"{prefix}active_file"] + stat[f"{prefix}inactive_file"]
                )
    return free


def usable_cpus(mount: str = _MOUNT, membership: str = _MEMBERSHIP) -> int:
    """Return the CPUs that it may run on, or its quota if that is less, rounded up."""
    cpus = len(os.sched_getaffinity(0))
    for version, folder in _cgroups("cpu", mount, membership):
        names = ["cpu.max"] if version == 2 else ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        with contextlib.suppress(*_NO_FIGURE):
            quota, period = map(int, " ".join(_read(f"{folder}/{n}") for n in names).split())
            if quota > 0:
                cpus = min(cpus, math.ceil(quota / period))
    return cpus


def _cgroups(controller: str, mount: str, membership: str) -> Iterator[tuple[int, str]]:
    """Yield the version and folder of each cgroup that can limit us.

    A container sees its own cgroup at the root, so the deeper folders may not exist.
    """
    roots = {(2, mount): "/"}
    with contextlib.suppress(OSError):
        for line in _read(membership).splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers:
                roots[2, mount] = path
            elif controller in controllers.split(","):
                roots[1, f"{mount}/{controllers}"] = path
    for (version, root), path in roots.items():
        parts = [part for part in path.split("/") if part]
        for depth in range(len(parts) + 1):
            yield version, os.path.join(root, *parts[:depth])


def _read(path: str) -> str:
    with open(path, errors="surrogateescape") as file:
        return file.read()


def _figures(path: str) -> dict[str, int]:
    return {name: int(value) for name, value, *_ in map(str.split, _read(path).splitlines())}
