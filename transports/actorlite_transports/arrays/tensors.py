"""Makes the tensors that a read lands in, and moves them to where the reader wants them."""

from contextlib import AbstractContextManager
from typing import Any

import msgspec

from actorlite_transports.arrays import libraries
from actorlite_transports.arrays.libraries import Buffer
from actorlite_transports.arrays.streams import Streams
from actorlite_transports.memory import cuda
from actorlite_transports.memory.arena import Arena
from actorlite_transports.memory.layout import Lane, Layout

# Fresh pages cost several times the copy that fills them, so tensors of this size and over land
# in memory that earlier reads have warmed. Below it, malloc already reuses its pages.
POOLED_FROM = 64 << 10


def moved(layout: Layout, gpu: str | None, library: str | None = None) -> Layout:
    """Return a layout as it would be on `gpu` or the host, where CuPy's arrays are NumPy's."""
    library = library or layout.library
    if library in ("numpy", "cupy"):
        library = "numpy" if gpu is None else "cupy"
    if library == layout.library and gpu == layout.gpu:
        return layout
    return msgspec.structs.replace(layout, library=library, gpu=gpu)


def stream_for(layout: Layout | Lane, streams: Streams) -> Any:
    return None if layout.gpu is None else streams.get((layout.library, cuda.index_of(layout.gpu)))


def stream_handle(layout: Layout | Lane, streams: Streams) -> int:
    return libraries.BY_NAME[layout.library].stream_handle(stream_for(layout, streams))


def on_stream(layout: Layout, streams: Streams) -> AbstractContextManager[object]:
    return libraries.BY_NAME[layout.library].on_stream(stream_for(layout, streams))


def keep_until_read(buffer: Buffer, streams: Streams) -> None:
    """Keep a GPU tensor's memory from being reused on another stream before our copy has run."""
    if buffer.layout.gpu is not None and buffer.layout.library == "torch":
        buffer.tensor.record_stream(stream_for(buffer.layout, streams))
    elif buffer.layout.gpu is not None:
        cuda.Fence(buffer.layout.gpu, stream_handle(buffer.layout, streams)).wait()


def allocate(layout: Layout, streams: Streams, pool: Arena | None = None) -> Buffer:
    """Make an unfilled tensor, in the pool if it is a large one on the host."""
    library = libraries.BY_NAME[layout.library]
    if pool is not None and layout.gpu is None and layout.nbytes >= POOLED_FROM:
        block = pool.allocate(layout.nbytes)
        return over(layout, block.address, block)
    return library.empty(layout, layout.gpu, stream_for(layout, streams))


def over(layout: Layout, address: int, keep: object, writable: bool = True) -> Buffer:
    """Make a tensor over existing memory. Only NumPy can mark one as read-only."""
    tensor = libraries.BY_NAME[layout.library].wrap(layout, address, layout.gpu, keep)
    if not writable and layout.library == "numpy":
        tensor.flags.writeable = False
    return Buffer(layout, address, tensor)


def assign(target: Buffer, source: Any, streams: Streams) -> None:
    library = libraries.BY_NAME[target.layout.library]
    library.assign([(target.tensor, source)], stream_for(target.layout, streams))


def place(buffer: Buffer, gpu: str | None, streams: Streams) -> Any:
    """Return the tensor itself if it is on `gpu` already, and otherwise a copy there."""
    if gpu == buffer.layout.gpu:
        return buffer.tensor
    target = allocate(moved(buffer.layout, gpu), streams)
    assign(target, buffer.tensor, streams)
    return target.tensor
