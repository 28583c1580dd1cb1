"""Serves the producer's side of a read: it leases objects, exports memory and stages windows."""

from collections.abc import Callable, Mapping
from functools import partial

from actorlite._core.threads import ThreadPool
from actorlite._data.pool import MemoryPool
from actorlite._data.store import Store, StoredObject
from actorlite._errors import StoreFullError, TransferError
from actorlite._refs.table import FREED
from actorlite._rpc.dispatch import LinkTable
from actorlite._rpc.link import Link
from actorlite._rpc.messages import Declined, Done, Grant, Lease, Message, Ok, Stage, Staged, Verify
from actorlite_transports.errors import Unavailable
from actorlite_transports.interface import Transport
from actorlite_transports.memory.arena import Block
from actorlite_transports.memory.region import Region


class _LeaseRecord:
    """Records one lease, which keeps an object's memory from reuse while a reader may see it."""

    def __init__(self, lease: Lease, stored: StoredObject) -> None:
        self.number = lease.number
        self.reader = lease.reader
        self.views = lease.views
        self.stored = stored
        self.windows: dict[int, Block] = {}  # by the id of their `Stage`


class ObjectServer:
    """Answers readers. The leases belong to the I/O thread."""

    def __init__(
        self,
        links: LinkTable,
        store: Store,
        pool: MemoryPool,
        transports: Mapping[str, Transport],
        helpers: ThreadPool,
    ) -> None:
        self._links = links
        self._store = store
        self._arenas = pool.arenas
        self._transports = transports
        self._helpers = helpers
        self._leases: dict[tuple[str, int], _LeaseRecord] = {}
        links.handlers.update({Lease: self._on_lease, Stage: self._on_stage})
        links.handlers.update({Verify: self._on_verify, Done: self._on_done})
        # Not `on_lost`: a reader that is cut off may still be copying. One that has exited is not.
        links.on_exit.append(self._on_exit)
        pool.regions_in_use = self._regions_in_use

    def readers_of(self, stored: StoredObject) -> list[str]:
        return sorted({lease.reader for lease in self._leases.values() if lease.stored is stored})

    def leased(self) -> list[tuple[str, int, StoredObject]]:
        """Return each lease as (peer, number, object). A view can outlast every ref."""
        return [(peer, lease.number, lease.stored) for (peer, _), lease in self._leases.items()]

    def close(self) -> bool:
        """Drop every lease. Returns whether a process that lives on may still have views."""
        viewing = any(
            lease.views and self._may_live_on(peer) for (peer, _), lease in self._leases.items()
        )
        self._leases.clear()
        return viewing

    def _may_live_on(self, peer: str) -> bool:
        """Return whether nobody has seen the process end, as with a client that disconnects."""
        exit = self._links.to(peer).exit
        return exit is None or exit.exit_code is None

    def _regions_in_use(self) -> set[Region]:
        leases = self._leases.values()
        windows = {block.region for lease in leases for block in list(lease.windows.values())}
        copied = (lease.stored.contents for lease in leases if not lease.views)
        return windows | {block.region for contents in copied for block in contents.blocks}

    def _on_lease(self, link: Link, lease: Lease) -> None:
        if (link.peer, lease.lease) not in self._leases:
            found = self._store.enter(lease.number, lease.pinned)
            if isinstance(found, Exception):
                link.refuse(lease.id, found)
                return
            self._leases[link.peer, lease.lease] = _LeaseRecord(lease, found)
        stored = self._leases[link.peer, lease.lease].stored
        # An IPC event would let the reader queue its copy sooner. But if we were killed before
        # our own copy ran, it would wait for ever, or read a half-written tensor.
        stored.ready.subscribe(partial(self._on_ready, link, lease, stored))

    def _on_ready(self, link: Link, lease: Lease, stored: StoredObject) -> None:
        if not (buffers := stored.contents.buffers) and lease.exports:
            return  # the reader has given up, and the object has gone
        exports = [(buffers[number][0], route) for number, route in lease.exports]
        grant = partial(_answer, link, lease.id, self._grant, link, lease, stored, exports)
        if all(self._transports[route].exports_at_once(region) for region, route in exports):
            grant()
        else:
            self._off_thread(stored, grant)

    def _off_thread(self, stored: StoredObject, job: Callable[[], None]) -> None:
        """Run a job on a helper thread, and keep the object for it even if the reader gives up."""
        if self._store.share(stored):
            self._helpers.run(job).subscribe(partial(self._store.leave, stored))

    def _grant(
        self, link: Link, lease: Lease, stored: StoredObject, exports: list[tuple[Region, str]]
    ) -> Message:
        stored.ready.result()
        _check_unchanged(stored)
        handles = []
        for region, route in exports:
            if isinstance(handle := self._export(link, lease.id, region, route), Declined):
                return handle
            handles.append(handle)
        return Grant(lease.id, handles, stored.descriptor if lease.describe else b"")

    def _export(self, link: Link, request: int, region: Region, route: str) -> bytes | Declined:
        transport = self._transports[route]
        try:
            handle = transport.export(region)
        except (Unavailable, OSError, MemoryError) as error:
            lasting = isinstance(error, Unavailable)
            return Declined(request, route, f"in the producer, {error}", lasting)
        if transport.reader_holds(region):
            region.readers.add(link.peer)
        return handle

    def _on_stage(self, link: Link, stage: Stage) -> None:
        lease = self._leases[link.peer, stage.lease]
        for window in stage.spent:
            del lease.windows[window]
        job = partial(_answer, link, stage.id, self._stage, link, stage, lease)
        self._off_thread(lease.stored, job)

    def _stage(self, link: Link, stage: Stage, lease: _LeaseRecord) -> Message:
        to_gpu = stage.lands_on is not None
        _check_unchanged(lease.stored)
        try:
            block = lease.windows[stage.id] = lease.stored.contents.stage(stage.ranges, to_gpu)
        except MemoryError as error:
            if to_gpu:
                return Declined(stage.id, stage.route, f"in the producer, {error}", lasting=False)
            raise StoreFullError(f"The producer has no room to stage a read: {error}.") from None
        if isinstance(handle := self._export(link, stage.id, block.region, stage.route), Declined):
            return handle
        return Staged(stage.id, block.region.id, block.region.size, handle, block.offset)

    def _on_verify(self, link: Link, verify: Verify) -> None:
        """Answer on whichever thread has read it, as the reader is waiting and nothing changes."""
        lease = self._leases.get((link.peer, verify.lease))
        if (stored := lease.stored if lease else self._store.find(verify.number)) is None:
            link.refuse(verify.id, FREED)
            return
        try:
            _check_unchanged(stored)
            link.send(Ok(verify.id))
        except TransferError as error:
            link.refuse(verify.id, error)

    def _on_done(self, link: Link, done: Done) -> None:
        if (lease := self._leases.pop((link.peer, done.lease), None)) is not None:
            self._end(lease, on_host=done.still_seen, on_gpu=False)

    def _on_exit(self, peer: str) -> None:
        for key in [key for key in self._leases if key[0] == peer]:
            lease = self._leases.pop(key)
            # Its forked children may outlive it, and they can see host memory but no GPU's.
            self._end(lease, on_host=lease.views, on_gpu=lease.views and self._may_live_on(peer))

    def _end(self, lease: _LeaseRecord, on_host: bool, on_gpu: bool) -> None:
        """End a lease. The flags say which of the memory someone may still be able to see."""
        for block in lease.stored.contents.blocks:
            if on_host if block.region.gpu is None else on_gpu:
                self._arenas.for_snapshots(block.region.gpu).abandon(block)
        self._store.leave(lease.stored)


def _answer(link: Link, request: int, make: Callable[..., Message], *args: object) -> None:
    try:
        link.send(make(*args))
    except (TransferError, StoreFullError) as error:
        link.refuse(request, error)
    except Exception as error:
        link.refuse(request, TransferError(f"The producer cannot serve this read: {error}."))


def _check_unchanged(stored: StoredObject) -> None:
    if (layout := stored.contents.changed()) is not None:
        raise TransferError(
            f"A {layout.dtype} tensor of shape {layout.shape} was changed after "
            "al.put(copy=False) published it. Await al.revoke(ref) before changing it, then put it "
            "again; or put a copy."
        )
