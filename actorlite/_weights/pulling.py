"""Implements `pull`, which fills the user's tensors with one version, a part at a time."""

from functools import partial
from typing import Any

from actorlite._core.future import Future, has_failed, settled, until
from actorlite._core.operation import Operation, Steps, stopping
from actorlite._data.descriptors import Descriptor
from actorlite._data.destinations import InPlace, Viewer, Wanted
from actorlite._data.plans import CopyPlan
from actorlite._weights import manifest
from actorlite._weights.manifest import Named
from actorlite._weights.reader_state import ReaderState
from actorlite._weights.target_plan import TargetPlan
from actorlite_transports.arrays.streams import await_pinned, current_streams


class Pull(Operation[int]):
    """Runs on a helper thread. If its waiter gives up, the wait ends only once the writes have."""

    def __init__(self, state: ReaderState, target: object, named: Named) -> None:
        try:
            state.seek()  # its answer comes while the target is checked
            plan = _plan_for(state, target, named)
        except BaseException as error:
            state.end(str(error))
            raise
        self._stop = state.stop
        super().__init__("pull()", state.run(_pull, state, _Weights(state, named, plan)))

    def _steps(self) -> Steps[int]:
        return stopping("pull()", super()._steps(), self._stop_writing)

    def _stop_writing(self) -> Future[Any]:
        self._stop.settle(None)
        return self._future


def _plan_for(state: ReaderState, target: object, named: Named) -> TargetPlan:
    plan: TargetPlan | None
    plan, state.known.plan = state.known.plan, None  # ours alone, until we give it back
    if plan is None or not named.fits(plan.fingerprint) or named.first_short(plan.fingerprint):
        plan = TargetPlan(named)
        again = Named(manifest.as_mapping(target) or {})
        if (name := again.moved(plan.fingerprint)) is not None:
            raise ValueError(
                f"The target gives a new copy of {name!r} each time, so it cannot be filled in "
                "place. Pass dict(module.named_parameters()), or use stream()."
            )
    return plan


class _Weights(InPlace):
    """Acts as the destination of each part in turn."""

    def __init__(self, state: ReaderState, named: Named, plan: TargetPlan) -> None:
        super().__init__(current_streams())
        self.target_plan = plan
        self.index = 0  # of the part
        self.is_last = False
        self.tensors = named.tensors
        self._state = state
        self._named = named
        self._unmarked = False  # torch has not yet been told that they have changed

    def prepare(self, descriptor: Descriptor) -> Wanted:
        state, plan = self._state, self.target_plan
        if not self.index:
            self._check_in_place()
            await_pinned(plan.pinned, self.streams)
        if plan.manifest is not None and plan.manifest is not state.manifest:
            plan = self.target_plan = TargetPlan(self._named)
        plan.match(state.manifest, state.whole or self.is_last, untouched=not self.index)
        self.planner, self.names = plan.planner, plan.labels
        return plan.part(self.index).nbytes

    def plan(self, view: Viewer) -> CopyPlan:
        self._unmarked = not self.index
        return self.target_plan.part(self.index)

    def finish(self) -> None:
        self.mark_changed()  # only now, so that a GPU copies meanwhile
        if self.is_last:
            self._check_in_place()
            self.check_shared_memory()

    def mark_changed(self) -> None:
        if self._unmarked:
            self._unmarked = False
            self._named.mark_changed()

    def close(self) -> None:
        """Let go of the user's tensors, before the user hears that the pull has ended."""
        self.mark_changed()
        del self._named, self.tensors

    def _check_in_place(self) -> None:
        if (name := self._named.moved(self.target_plan.fingerprint)) is not None:
            raise ValueError(
                f"{name!r} was given other memory during pull(). Await the pull first."
            )


def _pull(state: ReaderState, weights: _Weights) -> int:
    try:
        with state.reading():
            earlier: Future[Any] = settled(None)
            while True:
                part = state.next_part()
                weights.is_last = part.last
                copied = state.transfer(part, weights)
                weights.index += 1
                # The next part's copies queue up on the GPU behind these. Parts are acknowledged in
                # order, as each acknowledgement lets the publisher fill a bucket again.
                earlier = until([earlier, copied], has_failed)
                if part.last:
                    break
                earlier.subscribe(partial(state.acknowledge, weights.index))
            earlier.block()
            state.confirm(weights.index)
    finally:
        weights.close()
    state.known.plan = weights.target_plan
    assert state.version is not None
    return state.version
