"""What every transport does: the producer offers a region, and the reader copies out of it."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from actorlite_transports.memory import Region


class Unavailable(Exception):
    """This route cannot serve here. Another one may."""


class Offer(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """All that a reader needs to get at one region."""

    route: str
    lands_on: str | None  # the GPU that the route writes to, or None for the host
    region: int = 0  # 0: not directly; the reader asks for the bytes to be staged
    size: int = 0
    handle: bytes = b""


class Copy(NamedTuple):
    offset: int  # in the offered region
    target: int  # an address in the reader
    nbytes: int


class Transport:
    """Every method is safe on any thread. Only `read` and `forget` may block."""

    def export(self, region: Region) -> bytes:
        """In the producer: the `handle` of an offer of this region."""
        raise NotImplementedError

    def read(self, peer: str, offer: Offer, copies: Sequence[Copy], stream: int) -> object:
        """In the reader: make the copies.

        Those to a GPU may still be queued on `stream` when this returns. The caller keeps the
        result until they have run.
        """
        raise NotImplementedError

    def forget(self, peer: str, region: int | None = None) -> None:
        """In the reader: drop what is kept for one of a peer's regions, or for all of them."""

    def close(self) -> None:
        """Drop what is kept for every peer."""


class MappingTransport(Transport):
    """A transport whose reader maps each region once. `_lock` guards the mappings."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._mappings: dict[str, dict[int, Region]] = {}

    def _open(self, offer: Offer) -> Region:
        raise NotImplementedError

    def _mapped(self, peer: str, offer: Offer) -> Region:
        """The caller keeps the result while it copies: a mapping ends with its last reference."""
        with self._lock:
            mapping = self._mappings.get(peer, {}).get(offer.region)
            if mapping is None:
                mapping = self._open(offer)
                self._mappings.setdefault(peer, {})[offer.region] = mapping
            return mapping

    def export(self, region: Region) -> bytes:
        assert region.handle is not None, "the choice of route stages what cannot be exported"
        return region.handle

    def forget(self, peer: str, region: int | None = None) -> None:
        with self._lock:
            if region is None:
                self._mappings.pop(peer, None)
            else:
                self._mappings.get(peer, {}).pop(region, None)

    def close(self) -> None:
        with self._lock:
            self._mappings.clear()
