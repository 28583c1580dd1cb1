"""Finds the CUDA streams that are current in torch and CuPy, for each read and snapshot."""

import contextlib
import functools
import sys
from collections.abc import Mapping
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
            streams["cupy", index] = cupy.get_current_stream(index)
    return streams


def in_torch(stream: Any) -> contextlib.AbstractContextManager[object]:
    """Make a torch stream current, unless it is already: switching costs more than a copy."""
    if stream is None or stream.cuda_stream == _torch_handle(stream.device_index):
        return _AS_IT_IS
    switch: contextlib.AbstractContextManager[object] = sys.modules["torch.cuda"].stream(stream)
    return switch


def _torch_handle(index: int) -> int:
    handle: int = sys.modules["torch"]._C._cuda_getCurrentRawStream(index)
    return handle


@functools.lru_cache(256)
def _torch_stream(index: int, handle: int) -> Any:
    """Return torch's current stream, cached by its handle, as torch builds a new one each time."""
    return sys.modules["torch.cuda"].current_stream(index)
