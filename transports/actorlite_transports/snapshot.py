"""Copies tensors into this process's arenas."""

import functools
import logging
from collections.abc import Sequence
from typing import Any

from actorlite_transports.arrays import libraries, tensors
from actorlite_transports.arrays.libraries import Buffer
from actorlite_transports.arrays.streams import current_streams
from actorlite_transports.contents import Contents, Span
from actorlite_transports.errors import Unavailable
from actorlite_transports.memory import cuda, layout
from actorlite_transports.memory.arena import ArenaSet, Block
from actorlite_transports.memory.layout import Layout
from actorlite_transports.memory.region import copy_on_host, window

_GIL_SLICE = 8 << 20  # a copy between Python buffers holds the GIL, so it goes in slices

log = logging.getLogger("actorlite")


class Snapshot(Contents):
    """One block for each device and library. GPU copies go on the calling thread's streams."""

    def __init__(self, arenas: ArenaSet, buffers: Sequence[Buffer]) -> None:
        super().__init__(arenas)
        self._blocks: list[Block] = []
        self._sources: list[Buffer] = []  # kept from their allocator until they have been copied
        groups: dict[tuple[str, str] | None, dict[int, Buffer]] = {}
        for index, buffer in enumerate(buffers):
            gpu = buffer.layout.gpu
            groups.setdefault((gpu, buffer.layout.library) if gpu else None, {})[index] = buffer
        # Everything is allocated before anything is queued: a shortage then leaves no copy
        # running into a block that has gone back to its arena.
        places = [self._allocate(list(group.values())) for group in groups.values()]
        spans: dict[int, Span] = {}
        for group, (block, offsets) in zip(groups.values(), places, strict=True):
            self._fill(block, offsets, list(group.values()))
            for (index, buffer), offset in zip(group.items(), offsets, strict=True):
                spans[index] = Span(buffer.layout, block.region, block.offset + offset)
        self.spans = [spans[index] for index in range(len(buffers))]

    def settle(self) -> None:
        super().settle()
        self._sources.clear()

    def _allocate(self, buffers: list[Buffer]) -> tuple[Block, list[int]]:
        offsets, size = layout.pack(buffer.layout.nbytes for buffer in buffers)
        self._blocks.append(allocate(self._arenas, buffers[0].layout.gpu, size))
        return self._blocks[-1], offsets

    def _fill(self, block: Block, offsets: list[int], buffers: list[Buffer]) -> None:
        pairs = [(block.address + offset, f) for offset, f in zip(offsets, buffers, strict=True)]
        moves = [(target, f.address, f.layout.nbytes) for target, f in pairs if f.address]
        first = buffers[0].layout
        if first.gpu is None:
            copy_on_host(moves)
            for target, buffer in pairs:
                if buffer.layout.library == "bytes":
                    _write_chunks(target, buffer.tensor)
        elif block.region.gpu is None:
            for target, buffer in pairs:
                _download(target, buffer)
        else:
            streams = current_streams()
            if first.library == "torch":
                for buffer in buffers:
                    tensors.keep_until_read(buffer, streams)
            else:
                self._sources += buffers
            handle = tensors.stream_handle(first, streams)
            cuda.enqueue_copies(first.gpu, handle, moves)
            self.fences.append(cuda.Fence(first.gpu, handle))


def allocate(arenas: ArenaSet, gpu: str | None, size: int) -> Block:
    """On the host, if that GPU cannot have it."""
    if gpu is not None:
        try:
            return arenas.device(gpu).allocate(size)
        except Unavailable as error:
            _note_detour(str(error))
        except MemoryError:
            _note_detour(f"{gpu} is full")
    return arenas.shared.allocate(size)


def flatten_bytes(chunks: Sequence[Any]) -> Buffer:
    """Buffers that are stored, and later read, as one run of bytes."""
    nbytes = sum(map(len, chunks))
    return Buffer(Layout("bytes", "", (nbytes,), (1,), nbytes), 0, chunks)


def _write_chunks(target: int, chunks: Sequence[Any]) -> None:
    for chunk in chunks:
        for start in range(0, len(chunk), _GIL_SLICE):
            piece = memoryview(chunk)[start : start + _GIL_SLICE]
            window(target, len(piece))[:] = piece
            target += len(piece)


def _download(target: int, buffer: Buffer) -> None:
    """By the tensor's own library, which works without CuPy."""
    if buffer.layout.library == "cupy":
        buffer.tensor.data.copy_to_host_async(target, buffer.layout.nbytes)
        assert buffer.layout.gpu is not None
        cuda.synchronize(buffer.layout.gpu)
    elif buffer.layout.nbytes:
        torch = libraries.BY_NAME["torch"]
        torch.assign(torch.wrap(buffer.layout, target, None, None), buffer.tensor, None)


@functools.cache
def _note_detour(reason: str) -> None:
    log.warning("GPU tensors are being stored in host memory, which is slower: %s", reason)
