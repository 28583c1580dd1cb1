"""Keeps a stored object leased for as long as this process has views of it."""

import os

from actorlite._core.threads import IoThread, ThreadPool
from actorlite._rpc.link import Link
from actorlite._rpc.messages import Done
from actorlite_transports.memory import cuda
from actorlite_transports.memory.region import Region

_forks = 0  # that this process has begun or ended so far


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(before=_count_fork, after_in_parent=_count_fork)


class ViewLease:
    """Ends a lease when the last view of its object goes. Each view keeps this alive."""

    def __init__(self, link: Link, lease: int, io: IoThread, pool: ThreadPool) -> None:
        self._regions: dict[int, Region] = {}
        io.on_drop(self, pool.submit, _end, link, lease, self._regions, _forks)

    def keep(self, region: Region) -> None:
        self._regions[region.id] = region


def _end(link: Link, lease: int, regions: dict[int, Region], forks_before: int) -> None:
    gpus = [region.gpu for region in regions.values()]
    try:
        # Python drops a view as soon as a kernel that reads it is queued, on any stream.
        for gpu in set(filter(None, gpus)):
            cuda.synchronize(gpu)
    finally:
        regions.clear()
        # A child that was forked meanwhile has the host views too, and cannot say when it is done.
        link.send(Done(lease, still_seen=_forks != forks_before and None in gpus))
