"""`pull`. It runs on a helper thread, and its waiter only waits."""

from typing import Any

from actorlite._core.future import Future, settled
from actorlite._core.operation import (
    Operation,
    Steps,
    stopping,
)
from actorlite._core.threads import ThreadPool
from actorlite._data.objects import Objects
from actorlite._rpc.link import Request
from actorlite._rpc.messages import Part
from actorlite._weights import manifest
from actorlite._weights.copier import Copier, reading_version, wait_past
from actorlite._weights.manifest import Named
from actorlite._weights.reader_state import ReaderState
from actorlite._weights.targets import ByQueue, TargetPlan, add_move
from actorlite_transports.arrays import tensors
from actorlite_transports.arrays.libraries import Buffer
from actorlite_transports.memory import cuda


class Pull(Operation[int]):
    """If its wait is cancelled, or times out, the wait ends only once the writes have."""

    def __init__(
        self,
        objects: Objects,
        reader_state: ReaderState,
        target: object,
        named: Named,
        helpers: ThreadPool,
    ) -> None:
        known = reader_state.known
        plan, known.plan = known.plan, None  # ours alone, until we give it back
        if plan is None or not named.fits(plan.fingerprint):
            plan = TargetPlan(named)
            again = Named(manifest.as_mapping(target) or {})
            if (name := again.moved(plan.fingerprint)) is not None:
                raise ValueError(
                    f"The target gives a new copy of {name!r} each time, so it cannot be filled in "
                    "place. Pass dict(module.named_parameters()), or use stream()."
                )
        self._stop = reader_state.stop
        job = _Filling(reader_state, Copier(objects, reader_state), named, plan, helpers)
        super().__init__("pull()", helpers.run(job.run))
        named.hold()

    def _steps(self) -> Steps[int]:
        return stopping("pull()", super()._steps(), self._stop_writing)

    def _stop_writing(self) -> Future[Any]:
        self._stop.settle(None)
        return self._future


class _Filling:
    def __init__(
        self,
        reader_state: ReaderState,
        copier: Copier,
        named: Named,
        plan: TargetPlan,
        helpers: ThreadPool,
    ) -> None:
        self._reader_state = reader_state
        self._copier = copier
        self._named = named
        self._plan = plan
        self._helpers = helpers
        self._detours: dict[int, Buffer] = {}
        self._passed: Future[Any] = settled(None)

    def run(self) -> int:
        reader_state, index, last = self._reader_state, 0, False
        with reading_version(reader_state, self._copier):
            try:
                while not last:
                    part = reader_state.next_part()
                    self._write(part, index)
                    if part.last:
                        self._check_in_place()
                    index, last, mark = index + 1, part.last, self._copier.mark()
                    if last or not mark[0]:
                        answer = self._confirm(self._passed, mark, index)
                    else:  # the next part's copies can queue up behind these meanwhile
                        self._passed = self._helpers.run(self._confirm, self._passed, mark, index)
                reader_state.confirm(answer)
            finally:
                self._passed.block()
                del self._named
        reader_state.known.plan = self._plan
        assert reader_state.version is not None
        return reader_state.version

    def _write(self, part: Part, index: int) -> None:
        reader_state, named, copier = self._reader_state, self._named, self._copier
        if not index:
            self._check_in_place()
        stale = self._plan.manifest is not None and self._plan.manifest is not reader_state.manifest
        if stale:
            self._plan = TargetPlan(named)
        self._plan.match(
            reader_state.manifest, reader_state.whole or part.last, untouched=not index
        )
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
        self, earlier: Future[Any], mark: tuple[list[cuda.Fence], list[object]], parts: int
    ) -> Request[Any]:
        wait_past(mark)
        earlier.block()
        earlier.result()
        return self._reader_state.acknowledge(parts)
