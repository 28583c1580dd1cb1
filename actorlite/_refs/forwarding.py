"""Has a call's outcome sent straight to the *consumers*, the actors whose calls wait for it.

The owner *lends* the ref of an unfinished call to a consumer's call. A loan is not counted, so one
that ends soon costs no message to the owner. The rules:

1. The owner keeps a lent ref until the consumer's call has ended, and sends the producer `Forward`.
2. The producer sends the value to the consumer, and to the owner as always. It keeps its last few,
   since a quick call can end before its `Forward` comes.
3. The consumer gets no ref to the stored tensors. The owner's slot keeps them.
4. If a loan lasts for more than a moment, the owner waits for the outcome, and then *hands over* a
   counted ref. So the consumer can let go early, and can ask if the producer has died.
5. In place of a failure, or a value that it no longer has, the producer asks for that at once.
6. The consumer takes the first value that comes, and keeps one that comes before its call briefly.
"""

from collections import deque
from functools import partial
from typing import Any

import msgspec

from actorlite._core.lock import state_lock
from actorlite._refs.ref import Packed, Ref, ResultSlot
from actorlite._refs.table import Arrival, RefTable
from actorlite._rpc.dispatch import LinkTable
from actorlite._rpc.link import Link
from actorlite._rpc.messages import (
    Call,
    Fetch,
    Forward,
    Forwarded,
    Handover,
    Loan,
    RefId,
    Unforwarded,
)

# Values pile up in a consumer that has a long queue. Each is of 1 MiB at most, so this many are no
# more than the arguments that it may have queued.
_LONGEST_QUEUE = 1024
_KEPT, _LARGEST_KEPT = 32, 128 << 10
_LOAN_SECONDS = 0.02  # and up to twice that
_EARLY_SECONDS = 1.0  # at most


class Forwarder:
    """Plays all three parts for one process. Threads share it through single operations."""

    def __init__(self, links: LinkTable, table: RefTable) -> None:
        self.loans: dict[RefId, list[Loan]] = {}  # of the refs to this actor's unfinished calls
        self._links = links
        self._table = table
        self._kept = deque[tuple[RefId, Packed]](maxlen=_KEPT)
        self._early: dict[RefId, Arrival] = {}  # by owner and loan; `state_lock` guards it
        self._made = deque[Loan]()  # by this process, lately
        self._due = 0  # how many of those were there at the last tick
        self._ticking = False
        links.handlers[Forward] = self._on_forward
        links.handlers[Forwarded] = self._on_forwarded
        links.handlers[Unforwarded] = lambda link, message: self._end_loan(message.loan)
        links.io.before_close.append(self._early.clear)

    # The owner

    def lend(self, ref: Ref[Any], consumer: Link, call: int, slot: ResultSlot) -> Loan | None:
        """Lend a ref to a call if it can be. Call `follow_up` once the call has been sent."""
        source, peer = ref._slot, consumer.peer
        if source.done or type(source.carrier) is not Link or type(consumer) is not Link:
            return None
        # Each loan moves the value again, whereas all the uses of a counted ref share it.
        if peer in source.borrowers or len(consumer.requests) >= _LONGEST_QUEUE:
            return None
        loan = Loan(self._links.next_id(), ref._id[1], peer, call)
        source.borrowers += (peer,)
        lent = slot.lent = slot.lent or {}
        lent[loan.id] = ref
        return loan

    def follow_up(self, ref: Ref[Any], loan: Loan) -> None:
        """See to it that the consumer gets the outcome. Doing so twice is harmless."""
        if type(producer := ref._slot.carrier) is Link:
            producer.send(Forward(loan), len(producer.requests))
        self._made.append(loan)
        if not self._ticking:
            self._links.io.call(self._start_ticking)

    def _start_ticking(self) -> None:
        if not self._ticking and self._made:
            self._ticking, self._due = True, len(self._made)
            self._links.io.loop.call_later(_LOAN_SECONDS, self._tick)

    def _tick(self) -> None:
        for _ in range(self._due):
            self._end_loan(self._made.popleft())
        self._ticking = False
        self._start_ticking()

    def _end_loan(self, loan: Loan) -> None:
        if (ref := self._lent_to(loan).get(loan.id)) is not None:
            ref._slot.subscribe(partial(self._links.io.call, self._hand_over, loan), True)

    def _hand_over(self, loan: Loan) -> None:
        if (ref := self._lent_to(loan).pop(loan.id, None)) is not None:
            counted = self._table.export(Packed(b"", (ref,)), loan.consumer)
            self._links.to(loan.consumer).send(Handover(loan, counted))

    def _lent_to(self, loan: Loan) -> dict[int, Ref[Any]]:
        """Return the refs that are still lent to the loan's call."""
        slot = self._links.to(loan.consumer).requests.get(loan.call)
        return getattr(slot, "lent", None) or {}

    # The producer

    def remember(self, call: RefId, packed: Packed) -> None:
        """Keep a call's value for a late `Forward`, if that keeps nothing else alive."""
        if not packed.refs and len(packed.pickle) <= _LARGEST_KEPT:
            self._kept.append((call, packed if packed.storage is None else _unstored(packed)))

    def forward(self, call: RefId, packed: Packed | None) -> None:
        """Tell the consumers of a call that has ended. `packed` is None if it has no value."""
        for loan in self.loans.pop(call, ()):
            self._send(call[0], loan, packed)

    def _on_forward(self, link: Link, forward: Forward) -> None:
        loan = forward.loan
        call = link.peer, loan.number
        if call in self._table.self_waits.calls:
            self._links.to(loan.consumer)  # connect while the call runs
            self.loans.setdefault(call, []).append(loan)
            if call not in self._table.self_waits.calls:  # it has ended on the other thread
                self.forward(call, self._recall(call))
        else:
            self._send(link.peer, loan, self._recall(call))

    def _recall(self, call: RefId) -> Packed | None:
        for id, packed in reversed(self._kept.copy()):
            if id == call:
                return packed
        return None

    def _send(self, owner: str, loan: Loan, packed: Packed | None) -> None:
        if packed is None:
            self._links.to(owner).send(Unforwarded(loan))
            return
        link = self._links.to(loan.consumer)
        message = Forwarded(owner, loan.id, self._table.export(_unstored(packed), link.peer))
        if link.peer == self._links.me:
            self._on_forwarded(link, message)
        else:
            link.send(message, len(self._table.self_waits.calls))

    # The consumer

    def borrow(self, owner: Link, call: Call, packed: Packed) -> None:
        """Put the refs that are lent to a call among its others. Call `give_back` at its end."""
        refs = list(packed.refs)
        with state_lock:
            for index, loan in call.loans:
                slot = ResultSlot()
                refs.insert(index, Ref(self._table.resolver, (owner.peer, loan.number), slot))
                if self._early and (arrival := self._early.pop((owner.peer, loan.id), None)):
                    self._table.fill(slot, *arrival, None)
                else:
                    owner.expect(-loan.id, slot)
        packed.refs = tuple(refs)

    def give_back(self, owner: Link, call: Call) -> None:
        for _, loan in call.loans:
            owner.requests.pop(-loan.id, None)

    def take_over(self, owner: Link, handover: Handover) -> tuple[Ref[Any], ...]:
        """Return the counted ref that replaces a loan, and ask for its outcome if need be."""
        loan, refs = handover.loan, self._table.accept(owner.peer, handover.ref)[0].refs
        if -loan.id in owner.requests:
            owner.send(Fetch(-loan.id, loan.number))
        return refs

    def _on_forwarded(self, link: Link, message: Forwarded) -> None:
        packed, admitted = self._table.accept(link.peer, message.value)
        with state_lock:
            slot = self._links.to(message.owner).requests.pop(-message.loan, None)
            if not self._table.fill(slot, packed, admitted, None):
                if not self._early:
                    io = self._links.io
                    io.call(io.loop.call_later, _EARLY_SECONDS, self._forget_early)
                self._early[message.owner, message.loan] = packed, admitted

    def _forget_early(self) -> None:
        with state_lock:
            self._early.clear()


def _unstored(packed: Packed) -> Packed:
    """Return the value without the ref that keeps its tensors stored."""
    return packed if packed.storage is None else msgspec.structs.replace(packed, storage=None)
