"""Reading a ref: wait for its outcome, lease its tensors, copy them, and unpickle the rest."""

from __future__ import annotations

import logging
import threading
import weakref
from collections import Counter
from collections.abc import Generator, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import msgspec

from actorlite import _errors
from actorlite._objects import failures
from actorlite._objects.pickling import Sideband
from actorlite._objects.pool import Pool
from actorlite._objects.refs import Packed, Ref
from actorlite._objects.self_waits import SelfWaits
from actorlite._objects.table import RefTable
from actorlite._objects.transfer import RouteFailed, StoreRequest, Transfer
from actorlite._wire import messages
from actorlite._wire.link import Link, Request
from actorlite._wire.links import Links
from actorlite._wire.messages import Done, Failure, Grant, RefId
from actorlite._wire.operation import Operation
from actorlite._wire.pending import Pending
from actorlite._wire.threads import Helpers
from actorlite_transports import cuda, routes, tensors
from actorlite_transports.interface import Transport
from actorlite_transports.layout import Layout
from actorlite_transports.routes import Wish

T = TypeVar("T")

log = logging.getLogger("actorlite")


class Read(Operation[T]):
    """One reader's copy of a ref's value. It goes on in the background until it is dropped."""

    def __init__(self, reader: Reader, ref: Ref[T], wish: Wish, streams: cuda.Streams) -> None:
        self.landed = Pending[Sequence[Any]]()  # the stored tensors, in this process's memory
        super().__init__(f"Reading {ref!r}", self.landed)
        self._reader = reader
        self._ref = ref
        self._wish = wish
        self._streams = streams
        self._value: list[T] = []
        # Weakly, so that a loop of reads that time out piles nothing up on an unfinished ref.
        self._resume = partial(_resume, weakref.ref(self))
        ref._cell.subscribe(self._resume)

    def __del__(self) -> None:
        self._ref._cell.unsubscribe(self._resume)

    def __await__(self) -> Generator[Any, None, T]:
        self._reader.self_waits.check_await(self._ref)
        return super().__await__()

    @property
    def failed(self) -> bool:
        return self._ref._cell.failure is not None or self.landed.failure is not None

    def _on_outcome(self) -> None:
        packed = self._ref._cell.value
        if packed is None or packed.stored is None:
            self.landed.settle(())
        else:
            _Landing(self._reader, self._ref, packed.stored, self._wish, self._streams, self.landed)

    def _block(self, timeout: float | None) -> bool:
        return self._reader.self_waits.block(self.landed, [self._ref], 0, timeout)

    def _finish(self) -> T:
        cell = self._ref._cell
        if cell.failure is not None:
            cell.mark_seen()
            raise failures.revive(cell.failure, self._rebuild_exception())
        if not self._value:
            self._value.append(self._unpack())
        return self._value[0]

    def _rebuild_exception(self) -> object:
        try:
            return self._ref._cell.value and self._unpack()
        except _errors.ActorliteError:
            return None

    def _unpack(self) -> Any:
        packed = self._ref._cell.value
        assert packed is not None
        place = None if self._wish.device is None else self._place
        return self._reader.unpack(packed, Sideband(packed.refs, self.landed.take(), place))

    def _place(self, layout: Layout, tensor: Any) -> Any:
        gpu = routes.destination(layout, self._wish, same_process=False)
        return tensor if gpu is None else tensors.upload(tensor, cuda.stream_on(gpu, self._streams))


def _resume(reference: weakref.ref[Read[Any]]) -> None:
    if (read := reference()) is not None:
        read._on_outcome()


class _Landing:
    """Gets one stored object into this process, by the next route if the first one fails."""

    def __init__(
        self,
        reader: Reader,
        ref: Ref[Any],
        stored: RefId,
        wish: Wish,
        streams: cuda.Streams,
        landed: Pending[Sequence[Any]],
    ) -> None:
        self._reader = reader
        self._ref: Ref[Any] | None = ref  # keeps the object stored until we have a lease on it
        self._link = reader.links.to(stored[0])
        self._number = stored[1]
        self._streams = streams
        self._landed: Pending[Sequence[Any]] | None = landed
        self._failed: list[RouteFailed] = []
        self._wish = wish
        self._ask(without=reader.unavailable.get(stored[0], ()))

    def _ask(self, without: Sequence[str]) -> None:
        if without:
            left = tuple(route for route in self._wish.routes if route not in without)
            self._wish = msgspec.structs.replace(self._wish, routes=left)
        read = messages.Read(self._reader.links.next_id(), self._number, self._wish)
        request = StoreRequest()
        request.subscribe(partial(self._on_answer, read.id, request))
        self._link.ask(read, request)

    def _on_answer(self, lease: int, request: Request[Grant]) -> None:
        failure = request.failure
        if failure is None:
            self._reader.helpers.submit(self._land, request.value)
            return
        self._link.send(Done(lease))
        if self._failed and failure.kind == "TransferError":
            tried = "; ".join(map(str, self._failed))
            failure = Failure(failure.kind, f"{failure.message} Already tried {tried}.")
        self._settle(failure)

    def _land(self, grant: Grant) -> None:
        reader, link = self._reader, self._link
        while self._failed:  # only now is it clear that the route failed, and not the producer
            reader.note_failed_route(link, self._failed.pop())
        transfer = Transfer(
            link, reader.links.next_id, grant, self._wish, self._streams, reader.transports
        )
        outcome: Sequence[Any] | Failure | None
        try:
            outcome = transfer.run(reader.pool.arenas.landing, link.peer == reader.links.me)
            reader.count(transfer.moved)
        except RouteFailed as failed:
            outcome = None
            self._failed.append(failed.with_traceback(None))
        except Exception as error:
            outcome = _cannot_land(error)
        retry = outcome is None
        try:
            if outcome is not None and transfer.queued:
                # The reader's own work can queue up behind the copies while we wait for them.
                self._settle(outcome)
                outcome = None
            transfer.finish()
        finally:
            link.send(Done(grant.id))
            if link.lost:  # the clean-up for that may have run before we mapped anything
                reader.pool.forget(link.peer)
            if retry:
                self._ask(without=[self._failed[-1].route])
            elif outcome is not None:
                self._settle(outcome)

    def _settle(self, outcome: Sequence[Any] | Failure) -> None:
        landed, self._landed, self._ref = self._landed, None, None
        assert landed is not None
        if isinstance(outcome, Failure):
            landed.fail(outcome)
        else:
            landed.settle(outcome)


def _cannot_land(error: Exception) -> Failure:
    if isinstance(error, ImportError):
        text = f"This value holds tensors, and {error.name} cannot be imported here. Install it."
        error = _errors.SerializationError(text)
    elif isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        error = _errors.StoreFullError(f"The reader has no room for this value: {error}")
    elif not isinstance(error, _errors.ActorliteError):
        error = _errors.TransferError(f"A read failed: {type(error).__name__}: {error}")
    return Failure.of(error)


class Reader:
    """What all of a process's reads share. Safe on any thread; `_lock` guards the counts."""

    def __init__(
        self,
        links: Links,
        table: RefTable,
        pool: Pool,
        transports: Mapping[str, Transport],
        self_waits: SelfWaits,
        wish: Wish,
    ) -> None:
        self.links = links
        self.pool = pool
        self.transports = transports
        self.self_waits = self_waits
        # Not the store's helpers: these wait for those of other processes, and of this one.
        self.helpers = Helpers("read")
        self.unavailable: dict[str, tuple[str, ...]] = {}  # routes that fail for a peer
        self._table = table
        self._wish = wish
        self._lock = threading.Lock()
        self._received = Counter[str]()
        self._logged: set[str] = set()
        links.on_lost.append(self._forget)

    def read(
        self, ref: Ref[T], device: str | None = None, streams: cuda.Streams | None = None
    ) -> Read[T]:
        wish = self._wish if device is None else msgspec.structs.replace(self._wish, device=device)
        self._table.request(ref)
        return Read(self, ref, wish, cuda.current_streams() if streams is None else streams)

    def unpack(self, packed: Packed, sideband: Sideband | None = None) -> Any:
        sideband = sideband or Sideband(packed.refs)
        try:
            value = sideband.load(packed.pickle or sideband.tensors[-1])
        except Exception as error:
            raise _errors.SerializationError(
                f"A value cannot be rebuilt in this process: {type(error).__name__}: {error}. "
                "Its classes, and the modules that they use, must be importable here too."
            ) from error
        if sideband.inline_bytes:
            self.count({"inline": sideband.inline_bytes})
        return value

    def count(self, moved: Mapping[str, int]) -> None:
        with self._lock:
            for route, nbytes in moved.items():
                self._received[route] += nbytes

    def received(self) -> dict[str, int]:
        with self._lock:
            return dict(self._received)

    def note_failed_route(self, link: Link, failed: RouteFailed) -> None:
        if failed.lasting:
            self.unavailable[link.peer] = (*self.unavailable.get(link.peer, ()), failed.route)
        if failed.route not in self._logged:
            self._logged.add(failed.route)
            log.warning("Tensors from %s take a slower route, for want of %s", link.peer, failed)

    def _forget(self, peer: str) -> None:
        self.unavailable.pop(peer, None)
