"""Finds the process that a restartable actor has now, and holds calls while it has none."""

from collections.abc import Callable
from functools import partial
from typing import Any

from actorlite._core.future import Future, settled
from actorlite._core.lock import state_lock
from actorlite._errors import (
    QueueFullError,
)
from actorlite._refs.ref import ResultSlot
from actorlite._rpc.dispatch import LinkTable
from actorlite._rpc.link import Link, Request
from actorlite._rpc.messages import Actor, AwaitEnd, Cause, Ended, Locate

# What one process may have waiting on one actor, even if that actor has stopped reading.
MOST_CALLS = 1_000_000
MOST_BYTES = 1 << 30  # of arguments that travel in the messages

_Job = Callable[[Link], object]


def check_room(calls: int, nbytes: int) -> BaseException | None:
    if calls < MOST_CALLS and nbytes < MOST_BYTES:
        return None
    return QueueFullError(
        f"A call was not sent: this process already has {calls:,} calls waiting on that actor, "
        f"with {nbytes:,} bytes unsent. The limits are {MOST_CALLS:,} and {MOST_BYTES:,}. "
        "Await some calls before making more.",
    )


class ActorRoute:
    """Leads to one restartable actor. It is safe on any thread, as `state_lock` guards it all."""

    def __init__(self, links: LinkTable, actor: str) -> None:
        self.link: Link | None = None
        self.end: Cause | None = None  # it has ended for good
        self.held: dict[int, tuple[Request[Any], _Job, int]] = {}
        self._held_bytes = 0
        self._links = links
        self._actor = actor
        self._locating = False

    def submit(self, number: int, request: Request[Any], job: _Job, nbytes: int = 0) -> None:
        """Do `job`, which makes the request, now or when the actor is up. Jobs keep their order."""
        with state_lock:
            if self.link is not None and not self.link.lost and not self.held:
                job(self.link)
                return
            refusal = check_room(len(self.held), self._held_bytes)
            if self.end is None and refusal is None:
                if isinstance(request, ResultSlot):
                    request.carrier = self
                try:
                    self.held[number] = request, job, nbytes
                    self._held_bytes += nbytes
                    self.locate()
                except BaseException:
                    self._links.io.call(self.locate)
                    raise
                return
        if self.end is not None:
            request.lose(self.end)
        elif refusal is not None:
            request.fail(refusal)

    def locate(self) -> None:
        links = self._links
        with state_lock:
            if not self._locating and self.end is None:
                lost = self.link.peer if self.link is not None else None
                answer, unsent = Request[Any](), [None]
                answer.subscribe(partial(self._on_located, answer))
                try:
                    self._locating = True
                    links.to(links.driver).ask(
                        Locate(links.next_id(), self._actor, lost), answer, unsent
                    )
                except BaseException:
                    self._locating = self._locating and not unsent
                    raise

    def cancel(self, number: int) -> Future[Any]:
        with state_lock:
            if number not in self.held:
                return settled(None) if self.link is None else self.link.cancel(number)
            request, _, nbytes = self.held.pop(number)
            self._held_bytes -= nbytes
        request.cancel()
        return settled(None)

    def _on_located(self, answer: Request[Any]) -> None:
        with state_lock:
            held, self.held, self._held_bytes, self._locating = self.held, {}, 0, False
            if answer.error is None and not isinstance(answer.value, Ended):
                self.link = self._links.to(answer.value.peers[0])
                for _, job, _ in held.values():
                    job(self.link)
                return
            if answer.error is None:
                cause = self.end = answer.value.cause
            else:
                unreachable = Cause(str(answer.error).rstrip("."))
                cause = self._links.to(self._links.driver).cause or unreachable
        for request, _, _ in held.values():
            request.lose(cause)


class _End(Request[Ended]):
    __slots__ = ()

    def lose(self, cause: Cause) -> None:
        self.settle(Ended(0, cause))  # the driver has gone, and every actor with it


class Router:
    """Keeps a route for each restartable actor. Threads share it through single operations."""

    def __init__(self, links: LinkTable) -> None:
        self._links = links
        self._routes: dict[str, ActorRoute] = {}
        self._ends: dict[str, Request[Ended]] = {}

    def route(self, actor: str) -> ActorRoute:
        return self._routes.get(actor) or self._routes.setdefault(
            actor, ActorRoute(self._links, actor)
        )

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
            return 2 * route.link.closing, len(route.link.requests)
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
