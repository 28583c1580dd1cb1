"""Turns a source's chunks and some target tensors into a plan of strided copies.

Everything here is arithmetic on layouts and addresses. It touches no memory, socket or clock, so
a plan serves for as long as its source has the same layout and its targets stay where they are.
"""

import enum
import functools
import itertools
import math
import operator
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from actorlite._data.descriptors import Chunk
from actorlite_transports.memory.layout import Lane, Layout, round_up

# Narrower rows cost more to copy one by one than it costs to have the library copy them.
NARROWEST_ROW = 32 << 10
_MOST_COMPARED = 64  # of targets whose spans overlap; more than that are all taken to overlap

_LANE_AND_BUFFER = operator.attrgetter("piece.lane", "buffer")

Run = tuple[int, int, int]  # (source offset, target address, nbytes)

# A plan can have a million of the structs below, and the garbage collector would double its cost.


class Copy(msgspec.Struct, array_like=True, gc=False):
    """Copies `rows` runs of `nbytes`, each a pitch after the one before."""

    source: int  # an offset in a buffer
    target: int  # an address
    nbytes: int
    rows: int = 1
    source_pitch: int = 0
    target_pitch: int = 0

    def runs(self) -> Iterator[Run]:
        sources = itertools.count(self.source, self.source_pitch)
        targets = itertools.count(self.target, self.target_pitch)
        return zip(sources, targets, itertools.repeat(self.nbytes, self.rows), strict=False)

    def shifted(self, source: int, target: int) -> "Copy":
        pitches = self.source_pitch, self.target_pitch
        return Copy(self.source + source, self.target + target, self.nbytes, self.rows, *pitches)


class Target(msgspec.Struct, frozen=True, gc=False):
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


class Piece(msgspec.Struct, eq=False, gc=False):
    """Describes a box of a source tensor, and where in a target it goes.

    It has no address in it, so one serves all the tensors that are cut alike.
    """

    dtype: str
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # of the source, in bytes
    start: int  # the offset of its first element in the source tensor
    stop: int  # that of the byte after its last
    nbytes: int
    corner: tuple[int, ...]  # the index of its first element in the target
    lane: Lane  # of the target
    # These count from the first bytes of the two tensors. None makes it a detour.
    copies: list[Copy] | None


class Read(msgspec.Struct, gc=False):
    """Says that a piece of a source tensor is wanted."""

    piece: Piece
    target: Target
    role: Role


class Move(msgspec.Struct, gc=False):
    """Takes a piece from a buffer to a target."""

    buffer: int
    offset: int  # that the source tensor would begin at, if all of it were in the buffer
    piece: Piece
    target: Target
    role: Role


class Packing(NamedTuple):
    """Lays the pieces of some moves side by side, in `size` bytes of a buffer of ours."""

    size: int
    copies: dict[int, list[Copy]]  # that fill it, by the source's buffer
    moves: list[Move]  # from there on
    batches: dict[Any, Any]  # as in `CopyPlan`


class CopyPlan:
    """Lists the copies of one transfer, by the lane that they write to and the buffer they read.

    A *detour* is a move that is more than a few runs of bytes, such as a transpose, a narrow slice
    or a cast. The target's own library makes it, unless our kernel can (`detours.py`).
    """

    def __init__(self, moves: Iterable[Move] = ()) -> None:
        self.copies: dict[Lane, dict[int, list[Copy]]] = {}
        self.detours: dict[Lane, dict[int, list[Move]]] = {}
        self.nbytes: dict[Lane, dict[int, int]] = {}  # of both
        self.batches: dict[Any, Any] = {}  # what the copier has compiled from it
        for (lane, buffer), alike in itertools.groupby(moves, _LANE_AND_BUFFER):
            copies, nbytes, write = list[Copy](), 0, Role.WRITE
            detours = self.detours.setdefault(lane, {}).setdefault(buffer, [])
            for move in alike:
                nbytes += move.piece.nbytes
                if move.piece.copies is None or move.role is not write:
                    detours.append(move)
                    continue
                for c in move.piece.copies:  # as `shifted` does, less the call
                    of, at = c.source + move.offset, c.target + move.target.address
                    copies.append(Copy(of, at, c.nbytes, c.rows, c.source_pitch, c.target_pitch))
            self.add(lane, buffer, nbytes, copies)

    def add(self, lane: Lane, buffer: int, nbytes: int, copies: Iterable[Copy]) -> None:
        if lane not in self.copies:
            self.copies[lane], self.nbytes[lane] = {}, {}
        self.copies[lane].setdefault(buffer, []).extend(copies)
        self.nbytes[lane][buffer] = self.nbytes[lane].get(buffer, 0) + nbytes


class Overlaps:
    """Finds the targets that share memory, and decides which of them are written."""

    def __init__(self, targets: Iterable[Target]) -> None:
        self.rivals: dict[int, int] = {}  # for a target that shares memory, one that it shares with
        self.ties: dict[int, int] = {}  # for a tied target, the first position in its tie
        self._writers: dict[int, tuple[Hashable, int]] = {}  # by tie: a source, and a position
        for cluster in _clusters(targets):
            self._compare(cluster)

    def role(self, tensor: Hashable, target: Target) -> Role:
        """Decide a target's role. Of tied targets, the first to be asked about is written."""
        position = target.position
        if position not in self.rivals:
            return Role.WRITE
        if position not in self.ties:
            return Role.WRITE_AND_CHECK
        source, writer = self._writers.setdefault(self.ties[position], (tensor, position))
        if writer == position:
            return Role.WRITE
        self.rivals[position] = writer
        return Role.SKIP if source == tensor else Role.CHECK

    def _compare(self, cluster: list[Target]) -> None:
        first = cluster[0]
        tied = len({msgspec.structs.astuple(target)[1:] for target in cluster}) == 1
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
            self.ties.update((target.position, first.position) for target in cluster)


def cut(
    source: Layout,
    offset: Sequence[int],
    shape: tuple[int, ...],
    corner: tuple[int, ...],
    to: Target,
) -> Piece:
    """Return the piece of a tensor that begins at the index `offset`. It must not be empty."""
    itemsize = source.itemsize
    strides = tuple(stride * itemsize for stride in source.strides)
    return _piece(source.dtype, itemsize, shape, strides, _dot(offset, strides), corner, to)


def whole(source: Layout, to: Target) -> Piece:
    corner = (0,) * len(source.shape)
    return cut(source, corner, source.shape, corner, to)


def moves(chunks: Iterable[Chunk], reads: Mapping[int, Sequence[Read]]) -> Iterator[Move]:
    """Yield the moves out of these chunks. `reads` lists what is wanted of each source tensor."""
    for tensor, start, nbytes, buffer, offset in chunks:
        for read in reads.get(tensor, ()):
            if not start and read.piece.stop <= nbytes:
                yield Move(buffer, offset, read.piece, read.target, read.role)
            else:
                for part in _between(read.piece, start, start + nbytes, read.target):
                    yield Move(buffer, offset - start, part, read.target, read.role)


def pack(moves: Iterable[Move], most: float = math.inf) -> Iterator[Packing]:
    """Lay out the moves' pieces with no gaps in them, in buffers of up to about `most` bytes."""
    size, copies, onward = 0, dict[int, list[Copy]](), list[Move]()
    for buffer, offset, large, target, role in map(msgspec.structs.astuple, moves):
        for piece in _in_parts(large, most, target):
            if size and size + piece.nbytes > most:
                yield Packing(size, copies, onward, {})
                size, copies, onward = 0, {}, []
            shape, itemsize, dense = piece.shape, piece.itemsize, _dense_strides(piece)
            _, inward = strided_copies(shape, piece.strides, dense, itemsize)
            copies.setdefault(buffer, []).extend(_moved(inward, offset + piece.start, size))
            packed = _piece(piece.dtype, itemsize, shape, dense, 0, piece.corner, target)
            onward.append(Move(0, size, packed, target, role))
            size += round_up(piece.nbytes)
    if size:
        yield Packing(size, copies, onward, {})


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


def _piece(
    dtype: str,
    itemsize: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
    start: int,
    corner: tuple[int, ...],
    to: Target,
) -> Piece:
    nbytes, copies = math.prod(shape) * itemsize, None
    stop = start + _dot(shape, strides) - sum(strides) + itemsize
    if dtype == to.layout.dtype and not to.lazy_sign:
        at = _dot(corner, to.strides)
        if strides == to.strides and stop - start == nbytes:
            copies = [Copy(start, at, nbytes)]
        else:
            width, found = strided_copies(shape, strides, to.strides, itemsize)
            copies = list(_moved(found, start, at)) if width >= min(NARROWEST_ROW, nbytes) else None
    lane = to.layout.lane
    return Piece(dtype, itemsize, shape, strides, start, stop, nbytes, corner, lane, copies)


def _between(piece: Piece, low: int, high: int, to: Target) -> Iterator[Piece]:
    """Yield the boxes of a piece that lie between two offsets, which split no element."""
    if low <= piece.start and piece.stop <= high:
        yield piece
    elif low < piece.stop and piece.start < high:
        shape, strides, corner = piece.shape, piece.strides, piece.corner
        step, axis = max((strides[axis], axis) for axis, n in enumerate(shape) if n > 1)
        # The two slices that the offsets fall in may be cut, and those between them are whole.
        first = max((low - piece.start) // step, 0)
        last = min((high - 1 - piece.start) // step, shape[axis] - 1)
        for begin, end in itertools.pairwise(sorted({first, first + 1, last, last + 1})):
            lengths = (*shape[:axis], end - begin, *shape[axis + 1 :])
            index = (*corner[:axis], corner[axis] + begin, *corner[axis + 1 :])
            start = piece.start + begin * step
            part = _piece(piece.dtype, piece.itemsize, lengths, strides, start, index, to)
            yield from _between(part, low, high, to)


def _in_parts(piece: Piece, most: float, to: Target) -> Iterator[Piece]:
    if piece.nbytes <= most:
        yield piece
        return
    step = max(int(most) // piece.itemsize, 1) * piece.itemsize
    for low in range(piece.start, piece.stop, step):
        yield from _between(piece, low, low + step, to)


def _dense_strides(piece: Piece) -> tuple[int, ...]:
    """Return the strides that leave no gap, and keep the axes in the source's order."""
    strides, step = [0] * len(piece.shape), piece.itemsize
    for axis in sorted(range(len(strides)), key=piece.strides.__getitem__):
        strides[axis], step = step, step * piece.shape[axis]
    return tuple(strides)


def _moved(copies: Iterable[Copy], source: int, target: int) -> Iterator[Copy]:
    return (copy.shifted(source, target) for copy in copies)


def _dot(index: Sequence[int], strides: Sequence[int]) -> int:
    return sum(map(operator.mul, index, strides))


def _span(target: Target) -> tuple[int, int]:
    """Return the address of a target's lowest byte, and the one after its highest."""
    low, high = _reach(target.layout, target.strides)
    return target.address + low, target.address + high


@functools.lru_cache(256)
def _reach(layout: Layout, strides: tuple[int, ...]) -> tuple[int, int]:
    reaches = [(n - 1) * step for n, step in zip(layout.shape, strides, strict=True)]
    low = sum(reach for reach in reaches if reach < 0)
    return low, low + sum(map(abs, reaches)) + layout.itemsize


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
