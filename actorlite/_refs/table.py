"""Connects the reference counter to the links, turning refs into messages and back."""

from __future__ import annotations

import operator
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

from actorlite._core.future import Future, settled, this_thread
from actorlite._core.lock import holds_state_lock, state_lock
from actorlite._errors import (
    ObjectLostError,
)
from actorlite._refs.counting import Action, Deliver, Journal, RefCounter, Send
from actorlite._refs.ref import Packed, Ref, Resolver, ResultSlot
from actorlite._refs.self_waits import SelfWaits
from actorlite._rpc import messages
from actorlite._rpc.buffers import BUSY_FROM
from actorlite._rpc.dispatch import LinkTable
from actorlite._rpc.link import BestEffortRequest, Link
from actorlite._rpc.messages import Failure, Fetch, Payload, Recall, RefId, Refused, Result, Value
from actorlite._rpc.peers import PeerSet, runtime_of

Arrival = tuple[Packed, Future[None] | None]  # a value, and any future to wait for before its use

_ID_OF = operator.attrgetter("_id")
_MOST_RELAYS = 16  # of one outcome that has not come yet
_BATCH_SECONDS = 0.01  # for which `drop_soon` gathers refs

FREED = ObjectLostError(
    "A ref's value has been freed: the process that held it ended while passing it on, or its call "
    "was cancelled as it returned. Make the value again.",
)


def _promise_id(ref: RefId) -> int:
    """Return the id of the `Result` that an owner sends unasked. No request's id is negative."""
    return -abs(ref[1])


class _Watch(weakref.ref[Ref[Any]]):
    """Queues a ref's drop. Each is distinct, although two refs to one value are equal."""

    __slots__ = ("alarm",)
    alarm: weakref.ref[Ref[Any]]  # wakes the I/O thread
    __hash__ = object.__hash__
    __eq__ = object.__eq__


class _Batch(list[Ref[Any]]):
    """Keeps refs until the timer that holds it has run. A plain list takes no weak reference."""


class RefTable:
    """Tracks this process's refs. `state_lock` guards the counter and slots, and orders messages.

    Only the I/O thread acts on dropped refs, since an interrupt could not safely cut that short.
    """

    def __init__(self, resolver: Resolver, links: LinkTable) -> None:
        self.forked = False  # this is a copy in a forked child
        self.self_waits = SelfWaits()
        self.resolver = resolver
        self._links = links
        self._counter = RefCounter(links.me, PeerSet(runtime_of(links.me)))
        self._slots: dict[RefId, ResultSlot] = {}
        self._watches: dict[_Watch, RefId] = {}
        self._dropped = deque[_Watch]()
        self._queue_drop = self._dropped.append
        self._wake = links.io.waker(lambda _: self.collect())
        self._collecting = False
        self._batch = weakref.ref(_Batch())
        links.io.before_close.append(self._watches.clear)
        self.on_free: Callable[[int], None] = lambda number: None
        for kind in (
            messages.Register,
            messages.Registered,
            messages.Release,
            messages.Acknowledge,
        ):
            links.handlers[kind] = self._on_counting
        links.handlers[Fetch] = self._on_fetch
        links.handlers[Recall] = self._on_recall
        links.handlers[Result] = self._on_result
        links.on_lost.append(self._on_lost)

    @property
    def handing_off(self) -> bool:
        """Return whether a peer still relies on this process to keep a ref alive."""
        return bool(self._counter.pins)

    @property
    def is_relied_on(self) -> bool:
        """Return whether another process holds a ref that this one owns."""
        return self.handing_off or any(
            each.holders for each in self._counter.entries.copy().values()
        )

    def __len__(self) -> int:
        return len(self._counter.entries)

    def create(self, slot: ResultSlot) -> Ref[Any]:
        """Make a ref that is owned here, and is counted from the start."""
        ref: Ref[Any] = Ref(self.resolver, (self._links.me, self._links.next_id()), slot)
        with state_lock:
            self._count(ref)
        return ref

    def export(self, packed: Packed, peer: str, unsent: Journal | None = None) -> Value:
        """Count a value's refs as sent to `peer`, and return the payload that carries it.

        The caller keeps `packed` until it has sent that, so no release can overtake it. If it is
        interrupted before then, it passes `unsent` to `take_back`.
        """
        refs, stored = packed.refs, packed.stored
        if not refs and stored is None:
            return packed.pickle
        # Only the process that stores the tensors hands out refs to them. Other readers rely on
        # the owner of the value to hold them, which saves each read a registration.
        if packed.storage is not None and stored and stored[0] == self._links.me:
            refs = (*refs, packed.storage)
        ids, handoff = tuple(map(_ID_OF, refs)), 0
        if refs and not self._links.io.closed:
            with state_lock:
                for ref in refs:
                    self._count(ref)
                handoff = self._counter.send(peer, ids, unsent)
        return Payload(packed.pickle, ids, stored, handoff, packed.descriptor)

    def take_back(self, peer: str, unsent: Journal) -> None:
        def undo() -> None:
            with state_lock:
                self._act(self._counter.take_back(peer, unsent))

        if any(unsent):
            self._links.io.call(undo)

    def accept(self, peer: str, payload: Value) -> Arrival:
        """Count a payload's refs, where no Ctrl-C comes. Return it with any future to wait for."""
        if isinstance(payload, bytes):
            return Packed(payload), None
        if not payload.refs:
            return Packed(payload.pickle, (), payload.stored, None, payload.descriptor), None
        admitted: Future[None] = Future()
        with state_lock:
            actions = self._counter.receive(peer, payload.refs, payload.handoff, admitted)
            refs = tuple(map(self._adopt, payload.refs))
            self._act(actions)
            # The counter expects these handles to last until delivery, even if the call is refused.
            if not admitted.done:
                admitted.subscribe(lambda: refs)
        if payload.refs[-1] == payload.stored:
            packed = Packed(payload.pickle, refs[:-1], payload.stored, refs[-1], payload.descriptor)
        else:
            packed = Packed(payload.pickle, refs, payload.stored, None, payload.descriptor)
        return packed, None if admitted.done else admitted

    def accept_storage(
        self, peer: str, payload: Payload, packed: Packed, consume: Callable[[], bool]
    ) -> bool:
        """Count a payload's ref to its own tensors into `packed`, on any thread.

        It returns False for a payload with other refs. See `RefCounter.receive_new` for the rest.
        """
        if payload.stored is None or payload.refs != (payload.stored,) or payload.stored[0] != peer:
            return False
        id, slot = payload.stored, ResultSlot(requested=False)
        ref: Ref[Any] = Ref(self.resolver, id, slot, counted=True)
        watch = self._watch(ref)
        if not self._counter.receive_new(id, consume):
            return False
        self._slots[id], self._watches[watch], packed.storage = slot, id, ref
        return True

    def request(self, ref: Ref[Any]) -> None:
        """Make sure that the ref's slot will be settled."""
        if self.forked:
            raise RuntimeError(
                "A Ref cannot be read in a forked process, which has no link to its owner. "
                "Await it before forking."
            )
        slot, (owner, number) = ref._slot, ref._id
        if not slot.requested:
            link, fetch, unsent = (
                self._links.to(owner),
                Fetch(self._links.next_id(), number),
                [None],
            )
            with state_lock:
                if not slot.requested:
                    try:
                        slot.requested = True
                        link.ask(fetch, slot, unsent)
                    finally:
                        slot.requested = not unsent or link.send_buffer.closed

    def cancel(self, ref: RefId, slot: ResultSlot | None) -> Future[Any]:
        """Cancel a ref's call. The future is settled once the call has ended in its actor."""
        links, (owner, number) = self._links, ref
        if slot is not None and not slot.done and not self.forked:
            links.waiter.read_now()  # its answer may have come, and not have been read
        if slot is None or slot.done or number < 0 or self.forked:
            return (slot and slot.stopping) or settled(None)
        if (ended := slot.recall(number)) is not None:
            return ended
        return links.to(owner).ask(Recall(links.next_id(), number), BestEffortRequest())

    def answer(
        self, link: Link, number: int, packed: Packed | None, failure: Failure | None
    ) -> None:
        unsent: Journal = []
        try:
            payload = None if packed is None else self.export(packed, link.peer, unsent)
            link.send(Result(number, payload, failure), len(self.self_waits.calls), unsent)
        except BaseException:
            self.take_back(link.peer, unsent)
            raise

    def fill(
        self,
        slot: Any,
        packed: Packed | None,
        admitted: Future[None] | None,
        failure: Failure | None,
    ) -> bool:
        """Settle a slot once its value has been admitted, and return False if there is no slot."""
        if slot is None:
            return False
        if admitted is None:
            _fill(slot, packed, failure)
        else:
            admitted.subscribe(partial(_fill, slot, packed, failure))
        return True

    def is_held_by(self, ref: Ref[Any], peer: str) -> bool:
        entry = self._counter.entries.get(ref._id) if ref._counted else None
        return entry is not None and peer in (entry.holders or ())

    def may_promise(self, ref: Ref[Any], reader: Link) -> bool:
        """Return whether to send a ref's outcome unasked, to an actor that is about to need it."""
        is_new = ref._id[0] == self._links.me and not self.is_held_by(ref, reader.peer)
        return is_new and len(reader.requests) < BUSY_FROM and ref._slot.watchers < _MOST_RELAYS

    def keep_promise(self, ref: Ref[Any], reader: Link) -> None:
        self._answer_once_settled(reader, _promise_id(ref._id), ref._slot)

    def expect_promise(self, ref: Ref[Any], owner: Link) -> None:
        with state_lock:
            if not ref._slot.requested:
                ref._slot.requested = True
                owner.expect(_promise_id(ref._id), ref._slot)

    def _answer_once_settled(self, link: Link, number: int, slot: ResultSlot) -> None:
        slot.subscribe(partial(self._answer_fetch, link, number, slot))

    def drop_soon(self, refs: list[Ref[Any]]) -> None:
        """Keep refs for a moment, so that one wake-up of the I/O thread releases many."""
        if (batch := self._batch()) is None:
            batch, io = _Batch(), self._links.io
            self._batch = weakref.ref(batch)
            io.call(io.loop.call_later, _BATCH_SECONDS, batch.clear)
        batch += refs

    def flush(self, timeout: float) -> None:
        """Wait, from any thread, until the refs that have been dropped so far are acted on.

        A signal handler that has interrupted a change to the tables does not wait.
        """
        if not this_thread.may_block:
            self.collect()
        elif self._dropped and not self._links.io.closed and not holds_state_lock():
            done = Future[None]()
            self._links.io.call(self.collect)
            self._links.io.call(done.settle, None)
            done.block(timeout)

    def collect(self) -> None:
        """Act on the refs that have been dropped so far. It runs on the I/O thread."""
        if self._dropped and not self._collecting:
            with state_lock:
                self._collecting = True  # a finalizer may call this again
                try:
                    self._drop_queued()
                finally:
                    self._collecting = False

    def _drop_queued(self) -> None:
        while self._dropped:
            try:
                if (id := self._watches.pop(self._dropped[0], None)) is not None:
                    self._act(self._counter.drop(id))
            finally:
                self._dropped.popleft()  # only now, so that `flush` waits for it

    def holders(self, stored: list[RefId]) -> list[list[str]]:
        """Return, for each stored object, the peers that are known here to hold a ref to it."""
        me, found = self._links.me, {each: set[str]() for each in stored}
        with state_lock:
            entries, accounted = dict(self._counter.entries), set[RefId]()  # finalizers may run
            for ref, slot in dict(self._slots).items():
                packed = slot.value if slot.done else None
                if ref[0] == me and ref in entries and packed and packed.stored in found:
                    accounted.add(packed.stored)  # our handle on the object is only for that ref
                    found[packed.stored].update(entries[ref].holders or ())
                    found[packed.stored].update([me] if entries[ref].handles else ())
            for ref in (found.keys() & entries.keys()) - accounted:
                found[ref].update([me] if entries[ref].handles else ())
        return [sorted(found[each]) for each in stored]

    def close(self) -> None:
        with state_lock:
            self._slots.clear()
            self._watches.clear()

    def _count(self, ref: Ref[Any]) -> None:
        if not ref._counted and not self._links.io.closed:
            watch = self._watch(ref)
            self._counter.create(ref._id)
            # No interrupt can come between its last step and these.
            self._slots[ref._id] = ref._slot
            self._watches[watch] = ref._id
            ref._counted = True

    def _watch(self, ref: Ref[Any]) -> _Watch:
        alarm = weakref.ref(ref, self._wake)  # first, since the newest is called back first
        watch = _Watch(ref, self._queue_drop)
        watch.alarm = alarm
        return watch

    def _adopt(self, id: RefId) -> Ref[Any]:
        slot = self._slots.get(id)
        if slot is None:
            slot = self._slots[id] = ResultSlot(requested=False)
            if id[0] == self._links.me:
                slot.requested = True
                slot.fail(FREED)
        ref: Ref[Any] = Ref(self.resolver, id, slot, counted=True)
        self._watches[self._watch(ref)] = id
        return ref

    def _act(self, actions: list[Action]) -> None:
        for action in actions:
            if isinstance(action, Send):
                self._links.to(action.peer).send(action.message)
            elif isinstance(action, Deliver):
                action.message.settle(None)
            else:
                slot = self._slots.pop(action.ref, None)
                if action.free:
                    self.on_free(action.ref[1])
                elif slot is not None and slot.requested and not slot.done:
                    self._links.to(action.ref[0]).requests.pop(_promise_id(action.ref), None)

    def _on_counting(self, link: Link, message: Any) -> None:
        with state_lock:
            self._act(self._counter.handle(link.peer, message))

    def _on_lost(self, peer: str) -> None:
        with state_lock:
            self._act(self._counter.lose(peer))

    def _on_fetch(self, link: Link, message: Fetch) -> None:
        slot = self._slots.get((self._links.me, message.number))
        if slot is None:
            link.send(Refused(message.id, Failure.of(FREED)))
        else:
            self._answer_once_settled(link, message.id, slot)

    def _on_recall(self, link: Link, recall: Recall) -> None:
        ref = (self._links.me, recall.call)
        link.confirm(recall.id, self.cancel(ref, self._slots.get(ref)))

    def _answer_fetch(self, link: Link, number: int, slot: ResultSlot) -> None:
        slot.mark_seen()
        self.answer(
            link, number, slot.value, None if slot.error is None else Failure.of(slot.error)
        )

    def _on_result(self, link: Link, message: Result) -> None:
        packed = admitted = None
        if message.value is not None:
            packed, admitted = self.accept(link.peer, message.value)
        self.fill(link.requests.pop(message.id, None), packed, admitted, message.failure)


def _fill(slot: ResultSlot, packed: Packed | None, failure: Failure | None) -> None:
    if failure is None:
        slot.settle(packed)
    else:
        slot.value = packed
        slot.fail(failure.error())
