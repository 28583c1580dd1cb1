"""Implements `stream`, which gives one version as new tensors, about a bucket at a time."""

import asyncio
import heapq
import itertools
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from typing import Any, NamedTuple, Self

from msgspec.structs import replace

from actorlite._core.future import Future, settled, until
from actorlite._core.operation import Awaited, Operation, Steps, blocking, nothing
from actorlite._data import plans
from actorlite._data.descriptors import Chunk
from actorlite._data.destinations import InPlace
from actorlite._data.plans import Move, Role, Target
from actorlite._data.transfer import explained
from actorlite._errors import TransferError
from actorlite._rpc.messages import Part
from actorlite._weights import attachments, manifest
from actorlite._weights.reader_state import ReaderState, Subscription
from actorlite._weights.relays import PartPlan, Relays
from actorlite._weights.reshard import Catalog, Entry, Resharder, Unreadable
from actorlite_transports.arrays import tensors
from actorlite_transports.arrays.streams import Streams, current_streams
from actorlite_transports.memory import cuda

_Batches = Generator[list[tuple[str, Any]], None, None]


class WeightStream:
    """Gives one version as (name, tensor), by `for` or `async for`. The tensors are new.

    They are read about a bucket at a time. `version` is None until the first has come.
    """

    def __init__(self, state: ReaderState, relays: Relays, size: int) -> None:
        self._state = state
        self._io = state.objects.links.io
        self._batches = _batches(state, relays, current_streams(), size)
        self._ready = deque[tuple[str, Any]]()
        self._next: Future[Any] | None = None
        self._closed: Future[Any] | None = None
        self._complete = False

    @property
    def version(self) -> int | None:
        return self._state.version

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[str, Any]:
        if (item := blocking(self._next_item())) is None:
            raise StopIteration
        return item

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[str, Any]:
        if (item := await Awaited(self._next_item())) is None:
            raise StopAsyncIteration
        return item

    def _next_item(self) -> Steps[tuple[str, Any] | None]:
        try:
            while (wait := self._advance()) is not None:
                yield wait
        except asyncio.CancelledError:
            self.close()
            raise
        cuda.select_home()  # a helper may have been the first to use the GPU
        return self._ready.popleft() if self._ready else None

    def close(self) -> Operation[None]:
        """Give up the rest. A publisher that is waiting for this reader fails."""
        if self._closed is None:
            self._state.stop.offer(None)
            self._ready.clear()
            self._closed = self._io.run(_close, self._next, self._batches)
        return Operation("Closing a stream", until([self._closed], lambda _: False), nothing)

    aclose = close

    def __del__(self) -> None:
        if self._closed is None:
            self._state.stop.offer(None)
            self._io.run(_close, self._next, self._batches)

    def _advance(self) -> Future[Any] | None:
        while not self._ready and self._closed is None:
            self._next = self._next or self._state.run(next, self._batches, None)
            if not self._next.done:
                return self._next
            fetched, self._next = self._next, None
            if fetched.error is not None or fetched.value is None:
                self._closed = settled(None)
                fetched.result()
                pickles = [each.attachment for each in self._state.subscriptions]
                self._ready += attachments.load_extras(pickles).items()
                self._complete = True
            else:
                self._ready += fetched.value
                fetched.value.clear()
        if not self._ready and not self._complete:  # or part of a version would pass for the whole
            raise TransferError("This stream was closed, or failed, before its end. Open another.")
        return None


async def _close(running: Future[Any] | None, batches: _Batches) -> None:
    if running is not None:
        await running
    batches.close()  # which does not block, as no copy runs between two batches


class _NewTensors(InPlace):
    """Plans a whole tensor for each name, and makes it when its first piece is read."""

    def __init__(self, state: ReaderState, streams: Streams) -> None:
        super().__init__(streams)
        self.resharder = Resharder(state.ranks)
        self.tensors: dict[int, Any] = {}
        self._objects = state.objects
        self._same_process = [each.peer for each in state.publishers] == [state.objects.links.me]
        self._targets: list[Target] = []
        self._names: dict[int, list[str]] = {}  # of each tensor that has not been given out
        self._left: dict[int, int] = {}  # the bytes that each of those lacks
        self._complete: list[int] = []

    def add(self, catalog: Catalog) -> None:
        self.resharder.use(catalog)
        positions: dict[Entry, int] = {}
        for name, entry in catalog.entries.items():
            position = positions.setdefault(entry, len(self._targets))
            self._names.setdefault(position, []).append(name)
            if position < len(self._targets):
                continue  # it is tied to an earlier one
            theirs = catalog.whole(entry)
            here = tensors.moved(
                theirs, self._objects.reader.devices.gpu_for(theirs, self._same_process)
            )
            strides = tuple(stride * here.itemsize for stride in here.strides)
            self._targets.append(target := Target(position, 0, here, strides))
            self._left[position] = here.nbytes
            try:
                self.resharder.check(name)
                if here.nbytes:
                    self.resharder.add(name, (0,) * len(here.shape), target, Role.WRITE)
                else:
                    self._complete.append(self._made(target).position)
            except Unreadable as error:
                raise ValueError(str(error)) from None

    def moves(self, rank: int, chunks: list[Chunk]) -> Iterator[Move]:
        for move in plans.moves(chunks, self.resharder.reads(rank)):
            position = move.target.position
            self._left[position] -= move.piece.nbytes
            self._complete += [] if self._left[position] else [position]
            yield replace(move, target=self._made(move.target))

    def take_complete(self) -> list[tuple[str, Any]]:
        complete, self._complete, items = self._complete, [], list[tuple[str, Any]]()
        for position in complete:
            items += zip(self._names.pop(position), itertools.repeat(self.tensors.pop(position)))
        return items

    def _made(self, target: Target) -> Target:
        if (position := target.position) not in self.tensors:
            try:
                made = tensors.allocate(target.layout, self.streams, self._objects.engine.arena)
            except Exception as error:
                raise explained(error)  # noqa: B904 - which sets the cause
            self.tensors[position] = made.tensor
            self._targets[position] = replace(target, address=made.address)
        return self._targets[position]


class _Step(NamedTuple):
    progress: float  # the share of its rank's bytes that come before it
    subscription: Subscription
    part: Part
    chunks: list[Chunk]
    ends_part: bool


def _batches(state: ReaderState, relays: Relays, streams: Streams, size: int) -> _Batches:
    """Yield lists of (name, tensor), each once its publishers have confirmed it."""
    with state.reading():
        state.open()
        new, subscriptions = _NewTensors(state, streams), state.subscriptions
        if state.catalog is not None:
            new.add(state.catalog)
        left = len(subscriptions)
        # The ranks are read abreast, so that few tensors are unfinished at a time. Every stream
        # takes the same steps, and so none holds a bucket that another has to pass first.
        by_rank = (_steps(state, each, new, size // len(subscriptions)) for each in subscriptions)
        for _, each, part, chunks, ends_part in heapq.merge(
            *by_rank, key=lambda step: step.progress
        ):
            plan = PartPlan(new.moves(each.rank, chunks), each.is_near)
            relays.read(state, each, part, plan, new).block()
            if ends_part and not part.last:
                each.acknowledge(each.taken)  # so that its bucket is filled again meanwhile
            left -= ends_part and part.last
            if left:  # no rank is done before all are, so that all their publishes end alike
                state.confirm(each, behind=part.last or not ends_part)
            else:
                state.confirm(*subscriptions)
            yield new.take_complete()


def _steps(
    state: ReaderState, subscription: Subscription, new: _NewTensors, size: int
) -> Iterator[_Step]:
    parts = [] if state.catalog is None else state.catalog.manifests[subscription.rank].parts
    total, done = sum(chunk[2] for part in parts for chunk in manifest.chunks_in(part)), 0
    while not subscription.has_ended:
        while not state.ready([subscription]):
            pass
        part = subscription.take()
        if state.catalog is None:
            new.add(Catalog([share := manifest.decode(part.manifest)]))
            parts += share.parts
        groups = _in_groups(manifest.chunks_in(parts[subscription.taken - 1]), size)
        for group in groups:
            yield _Step(done / max(total, 1), subscription, part, group, group is groups[-1])
            done += sum(chunk[2] for chunk in group)


def _in_groups(chunks: Iterable[Chunk], size: int) -> list[list[Chunk]]:
    groups, room = [list[Chunk]()], size
    for chunk in chunks:
        if chunk[2] > room and groups[-1]:
            groups.append([])
            room = size
        groups[-1].append(chunk)
        room -= chunk[2]
    return groups
