"""Takes snapshots, which are copies of a value's tensors in this process's arenas."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from actorlite._data.contents import Contents
from actorlite._data.descriptors import Chunk, TensorTable
from actorlite_transports.arrays import tensors
from actorlite_transports.arrays.libraries import Buffer
from actorlite_transports.arrays.streams import current_streams
from actorlite_transports.memory import cuda, layout
from actorlite_transports.memory.arena import ArenaSet, Block
from actorlite_transports.memory.layout import Lane, Layout
from actorlite_transports.memory.region import copy_on_host, window

_GIL_SLICE = 8 << 20  # a copy between Python buffers holds the GIL, so it goes in slices


class Snapshot(Contents):
    """Copies tensors into one block for the host, and one for each library on each GPU.

    `placed` gives, by index, the blocks of tensors that are in the store already and stay there.
    """

    def __init__(
        self, arenas: ArenaSet, sources: Sequence[Buffer], placed: Mapping[int, Block]
    ) -> None:
        super().__init__(arenas)
        self._sources = dict(enumerate(sources))  # those to copy, by index
        self._placed = [(n, block, *self._sources.pop(n)[:2]) for n, block in placed.items()]
        self.in_flight: list[object] = []  # kept until the GPU has finished, as sources must be
        self._chunks: list[Chunk] = []
        self.table = TensorTable([source.layout for source in sources], self._chunks)

    def fill(self) -> None:
        sources, self._sources = self._sources, {}
        groups: dict[Lane | None, dict[int, Buffer]] = {}
        for index, source in sources.items():
            groups.setdefault(source.layout.lane if source.layout.gpu else None, {})[index] = source
        for lane, group in groups.items():
            sizes = (source.layout.nbytes for source in group.values())
            offsets, size = layout.pack(sizes, math.inf if lane else tensors.POOLED_FROM)
            block, buffer = (
                self._take_block(lane.gpu if lane else None, size),
                len(self.buffers) - 1,
            )
            for (index, source), offset in zip(group.items(), offsets, strict=True):
                self._chunks.append((index, 0, source.layout.nbytes, buffer, offset))
            self._copy(block, offsets, list(group.values()))
        numbers: dict[Block, int] = {}
        for index, block, shape, address in self._placed:
            if numbers.setdefault(block, len(self.buffers)) == len(self.buffers):
                self._add_block(block)
            self._chunks.append((index, 0, shape.nbytes, numbers[block], address - block.address))
        if self._placed:
            self._follow(shape for _, _, shape, _ in self._placed)

    def settle(self, fences: Sequence[cuda.Fence]) -> None:
        super().settle(fences)
        self.in_flight.clear()

    def _follow(self, layouts: Iterable[Layout]) -> None:
        """Have readers wait for the queued work that may still be writing tensors in place."""
        lanes = {each.lane for each in layouts if each.gpu is not None}
        streams = current_streams() if lanes else {}
        for lane in lanes:
            assert lane.gpu is not None
            if not cuda.is_idle(lane.gpu, handle := tensors.stream_handle(lane, streams)):
                self.streams.add((lane.gpu, handle))

    def _copy(self, block: Block, offsets: list[int], sources: list[Buffer]) -> None:
        pairs = [(block.address + offset, s) for offset, s in zip(offsets, sources, strict=True)]
        moves = [(target, s.address, s.layout.nbytes) for target, s in pairs if s.address]
        first = sources[0].layout
        if first.gpu is None:
            copy_on_host(moves, keep=(block, sources))
            for target, source in pairs:
                if source.layout.library == "bytes":
                    _write_chunks(target, source.tensor)
        elif block.region.gpu is None:
            handle = tensors.stream_handle(first, current_streams())
            try:
                cuda.enqueue_copies(first.gpu, handle, moves)
            finally:
                cuda.drain(first.gpu, handle)
        else:
            streams = current_streams()
            if first.library == "torch":
                for source in sources:
                    tensors.keep_until_read(source, streams)
            else:
                self.in_flight += sources
            handle = tensors.stream_handle(first, streams)
            self.streams.add((first.gpu, handle))
            cuda.enqueue_copies(first.gpu, handle, moves)


def flatten_bytes(chunks: Sequence[Any]) -> Buffer:
    """Describe several Python buffers as one run of bytes, to be stored and read as such."""
    nbytes = sum(map(len, chunks))
    return Buffer(Layout("bytes", "", (nbytes,), (1,), nbytes), 0, chunks)


def _write_chunks(target: int, chunks: Sequence[Any]) -> None:
    for chunk in chunks:
        for start in range(0, len(chunk), _GIL_SLICE):
            piece = memoryview(chunk)[start : start + _GIL_SLICE]
            window(target, len(piece))[:] = piece
            target += len(piece)
