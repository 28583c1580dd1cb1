"""A stored object's tensors: where each lies, and staging for routes that cannot reach there."""

from collections.abc import Sequence
from typing import NamedTuple

from actorlite_transports.memory import cuda, layout
from actorlite_transports.memory.arena import ArenaSet, Block
from actorlite_transports.memory.layout import Layout
from actorlite_transports.memory.region import Region, copy_on_host

Ranges = Sequence[tuple[int, int, int]]  # (tensor, start, nbytes)


class Span(NamedTuple):
    layout: Layout
    region: Region
    offset: int


class Contents:
    """Not to be read until `settle` has returned."""

    live = False  # these are the user's own tensors, and not a copy

    def __init__(self, arenas: ArenaSet) -> None:
        self.spans: list[Span] = []
        self.fences: list[cuda.Fence] = []
        self._arenas = arenas

    def settle(self) -> None:
        """Wait for the GPU work that was queued when the tensors were stored."""
        for fence in self.fences:
            fence.wait()

    def changed(self) -> Layout | None:
        """A tensor that is known to have been written to since."""
        return None

    def release(self) -> list[Region]:
        """Called once, when nobody can read it. Returns regions that are to be given up."""
        return []

    def stage(self, ranges: Ranges, to_gpu: bool) -> Block:
        """Pack ranges, all from one device, into an arena. Blocks meanwhile."""
        gpu = self.spans[ranges[0][0]].region.gpu
        offsets, size = layout.pack(nbytes for _, _, nbytes in ranges)
        if gpu is None:
            block = self._arenas.shared.allocate(size)
        else:
            block = (self._arenas.device if to_gpu else self._arenas.pinned)(gpu).allocate(size)
        moves = []
        for (index, start, nbytes), offset in zip(ranges, offsets, strict=True):
            _, region, within = self.spans[index]
            moves.append((block.address + offset, region.address + within + start, nbytes))
        if gpu is None:
            copy_on_host(moves)
        else:
            cuda.enqueue_copies(gpu, cuda.side_stream(gpu), moves)
            cuda.Fence(gpu, cuda.side_stream(gpu)).wait()
        return block
