"""Keeps a stored object leased for as long as this process has views of it."""

import time
import weakref
from collections import deque
from collections.abc import Callable

from actorlite._core import forks
from actorlite._core.threads import IoThread, ThreadPool, Ticker
from actorlite._rpc.link import Link
from actorlite._rpc.messages import Done
from actorlite_transports.arrays import captures
from actorlite_transports.memory.region import Region

_BRIEF_SECONDS = 0.02  # a GPU view that goes sooner than this has only a pin


class ViewLease:
    """Ends a lease when the last view of its object goes. Each view keeps this alive."""

    def __init__(self, asked: list[bool]) -> None:
        self.asked = asked  # empty until the producer has been asked for the lease
        self.nbytes = 0
        self.regions: dict[int, Region] = {}

    def keep(self, region: Region, nbytes: int) -> None:
        if region.gpu is not None:
            captures.watch()
        self.regions[region.id] = region
        self.nbytes += nbytes

    def ask_now(self, ask: Callable[[], None]) -> None:
        """Ask for the lease of views that began under a pin."""
        self.asked.append(True)
        ask()


class Views:
    """Makes this process's view leases, from any thread."""

    def __init__(self, io: IoThread, pool: ThreadPool) -> None:
        self._io = io
        self._pool = pool
        self._alive = weakref.WeakValueDictionary[int, ViewLease]()
        self._unasked = deque[tuple[float, int, Callable[[], None]]]()  # (due, lease, ask)
        self._ticker = Ticker(io, _BRIEF_SECONDS, self._tick)

    @property
    def nbytes(self) -> int:
        return sum(views.nbytes for watch in self._alive.valuerefs() if (views := watch()))

    def under(self, link: Link, lease: int, unpin: Callable[[], None] | None = None) -> ViewLease:
        """Return what the views of a lease have to keep. With `unpin`, they begin under a pin."""
        views = self._alive[lease] = ViewLease([] if unpin else [True])
        end = _end, link, lease, views.asked, views.regions, forks.mark(), unpin
        self._io.on_drop(views, self._pool.submit, *end)
        return views

    def ask_if_kept(self, lease: int, ask: Callable[[], None]) -> None:
        """Ask for a lease after a moment, unless its views have gone by then.

        Its three messages would wake the I/O threads of both processes, and take the GIL from them.
        """
        self._unasked.append((time.monotonic() + _BRIEF_SECONDS, lease, ask))
        self._ticker.start()

    def _tick(self) -> bool:
        while self._unasked and self._unasked[0][0] <= time.monotonic():
            _, lease, ask = self._unasked.popleft()
            if (views := self._alive.get(lease)) is not None:
                views.ask_now(ask)
        return bool(self._unasked)


def _end(
    link: Link,
    lease: int,
    asked: list[bool],
    regions: dict[int, Region],
    mark: int,
    unpin: Callable[[], None] | None,
) -> None:
    gpus = [region.gpu for region in regions.values()]
    try:
        # Python drops a view as soon as a kernel that reads it is queued, on any stream.
        for gpu in set(filter(None, gpus)):
            captures.synchronize(gpu)
    finally:
        regions.clear()
        if asked:
            # A child that was forked meanwhile has the host views too, and cannot say when it ends.
            link.send(Done(lease, still_seen=forks.since(mark) and None in gpus))
        if unpin is not None:
            unpin()
