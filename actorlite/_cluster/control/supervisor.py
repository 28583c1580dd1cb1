"""Answers the requests that start, find and stop actors and placement groups."""

import logging
import signal
from collections.abc import Callable

import anyio

from actorlite._cluster import exit_report
from actorlite._cluster.control.actors import ActorRecord, ActorTable, Gang, Incarnation, Init
from actorlite._cluster.control.lockstep_entry import LockstepEntry
from actorlite._cluster.control.process_table import ProcessTable
from actorlite._cluster.control.scheduler import Scheduler
from actorlite._cluster.control.task_workers import TaskWorkers
from actorlite._cluster.control.tasks import ControlTasks
from actorlite._cluster.control.workloads import Reservation, WorkloadTable
from actorlite._core.future import settled
from actorlite._errors import ActorDiedError
from actorlite._rpc import messages
from actorlite._rpc.dispatch import LinkTable
from actorlite._rpc.link import BestEffortRequest, Link
from actorlite._rpc.messages import Call, Cause, Message

# Of `host_timeout`: how long a process may live on once its link to the driver has closed, and how
# long calls are held for a process that only their sender has lost.
_LOST_BY_DRIVER, _LOST_BY_CALLER = 0.5, 0.8
_SIGTERM_GRACE = 10.0  # seconds

log = logging.getLogger("actorlite")


class Supervisor:
    """Handles control messages on the I/O thread. `keep` holds an __init__'s arguments."""

    def __init__(self, links: LinkTable, host_timeout: float, keep: Callable[[Link, Call], Init]):
        self.links = links
        self.tasks = ControlTasks(links.io)
        self.scheduler = Scheduler(links)
        self.workloads = WorkloadTable(self.tasks)
        self.processes = ProcessTable(links, self.workloads)
        self._actors = ActorTable(links, self.scheduler, self.workloads, self.processes)
        TaskWorkers(self._actors, self.tasks, keep)
        self._records = self._actors.records
        self._host_timeout = host_timeout
        self._keep = keep
        self._has_handler = False  # for SIGTERM, at any time so far, as one may remove itself
        handlers: dict[type, Callable[..., object]] = {
            messages.Spawn: self._on_spawn,
            messages.Reserve: self._on_reserve,
            messages.Undo: self._on_undo,
            messages.Ready: self._on_ready,
            messages.Stop: self._on_stop,
            messages.Terminated: self._on_terminated,
            messages.WantLockstep: LockstepEntry(self._records, links, self.tasks).on_want,
            messages.LocateRanks: self.tasks.answering(self._locate_ranks),
            messages.AskHosts: self.tasks.answering(self._list_hosts),
            messages.Lookup: self.tasks.answering(self._look_up),
            messages.Locate: self.tasks.answering(self._locate),
            messages.AwaitEnd: self.tasks.answering(self._await_end),
        }
        links.handlers.update(handlers)
        links.on_lost.append(self._on_lost)

    def _on_spawn(self, link: Link, spawn: messages.Spawn) -> None:
        self._look_for_handler()
        inits, spawn.inits = [self._keep(link, call) for call in spawn.inits], []
        self.workloads.start(Gang(self._actors, link, spawn, inits))

    def _on_reserve(self, link: Link, reserve: messages.Reserve) -> None:
        inherited = self._actors.shares_above(link.peer)
        self.workloads.start(Reservation(link, reserve, self.scheduler, inherited))

    def _on_undo(self, link: Link, undo: messages.Undo) -> None:
        workload = self.workloads.by_id.get(undo.request)
        if workload is None or workload.owner is None:
            link.send(messages.Ok(undo.id))
        else:
            is_gang = isinstance(workload, Gang)
            workload.stop("had its spawn cancelled" if is_gang else "was removed")
            link.confirm(undo.id, workload.gone)

    def _on_ready(self, link: Link, ready: messages.Ready) -> None:
        if (record := self._records.get(link.peer)) is not None:
            if record.gang.spawn.shared and record.state.stop_reason is None:
                record.gang.owner = None
            record.on_ready(link.peer, ready.actor)
        link.send(messages.Ok(ready.id))

    def _on_stop(self, link: Link, stop: messages.Stop) -> None:
        record = self._records.get(stop.actor)
        if record is not None and stop.grace is None:
            record.stop("was killed by al.kill()")
        elif record is not None and stop.grace is not None:
            overdue = f"was stopped, and killed after its grace of {stop.grace:g} s"
            record.stop("was stopped by al.stop()", stop.grace, overdue)
            self.tasks.start(self._drain, record, link)
        link.confirm(stop.id, settled(None) if record is None else record.gone)

    def _look_for_handler(self) -> bool:
        self._has_handler |= callable(signal.getsignal(signal.SIGTERM))
        return self._has_handler

    def _on_terminated(self, link: Link, message: messages.Terminated) -> None:
        record = self._records.get(link.peer)
        process = record and record.process
        if self._look_for_handler() and not message.again:
            who = process.who if process else "A node"
            log.info("%s has had SIGTERM, and is left for the script's handler to end.", who)
            link.send(messages.Ok(message.id))
            return
        link.refuse(message.id, LookupError("The script will not end it."))
        if record is not None and process and record.state.stop_reason is None:
            self.tasks.start(self._terminate, record, process)

    async def _terminate(self, record: ActorRecord, process: Incarnation) -> None:
        """Let a process finish its calls. Its end counts as a crash, so it may be restarted."""
        record.state.fault(Cause("was ended by SIGTERM", exit_code=-signal.SIGTERM))
        await self._drain(record, self.links.to(self.links.me), terminated=True)
        with anyio.move_on_after(_SIGTERM_GRACE):
            await process.exit
        if not process.exit.done:
            text = f"was killed (as it had not ended {_SIGTERM_GRACE:g} s after SIGTERM)"
            record.fault(process, Cause(text, exit_code=-signal.SIGKILL))

    async def _drain(self, record: ActorRecord, link: Link, terminated: bool = False) -> None:
        stopper = link.peer
        if record.assignment.restartable:  # it holds calls until it has our answer to its `Locate`
            await link.ask(messages.Ping(self.links.next_id()), BestEffortRequest())
        if record.process is not None:
            peer = record.process.peer
            others = {self.links.me, peer, *self.processes.watchers[peer]} - {stopper}
            self.links.to(peer).send(messages.Drain(False, (stopper, *others), terminated))

    def _on_lost(self, peer: str) -> None:
        record = self._records.get(peer)
        if record is not None and record.process is not None and record.process.peer == peer:
            self.tasks.start(self._kill_if_it_stays, record, record.process)

    async def _kill_if_it_stays(self, record: ActorRecord, process: Incarnation) -> None:
        """Kill a process whose link is lost, after giving it time to exit by itself."""
        with anyio.move_on_after(_LOST_BY_DRIVER * self._host_timeout) as limit:
            await process.exit
        if limit.cancelled_caught:
            record.fault(process, Cause("lost its link to the driver, and was killed"))

    async def _list_hosts(self, link: Link, ask: messages.AskHosts) -> Message:
        await self.scheduler.survey()
        return messages.Hosts(ask.id, await self.scheduler.hosts())

    async def _look_up(self, link: Link, lookup: messages.Lookup) -> Message:
        for record in self._actors.lineage(link.peer):
            assignment = record.assignment
            if assignment.named and assignment.name == lookup.name and record.actor is None:
                raise LookupError(
                    f"{lookup.name!r} is still in its __init__, which may be waiting for this "
                    "lookup. Use al.context().handle there, and pass that to its children."
                )
        return messages.Found(lookup.id, await self._actors.names.look_up(lookup.name))

    async def _locate(self, link: Link, locate: messages.Locate) -> Message:
        while (record := self._records.get(locate.actor)) is not None:
            if record.shortage is not None:
                with anyio.move_on_after(self._host_timeout) as limit:
                    await record.changed
                if limit.cancelled_caught and record.shortage and not record.gone.done:
                    name = record.assignment.name
                    raise ActorDiedError(f"{name} waits for a host to join. {record.shortage}")
            elif (process := record.process) is None or not record.state.takes_calls:
                await record.changed
            elif process.peer != locate.lost:
                return messages.Spawned(locate.id, [process.peer])
            else:  # the asker has lost a process that we think is alive, so we expect its exit
                with anyio.move_on_after(_LOST_BY_CALLER * self._host_timeout):
                    await process.exit
                if not process.exit.done:
                    raise ActorDiedError(f"{process.who} cannot be reached from here.")
                if record.process is process:  # its own task has yet to hear of it
                    await record.changed
        return messages.Ended(locate.id, self._end_of(locate.actor))

    async def _locate_ranks(self, link: Link, locate: messages.LocateRanks) -> Message:
        """Name processes that were all started together, if the group is in lockstep."""
        known = next(filter(None, map(self._records.get, locate.actors)), None)
        records = [] if known is None else list(known.gang.records)

        def place_of(record: ActorRecord) -> str | None:
            process = record.process
            is_up = process and record.state.takes_calls and process.peer not in locate.lost
            return process.peer if process and is_up else None

        while known is not None and known.gang.in_lockstep:
            down = next((r for r in records if not (r.gone.done or place_of(r))), None)
            if down is None:
                break
            if (actor := down.assignment.actor) is None:
                await down.changed
            else:
                lost = down.process and down.process.peer
                lost = lost if lost in locate.lost else None
                await self._locate(link, messages.Locate(0, actor, lost))
        places = {rank: place_of(record) for rank, record in enumerate(records)}
        return messages.RanksLocated(locate.id, {n: peer for n, peer in places.items() if peer})

    async def _await_end(self, link: Link, ask: messages.AwaitEnd) -> Message:
        if (record := self._records.get(ask.actor)) is not None:
            await record.gone
        return messages.Ended(ask.id, self._end_of(ask.actor))

    def _end_of(self, actor: str) -> Cause:
        shut_down = Cause(f"The actor {exit_report.SHUT_DOWN}", shutdown=True)
        return self._actors.ends.get(actor) or self.links.to(actor).exit or shut_down
