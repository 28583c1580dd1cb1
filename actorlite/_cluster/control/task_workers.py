"""Leases task workers to the processes that submit tasks, and ends those that stay idle.

A worker is an ordinary actor of the driver's, which holds its GPUs for as long as it lives. Its
CPUs belong to the lease, so that an idle worker holds none, and a waiting task can lend them back.
"""

import asyncio
import contextlib
import math
from collections.abc import Callable, Hashable
from functools import partial

import anyio
import msgspec

from actorlite._cluster.control.actors import ActorTable, Init
from actorlite._cluster.control.tasks import ControlTasks
from actorlite._cluster.control.workloads import Workload
from actorlite._cluster.placement import packing
from actorlite._cluster.placement.planner import Claim
from actorlite._cluster.placement.resources import Need, Share
from actorlite._core.future import Future
from actorlite._errors import ActorDiedError, PlacementError
from actorlite._rpc import messages
from actorlite._rpc.link import BestEffortRequest, Link
from actorlite._rpc.messages import Call, LeaseWorker, Where
from actorlite._rpc.peers import address_of

IDLE_SECONDS = 10.0
_IDLE_WITH_GPUS = 0.5
_STOP_GRACE = 5.0
_SILENT_SECONDS = 10.0  # for which tasks may wait for their first worker before that is logged
_RECLAIMING = 1 << 30  # the priority of a task that is running already


class _Worker:
    def __init__(self, key: Hashable, where: Where, spawn: int, has_gpus: bool) -> None:
        self.key, self.where, self.spawn, self.has_gpus = key, where, spawn, has_gpus
        self.peer = ""
        self.started = Future[None]()
        self.exited = Future[None]()
        self.lease: WorkerLease | None = None
        self.is_lending = False  # which can outlast a lease, if a task leaves a thread waiting
        self.timer: asyncio.TimerHandle | None = None  # while it is idle


class TaskWorkers:
    """Keeps all of the runtime's task workers. It belongs to the I/O thread."""

    def __init__(
        self, actors: ActorTable, tasks: ControlTasks, keep: Callable[[Link, Call], Init]
    ) -> None:
        self.actors, self.links, self._tasks, self._keep = actors, actors.links, tasks, keep
        self.by_peer: dict[str, _Worker] = {}
        self._idle: dict[_Worker, None] = {}
        self.links.handlers.update({LeaseWorker: self._on_lease, messages.LendCpus: self._on_lend})
        self.links.on_exit.append(self._on_exit)

    def take(self, request: LeaseWorker, where: Where, init: Init) -> _Worker:
        """Return an idle worker that suits, or else one that is starting."""
        spawn = request.spawn
        key = msgspec.msgpack.encode((spawn.spec, spawn.gpus, spawn.where.group))
        for worker in reversed(self._idle):
            if worker.key == key and _is_within(worker.where, where):
                self._rouse(worker)
                return worker
        worker = _Worker(key, where, self.links.next_id(), bool(spawn.gpus))
        spawn = msgspec.structs.replace(spawn, id=worker.spawn, cpus=0, where=where, inits=[])
        self._tasks.start(self._start, worker, spawn, init)
        return worker

    def put_back(self, worker: _Worker) -> None:
        worker.lease = None
        if not worker.started.done and worker.has_gpus:
            self.kill(worker)  # it may be waiting for a GPU, and holding back others
        elif not worker.started.done:
            worker.started.subscribe(partial(self.put_back, worker))
        elif worker.started.error is None and not worker.exited.done:
            seconds = _IDLE_WITH_GPUS if worker.has_gpus else IDLE_SECONDS
            worker.timer = self.links.io.loop.call_later(
                seconds, self._tasks.start, self._retire, worker
            )
            self._idle[worker] = None

    def kill(self, worker: _Worker) -> None:
        if (gang := self.actors.workloads.by_id.get((self.links.me, worker.spawn))) is not None:
            gang.stop("was ended, as the process that had given it tasks has gone")

    def _rouse(self, worker: _Worker) -> None:
        self._idle.pop(worker, None)
        if worker.timer is not None:
            worker.timer.cancel()

    async def _start(self, worker: _Worker, spawn: messages.Spawn, init: Init) -> None:
        await (spawned := self.links.to(self.links.me).ask(spawn))
        if (error := spawned.error) is None:
            self.by_peer[peer := spawned.value.peers[0]] = worker
            await (opened := init(peer))
            error = opened.error
            if (record := self.actors.records.get(peer)) is not None:
                bundle, worker.peer = record.assignment.bundle, peer
                bundles = None if bundle is None else [bundle]
                worker.where = Where(spawn.where.group, bundles, host=record.assignment.host)
            elif error is None:
                error = ActorDiedError("A task worker has ended as it started.")
        if error is None:
            worker.started.settle(None)
        else:
            self.kill(worker)
            worker.started.fail(error)

    async def _retire(self, worker: _Worker) -> None:
        links, timer = self.links, worker.timer
        await (answer := links.to(worker.peer).ask(messages.MayRetire(links.next_id())))
        if worker not in self._idle or worker.timer is not timer:
            return
        self._rouse(worker)
        workloads = self.actors.workloads.by_id.values()
        if answer.error is not None or any(each.owner == worker.peer for each in workloads):
            self.put_back(worker)
        else:
            stop = messages.Stop(links.next_id(), worker.peer, _STOP_GRACE)
            links.to(links.me).ask(stop, BestEffortRequest())

    def _on_lease(self, link: Link, request: LeaseWorker) -> None:
        init = self._keep(link, request.spawn.inits[0])
        self.actors.workloads.start(WorkerLease(self, link, request, init))

    def _on_lend(self, link: Link, lend: messages.LendCpus) -> None:
        if (worker := self.by_peer.get(link.peer)) is not None:
            worker.is_lending = lend.is_lending
            if worker.lease is not None:
                worker.lease.on_lending()

    def _on_exit(self, peer: str) -> None:
        if (worker := self.by_peer.pop(peer, None)) is not None:
            self._rouse(worker)
            worker.exited.offer(None)


class WorkerLease(Workload):
    """Holds a worker and its CPUs for one submitter, until that gives them back or either dies."""

    def __init__(self, workers: TaskWorkers, link: Link, request: LeaseWorker, init: Init) -> None:
        super().__init__(link, request.id)
        above = workers.by_peer.get(link.peer)
        # Deeper tasks go first, which ends the waits that each keep a worker.
        self.depth: int = above.lease.depth + 1 if above and above.lease else 0
        self._workers, self._scheduler = workers, workers.actors.scheduler
        self._request, self._init = request, init
        self._worker: _Worker | None = None
        self._shares: list[Share] = []
        self._lending_changed = Future[None]()

    async def run(self) -> None:
        is_granted = False
        try:
            with self._until_stopped():
                worker = await self._acquire()
                self.link.send(messages.Spawned(self._request.id, [worker.peer]))
                is_granted = True
                async with anyio.create_task_group() as group:
                    group.start_soon(self._follow_lending, worker)
                    group.start_soon(self._ask_back_when_wanted)
                    await worker.exited
                    group.cancel_scope.cancel()
            if not is_granted:
                raise ActorDiedError(f"A task's wait for a worker {self.stop_reason}.")
        except Exception as error:
            self.link.refuse(self._request.id, error)
        finally:
            self._release()
            if self._worker is not None and is_granted and self.link.exit is not None:
                self._workers.kill(self._worker)  # nobody will read what it is running
            elif self._worker is not None:
                self._workers.put_back(self._worker)

    def on_lending(self) -> None:
        changed, self._lending_changed = self._lending_changed, Future()
        changed.settle(None)

    async def _acquire(self) -> _Worker:
        spawn = self._request.spawn
        where = msgspec.structs.replace(spawn.where)
        where.host = where.host and self._scheduler.find_host(where.host)
        where.timeout = where.timeout if self._request.is_first else None
        if not spawn.gpus:  # the CPUs decide where it runs, unless its GPUs do
            await self._claim(where, self.depth)
            where = self._place_of(self._shares[0], where)
        worker = self._worker = self._workers.take(self._request, where, self._init)
        worker.lease = self
        await worker.started
        worker.started.result()
        if spawn.gpus:
            await self._claim(worker.where, self.depth)
        return worker

    async def _claim(self, where: Where, priority: int) -> None:
        request, actors, label = self._request, self._workers.actors, "A task"
        claim = Claim(label, [Need.of(request.spawn.cpus, 0)], packing.actors, host=where.host)
        claim.priority, claim.asker = priority, (self.link.peer, request.pool)
        claim.permanent = actors.shares_above(self.link.peer)
        agents = self._scheduler.agents.items()
        claim.prefers = [n for n, agent in agents if address_of(agent.peer)[0] == request.near]
        if where.group is not None:
            pools = list(actors.workloads.reservation(where.group, label).pools)
            claim.bundles = [pools[n] for n in dict.fromkeys(where.bundles or range(len(pools)))]
        is_news = request.is_first and priority != _RECLAIMING
        silence = _SILENT_SECONDS if is_news else math.inf
        self._shares = await self._scheduler.place(claim, where.timeout, silence)

    def _place_of(self, share: Share, where: Where) -> Where:
        if where.group is None:
            return Where(host=share.pool.host)
        group = self._workers.actors.workloads.reservation(where.group, "A task")
        return Where(where.group, [group.pools[share.pool]], host=share.pool.host)

    def _release(self) -> None:
        shares, self._shares = self._shares, []
        if shares:
            self._scheduler.release(shares)

    async def _follow_lending(self, worker: _Worker) -> None:
        """A task that stops waiting runs on at once, and its CPUs are the next to come free."""
        while True:
            changed = self._lending_changed
            async with anyio.create_task_group() as reclaiming:
                if worker.is_lending:
                    self._release()
                elif not self._shares:
                    reclaiming.start_soon(self._reclaim, worker)
                await changed
                reclaiming.cancel_scope.cancel()

    async def _reclaim(self, worker: _Worker) -> None:
        with contextlib.suppress(PlacementError):  # its host or its group is going, and so is it
            await self._claim(worker.where, _RECLAIMING)

    async def _ask_back_when_wanted(self) -> None:
        ours = self.link.peer, self._request.pool
        await self._scheduler.until_waited_for(
            lambda claim: claim.asker != ours and "cpus" in claim.kinds
        )
        self.link.send(messages.WantWorker(self._request.id))


def _is_within(place: Where, where: Where) -> bool:
    in_a_bundle = where.bundles is None or set(place.bundles or ()) <= set(where.bundles)
    return in_a_bundle and where.host in (None, place.host)
