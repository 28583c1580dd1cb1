"""The driver's charge over the runtime: takes every request about actors' lives, and their ends."""

import asyncio
import itertools
import logging
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

from actorlite._cluster import obituary
from actorlite._cluster.life import Init, Life
from actorlite._cluster.names import Names
from actorlite._cluster.orders import Gang, Order, Reservation
from actorlite._cluster.resources import Share
from actorlite._cluster.scheduler import Scheduler
from actorlite._errors import ActorDiedError, PlacementError
from actorlite._wire import messages
from actorlite._wire.link import Errand, Link
from actorlite._wire.links import Links
from actorlite._wire.messages import Call, Cause, Exited, Message, RefId
from actorlite._wire.pending import Pending, settled

_LOST_LINK = 5.0  # seconds that a process gets to exit, once its link to the driver has closed

log = logging.getLogger("actorlite")


class Supervisor:
    """All of it belongs to the I/O thread. `keep` holds on to the arguments of an __init__."""

    def __init__(self, links: Links, host_timeout: float, keep: Callable[[Link, Call], Init]):
        self.links = links
        self.scheduler = Scheduler(links)
        self.names = Names()
        self.next_number = itertools.count(1).__next__  # of a process
        self.lives: dict[str, Life] = {}  # by each one's first process, and by its current one
        self.on_enrol: Callable[[str], object] = lambda peer: None
        self._host_timeout = host_timeout
        self._keep = keep
        self._orders: dict[RefId, Order] = {}
        self._watchers: dict[str, set[str]] = {}  # of each process that has not exited
        self._ends: dict[str, Cause] = {}  # of each actor that has ended for good
        self._closing = False
        handlers: dict[type, Callable[..., object]] = {
            messages.Spawn: self._on_spawn,
            messages.Reserve: lambda link, reserve: self._take(Reservation(self, link, reserve)),
            messages.Undo: self._on_undo,
            messages.Ready: self._on_ready,
            messages.Stop: self._on_stop,
            messages.Watch: self._on_watch,
            messages.AskHosts: self.answering(self._list_hosts),
            messages.Lookup: self.answering(self._look_up),
            messages.Locate: self.answering(self._locate),
            messages.AwaitEnd: self.answering(self._await_end),
        }
        links.handlers.update(handlers)
        links.on_lost.append(self._on_lost)

    @property
    def peers(self) -> list[str]:
        """The driver, the clients, and each actor's process that has not exited."""
        return [self.links.me, *self._watchers]

    @property
    def orders(self) -> list[Order]:
        return list(self._orders.values())

    async def end_all(self) -> None:
        self._closing = True
        orders = self.orders
        for order in orders:
            order.end(obituary.SHUT_DOWN)
        for order in orders:
            await order.gone

    def end_orders_of(self, peer: str, intent: str) -> list[Pending[None]]:
        orders = [order for order in self._orders.values() if order.owner == peer]
        for order in () if self._closing else orders:
            order.end(intent)
        return [order.gone for order in orders]

    def announce_exit(self, peer: str, cause: Cause, name: str) -> list[Pending[None]]:
        """Tell all who know the process, and end what it had started. Returns those ends."""
        self.links.exited(peer, cause)
        for watcher in self._watchers.pop(peer, ()):
            self.links.to(watcher).send(Exited(peer, cause))
        for watchers in self._watchers.values():
            watchers.discard(peer)
        if (life := self.lives.get(peer)) is not None and peer != life.seat.actor:
            del self.lives[peer]
        return self.end_orders_of(peer, f"ended with {name}, which had spawned it")

    def enrol(self, life: Life | None, peer: str) -> None:
        """A process has come: an actor's, or else a client."""
        self._watchers[peer] = set()
        if life is not None:
            self.lives[peer] = life
        self.on_enrol(peer)

    def strike_off(self, life: Life, cause: Cause) -> None:
        self.names.free(life.gang, life.seat.name)
        if life.seat.actor is not None:
            del self.lives[life.seat.actor]
            self._ends[life.seat.actor] = cause

    def reservation(self, group: RefId, label: str) -> Reservation:
        order = self._orders.get(group)
        if not isinstance(order, Reservation) or order.intent.done:
            raise PlacementError(
                f"{label} cannot be placed: its placement group has been removed. Make a new one."
            )
        return order

    def lineage(self, peer: str | None) -> Iterator[Life]:
        """An actor, and its ancestors."""
        while (life := self.lives.get(peer or "")) is not None:
            yield life
            peer = life.gang.owner

    def shares_above(self, peer: str) -> list[Share]:
        """What they hold, and what their placement groups do."""
        lives = list(self.lineage(peer))
        groups = {life.gang.group for life in lives if life.gang.group is not None}
        shares = [life.share for life in lives if life.share is not None]
        return shares + [share for group in groups for share in group.shares]

    def _on_spawn(self, link: Link, spawn: messages.Spawn) -> None:
        inits, spawn.inits = [self._keep(link, call) for call in spawn.inits], []
        self._take(Gang(self, link, spawn, inits))

    def _take(self, order: Order) -> None:
        async def carry_out() -> None:
            try:
                await order.carry_out()
            finally:
                del self._orders[order.id]
                order.gone.settle(None)

        self._orders[order.id] = order
        if self._closing or self.links.to(order.id[0]).exit is not None:
            order.end(obituary.SHUT_DOWN)
        self.links.io.start(carry_out())

    def _on_undo(self, link: Link, undo: messages.Undo) -> None:
        order = self._orders.get(undo.request)
        if order is None or order.owner is None:
            link.send(messages.Ok(undo.id))
        else:
            order.end("had its spawn cancelled" if isinstance(order, Gang) else "was removed")
            link.confirm(undo.id, order.gone)

    def _on_ready(self, link: Link, ready: messages.Ready) -> None:
        if (life := self.lives.get(link.peer)) is not None:
            if life.gang.spawn.shared and not life.intent.done:
                life.gang.owner = None
            life.on_ready(ready.actor)
        link.send(messages.Ok(ready.id))

    def _on_stop(self, link: Link, stop: messages.Stop) -> None:
        life = self.lives.get(stop.actor)
        if life is not None and stop.grace is None:
            life.end("was killed by al.kill()")
        elif life is not None and stop.grace is not None:
            overdue = f"was stopped, and killed after its grace of {stop.grace:g} s"
            life.end("was stopped by al.stop()", stop.grace, overdue)
            self.links.io.start(self._drain(life, link))
        link.confirm(stop.id, settled(None) if life is None else life.gone)

    async def _drain(self, life: Life, link: Link) -> None:
        stopper = link.peer
        if life.seat.restartable:  # it holds calls until it has our answer to its `Locate`
            await link.ask(messages.Ping(self.links.next_id()), Errand())
        if life.run is not None and not life.run.exited:
            peer = life.run.peer
            callers = (stopper, *{self.links.me, peer, *self._watchers[peer]} - {stopper})
            self.links.to(peer).send(messages.Drain(callers=callers))

    def _on_watch(self, link: Link, watch: messages.Watch) -> None:
        if watch.peer in self._watchers:
            self._watchers[watch.peer].add(link.peer)
        elif (cause := self.links.to(watch.peer).exit) is not None:
            link.send(Exited(watch.peer, cause))

    def _on_lost(self, peer: str) -> None:
        """A lost link is final. It usually means that the process is exiting, so give it time."""
        life = self.lives.get(peer)
        if life is not None and life.run is not None and life.run.peer == peer:
            event = "lost its link to the driver, and was killed"
            self.links.io.loop.call_later(_LOST_LINK, life.fault, life.run, event)

    def answering(
        self, work: Callable[[Link, Any], Coroutine[Any, Any, Message]]
    ) -> Callable[[Link, Any], object]:
        """A handler that answers with what `work` returns, or refuses with what it raises."""

        async def answer(link: Link, request: Any) -> None:
            try:
                link.send(await work(link, request))
            except Exception as error:
                link.refuse(request.id, error)

        return lambda link, request: self.links.io.start(answer(link, request))

    async def _list_hosts(self, link: Link, ask: messages.AskHosts) -> Message:
        await self.scheduler.survey()
        return messages.Hosts(ask.id, self.scheduler.hosts())

    async def _look_up(self, link: Link, lookup: messages.Lookup) -> Message:
        for life in self.lineage(link.peer):
            if life.seat.named and life.seat.name == lookup.name and life.actor is None:
                raise LookupError(
                    f"{lookup.name!r} is still in its __init__, which may be waiting for this "
                    "lookup. Use al.context().handle there, and pass that to its children."
                )
        return messages.Found(lookup.id, await self.names.look_up(lookup.name))

    async def _locate(self, link: Link, locate: messages.Locate) -> Message:
        while (life := self.lives.get(locate.actor)) is not None:
            run = life.run
            takes_calls = life.actor is None or life.intent.done  # even before it is ready
            usable = run is not None and not run.exited and (run.ready or takes_calls)
            if run is not None and usable and run.peer != locate.lost:
                return messages.Spawned(locate.id, [run.peer])
            try:
                # The asker has lost a process that we think is alive. We should soon hear of it.
                async with asyncio.timeout(self._host_timeout + _LOST_LINK if usable else None):
                    await life.changed
            except TimeoutError:
                if run is not None and not run.exited:
                    raise ActorDiedError(f"{run.who} cannot be reached from here.") from None
        return messages.Ended(locate.id, self._end_of(locate.actor))

    async def _await_end(self, link: Link, ask: messages.AwaitEnd) -> Message:
        if (life := self.lives.get(ask.actor)) is not None:
            await life.gone
        return messages.Ended(ask.id, self._end_of(ask.actor))

    def _end_of(self, actor: str) -> Cause:
        return self._ends.get(actor) or Cause(f"The actor {obituary.SHUT_DOWN}", shutdown=True)
