"""Identifies GPUs, and queues copies and events on them.

CuPy makes the runtime calls. What it has no binding for is asked of the driver library directly.
"""

import contextlib
import ctypes
import functools
import importlib
import time
import types
import uuid
from collections.abc import Callable, Iterable
from typing import Any

from actorlite_transports.errors import Unavailable

_INFER_DIRECTION = 4  # cudaMemcpyDefault
_SLEEPING_EVENT = 1  # cudaEventBlockingSync
_UNTIMED_EVENT = 2  # cudaEventDisableTiming
_INDEPENDENT_STREAM = 1  # cudaStreamNonBlocking
_NOT_READY = 600  # cudaErrorNotReady
_BRIEF_WAIT = 0.005


@functools.cache
def driver() -> Any:
    """Load libcuda, or return None where there is none. Loading it starts nothing."""
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


@functools.cache
def _import_runtime() -> Any:
    try:
        import cupy  # by itself, or we could deadlock with another thread that is importing it
    except ImportError as error:
        return str(error).strip().partition("\n")[0]
    return cupy.cuda.runtime


def has_runtime() -> bool:
    return not isinstance(_import_runtime(), str)


def runtime() -> Any:
    found = _import_runtime()
    if isinstance(found, str):
        raise Unavailable(
            f"CuPy cannot be imported ({found}); install actorlite's cuda12 or cuda13 extra: "
            "pip install cupy-cuda12x, or cupy-cuda13x"
        )
    return found


def count_if_started() -> int:
    count = ctypes.c_int()
    return count.value if driver() and not driver().cuDeviceGetCount(ctypes.byref(count)) else 0


@functools.cache
def gpus() -> list[str]:
    """Return the UUIDs of this process's GPUs by CUDA index, without making a context."""
    if driver() is None or driver().cuInit(0):
        return []
    found, raw = [], ctypes.create_string_buffer(16)
    for index in range(count_if_started()):
        driver().cuDeviceGetUuid_v2(raw, index)
        found.append(f"GPU-{uuid.UUID(bytes=raw.raw)}")
    return found


@functools.cache
def index_of(gpu: str) -> int:
    if gpu not in gpus():
        raise Unavailable(f"CUDA does not see {gpu} in this process")
    return gpus().index(gpu)


class on:
    """Makes `gpu` current in CuPy's runtime, and puts the user's own device back afterwards."""

    __slots__ = ("_runtime", "_index", "_previous")

    def __init__(self, gpu: str) -> None:
        self._runtime = runtime()  # first, as its absence is the better error
        self._index = index_of(gpu)

    def __enter__(self) -> Any:
        self._previous = self._runtime.getDevice()
        self._runtime.setDevice(self._index)
        return self._runtime

    def __exit__(self, *error: object) -> None:
        # A thread that has no device reports 0, and selecting that would start a context on it.
        if self._previous != self._index and has_context(self._previous):
            self._runtime.setDevice(self._previous)


def has_context(index: int) -> bool:
    flags, active = ctypes.c_uint(), ctypes.c_int()
    driver().cuDevicePrimaryCtxGetState(index, ctypes.byref(flags), ctypes.byref(active))
    return bool(active.value)


def warm_up() -> None:
    """Load and start CuPy's runtime, on only those GPUs where this process has a context."""
    importlib.import_module("cupy")  # not by `runtime`, which would remember a failure
    for gpu in gpus():
        if has_context(index_of(gpu)):
            side_stream(gpu)


def enqueue_copies(gpu: str, stream: int, copies: Iterable[tuple[int, int, int]]) -> None:
    """Queue (target, source, nbytes) copies. Either address may be on the host."""
    with on(gpu) as cuda:
        for target, source, nbytes in copies:
            if nbytes:
                cuda.memcpyAsync(target, source, nbytes, _INFER_DIRECTION, stream)


@functools.cache
def side_stream(gpu: str) -> int:
    """Return a stream of our own, which neither waits for the user's work nor holds it up."""
    with on(gpu) as cuda:
        return int(cuda.streamCreateWithFlags(_INDEPENDENT_STREAM))


def synchronize(gpu: str) -> None:
    with on(gpu) as cuda:
        cuda.deviceSynchronize()


def is_idle(gpu: str, stream: int) -> bool:
    """Return whether a stream has no work. Unlike a fence, this needs no turn on the GPU."""
    with on(gpu) as cuda:
        return bool(cuda.streamQuery(stream) == 0)


class Fence:
    """Marks the end of the work queued on a stream so far. Wait for it exactly once.

    A waiter that spins wakes sooner, and one that sleeps leaves its core free behind a long queue.
    So we spin only while waits are brief.
    """

    _waits_are_brief = True

    def __init__(self, gpu: str, stream: int) -> None:
        self._gpu = gpu
        flags = _UNTIMED_EVENT | (0 if Fence._waits_are_brief else _SLEEPING_EVENT)
        with on(gpu) as cuda:
            self._event = cuda.eventCreateWithFlags(flags)
            cuda.eventRecord(self._event, stream)

    def passes_by(self, deadline: float, meanwhile: Callable[[], None]) -> bool:
        """Do `meanwhile` and poll, in turn, until a monotonic time. True means it was the wait."""
        meanwhile()
        with on(self._gpu) as cuda:
            while status := cuda.eventQuery(self._event):
                if status != _NOT_READY or time.monotonic() > deadline:
                    return False  # and `wait` raises any error
                meanwhile()
            cuda.eventDestroy(self._event)
        return True

    def wait(self) -> None:
        began = time.monotonic()
        with on(self._gpu) as cuda:
            try:
                cuda.eventSynchronize(self._event)
            finally:
                cuda.eventDestroy(self._event)
        Fence._waits_are_brief = time.monotonic() - began < _BRIEF_WAIT


def in_cupy(handle: int) -> contextlib.AbstractContextManager[object]:
    """Make any stream CuPy's current one."""
    import cupy

    stream: contextlib.AbstractContextManager[object]
    if not handle:
        stream = cupy.cuda.Stream.null
    elif hasattr(cupy.cuda.Stream, "from_external"):  # CuPy 14 warns of the other way
        stream = cupy.cuda.Stream.from_external(
            types.SimpleNamespace(__cuda_stream__=lambda: (0, handle))
        )
    else:
        stream = cupy.cuda.ExternalStream(handle)
    return stream
