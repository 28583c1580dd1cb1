"""Chooses the member of a pool that gets each call, and holds the calls for which none has room.

1. Only the members in the best state are candidates: up, or else restarting, or else gone. One that
   is paused counts too, so that calls wait for it and do not fail at a dead one.
2. A call goes to the candidate with the fewest of this process's calls. Ties go to each in turn.
3. A member that fails at once is always the least busy. So a failure makes it *rest* while the
   pool sends a round of calls to the others. Each success excuses a failure, since bad requests
   fail on a sound member too.
4. Calls that have to wait take the places that come free in the order in which they were made.
"""

from collections import OrderedDict
from collections.abc import Callable
from typing import Protocol

from actorlite._calls import routing
from actorlite._calls.group_calls import GroupCall
from actorlite._calls.process import Process
from actorlite._calls.submit import Signature
from actorlite._core.future import Future, rely_on_io_thread, settled, this_thread
from actorlite._core.lock import state_lock
from actorlite._errors import ActorDiedError
from actorlite._rpc.dispatch import SHUT_DOWN
from actorlite._rpc.messages import Actor, Ping

UP, RESTARTING, GONE = range(3)  # as `Router.load` gives them

_LONGEST_REST = 32  # rounds
_EXCUSED, _MOST_EXCUSED = 2, 8  # failures: at first, and after many successes
_STALL_SECONDS = 0.25  # until a resting member gets a call that no other takes; it doubles


def empty() -> ActorDiedError:
    return ActorDiedError("The pool is empty, so no member can take this call. Use pool.add().")


class Member:
    """Is one actor or one group, as a pool sees it."""

    def __init__(self, actors: list[Actor], is_group: bool) -> None:
        self.actors = actors
        self.is_group = is_group
        self.has_ended = False  # as the pool's sender knew, since we would find out too late
        self.methods: dict[str, Signature | GroupCall] = {}
        self.calls: set[object] = set()  # the pool's, in flight
        self.pauses = 0
        self.excuses = _EXCUSED
        self.rests_until = 0  # by the number of calls that the pool has sent
        self.is_watched = False  # for the end of its restart
        self._idle: Future[None] = settled(None)

    def load(self, process: Process) -> tuple[int, int]:
        if self.has_ended:
            return GONE, 0
        if not self.is_group:
            return process.router.load(self.actors[0])
        states, calls = zip(*map(process.router.load, self.actors), strict=True)
        return max(states), max(calls)

    def idle(self) -> Future[None]:
        """Return a future for when none of the pool's calls is in flight here."""
        with state_lock:
            if self.calls and self._idle.done:
                self._idle = Future()
            return self._idle

    def end(self, call: object) -> None:
        self.calls.discard(call)
        if not self.calls:
            self._idle.offer(None)


class Waiting(Protocol):
    nbytes: int

    def send_to(self, member: Member) -> None: ...

    def fail(self, error: BaseException) -> None: ...


class Balancer:
    """Is safe on any thread, as `state_lock` guards it and its members."""

    def __init__(self, max_in_flight: int | None) -> None:
        self.members: list[Member] = []
        self.max_in_flight = max_in_flight
        self._sent = 0
        self._waiting = OrderedDict[Waiting, None]()
        self._waiting_bytes = 0
        self._process: Process | None = None  # while calls wait
        self._has_timer = False
        self._stall = _STALL_SECONDS
        self._is_dispatching = False

    def choose(self, process: Process, urgent: bool) -> Member | None:
        """Return the member for a new call, or None if that has to wait."""
        if urgent:
            return self._choose(process, limited=False)
        return None if self._waiting else self._choose(process)

    def hold(self, process: Process, call: Waiting, first: bool = False) -> None:
        """Have a call sent as soon as a member has room."""
        if not first and (refusal := routing.check_room(len(self._waiting), self._waiting_bytes)):
            call.fail(refusal)
            return
        if is_only := self._process is None:
            self._process = process
            process.io.before_close.append(self._on_close)
        self._waiting[call] = None
        self._waiting.move_to_end(call, last=not first)
        self._waiting_bytes += call.nbytes
        if is_only or first:
            rely_on_io_thread()  # to hear of a free place, whatever the caller does next
            self.dispatch()

    def forget(self, call: Waiting) -> None:
        if call in self._waiting:
            del self._waiting[call]
            self._waiting_bytes -= call.nbytes
        if not self._waiting and (process := self._process) is not None:
            self._process = None
            if not process.io.closed:
                process.io.before_close.remove(self._on_close)

    def end(self, member: Member, call: object) -> None:
        """Free a call's place. A thread that is reading messages may do so, and twice."""
        with state_lock:
            member.end(call)
            if (process := self._process) is not None:
                if this_thread.may_block:
                    process.io.call(self.dispatch)
                else:
                    self.dispatch()

    def record(self, member: Member, has_failed: bool) -> None:
        """Note how a member's call has ended."""
        if not has_failed:
            if member.rests_until:
                member.rests_until, self._stall = 0, _STALL_SECONDS
            member.excuses += member.excuses < _MOST_EXCUSED
        elif member.excuses:
            member.excuses -= 1
        else:
            round, now = len(self.members) + 1, self._sent
            rested = max(member.rests_until, now - 1)
            member.rests_until = min(rested + round, now + _LONGEST_REST * round)

    def dispatch(self, waking: bool = False, limited: bool = True) -> None:
        """Send the waiting calls for which there is room. With `waking`, one may end a rest."""
        with state_lock:
            if not self._is_dispatching:  # a call that fails as it is sent comes back here
                try:
                    self._is_dispatching = True
                    self._send_waiting(waking, limited)
                finally:
                    self._is_dispatching = False

    def _send_waiting(self, waking: bool, limited: bool) -> None:
        while (process := self._process) is not None:
            member = self._choose(process, waking, limited) if self.members else None
            if member is None and self.members:
                return
            call, waking = next(iter(self._waiting)), False
            self.forget(call)
            if member is None:
                call.fail(empty())
            else:
                call.send_to(member)

    def _choose(
        self, process: Process, waking: bool = False, limited: bool = True
    ) -> Member | None:
        first = self._sent % len(self.members)
        loads = {each: each.load(process) for each in self.members[first:] + self.members[:first]}
        best, most = min(loads.values())[0], self.max_in_flight if limited else None
        able = [each for each, load in loads.items() if load[0] == best and not each.pauses]
        rested = [each for each in able if waking or each.rests_until <= self._sent] or able
        free = rested if most is None else [each for each in rested if len(each.calls) < most]
        if free:
            self._sent += 1
            return min(free, key=loads.__getitem__)
        for member, (state, _) in loads.items():
            if state == RESTARTING and not member.is_watched:
                self._watch(process, member)
        if len(rested) < len(able) and not self._has_timer:
            self._has_timer, io = True, process.io
            io.call(io.loop.call_later, self._stall, self._on_timer, self._sent)
        return None

    def _watch(self, process: Process, member: Member) -> None:
        def on_answer() -> None:
            member.is_watched = False
            self.dispatch()

        member.is_watched = True
        actor = max(member.actors, key=process.router.load)
        answer = process.router.ask(actor, Ping(process.links.next_id()))
        answer.subscribe(lambda: process.io.call(on_answer))

    def _on_timer(self, sent: int) -> None:
        self._has_timer = False
        if is_stalled := sent == self._sent and bool(self._waiting):
            self._stall *= 2
        self.dispatch(waking=is_stalled)

    def _on_close(self) -> None:
        with state_lock:
            waiting, self._process = list(self._waiting), None
            self._waiting.clear()
            self._waiting_bytes = 0
        for call in waiting:
            error = ActorDiedError(f"{SHUT_DOWN.event} while this call waited in a pool.")
            error._by_shutdown = True
            call.fail(error)


Describe = Callable[[Actor], Signature]


def method_of(member: Member, name: str | None, describe: Describe) -> Signature | GroupCall:
    """Return what calls a member's method. It is kept if it has a name."""
    if (method := member.methods.get(name or "")) is None:
        signatures = [describe(actor) for actor in member.actors]
        method = signatures[0]
        if member.is_group:  # all in one lane, or the ranks could start them in different orders
            method = GroupCall(member.actors, [each.late() for each in signatures])
        if name is not None:
            member.methods[name] = method
    return method
