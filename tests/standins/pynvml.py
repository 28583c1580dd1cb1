"""Stands in for NVML on a host with eight GPUs, four on each of two sockets.

The sockets are the two halves of the CPUs that the tests may use, so affinity calls are real.
"""

import os
import types
import uuid

NVMLError = type("NVMLError", (Exception,), {})

_cpus = sorted(os.sched_getaffinity(0))
_half = max(len(_cpus) // 2, 1)
SOCKETS = [set(_cpus[:_half]), set(_cpus[_half:] or _cpus)]
GPUS = [
    types.SimpleNamespace(
        uuid=f"GPU-{n}a{n}b-{os.environ.get('STAND_IN_HOST', '0000')}",
        name="Stand-in",
        nodes={n // 4},
        cpus=SOCKETS[n // 4],
        mig=None,
        lost=False,
    )
    for n in range(8)
]
if "STAND_IN_CUDA" in os.environ:  # whose UUIDs have to be whole ones
    for n, gpu in enumerate(GPUS):
        gpu.uuid = f"GPU-{uuid.UUID(bytes=bytes([n] * 16))}"


def _mask(bits, words):
    if bits is None:
        raise NVMLError("Not Supported")
    return [sum(1 << bit % 64 for bit in bits if bit // 64 == word) for word in range(words)]


def nvmlInit():
    pass


nvmlShutdown = nvmlInit
nvmlDeviceGetCount = GPUS.__len__


def nvmlDeviceGetHandleByIndex(index):
    if GPUS[index].lost:
        raise NVMLError("GPU is lost")
    return GPUS[index]


def nvmlDeviceGetMigMode(gpu):
    if gpu.mig is None:
        raise NVMLError("Not Supported")
    return [gpu.mig, gpu.mig]


def nvmlDeviceGetUUID(gpu):
    return gpu.uuid


def nvmlDeviceGetName(gpu):
    return gpu.name


def nvmlDeviceGetMemoryInfo(gpu):
    return types.SimpleNamespace(total=80 << 30)


def nvmlDeviceGetMemoryAffinity(gpu, words, scope):
    return _mask(gpu.nodes, words)


def nvmlDeviceGetCpuAffinity(gpu, words):
    return _mask(gpu.cpus, words)
