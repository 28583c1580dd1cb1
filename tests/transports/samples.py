"""Recipes for tensors and nested values. Producer and reader each build from one, and compare."""

import collections
import dataclasses
import math

import numpy as np
import torch
from hypothesis import strategies as st

TORCH_DTYPES = [
    *("bool", "uint8", "int8", "int16", "int32", "int64", "uint16", "uint32", "uint64"),
    *("float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2"),
    *("complex64", "complex128"),
]
CUPY_DTYPES = ["bool", "float16", "complex64"]  # few: CuPy compiles a kernel for each
NUMPY_DTYPES = [*CUPY_DTYPES, "uint8", "int16", "int64", "float32", "float64", "longdouble"]
NUMPY_DTYPES += [">f4", ">i2", "M8[ns]", "m8[s]", "S3", "u1,>f8,(2,)i2"]
VIEWS = ["whole", "permuted", "strided", "offset", "expanded", "flipped or conjugated"]

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass
class Record:
    first: object
    second: object


@dataclasses.dataclass(frozen=True)
class Recipe:
    library: str
    dtype: str
    shape: tuple
    view: str
    seed: int
    device: str = "cpu"

    def build(self):
        """Random bits, so NaNs of every kind too."""
        is_torch = self.library == "torch"
        dtype = getattr(torch, self.dtype) if is_torch else np.dtype(self.dtype)
        count = math.prod(self.shape)
        # A GPU may rewrite a NaN as it conjugates it, and bytes under 64 make none.
        top = 2 if self.dtype == "bool" else 64 if "conjugated" in self.view else 256
        raw = np.random.default_rng(self.seed).integers(
            0, top, (count + 1) * dtype.itemsize, np.uint8
        )
        if is_torch:
            raw = torch.from_numpy(raw).to(self.device)
        elif self.library == "cupy":
            raw = __import__("cupy").asarray(raw)
        tensor = raw.view(dtype)[:count].reshape(self.shape)
        if not self.shape or self.view == "whole":
            return tensor
        if self.view == "permuted":
            return tensor.swapaxes(0, -1)
        if self.view in ("strided", "offset"):
            return tensor[..., ::2] if self.view == "strided" else tensor[1:]
        if self.view == "expanded":
            return (torch if is_torch else np).broadcast_to(tensor, (2, *self.shape))
        return tensor.conj() if is_torch else tensor[::-1]


def recipes(kinds):
    """`kinds` are (library, device) pairs."""
    dtypes = {"torch": TORCH_DTYPES, "numpy": NUMPY_DTYPES, "cupy": CUPY_DTYPES}
    small = st.lists(st.integers(0, 7), max_size=4).map(tuple)
    large = st.tuples(st.integers(1, 5), st.integers(3000, 30_000))
    return st.one_of(
        st.builds(
            Recipe,
            st.just(library),
            st.sampled_from(dtypes[library]),
            small | large,
            st.sampled_from(VIEWS),
            st.integers(0, 99),
            st.just(device),
        )
        for library, device in kinds
    )


def values(kinds):
    def nest(inner):
        inner |= st.integers() | st.text(max_size=3)
        lists = st.lists(inner, max_size=4)
        mappings = st.dictionaries(st.text(max_size=2), inner, max_size=4)
        pairs = st.builds(Pair, inner, inner) | st.builds(Record, inner, inner)
        return lists | lists.map(tuple) | mappings | pairs

    return st.tuples(recipes(kinds), st.recursive(recipes(kinds), nest, max_leaves=8))


def is_tensor(value):
    return hasattr(value, "dtype")


def transform(value, leaf):
    """The same structure, with `leaf` applied to each recipe or tensor."""
    if isinstance(value, Recipe) or is_tensor(value):
        return leaf(value)
    if isinstance(value, dict):
        return {key: transform(item, leaf) for key, item in value.items()}
    if isinstance(value, Record | Pair):
        parts = vars(value).values() if isinstance(value, Record) else value
        return type(value)(*(transform(part, leaf) for part in parts))
    if isinstance(value, list | tuple):
        return type(value)(transform(item, leaf) for item in value)
    return value


def build(value):
    return transform(value, Recipe.build)


def blank_like(tensor):
    if isinstance(tensor, torch.Tensor):
        return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
    return np.empty_like(tensor, order="C")


def bits(tensor):
    """All that there is to a tensor, in a form that == compares exactly."""
    if isinstance(tensor, torch.Tensor):
        flat = torch.empty(tensor.numel() + 1, dtype=tensor.dtype)
        flat[:-1].view(tensor.shape).copy_(tensor.detach())
        data, where = flat.view(torch.uint8)[: tensor.nbytes].numpy().tobytes(), tensor.device.type
    else:
        data, where = (tensor.get() if hasattr(tensor, "get") else tensor).tobytes(), None
    return type(tensor).__module__, where, str(tensor.dtype), tuple(tensor.shape), data


def same(a, b):
    """Types of containers too."""
    return repr(transform(a, bits)) == repr(transform(b, bits))
