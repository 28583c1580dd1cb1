"""Turns a source's chunks and some target tensors into a plan of strided copies.

Everything here is arithmetic on layouts and addresses. It touches no memory, socket or clock, so
a plan serves for as long as its source has the same layout and its targets stay where they are.
"""

import enum
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from actorlite._data.descriptors import Chunk
from actorlite_transports.memory.layout import Lane, Layout

# Narrower rows cost more to copy one by one than a detour through a scratch tensor does.
NARROWEST_ROW = 32 << 10
_MOST_COMPARED = 64  # of targets whose spans overlap; more than that are all taken to overlap

Run = tuple[int, int, int]  # (source offset, target address, nbytes)


class Copy(NamedTuple):
    """Copies `rows` runs of `nbytes`, each a pitch after the one before."""

    source: int  # an offset in a buffer
    target: int  # an address
    nbytes: int
    rows: int = 1
    source_pitch: int = 0
    target_pitch: int = 0

    def runs(self) -> Iterator[Run]:
        source, target, nbytes, rows, source_pitch, target_pitch = self
        for row in range(rows):
            yield source + row * source_pitch, target + row * target_pitch, nbytes


class Target(NamedTuple):
    """Describes a tensor that is to be filled where it lies."""

    position: int  # by which its owner finds the tensor itself
    address: int
    layout: Layout
    strides: tuple[int, ...]  # in bytes
    lazy_sign: bool = False  # its bytes are not its values, so only its library can write to it


class Role(enum.Enum):
    """Says what happens to a source tensor's values, given the targets that share memory."""

    WRITE = enum.auto()
    SKIP = enum.auto()  # the target is tied to one that gets the same source tensor
    CHECK = enum.auto()  # the target is tied to one that gets another, which must be equal
    WRITE_AND_CHECK = enum.auto()  # it partly overlaps others, which must leave it as it was


class Detour(NamedTuple):
    """Sends a chunk to a scratch tensor, from which the target's own library takes it."""

    chunk: Chunk
    layout: Layout  # of the source
    target: Target
    role: Role


class CopyPlan:
    """Lists the copies of one transfer, by the lane that they write to and the buffer they read."""

    def __init__(self) -> None:
        self.copies: dict[Lane, dict[int, list[Copy]]] = {}
        self.nbytes: dict[Lane, dict[int, int]] = {}  # of those and the detours, likewise
        self.detours: list[Detour] = []
        self.batches: dict[Any, Any] = {}  # what the copier has compiled from it

    def add(self, lane: Lane, buffer: int, nbytes: int, copies: Iterable[Copy]) -> None:
        if lane not in self.copies:
            self.copies[lane], self.nbytes[lane] = {}, {}
        self.copies[lane].setdefault(buffer, []).extend(copies)
        self.nbytes[lane][buffer] = self.nbytes[lane].get(buffer, 0) + nbytes


class Planner:
    """Plans the filling of some targets, from a source whose chunks may come in several parts."""

    def __init__(self, targets: Iterable[Target]) -> None:
        self.rivals: dict[int, int] = {}  # for a target that shares memory, one that it shares with
        self._ties: dict[int, int] = {}  # for a tied target, the first position in its tie
        self._writers: dict[int, tuple[int, int]] = {}  # by tie: the (tensor, position) to write it
        for cluster in _clusters(targets):
            self._compare(cluster)

    def plan(
        self,
        layouts: Sequence[Layout],
        chunks: Iterable[Chunk],
        targets: Mapping[int, Sequence[Target]],
    ) -> CopyPlan:
        """Plan these chunks. `targets` lists those of each source tensor that is wanted."""
        plan = CopyPlan()
        for chunk in chunks:
            tensor, _, nbytes, buffer, _ = chunk
            for target in targets.get(tensor, ()) if nbytes else ():
                if (role := self.role(tensor, target)) is Role.SKIP:
                    continue
                copies = _direct(layouts[tensor], chunk, target) if role is Role.WRITE else None
                plan.add(target.layout.lane, buffer, nbytes, copies or ())
                if copies is None:
                    plan.detours.append(Detour(chunk, layouts[tensor], target, role))
        return plan

    def role(self, tensor: int, target: Target) -> Role:
        """Decide a target's role. Of tied targets, the first to be asked about is written."""
        position = target.position
        if position not in self.rivals:
            return Role.WRITE
        if position not in self._ties:
            return Role.WRITE_AND_CHECK
        source, writer = self._writers.setdefault(self._ties[position], (tensor, position))
        if writer == position:
            return Role.WRITE
        self.rivals[position] = writer
        return Role.SKIP if source == tensor else Role.CHECK

    def _compare(self, cluster: list[Target]) -> None:
        first = cluster[0]
        tied = all(other[1:] == first[1:] for other in cluster)
        compared = not tied and len(cluster) <= _MOST_COMPARED
        for one, other in (
            itertools.combinations(cluster, 2) if compared else itertools.pairwise(cluster)
        ):
            if not (compared and _interleaved(one, other)):
                self.rivals[one.position], self.rivals[other.position] = (
                    other.position,
                    one.position,
                )
        if tied:
            self._ties.update((target.position, first.position) for target in cluster)


def strided_copies(
    shape: Sequence[int], source: Sequence[int], target: Sequence[int], itemsize: int
) -> tuple[int, Iterator[Copy]]:
    """Return the width of a row, and the copies from one strided view to another.

    Strides are in bytes, and the copies count from each view's first element. Axes are merged
    wherever both sides allow, so two dense views of the same order take one run.
    """
    axes = sorted((s, t, n) for s, t, n in zip(source, target, shape, strict=True) if n > 1)
    merged = [(1, 1, itemsize)]
    for source_step, target_step, length in axes:
        s, t, n = merged[-1]
        if (source_step, target_step) == (s * n, t * n):
            merged[-1] = s, t, n * length
        else:
            merged.append((source_step, target_step, length))
    width, (source_pitch, target_pitch, rows) = merged[0][2], merged[1] if merged[1:] else (0, 0, 1)
    outer = merged[:1:-1]

    def copies() -> Iterator[Copy]:
        for index in itertools.product(*(range(n) for _, _, n in outer)):
            of = sum(i * s for i, (s, _, _) in zip(index, outer, strict=True))
            at = sum(i * t for i, (_, t, _) in zip(index, outer, strict=True))
            yield Copy(of, at, width, rows, source_pitch, target_pitch)

    return width, copies()


def clip(copy: Copy, start: int, stop: int) -> Iterator[Copy]:
    """Yield the part of a copy that reads from `start` up to `stop`."""
    source, target, width, rows, pitch, target_pitch = copy
    if start <= source and source + (rows - 1) * pitch + width <= stop:
        yield copy
        return
    step = pitch or width
    first, last = (
        max((start - source - width) // step + 1, 0),
        min((stop - 1 - source) // step, rows - 1),
    )
    if last - first > 1:
        inner = first + 1
        of, at = source + inner * pitch, target + inner * target_pitch
        yield Copy(of, at, width, last - inner, pitch, target_pitch)
    for row in {first, last} if first <= last else ():
        begins = source + row * pitch
        low, high = max(begins, start), min(begins + width, stop)
        yield Copy(low, target + row * target_pitch + low - begins, high - low)


def _direct(layout: Layout, chunk: Chunk, target: Target) -> list[Copy] | None:
    """Return the copies of a chunk straight into its target, unless a detour would be better."""
    _, start, nbytes, _, offset = chunk
    if target.lazy_sign:
        return None
    itemsize = layout.itemsize
    strides = tuple(stride * itemsize for stride in layout.strides)
    if strides == target.strides:
        return [Copy(offset, target.address + start, nbytes)]
    width, copies = strided_copies(layout.shape, strides, target.strides, itemsize)
    if width < min(NARROWEST_ROW, layout.nbytes):
        return None
    return [
        part._replace(source=part.source - start + offset, target=part.target + target.address)
        for copy in copies
        for part in clip(copy, start, start + nbytes)
    ]


def _span(target: Target) -> tuple[int, int]:
    """Return the address of a target's lowest byte, and the one after its highest."""
    reaches = [(n - 1) * step for n, step in zip(target.layout.shape, target.strides, strict=True)]
    low = target.address + sum(reach for reach in reaches if reach < 0)
    return low, low + sum(map(abs, reaches)) + target.layout.itemsize


def _clusters(targets: Iterable[Target]) -> Iterator[list[Target]]:
    """Yield each run of two or more targets whose spans overlap. CUDA gives one address space."""
    spans = sorted((*_span(t), t.position, t) for t in targets if t.layout.nbytes)
    cluster, end = list[Target](), 0
    for low, high, _, target in spans:
        if low >= end:
            if len(cluster) > 1:
                yield cluster
            cluster = []
        cluster.append(target)
        end = max(end, high)
    if len(cluster) > 1:
        yield cluster


def _interleaved(one: Target, other: Target) -> bool:
    """Return whether two targets are known to share no byte, like two columns of a matrix."""
    (low, high), (other_low, other_high) = _span(one), _span(other)
    if high <= other_low or other_high <= low:
        return True
    (pitch, width), (other_pitch, other_width) = (
        _rows(one, high - low),
        _rows(other, other_high - other_low),
    )
    gap = (other_low - low) % pitch if pitch else 0
    return pitch == other_pitch and width <= gap <= pitch - other_width


def _rows(target: Target, extent: int) -> tuple[int, int]:
    """Return the stride of the outermost axis, and how many bytes one step along it spans."""
    axes = zip(map(abs, target.strides), target.layout.shape, strict=True)
    pitch, rows = max(((step, n) for step, n in axes if n > 1), default=(0, 1))
    return pitch, extent - (rows - 1) * pitch
