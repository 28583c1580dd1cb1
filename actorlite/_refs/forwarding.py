"""Has a call's outcome sent straight to the *consumers*, the actors whose calls wait for it.

The owner of a ref *promises* its outcome to a consumer, which then does not have to ask. The rules:

1. The owner sends a value that it has already. Otherwise it sends the producer a `Forward`.
2. The producer sends the value to the consumer, and to the owner as always. It keeps its last few,
   since a quick call can end before its `Forward` comes.
3. The consumer gets no ref to the stored tensors. Its ref keeps the owner's slot, which keeps them.
4. In place of a failure, or a value that it no longer has, the producer says "ask the owner".
5. The producer may die, or be cut off. So the owner says the same once it has the outcome, unless
   the consumer has released the ref within a moment.
6. The consumer takes the first value that comes, and keeps one that comes before its call briefly.
"""

from collections import deque
from functools import partial
from typing import Any

import msgspec

from actorlite._core.future import Future
from actorlite._core.lock import state_lock
from actorlite._refs.ref import Packed, Ref
from actorlite._refs.table import RefTable, promise_id
from actorlite._rpc.buffers import BUSY_FROM
from actorlite._rpc.dispatch import LinkTable
from actorlite._rpc.link import Link
from actorlite._rpc.messages import Fetch, Forward, Forwarded, RefId

_MOST_RELAYS = 16  # of one outcome that has not come yet
# Values pile up in a consumer that has a long queue. Each is of 1 MiB at most, so this many are no
# more than the arguments that it may have queued.
_LONGEST_QUEUE = 1024
_KEPT, _LARGEST_KEPT = 32, 128 << 10
_REMINDER_SECONDS, _EARLY_SECONDS = 0.02, 1.0

_Arrival = tuple[Packed, Future[None] | None]  # see `RefTable.accept`
_Promises = dict[tuple[str, RefId], Ref[Any]]  # by consumer


class Forwarder:
    """Plays all three parts for one process. Threads share it through single operations."""

    def __init__(self, links: LinkTable, table: RefTable) -> None:
        self.consumers: dict[RefId, list[str]] = {}  # of calls to this actor
        self._links = links
        self._table = table
        self._kept = deque[tuple[RefId, Packed]](maxlen=_KEPT)
        self._early: dict[RefId, _Arrival | None] = {}  # `state_lock` guards it
        # Holding the refs also spares the I/O thread a wake-up when the user drops them.
        self._promises: _Promises = {}
        self._older_promises: _Promises = {}
        self._ticking = False
        table.on_release = self._on_release
        links.handlers.update({Forward: self._on_forward, Forwarded: self._on_forwarded})
        links.io.before_close.append(self._close)

    # The owner

    def promise(self, ref: Ref[Any], consumer: Link) -> bool | None:
        """Return whether the outcome is being forwarded, or None if the consumer has to ask.

        Call it before the ref is exported, and `keep` after the call has been sent.
        """
        (owner, number), slot, queued = ref._id, ref._slot, len(consumer.requests)
        if owner != self._links.me or self._table.is_held_by(ref, consumer.peer):
            return None
        producer = slot.carrier
        if slot.done or type(producer) is not Link or consumer.peer == owner:
            return False if queued < BUSY_FROM and slot.watchers < _MOST_RELAYS else None
        if queued >= _LONGEST_QUEUE:
            return None
        producer.send(Forward(number, consumer.peer), len(producer.requests))
        return True

    def keep(self, ref: Ref[Any], consumer: Link, forwarded: bool) -> None:
        """See to it that the consumer gets the outcome. Doing so twice is harmless."""
        if not forwarded:
            self._table.answer_once_settled(consumer, promise_id(ref._id), ref._slot)
            return
        self._promises[consumer.peer, ref._id] = ref
        if not self._ticking:
            self._links.io.call(self._start_ticking)

    def _on_release(self, consumer: str, ref: RefId) -> None:
        self._promises.pop((consumer, ref), None)
        self._older_promises.pop((consumer, ref), None)

    def _start_ticking(self) -> None:
        if not self._ticking:
            self._ticking = True
            self._links.io.loop.call_later(_REMINDER_SECONDS, self._tick)

    def _tick(self) -> None:
        self._ticking = False
        due, self._older_promises, self._promises = self._older_promises, self._promises, {}
        for (consumer, id), ref in due.items():
            ref._slot.subscribe(partial(self._links.to(consumer).send, Forwarded(id, None)))
        if self._older_promises:
            self._start_ticking()

    # The producer

    def remember(self, call: RefId, packed: Packed) -> None:
        """Keep a call's value for a late `Forward`, if that keeps nothing else alive."""
        if not packed.refs and len(packed.pickle) <= _LARGEST_KEPT:
            self._kept.append((call, packed if packed.storage is None else _unstored(packed)))

    def forward(self, call: RefId, packed: Packed | None) -> None:
        """Tell the consumers of a call that has ended. `packed` is None if it has no value."""
        for consumer in self.consumers.pop(call, ()):
            link = self._links.to(consumer)
            value = None if packed is None else self._table.export(_unstored(packed), consumer)
            if consumer == self._links.me:
                self._on_forwarded(link, Forwarded(call, value))
            else:
                link.send(Forwarded(call, value), len(self._table.self_waits.calls))

    def _on_forward(self, link: Link, forward: Forward) -> None:
        call = link.peer, forward.call
        self._links.to(forward.consumer)  # connect while the call runs
        if call in self.consumers:
            self.consumers[call] += (forward.consumer,)
        else:
            self.consumers[call] = [forward.consumer]
        if call not in self._table.self_waits.calls:
            kept = (packed for id, packed in reversed(self._kept.copy()) if id == call)
            self.forward(call, next(kept, None))

    # The consumer

    def expect(self, ref: Ref[Any], owner: Link) -> None:
        """Expect an outcome that its owner has promised."""
        with state_lock:
            if not ref._slot.requested:
                ref._slot.requested = True
                owner.expect(promise_id(ref._id), ref._slot)
            if ref._id in self._early:
                self._deliver(ref._id, self._early.pop(ref._id))

    def _on_forwarded(self, link: Link, message: Forwarded) -> None:
        ref, value = message.ref, message.value
        arrival = None if value is None else self._table.accept(link.peer, value)
        with state_lock:
            if not self._deliver(ref, arrival) and link.peer != ref[0]:
                if not self._early:
                    io = self._links.io
                    io.call(io.loop.call_later, _EARLY_SECONDS, self._forget_early)
                self._early[ref] = arrival

    def _deliver(self, ref: RefId, arrival: _Arrival | None) -> bool:
        """Act on a `Forwarded`, and return whether it was expected."""
        owner, number = self._links.to(ref[0]), promise_id(ref)
        if arrival is not None:
            return self._table.fill(owner.requests.pop(number, None), *arrival, None)
        if is_expected := number in owner.requests:
            owner.send(Fetch(number, ref[1]))
        return is_expected

    def _forget_early(self) -> None:
        with state_lock:
            self._early.clear()

    def _close(self) -> None:
        self._promises.clear()
        self._older_promises.clear()
        self._early.clear()


def _unstored(packed: Packed) -> Packed:
    """Return the value without the ref that keeps its tensors stored."""
    return packed if packed.storage is None else msgspec.structs.replace(packed, storage=None)
