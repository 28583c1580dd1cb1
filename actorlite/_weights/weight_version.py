"""Defines `al.WeightVersion`."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import msgspec

from actorlite._refs.ref import Ref
from actorlite._rpc.messages import PublisherInfo

# Each tensor's library, dtype and shape; and the names of the extra state.
Listing = tuple[dict[str, tuple[str, str, tuple[int, ...]]], list[str]]


class TensorInfo(NamedTuple):
    shape: tuple[int, ...]
    dtype: Any  # torch's for a torch tensor, and otherwise NumPy's


class WeightVersion:
    """Names one version of a channel's weights, and keeps its snapshot alive. It can be sent."""

    def __init__(
        self,
        number: int,
        channel: Ref[Any],
        publishers: list[PublisherInfo],
        hold: Ref[Any],
        meta: bytes,
        listing: bytes,
    ) -> None:
        """Only `WeightChannel.latest` makes one."""
        self._number = number
        self._channel = channel
        self._publishers = publishers
        self._hold = hold
        self._meta = meta  # a pickle
        self._listing = listing  # encoded, or empty if it is not known

    @property
    def number(self) -> int:
        return self._number

    @functools.cached_property
    def meta(self) -> Any:
        """The value that was given to `publish`, or None."""
        from actorlite._weights import attachments

        return attachments.load("A version's meta", self._meta)

    @functools.cached_property
    def tensors(self) -> Mapping[str, TensorInfo]:
        """The shape and dtype of each whole tensor, by name."""
        found = {
            n: TensorInfo(shape, _dtype(*kind)) for n, (*kind, shape) in self._list()[0].items()
        }
        return MappingProxyType(found)

    def target_for(
        self, load_weights: Callable[[Iterator[tuple[str, Any]]], object]
    ) -> Mapping[str, Any]:
        """Run an engine's loader over placeholders, and return a target that fills what it would.

        The target serves every version that has the same names, shapes and dtypes.
        """
        from actorlite._weights import loaders

        tensors, extras = self._list()
        kinds = {name: (dtype, shape) for name, (_, dtype, shape) in tensors.items()}
        return loaders.target_for(kinds, extras, load_weights)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, WeightVersion):
            return NotImplemented
        return (self._channel._id, self.number) == (other._channel._id, other.number)

    def __hash__(self) -> int:
        return hash(self.number)

    def __reduce__(self) -> tuple[Any, ...]:
        fields = self._channel, self._publishers, self._hold, self._meta, self._listing
        return WeightVersion, (self.number, *fields)

    def __repr__(self) -> str:
        return f"<al.WeightVersion {self.number}>"

    def _list(self) -> Listing:
        if not self._listing:
            raise ValueError(
                f"The tensors of version {self.number} are not known before they are read, as it "
                "comes from an iterator or a gather with readers=. Use a snapshot, or ranks=."
            )
        listing: Listing = msgspec.msgpack.decode(self._listing, type=Listing)
        return listing


@functools.cache
def _dtype(library: str, name: str) -> Any:
    if library == "torch":
        return getattr(importlib.import_module("torch"), name)
    return importlib.import_module("numpy").dtype(name)
