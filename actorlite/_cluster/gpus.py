"""Which GPUs this process may hand out, by UUID. Imports no torch and starts no CUDA."""

import os
import re
from collections.abc import Sequence

from actorlite._errors import PlacementError
from actorlite._wire.messages import Gpu


def discover() -> tuple[list[Gpu], str]:
    """The visible GPUs in CUDA's order, and a remark on why there are not more."""
    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            physical = []
            for index in range(pynvml.nvmlDeviceGetCount()):
                device = pynvml.nvmlDeviceGetHandleByIndex(index)
                uuid, name = pynvml.nvmlDeviceGetUUID(device), pynvml.nvmlDeviceGetName(device)
                try:
                    memory = pynvml.nvmlDeviceGetMemoryInfo(device).total
                except pynvml.NVMLError:
                    memory = 0  # a GPU that shares the host's memory does not say
                physical.append(Gpu(uuid, index, name, memory))
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        return [], f" (NVML says: {error})"
    mask = os.environ.get("CUDA_VISIBLE_DEVICES")
    return visible(physical, mask), "" if mask is None else f" (CUDA_VISIBLE_DEVICES is {mask!r})"


def visible(physical: Sequence[Gpu], mask: str | None) -> list[Gpu]:
    """Apply CUDA_VISIBLE_DEVICES, which NVML ignores. As in CUDA, a bad entry ends the list."""
    if mask is None:
        return list(physical)
    gpus: list[Gpu] = []
    for entry in (part.strip().upper() for part in mask.split(",")):
        if entry.startswith("MIG-"):
            raise PlacementError(
                f"CUDA_VISIBLE_DEVICES names a MIG instance ({entry}), and actorlite hands out "
                "only whole GPUs and shares of them. List whole GPUs there."
            )
        if re.fullmatch(r"[0-9]{1,9}", entry):
            matches = [gpu for gpu in physical if gpu.index == int(entry)]
        elif entry.startswith("GPU-"):
            matches = [gpu for gpu in physical if gpu.uuid.upper().startswith(entry)]
        else:
            break
        if len(matches) != 1 or matches[0] in gpus:
            break
        gpus += matches
    return gpus


def environment(gpus: Sequence[Gpu]) -> dict[bytes, bytes]:
    """Plain indices, because other tools parse them, and the order in which NVML counts."""
    mask = {b"CUDA_VISIBLE_DEVICES": ",".join(str(gpu.index) for gpu in gpus).encode()}
    return {**mask, b"CUDA_DEVICE_ORDER": b"PCI_BUS_ID"} if gpus else mask
