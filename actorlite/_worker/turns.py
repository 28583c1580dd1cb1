"""Decides the one order in which the ranks of a group in lockstep run. It does no I/O.

Rank 0 is the *leader*. Its `Sequencer` gives out *turns*, and each link delivers them in order. A
rank's `TurnQueue` takes them one at a time, so any two ranks do what they share in the same order.

1. A call gets one verdict, START or SKIP, and all of its ranks get the same.
2. A rank *votes* once on a call: for it when it could run it at once, or else against it. The
   verdict is START when every rank is for it. A rank that has ended counts as for it.
3. The leader's vote alone decides a call that no other rank can be kept from running. The caller
   says so in its ticket, and hands it to the others' sockets first. That saves a round trip.
4. A rank holds back its vote for a call while it has another to start. So a queued call can still
   be cancelled. The leader may decide a run of one caller's quick calls at once, to save messages.
5. Any rank may *propose* the other turns, such as a generator's next steps. They name a total, so
   one that two ranks have proposed has its effect once.
6. When a caller is lost, each rank says which of its calls it has. The others are skipped.
7. When the leader has ended, a rank takes the turns that it has, and then goes on by itself.
"""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from actorlite._errors import CallCancelledError
from actorlite._rpc.messages import Action, Failure, Ticket, Turn, Vote

Key = tuple[str, int]  # a caller, and the number of its ticket

START, SKIP = Action.START, Action.SKIP  # an enum's attributes are slow to look up

ORPHANED = Failure.of(CallCancelledError("The call was not run, as its caller has ended."))


class Order(NamedTuple):
    ranks: Sequence[int]
    turn: Turn


class _Ballot(msgspec.Struct):
    ranks: Sequence[int]
    missing: set[int]
    is_decided: bool = False


class Sequencer:
    """Takes the ranks' votes and proposals, and returns the turns that the leader is to send."""

    def __init__(self, size: int) -> None:
        self._all = range(size)
        self._ballots: dict[Key, _Ballot] = {}  # until every rank has voted
        self._ended: set[int] = set()
        self._last: dict[str, dict[int, int]] = {}  # see `lose_caller`
        self._steps: dict[Key, int] = {}  # given so far, to the streams that the leader has open

    def __len__(self) -> int:
        return len(self._ballots) + len(self._steps)

    def vote(self, vote: Vote) -> list[Order]:
        ticket, objection = vote.ticket, vote.objection
        key, ranks = (vote.caller, ticket.number), ticket.ranks or self._all
        if not ticket.needs_all_votes:
            return [Order(ranks, Turn(SKIP if objection else START, key, 0, objection))]
        if (ballot := self._ballots.get(key)) is None:
            if vote.is_change:
                return []
            ballot = self._ballots[key] = _Ballot(ranks, set(ranks) - self._ended)
        if not vote.is_change:
            ballot.missing.discard(vote.rank)
        return self._count(key, ballot, objection)

    def propose(self, ranks: Sequence[int], turn: Turn) -> list[Order]:
        if turn.action is Action.STEP and turn.key in self._steps:
            if turn.count <= self._steps[turn.key]:
                return []
            self._steps[turn.key] = turn.count
        return [Order(ranks or self._all, turn)]

    def open_stream(self, key: Key) -> None:
        """Drop repeated proposals for a stream. Otherwise n ranks could cost n * n messages."""
        self._steps[key] = 0

    def close_stream(self, key: Key) -> None:
        self._steps.pop(key, None)

    def lose_rank(self, rank: int) -> list[Order]:
        self._ended.add(rank)
        orders = []
        for key, ballot in list(self._ballots.items()):
            ballot.missing.discard(rank)
            orders += self._count(key, ballot, None)
        return orders

    def lose_caller(self, rank: int, caller: str, last: int) -> list[Order]:
        """Note that no call of a caller's after the ticket `last` will reach a rank."""
        self._last.setdefault(caller, {})[rank] = last
        orders = [] if rank else [Order(self._all, Turn(Action.DISOWN, (caller, last)))]
        for key, ballot in list(self._ballots.items()):
            if key[0] == caller:
                orders += self._count(key, ballot, None)
        return orders

    def _count(self, key: Key, ballot: _Ballot, objection: Failure | None) -> list[Order]:
        for rank, last in self._last.get(key[0], {}).items():
            if last < key[1] and rank in ballot.missing:
                ballot.missing.remove(rank)
                objection = objection or ORPHANED
        if not ballot.missing:
            del self._ballots[key]
        if ballot.is_decided or (ballot.missing and objection is None):
            return []
        ballot.is_decided = True
        return [Order(ballot.ranks, Turn(SKIP if objection else START, key, 0, objection))]


class TurnQueue:
    """Takes one rank's calls and turns, and says what it is to do next, and how it is to vote."""

    def __init__(self, rank: int) -> None:
        self.current: Turn | None = None  # nothing else may begin until `end_turn`
        self.is_released = False
        self._rank = rank
        self._turns = deque[Turn]()
        self._starts = 0  # among those and `current`
        self._ready: dict[Key, Ticket] = {}  # the calls that wait for their verdicts
        self._held: dict[Key, Vote] = {}
        self._skipped: dict[Key, Turn] = {}  # before they were ready
        self._declined: set[Key] = set()  # whose SKIP has yet to come
        self._last: dict[str, int] = {}  # of each lost caller's tickets, to reach the leader

    def __len__(self) -> int:
        return len(self._turns) + len(self._ready) + len(self._skipped) + len(self._declined)

    @property
    def has_work(self) -> bool:
        return bool(self._turns or self._held)

    @property
    def awaited(self) -> Key | None:
        """Return the call that must be ready here before anything else can begin."""
        is_next = self._turns and self._turns[0].action is START
        return self._turns[0].key if is_next and self._turns[0].key not in self._ready else None

    def votes_on(self, ticket: Ticket) -> bool:
        """Return whether this rank has a say in a call. If not, it must get ready to run it."""
        return ticket.needs_all_votes or not self._rank

    def receive(self, turn: Turn) -> None:
        # A SKIP can come after the START of its caller's next call, which waits here behind that
        # one. So it goes first, unless it is for a second vote on a call.
        if turn.action is SKIP and all(each.key != turn.key for each in self._turns):
            self._turns.appendleft(turn)
        else:
            self._turns.append(turn)
        self._starts += turn.action is START

    def ready(self, caller: str, ticket: Ticket) -> None:
        """Note that a call could run now. Its verdict will come from `next_turn`."""
        key = caller, ticket.number
        self._ready[key] = ticket
        if self.votes_on(ticket):
            self._held[key] = Vote(caller, ticket, self._rank)
        if key in self._skipped:
            self._turns.appendleft(self._skipped.pop(key))
        elif self._is_disowned(key, ticket):
            self._turns.appendleft(Turn(SKIP, key, 0, ORPHANED))

    def ready_ahead(self, caller: str, ticket: Ticket) -> Vote:
        """Vote at once for a caller's next call, which the leader alone decides."""
        self._ready[caller, ticket.number] = ticket
        return Vote(caller, ticket, self._rank)

    @property
    def is_idle(self) -> bool:
        return not (self.current or self._turns or self._held or self._ready or self.is_released)

    def decline(self, caller: str, ticket: Ticket, why: Failure) -> Vote:
        """Vote against a call that has never been ready, and forget it."""
        if self._skipped.pop(key := (caller, ticket.number), None) is None:
            self._declined.add(key)
        return Vote(caller, ticket, self._rank, why)

    def withdraw(self, key: Key, why: Failure) -> Vote | None:
        """Turn against a call that is ready. It still waits for its verdict, which may be START."""
        if (ticket := self._ready.get(key)) is None:
            return None
        has_voted = self._held.pop(key, None) is None
        if has_voted and not ticket.needs_all_votes:
            return None
        return Vote(key[0], ticket, self._rank, why, is_change=has_voted)

    def next_vote(self) -> Vote | None:
        if self._starts or not self._held:
            return None
        return self._held.pop(next(iter(self._held)))

    def next_turn(self) -> Turn | None:
        """Begin the next turn, if there is one and it can begin. A SKIP needs no `end_turn`."""
        while self.current is None and self._turns:
            turn = self._turns[0]
            action, key = turn.action, turn.key
            if action is START and self._ready.pop(key, None) is None:
                return None
            self._turns.popleft()
            if action is SKIP:
                if self._ready.pop(key, None) is not None:
                    return turn
                if key in self._declined:
                    self._declined.remove(key)
                else:
                    self._skipped[key] = turn
            elif action is Action.DISOWN:
                self._last[key[0]] = key[1]
                orphans = [k for k, ticket in self._ready.items() if self._is_disowned(k, ticket)]
                self._turns.extendleft(Turn(SKIP, k, 0, ORPHANED) for k in orphans)
            else:
                if action is Action.RELEASE:
                    self.is_released = True
                    for table in (self._ready, self._held, self._skipped, self._declined):
                        table.clear()
                self.current = turn
                return turn
        return None

    def end_turn(self) -> None:
        assert self.current is not None
        self._starts -= self.current.action is START
        self.current = None

    def _is_disowned(self, key: Key, ticket: Ticket) -> bool:
        return key[1] > self._last.get(key[0], key[1]) and not ticket.needs_all_votes
