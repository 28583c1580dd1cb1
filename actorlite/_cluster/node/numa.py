"""Starts a process on the CPUs and the memory that are near its GPUs.

Affinity and memory policy belong to a thread, and pass to the processes that it starts. So a
short-lived thread binds itself and starts the worker, which is then bound from its first page.
"""

import ctypes
import itertools
import os
import threading
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

from actorlite._cluster.node.gpus import Topology
from actorlite._rpc.messages import Gpu
from actorlite_transports.memory.limits import usable_cpus

T = TypeVar("T")

# (get_mempolicy, set_mempolicy). glibc wraps neither, and libnuma may not be installed.
_SYSCALLS = {"x86_64": (239, 238), "aarch64": (236, 237), "ppc64le": (260, 261)}
_PREFERRED = 1  # MPOL_PREFERRED: another node serves when this one is full
_MASK_WORDS = 16


class Binding:
    """Binds a new process to the CPUs and memory near some GPUs, and records what worked."""

    def __init__(self, topology: Topology, gpus: Sequence[Gpu], wanted: bool) -> None:
        self.node: int | None = None  # set if anything was applied
        self._topology = topology
        self._gpus = gpus
        self._wanted = wanted
        self._applied = ["nothing, for numa=False"]
        self._allowed = os.sched_getaffinity(os.getpid())
        self._near = set[int]().union(*(topology.cpus_near[gpu] for gpu in gpus))

    @property
    def key(self) -> object:
        """Return what is equal for two bindings that do the same."""
        return self._wanted and (frozenset(self._near), frozenset(g.numa_node for g in self._gpus))

    @property
    def cpus_per_gpu(self) -> float:
        """Return the CPUs near these GPUs, divided among all the visible GPUs near them."""
        cpus, topology = (self._near & self._allowed) or self._allowed, self._topology
        rivals = [gpu for gpu in topology.gpus if cpus & topology.cpus_near[gpu]]
        share = len(cpus) / len(rivals if self._near & self._allowed else topology.gpus)
        return share * min(usable_cpus() / len(self._allowed), 1)  # a quota takes from each alike

    def run(self, job: Callable[[], T]) -> T:
        if not (self._wanted and self._gpus):
            return job()
        outcome: list[T] = []
        errors: list[Exception] = []

        def bind_and_run() -> None:
            try:
                self._bind()
                outcome.append(job())
            except Exception as error:
                errors.append(error)

        thread = threading.Thread(target=bind_and_run, name="actorlite-numa")
        thread.start()
        thread.join()
        if errors:
            raise errors.pop()
        return outcome[0]

    def describe(self) -> str:
        topology = self._topology
        gpus = "; ".join(
            f"logical GPU {topology.gpus.index(gpu)}, physical {gpu.index}, {gpu.uuid}, "
            f"NUMA node {gpu.numa_node}"
            for gpu in self._gpus
        )
        return f"{gpus}; CUDA_VISIBLE_DEVICES={topology.mask!r}; applied {', '.join(self._applied)}"

    def _bind(self) -> None:
        nodes = {gpu.numa_node for gpu in self._gpus}
        node = nodes.pop() if len(nodes) == 1 else None
        no_affinity = self._set_affinity()
        no_policy = _prefer(node) if node is not None else "its GPUs have no single known node"
        if not (no_affinity and no_policy):
            self.node = node
        cpus = _ranges(self._near & self._allowed)
        self._applied = [
            f"no CPU affinity ({no_affinity})" if no_affinity else f"CPU affinity {cpus}",
            f"no memory policy ({no_policy})" if no_policy else f"memory preferred on node {node}",
        ]

    def _set_affinity(self) -> str | None:
        """Bind this thread to the nearby CPUs, or return the reason why it cannot be."""
        if not self._near:
            return "NVML names no CPU near it"
        if not self._near & self._allowed:
            return f"CPUs {_ranges(self._near)} are not among the allowed {_ranges(self._allowed)}"
        try:
            os.sched_setaffinity(0, self._near & self._allowed)
        except OSError as error:
            return f"refused: {error.strerror}"
        return None


def _prefer(node: int) -> str | None:
    """Have this thread prefer a NUMA node's memory, or return the reason why it cannot."""
    if (numbers := _SYSCALLS.get(os.uname().machine)) is None or node >= 64 * _MASK_WORDS:
        return "not supported on this machine"
    syscall, long, mode = ctypes.CDLL(None, use_errno=True).syscall, ctypes.c_long, ctypes.c_int()
    if not syscall(long(numbers[0]), ctypes.byref(mode), None, long(0), None, long(0)) and mode:
        return "one is set already, as by numactl"
    mask = (ctypes.c_ulong * _MASK_WORDS)()
    mask[node // 64] = 1 << node % 64
    if syscall(long(numbers[1]), long(_PREFERRED), mask, long(64 * _MASK_WORDS + 1)):
        return f"refused: {os.strerror(ctypes.get_errno())}"
    return None


def _ranges(cpus: Collection[int]) -> str:
    runs = itertools.groupby(enumerate(sorted(cpus)), lambda pair: pair[1] - pair[0])
    ends = ([cpu for _, cpu in run] for _, run in runs)
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in ends)
