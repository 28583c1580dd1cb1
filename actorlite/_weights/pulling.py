"""Implements `pull`, which fills the user's tensors with one version, a part at a time."""

from functools import partial
from typing import Any, NamedTuple

from actorlite._core.future import Future, has_failed, settled, until
from actorlite._core.operation import Operation, Steps, stopping
from actorlite._data.destinations import InPlace
from actorlite._weights import attachments, loaders, manifest
from actorlite._weights.loaders import ForLoader
from actorlite._weights.named import Named, as_mapping
from actorlite._weights.reader_state import ReaderState, Subscription
from actorlite._weights.relays import PartPlan, Relays
from actorlite._weights.reshard import Catalog
from actorlite._weights.target_plan import Rules, TargetPlan
from actorlite_transports.arrays.streams import Streams, await_pinned, current_streams

_MOST_AT_ONCE = 4  # parts that are on their way from other hosts; each may take scratch memory


class _Rest(NamedTuple):
    """Lists what is left to do for a target once its tensors are filled."""

    target: object
    extras: list[str]
    for_loaders: dict[str, ForLoader]


class _Outcome(NamedTuple):
    version: int
    names: set[str]
    extras: list[bytes]  # each rank's pickle


class Pull(Operation[int]):
    """Runs on a helper thread. If its waiter gives up, the wait ends only once the writes have."""

    def __init__(
        self, state: ReaderState, relays: Relays, target: object, named: Named, rules: Rules
    ) -> None:
        try:
            state.seek()  # its answer comes while the target is checked
            plan = _plan_for(state, target, named)
        except BaseException as error:
            state.end(str(error))
            raise
        weights = _Weights(named, plan)
        rest = [_Rest(target, list(named.extras), named.for_loaders)]
        finish = partial(
            _finish, rest if named.extras or named.for_loaders else [], weights.streams
        )
        self._stop = state.stop
        super().__init__("pull()", state.run(_pull, state, relays, weights, rules), finish)

    def _steps(self) -> Steps[int]:
        return stopping("pull()", super()._steps(), self._stop_writing)

    def _stop_writing(self) -> Future[Any]:
        self._stop.offer(None)
        return self._future


def _finish(unfinished: list[_Rest], streams: Streams, outcome: _Outcome) -> int:
    """Do the part of a pull that runs the user's code. This is for the waiter's thread."""
    for target, names, for_loaders in unfinished:
        extras = attachments.load_extras(outcome.extras) if names else {}
        wanted = {
            name: extras[name] for name in names if name in extras and name not in for_loaders
        }
        attachments.set_extras(target, wanted, streams)
        loaders.pass_on(for_loaders, outcome.names, extras, streams)
    unfinished.clear()
    return outcome.version


def _plan_for(state: ReaderState, target: object, named: Named) -> TargetPlan:
    plan: TargetPlan | None
    plan, state.known.plan = state.known.plan, None  # ours alone, until we give it back
    if plan is None or not named.fits(plan.fingerprint) or named.first_short(plan.fingerprint):
        plan = TargetPlan(named)
        again = Named(as_mapping(target) or {})
        if (name := again.moved(plan.fingerprint)) is not None:
            raise ValueError(
                f"The target gives a new copy of {name!r} each time, so it cannot be filled in "
                "place. Pass dict(module.named_parameters()), or use stream()."
            )
    return plan


class _Weights(InPlace):
    """Holds the user's tensors for as long as they are being written."""

    def __init__(self, named: Named, plan: TargetPlan) -> None:
        super().__init__(current_streams())
        self.target_plan = plan
        self.names, self.tensors = plan.labels, named.tensors
        self.is_checked = False
        self._named = named
        self._is_unmarked = False  # torch has not yet been told that they have changed

    def begin(self, state: ReaderState, rules: Rules) -> None:
        self._check_in_place()
        self.target_plan.begin(state.catalog, state.ranks, rules)
        self.overlaps = self.target_plan.overlaps
        await_pinned(self.target_plan.pinned, self.streams)

    def plan_next(self, state: ReaderState, subscription: Subscription) -> PartPlan:
        plan, rank, index = self.target_plan, subscription.rank, subscription.taken
        if state.catalog is not None:
            chunks = state.catalog.manifests[rank].parts[index]
        else:
            part = subscription.parts[0]
            share = manifest.decode(part.manifest)
            plan.add(Catalog([share]), part.last, untouched=not index)
            (chunks,) = share.parts
        self._is_unmarked = True
        return plan.part(rank, index, chunks)

    def check(self) -> None:
        """Do all that follows the last copy, which a GPU may still be running."""
        self._mark_changed()
        self._check_in_place()
        self.check_shared_memory()
        self.is_checked = True

    def close(self) -> None:
        """Let go of the user's tensors, before the user hears that the pull has ended."""
        self._mark_changed()
        self._to_check.clear()
        del self._named, self.tensors

    def _mark_changed(self) -> None:
        if self._is_unmarked:
            self._is_unmarked = False
            self._named.mark_changed()

    def _check_in_place(self) -> None:
        if (name := self._named.moved(self.target_plan.fingerprint)) is not None:
            raise ValueError(
                f"{name!r} was given other memory during pull(). Await the pull first."
            )


def _pull(state: ReaderState, relays: Relays, weights: _Weights, rules: Rules) -> _Outcome:
    try:
        with state.reading():
            state.open()
            weights.begin(state, rules)
            copies = _read_parts(state, relays, weights)
            if not weights.is_checked:
                weights.check()
            until(copies, has_failed).block()
            state.confirm(*state.subscriptions)
    finally:
        weights.close()
    state.known.plan = weights.target_plan
    assert state.version is not None
    extras = [each.attachment for each in state.subscriptions]
    return _Outcome(state.version, weights.target_plan.seen, extras)


def _read_parts(state: ReaderState, relays: Relays, weights: _Weights) -> list[Future[Any]]:
    """Read parts in the order in which they come, and return futures for the GPU's share of that.

    Any fixed order could deadlock, as a publisher fills a bucket only once all readers are done
    with the one before the last.
    """
    copies: list[Future[Any]] = [settled(None) for _ in state.subscriptions]
    jobs: dict[Subscription, Future[Future[None]]] = {}

    def note(subscription: Subscription, copied: Future[None]) -> None:
        # The next part's copies queue up on the GPU behind these. Parts are acknowledged in order,
        # as each acknowledgement lets the publisher fill a bucket again.
        both = copies[subscription.rank] = until([copies[subscription.rank], copied], has_failed)
        if not subscription.has_ended:
            both.subscribe(partial(subscription.acknowledge, subscription.taken))

    left = list(state.subscriptions)
    while left or jobs:
        has_room = len(jobs) < _MOST_AT_ONCE
        idle = [each for each in left if each not in jobs and (each.is_near or has_room)]
        for each in state.ready(idle, *jobs.values()):
            if not each.is_near and len(jobs) >= _MOST_AT_ONCE:
                continue
            plan, part = weights.plan_next(state, each), each.take()
            left.remove(each)
            left += [] if part.last else [each]  # behind the others
            read = partial(relays.read, state, each, part, plan, weights)
            if each.is_near or not (left or jobs):
                note(each, read(None if left or jobs else weights.check))
            else:
                jobs[each] = state.start(read)
        for each in [each for each, job in jobs.items() if job.done]:
            note(each, jobs.pop(each).result())
    return copies
