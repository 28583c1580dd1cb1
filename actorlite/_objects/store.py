"""The store: keeps this process's snapshots, and leases them to readers."""

import threading
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from actorlite._errors import StoreFullError, TransferError
from actorlite._objects.refs import Cell, Ref
from actorlite._objects.table import FREED, RefTable
from actorlite._wire.link import Link
from actorlite._wire.links import Links
from actorlite._wire.messages import Done, Failure, Grant, Piece, Read, Refused, Stage, Staged
from actorlite._wire.pending import Pending, settled
from actorlite._wire.threads import Helpers
from actorlite_transports import routes
from actorlite_transports.arena import Block
from actorlite_transports.host import host_id
from actorlite_transports.interface import Offer, Transport, Unavailable
from actorlite_transports.memory import Region
from actorlite_transports.snapshot import Arenas, Snapshot
from actorlite_transports.tensors import Flat

_READY = settled(None)


class _Stored:
    def __init__(self, snapshot: Snapshot, nbytes: int, ready: Pending[None]) -> None:
        self.snapshot = snapshot
        self.nbytes = nbytes
        self.ready = ready  # the GPU has finished writing it
        self.users = 1  # its ref, and each lease


class _Lease:
    """Keeps an object's memory from reuse while a reader may be copying from it."""

    def __init__(self, stored: _Stored) -> None:
        self.stored = stored
        self.staged: dict[int, Block] = {}


class Store:
    """`_lock` guards the objects and their counts. Leases belong to the I/O thread."""

    def __init__(
        self,
        links: Links,
        table: RefTable,
        arenas: Arenas,
        transports: Mapping[str, Transport],
        helpers: Helpers,
        limit: int | None,
    ) -> None:
        self.objects = 0
        self.nbytes = 0
        self._links = links
        self._table = table
        self._arenas = arenas
        self._transports = transports
        self._helpers = helpers
        self._limit = limit
        self._host = host_id()
        self._lock = threading.RLock()
        self._stored: dict[int, _Stored] = {}
        self._leases: dict[tuple[str, int], _Lease] = {}
        table.on_free = self._free
        links.handlers.update({Read: self._on_read, Stage: self._on_stage, Done: self._on_done})
        # Not `on_lost`: a reader that is cut off may still be copying. One that has exited is not.
        links.on_exit.append(self._on_exit)

    def add(self, flats: Sequence[Flat], inline_bytes: int = 0) -> Ref[Any]:
        """Snapshot the tensors on the calling thread. They stay for as long as the ref does."""
        nbytes = inline_bytes + sum(flat.layout.nbytes for flat in flats)
        self._table.collect()  # what the caller has just dropped makes room for this
        with self._lock:
            if self._limit is not None and self.nbytes + nbytes > self._limit:
                raise self._full(nbytes, f"its store_limit is {self._limit:,}")
            self.nbytes += nbytes
        try:
            snapshot = Snapshot(self._arenas, flats)
        except BaseException as error:
            with self._lock:
                self.nbytes -= nbytes
            if isinstance(error, MemoryError):
                raise self._full(nbytes, str(error)) from None
            raise
        # The job holds the snapshot, so its blocks are not reused under a copy still queued.
        ready = self._helpers.run(_await_copies, snapshot) if snapshot.fences else _READY
        ref = self._table.create(Cell())
        with self._lock:
            self._stored[ref._id[1]] = _Stored(snapshot, nbytes, ready)
            self.objects += 1
        return ref

    def close(self) -> None:
        with self._lock:
            self._stored.clear()
            self._leases.clear()

    def _full(self, nbytes: int, reason: str) -> StoreFullError:
        return StoreFullError(
            f"Cannot store {nbytes:,} more bytes: this process holds {self.nbytes:,} in "
            f"{self.objects:,} objects, and {reason}. Drop refs that are no longer needed, "
            "or give it more room."
        )

    def _free(self, number: int) -> None:
        with self._lock:
            if (stored := self._stored.pop(number, None)) is not None:
                self._leave(stored)

    def _leave(self, stored: _Stored) -> None:
        with self._lock:
            stored.users -= 1
            if not stored.users:
                self.objects -= 1
                self.nbytes -= stored.nbytes

    def _on_read(self, link: Link, read: Read) -> None:
        with self._lock:
            stored = self._stored.get(read.number)
            if stored is None:
                link.send(Refused(read.id, FREED))
                return
            stored.users += 1
        self._leases[link.peer, read.id] = _Lease(stored)
        # An IPC event would let the reader queue its copy sooner. But if we were killed before
        # our own copy ran, it would wait for ever, or read a half-written tensor.
        stored.ready.subscribe(partial(self._grant, link, read, stored))

    def _grant(self, link: Link, read: Read, stored: _Stored) -> None:
        same_process = link.peer == self._links.me
        numbers: dict[int, int] = {}
        grant = Grant(read.id, [], [])
        try:
            stored.ready.take()
            for layout, region, offset in stored.snapshot.spans:
                if region.id not in numbers:
                    numbers[region.id] = len(grant.offers)
                    target = routes.destination(layout, read.wish, same_process)
                    choice = routes.choose(region, target, read.wish, self._host, same_process)
                    if choice.staged:
                        grant.offers.append(Offer(choice.route, choice.lands_on))
                    else:
                        grant.offers.append(self._offer(link, region, *choice[:2]))
                grant.pieces.append(Piece(layout, numbers[region.id], offset))
            link.send(grant)
        except Exception as error:
            link.send(Refused(read.id, _cannot_serve(error)))

    def _offer(self, link: Link, region: Region, route: str, lands_on: str | None) -> Offer:
        region.readers.add(link.peer)
        handle = self._transports[route].export(region)
        return Offer(route, lands_on, region.id, region.size, handle)

    def _on_stage(self, link: Link, stage: Stage) -> None:
        lease = self._leases[link.peer, stage.lease]
        lease.staged.pop(stage.slot, None)
        self._helpers.submit(self._stage, link, stage, lease)

    def _stage(self, link: Link, stage: Stage, lease: _Lease) -> None:
        try:
            block = lease.staged[stage.slot] = lease.stored.snapshot.stage(stage.ranges)
            offer = self._offer(link, block.region, stage.route, None)
            link.send(Staged(stage.id, offer, block.offset))
        except Exception as error:
            link.send(Refused(stage.id, _cannot_serve(error)))

    def _on_done(self, link: Link, done: Done) -> None:
        if (lease := self._leases.pop((link.peer, done.lease), None)) is not None:
            self._leave(lease.stored)

    def _on_exit(self, peer: str) -> None:
        for key in [key for key in self._leases if key[0] == peer]:
            self._leave(self._leases.pop(key).stored)


def _await_copies(snapshot: Snapshot) -> None:
    for fence in snapshot.fences:
        fence.wait()


def _cannot_serve(error: Exception) -> Failure:
    if isinstance(error, MemoryError):
        return Failure.of(StoreFullError(f"The producer has no room to stage a read: {error}."))
    advice = " Allow more routes in al.start(transports=...)." * isinstance(error, Unavailable)
    return Failure.of(TransferError(f"The producer cannot serve this read: {error}.{advice}"))
