"""Describes how a tensor's bytes are arranged, and packs tensors side by side."""

import math
import mmap
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import msgspec

ALIGNMENT = 256  # what cudaMalloc gives, and enough for every dtype

Library = Literal["torch", "numpy", "cupy", "bytes"]


class Layout(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """Describes a tensor. In the store, its elements fill `nbytes` with no gap or overlap."""

    library: Library
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    nbytes: int
    gpu: str | None = None  # UUID of the GPU that it is on

    @property
    def lane(self) -> "Lane":
        return Lane(self.library, self.gpu)

    @property
    def itemsize(self) -> int:
        return self.nbytes // max(math.prod(self.shape), 1)

    def resized(self, shape: tuple[int, ...], itemsize: int = 0) -> "Layout":
        """Return a C-contiguous layout of that shape. An empty one has to be told its itemsize."""
        nbytes = math.prod(shape) * (itemsize or self.itemsize)
        return Layout(self.library, self.dtype, shape, c_strides(shape), nbytes, self.gpu)


class Lane(NamedTuple):
    """Names a library and a device. The tensors of one lane are copied together, on one stream."""

    library: str
    gpu: str | None


def c_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides, step = [], 1
    for length in reversed(shape):
        strides.append(step)
        step *= max(length, 1)
    return tuple(reversed(strides))


def round_up(nbytes: int, step: int = ALIGNMENT) -> int:
    return -(-nbytes // step) * step


def pack(sizes: Iterable[int], paged_from: float = math.inf) -> tuple[list[int], int]:
    """Return aligned offsets for pieces of these sizes, and the room that they take together.

    A piece of at least `paged_from` bytes shares no page with another.
    """
    offsets, end = [], 0
    for size in sizes:
        step = mmap.PAGESIZE if size >= paged_from else ALIGNMENT
        offsets.append(start := end + -end % step)
        end = start + size + -size % step
    return offsets, end


def is_dense(shape: Sequence[int], strides: Sequence[int], unit: int = 1) -> bool:
    """Return whether some order of the axes is contiguous, so that one copy moves the tensor."""
    for stride, length in sorted(zip(strides, shape, strict=True)):
        if length != 1:
            if stride != unit:
                return False
            unit *= length
    return True
