"""A pool of slabs, handed out in blocks. The same class serves host and GPU memory."""

import functools
import math
import threading
import time
from collections import deque
from collections.abc import Callable

from actorlite_transports.memory.allocator import FreeList
from actorlite_transports.memory.device import DeviceSlab, PinnedSlab
from actorlite_transports.memory.host import PrivateSlab, SharedSlab
from actorlite_transports.memory.layout import round_up
from actorlite_transports.memory.region import Region

SMALLEST_SLAB = 2 << 20  # one huge page, and CUDA's unit of allocation
LARGEST_POOLED_SLAB = 64 << 20  # a larger request gets a slab of its own size


class _Slab:
    def __init__(self, region: Region) -> None:
        self.region = region
        self.holes = FreeList(region.size)
        self.last_used = time.monotonic()


class Block:
    """Part of a slab. It returns to its arena when the last reference to it goes."""

    __slots__ = ("region", "offset", "address", "_receipt", "_returned")

    def __init__(
        self, slab: _Slab, offset: int, size: int, returned: deque[tuple[_Slab, int, int]]
    ) -> None:
        self.region = slab.region
        self.offset = offset
        self.address = slab.region.address + offset
        self._receipt = (slab, offset, size)
        self._returned = returned

    def __del__(self) -> None:
        # This can run inside the arena's lock, on any thread, so it only enqueues.
        self._returned.append(self._receipt)


class Arena:
    """Safe on any thread: `_lock` guards the slabs and their holes.

    `on_growth` is told of each new slab. `on_shortage` is asked to free what it can when the system
    refuses one.
    """

    def __init__(
        self,
        make_slab: Callable[[int], Region],
        on_growth: Callable[[], None] = lambda: None,
        on_shortage: Callable[[], None] = lambda: None,
    ) -> None:
        self._make_slab = make_slab
        self._on_growth = on_growth
        self._on_shortage = on_shortage
        self._lock = threading.Lock()
        self._slabs: list[_Slab] = []
        self._returned: deque[tuple[_Slab, int, int]] = deque()

    @property
    def reserved(self) -> int:
        return sum(slab.region.size for slab in self._slabs)

    def allocate(self, nbytes: int) -> Block:
        """Raises MemoryError when the system has no room for another slab."""
        size = round_up(max(nbytes, 1))
        with self._lock:
            self._take_back()
            if (block := self._fit(size)) is not None:
                return block
            doubling = min(self.reserved, LARGEST_POOLED_SLAB)
        # A new slab can take a second to fault in; other threads keep allocating meanwhile.
        try:
            slab = _Slab(self._make_slab(round_up(max(size, doubling), SMALLEST_SLAB)))
        except MemoryError:
            self._on_shortage()
            slab = _Slab(self._make_slab(round_up(size, SMALLEST_SLAB)))
        slab.holes.take(size)
        with self._lock:
            self._slabs = [*self._slabs, slab]
        self._on_growth()
        return Block(slab, 0, size, self._returned)

    def retire(self, idle_for: float) -> list[Region]:
        """Give up the slabs that have been empty that long. The caller closes them."""
        with self._lock:
            self._take_back()
            cutoff = time.monotonic() - idle_for
            idle = [s for s in self._slabs if not s.holes.used and s.last_used <= cutoff]
            self._slabs = [slab for slab in self._slabs if slab not in idle]
        return [slab.region for slab in idle]

    def abandon(self) -> list[Region]:
        """Give up every slab, in use or not."""
        with self._lock:
            slabs, self._slabs = self._slabs, []
            self._returned.clear()
            # Blocks that outlive the arena must not keep each other's slabs through the queue.
            self._returned = deque()
        return [slab.region for slab in slabs]

    def _fit(self, size: int) -> Block | None:
        for slab in self._slabs:  # oldest first, so that the newest can empty and go
            offset = slab.holes.take(size)
            if offset is not None:
                return Block(slab, offset, size, self._returned)
        for slab in self._slabs:
            if not slab.holes.used:
                slab.last_used = -math.inf  # outgrown: no reason to wait for it to idle
        return None

    def _take_back(self) -> None:
        while self._returned:
            slab, offset, size = self._returned.popleft()
            slab.holes.give(offset, size)
            slab.last_used = time.monotonic()


class ArenaSet:
    """Safe on any thread. The callbacks are those of `Arena`."""

    def __init__(self, on_growth: Callable[[], None], on_shortage: Callable[[], None]) -> None:
        self._make = functools.partial(Arena, on_growth=on_growth, on_shortage=on_shortage)
        self.shared = self._make(SharedSlab)  # snapshots of host tensors
        self.landing = self._make(PrivateSlab)  # host tensors that this process has read
        self._by_gpu: dict[tuple[object, str], Arena] = {}

    def device(self, gpu: str) -> Arena:
        """For snapshots of GPU tensors."""
        return self._of(DeviceSlab, gpu)

    def pinned(self, gpu: str) -> Arena:
        """For GPU tensors on their way to the host."""
        return self._of(PinnedSlab, gpu)

    def of_store(self) -> list[Arena]:
        return [self.shared, *self._by_gpu.values()]

    def all(self) -> list[Arena]:
        return [self.landing, *self.of_store()]

    def _of(self, kind: Callable[[str, int], Region], gpu: str) -> Arena:
        if (kind, gpu) not in self._by_gpu:
            self._by_gpu.setdefault((kind, gpu), self._make(functools.partial(kind, gpu)))
        return self._by_gpu[kind, gpu]
