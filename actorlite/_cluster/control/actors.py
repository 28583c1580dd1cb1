"""Runs actors, from their placement until their last processes are gone.

A `Gang` is one task, with a task group that has a task for each rank. That one carries out the
decisions of the rank's `ActorState`. A stop cancels a scope around the waits that can be given up,
such as for a share. Launches and reaping are outside those scopes, so no process is ever forgotten.

The ranks of a group in lockstep restart together. The first to exit has the others killed, and each
then waits at a `GroupRestart` until all are ready to be launched.
"""

from __future__ import annotations

import logging
import math
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import anyio
from anyio.lowlevel import checkpoint_if_cancelled
from msgspec.structs import replace

from actorlite._cluster import exit_report
from actorlite._cluster.control.actor_state import ActorState
from actorlite._cluster.control.names import Names
from actorlite._cluster.control.process_table import ProcessTable
from actorlite._cluster.control.scheduler import Scheduler
from actorlite._cluster.control.workloads import Reservation, Workload, WorkloadTable
from actorlite._cluster.placement import packing
from actorlite._cluster.placement.planner import Claim
from actorlite._cluster.placement.resources import Need, Share
from actorlite._core.future import Future
from actorlite._errors import ActorDiedError, ActorliteError, MethodRaised, PlacementError
from actorlite._rpc import messages
from actorlite._rpc.dispatch import MOST_REMEMBERED, LinkTable
from actorlite._rpc.link import BestEffortRequest, Link, Request
from actorlite._rpc.messages import Actor, Assignment, Cause, Ended, Gpu, Launched, Rank, Spawn

SHUTDOWN_GRACE = 1.0  # seconds for an actor's __aexit__ and atexit hooks when the runtime ends

log = logging.getLogger("actorlite")

Init = Callable[[str], Future[Any]]  # calls __init__ in a new process, with the first arguments


class ActorTable:
    """Finds actors by their processes and names. It belongs to the I/O thread, as they do."""

    def __init__(
        self,
        links: LinkTable,
        scheduler: Scheduler,
        workloads: WorkloadTable,
        processes: ProcessTable,
    ) -> None:
        self.links = links
        self.scheduler = scheduler
        self.workloads = workloads
        self.processes = processes
        self.names = Names()
        self.records: dict[str, ActorRecord] = {}  # by each one's first process and its present one
        self.ends: dict[str, Cause] = {}  # of the actors that have gone last

    def note_end(self, actor: str, cause: Cause) -> None:
        self.ends[actor] = cause
        if len(self.ends) > MOST_REMEMBERED:
            del self.ends[next(iter(self.ends))]

    def lineage(self, peer: str | None) -> Iterator[ActorRecord]:
        """Yield the actor that a process is, and then its ancestors."""
        while (record := self.records.get(peer or "")) is not None:
            yield record
            peer = record.gang.owner

    def shares_above(self, peer: str) -> list[Share]:
        """Return what an actor, its ancestors and their placement groups hold."""
        records = list(self.lineage(peer))
        groups = {record.gang.group for record in records if record.gang.group is not None}
        shares = [record.share for record in records if record.share is not None]
        return shares + [share for group in groups for share in group.shares]


class Incarnation(NamedTuple):
    """Describes one process of an actor."""

    agent: Link
    peer: str
    pid: int
    who: str  # for messages
    exit: Request[Ended]


class GroupRestart:
    """Gathers the ranks of a group in lockstep, between their old processes and their new ones."""

    def __init__(self, cause: Cause) -> None:
        self.cause = cause  # for which the ranks that are still running are killed
        self.waiting = 0
        self.ended = Future[None]()  # with an error, if the group cannot be made whole


class ActorRecord:
    """Feeds events to one actor's `ActorState`, and does what that decides."""

    def __init__(self, table: ActorTable, gang: Gang, assignment: Assignment, share: Share) -> None:
        self.gang = gang
        self.assignment = assignment
        self.share: Share | None = share
        self.state = ActorState(assignment.name, gang.spawn.max_restarts)
        self.incarnation: Incarnation | None = None  # the latest
        self.actor: Actor | None = None  # once it has said that it is ready
        self.shortage: str | None = None  # why it is waiting for a host to join
        self.exited_at = -math.inf  # its last process, by the monotonic clock
        self.changed = Future[None]()  # replaced when anything above is
        self.gone = Future[None]()
        self._table = table
        self._links = table.links
        self._grace: tuple[float, str | None] = math.inf, None  # its end, and the reason after it
        self._launch: tuple[Link, int] | None = None  # that has no answer yet
        self._scope: anyio.CancelScope | None = None  # around the present wait
        self._group_restart: GroupRestart | None = None  # that its last exit is part of

    @property
    def process(self) -> Incarnation | None:
        """Return the process that it has now, if any."""
        return self.incarnation if self.state.has_process else None

    async def launch(self) -> Incarnation:
        """Have its host start a process. If that raises, the actor is over."""
        try:
            agent, launched = await self._ask_for_process()
        except Exception as error:
            self.state.no_process(error)
            raise
        peer, assignment = launched.peer, self.assignment
        who = f"{assignment.name} (pid {launched.pid} on {assignment.host})"
        exit = agent.ask(messages.AwaitExit(self._links.next_id(), peer))
        self.incarnation = Incarnation(agent, peer, launched.pid, who, exit)
        self.assignment = replace(assignment, actor=assignment.actor or peer)
        self._table.records[peer] = self
        self._table.processes.add(peer)
        if launched.binding:
            log.debug("%s: %s", who, launched.binding)
        if self.state.launched():
            self._kill()
        elif (cause := self.gang.failure) is not None:
            self.fault(self.incarnation, *cause)
        self._signal()
        return self.incarnation

    async def supervise(self) -> None:
        """Follow it from its first launch, whether or not that worked, until it is gone."""
        try:
            while (process := self.process) is not None:
                await self._outlast(process)
                if (pause := self.state.reaped()) is not None:
                    log.warning("%s. Restarting it.", self.state.cause.event)
                    await self._restart(pause)
        finally:
            self._release()
            self._table.names.free([self.assignment.name], self.gang)
            if self.assignment.actor is not None:
                del self._table.records[self.assignment.actor]
                self._table.note_end(self.assignment.actor, self.state.cause)
            self.gone.settle(None)
            self.gang.on_gone(self)
            self._signal()

    def on_ready(self, peer: str, actor: Actor) -> None:
        if self.process is not None and self.process.peer == peer:
            self.actor = actor
            self.state.ready()
            self._signal()

    def stop(self, reason: str, grace: float = 0, overdue: str | None = None) -> None:
        """Kill it after `grace` seconds, if it is still there. `overdue` is then the reason."""
        self.state.stop(reason)
        if self._launch is not None:
            self._launch[0].send(messages.CancelLaunch(self._launch[1]))
        if (deadline := self._links.io.loop.time() + grace) < self._grace[0]:
            self._grace = deadline, overdue
        if self._scope is not None:
            self._scope.deadline = self._grace[0] if self.state.has_process else -math.inf
        self._signal()

    def fault(self, process: Incarnation, cause: Cause, final: bool = False) -> None:
        """Kill a process that is of no use. That counts as a crash, perhaps the `final` one."""
        if process is self.process and self.state.fault(cause, final):
            self._kill()

    async def _ask_for_process(self) -> tuple[Link, Launched]:
        assignment = self.assignment = replace(self.assignment, restarts=self.state.restarts)
        if (agent := self._table.scheduler.agents.get(assignment.host)) is None:
            raise ActorDiedError(
                f"{assignment.name} cannot be started: host {assignment.host} has been lost."
            )
        number, spec = self._table.processes.next_number(), self.gang.spawn.spec
        self._launch = agent, self._links.next_id()
        request = agent.ask(messages.Launch(self._launch[1], number, spec, assignment))
        if self.state.stop_reason is not None:
            agent.send(messages.CancelLaunch(self._launch[1]))
        await request
        self._launch = None
        return agent, request.result()

    async def _outlast(self, process: Incarnation) -> None:
        """Wait until nothing of this process is left."""
        began, (agent, peer, _, who, exit) = anyio.current_time(), process
        with anyio.CancelScope(deadline=self._grace[0]) as self._scope:
            await exit
        if not exit.done and self.state.overdue(self._grace[1]):
            self._kill()
        await exit
        facts = Cause(f"was lost with its host: {agent.reason}") if exit.error else exit.value.cause
        self.state.exited(who, facts, anyio.current_time() - began)
        self.exited_at, self._group_restart = time.monotonic(), self.gang.on_exit(self)
        if peer != self.assignment.actor:
            del self._table.records[peer]
        orphans = self._table.processes.announce_exit(peer, self.state.cause, self.assignment.name)
        await agent.ask(messages.Reap(self._links.next_id(), peer), BestEffortRequest())
        for orphan in orphans:
            await orphan

    async def _restart(self, pause: float) -> None:
        try:
            with anyio.CancelScope() as self._scope:
                if self.state.stop_reason is None:
                    await anyio.sleep(pause)
                    await self._move_if_host_is_lost()
                    if self._group_restart is not None:
                        await self.gang.wait_for_ranks(self._group_restart)
        except ActorliteError as error:
            self.state.no_process(error)
            return
        if not self.state.waited():
            return
        try:
            process = await self.launch()
        except ActorliteError:
            return  # the state has the cause
        outcome = self.gang.init_for(self.assignment)(process.peer)
        outcome.subscribe(lambda: self._check_init(process, outcome.error))

    async def _move_if_host_is_lost(self) -> None:
        assert self.share is not None
        if not await self._table.scheduler.still_has(self.share):
            self._release()
            if self.gang.spawn.spec.mask_gpus == "group":
                raise PlacementError("with mask_gpus='group', a rank cannot leave its lost host.")
            self.share = await self._new_share()
            self.assignment = self.gang.reassign(self.assignment, self.share)

    async def _new_share(self) -> Share:
        """Place it again. One that is always restarted waits for a host on which it could fit."""
        spawn = self.gang.spawn
        while True:
            next_host = self._table.scheduler.next_host
            try:
                return (await self.gang.place(1, moving=True))[0]
            except PlacementError as error:
                is_always = spawn.max_restarts == math.inf and spawn.where.group is None
                if not is_always or isinstance(error, TimeoutError):
                    raise
                self.shortage = str(error)
            log.warning("%s waits for a host to join. %s", self.assignment.name, self.shortage)
            self._signal()
            await next_host
            self.shortage = None

    def _check_init(self, process: Incarnation, error: BaseException | None) -> None:
        if isinstance(error, MethodRaised):
            cause = Cause("failed in __init__ after a restart", f"\n{error.traceback}")
            has_lost_arguments = error.relayed and error.kind == "ObjectLostError"
            self.fault(process, cause, final=has_lost_arguments)

    def _kill(self) -> None:
        assert self.process is not None
        self.process.agent.send(messages.Kill(self.process.peer))

    def _release(self) -> None:
        share, self.share = self.share, None
        if share is not None:
            self._table.scheduler.release([share])

    def _signal(self) -> None:
        changed, self.changed = self.changed, Future()
        changed.settle(None)


class Gang(Workload):
    """Runs one actor, or the ranks of a group. They are started together, or not at all."""

    def __init__(self, table: ActorTable, link: Link, spawn: Spawn, inits: list[Init]) -> None:
        super().__init__(link, spawn.id)
        self.spawn = spawn
        self.records: list[ActorRecord] = []
        self.group: Reservation | None = None
        self.in_lockstep = bool(spawn.lockstep)
        self.is_told = False  # its present processes have been told to begin it, or are being
        self.restart: GroupRestart | None = None  # that is under way
        self._missing: str | None = None  # the name of a rank that is gone for good
        self._table = table
        self._inits = inits
        self._placed = Future[None]()  # well or badly
        self._port: tuple[Link, int] | None = None

    async def run(self) -> None:
        refusal = None
        try:
            self.link.send(await self._start())
        except Exception as error:
            refusal = messages.Refused(self.spawn.id, messages.Failure.of(error))
            self.stop("ended because another rank could not be started")
        try:
            async with anyio.create_task_group() as ranks:
                for record in self.records:
                    ranks.start_soon(record.supervise)
        finally:
            self._let_go()
        if refusal is not None:  # only now, so that its shares are free when the error is raised
            self.link.send(refusal)

    def stop(self, reason: str) -> None:
        super().stop(reason)
        orderly = reason in exit_report.ORDERLY
        for record in self.records:
            if orderly and record.process is not None:
                self._table.links.to(record.process.peer).send(messages.Drain(cancel=True))
            record.stop(reason, SHUTDOWN_GRACE * orderly)

    def actor(self, rank: int) -> Actor | None:
        return self.records[rank].actor if self.records else None

    def is_ending(self, rank: int) -> bool:
        return self.records[rank].state.is_ending if self.records else bool(self.stop_reason)

    def next_change(self, rank: int) -> Future[None]:
        return self.records[rank].changed if self.records else self._placed

    @property
    def failure(self) -> tuple[Cause, bool] | None:
        """Return why a rank that is starting cannot meet the others, and whether that is final."""
        if self.in_lockstep and self._missing and any(r.state.restarts for r in self.records):
            return Cause(f"was killed (as its group cannot restart without {self._missing})"), True
        return None if self.restart is None else (self.restart.cause, False)

    def restart_for(self, alone: list[ActorRecord]) -> None:
        """Restart every rank, as these have been restarted alone and are in no process group."""
        if self.restart is None and self._missing is None:
            name = alone[0].assignment.name
            self._begin_restart(Cause(f"was killed to restart its group, as {name} had crashed"))
            for record in alone:
                record.state.excuse()

    def on_exit(self, record: ActorRecord) -> GroupRestart | None:
        """Return the restart that a rank's exit begins or joins, if the ranks restart together."""
        if not (self.in_lockstep and record.state.will_restart):
            return None
        cause = Cause(f"was killed to restart its group, as {record.state.cause.event}")
        return self.restart or self._begin_restart(cause)

    def _begin_restart(self, cause: Cause) -> GroupRestart:
        restart = GroupRestart(cause)
        if self._missing is not None:
            self._call_off(restart)
        else:
            self.restart, self.is_told = restart, False
            for other in self.records:
                if other.process is not None:
                    other.fault(other.process, cause)
        return restart

    def on_gone(self, record: ActorRecord) -> None:
        """Give up restarting a group in lockstep, whose other ranks would wait for this one."""
        self._missing = self._missing or record.assignment.name
        if self.restart is not None:
            self._call_off(self.restart)
        if (failure := self.failure) is not None:
            for other in self.records:
                if other.process is not None and not other.state.takes_calls:
                    other.fault(other.process, *failure)

    async def wait_for_ranks(self, restart: GroupRestart) -> None:
        """Wait until every rank may be launched. The last to come finds a new rendezvous port."""
        restart.waiting += 1
        if restart.waiting == len(self.records) and not restart.ended.done:
            try:
                ranks = await self._ranks([each.share for each in self.records if each.share])
            except ActorliteError as error:
                restart.ended.fail(error)
                raise
            if not restart.ended.done:
                for each, rank in zip(self.records, ranks, strict=True):
                    each.assignment = replace(each.assignment, rank=rank)
                self.restart = None
                restart.ended.settle(None)
        await restart.ended
        restart.ended.result()

    def _call_off(self, restart: GroupRestart) -> None:
        if not restart.ended.done:
            text = f"Its group is in lockstep, and cannot be restarted without {self._missing}."
            restart.ended.fail(ActorDiedError(text))

    def init_for(self, assignment: Assignment) -> Init:
        return self._inits[assignment.rank.rank if assignment.rank and self._inits[1:] else 0]

    async def place(self, count: int, moving: bool = False) -> list[Share]:
        """Wait for shares for all of the ranks, or for one that is `moving` to another host."""
        where, scheduler, claim = self.spawn.where, self._table.scheduler, self._claim(count)
        if not self.spawn.spec.mask_gpus:
            await scheduler.survey()
        # The other bundles are most likely held for good, by the other ranks.
        timeout = 0 if moving and where.group is not None else where.timeout
        try:
            return await scheduler.place(claim, timeout)
        except PlacementError as error:
            if not where.inherited:
                raise
            hint = "It inherits its spawner's placement group; placement=None opts out."
            raise type(error)(f"{error} {hint}") from None

    def reassign(self, assignment: Assignment, share: Share) -> Assignment:
        bundle = None if self.group is None else self.group.pools[share.pool]
        return replace(assignment, host=share.pool.host, gpus=share.gpus, bundle=bundle)

    @property
    def _names(self) -> list[str]:
        name, size = self.spawn.name or self.spawn.title, self.spawn.size
        return [name] if size is None else [f"{name}[{rank}]" for rank in range(size)]

    def _claim(self, count: int) -> Claim:
        spawn, where, table = self.spawn, self.spawn.where, self._table
        label = spawn.name or spawn.title
        label = label if count == 1 else f"A group of {count:,} {label}"
        claim = Claim(label, [Need.of(spawn.cpus, spawn.gpus)] * count, packing.actors)
        claim.host = where.host and table.scheduler.find_host(where.host)
        claim.permanent = () if spawn.shared else table.shares_above(self.id[0])
        if where.group is not None:
            group = self.group = table.workloads.reservation(where.group, label)
            group.tenants.add(self)
            claim.bundles = pools = list(group.pools)
            claim.in_order = spawn.size is not None and not where.inherited
            if where.bundles is not None:
                claim.bundles = [pools[index] for index in where.bundles]
                if count > 1 and len(where.bundles) > 1:
                    claim.strategy = packing.one_each
                else:
                    claim.bundles = list(dict.fromkeys(claim.bundles))
        return claim

    async def _start(self) -> messages.Found | messages.Spawned:
        spawn = self.spawn
        with self._until_stopped():
            await checkpoint_if_cancelled()
            names = [] if spawn.name is None else self._names
            if actor := await self._table.names.claim(names, self, spawn.shared):
                return messages.Found(spawn.id, actor)
            await self._make_records()
        if not self.records:
            raise ActorDiedError(f"{spawn.title} {self.stop_reason} before it was started.")
        self._placed.settle(None)
        return messages.Spawned(spawn.id, await self._launch_all())

    async def _make_records(self) -> None:
        spawn, shares = self.spawn, await self.place(self.spawn.size or 1)
        try:
            ranks = await self._ranks(shares)
            await checkpoint_if_cancelled()
        except BaseException:
            self._table.scheduler.release(shares)
            raise
        for name, share, rank in zip(self._names, shares, ranks, strict=True):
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
                ActorRecord(self._table, self, self.reassign(assignment, share), share)
            )

    async def _ranks(self, shares: Sequence[Share]) -> Sequence[Rank | None]:
        if self.spawn.size is None:
            return [None]
        hosts = [share.pool.host for share in shares]
        masks = _group_masks(shares) if self.spawn.spec.mask_gpus == "group" else {}
        if (agent := self._table.scheduler.agents.get(hosts[0])) is None:
            raise ActorDiedError(f"A group cannot be started: host {hosts[0]} has been lost.")
        request = agent.ask(messages.HoldPort(self._table.links.next_id()))
        with anyio.CancelScope(shield=True):  # or the port would be held for ever
            await request
        held: messages.PortHeld = request.result()
        self._free_port()
        self._port = agent, held.id
        group, lockstep = "{}/{}".format(*self.id), self.in_lockstep or self.spawn.lockstep
        sizes, seen, ranks = Counter(hosts), Counter[str](), []
        for rank, host in enumerate(hosts):
            local = seen[host], sizes[host]
            gpus = masks.get(host, [])
            ranks.append(Rank(rank, len(hosts), *local, held.address, gpus, group, lockstep))
            seen[host] += 1
        return ranks

    async def _launch_all(self) -> list[str]:
        """Return each rank's process. A launch that fails must not cancel the others."""
        peers, errors = [""] * len(self.records), list[Exception]()

        async def launch(rank: int) -> None:
            try:
                peers[rank] = (await self.records[rank].launch()).peer
            except Exception as error:
                errors.append(error)

        async with anyio.create_task_group() as launches:
            for rank in range(len(peers)):
                launches.start_soon(launch, rank)
        if errors:
            raise errors[0]
        return peers

    def _let_go(self) -> None:
        if self.spawn.name is not None:
            self._table.names.free(self._names, self)
        self.records, self._inits = [], []  # the first arguments go now, without the collector
        self._placed.settle(None)
        self._free_port()
        if self.group is not None:
            self.group.tenants.discard(self)

    def _free_port(self) -> None:
        if self._port is not None:
            self._port[0].send(messages.FreePort(self._port[1]))


def _group_masks(shares: Sequence[Share]) -> dict[str, list[Gpu]]:
    """Return a group's GPUs on each host: the first of each rank, in order, and then any others."""
    masks: dict[str, list[Gpu]] = {}
    for position in range(len(shares[0].gpus)):
        for share in shares:
            mask = masks.setdefault(share.pool.host, [])
            if (gpu := share.gpus[position]) in mask:
                raise PlacementError(
                    f"mask_gpus='group' needs a GPU for each rank, and two would share GPU "
                    f"{gpu.index} of {share.pool.host}. Ask for gpus=1, or for fewer ranks."
                )
            mask.append(gpu)
    return masks
