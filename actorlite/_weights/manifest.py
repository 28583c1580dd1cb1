"""Lists what a version holds, and checks quickly that a model's tensors are as they were."""

import itertools
import operator
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import msgspec

from actorlite._data.descriptors import Chunk
from actorlite._serialize.modules import is_module, state_of
from actorlite_transports.arrays import libraries
from actorlite_transports.arrays.libraries import Buffer
from actorlite_transports.memory import cuda
from actorlite_transports.memory.layout import Layout

MOST_TENSORS = 250_000  # their manifest must fit a frame
RUN = 256  # tensors that are checked together, so that they stay in cache from one mark to the next


class Manifest(msgspec.Struct, array_like=True, gc=False):
    """Lists a version's tensors, which are C-contiguous, and the chunks in each of its parts."""

    names: list[tuple[str, int]] = []  # each with its tensor; tied names have the same
    layouts: list[Layout] = []
    parts: list[list[Chunk]] = []

    def extend(self, more: "Manifest") -> None:
        self.names += more.names
        self.layouts += more.layouts
        self.parts += more.parts


encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.Decoder(Manifest).decode


def as_mapping(value: Any) -> Mapping[Any, Any] | None:
    if is_module(value):
        return state_of(value)
    return value if isinstance(value, Mapping) else None


class Fingerprint(NamedTuple):
    names: list[Any]
    addresses: list[int]
    columns: list[list[Any]]
    quirks: dict[int, tuple[Any, ...]]  # by position: lazy signs and strides, where they can vary
    storage_sizes: list[int]


class Named:
    """Holds a mapping's tensors. If they fit a fingerprint, a plan made for that serves them."""

    def __init__(self, mapping: Mapping[Any, Any]) -> None:
        self.names, self.tensors = list(mapping), list(mapping.values())
        check_count(len(self.names))
        torch: Any = sys.modules.get("torch")
        plain = (torch.Tensor, torch.nn.Parameter) if torch is not None else ()
        self.torch: list[Any] = self.tensors
        self._storages: list[Any] = []  # only kept alive: see `hold`
        self._address: Callable[[Any], int] = _address_if_torch
        self._marks: list[Callable[[Any], object]] = [_slow_mark]
        if self.tensors and set(map(type, self.tensors)).issubset(plain):
            # C loops only: this runs for each version, on tens of thousands of tensors.
            kind, self._address = torch.Tensor, torch.Tensor.data_ptr
            self._marks = [operator.attrgetter("dtype"), kind.size, kind.is_contiguous]
        else:
            self.tensors = list(map(libraries.completed, self.tensors))
            kinds = map(_library_of, self.names, self.tensors)
            self.torch = [t for t, kind in zip(self.tensors, kinds, strict=True) if kind == "torch"]

    def fingerprint(self) -> Fingerprint:
        quirks = {}
        for position, (name, tensor) in enumerate(zip(self.names, self.tensors, strict=True)):
            if _library_of(name, tensor) == "torch" and (
                tensor.is_complex() or tensor.numel() == 1 or not tensor.is_contiguous()
            ):
                # Any other tensor has no lazy sign, and the usual strides.
                quirks[position] = _quirks(tensor)
        columns = [list(map(mark, self.tensors)) for mark in self._marks]
        addresses = list(map(self._address, self.tensors))
        return Fingerprint(self.names, addresses, columns, quirks, self._storage_sizes())

    def fits(self, fingerprint: Fingerprint) -> bool:
        names, addresses, columns, quirks, _ = fingerprint
        if names != self.names or len(columns) != len(self._marks):
            return False
        pairs = [(self._address, addresses), *zip(self._marks, columns, strict=True)]
        try:
            for run in self._runs():
                tensors = self.tensors[run]
                if any(list(map(mark, tensors)) != was[run] for mark, was in pairs):
                    return False
            return all(_quirks(self.tensors[position]) == was for position, was in quirks.items())
        except (TypeError, ValueError, RuntimeError):  # a new plan will say what is wrong
            return False

    def moved(
        self, fingerprint: Fingerprint, start: int = 0, stop: int | None = None
    ) -> str | None:
        """Name a tensor that has been given other memory, as by `module.to()`, if any has."""
        now = list(map(self._address, self.tensors[start:stop]))
        was = fingerprint.addresses[start:stop]
        return None if now == was else str(self.names[start + _first_difference(now, was)])

    def hold(self) -> None:
        """Keep the memory that they have now, since we work with its addresses."""
        if self.torch and not self._storages:
            self._storages = list(map(sys.modules["torch"].Tensor.untyped_storage, self.torch))

    def first_short(self, fingerprint: Fingerprint) -> str | None:
        """Name a tensor whose storage no longer holds it. A resized one can keep its address."""
        if self._storage_sizes() != fingerprint.storage_sizes:
            for name, tensor in zip(self.names, self.tensors, strict=True):
                if libraries.BY_NAME[_library_of(name, tensor)].why_unreadable(tensor):
                    return str(name)
        return None

    def _storage_sizes(self) -> list[int]:
        self.hold()
        return (
            list(map(sys.modules["torch"].UntypedStorage.nbytes, self._storages))
            if self.torch
            else []
        )

    def changed(self, fingerprint: Fingerprint, versions: list[int]) -> str | None:
        for run in self._runs():
            if (now := _versions(self.torch[run])) != versions[run]:
                tensor = self.torch[run.start + _first_difference(now, versions[run])]
                return str(self.names[list(map(id, self.tensors)).index(id(tensor))])
            if (name := self.moved(fingerprint, run.start, run.stop)) is not None:
                return name
        return None

    def versions(self) -> list[int]:
        return _versions(self.torch)

    def mark_changed(self) -> None:
        """Tell torch that we have written to these tensors' memory."""
        if self.torch:
            sys.modules["torch"].autograd.graph.increment_version(self.torch)

    def _runs(self) -> list[slice]:
        return [slice(start, start + RUN) for start in range(0, len(self.tensors), RUN)]


def _versions(tensors: list[Any]) -> list[int]:
    """Return torch's counts of in-place changes, with 0 for tensors made in inference mode."""
    try:
        return list(map(operator.attrgetter("_version"), tensors))
    except RuntimeError:
        return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


def _slow_mark(tensor: Any) -> object:
    library = libraries.BY_NAME[_library_of("", tensor)]
    layout, address, _ = library.describe(tensor)
    writeable = layout.library == "numpy" and tensor.flags.writeable
    return layout, address, library.byte_strides(tensor), writeable


def _address_if_torch(tensor: Any) -> int:
    return int(tensor.data_ptr()) if libraries.name_of(tensor) == "torch" else 0


def _quirks(tensor: Any) -> tuple[Any, ...]:
    return tensor.is_conj(), tensor.is_neg(), tensor.stride()


def _first_difference(one: list[int], other: list[int]) -> int:
    return list(map(operator.eq, one, other)).index(False)


def pinned_address(named: Named) -> list[int]:
    """Return the address of one tensor that is in pinned host memory, if any is."""
    if not cuda.count_if_started():
        return []
    kinds = map(_library_of, named.names, named.tensors)
    addresses = filter(None, map(libraries.host_address, kinds, named.tensors))
    return list(itertools.islice(filter(cuda.is_pinned, addresses), 1))


def check_count(count: int) -> None:
    if not count:
        raise ValueError("There is no tensor in these weights. An iterator can be used only once.")
    if count > MOST_TENSORS:
        raise ValueError(f"A version has at most {MOST_TENSORS:,} tensors. Use several channels.")


def _library_of(name: object, tensor: Any) -> str:
    library = libraries.name_of(tensor)
    if not isinstance(name, str):
        raise TypeError(f"The name of a weight is a string, not {name!r}.")
    if library is None:
        raise TypeError(f"Weights are tensors, and {name!r} is a {type(tensor).__name__}.")
    if not libraries.is_plain_torch(tensor) if library == "torch" else tensor.dtype.kind in "OVT":
        raise ValueError(f"{name!r} is not a dense tensor of numbers, on the CPU or a GPU.")
    return library


def describe(name: object, tensor: Any) -> Buffer:
    """Describe a tensor in the layout that it travels in, with address 0 if it lies otherwise."""
    library = _library_of(name, tensor)
    if reason := libraries.BY_NAME[library].why_unreadable(tensor):
        raise ValueError(f"{name!r} cannot be published: {reason}.")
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
    return Buffer(layout, address if ready else 0, tensor)


def laid_out(buffer: Buffer) -> Buffer:
    """Return the tensor in the layout that it travels in, copying it if need be."""
    if buffer.address or not buffer.layout.nbytes:
        return buffer
    if buffer.layout.library == "torch":
        return describe("", buffer.tensor.detach().resolve_conj().resolve_neg().contiguous())
    return describe("", buffer.tensor.copy(order="C"))
