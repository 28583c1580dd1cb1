"""Stored objects that are just bytes: buckets and snapshots, and the user's own allocations."""

from collections.abc import Sequence

from actorlite._data.objects import Objects
from actorlite_transports import snapshot
from actorlite_transports.contents import Contents, Span
from actorlite_transports.live import AllocationTable, Key
from actorlite_transports.memory.arena import ArenaSet, Block
from actorlite_transports.memory.layout import Layout
from actorlite_transports.memory.region import Region


def _span(region: Region, offset: int, nbytes: int) -> Span:
    return Span(Layout("torch", "uint8", (nbytes,), (1,), nbytes, region.gpu), region, offset)


class _InBlock(Contents):
    def __init__(self, arenas: ArenaSet, block: Block, nbytes: int) -> None:
        super().__init__(arenas)
        self.block = block
        self.spans = [_span(block.region, block.offset, nbytes)]


class Bucket:
    """A block of the store. Whoever fills it tells readers when they may look."""

    def __init__(self, objects: Objects, gpu: str | None, nbytes: int) -> None:
        def make() -> Contents:
            self._block = snapshot.allocate(objects.pool.arenas, gpu, nbytes)
            return _InBlock(objects.pool.arenas, self._block, nbytes)

        self._ref = objects.store.keep(nbytes, make)
        self.number = self._ref._id[1]
        self.size = nbytes
        self.address = self._block.address
        self.gpu = self._block.region.gpu  # None too if the GPU had no room


class InPlace(Contents):
    """A span for each allocation. It keeps no tensor alive: see `SourcePlan`."""

    def __init__(self, arenas: ArenaSet, table: AllocationTable, keys: Sequence[Key]) -> None:
        super().__init__(arenas)
        self._table = table
        self._allocations = table.acquire(keys)
        self.spans = [_span(allocation, 0, allocation.size) for allocation in self._allocations]

    def release(self) -> list[Region]:
        return self._table.release(self._allocations, [None] * len(self._allocations))
