"""Tries each route to a stored object in turn, with a lease and a transfer for each try."""

from __future__ import annotations

import logging
import pickle
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

import msgspec

from actorlite import _errors
from actorlite._core import timeline
from actorlite._core.future import Future, settled
from actorlite._core.operation import (
    Operation,
    Steps,
    stopping,
)
from actorlite._core.threads import ThreadPool
from actorlite._data.in_place import InPlacePlan, Target
from actorlite._data.lease import Lease, Pieces, RouteFailed, Views
from actorlite._data.pool import MemoryPool
from actorlite._data.transfer import Abandoned, Transfer
from actorlite._errors import (
    SerializationError,
    TransferError,
)
from actorlite._refs.ref import Packed, Ref
from actorlite._refs.replies import Replies
from actorlite._refs.table import RefTable
from actorlite._rpc.dispatch import LinkTable
from actorlite._rpc.liveness import LivenessCheck, silence
from actorlite._rpc.messages import PICKLE, Piece, RefId, Verify
from actorlite._serialize import exceptions, outline
from actorlite._serialize.pickling import Placeholder, Sideband
from actorlite_transports import routes
from actorlite_transports.arrays import tensors
from actorlite_transports.arrays.libraries import Buffer
from actorlite_transports.arrays.streams import Streams, current_streams
from actorlite_transports.errors import Stalled
from actorlite_transports.interface import Transport
from actorlite_transports.routes import ReaderCapabilities

T = TypeVar("T")


class Attempts:
    """For one read, and one thread at a time."""

    def __init__(self, reader: Reader, capabilities: ReaderCapabilities, streams: Streams) -> None:
        self.failed: list[RouteFailed] = []
        self._reader = reader
        self._capabilities = capabilities
        self._streams = streams

    def lease(self, stored: RefId, pieces: Pieces) -> Lease:
        """Ask for the object, by the routes that are not known to fail. It does not block."""
        reader, capabilities = self._reader, self._capabilities
        if self.failed or stored[0] in reader.unavailable:
            without = {*reader.unavailable.get(stored[0], ()), *(f.route for f in self.failed)}
            left = tuple(route for route in capabilities.routes if route not in without)
            capabilities = msgspec.structs.replace(capabilities, routes=left)
        return Lease(reader.links, reader.liveness, stored, capabilities, pieces)

    def run(self, lease: Lease, work: Callable[[Transfer], T], wanted: Callable[[], bool]) -> T:
        """Do `work` under this lease, and under a new one whenever its route fails."""
        while True:
            try:
                return self._try(lease, work, wanted)
            except RouteFailed as failed:
                again = any(failed.route == earlier.route for earlier in self.failed)
                # A dying producer makes any route fail, and the next request will say so.
                if again and self._capabilities.forced == failed.route:
                    raise TransferError(f"This read cannot go by {failed}.") from None
                failed.__context__ = None  # tracebacks would tie us into a cycle
                self.failed.append(failed.with_traceback(None))
            lease = self.lease(lease.stored, lease.pieces)

    def record(self, transfer: Transfer) -> None:
        """For `work` to call, before it lets anyone see that the bytes have come."""
        self._reader.record(transfer.lease.link.peer, transfer.moved, self.failed)

    def _try(self, lease: Lease, work: Callable[[Transfer], T], wanted: Callable[[], bool]) -> T:
        reader, transfer = self._reader, None
        try:
            grant = lease.answer(lease.granted)
            transfer = Transfer(lease, grant, reader.transports, self._streams, wanted)
            return work(transfer)
        finally:
            try:
                if transfer is not None:
                    transfer.finish()
            finally:
                if transfer is None or transfer.views is None:
                    lease.end()
                if lease.link.lost:  # the clean-up for that may have run before we mapped anything
                    reader.pool.forget(lease.link.peer)


Landed = dict[int, Any]  # the stored tensors by index, and a stored pickle under PICKLE

_CANCELLED = TransferError("This read was cancelled. Call al.get() again.")


class Order(NamedTuple):
    """What the user asked of a read."""

    capabilities: routes.ReaderCapabilities
    streams: Streams
    view: bool = False
    select: Sequence[Any] | None = None
    into: Any = None


class Landing:
    """Each step has one thread at a time. `_lock` orders `abandon` against the first write."""

    _attempts: Attempts  # once there is something to bring

    def __init__(self, reader: Reader, ref: Ref[Any], order: Order) -> None:
        self.landed = Future[Landed]()
        self.stopped = Future[None]()  # nothing more will be written, even by a GPU
        self.in_place: InPlacePlan | None = None
        self._reader = reader
        self._ref: Ref[Any] | None = ref  # keeps the object stored until we have a lease on it
        self._order = order
        self._lock = threading.RLock()
        self._wanted = True
        self._writing = False

    def start(self) -> None:
        assert self._ref is not None
        slot, (owner, number) = self._ref._slot, self._ref._id
        if not slot.done and number < 0:  # a put: its owner has the value, and only has to say so
            self._reader.liveness.watch(self._reader.links.to(owner), self.landed, self._give_up)
        if slot.done:
            self._on_outcome(in_caller=True)
        else:
            slot.subscribe(self._on_outcome)

    def abandon(self) -> bool:
        """Stop as soon as possible. Returns whether the caller's memory may be being written."""
        with self._lock:
            self._wanted = False
            writing = self._writing
        if (ref := self._ref) is not None and ref._slot.unsubscribe(self._on_outcome):
            self._end(_CANCELLED)
        return writing

    def _give_up(self, failure: BaseException) -> None:
        if (ref := self._ref) is not None and ref._slot.unsubscribe(self._on_outcome):
            self._end(failure)

    def _on_outcome(self, in_caller: bool = False) -> None:
        assert self._ref is not None
        slot = self._ref._slot
        packed = slot.value
        if slot.error is not None:  # the choices were about the value, not about an exception
            self._order = Order(self._reader.capabilities, self._order.streams)
        if packed is None or (packed.stored is None and not self._has_plan):
            self._end({})
            return
        self._attempts = Attempts(self._reader, self._order.capabilities, self._order.streams)
        if packed.stored is None or (self._has_plan and not (in_caller and packed.pickle)):
            # Planning unpickles, which is no work for the I/O thread, and may need a transfer.
            self._reader.helpers.submit(self._run, packed)
            return
        # The request goes from here, and a helper is woken only once there is work for it.
        try:
            lease = self._attempts.lease(packed.stored, self._plan(packed, {}))
        except Exception as error:
            self._end(self._explain(packed, error))
        else:
            lease.granted.subscribe(partial(self._reader.helpers.submit, self._run, packed, lease))

    @property
    def _has_plan(self) -> bool:
        return self._order.select is not None or self._order.into is not None

    def _run(self, packed: Packed, lease: Lease | None = None) -> None:
        outcome: Landed | BaseException | None
        try:
            outcome = self._plan_and_get(packed) if lease is None else self._get(lease, last=True)
        except Exception as error:
            outcome = self._explain(packed, error)
        if outcome is not None and not self.landed.done:
            self._end(outcome)
        self.stopped.settle(None)

    def _end(self, outcome: Landed | BaseException) -> None:
        self._ref = None
        if isinstance(outcome, BaseException):
            self.landed.fail(outcome)
        else:
            self.landed.settle(outcome)

    def _plan(self, packed: Packed, found: Landed) -> Pieces:
        """Which stored tensors to ask for, and for which devices."""
        order = self._order
        if not self._has_plan:
            return None
        try:
            value = Sideband(packed.refs, found, outline=True).load(packed.pickle)
        except Exception as error:
            if order.into is None:
                return None  # it needs its tensors to be rebuilt, so all of them move
            raise ValueError(
                f"into= cannot take this value, which cannot be rebuilt without its tensors "
                f"({type(error).__name__}: {error}). Read it without into=."
            ) from None
        if order.select is not None:
            value = outline.pick(value, order.select)
        if order.into is None:
            placeholders = (
                found for found in outline.tensors_in(value) if type(found) is Placeholder
            )
            return {
                placeholder.index: ""
                for placeholder in placeholders
                if placeholder.index is not None
            }
        self.in_place = InPlacePlan(value, order.into)
        return {index: targets[0].device for index, targets in self.in_place.stored.items()}

    def _plan_and_get(self, packed: Packed) -> Landed | None:
        if packed.stored is None:
            self._plan(packed, {})
            self._begin_writing([])
            self._fill_inline()
            return {}
        lease = partial(self._attempts.lease, packed.stored)
        if packed.pickle:
            return self._get(lease(self._plan(packed, {})), last=True)
        found = self._get(lease({PICKLE: ""}), last=False) or {}
        return found | (self._get(lease(self._plan(packed, found)), last=False) or {})

    def _get(self, lease: Lease, last: bool) -> Landed | None:
        """The `last` transfer may end the read itself, and return None."""
        return self._attempts.run(lease, partial(self._transfer, last), lambda: self._wanted)

    def _transfer(self, last: bool, transfer: Transfer) -> Landed | None:
        lease, in_place = transfer.lease, self.in_place
        landed = self._land(transfer) if in_place is None else self._fill(transfer, in_place)
        self._attempts.record(transfer)
        if transfer.grant.live:
            transfer.finish()
            verdict = lease.ask(Verify(lease.next_id(), lease.id))
            if last:  # the answer goes straight to the waiter, which saves waking us
                verdict.subscribe(partial(self._end_with_verdict, verdict, landed))
                return None
            lease.answer(verdict)
        elif last and transfer.queued:
            # The reader's own work can queue up behind the copies while we wait for them.
            self._end(landed)
            return None
        return landed

    def _end_with_verdict(self, verdict: Future[Any], landed: Landed) -> None:
        self._end(verdict.error or landed)

    def _land(self, transfer: Transfer) -> Landed:
        reader, order, lease, grant = self._reader, self._order, transfer.lease, transfer.grant
        same_process = lease.link.peer == reader.links.me
        make_views = partial(Views, lease, reader.links, reader.helpers)
        buffers: list[tuple[Piece, Buffer, str | None]] = []
        to_copy = []
        for piece in grant.pieces:
            gpu = routes.destination(piece.layout, order.capabilities, same_process)
            viewable = order.view and gpu == grant.offers[piece.offer].lands_on
            buffer = transfer.view(piece, make_views) if viewable else None
            if buffer is None:
                buffer = transfer.allocate(piece, reader.pool.arenas.landing)
                to_copy.append((piece, buffer))
            buffers.append((piece, buffer, gpu))
        transfer.copy(to_copy)
        return {
            piece.index: tensors.place(buffer, gpu, order.streams) for piece, buffer, gpu in buffers
        }

    def _fill(self, transfer: Transfer, in_place: InPlacePlan) -> Landed:
        grant, streams, pool = transfer.grant, self._order.streams, self._reader.pool.arenas.landing
        self._begin_writing([(t, p.layout) for p in grant.pieces for t in in_place.stored[p.index]])
        direct, indirect = [], []
        for piece in grant.pieces:
            lands_on = grant.offers[piece.offer].lands_on
            for target in _distinct(in_place.stored[piece.index]):
                if target.takes_directly(piece.layout, lands_on):
                    direct.append((piece, target.buffer))
                else:
                    indirect.append((piece, target))
        transfer.copy(direct)
        for piece, target in indirect:  # one at a time, so the extra memory is one tensor's
            buffer = transfer.allocate(piece, pool, target.buffer.layout.library)
            transfer.copy([(piece, buffer)])
            tensors.assign(target.buffer, buffer.tensor, streams)
        self._fill_inline()
        return {}

    def _begin_writing(self, stored: list[tuple[Target, Any]]) -> None:
        if self.in_place is None:
            return
        inline = [(target, target.placeholder.layout) for target in self.in_place.inline]
        for target, layout in stored + inline:
            target.check(layout)
        with self._lock:
            if not self._wanted:
                raise Abandoned
            self._writing = True
        for target, _ in stored + inline:
            target.library.mark_changed(target.buffer.tensor)

    def _fill_inline(self) -> None:
        for target in self.in_place.inline if self.in_place else ():
            buffer = target.placeholder.rebuild(target.buffer.layout.library)
            tensors.assign(target.buffer, buffer.tensor, self._order.streams)
            self._reader.count({"inline": buffer.layout.nbytes})

    def _explain(self, packed: Packed, error: Exception) -> BaseException:
        failed = self._attempts.failed
        if isinstance(error, Abandoned):
            return _CANCELLED
        if isinstance(error, Stalled) and packed.stored is not None:
            cause = self._reader.links.to(packed.stored[0]).cause
            if cause is None:
                return silence(packed.stored[0], error.args[0])
            error = _errors.ObjectLostError(f"A value was lost while it was read. {cause.event}.")
        elif isinstance(error, ImportError):
            text = (
                f"This value holds tensors, and {error.name} cannot be imported here. Install it."
            )
            error = _errors.SerializationError(text)
        elif _errors.is_out_of_memory(error):
            error = _errors.StoreFullError(f"The reader has no room for this value: {error}")
        elif (
            isinstance(error, _errors.TransferError)
            and failed
            and not self._order.capabilities.forced
        ):
            error = _errors.TransferError(f"{error} Tried {'; '.join(map(str, failed))}.")
        elif not isinstance(error, _errors.ActorliteError | ValueError | TypeError | KeyError):
            error = _errors.TransferError(f"A read failed: {type(error).__name__}: {error}")
        return error


def _distinct(targets: list[Target]) -> list[Target]:
    """Tied targets are filled once."""
    return list({(t.buffer.address, t.buffer.layout): t for t in targets}.values())


class Read(Operation[T]):
    """One reader's copy of a ref's value. It goes on in the background until it is dropped."""

    def __init__(self, reader: Reader, ref: Ref[T], order: Order) -> None:
        self._landing = Landing(reader, ref, order)
        self.landed = self._landing.landed
        self.order = order
        super().__init__(ref, self.landed)
        self._reader = reader
        self._ref = ref
        self._value: list[T] = []
        self._landing.start()

    def __del__(self) -> None:
        if not self.landed.done:
            self._landing.abandon()

    def let_go(self) -> None:
        """Of the ref, until `take_up`. Once it has landed, it then keeps no ref alive."""
        self._what = "a ref"
        del self._ref

    def take_up(self, ref: Ref[T]) -> None:
        self._what = self._ref = ref

    @property
    def failed(self) -> bool:
        return self._ref._slot.error is not None or self.landed.error is not None

    def _steps(self) -> Steps[T]:
        if self.order.into is None:
            yield from self._wait()
        else:
            yield from stopping(f"Reading {self._ref!r}", self._wait(), self._stop)
        slot = self._ref._slot
        if slot.error is not None:
            slot.mark_seen()
            raise exceptions.revive(slot.error, self._rebuild_exception())
        if not self._value:
            self._value.append(self._rebuild())
        return self._value[0]

    def _wait(self) -> Steps[None]:
        with timeline.waiting(self._ref._slot.call or "a ref", self.landed):
            yield self._reader.self_waits.guard(self.landed, (self._ref,))

    def _stop(self) -> Future[None]:
        return self._landing.stopped if self._landing.abandon() else settled(None)

    def _rebuild(self) -> Any:
        self.landed.result()
        if (in_place := self._landing.in_place) is not None:
            in_place.finish(self.order.streams)
            return self.order.into
        value = self._unpack()
        return value if self.order.select is None else outline.pick(value, self.order.select)

    def _rebuild_exception(self) -> object:
        try:
            return self._ref._slot.value and self._unpack()
        except _errors.ActorliteError:
            return None

    def _unpack(self) -> Any:
        packed = self._ref._slot.value
        assert packed is not None
        place = None if self.order.capabilities.device is None else self._place
        return self._reader.unpack(packed, Sideband(packed.refs, self.landed.result(), place))

    def _place(self, buffer: Buffer) -> Any:
        gpu = routes.destination(buffer.layout, self.order.capabilities, same_process=False)
        return tensors.place(buffer, gpu, self.order.streams)


_PARKED_SECONDS = 1.0  # at least
_NEXT_BUFFER = pickle.NEXT_BUFFER[0]

log = logging.getLogger("actorlite")


class Reader:
    """Safe on any thread; `_lock` guards the counts."""

    def __init__(
        self,
        links: LinkTable,
        pool: MemoryPool,
        transports: Mapping[str, Transport],
        liveness: LivenessCheck,
        capabilities: ReaderCapabilities,
    ) -> None:
        self.links = links
        self.pool = pool
        self.transports = transports
        self.liveness = liveness
        self.capabilities = capabilities
        self.table = RefTable(self, links)
        self.self_waits = self.table.self_waits
        self.replies = Replies(self.self_waits)
        # Not the store's helpers: these wait for those of other processes, and of this one.
        self.helpers = ThreadPool("read", most=32)
        self.unavailable: dict[str, tuple[str, ...]] = {}  # routes that fail for a peer

        self._lock = threading.RLock()  # a finalizer may read a ref
        self._received = Counter[str]()
        self._logged: set[str] = set()
        self._parked: dict[RefId, tuple[Read[Any], object]] = {}  # whoever pops one has it
        links.on_lost.append(self._forget)

    @staticmethod
    def of(ref: Ref[Any]) -> Reader:
        """Return the reader of the runtime that `ref` belongs to, which may have ended."""
        return cast(Reader, ref._resolver)

    def cancel(self, ref: Ref[Any]) -> Future[Any]:
        return self.table.cancel(ref._id, ref._slot)

    def resolve(self, ref: Ref[T], may_poll: bool) -> Steps[T]:
        """Wait for a ref's value, as `await ref` and `ref.result()` do."""
        slot, streams = ref._slot, None
        if not slot.done and ref._id[1] > 0:  # a call may take any time; a put is left to `Read`
            streams = current_streams()
            if not slot.requested or self.table.forked:
                self.table.request(ref)
            yield from self.replies.wait(ref, may_poll)
        if (packed := slot.plain) is not None:
            value: T = self.unpack(packed)
            return value
        read = self.resume(ref, current_streams() if streams is None else streams)
        try:
            return (yield from read._steps())
        except BaseException:
            self.park(ref, read)
            raise

    def read(self, ref: Ref[T], order: Order | None = None) -> Read[T]:
        self.table.request(ref)
        return Read(self, ref, order or Order(self.capabilities, current_streams()))

    def resume(self, ref: Ref[T], streams: Streams) -> Read[T]:
        """A plain read: the one that a wait has just given up on, or else a new one."""
        read, _ = self._parked.pop(ref._id, (None, None))
        if read is not None:
            read.take_up(ref)
            if read.order.streams == streams and not read.failed:
                return read
        return self.read(ref, Order(self.capabilities, streams))

    def park(self, ref: Ref[Any], read: Read[Any]) -> None:
        """Otherwise a loop that polls a large value would start its transfer afresh for ever.

        It is kept for twice the time since the last poll, and no longer than the ref is.
        """
        if read.failed:
            return
        slot, now, io = ref._slot, time.monotonic(), self.links.io
        gap, slot.polled = now - (slot.polled or now), now
        if slot.done:
            token = weakref.ref(ref, partial(self._unpark, ref._id))
            read.let_go()
            self._parked[ref._id] = read, token
            seconds = max(_PARKED_SECONDS, 2 * gap)
            io.call(io.loop.call_later, seconds, self._unpark, ref._id, token)

    def unpack(self, packed: Packed, sideband: Sideband | None = None) -> Any:
        try:
            if sideband is None:
                if _NEXT_BUFFER not in packed.pickle:  # so nothing was taken out of it
                    return pickle.loads(packed.pickle)
                sideband = Sideband(packed.refs)
            value = sideband.load(packed.pickle)
        except Exception as error:
            raise SerializationError(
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
            return dict(+self._received.copy())  # without the routes that moved nothing

    def record(self, peer: str, moved: Mapping[str, int], failed: Sequence[RouteFailed]) -> None:
        """After a transfer. Only then is it clear that a route had failed, and not the producer."""
        self.count(moved)
        for failure in failed:
            if failure.lasting:
                self.unavailable[peer] = (*self.unavailable.get(peer, ()), failure.route)
            if failure.route not in self._logged:
                self._logged.add(failure.route)
                log.warning("Tensors from %s take a slower route, for want of %s", peer, failure)

    def close(self) -> None:
        self._parked.clear()
        self.helpers.close()

    def _unpark(self, ref: RefId, token: object) -> None:
        if self._parked.get(ref, (None, None))[1] is token:
            self._parked.pop(ref, None)

    def _forget(self, peer: str) -> None:
        self.unavailable.pop(peer, None)
