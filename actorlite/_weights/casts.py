"""Knows which dtypes `dtype=` and `cast=` convert, and to what."""

import sys
from typing import Any, NamedTuple

from actorlite_transports.memory.layout import Layout

_IN_EVERY_LIBRARY = ("float16", "float32", "float64")
_WIDE = (*_IN_EVERY_LIBRARY, "bfloat16")


class FloatType(NamedTuple):
    name: str
    itemsize: int


def float_type(dtype: Any) -> FloatType | None:
    """Check the `dtype=` of a publish, which may be torch's or NumPy's."""
    if dtype is None:
        return None
    numpy: Any = sys.modules.get("numpy")
    if numpy and isinstance(dtype, type) and issubclass(dtype, numpy.number):
        dtype = numpy.dtype(dtype)
    if not isinstance(itemsize := getattr(dtype, "itemsize", None), int):
        raise TypeError(f"dtype must be torch's or NumPy's, such as torch.bfloat16, not {dtype!r}.")
    if not is_float(name := str(dtype).removeprefix("torch.")):
        raise ValueError(f"dtype must be a floating-point type, not {dtype}.")
    return FloatType(name, itemsize)


def is_float(dtype: str) -> bool:
    return dtype in _WIDE or dtype.startswith("float8_")


def has(library: str, dtype: str) -> bool:
    return library == "torch" or dtype in _IN_EVERY_LIBRARY


def applies(to: FloatType | None, name: object, layout: Layout) -> bool:
    """Return whether a tensor is cast as it is published."""
    if to is None or layout.dtype not in _WIDE or layout.dtype == to.name:
        return False
    if not has(layout.library, to.name):
        raise ValueError(f"{name!r} cannot be cast, as {layout.library} has no {to.name}.")
    return True
