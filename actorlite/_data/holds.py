"""Gives a reader large host tensors on their producer's pages, and frees those as they are dropped.

`actorlite_transports/memory/copy_on_write.py` has the method. This module decides when to use it.
"""

import contextlib
import logging
import mmap
import queue
import resource
import threading
import time
import weakref
from collections.abc import Sequence

import msgspec

from actorlite._core import forks
from actorlite._core.future import Future, settled, this_thread
from actorlite_transports.memory.copy_on_write import CopyOnWriteSlab, Layer
from actorlite_transports.memory.locks import Span
from actorlite_transports.memory.region import Region

# Writing to a page that is mapped costs about four copies of it. Each byte that is only read earns
# one byte of credit, and a reader that runs out gets copies for some reads before we try again.
_WRITE_COST, _MOST_CREDIT, COPIED_READS = 4, 64 << 20, 1000
_MOST_SLABS = 1024  # each takes a descriptor, so they are also at most a quarter of the limit
_SWEEP_SECONDS = 1.0
_PAGE = mmap.PAGESIZE

log = logging.getLogger("actorlite")


class _Slab(CopyOnWriteSlab):
    def __init__(self, handle: bytes, size: int) -> None:
        self._mark = forks.mark()
        self._relocking = threading.Lock()
        super().__init__(handle, size)

    def owns_locks(self) -> bool:
        """Stop sharing our locks with any forked child, and return False if that fails."""
        with self._relocking, contextlib.suppress(OSError, MemoryError):
            if forks.since(self._mark):
                mark = forks.mark()
                self.relock()
                self._mark = mark
            return True
        return False

    def sweep(self) -> None:
        if self.owns_locks():  # or else we could not see a child's
            super().sweep()


class _Hold(msgspec.Struct, eq=False, weakref=True):
    """Lives as long as a tensor and its views do, and keeps their memory mapped and locked."""

    slab: _Slab


class Holds:
    """Tracks the tensors that are mapped copy-on-write. A thread of its own frees their pages.

    No thread that Ctrl-C can interrupt may call `take`. Its tables change in single operations.
    """

    def __init__(self) -> None:
        self._held: dict[weakref.ref[_Hold], tuple[_Slab, Layer, Span]] = {}
        self._events = queue.SimpleQueue[weakref.ref[_Hold] | Future[None] | None]()
        # A slab is kept while the transport has it mapped, and after that only by its tensors.
        self._by_region = weakref.WeakKeyDictionary[Region, _Slab]()
        self._slabs = weakref.WeakValueDictionary[int, _Slab]()
        self._opening = threading.Lock()
        self._thread: threading.Thread | None = None
        self._closed = False
        self._credit = 0
        self._copied_reads = 0  # that are still to come

    @property
    def nbytes(self) -> int:
        return sum(b - a for watch, (_, _, (a, b)) in self._held.copy().items() if watch())

    @property
    def prefers_copies(self) -> bool:
        return self._copied_reads > 0

    def take(self, region: Region, ranges: Sequence[Span]) -> list[tuple[int, object] | None]:
        """Return an address and its keeper for each range of a slab, or None to have it copied."""
        if self.prefers_copies:
            self._copied_reads -= 1
            return []
        spans = [(start - start % _PAGE, stop + -stop % _PAGE) for start, stop in ranges]
        try:
            if (slab := self._open(region)) is None or not slab.owns_locks():
                return []
            layers = slab.take(spans)
        except (OSError, MemoryError, RuntimeError):  # no descriptor, mapping or thread to be had
            return []
        found: list[tuple[int, object] | None] = []
        for layer, span, (start, _) in zip(layers, spans, ranges, strict=True):
            if layer is None:
                found.append(None)
            else:
                hold = _Hold(slab)
                self._held[weakref.ref(hold, self._events.put)] = slab, layer, span
                found.append((layer.address + start, hold))
        return found

    def flush(self) -> Future[None]:
        """Free what has been dropped so far, and sweep orphaned slabs. Any thread may call this."""
        if self._thread is None or self._closed:
            return settled(None)
        self._events.put(done := Future[None]())
        return done

    def close(self) -> None:
        """End the thread. From now on, a slab's pages are freed together with its last tensor."""
        with self._opening:
            self._closed = True
        if self._thread is not None:
            self._events.put(None)
            self._thread.join()
        self._held.clear()
        self._by_region.clear()
        for slab in self._open_slabs():
            slab.close()

    def _open(self, region: Region) -> _Slab | None:
        with self._opening:
            if self._closed or region.handle is None:
                return None
            if (slab := self._by_region.get(region)) is not None:
                return slab
            descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
            if len(self._slabs) >= min(_MOST_SLABS, descriptors // 4):
                return None
            if self._thread is None:
                thread = threading.Thread(target=self._serve, name="actorlite-holds", daemon=True)
                thread.start()
                self._thread = thread
            slab = _Slab(region.handle, region.size)
            self._by_region[region] = self._slabs[region.id] = slab
            return slab

    def _open_slabs(self) -> list[_Slab]:
        return [slab for watch in self._slabs.valuerefs() if (slab := watch())]

    def _serve(self) -> None:
        this_thread.may_block = False  # a finalizer must not wait here for a read that needs us
        sweep_at, events = 0.0, []
        while None not in events:
            events = self._next_events()
            waiters = [event for event in events if isinstance(event, Future)]
            try:
                self._release([event for event in events if isinstance(event, weakref.ref)])
                if waiters or None in events or time.monotonic() > sweep_at:
                    sweep_at = time.monotonic() + _SWEEP_SECONDS
                    self._sweep()
            except OSError:
                log.exception("The memory of a received tensor cannot be freed")
            for waiter in waiters:
                waiter.settle(None)

    def _next_events(self) -> list[weakref.ref[_Hold] | Future[None] | None]:
        try:
            events = [self._events.get(timeout=_SWEEP_SECONDS)]
        except queue.Empty:
            return []
        return events + [self._events.get() for _ in range(self._events.qsize())]

    def _release(self, watches: list[weakref.ref[_Hold]]) -> None:
        dropped: dict[tuple[_Slab, Layer], list[Span]] = {}
        for slab, layer, span in map(self._held.pop, watches):
            dropped.setdefault((slab, layer), []).append(span)
        credit = self._credit
        for (slab, layer), spans in dropped.items():
            written = slab.release(layer, spans, unlock=slab.owns_locks())
            credit += sum(stop - start for start, stop in spans) - _WRITE_COST * written
            slab.sweep()
        if credit < 0:
            self._copied_reads = COPIED_READS
        self._credit = min(max(credit, 0), _MOST_CREDIT)

    def _sweep(self) -> None:
        for slab in self._open_slabs():
            slab.sweep()
