"""Lists the processes that are alive, and who wants to hear of their exits."""

import itertools
from collections.abc import Callable

from actorlite._cluster.control.workloads import WorkloadTable
from actorlite._core.future import Future
from actorlite._rpc.dispatch import LinkTable
from actorlite._rpc.link import Link
from actorlite._rpc.messages import Cause, Exited, Watch


class ProcessTable:
    """Lists actors' processes and clients. It belongs to the I/O thread."""

    def __init__(self, links: LinkTable, workloads: WorkloadTable) -> None:
        self.next_number = itertools.count(1).__next__
        self.watchers: dict[str, set[str]] = {}  # of each process that has not exited
        self.on_add: Callable[[str], object] = lambda peer: None
        self._links = links
        self._workloads = workloads
        links.handlers[Watch] = self._on_watch

    @property
    def peers(self) -> list[str]:
        """Return the driver, the clients, and each actor's process that has not exited."""
        return [self._links.me, *self.watchers]

    def add(self, peer: str) -> None:
        self.watchers[peer] = set()
        self.on_add(peer)

    def announce_exit(self, peer: str, cause: Cause, name: str) -> list[Future[None]]:
        """Tell all who know the process, stop its workloads, and return a future for each."""
        self._links.exited(peer, cause)
        for watcher in self.watchers.pop(peer, ()):
            self._links.to(watcher).send(Exited(peer, cause))
        for watchers in self.watchers.values():
            watchers.discard(peer)
        return self._workloads.stop_those_of(peer, f"ended with {name}, which had spawned it")

    def _on_watch(self, link: Link, watch: Watch) -> None:
        if watch.peer in self.watchers:
            self.watchers[watch.peer].add(link.peer)
        elif (cause := self._links.to(watch.peer).exit) is not None:
            link.send(Exited(watch.peer, cause))
