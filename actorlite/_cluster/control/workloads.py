"""Defines workloads, which the driver keeps going for a process until they are stopped.

There are two kinds: a reservation, which is here, and a gang of actors, which is in `actors.py`.
"""

import contextlib
from collections.abc import Iterator, Sequence

import anyio

from actorlite._cluster import exit_report
from actorlite._cluster.control.scheduler import Scheduler
from actorlite._cluster.control.tasks import ControlTasks
from actorlite._cluster.placement import packing
from actorlite._cluster.placement.planner import Claim
from actorlite._cluster.placement.resources import Need, ResourcePool, Share
from actorlite._core.future import Future
from actorlite._errors import PlacementError
from actorlite._rpc.link import Link
from actorlite._rpc.messages import Bundle, RefId, Reserve, Reserved


class Workload:
    """Runs as one task, and belongs to the I/O thread."""

    def __init__(self, link: Link, number: int) -> None:
        self.id = (link.peer, number)
        self.link = link  # to the process that has asked for it
        self.owner: str | None = link.peer  # None once it belongs to the runtime
        self.stop_reason: str | None = None
        self.gone = Future[None]()
        self._scope: anyio.CancelScope | None = None

    async def run(self) -> None:
        """Answer the request, and return when nothing of the workload is left."""
        raise NotImplementedError

    def stop(self, reason: str) -> None:
        self.stop_reason = self.stop_reason or reason
        if self._scope is not None:
            self._scope.cancel()

    @contextlib.contextmanager
    def _until_stopped(self) -> Iterator[None]:
        with anyio.CancelScope() as self._scope:
            if self.stop_reason is not None:
                self._scope.cancel()
            yield


class Reservation(Workload):
    """Holds the bundles of a placement group."""

    def __init__(
        self, link: Link, reserve: Reserve, scheduler: Scheduler, inherited: Sequence[Share]
    ) -> None:
        """`inherited` are the shares of the actors above it, which it cannot wait for."""
        super().__init__(link, reserve.id)
        self.pools: dict[ResourcePool, int] = {}  # with the index of each bundle
        self.bundles: list[Bundle] = []
        self.shares: list[Share] = []
        self.tenants: set[Workload] = set()
        self._reserve = reserve
        self._scheduler = scheduler
        self._inherited = inherited

    async def run(self) -> None:
        try:
            with self._until_stopped():
                await self._hold()
            if not self.shares:
                raise PlacementError(f"A placement group {self.stop_reason}.")
        except Exception as error:
            self.link.refuse(self._reserve.id, error)
            return
        reason, tenants = self.stop_reason, list(self.tenants)
        if reason is None or reason not in exit_report.ORDERLY:
            reason = "ended with its placement group"
        for tenant in tenants:
            tenant.stop(reason)
        for tenant in tenants:
            await tenant.gone
        self._scheduler.release(self.shares)

    async def _hold(self) -> None:
        reserve = self._reserve
        needs = [Need.of(*bundle) for bundle in reserve.bundles]
        claim = Claim("A placement group", needs, packing.BY_NAME[reserve.strategy])
        claim.permanent = self._inherited
        self.shares = await self._scheduler.place(claim, reserve.timeout)
        for index, share in enumerate(self.shares):
            self.pools[share.as_pool()] = index
            self.bundles.append(Bundle(index, share.pool.host, share.gpus, self.id))
        self.link.send(Reserved(reserve.id, self.bundles))
        await anyio.sleep_forever()


class WorkloadTable:
    """Runs workloads, and stops them with their owners. It belongs to the I/O thread."""

    def __init__(self, tasks: ControlTasks) -> None:
        self.by_id: dict[RefId, Workload] = {}
        self._tasks = tasks
        self._closing = False

    def start(self, workload: Workload) -> None:
        self.by_id[workload.id] = workload
        if self._closing or workload.link.exit is not None:
            workload.stop(exit_report.SHUT_DOWN)
        self._tasks.start(self._run, workload)

    def reservation(self, group: RefId, label: str) -> Reservation:
        """Return the placement group that `label` is to go in, or raise PlacementError."""
        found = self.by_id.get(group)
        if not isinstance(found, Reservation) or found.stop_reason is not None:
            raise PlacementError(
                f"{label} cannot be placed: its placement group has been removed. Make a new one."
            )
        return found

    def stop_those_of(self, owner: str, reason: str) -> list[Future[None]]:
        """Stop what a process has started, and return a future for the end of each."""
        workloads = [workload for workload in self.by_id.values() if workload.owner == owner]
        for workload in () if self._closing else workloads:
            workload.stop(reason)
        return [workload.gone for workload in workloads]

    async def stop_all(self) -> None:
        self._closing = True
        workloads = list(self.by_id.values())
        for workload in workloads:
            workload.stop(exit_report.SHUT_DOWN)
        for workload in workloads:
            await workload.gone

    async def _run(self, workload: Workload) -> None:
        try:
            await workload.run()
        finally:
            del self.by_id[workload.id]
            workload.gone.settle(None)
