"""Implements `al.empty`, which makes a tensor in the store, and checks what it is given."""

import functools
import math
import operator
import os
import reprlib
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, SupportsIndex, overload

from actorlite._api import checks
from actorlite._api.values import called_from
from actorlite._calls.process import current
from actorlite._data.destinations import CPU
from actorlite._data.empty import allocate
from actorlite._errors import StoreFullError
from actorlite_transports.memory.layout import Layout

if TYPE_CHECKING:
    import numpy
    import numpy.typing
    import torch

MOST_AXES = 32

Shape = SupportsIndex | Iterable[SupportsIndex]

_HOST_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
_MOST_BYTES = 1 << 46


@overload
def empty(
    shape: Shape, dtype: "torch.dtype", *, device: "str | int | torch.device | None" = None
) -> "torch.Tensor": ...
@overload
def empty(
    shape: Shape, dtype: "numpy.typing.DTypeLike", *, device: "str | torch.device | None" = None
) -> "numpy.typing.NDArray[Any]": ...
def empty(shape: Shape, dtype: Any, *, device: Any = None) -> Any:
    """Make an uninitialised tensor in this process's store: torch's for its dtypes, else NumPy's.

    If a method returns it and nothing else refers to its memory, readers get it with no snapshot.
    """
    lengths = _lengths(shape)
    place = CPU if device is None else checks.device(device)
    gpu = None if place == CPU else place
    if issubclass(type(dtype), getattr(sys.modules.get("torch"), "dtype", ())):
        return _allocate(_torch_layout(lengths, dtype, gpu))
    dtype = _numpy_dtype(dtype)
    if gpu is not None:
        raise ValueError(
            f"al.empty() makes a NumPy array for {dtype}, and that cannot be on {device!r}. "
            "Give a torch dtype."
        )
    nbytes = math.prod(lengths) * dtype.itemsize
    raw = _allocate(Layout("numpy", "uint8", (nbytes,), (1,), nbytes))
    return sys.modules["numpy"].ndarray(lengths, dtype, raw)


@functools.lru_cache(256)
def _torch_layout(lengths: tuple[int, ...], dtype: Any, gpu: str | None) -> Layout:
    name = str(dtype).removeprefix("torch.")
    if name.startswith(("qint", "quint")):
        raise TypeError(f"al.empty() cannot make a quantized tensor, such as {dtype}.")
    strides = tuple(math.prod(lengths[axis + 1 :]) for axis in range(len(lengths)))
    return Layout("torch", name, lengths, strides, math.prod(lengths) * dtype.itemsize, gpu)


def _allocate(layout: Layout) -> Any:
    objects = current().objects
    if layout.nbytes > (_HOST_BYTES if layout.gpu is None else _MOST_BYTES):
        raise StoreFullError(
            f"Cannot store {layout.nbytes:,} more bytes: that is more than this machine has. "
            "Check the shape that al.empty() was given."
        )
    return allocate(objects.store, objects.pool, layout, f"al.empty(){called_from(depth=2)}")


def _lengths(shape: Any) -> tuple[int, ...]:
    is_row = isinstance(shape, tuple) and 0 < len(shape) <= MOST_AXES
    if is_row and set(map(type, shape)) == {int} and min(shape) > 0:  # as most shapes are
        return tuple(shape)
    try:
        is_many = isinstance(shape, Iterable) and getattr(shape, "ndim", None) != 0
        given = list(zip(range(MOST_AXES + 1), shape if is_many else [shape], strict=False))
        if isinstance(shape, str | bytes) or any(isinstance(n, bool) for _, n in given):
            raise TypeError
        lengths = tuple(operator.index(n) for _, n in given)
    except TypeError:
        text = f"shape must be whole numbers, such as (4, 3), not {reprlib.repr(shape)}."
        raise TypeError(text) from None
    if len(lengths) > MOST_AXES:
        raise ValueError(f"shape has more than {MOST_AXES} axes, which is the limit.")
    if min(lengths, default=0) < 0 or (math.prod(filter(None, lengths)) >> 62 and 0 in lengths):
        raise ValueError(f"shape has a length that is negative or too large: {lengths}.")
    return lengths


def _numpy_dtype(dtype: Any) -> "numpy.dtype[Any]":
    import numpy

    try:
        found: numpy.dtype[Any] | None = None if dtype is None else numpy.dtype(_cleaned(dtype))
    except (TypeError, ValueError, SyntaxError):
        found = None
    if found is None or found.hasobject or not found.itemsize:
        raise TypeError(
            "dtype must be one of torch's, or one of NumPy's that has a size and holds no objects, "
            f"such as torch.float32 or 'float32', not {reprlib.repr(dtype)}."
        )
    return found


def _cleaned(dtype: Any) -> Any:
    """Allow for spaces, and for letter case in a word. In a code such as "U8", case counts."""
    if not isinstance(dtype, str):
        return dtype
    text = dtype.strip()
    return text.lower() if text.lower().startswith(("bool", "int", "uint", "float")) else text
