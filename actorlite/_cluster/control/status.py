"""Surveys the whole runtime from the driver, for `actorlite status` and for metrics."""

import contextlib

import anyio

from actorlite._cluster.control.actors import ActorRecord, Gang
from actorlite._cluster.control.members import Members
from actorlite._cluster.control.supervisor import Supervisor
from actorlite._cluster.control.workloads import Reservation
from actorlite._cluster.placement.resources import WHOLE
from actorlite._errors import ActorliteError
from actorlite._rpc.link import Link
from actorlite._rpc.messages import AskHolders, AskStatus, Inspect, Inspected, StatusReport
from actorlite._rpc.peers import endpoint_of
from actorlite._rpc.records import BundleRecord, ObjectRecord, ProcessRecord, StatusSnapshot


class StatusCollector:
    """Puts a status snapshot together from each process's answer, on the I/O thread."""

    def __init__(self, supervisor: Supervisor, members: Members) -> None:
        self._supervisor = supervisor
        self._members = members
        self._links = supervisor.links

    async def take(self, link: Link, take: AskStatus) -> StatusReport:
        links, supervisor, scheduler = self._links, self._supervisor, self._supervisor.scheduler
        with contextlib.suppress(ActorliteError), anyio.move_on_after(take.timeout):
            await scheduler.survey()  # if it is cut short, some GPUs are left out
        answers: dict[str, Inspected] = await links.ask_all(
            supervisor.processes.peers, lambda number: Inspect(number, take.largest), take.timeout
        )
        workloads = list(supervisor.workloads.by_id.values())
        groups = [each for each in workloads if isinstance(each, Reservation) and each.pools]
        numbers = {group: number for number, group in enumerate(groups)}
        records = [
            record for gang in workloads if isinstance(gang, Gang) for record in gang.records
        ]
        hosts = {links.me: next(iter(scheduler.agents)), **self._members.clients}
        processes = [self._other(peer, host) for peer, host in hosts.items()]
        processes += [_actor(record, numbers) for record in records if not record.gone.done]
        for process in processes:
            if answer := answers.get(process.peer):
                process.pid, process.load = answer.pid, answer.load
                if answer.load.breakpoint:
                    process.state = "paused"
                elif process.state == "up" and not answer.ready:
                    process.state = "starting"
            elif process.state == "up":
                process.state = "silent"
        objects = [found for answer in answers.values() for found in answer.objects]
        objects = sorted(objects, key=lambda found: -found.bytes)[: take.largest]
        await self._find_holders(objects, list(answers), take.timeout)
        bundles = await scheduler.ask(_bundles, groups)
        address = endpoint_of(links.me)
        snapshot = StatusSnapshot(
            address, await scheduler.hosts(), bundles, await scheduler.waits(), processes, objects
        )
        return StatusReport(take.id, snapshot)

    def _other(self, peer: str, host: str) -> ProcessRecord:
        role = "driver" if peer == self._links.me else "client"
        return ProcessRecord(peer, role, role, None, host, None, "up")

    async def _find_holders(
        self, objects: list[ObjectRecord], peers: list[str], timeout: float
    ) -> None:
        """Ask every process who holds these objects, since only a call's owner knows."""
        stored = [(found.stored_in, found.number) for found in objects]
        answers = await self._links.ask_all(
            peers if stored else (), lambda number: AskHolders(number, stored), timeout
        )
        for index, found in enumerate(objects):
            found.holders = sorted({p for answer in answers.values() for p in answer.peers[index]})


def _actor(record: ActorRecord, groups: dict[Reservation, int]) -> ProcessRecord:
    process, assignment, group = record.process, record.assignment, record.gang.group
    if record.state.is_ending:
        state = "stopping"
    else:
        state = "up" if process else "restarting" if record.incarnation else "starting"
    return ProcessRecord(
        peer=process.peer if process else "",
        role="actor",
        name=assignment.name,
        cls=record.gang.spawn.title,
        host=assignment.host,
        pid=process.pid if process else None,
        state=state,
        restarts=assignment.restarts,
        gpus=[gpu.index for gpu in assignment.gpus],
        gpu_share=assignment.gpu_share,
        cpus=assignment.cpus,
        group=None if group is None else groups.get(group),
        bundle=assignment.bundle,
    )


def _bundles(groups: list[Reservation]) -> list[BundleRecord]:
    return [
        BundleRecord(
            group=number,
            index=index,
            host=pool.host,
            gpus=[gpu.index for gpu in pool.gpus],
            gpu_share=len(pool.gpus) * pool.each / WHOLE,
            free_gpus=sum(pool.free) / WHOLE,
            cpus=pool.cpus / WHOLE,
            free_cpus=pool.free_cpus / WHOLE,
        )
        for number, group in enumerate(groups)
        for pool, index in group.pools.items()
    ]
