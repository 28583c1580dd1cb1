"""Runs a copy plan over the routes that were chosen for it, one step at a time."""

import bisect
import contextlib
import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

from actorlite._core import timeline
from actorlite._data import plans
from actorlite._data.descriptors import BufferDescriptor, Chunk
from actorlite._data.destinations import Destination
from actorlite._data.detours import Detours, view
from actorlite._data.plans import Copy, CopyPlan, Move, Packing, Run
from actorlite._errors import RouteRefused
from actorlite._rpc.messages import Staged
from actorlite_transports.arrays import tensors
from actorlite_transports.arrays.libraries import Buffer
from actorlite_transports.errors import Unavailable
from actorlite_transports.interface import Export, Pair, Range, Transport
from actorlite_transports.memory import cuda, layout
from actorlite_transports.memory.arena import Arena
from actorlite_transports.memory.batch import Batch
from actorlite_transports.memory.layout import Lane, Layout, Library
from actorlite_transports.memory.region import Region
from actorlite_transports.registry import Route

# A staged read takes two windows of this size from the producer. Those on a GPU are larger, because
# two processes take turns on it, and each turn costs a fraction of a millisecond.
STAGED_ON_HOST = 64 << 20
STAGED_ON_GPU = 128 << 20
SCRATCH = 16 << 20  # holds a detour's pieces, if the library cannot read them where they are
_MOST_SETS_OF_DETOURS = 3  # that a plan keeps; snapshots take turns in a few places

Copies = Mapping[int, Sequence[Copy]]  # by buffer
Moved = Iterable[tuple[str, int]]  # (route, nbytes)
_Window = list[tuple[int, int, int, int]]  # (buffer, offset in it, target, nbytes)


class Leg(NamedTuple):
    """Lists the buffers that one lane reads by one route. They are all on one device."""

    lane: Lane
    route: Route
    pair: Pair
    buffers: list[int]
    last_resort: bool  # no other route is left for them

    @property
    def way(self) -> tuple[Pair, Route]:
        return self.pair, self.route


class Step(NamedTuple):
    """Holds as many copies as can be made without another answer from the producer."""

    leg: Leg
    copies: Copies  # if the route is not staged
    window: _Window  # if it is
    scratch: Packing | None = None  # its targets are then offsets in that
    detours: Sequence[Move] = ()  # that follow, from the scratch memory or else from the mapping


class Copier:
    """Makes one transfer's copies. One thread uses it at a time."""

    def __init__(
        self, peer: str, transports: Mapping[str, Transport], destination: Destination, arena: Arena
    ) -> None:
        self.buffers: Sequence[BufferDescriptor] = ()
        self.handles: dict[tuple[int, str], bytes] = {}  # by buffer and route
        self._peer = peer
        self._transports = transports
        self._destination = destination
        self._arena = arena
        self._regions: dict[Route, dict[int, Region]] = {}  # mappings, by buffer
        self._plan = CopyPlan()
        self._scratch: tuple[Packing, Buffer] | None = None
        self._fences: list[cuda.Fence] = []
        self._in_use: list[object] = []  # by the copies that those fences follow

    @property
    def queued(self) -> bool:
        """Return whether a GPU may still be running copies."""
        return bool(self._fences)

    def unmapped(self, leg: Leg) -> list[int]:
        """Return the leg's buffers that the producer has to export. We hold on to the others."""
        mappings = self._transports[leg.route.name].mappings(self._peer, leg.route.lands_on)
        found = {n: mappings.get(self.buffers[n].region) for n in leg.buffers}
        held = {n: region for n, region in found.items() if region is not None}
        self._regions.setdefault(leg.route, {}).update(held)
        return [] if len(held) == len(found) else [n for n in found if n not in held]

    def region(self, leg: Leg, buffer: int) -> Region:
        """Return the mapping that a buffer is in."""
        regions = self._regions[leg.route]
        if buffer not in regions:
            with self._by(leg) as transport:
                regions[buffer] = transport.map(self._peer, self._export(leg, buffer))
        return regions[buffer]

    def steps(self, plan: CopyPlan, legs: Sequence[Leg]) -> list[Step]:
        """Cut the plan into steps, each of which needs one scratch buffer at most."""
        self._plan, steps = plan, []
        for leg in legs:
            planned = plan.copies.get(leg.lane, {})
            if copies := {n: planned[n] for n in leg.buffers if planned.get(n)}:
                steps += _cut(leg, copies, None)
            by_buffer = plan.detours.get(leg.lane, {})
            if not (detours := [move for n in leg.buffers for move in by_buffer.get(n, ())]):
                continue
            if self.is_in_reach(leg):
                steps.append(Step(leg, {}, [], None, detours))
                continue
            if (key := (leg.lane, "scratch", *leg.buffers)) not in plan.batches:
                plan.batches[key] = list(plans.pack(detours, SCRATCH))
            for scratch in plan.batches[key]:
                *earlier, last = _cut(leg, scratch.copies, scratch)
                steps += [*earlier, last._replace(detours=scratch.moves)]
        return steps

    def run(self, step: Step, staged: Staged | None) -> None:
        """Make a step's copies, or on a GPU queue them."""
        leg, scratch, began = step.leg, step.scratch, timeline.on and timeline.now()
        base = 0 if scratch is None else self._scratch_for(leg.lane, scratch).address
        if staged is not None:
            self._copy_window(step, staged, base)
        elif not step.copies:
            self._detour_in_place(leg, step.detours)
        elif self._transports[leg.route.name].maps:
            self._copy_mapped(step, base)
        elif scratch is None and leg.lane.gpu is not None and leg.route.lands_on is not None:
            self._submit_prepared(step)
        else:
            for buffer, copies in step.copies.items():
                runs = _shifted(_runs(copies), self.buffers[buffer].offset, base)
                self._submit(leg, self._export(leg, buffer), runs)
        if scratch is not None and step.detours:
            self._unpack(leg.lane, scratch)
        if began:
            nbytes = sum(c.nbytes * c.rows for copies in step.copies.values() for c in copies)
            nbytes += sum(entry[3] for entry in step.window)
            nbytes += 0 if scratch else sum(move.piece.nbytes for move in step.detours)
            timeline.add("transfer", leg.route.name, began, bytes=nbytes, source=self._peer)

    def clone(self, plan: CopyPlan, chunks: Sequence[Chunk], sources: Mapping[int, Buffer]) -> None:
        """Run a plan from another read's tensors, which hold what its chunks do."""
        places: dict[int, list[tuple[int, int, int]]] = {}  # by buffer: (offset, end, address here)
        for tensor, start, nbytes, buffer, offset in sorted(chunks, key=operator.itemgetter(4)):
            known = places.setdefault(buffer, [])
            if nbytes and (not known or offset + nbytes > known[-1][1]):  # it is inside no other
                known.append((offset, offset + nbytes, sources[tensor].address + start))

        def here(buffer: int, run: Run) -> Run:
            at = bisect.bisect(places[buffer], run[0], key=operator.itemgetter(0)) - 1
            offset, _, address = places[buffer][at]
            return address + run[0] - offset, run[1], run[2]

        def copy(lane: Lane, planned: Copies, base: int) -> None:
            runs = (here(n, run) for n, copies in planned.items() for run in _runs(copies))
            self._run_batch(lane, _batch(lane, lane.gpu, runs), base, 0, None)

        for lane, planned in plan.copies.items():
            copy(lane, planned, 0)
        for lane, by_buffer in plan.detours.items():
            for scratch in plans.pack(itertools.chain(*by_buffer.values()), SCRATCH):
                copy(lane, scratch.copies, self._scratch_for(lane, scratch).address)
                self._unpack(lane, scratch)

    def moved(self, legs: Sequence[Leg]) -> Moved:
        """Yield the bytes of tensors that the plan has moved by each leg."""
        for leg in legs:
            if leg.lane.library != "bytes" and (nbytes := self._plan.nbytes.get(leg.lane)):
                yield leg.route.name, sum(filter(None, map(nbytes.get, leg.buffers)))

    def drain(self) -> None:
        """Wait until the GPU has run every copy."""
        fences, self._fences = self._fences, []
        for fence in fences:
            fence.wait()
        self._in_use.clear()

    def close(self) -> None:
        """Let go of the destination, and of the producer's memory."""
        self._regions.clear()
        self._scratch = None
        del self._destination

    def is_in_reach(self, leg: Leg) -> bool:
        """Return whether the lane's library can take the producer's memory for its own."""
        is_mapped = self._transports[leg.route.name].maps and not leg.route.staged
        return is_mapped and leg.pair.source_gpu == leg.lane.gpu

    def _scratch_for(self, lane: Lane, packing: Packing) -> Buffer:
        if self._scratch is None or self._scratch[0] is not packing:
            name, size = cast(Library, lane.library), packing.size
            row, streams = (
                Layout(name, "uint8", (size,), (1,), size, lane.gpu),
                self._destination.streams,
            )
            self._scratch = packing, tensors.allocate(row, streams, self._arena)
        return self._scratch[1]

    def _unpack(self, lane: Lane, packing: Packing) -> None:
        """Make the detours out of the scratch memory, now that it is filled."""
        scratch, self._scratch = self._scratch_for(lane, packing), None
        views = [view(move, scratch.address, scratch) for move in packing.moves]
        self._write(lane, packing.moves, views)

    def _detour_in_place(self, leg: Leg, moves: Sequence[Move]) -> None:
        """Make detours straight from the mappings. What that takes is kept by address."""
        starts = {n: self.region(leg, n).address + self.buffers[n].offset for n in leg.buffers}
        known = self._plan.batches.setdefault((leg.lane, "detours", leg.buffers[0]), {})
        if (detours := known.get(key := tuple(starts.items()))) is None:
            if len(known) >= _MOST_SETS_OF_DETOURS:
                known.clear()
            detours = known[key] = Detours(moves, starts, leg.lane.gpu)
        for tiles in detours.tiles:
            try:
                tiles.run(self._stream(leg.lane))
            finally:
                self._fence(leg.lane, tiles)
        if detours.moves:
            self._write(leg.lane, detours.moves, detours.views)

    def _write(self, lane: Lane, detours: Sequence[Move], views: list[Any]) -> None:
        pairs = zip(detours, views, strict=True)
        try:
            self._destination.write(lane, ((m.target, m.piece.corner, m.role, v) for m, v in pairs))
        finally:
            if lane.gpu is not None:
                self._fence(lane, None)

    def _export(self, leg: Leg, buffer: int) -> Export:
        described, handle = self.buffers[buffer], self.handles[buffer, leg.route.name]
        return Export(described.region, described.size, handle, leg.route.lands_on, leg.last_resort)

    @contextlib.contextmanager
    def _by(self, leg: Leg) -> Iterator[Transport]:
        try:
            yield self._transports[leg.route.name]
        except (Unavailable, OSError, MemoryError) as error:
            lasting = isinstance(error, Unavailable)
            raise RouteRefused(leg.route.name, str(error), lasting, [leg.way]) from None

    def _copy_mapped(self, step: Step, base: int) -> None:
        """Copy all buffers in one batch, which is reused while their relative positions hold."""
        leg, regions, buffers = step.leg, self._regions[step.leg.route], self.buffers
        starts = [
            (regions.get(n) or self.region(leg, n)).address + buffers[n].offset for n in step.copies
        ]
        first = starts[0]
        shape = list(step.copies), [start - first for start in starts]
        key, batches = (leg.lane, leg.route, shape[0][0]), (step.scratch or self._plan).batches
        known, batch = batches.get(key, (None, None))
        if batch is None or known != shape:
            pairs = zip(shape[1], step.copies.values(), strict=True)
            runs = (run for start, copies in pairs for run in _shifted(_runs(copies), start, 0))
            batch = _batch(leg.lane, regions[shape[0][0]].gpu, runs)
            batches[key] = shape, batch
        self._run_batch(leg.lane, batch, base, first, None)

    def _submit_prepared(self, step: Step) -> None:
        """Read all buffers at once, as was prepared for this plan if they are the same ones."""
        leg, key = step.leg, (step.leg.lane, step.leg.route, next(iter(step.copies)))
        sources = [(self._export(leg, n), self.buffers[n].offset) for n in step.copies]
        known, submit = self._plan.batches.get(key, (None, None))
        with self._by(leg) as transport:
            if submit is None or known != (transport, sources):
                reads = [
                    (export, list(map(Range._make, _shifted(_runs(copies), offset, 0))))
                    for (export, offset), copies in zip(sources, step.copies.values(), strict=True)
                ]
                submit = transport.prepare(self._peer, reads)
                self._plan.batches[key] = (transport, sources), submit
            submit(self._stream(leg.lane))

    def _copy_window(self, step: Step, staged: Staged, base: int) -> None:
        leg, (offsets, _) = step.leg, layout.pack(entry[3] for entry in step.window)
        lands_on = leg.route.lands_on
        export = Export(staged.region, staged.size, staged.handle, lands_on, leg.last_resort)
        pairs = zip(offsets, step.window, strict=True)
        runs = [(staged.offset + at, base + target, n) for at, (_, _, target, n) in pairs]
        if self._transports[leg.route.name].maps:
            with self._by(leg) as transport:
                region = transport.map(self._peer, export)
            batch = _batch(leg.lane, region.gpu, runs)
            self._run_batch(leg.lane, batch, 0, region.address, region)
        else:
            self._submit(leg, export, runs)
        self.drain()  # the next request lets the producer reuse this window

    def _submit(self, leg: Leg, export: Export, runs: Iterable[Run]) -> None:
        if leg.route.lands_on == leg.lane.gpu:
            with self._by(leg) as transport:
                ranges = list(map(Range._make, runs))
                transport.submit(self._peer, export, ranges, self._stream(leg.lane))
            return
        # The route ends on the host, so the bytes stop in a buffer on their way to the GPU.
        for window in _windows(((0, *run) for run in runs), STAGED_ON_HOST):
            offsets, size = layout.pack(entry[3] for entry in window)
            block, pairs = self._arena.allocate(size), list(zip(offsets, window, strict=True))
            with self._by(leg) as transport:
                ranges = [Range(of, block.address + at, n) for at, (_, of, _, n) in pairs]
                transport.submit(self._peer, export, ranges, 0)
            onward = _batch(leg.lane, None, ((at, target, n) for at, (_, _, target, n) in pairs))
            self.drain()  # the last buffer, which the GPU has been reading meanwhile
            self._run_batch(leg.lane, onward, 0, block.address, block)

    def _run_batch(self, lane: Lane, batch: Batch, base: int, source: int, keep: object) -> None:
        if lane.gpu is None:
            batch.run(base, source, 0)
        else:
            try:
                batch.run(base, source, self._stream(lane))
            finally:
                self._fence(lane, (batch, keep))

    def _fence(self, lane: Lane, keep: object) -> None:
        assert lane.gpu is not None
        self._in_use.append(keep)
        self._fences.append(cuda.Fence(lane.gpu, self._stream(lane)))

    def _stream(self, lane: Lane) -> int:
        return tensors.stream_handle(lane, self._destination.streams)


def _batch(lane: Lane, source_gpu: str | None, runs: Iterable[Run]) -> Batch:
    within = source_gpu is not None and source_gpu == lane.gpu
    return Batch(((target, source, n) for source, target, n in runs), lane.gpu, within)


def _runs(copies: Iterable[Copy]) -> Iterator[Run]:
    for copy in copies:
        if copy.rows == 1:
            yield copy.source, copy.target, copy.nbytes
        else:
            yield from copy.runs()


def _shifted(runs: Iterable[Run], source: int, target: int) -> Iterator[Run]:
    return ((source + of, target + at, nbytes) for of, at, nbytes in runs)


def _cut(leg: Leg, copies: Copies, scratch: Packing | None) -> list[Step]:
    if not leg.route.staged:
        return [Step(leg, copies, [], scratch)]
    runs = ((buffer, *run) for buffer, its in copies.items() for run in _runs(its))
    size = STAGED_ON_HOST if leg.route.lands_on is None else STAGED_ON_GPU
    return [Step(leg, {}, window, scratch) for window in _windows(runs, size)]


def _windows(runs: Iterable[tuple[int, int, int, int]], size: int) -> Iterator[_Window]:
    """Cut runs into lists that each pack into `size` bytes."""
    window, room = _Window(), size
    for buffer, source, target, left in runs:
        while left:
            nbytes = min(left, room)
            window.append((buffer, source, target, nbytes))
            source, target, left = source + nbytes, target + nbytes, left - nbytes
            room -= layout.round_up(nbytes)
            if not room:
                yield window
                window, room = [], size
    if window:
        yield window
