"""Defines `al.Shard`, and finds the shards that a rank holds of a DTensor."""

import functools
import itertools
import math
import operator
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from actorlite_transports.arrays import libraries

_MOST_ELEMENTS = 1 << 56

Shape = tuple[int, ...]
_Span = tuple[int, int]  # (offset, length) along one axis
Location = tuple[Shape, Shape]  # the shape of a shard's whole tensor, and its offset in that


class Shard:
    """Stands for a block of a larger tensor, in the source or the target of a weight channel."""

    __slots__ = ("tensor", "shape", "offset")

    def __init__(self, tensor: Any, *, shape: Sequence[int], offset: Sequence[int]) -> None:
        """`shape` is that of the whole tensor, and `offset` is where in it this one begins."""
        if libraries.name_of(tensor) is None or is_dtensor(tensor):
            hint = " Pass a DTensor as it is." * is_dtensor(tensor)
            raise TypeError(f"al.Shard takes a plain tensor, not a {type(tensor).__name__}.{hint}")
        self.tensor = libraries.completed(tensor)
        self.shape = _index("shape", shape)
        self.offset = _index("offset", offset)
        lengths = tuple(tensor.shape)
        if math.prod(max(n, 1) for n in self.shape) >= _MOST_ELEMENTS:
            raise ValueError(f"No tensor can have the shape {self.shape}.")
        if not len(lengths) == len(self.shape) == len(self.offset):
            raise ValueError(
                f"A shard of shape {lengths} cannot lie at {self.offset} in a tensor of shape "
                f"{self.shape}: all three need as many axes. tensor[None] adds one."
            )
        if any(map(operator.gt, map(operator.add, self.offset, lengths), self.shape)):
            raise ValueError(
                f"A shard of shape {lengths} at {self.offset} reaches outside a tensor of shape "
                f"{self.shape}. If it is padded, pass the part that is not."
            )

    def __repr__(self) -> str:
        tensor = f"<{self.tensor.dtype} {tuple(self.tensor.shape)}>"
        return f"al.Shard({tensor}, shape={self.shape}, offset={self.offset})"


def is_dtensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def shards_of(name: object, value: Any) -> Iterator[tuple[Any, Location | None, Any]]:
    """Yield each tensor in a name's value, its location unless it is whole, and its DTensor."""
    for each in value if isinstance(value, list | tuple) else (value,):
        if isinstance(each, Shard):
            yield each.tensor, (each.shape, each.offset), None
        elif is_dtensor(each):
            for tensor, location in _local_shards(name, each):
                yield tensor, location, each
        else:
            yield libraries.completed(each), None, None


def _index(name: str, value: Any) -> Shape:
    try:
        index = tuple(map(operator.index, value))
    except TypeError:
        raise TypeError(f"{name} must be a tuple of whole numbers, not {value!r}.") from None
    if any(n < 0 for n in index):
        raise ValueError(f"{name} cannot be negative, and it is {index}.")
    return index


def _local_shards(name: object, dtensor: Any) -> Iterator[tuple[Any, Location]]:
    local, mesh = libraries.completed(dtensor._local_tensor), dtensor.device_mesh
    if mesh.get_coordinate() is None:  # this rank is not in the mesh
        return
    whole, coordinate = tuple(dtensor.shape), tuple(mesh.get_coordinate())
    if coordinate != tuple(map(mesh.get_local_rank, range(mesh.ndim))):
        raise ValueError(
            f"{name!r} is a DTensor on a mesh whose ranks do not ascend, and torch has two ideas "
            "of where its shards lie. Describe what this rank holds with al.Shard."
        )
    try:
        lengths, shards = cut_by(whole, dtensor.placements, tuple(mesh.shape), coordinate)
    except ValueError as error:
        raise ValueError(f"{name!r} is a DTensor that {error}.") from None
    if not shards and not local.numel():
        yield local.detach().reshape(lengths), (whole, (0,) * len(whole))
    elif lengths != local.shape:
        raise ValueError(
            f"{name!r} is a DTensor whose local shape is {tuple(local.shape)}, where its "
            f"placements give {lengths}. Describe what this rank holds with al.Shard."
        )
    for index, location in shards:
        yield local if len(shards) == 1 else local.detach()[index], location


@functools.lru_cache(1024)
def cut_by(
    whole: Shape, placements: tuple[Any, ...], mesh: Shape, coordinate: Shape
) -> tuple[Shape, list[tuple[tuple[slice, ...], Location]]]:
    """Return the shape of a rank's local tensor, and each shard's index in it and location."""
    axes = [[(0, length)] for length in whole]  # the spans of each that are left, in local order
    for placement, ranks, rank in zip(placements, mesh, coordinate, strict=True):
        if placement.is_replicate():
            continue
        if not hasattr(placement, "dim"):  # `is_shard()` misses a strided shard
            raise ValueError(f"is placed as {placement}. Redistribute it to Shard or Replicate")
        spans, groups = axes[placement.dim], int(getattr(placement, "split_factor", 1))
        kept = (_chunk(_chunk(spans, groups, group), ranks, rank) for group in range(groups))
        axes[placement.dim] = list(itertools.chain(*kept))
    shards = []
    for sides in itertools.product(*map(_with_local_slices, axes)):
        index, offset = tuple(local for local, _ in sides), tuple(at for _, at in sides)
        shards.append((index, (whole, offset)))
    return tuple(sum(length for _, length in spans) for spans in axes), shards


def _chunk(spans: list[_Span], count: int, which: int) -> list[_Span]:
    """Cut spans that are laid end to end as `torch.chunk` would, and return one of the chunks."""
    size = -(-sum(length for _, length in spans) // count)
    low, high, kept = which * size, (which + 1) * size, []
    for offset, length in spans:
        if (start := max(low, 0)) < (stop := min(high, length)):
            kept.append((offset + start, stop - start))
        low, high = low - length, high - length
    return kept


def _with_local_slices(spans: list[_Span]) -> Iterator[tuple[slice, int]]:
    start = 0
    for offset, length in spans:
        if length:
            yield slice(start, start := start + length), offset
