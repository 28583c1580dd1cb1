"""Prepares detours from memory that is in the reader's reach: as tiles, or as views of it."""

from collections.abc import Iterable, Mapping
from typing import Any, cast

from actorlite._data import plans
from actorlite._data.plans import Move, Role
from actorlite_transports.arrays import libraries, tensors
from actorlite_transports.memory import tiles
from actorlite_transports.memory.layout import Layout, Library
from actorlite_transports.memory.tiles import UNIT, Cast, Tile, Tiles

_SMALLEST_TILE = 64 << 10  # of a piece that takes several, as listing more would cost too much


class Detours:
    """Shares moves between our kernel and the target's library. `starts` locates each buffer."""

    def __init__(self, moves: Iterable[Move], starts: Mapping[int, int], gpu: str | None) -> None:
        self.moves: list[Move] = []  # that are left for the library
        by_cast: dict[Cast, list[Tile]] = {}
        for move in moves:
            found = None if gpu is None else as_tiles(move, starts[move.buffer])
            if gpu is not None and found and tiles.kernel_for(gpu, _cast(move)) is not None:
                by_cast.setdefault(_cast(move), []).extend(found)
            else:
                self.moves.append(move)
        self.views = [view(move, starts[move.buffer], None) for move in self.moves]
        self.tiles = [] if gpu is None else [Tiles(gpu, *each) for each in by_cast.items()]


def view(move: Move, buffer: int, keep: object) -> Any:
    """Return a tensor of a move's piece, given the address of its buffer."""
    piece = move.piece
    (name, gpu), span = piece.lane, piece.stop - piece.start
    row = Layout(cast(Library, name), piece.dtype, (span // piece.itemsize,), (1,), span, gpu)
    tensor = tensors.over(row, buffer + move.offset + piece.start, keep).tensor
    return libraries.BY_NAME[name].strided(tensor, piece.shape, piece.strides)


def as_tiles(move: Move, buffer: int) -> list[Tile] | None:
    """Return the tiles of a move, or None if the kernel cannot make it."""
    piece, to, conversion = move.piece, move.target, _cast(move)
    if move.role is not Role.WRITE or to.lazy_sign or conversion not in (None, *tiles.CASTS):
        return None
    # The target is measured as if its elements were as wide as the source's.
    scale = UNIT // tiles.target_unit(conversion)
    strides = [stride * scale for stride in to.strides]
    source = buffer + move.offset + piece.start
    target = to.address * scale + sum(
        n * step for n, step in zip(piece.corner, strides, strict=True)
    )
    found = []
    for copy in plans.strided_copies(piece.shape, piece.strides, strides, piece.itemsize)[1]:
        at, of = target + copy.target, source + copy.source
        is_aligned = not (at | of | copy.target_pitch | copy.source_pitch | copy.nbytes) % UNIT
        if not is_aligned or copy.nbytes * copy.rows < min(piece.nbytes, _SMALLEST_TILE):
            return None
        pitches = copy.target_pitch // scale, copy.source_pitch
        found.append(Tile(at // scale, of, *pitches, copy.nbytes // UNIT, copy.rows))
    return found


def _cast(move: Move) -> Cast:
    dtypes = move.piece.dtype, move.target.layout.dtype
    return None if dtypes[0] == dtypes[1] else dtypes
