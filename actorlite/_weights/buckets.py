"""Stores objects that are only bytes: buckets, snapshots and the user's own allocations."""

from collections.abc import Sequence

from actorlite._data.allocations import AllocationTable, Key
from actorlite._data.contents import Contents
from actorlite._data.objects import Objects
from actorlite_transports.memory.arena import ArenaSet
from actorlite_transports.memory.region import Region

ORIGIN = "publish weights"


class _OneBlock(Contents):
    def __init__(self, arenas: ArenaSet, gpu: str | None, nbytes: int) -> None:
        super().__init__(arenas)
        self._wanted = gpu, nbytes

    def fill(self) -> None:
        self._take_block(*self._wanted)


class Bucket:
    """Holds a block of the store. Whoever fills it tells readers when they may look."""

    def __init__(self, objects: Objects, gpu: str | None, nbytes: int) -> None:
        contents = _OneBlock(objects.pool.arenas, gpu, nbytes)
        self._ref, _ = objects.store.add(contents, nbytes, ORIGIN)
        self._block = contents.blocks[0]
        self.number = self._ref._id[1]
        self.size = nbytes
        self.address = self._block.address
        self.gpu = self._block.region.gpu  # None too if the GPU had no room


class UserMemory(Contents):
    """Has a buffer for each of the user's allocations, and keeps no tensor alive."""

    def __init__(self, arenas: ArenaSet, table: AllocationTable, keys: Sequence[Key]) -> None:
        super().__init__(arenas)
        self._table = table
        self._keys = dict.fromkeys(keys)

    def fill(self) -> None:
        self.buffers = [(self._table.acquire(key, id(self)), 0) for key in self._keys]

    def release(self) -> list[Region]:
        return self._table.release(self._keys, id(self))
