"""Holds the memory of a stored object, and stages it for routes that cannot reach it there."""

import functools
import logging
from collections.abc import Sequence

from actorlite._data import descriptors
from actorlite._data.descriptors import BufferDescriptor, Descriptor, TensorTable
from actorlite_transports.interface import Place
from actorlite_transports.memory import cuda, layout
from actorlite_transports.memory.arena import ArenaSet, Block
from actorlite_transports.memory.layout import Layout
from actorlite_transports.memory.region import Region, copy_on_host


class Contents:
    """Holds an object's buffers. It is made empty, so that the store owns it before `fill` runs."""

    live = False  # these are the user's own tensors, and not a copy

    def __init__(self, arenas: ArenaSet) -> None:
        self.buffers: list[tuple[Region, int]] = []  # each with its offset in the region
        self.blocks: list[Block] = []
        self.table: TensorTable | None = None
        self.streams: set[tuple[str, int]] = set()  # (GPU, handle) of those that may be writing it
        self._arenas = arenas

    def fill(self) -> None:
        """Take the memory and copy into it, on the calling thread and its streams."""

    def describe(self, place: Place, pins: bytes) -> bytes:
        if not self.buffers and self.table is None:
            return descriptors.of_nothing(place)
        buffers = [
            BufferDescriptor(r.id, r.size, offset, r.gpu, bool(r.handle), r.pooled, bool(r.pieces))
            for r, offset in self.buffers
        ]
        table = b"" if self.table is None else descriptors.encode(self.table)
        return descriptors.encode(Descriptor(place, buffers, table, self.live, pins))

    def settle(self, fences: Sequence[cuda.Fence]) -> None:
        """Wait for the GPU to finish writing it."""
        for fence in fences:
            fence.wait()

    def changed(self) -> Layout | None:
        """Return the layout of a tensor that is known to have been written to since."""
        return None

    def release(self) -> list[Region]:
        """Return the regions to give up, now that nobody can read it."""
        return []

    def stage(self, ranges: Sequence[tuple[int, int, int]], to_gpu: bool) -> Block:
        """Pack (buffer, offset, nbytes) ranges, all from one device, into a new block."""
        gpu = self.buffers[ranges[0][0]][0].gpu
        offsets, size = layout.pack(nbytes for _, _, nbytes in ranges)
        if gpu is None:
            block = self._arenas.shared.allocate(size)
        else:
            block = (self._arenas.device if to_gpu else self._arenas.pinned)(gpu).allocate(size)
        moves = []
        for (index, start, nbytes), offset in zip(ranges, offsets, strict=True):
            region, within = self.buffers[index]
            moves.append((block.address + offset, region.address + within + start, nbytes))
        if gpu is None:
            copy_on_host(moves)
        else:
            cuda.enqueue_copies(gpu, stream := cuda.side_stream(gpu), moves)
            cuda.Fence(gpu, stream).wait()
        return block

    def _take_block(self, gpu: str | None, size: int) -> Block:
        """Add a buffer on that GPU, or on the host if the GPU cannot have it."""
        block = None
        if gpu is not None:
            try:
                block = self._arenas.device(gpu).allocate(size)
            except MemoryError:
                _note_detour(f"{gpu} is full")
        return self._add_block(block or self._arenas.shared.allocate(size))

    def _add_block(self, block: Block) -> Block:
        self.blocks.append(block)
        self.buffers.append((block.region, block.offset))
        return block


@functools.cache
def _note_detour(reason: str) -> None:
    text = "GPU tensors are being stored in host memory, which is slower: %s"
    logging.getLogger("actorlite").warning(text, reason)
