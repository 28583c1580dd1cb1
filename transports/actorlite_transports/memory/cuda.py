"""Identifies GPUs, and queues copies and events on them."""

import contextlib
import ctypes
import functools
import time
import uuid
from collections.abc import Callable, Iterable
from ctypes import c_int, c_uint64
from typing import Any

from actorlite_transports.errors import Unavailable
from actorlite_transports.memory import driver
from actorlite_transports.memory.driver import CudaError, check, value_of

LEGACY_STREAM, PER_THREAD_STREAM = 1, 2  # the handles of the two default streams

_SLEEPING_EVENT = 1  # CU_EVENT_BLOCKING_SYNC
_UNTIMED_EVENT = 2  # CU_EVENT_DISABLE_TIMING
_INDEPENDENT_STREAM = 1  # CU_STREAM_NON_BLOCKING
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_MEMORY_TYPE, _HOST_MEMORY = 2, 1  # CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_MEMORYTYPE_HOST
_BRIEF_WAIT = 0.005
_POLL_SECONDS, _BYTES_A_SECOND, _LONGEST_POLL = 500e-6, 1e12, 3e-3

home = 0  # the index of the device for threads that have selected none


def count_if_started() -> int:
    if (cu := driver.library()) is None or cu.cuDeviceGetCount(count := c_int()):
        return 0
    return count.value


@functools.cache
def gpus() -> list[str]:
    """Return the UUIDs of this process's GPUs by CUDA index, without making a context."""
    if (cu := driver.library()) is None or cu.cuInit(0):
        return []
    found, raw = [], ctypes.create_string_buffer(16)
    for index in range(count_if_started()):
        cu.cuDeviceGetUuid_v2(raw, index)
        found.append(f"GPU-{uuid.UUID(bytes=raw.raw)}")
    return found


@functools.cache
def index_of(gpu: str) -> int:
    if gpu not in gpus():
        raise Unavailable(f"CUDA does not see {gpu} in this process")
    return gpus().index(gpu)


def has_context(index: int) -> bool:
    if (cu := driver.library()) is None:
        return False
    return not cu.cuDevicePrimaryCtxGetState(index, c_int(), active := c_int()) and bool(active)


@functools.cache
def _context(gpu: str) -> int:
    """Start the context that torch and CuPy also use, and keep it for the life of the process."""
    index = index_of(gpu)
    return value_of(driver.library().cuDevicePrimaryCtxRetain, index)


class on:
    """Makes `gpu` current, gives the driver's functions, and puts the thread's own device back.

    Meanwhile the thread's calls are marked as no part of a graph capture. Otherwise one such as an
    allocation would break a capture that any other thread is making.
    """

    __slots__ = ("_context", "_previous", "_mode")

    def __init__(self, gpu: str) -> None:
        self._context = _context(gpu)

    def __enter__(self) -> Any:
        cu, self._mode = driver.library(), c_int(_RELAXED)
        cu.cuCtxGetCurrent(previous := c_uint64())
        self._previous = previous.value
        if self._previous != self._context:
            check(cu.cuCtxSetCurrent(self._context))
        cu.cuThreadExchangeStreamCaptureMode(self._mode)
        return cu

    def __exit__(self, *error: object) -> None:
        cu = driver.library()
        cu.cuThreadExchangeStreamCaptureMode(self._mode)
        if self._previous != self._context:
            # A thread that is left with no device would start a context on device 0.
            cu.cuCtxSetCurrent(self._previous or _home_context() or self._context)


def select_home() -> None:
    """Give a thread that has no device the home one, if another thread has started that."""
    if home and (context := _home_context()):
        driver.library().cuCtxGetCurrent(current := c_uint64())
        if not current:
            driver.library().cuCtxSetCurrent(context)


def _home_context() -> int:
    return _context(gpus()[home]) if has_context(home) else 0


@functools.cache
def enable_peer_access(gpu: str, peer: str) -> None:
    """Let copies between two GPUs of this process go directly, where they can."""
    with on(gpu) as cu:
        if not cu.cuDeviceCanAccessPeer(can := c_int(), index_of(gpu), index_of(peer)) and can:
            cu.cuCtxEnablePeerAccess(_context(peer), 0)  # the user may have done so already


def is_pinned(address: int) -> bool:
    """Return whether a GPU can copy to or from this host memory in the background."""
    failed = driver.library().cuPointerGetAttribute(kind := c_uint64(), _MEMORY_TYPE, address)
    return not failed and kind.value == _HOST_MEMORY


def enqueue_copies(gpu: str, stream: int, copies: Iterable[tuple[int, int, int]]) -> None:
    """Queue (target, source, nbytes) copies. Either address may be on the host."""
    with on(gpu) as cu:
        for target, source, nbytes in copies:
            if nbytes and (code := cu.cuMemcpyAsync(target, source, nbytes, stream)):
                raise CudaError(code)


@functools.cache
def side_stream(gpu: str) -> int:
    """Return a stream of our own, which neither waits for the user's work nor holds it up."""
    with on(gpu) as cu:
        return value_of(cu.cuStreamCreate, _INDEPENDENT_STREAM)


def synchronize(gpu: str) -> None:
    """Wait for all of a GPU's work. That breaks any graph capture: see `captures.synchronize`."""
    with on(gpu) as cu:
        check(cu.cuCtxSynchronize())


def is_idle(gpu: str, stream: int) -> bool:
    """Return whether a stream has no work. Unlike a fence, this needs no turn on the GPU."""
    if stream == LEGACY_STREAM:  # it stands for a thread's own, whose work a query would miss
        return False
    with on(gpu) as cu:
        return not cu.cuStreamQuery(stream)


def drain(gpu: str, stream: int) -> None:
    """Wait for the work that is queued on a stream."""
    if not is_idle(gpu, stream):
        Fence(gpu, stream).wait()


def deadline_for(nbytes: int) -> float:
    """Return the monotonic time until which it pays to poll for a GPU to write that many bytes."""
    return time.monotonic() + min(_POLL_SECONDS + nbytes / _BYTES_A_SECOND, _LONGEST_POLL)


class Fence:
    """Marks the end of the work queued on a stream so far. Wait for it exactly once.

    A waiter that spins wakes sooner, and one that sleeps leaves its core free behind a long queue.
    So we spin only while waits are brief.
    """

    _waits_are_brief = True

    def __init__(self, gpu: str, stream: int) -> None:
        self._gpu = gpu
        flags = _UNTIMED_EVENT | (0 if Fence._waits_are_brief else _SLEEPING_EVENT)
        with on(gpu) as cu:
            self._event = value_of(cu.cuEventCreate, flags)
            check(cu.cuEventRecord(self._event, stream))

    def has_passed(self) -> bool:
        """Look without waiting. True means that this was the wait."""
        return self.passes_by(0, lambda: None)

    def passes_by(self, deadline: float, meanwhile: Callable[[], None]) -> bool:
        """Do `meanwhile` and poll, in turn, until a monotonic time. True means it was the wait."""
        meanwhile()
        with on(self._gpu) as cu:
            while status := cu.cuEventQuery(self._event):
                if status != driver.NOT_READY or time.monotonic() > deadline:
                    return False  # and `wait` raises any error
                meanwhile()
            cu.cuEventDestroy_v2(self._event)
        return True

    def wait(self) -> None:
        began = time.monotonic()
        with on(self._gpu) as cu:
            try:
                check(cu.cuEventSynchronize(self._event))
            finally:
                cu.cuEventDestroy_v2(self._event)
        Fence._waits_are_brief = time.monotonic() - began < _BRIEF_WAIT


def on_if_any(gpu: str | None) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if gpu is None else on(gpu)
