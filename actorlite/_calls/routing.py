"""Finds the process that a restartable actor has now, and holds calls while it has none."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

from actorlite._core.future import Future, settled
from actorlite._core.lock import state_lock
from actorlite._errors import (
    QueueFullError,
)
from actorlite._refs.ref import ResultSlot
from actorlite._rpc.dispatch import MOST_REMEMBERED, LinkTable
from actorlite._rpc.link import BestEffortRequest, Link, Request
from actorlite._rpc.messages import Actor, AwaitEnd, Cause, Ended, Locate, LocateRanks

# What one process may have waiting on one actor, even if that actor has stopped reading.
MOST_CALLS = 1_000_000
MOST_BYTES = 1 << 30  # of arguments that travel in the messages

T = TypeVar("T")
_Job = Callable[[Link], object]


def check_room(calls: int, nbytes: int) -> BaseException | None:
    if calls < MOST_CALLS and nbytes < MOST_BYTES:
        return None
    return QueueFullError(
        f"A call was not sent: this process already has {calls:,} calls waiting on that actor, "
        f"with {nbytes:,} bytes unsent. The limits are {MOST_CALLS:,} and {MOST_BYTES:,}. "
        "Await some calls before making more.",
    )


class _Held(NamedTuple):
    request: Request[Any]
    job: _Job
    nbytes: int
    instead: _Job | None  # is done in the job's place, if that is given up


class ActorRoute:
    """Leads to one restartable actor. It is safe on any thread, as `state_lock` guards it all."""

    def __init__(self, links: LinkTable, actor: str) -> None:
        self.actor = actor
        self.link: Link | None = None
        self.end: Cause | None = None  # it has ended for good
        self.held: dict[int, _Held] = {}
        self.awaits_group = False  # it holds every job until its `GroupRoute` has an answer
        self._held_bytes = 0
        self._links = links
        self._locating = False

    @property
    def is_up(self) -> bool:
        return self.link is not None and not (self.link.lost or self.held or self.awaits_group)

    @property
    def is_of_use(self) -> bool:
        is_busy = self.held or self.awaits_group or self._locating
        return bool(is_busy or (self.end is None and not (self.link and self.link.lost)))

    def submit(
        self,
        number: int,
        request: Request[Any],
        job: _Job,
        nbytes: int = 0,
        instead: _Job | None = None,
    ) -> None:
        """Do `job`, which makes the request, now or when the actor is up. Jobs keep their order."""
        with state_lock:
            if self.link is not None and self.is_up:
                job(self.link)
                return
            refusal = check_room(len(self.held), self._held_bytes)
            if self.end is None and refusal is None:
                if isinstance(request, ResultSlot):
                    request.carrier = self
                try:
                    self.held[number] = _Held(request, job, nbytes, instead)
                    self._held_bytes += nbytes
                    self.locate()
                except BaseException:
                    self._links.io.call(self.locate)
                    raise
                return
            if self.end is None:
                self._hold_instead(number, instead)
        if self.end is not None:
            request.lose(self.end)
        elif refusal is not None:
            request.fail(refusal)

    def locate(self) -> None:
        links = self._links
        with state_lock:
            if not (self._locating or self.awaits_group) and self.end is None:
                lost = self.link.peer if self.link is not None else None
                answer, unsent = Request[Any](), [None]
                answer.subscribe(partial(self._on_located, answer))
                try:
                    self._locating = True
                    links.to(links.driver).ask(
                        Locate(links.next_id(), self.actor, lost), answer, unsent
                    )
                except BaseException:
                    self._locating = self._locating and not unsent
                    raise

    def cancel(self, number: int) -> Future[Any]:
        with state_lock:
            if number not in self.held:
                return settled(None) if self.link is None else self.link.cancel(number)
            request, _, nbytes, instead = self.held[number]
            self._held_bytes -= nbytes
            self._hold_instead(number, instead)
        if not request.done:
            request.cancel(settled(None))
        return settled(None)

    def lead_to(self, peer: str) -> None:
        """Send the jobs that are held, and those to come, to this process."""
        held, self.held, self._held_bytes = self.held, {}, 0
        self.link = self._links.to(peer)
        for each in held.values():
            each.job(self.link)

    def _hold_instead(self, number: int, job: _Job | None) -> None:
        if job is None:
            self.held.pop(number, None)
        else:
            self.held[number] = _Held(BestEffortRequest(), job, 0, job)
            self.held[number].request.settle(None)

    def _on_located(self, answer: Request[Any]) -> None:
        with state_lock:
            self._locating = False
            if answer.error is None and not isinstance(answer.value, Ended):
                if not self.awaits_group:
                    self.lead_to(answer.value.peers[0])
                return
            held, self.held, self._held_bytes = self.held, {}, 0
            if answer.error is None:
                cause = self.end = answer.value.cause
            else:
                unreachable = Cause(str(answer.error).rstrip("."))
                cause = self._links.to(self._links.driver).cause or unreachable
                for number, each in held.items():
                    self._hold_instead(number, each.instead)
        for each in held.values():
            if not each.request.done:
                each.request.lose(cause)


class GroupRoute:
    """Keeps a call from being split between the old and the new processes of a restarted group.

    A caller can hear of one rank's death before the others have been killed. So once one route is
    in doubt, all hold their calls until the driver has said where the whole group is.
    """

    def __init__(self, links: LinkTable) -> None:
        self._links = links
        self._peers: dict[int, str] = {}  # by rank, as the driver has last said
        self._waiting: dict[int, ActorRoute] = {}

    @property
    def is_of_use(self) -> bool:
        links = map(self._links.by_peer.get, self._peers.values())
        return bool(self._waiting) or any(link and not link.lost for link in links)

    def check(self, routes: dict[int, ActorRoute]) -> None:
        """Prepare these ranks' routes for one call. The caller holds `state_lock`."""
        for rank, route in routes.items():
            is_known = route.link is not None and route.link.peer == self._peers.get(rank)
            if route.end is None and not (is_known and route.is_up):
                break
        else:
            return
        if not self._waiting:
            self._links.io.call(self._locate)
        self._waiting |= routes
        for route in routes.values():
            route.awaits_group = True

    def _locate(self) -> None:
        links, answer = self._links, Request[Any]()
        with state_lock:
            actors, lost = [route.actor for route in self._waiting.values()], self._lost()
        answer.subscribe(partial(self._on_located, answer, lost))
        links.to(links.driver).ask(LocateRanks(links.next_id(), actors, lost), answer)

    def _lost(self) -> list[str]:
        links = (route.link for route in self._waiting.values())
        return [link.peer for link in links if link is not None and link.lost]

    def _on_located(self, answer: Request[Any], lost: list[str]) -> None:
        with state_lock:
            self._peers = {} if answer.error else answer.value.peers
            if not set(self._peers.values()).isdisjoint(set(self._lost()) - set(lost)):
                self._links.io.call(self._locate)  # a rank has died since we asked
                return
            waiting, self._waiting = self._waiting, {}
            for rank, route in waiting.items():
                route.awaits_group = False
                if rank in self._peers:
                    route.lead_to(self._peers[rank])
                else:
                    route.locate()


class _End(Request[Ended]):
    __slots__ = ()

    def lose(self, cause: Cause) -> None:
        self.settle(Ended(0, cause))  # the driver has gone, and every actor with it


class Router:
    """Keeps a route for each restartable actor. Threads share it through single operations."""

    def __init__(self, links: LinkTable) -> None:
        self._links = links
        self._routes: dict[str, ActorRoute] = {}
        self._groups: dict[str, GroupRoute] = {}
        self._ends: dict[str, Request[Ended]] = {}
        self._exits = 0
        links.on_exit.append(self._on_exit)

    def _on_exit(self, peer: str) -> None:
        """Now and then, drop what the driver can tell us again, so that deaths leave nothing."""
        self._exits += 1
        if not self._exits % MOST_REMEMBERED:
            with state_lock:
                _drop_from(self._routes, lambda route: not route.is_of_use)
                _drop_from(self._groups, lambda group: not group.is_of_use)
                _drop_from(self._ends, lambda end: end.done)

    def route(self, actor: str) -> ActorRoute:
        return self._routes.get(actor) or self._routes.setdefault(
            actor, ActorRoute(self._links, actor)
        )

    def group_route(self, group: str) -> GroupRoute:
        return self._groups.get(group) or self._groups.setdefault(group, GroupRoute(self._links))

    def ask(self, actor: Actor, message: Any) -> Request[Any]:
        """Send a request to an actor, after the calls made so far."""
        request = Request[Any]()
        self.with_link(actor, lambda link: link.ask(message, request), request)
        return request

    def with_link(self, actor: Actor, job: _Job, request: Request[Any] | None = None) -> None:
        if actor.restartable:
            self.route(actor.peer).submit(self._links.next_id(), request or Request(), job)
        else:
            job(self._links.to(actor.peer))

    def load(self, actor: Actor) -> tuple[int, int]:
        """Return its state (0 up, 1 restarting, 2 gone) and our calls in flight, for sorting."""
        if not actor.restartable:
            link = self._links.to(actor.peer)
            return 2 * link.closing, len(link.requests)
        route = self.route(actor.peer)
        if route.link is not None and not route.link.lost:
            return 2 * route.link.closing, len(route.link.requests) + len(route.held)
        route.locate()
        return (2 if route.end else int(route.link is not None)), len(route.held)

    def has_ended(self, actor: Actor) -> bool:
        """Return whether this process already knows that it will take no more calls."""
        if actor.restartable:
            return self.route(actor.peer).end is not None
        link = self._links.by_peer.get(actor.peer)
        return link is not None and link.closing

    def end_of(self, actor: str) -> Request[Ended]:
        """Return the request for its end. Watchers share one, so giving up leaves nothing."""
        links, mine = self._links, _End()
        if (request := self._ends.setdefault(actor, mine)) is mine:
            links.to(links.driver).ask(AwaitEnd(links.next_id(), actor), mine)
        return request


def _drop_from(table: dict[str, T], is_spent: Callable[[T], bool]) -> None:
    for key in [key for key, value in table.copy().items() if is_spent(value)]:
        del table[key]
