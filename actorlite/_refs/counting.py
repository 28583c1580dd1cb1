"""Counts references across processes, as a state machine with events in, actions out and no I/O.

It assumes one ordered link to each peer, and that a lost link stays lost. The rules:

1. The owner counts *holds* for each peer. It frees a ref that has no handle, pin or hold.
2. An owner that sends its ref adds a hold for the receiver there and then. Nothing waits.
3. Anyone else *pins* the refs in a message, as if by one more handle, until the receiver
   acknowledges it or the link is lost. A ref going to its owner needs no pin: the sender's own
   release can only follow it on the same link.
4. A receiver that has no hold yet registers with the owner, and only on the answer does it
   acknowledge and deliver the message.
5. The last local drop releases all the holds that the process has been told of. Holds are counted,
   not merely listed, so a release that crosses a new hold from the owner does not cancel it.
6. A lost peer has no holds and no pins, and the refs that it owned are lost.

Users' threads run `create` and `send`, where Ctrl-C or a signal handler can come at any call or
loop. So each of their changes is one step with neither in it, and `send` keeps a journal.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from actorlite._rpc.messages import Acknowledge, RefId, Register, Registered, Release
from actorlite._rpc.peers import PeerSet


class Send(NamedTuple):
    peer: str
    message: Register | Registered | Release | Acknowledge


class Deliver(NamedTuple):
    """The refs of this message are safe whatever happens to its sender, or already lost."""

    message: Any


class Forget(NamedTuple):
    """This process is done with the ref."""

    ref: RefId
    free: bool = False  # it is the owner, and so everyone is


Action = Send | Deliver | Forget
Journal = list[RefId | int | None]  # the holds and the hand-off that a `send` has counted so far


class _Arrival:
    """Holds a message that waits for registrations."""

    def __init__(self, sender: str, handoff: int, message: object) -> None:
        self.sender = sender
        self.handoff = handoff
        self.message = message
        self.missing = 0


class _Entry:
    __slots__ = ("handles", "holds", "holders", "arrivals")

    def __init__(self) -> None:
        self.handles = 0  # pins included
        self.holds = 0  # what the owner counts for this process
        self.holders: dict[str, int] | None = None  # only in the owner, and only while it is alive
        self.arrivals: list[_Arrival] | None = None  # while a registration is unanswered


class RefCounter:
    def __init__(self, me: str, lost: PeerSet | None = None) -> None:
        self.me = me
        self.entries: dict[RefId, _Entry] = {}
        self.pins: dict[tuple[str, int], Sequence[RefId]] = {}  # by receiver and hand-off
        self._lost = set[str]() if lost is None else lost
        self._handoffs = 0

    def create(self, ref: RefId) -> None:
        """Add a handle to a ref that is owned here, and may be new."""
        entry = _Entry()
        entry.holders = {}
        if ref not in self.entries:
            self.entries[ref] = entry
        self.entries[ref].handles += 1

    def drop(self, ref: RefId) -> list[Action]:
        """Count one handle as gone."""
        self.entries[ref].handles -= 1
        return self._retire_if_unused(ref)

    def send(self, peer: str, refs: Sequence[RefId], journal: Journal | None = None) -> int:
        """Count a message with these refs as sent. Returns the hand-off number for it to carry."""
        if peer in self._lost:
            return 0
        journal, pinned = [] if journal is None else journal, list[RefId]()
        handoff = 0
        for ref in refs:
            entry = self.entries[ref]
            if peer == self.me or ref[0] not in (self.me, peer):
                if not handoff:
                    handoff = self._handoffs = self._handoffs + 1
                    self.pins[peer, handoff] = pinned
                    journal += (handoff,)
                entry.handles += 1
                pinned += (ref,)
            elif (holders := entry.holders) is not None:
                holders[peer] = holders[peer] + 1 if peer in holders else 1
                journal += (ref,)
        return handoff

    def take_back(self, peer: str, journal: Journal) -> list[Action]:
        """Undo a `send`, or as much of one as was done, for a message that was never sent."""
        actions: list[Action] = []
        for entry in () if peer in self._lost else filter(None, journal):
            undo = Acknowledge(entry) if isinstance(entry, int) else Release(entry, 1)
            actions += self.handle(peer, undo)
        return actions

    def receive(
        self, peer: str, refs: Sequence[RefId], handoff: int, message: object
    ) -> list[Action]:
        """Count each ref of an incoming message as a handle, to be dropped after delivery."""
        actions: list[Action] = []
        arrival = _Arrival(peer, handoff, message)
        for ref in refs:
            owner = ref[0]
            entry = self.entries.get(ref) or self.entries.setdefault(ref, _Entry())
            entry.handles += 1
            if owner == self.me or owner in self._lost:
                continue
            if owner == peer:
                entry.holds += 1
            elif not entry.holds:
                if entry.arrivals is None:
                    entry.arrivals = []
                    actions.append(Send(owner, Register(ref)))
                entry.arrivals.append(arrival)
                arrival.missing += 1
        return actions if arrival.missing else self._admit(arrival)

    def receive_new(self, ref: RefId, consume: Callable[[], bool]) -> bool:
        """Do as `receive` does for one ref from its owner, if it is new here and `consume` agrees.

        A user's thread may call this. The last step of `consume` and the counting are one step.
        """
        entry = _Entry()
        entry.handles = entry.holds = 1
        if ref in self.entries or ref[0] in self._lost or not consume():
            return False
        self.entries[ref] = entry
        return True

    def handle(
        self, peer: str, message: Register | Registered | Release | Acknowledge
    ) -> list[Action]:
        if isinstance(message, Acknowledge):
            return self._unpin(peer, message.handoff)
        entry = self.entries.get(message.ref)
        if isinstance(message, Registered):
            assert entry is not None, "an undelivered message keeps its handles"
            entry.holds += message.alive
            return self._end_registration(entry)
        holders = entry.holders if entry else None
        if isinstance(message, Register):
            if holders is not None:
                holders[peer] = holders.get(peer, 0) + 1
            return [Send(peer, Registered(message.ref, alive=holders is not None))]
        if holders is None:
            return []  # it was lost when we sent it, so no hold was counted
        holders[peer] -= message.holds
        if not holders[peer]:
            del holders[peer]
        return self._retire_if_unused(message.ref)

    def lose(self, peer: str) -> list[Action]:
        """Drop the holds and pins of a peer whose link is lost."""
        self._lost.add(peer)
        actions: list[Action] = []
        for ref, entry in list(self.entries.items()):
            if ref[0] == peer:
                entry.holds = 0
                actions += self._end_registration(entry)
            elif entry.holders and entry.holders.pop(peer, 0):
                actions += self._retire_if_unused(ref)
        for receiver, handoff in list(self.pins):
            if receiver == peer:
                actions += self._unpin(peer, handoff)
        return actions

    def _unpin(self, peer: str, handoff: int) -> list[Action]:
        return [action for ref in self.pins.pop((peer, handoff), ()) for action in self.drop(ref)]

    def _end_registration(self, entry: _Entry) -> list[Action]:
        actions: list[Action] = []
        arrivals, entry.arrivals = entry.arrivals, None
        for arrival in arrivals or ():
            arrival.missing -= 1
            if not arrival.missing:
                actions += self._admit(arrival)
        return actions

    def _admit(self, arrival: _Arrival) -> list[Action]:
        actions: list[Action] = [Deliver(arrival.message)]
        if arrival.handoff and arrival.sender not in self._lost:
            actions.append(Send(arrival.sender, Acknowledge(arrival.handoff)))
        return actions

    def _retire_if_unused(self, ref: RefId) -> list[Action]:
        entry = self.entries[ref]
        if entry.handles or entry.holders:
            return []
        del self.entries[ref]
        if entry.holds:
            return [Send(ref[0], Release(ref, entry.holds)), Forget(ref)]
        return [Forget(ref, free=entry.holders is not None)]
