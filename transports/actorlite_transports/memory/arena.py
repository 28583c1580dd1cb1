"""Pools slabs of host or GPU memory, and hands them out in blocks."""

import functools
import heapq
import math
import mmap
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Container
from contextlib import AbstractContextManager
from typing import TypeVar

from actorlite_transports.memory import locks
from actorlite_transports.memory.allocator import FreeList
from actorlite_transports.memory.device import DeviceSlab, PinnedSlab
from actorlite_transports.memory.host import PrivateSlab, SharedSlab
from actorlite_transports.memory.layout import ALIGNMENT, round_up
from actorlite_transports.memory.region import Region

SMALLEST_SLAB = 2 << 20  # one huge page, and CUDA's unit of allocation
USUAL_SLAB = 64 << 20  # slabs double up to this size, and a larger request gets one of its own
# A shared slab takes a descriptor, so a sparse slab is also at least this part of all the others.
_GROWTH = 1 / 32
_PAGE = mmap.PAGESIZE
# A reader sends no word as it drops its pages. So we look again after this share of the time that
# it has held them so far, and within these many seconds.
_BACKOFF, _LONGEST_BACKOFF = 1 / 4, 10.0

T = TypeVar("T")


class Block:
    """Holds part of a slab, which returns to its arena when the last reference goes."""

    __slots__ = ("region", "offset", "size", "address", "__weakref__")

    def __init__(self, region: Region, offset: int, size: int) -> None:
        self.region = region
        self.offset = offset
        self.size = size
        self.address = region.address + offset


class _Hole(Block):
    """Keeps free pages out of use while they are being given back."""

    __slots__ = ()


class _Slab:
    def __init__(self, region: Region) -> None:
        self.region = region
        self.unit = _PAGE if region.sparse else ALIGNMENT
        self.holes = FreeList(region.size)
        self.absent = bytearray(b"\1") * (region.size // _PAGE * region.sparse)  # a flag a page
        self.abandoned: set[Block] = set()
        self.last_used = time.monotonic()
        self.trimmed = False  # it has not been used since its holes were given back

    @property
    def resident(self) -> int:
        return self.region.size - self.absent.count(1) * _PAGE

    @property
    def is_empty(self) -> bool:
        """Return whether it can be closed. A GPU slab cannot while a block is abandoned."""
        lost = sum(block.size for block in self.abandoned) if self.region.gpu is None else 0
        return self.holes.used == lost and not self.region.held(0, self.region.size)

    def accepts(self, nbytes: int) -> bool:
        """Return whether a block may go here. A small one must not pin a large dense slab."""
        size = self.region.size
        fits = self.region.sparse or size <= USUAL_SLAB or 3 * nbytes >= 2 * size
        return fits and not self.abandoned

    def lacks_pages(self, block: Block) -> bool:
        return self.absent.find(1, block.offset // _PAGE, (block.offset + block.size) // _PAGE) >= 0

    def has_pages(self, offset: int, size: int) -> bool:
        return self.absent.find(0, offset // _PAGE, (offset + size) // _PAGE) >= 0

    def commit(self, block: Block) -> None:
        """Make the block's pages resident, in steps that are large enough to be rare."""
        step, absent = SMALLEST_SLAB // _PAGE, self.absent
        start = block.offset // _PAGE // step * step
        stop = round_up((block.offset + block.size) // _PAGE, step)
        while (start := absent.find(1, start, stop)) >= 0:
            end = absent.find(0, start, stop)
            end = stop if end < 0 else end
            self.region.commit(start * _PAGE, (end - start) * _PAGE)
            absent[start:end] = bytes(end - start)

    def decommit(self, block: Block) -> None:
        start, stop = block.offset // _PAGE, (block.offset + block.size) // _PAGE
        if self.region.decommit(block.offset, block.size):
            self.absent[start:stop] = b"\1" * (stop - start)


class Arena:
    """Hands out blocks on any thread, and stays whole if Ctrl-C or a signal handler interrupts it.

    `lock` must be re-entrant, and guards the slabs. The truth about them is `_blocks`, which
    changes in single steps. The free lists only index it, and are rebuilt after an interrupt.

    Readers may still have tensors on the pages of a block that has come back. Only the slab's locks
    say so, and they are tested each time that a range is about to be used.

    `before_growth` may free blocks. `on_growth` is told of each new slab. `on_shortage` is asked to
    give back what it can when the system refuses memory.
    """

    def __init__(
        self,
        make_slab: Callable[[int], Region],
        lock: AbstractContextManager[object] | None = None,
        before_growth: Callable[[], None] = lambda: None,
        on_growth: Callable[[], None] = lambda: None,
        on_shortage: Callable[[], None] = lambda: None,
    ) -> None:
        self._make_slab = make_slab
        self._before_growth = before_growth
        self._on_growth = on_growth
        self._on_shortage = on_shortage
        self._lock = lock or threading.RLock()
        self._slabs: list[_Slab] = []
        self._blocks: dict[weakref.ref[Block], tuple[_Slab, int, int]] = {}
        # A weak reference's callback is C code here, which no interrupt can skip, unlike __del__.
        self._returned = deque[weakref.ref[Block]]()
        self._held: list[tuple[float, int, float, Block]] = []  # a heap: (due, id, since, pages)
        self._changing = False  # the thread that has the lock is in the middle of a change
        self._damaged = False

    def __len__(self) -> int:
        return len(self._slabs)

    @property
    def reserved(self) -> int:
        """Return the resident bytes of its slabs, used or not, but for those known to be held."""
        held = sum(entry[3].size for entry in self._held.copy())
        return sum(slab.resident for slab in self._slabs.copy()) - held

    @property
    def used(self) -> int:
        """Return the bytes of the blocks that it has handed out, and that are still alive."""
        blocks = (receipt() for receipt in self._blocks.copy())
        return sum(block.size for block in blocks if type(block) is Block)

    def allocate(self, nbytes: int) -> Block:
        """Return a block, or raise MemoryError if the system has no room for it."""
        try:
            return self._allocate(max(nbytes, 1), generous=True)
        except MemoryError:
            pass  # so that its traceback, and the block in it, have gone before we make room
        self._on_shortage()
        return self._allocate(max(nbytes, 1), generous=False)

    def abandon(self, block: Block) -> None:
        """Never reuse a block of ours, because a process that we cannot ask may still see it.

        Its slab takes no more blocks, and is retired once it has no others.
        """
        if (entry := self._blocks.get(weakref.ref(block))) is not None:
            entry[0].abandoned.add(block)

    def retire(self, idle_for: float) -> list[Region]:
        """Give up the slabs that have been empty that long. The caller closes them."""
        self._change(self._look_again, time.monotonic() if idle_for else math.inf)
        return self._change(self._retire, idle_for) or []

    def take_holes(self, idle_for: float, spare: Container[Region] = ()) -> list[Block]:
        """Take the resident holes of the sparse slabs that have been idle, for `decommit`."""
        return self._change(self._take_holes, idle_for, spare) or []

    def decommit(self, hole: Block) -> None:
        """Give a block's pages back to the system. It can take a while."""
        if (entry := self._blocks.get(weakref.ref(hole))) is not None:
            entry[0].decommit(hole)

    def close(self) -> list[Region]:
        """Give up every slab, in use or not."""
        with self._lock:
            slabs, self._slabs, self._blocks, self._held = self._slabs, [], {}, []
        return [slab.region for slab in slabs]

    def _allocate(self, nbytes: int, generous: bool) -> Block:
        found = self._change(self._fit, nbytes)
        if found is None or found[0].lacks_pages(found[1]):
            found = None
            self._before_growth()
            self._change(self._look_again, time.monotonic())
            found = self._change(self._fit, nbytes) or self._grow(nbytes, generous)
            # That can take a second. Other threads keep allocating meanwhile.
            found[0].commit(found[1])
        return found[1]

    def _grow(self, nbytes: int, generous: bool) -> tuple[_Slab, Block]:
        slabs = self._slabs.copy()
        total = sum(slab.region.size for slab in slabs) * generous
        usual = max(USUAL_SLAB, int(total * _GROWTH) if slabs and slabs[0].region.sparse else 0)
        slab = _Slab(self._make_slab(round_up(max(nbytes, min(total, usual)), SMALLEST_SLAB)))
        size = round_up(nbytes, slab.unit)
        slab.holes.take(size)
        with self._lock:
            block = self._issue(slab, 0, size)  # first, so that the slab is never listed without it
            self._slabs.append(slab)
        self._on_growth()
        return slab, block

    def _change(self, work: Callable[..., T], *args: object) -> T | None:
        """Run `work` on the free lists, unless we are in a signal handler that interrupted it."""
        with self._lock:
            if self._changing:
                return None
            try:
                self._changing, damaged, self._damaged = True, self._damaged, True
                if damaged:
                    self._rebuild()
                self._take_back()
                result = work(*args)
                self._damaged = False
                return result
            finally:
                self._changing = False

    def _rebuild(self) -> None:
        taken: dict[_Slab, list[tuple[int, int]]] = {slab: [] for slab in self._slabs.copy()}
        for receipt, (slab, offset, size) in self._blocks.copy().items():
            if receipt() is None:
                del self._blocks[receipt]
            elif slab in taken:
                taken[slab].append((offset, size))
        for slab, blocks in taken.items():
            slab.holes, slab.trimmed = FreeList(slab.region.size, blocks), False

    def _take_back(self) -> None:
        while self._returned:
            if (entry := self._blocks.pop(self._returned.popleft(), None)) is not None:
                slab, offset, size = entry
                slab.holes.give(offset, size)
                if not slab.region.sparse or slab.has_pages(offset, size):
                    slab.last_used, slab.trimmed = time.monotonic(), False

    def _set_aside(self, slab: _Slab, offset: int, size: int) -> list[tuple[int, int]]:
        """Keep what readers hold of a range that we have taken. Return the other (offset, size)."""
        held, now = slab.region.held(offset, size), time.monotonic()
        for start, stop in held:
            block = self._issue(slab, start, stop - start)
            heapq.heappush(self._held, (now, id(block), now, block))
        return [(start, stop - start) for start, stop in locks.gaps(offset, offset + size, held)]

    def _look_again(self, due_by: float) -> None:
        """Take back what was set aside and is due, unless readers still hold all of it."""
        now, due = time.monotonic(), []
        while self._held and self._held[0][0] <= due_by:
            due.append(heapq.heappop(self._held))
        for _, _, since, block in due:
            whole = block.offset, block.offset + block.size
            if block.region.held(block.offset, block.size) == [whole]:
                pause = min((now - since) * _BACKOFF, _LONGEST_BACKOFF)
                heapq.heappush(self._held, (now + pause, id(block), since, block))

    def _issue(self, slab: _Slab, offset: int, size: int, kind: type[Block] = Block) -> Block:
        block = kind(slab.region, offset, size)
        self._blocks[weakref.ref(block, self._returned.append)] = slab, offset, size
        return block

    def _fit(self, nbytes: int) -> tuple[_Slab, Block] | None:
        for slab in self._slabs:  # oldest first, so that the newest can empty and go
            size = round_up(nbytes, slab.unit)
            while slab.accepts(size) and (offset := slab.holes.take(size)) is not None:
                slab.trimmed = False
                if not slab.region.held(offset, size):
                    return slab, self._issue(slab, offset, size)
                slab.holes.give(offset, size)
                for hole in self._set_aside(slab, offset, slab.holes.take_hole(offset)):
                    slab.holes.give(*hole)
        for slab in self._slabs:
            if not slab.holes.used and slab.region.size < nbytes:
                slab.last_used = -math.inf  # outgrown: no reason to wait for it to idle
        return None

    def _retire(self, idle_for: float) -> list[Region]:
        cutoff = time.monotonic() - idle_for
        idle = [slab for slab in self._slabs if slab.last_used <= cutoff and slab.is_empty]
        for slab in idle:
            self._slabs.remove(slab)
            for block in slab.abandoned:  # whoever sees one has a mapping, which keeps its pages
                del self._blocks[weakref.ref(block)]
        return [slab.region for slab in idle]

    def _take_holes(self, idle_for: float, spare: Container[Region]) -> list[Block]:
        taken, cutoff = list[Block](), time.monotonic() - idle_for
        for slab in self._slabs:
            worthwhile = slab.region.sparse and not slab.trimmed
            if worthwhile and slab.last_used <= cutoff and slab.region not in spare:
                holes, slab.trimmed = slab.holes.holes(), True
                slab.holes = FreeList(slab.region.size, [(0, slab.region.size)])
                unheld = (part for hole in holes for part in self._set_aside(slab, *hole))
                for offset, size in unheld:
                    if slab.region.size > SMALLEST_SLAB:
                        taken.append(self._issue(slab, offset, size, _Hole))
                    else:  # it is kept in one piece, as it may be one huge page
                        slab.holes.give(offset, size)
        return taken


class ArenaSet:
    """Holds all of one process's arenas, and is safe on any thread. See `Arena` for the hooks."""

    def __init__(self, lock: AbstractContextManager[object], **hooks: Callable[[], None]) -> None:
        self._lock, self._hooks = lock, hooks
        self.shared = self._make(SharedSlab)  # snapshots of host tensors
        self.landing = self._make(PrivateSlab)  # host tensors that this process has read
        self._by_gpu: dict[tuple[object, str], Arena] = {}

    def device(self, gpu: str) -> Arena:
        """Return the arena for snapshots of this GPU's tensors."""
        return self._of(DeviceSlab, gpu)

    def for_snapshots(self, gpu: str | None) -> Arena:
        return self.shared if gpu is None else self.device(gpu)

    def pinned(self, gpu: str) -> Arena:
        """Return the arena for this GPU's tensors on their way to the host."""
        return self._of(PinnedSlab, gpu)

    def of_store(self) -> list[Arena]:
        return [self.shared, *self._by_gpu.values()]

    def all(self) -> list[Arena]:
        return [self.landing, *self.of_store()]

    def _make(self, make_slab: Callable[[int], Region]) -> Arena:
        return Arena(make_slab, self._lock, **self._hooks)

    def _of(self, kind: Callable[[str, int], Region], gpu: str) -> Arena:
        if (kind, gpu) not in self._by_gpu:
            self._by_gpu.setdefault((kind, gpu), self._make(functools.partial(kind, gpu)))
        return self._by_gpu[kind, gpu]
