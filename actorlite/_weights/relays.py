"""Reads one part, and lets the readers on a host share what has to cross the network.

The publisher names the first reader on a host that asks for some bytes. That one fetches them into
its own store, as a *relay*, and they all copy from there. Whatever goes wrong with a relay, each
reader can still fetch the bytes for itself.
"""

import functools
import hashlib
from collections.abc import Callable, Iterable

import msgspec

from actorlite._core.future import Future, settled
from actorlite._data import plans
from actorlite._data.descriptors import Descriptor
from actorlite._data.destinations import Destination, InPlace, Viewer, Wanted, Write
from actorlite._data.objects import Objects
from actorlite._data.plans import CopyPlan, Move, Packing
from actorlite._data.transfer import Source
from actorlite._errors import ActorliteError, StoreFullError
from actorlite._rpc.link import Link
from actorlite._rpc.messages import AskRelay, ClaimRelay, DropRelays, Part, Relayed, RelayId
from actorlite._weights.buckets import Bucket
from actorlite._weights.reader_state import ReaderState, Subscription
from actorlite_transports.memory.layout import Lane
from actorlite_transports.memory.limits import available_memory

_HOST = Lane("numpy", None)
_SHARE_OF_FREE_MEMORY = 1 / 4  # that all of one process's relays may take
UNASKED_SECONDS = 120.0  # after which a relay is dropped if no other reader has come for it


class PartPlan:
    """Holds the moves out of one part, and the plans for both ways of making them."""

    def __init__(self, moves: Iterable[Move], is_near: bool) -> None:
        self._moves = [] if is_near else list(moves)
        self.direct = CopyPlan(self._moves or moves)

    @functools.cached_property
    def packing(self) -> Packing:
        (packing,) = plans.pack(self._moves)
        return packing

    @functools.cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(msgspec.msgpack.encode(self.packing.copies)).digest()

    @functools.cached_property
    def from_relay(self) -> CopyPlan:
        return CopyPlan(self.packing.moves)

    def into_relay(self, address: int) -> CopyPlan:
        plan = CopyPlan()
        for buffer, copies in self.packing.copies.items():
            nbytes = sum(copy.nbytes * copy.rows for copy in copies)
            plan.add(_HOST, buffer, nbytes, (copy.shifted(0, address) for copy in copies))
        return plan


class _Planned(Destination):
    """Runs one plan, whose detours go to `targets`."""

    def __init__(self, plan: CopyPlan, targets: InPlace, is_counted: bool = True) -> None:
        self.streams = targets.streams
        self.is_counted = is_counted
        self._plan = plan
        self._targets = targets
        self.then: Callable[[], None] = lambda: None

    def prepare(self, descriptor: Descriptor) -> Wanted:
        return self._plan.nbytes

    def plan(self, view: Viewer) -> CopyPlan:
        return self._plan

    def write(self, lane: Lane, writes: Iterable[Write]) -> None:
        self._targets.write(lane, writes)

    def finish(self) -> None:
        self.then()


class _IntoRelay(_Planned):
    def __init__(self, plan: PartPlan, targets: InPlace, bucket: Bucket) -> None:
        super().__init__(plan.into_relay(bucket.address), targets)
        self._bucket = bucket  # for as long as the transfer may write to it


class _Relay(Future[Bucket | None]):
    """Is settled once it has been filled, or with None if it never will be."""

    is_asked_for = False


class Relays:
    """Keeps this process's relays. Threads share them by single operations."""

    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._relays: dict[RelayId, _Relay] = {}
        objects.links.handlers.update({AskRelay: self._on_ask, DropRelays: self._on_drop})

    def read(
        self,
        state: ReaderState,
        subscription: Subscription,
        part: Part,
        plan: PartPlan,
        targets: InPlace,
        last_step: Callable[[], None] | None = None,
    ) -> Future[None]:
        """Make a part's moves. The future is settled once a GPU, if any, has run them.

        With a `last_step`, nothing else is left to read. That step runs while the GPU copies.
        """

        def transfer(source: Source, copies: CopyPlan, is_counted: bool = True) -> Future[None]:
            destination = _Planned(copies, targets, is_counted)
            destination.then = last_step or destination.then
            return state.transfer(source, destination, is_last=last_step is not None)

        if not plan.direct.nbytes:
            return settled(None)
        source, me = state.source_of(subscription, part), self._objects.links.me
        if not subscription.is_near and (
            relay := self._find(state, subscription, source, plan, targets)
        ):
            try:
                return transfer(relay, plan.from_relay, is_counted=relay.stored[0] != me)
            except ActorliteError:
                state.wait()
        return transfer(source, plan.direct)

    def drop(self, chosen: Callable[[RelayId], bool]) -> None:
        for relay in filter(chosen, list(self._relays)):
            self._relays.pop(relay, None)

    def _find(
        self,
        state: ReaderState,
        subscription: Subscription,
        source: Source,
        plan: PartPlan,
        targets: InPlace,
    ) -> Source | None:
        """Return the relay of these bytes once it is filled, which it may fall to us to do."""
        links, publisher, bucket = self._objects.links, subscription.link, None
        assert state.version is not None
        name = RelayId(
            state.channel, publisher.peer, state.version, subscription.taken - 1, plan.digest
        )
        # Another reader may hear that it is ours before we do.
        is_new = self._relays.setdefault(name, mine := _Relay()) is mine
        try:
            claim = state.ask(publisher, ClaimRelay(links.next_id(), name, state.host))
            state.wait(claim, subscription)
            first = claim.value.peer if claim.done and claim.error is None else ""
            if first == links.me and is_new and (unfilled := self._allocate(plan.packing.size)):
                state.transfer(source, _IntoRelay(plan, targets, unfilled))
                bucket = unfilled
        finally:
            mine.settle(bucket)
            if is_new and bucket is None:
                self._relays.pop(name, None)
        if bucket is not None:
            links.io.call(links.io.loop.call_later, UNASKED_SECONDS, self._drop_if_unasked, name)
            return Source((first, bucket.number), self._describe(bucket), keep=bucket)
        return self._ask(state, links.to(first), name) if first else None

    def _allocate(self, nbytes: int) -> Bucket | None:
        try:
            filled = (relay.value for relay in list(self._relays.values()) if relay.done)
            held = sum(bucket.size for bucket in filled if bucket is not None)
            has_room = held + nbytes <= (held + available_memory()) * _SHARE_OF_FREE_MEMORY
            return Bucket(self._objects, None, nbytes) if has_room else None
        except StoreFullError:
            return None

    def _ask(self, state: ReaderState, link: Link, name: RelayId) -> Source | None:
        request, silent = state.ask(link, AskRelay(link.next_id(), name)), Future[None]()
        self._objects.reader.liveness.watch(link, request, silent.fail)
        state.wait(request, silent)
        if not request.done or request.error is not None or not request.value.stored:
            return None
        return Source((link.peer, request.value.stored), request.value.descriptor)

    def _describe(self, bucket: Bucket) -> bytes:
        return self._objects.store.descriptor_of(bucket.number)

    def _drop_if_unasked(self, name: RelayId) -> None:
        if (relay := self._relays.get(name)) is not None and not relay.is_asked_for:
            self._relays.pop(name, None)

    def _on_ask(self, link: Link, ask: AskRelay) -> None:
        def answer() -> None:
            bucket = None if relay is None else relay.value
            link.send(
                Relayed(ask.id, *(bucket.number, self._describe(bucket)) if bucket else (0, b""))
            )

        if (relay := self._relays.get(ask.relay)) is None:
            link.send(Relayed(ask.id, 0, b""))
        else:
            relay.is_asked_for = True
            relay.subscribe(answer)

    def _on_drop(self, link: Link, drop: DropRelays) -> None:
        def is_spent(relay: RelayId) -> bool:
            is_early = drop.parts is None or relay.part < drop.parts
            return is_early and (relay.channel, relay.publisher, relay.version) == which

        which = drop.channel, link.peer, drop.version
        self.drop(is_spent)
