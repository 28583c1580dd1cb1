"""Flattens a source or a target, and checks quickly that its tensors are as they were."""

import itertools
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from actorlite._serialize.modules import is_module, state_of
from actorlite._weights import casts
from actorlite._weights.attachments import EXTRA_STATE, is_extra_state
from actorlite._weights.casts import FloatType
from actorlite._weights.loaders import ForLoader
from actorlite._weights.shards import Location, shards_of
from actorlite_transports.arrays import libraries
from actorlite_transports.arrays.libraries import Buffer
from actorlite_transports.memory import cuda
from actorlite_transports.memory.layout import c_strides

MOST_TENSORS = 250_000  # their manifest must fit a frame
RUN = 256  # tensors that are checked together, so that they stay in cache from one mark to the next


def as_mapping(value: Any) -> Mapping[Any, Any] | None:
    if is_module(value):
        return state_of(value)
    return value if isinstance(value, Mapping) else None


class Fingerprint(NamedTuple):
    keys: list[Any]
    names: list[Any]
    locations: list[Location | None]
    addresses: list[int]
    columns: list[list[Any]]
    quirks: dict[int, tuple[Any, ...]]  # by position: lazy signs and strides, where they can vary
    storage_sizes: list[int]


class Named:
    """Holds a mapping's tensors. If they fit a fingerprint, a plan made for that serves them.

    Each shard counts as a tensor, so a name can be in `names` several times in a row, or never.
    """

    def __init__(self, mapping: Mapping[Any, Any], may_be_empty: bool = False) -> None:
        self.keys = self.names = list(mapping)
        self.tensors = list(mapping.values())
        self.locations: list[Location | None] = []  # it may be empty if every tensor is whole
        self.extras: dict[str, Any] = {}
        self.for_loaders: dict[str, ForLoader] = {}
        check_count(len(self.keys), may_be_empty)
        dtensors, is_plain = [], _are_plain_torch(self.tensors)
        if not is_plain or _may_have_extras(self.keys):
            dtensors, is_plain = self._flatten(mapping), _are_plain_torch(self.tensors)
            check_count(len(self.tensors), may_be_empty=True)
        self.torch: list[Any] = self.tensors
        self._storages: list[Any] = []  # only kept alive: see `hold`
        self._address: Callable[[Any], int] = _address_if_torch
        self._marks: list[Callable[[Any], object]] = [_slow_mark]
        names = self.names
        if is_plain:
            # C loops only: this runs for each version, on tens of thousands of tensors.
            kind = sys.modules["torch"].Tensor
            self._address = kind.data_ptr
            self._marks = [operator.attrgetter("dtype"), kind.size, kind.is_contiguous]
        else:
            are_torch = [kind == "torch" for kind in map(_library_of, names, self.tensors)]
            names = list(itertools.compress(names, are_torch))
            self.torch = list(itertools.compress(self.tensors, are_torch))
        # Torch counts the changes to a DTensor apart from those to its local tensor.
        self._counted = names, self.torch
        if dtensors:
            self._counted = names + [n for n, _ in dtensors], self.torch + [t for _, t in dtensors]

    def by_name(self) -> Iterator[tuple[str, range]]:
        """Yield each name that has tensors, with their positions."""
        stop = 0
        for name, repeats in itertools.groupby(self.names):
            yield name, range(stop, stop := stop + len(list(repeats)))

    def all_locations(self) -> list[Location | None]:
        return self.locations or [None] * len(self.names)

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
        return Fingerprint(
            self.keys, self.names, self.locations, addresses, columns, quirks, self._storage_sizes()
        )

    def fits(self, fingerprint: Fingerprint) -> bool:
        keys, names, locations, addresses, columns, quirks, _ = fingerprint
        if keys != self.keys or len(columns) != len(self._marks):
            return False
        if (self.locations or locations) and (names, locations) != (self.names, self.locations):
            return False
        pairs = [(self._address, addresses), *zip(self._marks, columns, strict=True)]
        try:
            for run in _runs(len(self.tensors)):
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
        names, tensors = self._counted
        for run in _runs(max(len(tensors), len(self.tensors))):
            if (now := _versions(tensors[run])) != versions[run]:
                return str(names[run.start + _first_difference(now, versions[run])])
            if (name := self.moved(fingerprint, run.start, run.stop)) is not None:
                return name
        return None

    def versions(self) -> list[int]:
        return _versions(self._counted[1])

    def mark_changed(self) -> None:
        """Tell torch that we have written to these tensors' memory."""
        if self.torch:
            sys.modules["torch"].autograd.graph.increment_version(self._counted[1])

    def _flatten(self, mapping: Mapping[Any, Any]) -> list[tuple[str, Any]]:
        """List each shard as a tensor, set the extra state apart, and return the DTensors."""
        self.names, self.tensors, dtensors = [], [], []
        for name, value in mapping.items():
            if type(value) is ForLoader:
                self.for_loaders[name] = value
            if is_extra_state(_checked(name)):
                self.extras[name] = value
                continue
            for tensor, location, dtensor in shards_of(name, value):
                self.names.append(name)
                self.tensors.append(tensor)
                self.locations.append(location)
                dtensors += [] if dtensor is None else [(name, dtensor)]
        return dtensors


def _runs(count: int) -> list[slice]:
    return [slice(start, start + RUN) for start in range(0, count, RUN)]


def _are_plain_torch(tensors: list[Any]) -> bool:
    torch: Any = sys.modules.get("torch")
    plain = (torch.Tensor, torch.nn.Parameter) if torch is not None else ()
    return bool(tensors) and set(map(type, tensors)).issubset(plain)


def _may_have_extras(names: list[Any]) -> bool:
    try:
        return EXTRA_STATE in "".join(names)
    except TypeError:
        return True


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


def check_count(count: int, may_be_empty: bool = False) -> None:
    if not count and not may_be_empty:
        raise ValueError("There is no tensor in these weights. An iterator can be used only once.")
    if count > MOST_TENSORS:
        raise ValueError(f"A version has at most {MOST_TENSORS:,} tensors. Use several channels.")


def _checked(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(f"The name of a weight is a string, not {name!r}.")
    return name


def _library_of(name: object, tensor: Any) -> str:
    library = libraries.name_of(tensor)
    if library is None:
        raise TypeError(f"Weights are tensors, and {name!r} is a {type(tensor).__name__}.")
    if not libraries.is_plain_torch(tensor) if library == "torch" else tensor.dtype.kind in "OVT":
        raise ValueError(f"{name!r} is not a dense tensor of numbers, on the CPU or a GPU.")
    return library


def describe(name: object, tensor: Any, dtype: FloatType | None = None) -> tuple[Buffer, int]:
    """Describe a tensor as it travels, with address 0 if it lies otherwise; and its itemsize."""
    library = _library_of(name, tensor)
    if reason := libraries.BY_NAME[library].why_unreadable(tensor):
        raise ValueError(f"{name!r} cannot be published: {reason}.")
    layout, address, _ = libraries.BY_NAME[library].describe(tensor)
    if dtype is not None and casts.applies(dtype, name, layout):
        layout = msgspec.structs.replace(layout, dtype=dtype.name)
        return Buffer(layout.resized(layout.shape, dtype.itemsize), 0, tensor), dtype.itemsize
    if library == "torch":
        ready = tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()
    else:
        ready = tensor.flags.c_contiguous
    layout = msgspec.structs.replace(layout, strides=c_strides(layout.shape))
    return Buffer(layout, address if ready else 0, tensor), tensor.itemsize


def laid_out(buffer: Buffer) -> Buffer:
    """Return the tensor in the layout that it travels in, copying it if need be."""
    layout, address, tensor = buffer
    if address or not layout.nbytes:
        return buffer
    if layout.library == "torch":
        dtype = getattr(sys.modules["torch"], layout.dtype)
        return describe("", tensor.detach().resolve_conj().resolve_neg().to(dtype).contiguous())[0]
    return describe("", tensor.astype(layout.dtype, order="C"))[0]
