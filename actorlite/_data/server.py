"""The producer's side of a read: leases an object, offers its memory, and stages what needs it."""

from collections.abc import Callable, Mapping
from functools import partial

import msgspec

from actorlite._core.threads import ThreadPool
from actorlite._data.store import Store, Stored
from actorlite._errors import (
    RouteRefused,
    StoreFullError,
    TransferError,
)
from actorlite._rpc import messages
from actorlite._rpc.dispatch import LinkTable
from actorlite._rpc.link import Link
from actorlite._rpc.messages import Done, Failure, Grant, Ok, Piece, Read, Refused, Stage, Verify
from actorlite_transports import routes
from actorlite_transports.errors import Unavailable
from actorlite_transports.interface import BufferDescriptor, Transport
from actorlite_transports.memory.arena import Block
from actorlite_transports.memory.region import Region
from actorlite_transports.routes import Choice


class _Lease:
    """Keeps an object's memory from reuse while a reader may be copying from it, or viewing it."""

    def __init__(self, number: int, stored: Stored, reader: str) -> None:
        self.number = number
        self.stored = stored
        self.reader = reader
        self.staged: dict[int, Block] = {}


class ObjectServer:
    """The leases belong to the I/O thread."""

    def __init__(
        self,
        links: LinkTable,
        store: Store,
        transports: Mapping[str, Transport],
        helpers: ThreadPool,
        own: routes.ReaderCapabilities,
    ) -> None:
        """`own` is what this process says of itself as a reader."""
        self._me = links.me
        self._store = store
        self._transports = transports
        self._helpers = helpers
        self._host, self._rdma = own.host, own.rdma
        self._leases: dict[tuple[str, int], _Lease] = {}
        links.handlers.update({Read: self._on_read, Stage: self._on_stage})
        links.handlers.update({Verify: self._on_verify, Done: self._on_done})
        # Not `on_lost`: a reader that is cut off may still be copying. One that has exited is not.
        links.on_exit.append(self._on_exit)

    def readers_of(self, stored: Stored) -> list[str]:
        return sorted({lease.reader for lease in self._leases.values() if lease.stored is stored})

    def leased(self) -> list[tuple[str, int, Stored]]:
        """Each reader's peer, with the object and its number. A view can outlast every ref."""
        return [(peer, lease.number, lease.stored) for (peer, _), lease in self._leases.items()]

    def close(self) -> bool:
        """Returns whether this process still has views of its own store."""
        viewing = any(peer == self._me for peer, _ in self._leases)
        self._leases.clear()
        return viewing

    def _on_read(self, link: Link, read: Read) -> None:
        stored = self._store.enter(read.number)
        if isinstance(stored, BaseException):
            link.refuse(read.id, stored)
            return
        self._leases[link.peer, read.id] = _Lease(read.number, stored, read.capabilities.name)
        # An IPC event would let the reader queue its copy sooner. But if we were killed before
        # our own copy ran, it would wait for ever, or read a half-written tensor.
        stored.ready.subscribe(partial(self._grant, link, read, stored))

    def _grant(self, link: Link, read: Read, stored: Stored) -> None:
        try:
            stored.ready.result()
            _check_unchanged(stored)
            pieces, choices = self._plan(link, read, stored)
        except Exception as error:
            link.send(Refused(read.id, _cannot_serve(error)))
            return
        answer = partial(
            self._answer, link, Grant(read.id, pieces, [], stored.contents.live), choices
        )
        if all(c.staged or self._transports[c.route].exports_at_once(r) for r, c in choices):
            answer()
        else:
            self._off_thread(stored, answer)

    def _off_thread(self, stored: Stored, job: Callable[[], None]) -> None:
        """The job keeps the object, since its reader may give up, or die, before it has run."""
        if self._store.share(stored):
            self._helpers.run(job).subscribe(partial(self._store.leave, stored))

    def _plan(
        self, link: Link, read: Read, stored: Stored
    ) -> tuple[list[Piece], list[tuple[Region, Choice]]]:
        same_process, spans = link.peer == self._me, stored.contents.spans
        wanted = dict.fromkeys(range(len(spans)), "") if read.pieces is None else read.pieces
        numbers: dict[object, int] = {}
        pieces: list[Piece] = []
        choices: list[tuple[Region, Choice]] = []
        for index, device in wanted.items():
            layout, region, offset = spans[index]
            capabilities = read.capabilities
            if layout.library == "bytes":  # not a tensor, so transport= is not about it
                index, capabilities = (
                    messages.PICKLE,
                    msgspec.structs.replace(capabilities, forced=None),
                )
            if device:
                target = None if device == routes.CPU else device
            else:
                target = routes.destination(layout, capabilities, same_process)
            key: object = region.id, target, capabilities.forced
            if key not in numbers:
                choice = routes.choose(
                    region, target, capabilities, self._host, same_process, self._rdma
                )
                # What is staged from one device goes together, however many allocations it spans.
                shared = (region.gpu, choice) if choice.staged else key
                if shared not in numbers:
                    numbers[shared] = len(choices)
                    choices.append((region, choice))
                numbers[key] = numbers[shared]
            pieces.append(Piece(index, layout, numbers[key], offset))
        return pieces, choices

    def _answer(self, link: Link, grant: Grant, choices: list[tuple[Region, Choice]]) -> None:
        try:
            for region, (route, lands_on, staged) in choices:
                if staged:
                    grant.offers.append(BufferDescriptor(route, lands_on))
                else:
                    grant.offers.append(self._offer(link, region, route, lands_on))
            link.send(grant)
        except Exception as error:
            link.send(Refused(grant.id, _cannot_serve(error)))

    def _offer(
        self, link: Link, region: Region, route: str, lands_on: str | None
    ) -> BufferDescriptor:
        try:
            handle = self._transports[route].export(region)
        except Unavailable as error:
            raise RouteRefused(f"{route}: in the producer, {error}") from None
        if route == "shm" or (region.gpu is not None and route != "local"):
            region.readers.add(link.peer)
        return BufferDescriptor(route, lands_on, region.id, region.size, handle)

    def _on_stage(self, link: Link, stage: Stage) -> None:
        lease = self._leases[link.peer, stage.lease]
        lease.staged.pop(stage.slot, None)
        self._off_thread(lease.stored, partial(self._stage, link, stage, lease))

    def _stage(self, link: Link, stage: Stage, lease: _Lease) -> None:
        to_gpu = stage.lands_on is not None
        try:
            _check_unchanged(lease.stored)
            try:
                block = lease.staged[stage.slot] = lease.stored.contents.stage(stage.ranges, to_gpu)
            except MemoryError as error:
                if to_gpu:
                    raise RouteRefused(f"{stage.route}: in the producer, {error}") from None
                raise StoreFullError(
                    f"The producer has no room to stage a read: {error}."
                ) from None
            offer = self._offer(link, block.region, stage.route, stage.lands_on)
            link.send(messages.Staged(stage.id, offer, block.offset))
        except Exception as error:
            link.send(Refused(stage.id, _cannot_serve(error)))

    def _on_verify(self, link: Link, verify: Verify) -> None:
        try:
            _check_unchanged(self._leases[link.peer, verify.lease].stored)
            link.send(Ok(verify.id))
        except TransferError as error:
            link.send(Refused(verify.id, Failure.of(error)))

    def _on_done(self, link: Link, done: Done) -> None:
        if (lease := self._leases.pop((link.peer, done.lease), None)) is not None:
            self._store.leave(lease.stored)

    def _on_exit(self, peer: str) -> None:
        for key in [key for key in self._leases if key[0] == peer]:
            self._store.leave(self._leases.pop(key).stored)


def _check_unchanged(stored: Stored) -> None:
    if (layout := stored.contents.changed()) is not None:
        raise TransferError(
            f"A {layout.dtype} tensor of shape {layout.shape} was changed after "
            "al.put(copy=False) published it. Await al.revoke(ref) before changing it, then put it "
            "again; or put a copy."
        )


def _cannot_serve(error: Exception) -> Failure:
    if not isinstance(error, RouteRefused | TransferError | StoreFullError):
        text = f"The producer cannot serve this read: {error}."
        if isinstance(error, Unavailable):
            text += " Allow another route, in transport= or al.start(transports=...)."
        error = TransferError(text)
    return Failure.of(error)
