"""Copies tensors into this process's arenas."""

import functools
import logging
from collections.abc import Sequence
from typing import Any

from actorlite_transports import cuda, layout, libraries, memory, tensors
from actorlite_transports.arena import Block
from actorlite_transports.arenas import Arenas
from actorlite_transports.contents import Contents, Span
from actorlite_transports.interface import Unavailable
from actorlite_transports.layout import Layout
from actorlite_transports.libraries import Flat
from actorlite_transports.streams import current_streams

_GIL_SLICE = 8 << 20  # a copy between Python buffers holds the GIL, so it goes in slices

log = logging.getLogger("actorlite")


class Snapshot(Contents):
    """One block for each device and library. GPU copies go on the calling thread's streams."""

    def __init__(self, arenas: Arenas, flats: Sequence[Flat]) -> None:
        super().__init__(arenas)
        self._blocks: list[Block] = []
        self._sources: list[Flat] = []  # kept from their allocator until they have been copied
        groups: dict[tuple[str, str] | None, dict[int, Flat]] = {}
        for index, flat in enumerate(flats):
            gpu = flat.layout.gpu
            groups.setdefault((gpu, flat.layout.library) if gpu else None, {})[index] = flat
        # Everything is allocated before anything is queued: a shortage then leaves no copy
        # running into a block that has gone back to its arena.
        places = [self._allocate(list(group.values())) for group in groups.values()]
        spans: dict[int, Span] = {}
        for group, (block, offsets) in zip(groups.values(), places, strict=True):
            self._fill(block, offsets, list(group.values()))
            for (index, flat), offset in zip(group.items(), offsets, strict=True):
                spans[index] = Span(flat.layout, block.region, block.offset + offset)
        self.spans = [spans[index] for index in range(len(flats))]

    def settle(self) -> None:
        super().settle()
        self._sources.clear()

    def _allocate(self, flats: list[Flat]) -> tuple[Block, list[int]]:
        offsets, size = layout.pack(flat.layout.nbytes for flat in flats)
        self._blocks.append(allocate(self._arenas, flats[0].layout.gpu, size))
        return self._blocks[-1], offsets

    def _fill(self, block: Block, offsets: list[int], flats: list[Flat]) -> None:
        pairs = [(block.address + offset, f) for offset, f in zip(offsets, flats, strict=True)]
        moves = [(target, f.address, f.layout.nbytes) for target, f in pairs if f.address]
        first = flats[0].layout
        if first.gpu is None:
            memory.copy(moves)
            for target, flat in pairs:
                if flat.layout.library == "bytes":
                    _write_chunks(target, flat.tensor)
        elif block.region.gpu is None:
            for target, flat in pairs:
                _download(target, flat)
        else:
            streams = current_streams()
            if first.library == "torch":
                for flat in flats:
                    tensors.keep_until_read(flat, streams)
            else:
                self._sources += flats
            handle = tensors.stream_handle(first, streams)
            cuda.enqueue_copies(first.gpu, handle, moves)
            self.fences.append(cuda.Fence(first.gpu, handle))


def allocate(arenas: Arenas, gpu: str | None, size: int) -> Block:
    """On the host, if that GPU cannot have it."""
    if gpu is not None:
        try:
            return arenas.device(gpu).allocate(size)
        except Unavailable as error:
            _note_detour(str(error))
        except MemoryError:
            _note_detour(f"{gpu} is full")
    return arenas.shared.allocate(size)


def flatten_bytes(chunks: Sequence[Any]) -> Flat:
    """Buffers that are stored, and later read, as one run of bytes."""
    nbytes = sum(map(len, chunks))
    return Flat(Layout("bytes", "", (nbytes,), (1,), nbytes), 0, chunks)


def _write_chunks(target: int, chunks: Sequence[Any]) -> None:
    for chunk in chunks:
        for start in range(0, len(chunk), _GIL_SLICE):
            piece = memoryview(chunk)[start : start + _GIL_SLICE]
            memory.window(target, len(piece))[:] = piece
            target += len(piece)


def _download(target: int, flat: Flat) -> None:
    """By the tensor's own library, which works without CuPy."""
    if flat.layout.library == "cupy":
        flat.tensor.data.copy_to_host_async(target, flat.layout.nbytes)
        assert flat.layout.gpu is not None
        cuda.synchronize(flat.layout.gpu)
    elif flat.layout.nbytes:
        torch = libraries.BY_NAME["torch"]
        torch.assign(torch.wrap(flat.layout, target, None, None), flat.tensor, None)


@functools.cache
def _note_detour(reason: str) -> None:
    log.warning("GPU tensors are being stored in host memory, which is slower: %s", reason)
