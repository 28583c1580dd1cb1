"""Intersects and subtracts boxes, which are rectangular sets of a tensor's elements."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple


class Box(NamedTuple):
    offset: tuple[int, ...]
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        sides = (f"{at}:{at + n}" for at, n in zip(self.offset, self.shape, strict=True))
        return f"[{', '.join(sides)}]"


def intersection(one: Box, other: Box) -> Box | None:
    offset, shape = [], []
    for at, n, other_at, other_n in zip(*one, *other, strict=True):
        start, stop = max(at, other_at), min(at + n, other_at + other_n)
        if start >= stop:
            return None
        offset.append(start)
        shape.append(stop - start)
    return Box(tuple(offset), tuple(shape))


def overlapping(boxes: Sequence[Box]) -> tuple[Box, Box] | None:
    """Return two of these that share an element, if any do."""
    if len(boxes) < 2:
        return None
    # A sweep compares only boxes that are side by side, so it takes the axis with the most cuts.
    axis = max(range(len(boxes[0].shape)), key=lambda n: len({box.offset[n] for box in boxes}))
    beside: list[Box] = []
    for box in sorted(boxes, key=lambda box: box.offset[axis]):
        beside = [b for b in beside if b.offset[axis] + b.shape[axis] > box.offset[axis]]
        for other in beside:
            if intersection(box, other):
                return other, box
        beside.append(box)
    return None


def holes(box: Box, covers: Iterable[Box]) -> list[Box]:
    """Return boxes that together are the part of `box` that is in none of `covers`."""
    left = [box]
    for cover in covers:
        left = [rest for each in left for rest in _without(each, cover)]
    return left


def _without(box: Box, cover: Box) -> Iterator[Box]:
    if (common := intersection(box, cover)) is None:
        yield box
        return
    for axis, (at, n, common_at, common_n) in enumerate(zip(*box, *common, strict=True)):
        for start, stop in ((at, common_at), (common_at + common_n, at + n)):
            if start < stop:
                offset = (*common.offset[:axis], start, *box.offset[axis + 1 :])
                yield Box(offset, (*common.shape[:axis], stop - start, *box.shape[axis + 1 :]))
