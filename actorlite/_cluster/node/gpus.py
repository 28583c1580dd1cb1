"""Finds the GPUs that this host may hand out, and the CPUs near each, without starting CUDA."""

import contextlib
import logging
import os
import re
import subprocess
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from actorlite._errors import PlacementError
from actorlite._rpc.messages import Gpu

_CPU_WORDS, _NODE_WORDS = 128, 16  # of 64 bits, in the masks that NVML fills
_NODE_SCOPE = 0  # NVML_AFFINITY_SCOPE_NODE

# Prints the GPUs in the order in which CUDA counts them.
_ASK_CUDA = """
import ctypes, uuid
cuda, count, raw = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.create_string_buffer(16)
assert not cuda.cuInit(0) and not cuda.cuDeviceGetCount(ctypes.byref(count))
for index in range(count.value):
    assert not cuda.cuDeviceGetUuid(raw, index)
    print(f"GPU-{uuid.UUID(bytes=raw.raw)}")
"""

log = logging.getLogger("actorlite")


class Topology(NamedTuple):
    gpus: list[Gpu]  # the visible ones, in CUDA's order
    cpus_near: dict[Gpu, set[int]]  # for every GPU of the host; empty where NVML does not say
    mask: str | None
    remark: str  # why there are not more


def discover() -> Topology:
    """Ask NVML for the GPUs, by its own indices: it counts in PCI order, and ignores the mask."""
    import pynvml

    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    try:
        pynvml.nvmlInit()
        try:
            near = dict(_describe(pynvml, index) for index in range(pynvml.nvmlDeviceGetCount()))
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        return Topology([], {}, mask, f" (NVML says: {error})")
    remark = "" if mask is None else f" (CUDA_VISIBLE_DEVICES is {mask!r})"
    return Topology(visible(_in_cudas_order(list(near)), mask), near, mask, remark)


def _describe(nvml: Any, index: int) -> tuple[Gpu, set[int]]:
    device = nvml.nvmlDeviceGetHandleByIndex(index)
    memory, node, cpus = 0, None, set[int]()
    with contextlib.suppress(nvml.NVMLError):  # a GPU that shares the host's memory does not say
        memory = nvml.nvmlDeviceGetMemoryInfo(device).total
    # nvmlDeviceGetNumaNodeId and sysfs are often silent where these two answer.
    with contextlib.suppress(nvml.NVMLError):
        nodes = _bits(nvml.nvmlDeviceGetMemoryAffinity(device, _NODE_WORDS, _NODE_SCOPE))
        node = min(nodes, default=None)
    with contextlib.suppress(nvml.NVMLError):
        cpus = _bits(nvml.nvmlDeviceGetCpuAffinity(device, _CPU_WORDS))
    uuid, name = nvml.nvmlDeviceGetUUID(device), nvml.nvmlDeviceGetName(device)
    return Gpu(uuid, index, name, memory, node), cpus


def _bits(words: Iterable[int]) -> set[int]:
    return {64 * n + bit for n, word in enumerate(words) for bit in range(64) if word >> bit & 1}


def _in_cudas_order(physical: list[Gpu]) -> list[Gpu]:
    """Sort the GPUs as CUDA counts them. Among unlike GPUs, only it knows which is fastest."""
    by_bus = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    if by_bus or len({gpu.name for gpu in physical}) < 2:
        return physical
    env = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    try:
        uuids = subprocess.check_output(
            [sys.executable, "-ISc", _ASK_CUDA], env=env, stderr=subprocess.DEVNULL, timeout=60
        )
    except (OSError, subprocess.SubprocessError):
        log.warning("CUDA cannot say how it counts this host's unlike GPUs. PCI order is assumed.")
        return physical
    by_uuid = {gpu.uuid: gpu for gpu in physical}
    return [by_uuid[uuid] for uuid in uuids.decode().split() if uuid in by_uuid]


def visible(counted: Sequence[Gpu], mask: str | None) -> list[Gpu]:
    """Apply CUDA_VISIBLE_DEVICES to all the GPUs. As in CUDA, a bad entry ends the list."""
    if mask is None:
        return list(counted)
    gpus: list[Gpu] = []
    for entry in (part.strip().upper() for part in mask.split(",")):
        if entry.startswith("MIG-"):
            raise PlacementError(
                f"CUDA_VISIBLE_DEVICES names a MIG instance ({entry}), and actorlite hands out "
                "only whole GPUs and shares of them. List whole GPUs there."
            )
        if re.fullmatch(r"[0-9]{1,9}", entry):
            matches = list(counted[int(entry) : int(entry) + 1])
        elif entry.startswith("GPU-"):
            matches = [gpu for gpu in counted if gpu.uuid.upper().startswith(entry)]
        else:
            break
        if len(matches) != 1 or matches[0] in gpus:
            break
        gpus += matches
    return gpus
