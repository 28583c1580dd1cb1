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
    by_uuid: bool = False  # CUDA may count them otherwise than NVML does

    def mask_for(self, gpus: Iterable[Gpu]) -> str:
        """Return a CUDA_VISIBLE_DEVICES. Other tools parse it, so it has indices where it can."""
        return ",".join(gpu.uuid if self.by_uuid else str(gpu.index) for gpu in gpus)


def discover() -> Topology:
    """Ask NVML for the GPUs, by its own indices: it counts in PCI order, and ignores the mask."""
    import pynvml

    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    try:
        pynvml.nvmlInit()
        try:
            near, faults = _survey(pynvml)
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        return Topology([], {}, mask, f" (NVML says: {error})")
    # CUDA skips a GPU that is broken, and an MPS server shows only those that it was started with.
    renumbered = _has_mps() or not all(gpu.uuid for gpu in near)
    gpus = visible(_in_cudas_order(list(near), renumbered), mask)
    remarks = [
        fault for gpu, fault in faults.items() if mask is None or gpu in gpus or not gpu.uuid
    ]
    for remark in remarks:
        log.warning("%s, so no actor is given it.", remark)
    remarks += [] if mask is None else [f"CUDA_VISIBLE_DEVICES is {mask!r}"]
    return Topology(
        [gpu for gpu in gpus if gpu.uuid and gpu not in faults],
        {gpu: cpus for gpu, cpus in near.items() if gpu.uuid},
        mask,
        f" ({'; '.join(remarks)})" if remarks else "",
        renumbered or bool(faults),
    )


def _survey(nvml: Any) -> tuple[dict[Gpu, set[int]], dict[Gpu, str]]:
    """Return the CPUs near each GPU, and what is wrong with those that cannot be handed out."""
    near, faults = dict[Gpu, set[int]](), {}
    for index in range(nvml.nvmlDeviceGetCount()):
        try:
            device = nvml.nvmlDeviceGetHandleByIndex(index)
            gpu, near[gpu] = _describe(nvml, device, index)
        except nvml.NVMLError as error:
            gpu = Gpu("", index, "", 0, None)  # it keeps its place in the count
            near[gpu], faults[gpu] = set(), f"GPU {index} cannot be queried, as NVML says: {error}"
            continue
        with contextlib.suppress(nvml.NVMLError):  # most kinds have no such mode
            if nvml.nvmlDeviceGetMigMode(device)[0]:
                faults[gpu] = f"GPU {index}, {gpu.uuid}, is in MIG mode"
    return near, faults


def _has_mps() -> bool:
    folder = os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "").strip()
    return bool(folder) or os.path.exists("/tmp/nvidia-mps/control")


def _describe(nvml: Any, device: object, index: int) -> tuple[Gpu, set[int]]:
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


def _in_cudas_order(physical: list[Gpu], renumbered: bool) -> list[Gpu]:
    """Sort the GPUs as CUDA counts them. Among unlike GPUs, only it knows which is fastest."""
    by_bus = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    if not renumbered and (by_bus or len({gpu.name for gpu in physical}) < 2):
        return physical
    env = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    try:
        uuids = subprocess.check_output(
            [sys.executable, "-ISc", _ASK_CUDA], env=env, stderr=subprocess.DEVNULL, timeout=60
        )
    except (OSError, subprocess.SubprocessError):
        log.warning("CUDA cannot say how it counts this host's GPUs. PCI order is assumed.")
        return physical
    by_uuid = {gpu.uuid: gpu for gpu in physical}
    counted = enumerate(uuids.decode().split())
    # One that only CUDA knows keeps its place, or an index would come to mean its neighbour.
    return [by_uuid.get(uuid) or Gpu("", -1 - place, "", 0, None) for place, uuid in counted]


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
