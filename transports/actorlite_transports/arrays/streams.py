"""Finds the CUDA streams that are current in torch and CuPy, for each read and snapshot."""

import contextlib
import functools
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from actorlite_transports.memory import cuda

# By library ("torch" or "cupy") and device index. A missing one is the default stream.
Streams = Mapping[tuple[str, int], Any]

_AS_IT_IS = contextlib.nullcontext()


def torch_has_started_cuda() -> bool:
    torch = sys.modules.get("torch.cuda")  # another thread may be half-way through importing it
    return hasattr(torch, "is_initialized") and torch is not None and torch.is_initialized()


def current_streams() -> Streams:
    """Return the calling thread's streams, without importing a library or starting CUDA."""
    streams = {}
    if torch_has_started_cuda():
        for index in range(len(cuda.gpus())):
            streams["torch", index] = _torch_stream(index, _torch_handle(index))
    cupy = sys.modules.get("cupy.cuda")  # as with torch, it may be half imported
    if hasattr(cupy, "get_current_stream") and cupy is not None:
        for index in range(len(streams) or cuda.count_if_started()):
            stream = cupy.get_current_stream(index)
            is_per_thread = stream.ptr == cuda.PER_THREAD_STREAM
            streams["cupy", index] = _legacy_stream() if is_per_thread else stream
    return streams


def await_pinned(addresses: Iterable[int], streams: Streams | None = None) -> None:
    """Wait for the streams if any of this host memory is pinned: a queued copy may use it."""
    if cuda.count_if_started() and any(map(cuda.is_pinned, filter(None, addresses))):
        for (library, index), stream in (current_streams() if streams is None else streams).items():
            if cuda.has_context(index):
                handle = stream.cuda_stream if library == "torch" else stream.ptr
                cuda.drain(cuda.gpus()[index], handle)


def in_torch(stream: Any) -> contextlib.AbstractContextManager[object]:
    """Make a torch stream current, unless it is already: switching costs more than a copy."""
    if stream is None or stream.cuda_stream == _torch_handle(stream.device_index):
        return _AS_IT_IS
    return _switch(stream)


@contextlib.contextmanager
def in_torch_streams(streams: Streams) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for (library, _), stream in streams.items():
            if library == "torch":
                stack.enter_context(in_torch(stream))
        yield


@contextlib.contextmanager
def _switch(stream: Any) -> Iterator[None]:
    # Afterwards torch selects the thread's earlier device, which must not be a bare default of 0.
    with cuda.on(cuda.gpus()[stream.device_index]), sys.modules["torch.cuda"].stream(stream):
        yield


@functools.cache
def _legacy_stream() -> Any:
    """Return CuPy's legacy default stream, which is ordered with that of every thread."""
    cupy = sys.modules["cupy.cuda"]
    if hasattr(cupy.Stream, "from_external"):  # CuPy 14 warns of the other way
        legacy = types.SimpleNamespace(__cuda_stream__=lambda: (0, cuda.LEGACY_STREAM))
        return cupy.Stream.from_external(legacy)
    return cupy.ExternalStream(cuda.LEGACY_STREAM)


def _torch_handle(index: int) -> int:
    handle: int = sys.modules["torch"]._C._cuda_getCurrentRawStream(index)
    return handle


@functools.lru_cache(256)
def _torch_stream(index: int, handle: int) -> Any:
    """Return torch's current stream, cached by its handle, as torch builds a new one each time."""
    return sys.modules["torch.cuda"].current_stream(index)
