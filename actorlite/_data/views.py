"""Keeps a stored object leased for as long as this process has views of it."""

import weakref
from collections.abc import Callable

from actorlite._core import forks
from actorlite._core.threads import IoThread, ThreadPool
from actorlite._rpc.link import Link
from actorlite._rpc.messages import Done
from actorlite_transports.arrays import captures
from actorlite_transports.memory.region import Region


class ViewLease:
    """Ends a lease when the last view of its object goes. Each view keeps this alive."""

    def __init__(self) -> None:
        self.nbytes = 0
        self.regions: dict[int, Region] = {}

    def keep(self, region: Region, nbytes: int) -> None:
        if region.gpu is not None:
            captures.watch()
        self.regions[region.id] = region
        self.nbytes += nbytes


class Views:
    """Makes this process's view leases, from any thread."""

    def __init__(self, io: IoThread, pool: ThreadPool) -> None:
        self._io = io
        self._pool = pool
        self._alive = weakref.WeakValueDictionary[int, ViewLease]()

    @property
    def nbytes(self) -> int:
        return sum(views.nbytes for watch in self._alive.valuerefs() if (views := watch()))

    def under(self, link: Link, lease: int, then: Callable[[], None] = lambda: None) -> ViewLease:
        """Return what the views of a lease have to keep. `then` is run once they have all gone."""
        views = self._alive[lease] = ViewLease()
        end = _end, link, lease, views.regions, forks.mark(), then
        self._io.on_drop(views, self._pool.submit, *end)
        return views


def _end(
    link: Link, lease: int, regions: dict[int, Region], mark: int, then: Callable[[], None]
) -> None:
    gpus = [region.gpu for region in regions.values()]
    try:
        # Python drops a view as soon as a kernel that reads it is queued, on any stream.
        for gpu in set(filter(None, gpus)):
            captures.synchronize(gpu)
    finally:
        regions.clear()
        # A child that was forked meanwhile has the host views too, and cannot say when it is done.
        link.send(Done(lease, still_seen=forks.since(mark) and None in gpus))
        then()
