"""The background half of a read: leases the stored tensors and brings them into this process."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from actorlite import _errors
from actorlite._objects import outline
from actorlite._objects.attempts import Attempts
from actorlite._objects.filling import Filling, Target
from actorlite._objects.lease import Lease, Pieces, Views
from actorlite._objects.patience import silence
from actorlite._objects.pickling import Blank, Sideband
from actorlite._objects.refs import Packed, Ref
from actorlite._objects.transfer import Abandoned, Transfer
from actorlite._wire.messages import PICKLE, Failure, Piece, Verify
from actorlite._wire.pending import Pending
from actorlite_transports import routes, tensors
from actorlite_transports.interface import Stalled
from actorlite_transports.libraries import Flat
from actorlite_transports.streams import Streams

if TYPE_CHECKING:
    from actorlite._objects.reader import Reader

Landed = dict[int, Any]  # the stored tensors by index, and a stored pickle under PICKLE

_CANCELLED = Failure("TransferError", "This read was cancelled. Call al.get() again.")


class Order(NamedTuple):
    """What the user asked of a read."""

    wish: routes.Wish
    streams: Streams
    view: bool = False
    select: Sequence[Any] | None = None
    into: Any = None


class Landing:
    """Each step has one thread at a time. `_lock` orders `abandon` against the first write."""

    _attempts: Attempts  # once there is something to bring

    def __init__(self, reader: Reader, ref: Ref[Any], order: Order) -> None:
        self.landed = Pending[Landed]()
        self.stopped = Pending[None]()  # nothing more will be written, even by a GPU
        self.filling: Filling | None = None
        self._reader = reader
        self._ref: Ref[Any] | None = ref  # keeps the object stored until we have a lease on it
        self._order = order
        self._lock = threading.RLock()
        self._wanted = True
        self._writing = False

    def start(self) -> None:
        assert self._ref is not None
        cell, (owner, number) = self._ref._cell, self._ref._id
        if not cell.done and number < 0:  # a put: its owner has the value, and only has to say so
            self._reader.patience.watch(self._reader.links.to(owner), self.landed, self._give_up)
        if cell.done:
            self._on_outcome(in_caller=True)
        else:
            cell.subscribe(self._on_outcome)

    def abandon(self) -> bool:
        """Stop as soon as possible. Returns whether the caller's memory may be being written."""
        with self._lock:
            self._wanted = False
            writing = self._writing
        if (ref := self._ref) is not None and ref._cell.unsubscribe(self._on_outcome):
            self._end(_CANCELLED)
        return writing

    def _give_up(self, failure: Failure) -> None:
        if (ref := self._ref) is not None and ref._cell.unsubscribe(self._on_outcome):
            self._end(failure)

    def _on_outcome(self, in_caller: bool = False) -> None:
        assert self._ref is not None
        cell = self._ref._cell
        packed = cell.value
        if cell.failure is not None:  # the choices were about the value, not about an exception
            self._order = Order(self._reader.wish, self._order.streams)
        if packed is None or (packed.stored is None and not self._has_plan):
            self._end({})
            return
        self._attempts = Attempts(self._reader, self._order.wish, self._order.streams)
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
        outcome: Landed | Failure | None
        try:
            outcome = self._plan_and_get(packed) if lease is None else self._get(lease, last=True)
        except Exception as error:
            outcome = self._explain(packed, error)
        if outcome is not None and not self.landed.done:
            self._end(outcome)
        self.stopped.settle(None)

    def _end(self, outcome: Landed | Failure) -> None:
        self._ref = None
        if isinstance(outcome, Failure):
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
            blanks = (found for found in outline.tensors_in(value) if type(found) is Blank)
            return {blank.index: "" for blank in blanks if blank.index is not None}
        self.filling = Filling(value, order.into)
        return {index: targets[0].device for index, targets in self.filling.stored.items()}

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
        lease, filling = transfer.lease, self.filling
        landed = self._land(transfer) if filling is None else self._fill(transfer, filling)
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

    def _end_with_verdict(self, verdict: Pending[Any], landed: Landed) -> None:
        self._end(verdict.failure or landed)

    def _land(self, transfer: Transfer) -> Landed:
        reader, order, lease, grant = self._reader, self._order, transfer.lease, transfer.grant
        same_process = lease.link.peer == reader.links.me
        make_views = partial(Views, lease, reader.links, reader.helpers)
        flats: list[tuple[Piece, Flat, str | None]] = []
        to_copy = []
        for piece in grant.pieces:
            gpu = routes.destination(piece.layout, order.wish, same_process)
            viewable = order.view and gpu == grant.offers[piece.offer].lands_on
            flat = transfer.view(piece, make_views) if viewable else None
            if flat is None:
                flat = transfer.allocate(piece, reader.pool.arenas.landing)
                to_copy.append((piece, flat))
            flats.append((piece, flat, gpu))
        transfer.copy(to_copy)
        return {piece.index: tensors.place(flat, gpu, order.streams) for piece, flat, gpu in flats}

    def _fill(self, transfer: Transfer, filling: Filling) -> Landed:
        grant, streams, pool = transfer.grant, self._order.streams, self._reader.pool.arenas.landing
        self._begin_writing([(t, p.layout) for p in grant.pieces for t in filling.stored[p.index]])
        direct, indirect = [], []
        for piece in grant.pieces:
            lands_on = grant.offers[piece.offer].lands_on
            for target in _distinct(filling.stored[piece.index]):
                if target.takes_directly(piece.layout, lands_on):
                    direct.append((piece, target.flat))
                else:
                    indirect.append((piece, target))
        transfer.copy(direct)
        for piece, target in indirect:  # one at a time, so the extra memory is one tensor's
            flat = transfer.allocate(piece, pool, target.flat.layout.library)
            transfer.copy([(piece, flat)])
            tensors.assign(target.flat, flat.tensor, streams)
        self._fill_inline()
        return {}

    def _begin_writing(self, stored: list[tuple[Target, Any]]) -> None:
        if self.filling is None:
            return
        inline = [(target, target.blank.layout) for target in self.filling.inline]
        for target, layout in stored + inline:
            target.check(layout)
        with self._lock:
            if not self._wanted:
                raise Abandoned
            self._writing = True
        for target, _ in stored + inline:
            target.library.mark_changed(target.flat.tensor)

    def _fill_inline(self) -> None:
        for target in self.filling.inline if self.filling else ():
            flat = target.blank.rebuild(target.flat.layout.library)
            tensors.assign(target.flat, flat.tensor, self._order.streams)
            self._reader.count({"inline": flat.layout.nbytes})

    def _explain(self, packed: Packed, error: Exception) -> Failure:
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
        elif isinstance(error, _errors.TransferError) and failed and not self._order.wish.forced:
            error = _errors.TransferError(f"{error} Tried {'; '.join(map(str, failed))}.")
        elif not isinstance(error, _errors.ActorliteError | ValueError | TypeError | KeyError):
            error = _errors.TransferError(f"A read failed: {type(error).__name__}: {error}")
        return Failure.of(error)


def _distinct(targets: list[Target]) -> list[Target]:
    """Tied targets are filled once."""
    return list({(t.flat.address, t.flat.layout): t for t in targets}.values())
