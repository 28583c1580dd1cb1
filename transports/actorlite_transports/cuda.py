"""The few CUDA calls that the store needs: slabs, IPC handles, copies and events, through CuPy."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from actorlite_transports.interface import Unavailable
from actorlite_transports.memory import Region

if TYPE_CHECKING:
    import torch

Streams = Mapping[int, "torch.cuda.Stream"]  # by device index; a missing one is the default stream

_INFER_DIRECTION = 4  # cudaMemcpyDefault
_SLEEPING_UNTIMED_EVENT = 1 | 2  # cudaEventBlockingSync | cudaEventDisableTiming
_INDEPENDENT_STREAM = 1  # cudaStreamNonBlocking
_NO_STREAMS: Streams = {}


@functools.cache
def _import_runtime() -> Any:
    try:
        from cupy.cuda import runtime
    except ImportError as error:
        return str(error).strip().partition("\n")[0]
    return runtime


def runtime() -> Any:
    found = _import_runtime()
    if isinstance(found, str):
        raise Unavailable(
            f"CuPy cannot be imported ({found}); install actorlite's cuda12 or cuda13 extra"
        )
    return found


@functools.cache
def uuid_of(index: int) -> str:
    """The GPU at a CUDA index of this process, spelled as NVML spells it."""
    import torch

    return f"GPU-{torch.cuda.get_device_properties(index).uuid}"


@functools.cache
def index_of(gpu: str) -> int:
    import torch

    for index in range(torch.cuda.device_count()):
        if uuid_of(index) == gpu:
            return index
    raise Unavailable(f"torch {torch.__version__} does not see {gpu} in this process")


def current_streams() -> Streams:
    """The calling thread's streams. Imports nothing and starts nothing."""
    module = sys.modules.get("torch.cuda")
    # Another thread may be half-way through importing it.
    if module is None or not hasattr(module, "is_initialized") or not module.is_initialized():
        return _NO_STREAMS
    return {index: module.current_stream(index) for index in range(module.device_count())}


def stream_on(gpu: str, streams: Streams) -> torch.cuda.Stream:
    import torch

    index = index_of(gpu)
    return streams[index] if index in streams else torch.cuda.default_stream(index)


@contextlib.contextmanager
def on(gpu: str) -> Iterator[Any]:
    """CuPy's runtime with `gpu` current, and the user's own device put back afterwards."""
    cuda, index = runtime(), index_of(gpu)
    previous = cuda.getDevice()
    cuda.setDevice(index)
    try:
        yield cuda
    finally:
        # A thread that has no device reports 0, and selecting that would start a context on it.
        if previous != index and _has_context(previous):
            cuda.setDevice(previous)


def _has_context(index: int) -> bool:
    import torch

    return bool(torch._C._cuda_hasPrimaryContext(index))  # type: ignore[attr-defined,unused-ignore]


def enqueue_copies(gpu: str, stream: int, copies: Iterable[tuple[int, int, int]]) -> None:
    """Queue (target, source, nbytes) copies. Either address may be on the host."""
    with on(gpu) as cuda:
        for target, source, nbytes in copies:
            if nbytes:
                cuda.memcpyAsync(target, source, nbytes, _INFER_DIRECTION, stream)


@functools.cache
def side_stream(gpu: str) -> int:
    """A stream of our own, which neither waits for the user's work nor holds it up."""
    with on(gpu) as cuda:
        return int(cuda.streamCreateWithFlags(_INDEPENDENT_STREAM))


class Fence:
    """An event after the work queued on a stream so far. Wait for it exactly once."""

    def __init__(self, gpu: str, stream: int) -> None:
        self._gpu = gpu
        with on(gpu) as cuda:
            self._event = cuda.eventCreateWithFlags(_SLEEPING_UNTIMED_EVENT)
            cuda.eventRecord(self._event, stream)

    def wait(self) -> None:
        with on(self._gpu) as cuda:
            try:
                cuda.eventSynchronize(self._event)
            finally:
                cuda.eventDestroy(self._event)


class DeviceSlab(Region):
    """Plain cudaMalloc memory: torch's allocator may hand out memory that cannot be exported.

    It has no finalizer. Freeing it under a reader's mapping is undefined, so it is closed once
    every reader has let go, or left to the end of the process.
    """

    gpu: str

    def __init__(self, gpu: str, size: int) -> None:
        with on(gpu) as cuda:
            try:
                super().__init__(cuda.malloc(size), size, gpu)
            except cuda.CUDARuntimeError as error:
                raise MemoryError(f"{gpu} refused {size:,} bytes: {error}") from None
            with contextlib.suppress(cuda.CUDARuntimeError):  # some platforms have no IPC
                self.handle = cuda.ipcGetMemHandle(self.address)

    def close(self) -> None:
        with on(self.gpu) as cuda:
            cuda.free(self.address)


class PeerDeviceSlab(Region):
    """Another process's GPU memory. It stays taken until this is dropped, even if that one dies."""

    gpu: str
    size = 0

    def __init__(self, gpu: str, handle: bytes, size: int) -> None:
        with on(gpu) as cuda:
            try:
                super().__init__(cuda.ipcOpenMemHandle(handle), size, gpu)
            except cuda.CUDARuntimeError as error:
                raise Unavailable(f"the producer's GPU memory cannot be mapped: {error}") from None

    def __del__(self) -> None:
        if self.size:
            # After a fatal CUDA error, in a fork or at exit, there is nothing left to close.
            with contextlib.suppress(Exception), on(self.gpu) as cuda:
                cuda.ipcCloseMemHandle(self.address)
