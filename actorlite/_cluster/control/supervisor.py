"""One actor in the driver's eyes, from its share until its last process is gone."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Coroutine, Iterator, Sequence
from typing import Any

import msgspec

from actorlite._cluster import exit_report
from actorlite._cluster.control.scheduler import CalledOff, Scheduler
from actorlite._cluster.placement import packing
from actorlite._cluster.placement.planner import Claim
from actorlite._cluster.placement.resources import Need, ResourcePool, Share
from actorlite._core.future import Future, settled, wait_first
from actorlite._errors import (
    ActorDiedError,
    ActorliteError,
    MethodRaised,
    PlacementError,
)
from actorlite._rpc import messages
from actorlite._rpc.dispatch import LinkTable
from actorlite._rpc.link import BestEffortRequest, Link
from actorlite._rpc.messages import (
    Actor,
    Assignment,
    Bundle,
    Call,
    Cause,
    Exited,
    Failure,
    Launched,
    Message,
    Rank,
    RefId,
    Reserve,
    Spawn,
)

SHUTDOWN_GRACE = 1.0  # seconds for an actor's __aexit__ and atexit hooks when the runtime ends
FIRST_PAUSE, LONGEST_PAUSE = 0.1, 10.0  # before a restart; it doubles while crashes come quickly

log = logging.getLogger("actorlite")

Init = Callable[[str], Future[Any]]  # calls __init__ in a new process, with the first arguments


class Incarnation:
    """One process of an actor."""

    def __init__(self, agent: Link, launched: Launched, who: str) -> None:
        self.agent = agent
        self.peer = launched.peer
        self.pid = launched.pid
        self.who = who
        self.ready = False
        self.exited = False
        self.fault: Cause | None = None  # why we killed it, though it may be restarted


class ActorRecord:
    """All of it belongs to the I/O thread."""

    def __init__(
        self, supervisor: Supervisor, gang: Gang, assignment: Assignment, share: Share
    ) -> None:
        self.gang = gang
        self.assignment = assignment
        self.share: Share | None = share
        self.run: Incarnation | None = None
        self.actor: Actor | None = None  # once it has said that it is ready
        self.stop_reason = Future[str]()  # why we are ending it
        self.doomed = False  # it has crashed, or will, and is not to be restarted
        self.changed = Future[None]()  # replaced each time that it is ready, or ends for good
        self.gone = Future[Cause]()
        self._supervisor = supervisor
        self._links = supervisor.links

    async def launch(self) -> Incarnation:
        assert self.share is not None
        links, assignment = self._links, self.assignment
        agent = self._supervisor.scheduler.agents.get(assignment.host)
        if agent is None:
            raise ActorDiedError(
                f"{assignment.name} cannot be started: host {assignment.host} has been lost."
            )
        number, spec = self._supervisor.next_number(), self.gang.spawn.spec
        request = agent.ask(messages.Launch(links.next_id(), number, spec, assignment))
        await request
        launched: Launched = request.result()
        self.run = Incarnation(
            agent, launched, f"{assignment.name} (pid {launched.pid} on {assignment.host})"
        )
        self.assignment = msgspec.structs.replace(
            assignment, actor=assignment.actor or launched.peer
        )
        self._supervisor.enrol(self, launched.peer)
        if launched.binding:
            log.debug("%s: %s", self.run.who, launched.binding)
        if self.stop_reason.done:
            self.kill()
        return self.run

    async def live(self) -> None:
        """After the first launch, whether or not that worked."""
        cause, pause = Cause(f"{self.assignment.name} never started"), 0.0
        clock = self._links.io.loop.time
        try:
            while self.run is not None and not self.run.exited:
                run, began = self.run, clock()
                cause, again = await self._outlast(run)
                if again:
                    pause = 0 if run.ready and clock() - began > LONGEST_PAUSE else pause
                    log.warning("%s. Restarting it.", cause.event)
                    cause = await self._restart(pause) or cause
                    pause = min(max(2 * pause, FIRST_PAUSE), LONGEST_PAUSE)
        finally:
            self._release()
            self._supervisor.strike_off(self, cause)
            self.gone.settle(cause)
            self._signal()

    def on_ready(self, actor: Actor) -> None:
        assert self.run is not None
        self.actor, self.run.ready = actor, True
        self._signal()

    def end(self, stop_reason: str, grace: float = 0, overdue: str | None = None) -> None:
        """Kill it, after `grace` seconds if it is still there. The first reason given stands."""
        if not self.stop_reason.done:
            self.stop_reason.settle(stop_reason)
            self._signal()
        if grace and not self.gone.done:
            timer = self._links.io.loop.call_later(grace, self.kill, overdue)
            self.gone.subscribe(timer.cancel)
        else:
            self.kill(overdue)

    def shut_down(self, stop_reason: str) -> None:
        if self.run is not None:
            self._links.to(self.run.peer).send(messages.Drain(cancel=True))
        self.end(stop_reason, SHUTDOWN_GRACE)

    def kill(self, stop_reason: str | None = None) -> None:
        if self.run is not None and not self.run.exited:
            if stop_reason is not None:
                self.stop_reason.value = stop_reason
            self.run.agent.send(messages.Kill(self.run.peer))

    def fault(self, run: Incarnation, event: str, details: str = "") -> None:
        """Kill a process that is of no use. That counts as a crash."""
        if not run.exited and not self.stop_reason.done:
            run.fault = Cause(event, details)
            self.kill()

    async def _outlast(self, run: Incarnation) -> tuple[Cause, bool]:
        """Until nothing of this process is left. Also returns whether to restart."""
        links, supervisor = self._links, self._supervisor
        exit = run.agent.ask(messages.AwaitExit(links.next_id(), run.peer))
        await exit
        run.exited = True
        if exit.error is not None:
            facts = Cause(f"was lost with its host: {run.agent.reason}")
        else:
            facts = run.fault or exit.value.cause
        stop_reason, restarts = (
            self.stop_reason.value if self.stop_reason.done else None,
            self.assignment.restarts,
        )
        again = stop_reason is None and self.actor is not None and not self.doomed
        again &= restarts < self.gang.spawn.max_restarts
        self.doomed = not again
        cause = exit_report.describe(run.who, facts, stop_reason, restarts, again)
        orphans = supervisor.announce_exit(run.peer, cause, self.assignment.name)
        await run.agent.ask(messages.Reap(links.next_id(), run.peer), BestEffortRequest())
        for orphan in orphans:
            await orphan
        return cause, again

    async def _restart(self, pause: float) -> Cause | None:
        """Start a new process, or return why the actor has ended instead."""
        assert self.share is not None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(pause):
                await self.stop_reason
        self.assignment = msgspec.structs.replace(
            self.assignment, restarts=self.assignment.restarts + 1
        )
        try:
            if self.stop_reason.done:
                raise CalledOff
            if not self._supervisor.scheduler.still_has(self.share):
                self._release()
                (self.share,) = await self.gang.place(1, self.stop_reason, moving=True)
                self.assignment = self.gang.reassign(self.assignment, self.share)
            run = await self.launch()
        except CalledOff:
            text = f"{self.assignment.name} {self.stop_reason.value} while it was being restarted"
            return Cause(text, shutdown=self.stop_reason.value == exit_report.SHUT_DOWN)
        except ActorliteError as error:
            return Cause(
                f"{self.assignment.name} has crashed, and cannot be restarted", f"\n{error}"
            )
        inits, rank = self.gang.inits, self.assignment.rank
        outcome = inits[rank.rank if rank and len(inits) > 1 else 0](run.peer)
        outcome.subscribe(lambda: self._check_init(run, outcome.error))
        return None

    def _check_init(self, run: Incarnation, failure: BaseException | None) -> None:
        if isinstance(failure, MethodRaised):
            self.doomed = failure.kind == "ObjectLostError"  # its arguments will not come back
            self.fault(run, "failed in __init__ after a restart", f"\n{failure.traceback}")

    def _release(self) -> None:
        share, self.share = self.share, None
        if share is not None:
            self._supervisor.scheduler.release([share])

    def _signal(self) -> None:
        changed, self.changed = self.changed, Future()
        changed.settle(None)


class Order:
    """All of it belongs to the I/O thread."""

    def __init__(self, supervisor: Supervisor, link: Link, number: int) -> None:
        self.id = (link.peer, number)
        self.owner: str | None = link.peer  # None once it belongs to the runtime
        self.stop_reason = Future[str]()  # why it is ending
        self.gone = Future[None]()
        self._supervisor = supervisor
        self._link = link

    async def carry_out(self) -> None:
        """Answer the request, and return when nothing of the order is left."""
        raise NotImplementedError

    def end(self, stop_reason: str) -> None:
        if not self.stop_reason.done:
            self.stop_reason.settle(stop_reason)


class Reservation(Order):
    """A placement group."""

    def __init__(self, supervisor: Supervisor, link: Link, reserve: Reserve) -> None:
        super().__init__(supervisor, link, reserve.id)
        self.pools: dict[ResourcePool, int] = {}  # with the index of each bundle
        self.bundles: list[Bundle] = []
        self.shares: list[Share] = []
        self.gangs: set[Gang] = set()
        self._reserve = reserve

    async def carry_out(self) -> None:
        reserve, scheduler = self._reserve, self._supervisor.scheduler
        needs = [Need.of(*bundle) for bundle in reserve.bundles]
        claim = Claim("A placement group", needs, packing.BY_NAME[reserve.strategy])
        claim.permanent = self._supervisor.shares_above(self.id[0])
        try:
            shares = self.shares = await scheduler.place(claim, reserve.timeout, self.stop_reason)
        except CalledOff:
            self._link.refuse(
                reserve.id, PlacementError(f"A placement group {self.stop_reason.value}.")
            )
            return
        except Exception as error:
            self._link.refuse(reserve.id, error)
            return
        for index, share in enumerate(shares):
            self.pools[share.as_pool()] = index
            self.bundles.append(Bundle(index, share.pool.host, share.gpus, self.id))
        self._link.send(messages.Reserved(reserve.id, self.bundles))
        await self.stop_reason
        stop_reason, gangs = self.stop_reason.value, list(self.gangs)
        for gang in gangs:
            gang.end(
                stop_reason
                if stop_reason in exit_report.ORDERLY
                else "ended with its placement group"
            )
        for gang in gangs:
            await gang.gone
        scheduler.release(shares)


class Gang(Order):
    """One actor, or the ranks of a group: they are placed and started together, or not at all."""

    def __init__(self, supervisor: Supervisor, link: Link, spawn: Spawn, inits: list[Init]):
        super().__init__(supervisor, link, spawn.id)
        self.spawn = spawn
        self.inits = inits
        self.records: list[ActorRecord] = []
        self.launched = Future[None]()  # well or badly
        self.group: Reservation | None = None
        self._port: tuple[Link, int] | None = None

    @property
    def names(self) -> list[str]:
        spawn = self.spawn
        name = spawn.name or spawn.title
        return [name] if spawn.size is None else [f"{name}[{n}]" for n in range(spawn.size)]

    async def carry_out(self) -> None:
        spawn, names = self.spawn, self._supervisor.names
        refusal = None
        try:
            if actor := await names.claim(self):
                self._link.send(messages.Found(spawn.id, actor))
            else:
                self._link.send(messages.Spawned(spawn.id, await self._start()))
        except Exception as error:
            if isinstance(error, CalledOff):
                error = ActorDiedError(
                    f"{spawn.title} {self.stop_reason.value} before it was started."
                )
            refusal = messages.Refused(spawn.id, Failure.of(error))
            self.end("ended because another rank could not be started")
        self.launched.settle(None)
        for record in self.records:
            await record.gone
        self._let_go()
        if refusal is not None:  # only now, so that its shares are free when the error is raised
            self._link.send(refusal)

    def end(self, stop_reason: str) -> None:
        super().end(stop_reason)
        for record in self.records:
            record.shut_down(stop_reason) if stop_reason in exit_report.ORDERLY else record.end(
                stop_reason
            )

    async def place(self, count: int, called_off: Future[str], moving: bool = False) -> list[Share]:
        spawn, where, scheduler = self.spawn, self.spawn.where, self._supervisor.scheduler
        label = spawn.name or spawn.title
        label = label if count == 1 else f"A group of {count:,} {label}"
        claim = Claim(label, [Need.of(spawn.cpus, spawn.gpus)] * count, packing.actors)
        claim.host = where.host and scheduler.find_host(where.host)
        claim.permanent = () if spawn.shared else self._supervisor.shares_above(self.id[0])
        if where.group is not None:
            group = self.group = self._supervisor.reservation(where.group, label)
            group.gangs.add(self)
            claim.bundles = pools = list(group.pools)
            claim.in_order = spawn.size is not None and not where.inherited
            if where.bundles is not None:
                claim.bundles = [pools[index] for index in where.bundles]
                if count > 1 and len(where.bundles) > 1:
                    claim.strategy = packing.one_each
                else:
                    claim.bundles = list(dict.fromkeys(claim.bundles))
        if not spawn.spec.mask_gpus:
            await scheduler.survey()
        # The other bundles are most likely held for good, by the other ranks.
        timeout = 0 if moving and where.group is not None else where.timeout
        try:
            return await scheduler.place(claim, timeout, called_off)
        except PlacementError as error:
            if not where.inherited:
                raise
            hint = "It inherits its spawner's placement group; placement=None opts out."
            raise type(error)(f"{error} {hint}") from None

    def reassign(self, assignment: Assignment, share: Share) -> Assignment:
        bundle = None if self.group is None else self.group.pools[share.pool]
        return msgspec.structs.replace(
            assignment, host=share.pool.host, gpus=share.gpus, bundle=bundle
        )

    async def _start(self) -> list[str]:
        spawn, io = self.spawn, self._supervisor.links.io
        shares = await self.place(spawn.size or 1, self.stop_reason)
        try:
            ranks = await self._ranks(shares)
            if self.stop_reason.done:
                raise CalledOff
        except BaseException:
            self._supervisor.scheduler.release(shares)
            raise
        for name, share, rank in zip(self.names, shares, ranks, strict=True):
            assignment = Assignment(
                actor=None,
                name=name,
                host="",
                cpus=spawn.cpus,
                gpu_share=spawn.gpus,
                gpus=[],
                rank=rank,
                bundles=[] if self.group is None else self.group.bundles,
                bundle=None,
                restarts=0,
                restartable=spawn.max_restarts > 0,
                named=spawn.name is not None,
            )
            self.records.append(
                ActorRecord(self._supervisor, self, self.reassign(assignment, share), share)
            )
        launches = [io.start(record.launch()) for record in self.records]
        await asyncio.gather(*launches, return_exceptions=True)
        for record in self.records:
            io.start(record.live())
        return [launch.result().peer for launch in launches]

    async def _ranks(self, shares: Sequence[Share]) -> Sequence[Rank | None]:
        if self.spawn.size is None:
            return [None]
        hosts = [share.pool.host for share in shares]
        agent = self._supervisor.scheduler.agents.get(hosts[0])
        if agent is None:
            raise ActorDiedError(f"A group cannot be started: host {hosts[0]} has been lost.")
        request = agent.ask(messages.HoldPort(self._supervisor.links.next_id()))
        await request
        held: messages.PortHeld = request.result()
        self._port = agent, held.id
        sizes, seen, ranks = Counter(hosts), Counter[str](), []
        for rank, host in enumerate(hosts):
            ranks.append(Rank(rank, len(hosts), seen[host], sizes[host], held.address))
            seen[host] += 1
        return ranks

    def _let_go(self) -> None:
        self._supervisor.names.free(self)
        self.records, self.inits = [], []  # the first arguments go now, without the cycle collector
        if self._port is not None:
            self._port[0].send(messages.FreePort(self._port[1]))
        if self.group is not None:
            self.group.gangs.discard(self)


class Names:
    """A name is taken from its spawn until its actor is gone. Belongs to the I/O thread."""

    def __init__(self) -> None:
        self._holders: dict[str, tuple[Gang, int]] = {}  # and the rank

    async def claim(self, gang: Gang) -> Actor | None:
        """Take the gang's names; or, for `get_or_spawn`, return the actor that has its name."""
        if gang.spawn.name is None:
            return None
        while taken := next((name for name in gang.names if name in self._holders), None):
            holder, rank = self._holders[taken]
            if gang.stop_reason.done:
                raise CalledOff
            if not gang.spawn.shared and not _is_ending(holder, rank):
                raise ValueError(
                    f"There is already an actor named {taken!r}. Stop it, choose another name, or "
                    "use get_or_spawn()."
                )
            if actor := _actor(holder, rank):
                return actor
            await wait_first(_next_change(holder, rank), gang.stop_reason)
        self._holders.update({name: (gang, rank) for rank, name in enumerate(gang.names)})
        return None

    def free(self, gang: Gang, only: str | None = None) -> None:
        for name in gang.names if only is None else [only]:
            if self._holders.get(name, (None,))[0] is gang:
                del self._holders[name]

    async def look_up(self, name: str) -> Actor:
        """One that is still starting is waited for."""
        while name in self._holders and not _is_ending(*self._holders[name]):
            if actor := _actor(*self._holders[name]):
                return actor
            await _next_change(*self._holders[name])
        import difflib

        others = [other for other in self._holders if other != name]
        close = difflib.get_close_matches(name, others, 1)
        close += [
            other for other in others if other.lower() in (name.lower(), f"{name.lower()}[0]")
        ]
        hint = f"Did you mean {close[-1]!r}?" if close else "Spawn one with al.options(name=...)."
        raise LookupError(f"There is no actor named {name!r}. {hint}")


def _is_ending(gang: Gang, rank: int) -> bool:
    record = gang.records[rank] if gang.records else None
    return gang.stop_reason.done or (
        record is not None and (record.stop_reason.done or record.doomed)
    )


def _actor(gang: Gang, rank: int) -> Actor | None:
    return gang.records[rank].actor if gang.records and not _is_ending(gang, rank) else None


def _next_change(gang: Gang, rank: int) -> Future[None]:
    if not gang.launched.done:
        return gang.launched
    return gang.records[rank].changed if gang.records else gang.gone


_LOST_LINK = 5.0  # seconds that a process gets to exit, once its link to the driver has closed


class Supervisor:
    """All of it belongs to the I/O thread. `keep` holds on to the arguments of an __init__."""

    def __init__(self, links: LinkTable, host_timeout: float, keep: Callable[[Link, Call], Init]):
        self.links = links
        self.scheduler = Scheduler(links)
        self.names = Names()
        self.next_number = itertools.count(1).__next__  # of a process
        self.records: dict[
            str, ActorRecord
        ] = {}  # by each one's first process, and by its current one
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
            order.end(exit_report.SHUT_DOWN)
        for order in orders:
            await order.gone

    def end_orders_of(self, peer: str, stop_reason: str) -> list[Future[None]]:
        orders = [order for order in self._orders.values() if order.owner == peer]
        for order in () if self._closing else orders:
            order.end(stop_reason)
        return [order.gone for order in orders]

    def announce_exit(self, peer: str, cause: Cause, name: str) -> list[Future[None]]:
        """Tell all who know the process, and end what it had started. Returns those ends."""
        self.links.exited(peer, cause)
        for watcher in self._watchers.pop(peer, ()):
            self.links.to(watcher).send(Exited(peer, cause))
        for watchers in self._watchers.values():
            watchers.discard(peer)
        if (record := self.records.get(peer)) is not None and peer != record.assignment.actor:
            del self.records[peer]
        return self.end_orders_of(peer, f"ended with {name}, which had spawned it")

    def enrol(self, record: ActorRecord | None, peer: str) -> None:
        """A process has come: an actor's, or else a client."""
        self._watchers[peer] = set()
        if record is not None:
            self.records[peer] = record
        self.on_enrol(peer)

    def strike_off(self, record: ActorRecord, cause: Cause) -> None:
        self.names.free(record.gang, record.assignment.name)
        if record.assignment.actor is not None:
            del self.records[record.assignment.actor]
            self._ends[record.assignment.actor] = cause

    def reservation(self, group: RefId, label: str) -> Reservation:
        order = self._orders.get(group)
        if not isinstance(order, Reservation) or order.stop_reason.done:
            raise PlacementError(
                f"{label} cannot be placed: its placement group has been removed. Make a new one."
            )
        return order

    def lineage(self, peer: str | None) -> Iterator[ActorRecord]:
        """An actor, and its ancestors."""
        while (record := self.records.get(peer or "")) is not None:
            yield record
            peer = record.gang.owner

    def shares_above(self, peer: str) -> list[Share]:
        """What they hold, and what their placement groups do."""
        records = list(self.lineage(peer))
        groups = {record.gang.group for record in records if record.gang.group is not None}
        shares = [record.share for record in records if record.share is not None]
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
            order.end(exit_report.SHUT_DOWN)
        self.links.io.start(carry_out())

    def _on_undo(self, link: Link, undo: messages.Undo) -> None:
        order = self._orders.get(undo.request)
        if order is None or order.owner is None:
            link.send(messages.Ok(undo.id))
        else:
            order.end("had its spawn cancelled" if isinstance(order, Gang) else "was removed")
            link.confirm(undo.id, order.gone)

    def _on_ready(self, link: Link, ready: messages.Ready) -> None:
        if (record := self.records.get(link.peer)) is not None:
            if record.gang.spawn.shared and not record.stop_reason.done:
                record.gang.owner = None
            record.on_ready(ready.actor)
        link.send(messages.Ok(ready.id))

    def _on_stop(self, link: Link, stop: messages.Stop) -> None:
        record = self.records.get(stop.actor)
        if record is not None and stop.grace is None:
            record.end("was killed by al.kill()")
        elif record is not None and stop.grace is not None:
            overdue = f"was stopped, and killed after its grace of {stop.grace:g} s"
            record.end("was stopped by al.stop()", stop.grace, overdue)
            self.links.io.start(self._drain(record, link))
        link.confirm(stop.id, settled(None) if record is None else record.gone)

    async def _drain(self, record: ActorRecord, link: Link) -> None:
        stopper = link.peer
        if record.assignment.restartable:  # it holds calls until it has our answer to its `Locate`
            await link.ask(messages.Ping(self.links.next_id()), BestEffortRequest())
        if record.run is not None and not record.run.exited:
            peer = record.run.peer
            callers = (stopper, *{self.links.me, peer, *self._watchers[peer]} - {stopper})
            self.links.to(peer).send(messages.Drain(callers=callers))

    def _on_watch(self, link: Link, watch: messages.Watch) -> None:
        if watch.peer in self._watchers:
            self._watchers[watch.peer].add(link.peer)
        elif (cause := self.links.to(watch.peer).exit) is not None:
            link.send(Exited(watch.peer, cause))

    def _on_lost(self, peer: str) -> None:
        """A lost link is final. It usually means that the process is exiting, so give it time."""
        record = self.records.get(peer)
        if record is not None and record.run is not None and record.run.peer == peer:
            event = "lost its link to the driver, and was killed"
            self.links.io.loop.call_later(_LOST_LINK, record.fault, record.run, event)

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
        for record in self.lineage(link.peer):
            if (
                record.assignment.named
                and record.assignment.name == lookup.name
                and record.actor is None
            ):
                raise LookupError(
                    f"{lookup.name!r} is still in its __init__, which may be waiting for this "
                    "lookup. Use al.context().handle there, and pass that to its children."
                )
        return messages.Found(lookup.id, await self.names.look_up(lookup.name))

    async def _locate(self, link: Link, locate: messages.Locate) -> Message:
        while (record := self.records.get(locate.actor)) is not None:
            run = record.run
            takes_calls = record.actor is None or record.stop_reason.done  # even before it is ready
            usable = run is not None and not run.exited and (run.ready or takes_calls)
            if run is not None and usable and run.peer != locate.lost:
                return messages.Spawned(locate.id, [run.peer])
            try:
                # The asker has lost a process that we think is alive. We should soon hear of it.
                async with asyncio.timeout(self._host_timeout + _LOST_LINK if usable else None):
                    await record.changed
            except TimeoutError:
                if run is not None and not run.exited:
                    raise ActorDiedError(f"{run.who} cannot be reached from here.") from None
        return messages.Ended(locate.id, self._end_of(locate.actor))

    async def _await_end(self, link: Link, ask: messages.AwaitEnd) -> Message:
        if (record := self.records.get(ask.actor)) is not None:
            await record.gone
        return messages.Ended(ask.id, self._end_of(ask.actor))

    def _end_of(self, actor: str) -> Cause:
        return self._ends.get(actor) or Cause(f"The actor {exit_report.SHUT_DOWN}", shutdown=True)
