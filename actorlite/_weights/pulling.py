"""`pull`. It runs on a helper thread, and its waiter only waits."""

import asyncio
from collections.abc import Generator
from typing import Any

from actorlite._objects.objects import Objects
from actorlite._weights import manifest
from actorlite._weights.attendance import Attendance
from actorlite._weights.copier import Copier, attending, wait_past
from actorlite._weights.manifest import Named
from actorlite._weights.targets import ByQueue, TargetPlan, add_move
from actorlite._wire.link import Request
from actorlite._wire.messages import Part
from actorlite._wire.operation import Operation
from actorlite._wire.pending import Pending, settled
from actorlite._wire.threads import Helpers
from actorlite_transports import cuda, tensors
from actorlite_transports.libraries import Flat


class Pull(Operation[int]):
    """If its wait is cancelled, or times out, the wait ends only once the writes have."""

    def __init__(
        self,
        objects: Objects,
        attendance: Attendance,
        target: object,
        named: Named,
        helpers: Helpers,
    ) -> None:
        known = attendance.known
        plan, known.plan = known.plan, None  # ours alone, until we give it back
        if plan is None or not named.fits(plan.fingerprint):
            plan = TargetPlan(named)
            again = Named(manifest.as_mapping(target) or {})
            if (name := again.moved(plan.fingerprint)) is not None:
                raise ValueError(
                    f"The target gives a new copy of {name!r} each time, so it cannot be filled in "
                    "place. Pass dict(module.named_parameters()), or use stream()."
                )
        self._stop = attendance.stop
        job = _Filling(attendance, Copier(objects, attendance), named, plan, helpers)
        super().__init__("pull()", helpers.run(job.run))
        named.hold()

    def __await__(self) -> Generator[Any, None, int]:
        try:
            return (yield from super().__await__())
        except asyncio.CancelledError:
            self._stop.settle(None)
            yield from self._pending.await_stubbornly()
            raise

    def _block(self, timeout: float | None) -> bool:
        done = False
        try:
            done = super()._block(timeout)
        finally:
            if not done:
                self._stop.settle(None)
                self._pending.block()
        if not done:
            raise TimeoutError(f"pull() did not finish in {timeout} s, and was stopped.")
        return True


class _Filling:
    def __init__(
        self,
        attendance: Attendance,
        copier: Copier,
        named: Named,
        plan: TargetPlan,
        helpers: Helpers,
    ) -> None:
        self._attendance = attendance
        self._copier = copier
        self._named = named
        self._plan = plan
        self._helpers = helpers
        self._detours: dict[int, Flat] = {}
        self._passed: Pending[Any] = settled(None)

    def run(self) -> int:
        attendance, index, last = self._attendance, 0, False
        with attending(attendance, self._copier):
            try:
                while not last:
                    part = attendance.next_part()
                    self._write(part, index)
                    if part.last:
                        self._check_in_place()
                    index, last, mark = index + 1, part.last, self._copier.mark()
                    if last or not mark[0]:
                        answer = self._confirm(self._passed, mark, index)
                    else:  # the next part's copies can queue up behind these meanwhile
                        self._passed = self._helpers.run(self._confirm, self._passed, mark, index)
                attendance.confirm(answer)
            finally:
                self._passed.block()
                del self._named
        attendance.known.plan = self._plan
        assert attendance.version is not None
        return attendance.version

    def _write(self, part: Part, index: int) -> None:
        attendance, named, copier = self._attendance, self._named, self._copier
        if not index:
            self._check_in_place()
        stale = self._plan.manifest is not None and self._plan.manifest is not attendance.manifest
        if stale:
            self._plan = TargetPlan(named)
        self._plan.match(attendance.manifest, attendance.whole or part.last, untouched=not index)
        queues, awkward = self._plan.part(index)
        try:
            copier.copy(part, queues)
        finally:
            if not index:
                named.mark_changed()
        for position, row in awkward:  # one at a time, so the extra memory is one tensor's
            target = manifest.describe("", named.tensors[position])
            if position not in self._detours:
                self._detours[position] = tensors.allocate(target.layout, copier.streams)
            add_move(queues := ByQueue(), self._detours[position], row)
            copier.copy(part, queues)
            if row[1] + row[2] == target.layout.nbytes:
                tensors.assign(target, self._detours.pop(position).tensor, copier.streams)

    def _check_in_place(self) -> None:
        if (name := self._named.moved(self._plan.fingerprint)) is not None:
            raise ValueError(
                f"{name!r} was given other memory during pull(). Await the pull first."
            )

    def _confirm(
        self, earlier: Pending[Any], mark: tuple[list[cuda.Fence], list[object]], parts: int
    ) -> Request[Any]:
        wait_past(mark)
        earlier.block()
        earlier.take()
        return self._attendance.took(parts)
