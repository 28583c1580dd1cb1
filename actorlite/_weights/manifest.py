"""What a version holds and where its bytes lie, and a quick check that tensors are as before."""

import operator
import sys
from collections.abc import Mapping
from typing import Any

import msgspec

from actorlite_transports import libraries
from actorlite_transports.layout import Layout
from actorlite_transports.libraries import Flat

MOST_TENSORS = 250_000  # their manifest must fit a frame

Row = tuple[int, int, int, int, int]  # (tensor, start in it, nbytes, span, offset in that)

_FORM = operator.attrgetter("shape", "dtype")


class Manifest(msgspec.Struct, array_like=True, gc=False):
    """A version travels in *parts*: stored objects whose spans hold C-contiguous tensors."""

    names: list[tuple[str, int]] = []  # each with its tensor; tied names have the same
    layouts: list[Layout] = []
    parts: list[list[Row]] = []

    def extend(self, more: "Manifest") -> None:
        self.names += more.names
        self.layouts += more.layouts
        self.parts += more.parts


encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.Decoder(Manifest).decode


def as_mapping(value: Any) -> Mapping[Any, Any] | None:
    if getattr(sys.modules.get("torch.nn"), "Module", None) in type(value).__mro__:
        state: Mapping[str, Any] = value.state_dict(keep_vars=True)
        return state
    return value if isinstance(value, Mapping) else None


class Named:
    """A mapping's tensors. Equal fingerprints mean that a plan made for one serves the other."""

    def __init__(self, mapping: Mapping[Any, Any]) -> None:
        self.names, self.tensors = list(mapping), list(mapping.values())
        check_count(len(self.names))
        torch: Any = sys.modules.get("torch")
        plain = (torch.Tensor, torch.nn.Parameter) if torch is not None else ()
        self.torch: list[Any] = self.tensors
        try:
            if not set(map(type, self.tensors)).issubset(plain):
                raise TypeError
            # C loops only: this runs for each version, on tens of thousands of tensors.
            tests = ("data_ptr", "is_contiguous", "is_conj", "is_neg") if self.tensors else ()
            marks = [list(map(getattr(torch.Tensor, test), self.tensors)) for test in tests]
            self.fingerprint: object = self.names, list(map(_FORM, self.tensors)), marks
        except (TypeError, RuntimeError):  # the slow way also names what is wrong
            self.torch = [t for t in self.tensors if libraries.name_of(t) == "torch"]
            flats = map(describe, self.names, self.tensors)
            self.fingerprint = self.names, [(*flat[:2], _is_locked(flat)) for flat in flats]

    def versions(self) -> list[int]:
        """torch's counts of in-place changes. Tensors made in inference mode have none."""
        try:
            return list(map(operator.attrgetter("_version"), self.torch))
        except RuntimeError:
            return [0 if tensor.is_inference() else tensor._version for tensor in self.torch]

    def mark_changed(self) -> None:
        """We are about to write to them behind torch's back."""
        if self.torch:
            sys.modules["torch"].autograd.graph.increment_version(self.torch)


def _is_locked(flat: Flat) -> bool:
    return flat.layout.library == "numpy" and not flat.tensor.flags.writeable


def check_count(count: int) -> None:
    if count > MOST_TENSORS:
        raise ValueError(f"A version has at most {MOST_TENSORS:,} tensors. Use several channels.")


def describe(name: object, tensor: Any) -> Flat:
    """With the layout that it travels in. Its address is 0 unless it already lies like that."""
    library = libraries.name_of(tensor)
    if not isinstance(name, str) or library is None:
        raise TypeError(
            f"Weights are tensors with string names, and {name!r} is a {type(tensor).__name__}."
        )
    if not libraries.is_plain_torch(tensor) if library == "torch" else tensor.dtype.hasobject:
        raise ValueError(f"{name!r} is not a dense tensor on the CPU or a GPU.")
    layout, address, _ = libraries.BY_NAME[library].describe(tensor)
    strides, step = [], 1
    for length in reversed(layout.shape):
        strides.append(step)
        step *= max(length, 1)
    if library == "torch":
        ready = tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()
    else:
        ready = tensor.flags.c_contiguous
    layout = msgspec.structs.replace(layout, strides=tuple(reversed(strides)))
    return Flat(layout, address if ready else 0, tensor)


def laid_out(flat: Flat) -> Flat:
    """A copy, if it does not lie as it travels."""
    if flat.address or not flat.layout.nbytes:
        return flat
    if flat.layout.library == "torch":
        return describe("", flat.tensor.detach().resolve_conj().resolve_neg().contiguous())
    return describe("", flat.tensor.copy(order="C"))
