"""What every transport does: the producer offers a region, and the reader copies out of it."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from actorlite_transports.memory.region import Region


class BufferDescriptor(msgspec.Struct, array_like=True, frozen=True, gc=False):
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
    """Every method is safe on any thread, and may block unless `exports_at_once` says not."""

    def exports_at_once(self, region: Region) -> bool:
        return True

    def export(self, region: Region) -> bytes:
        """In the producer: the `handle` of an offer of this region."""
        raise NotImplementedError

    def must_withdraw(self, region: Region) -> bool:
        """Whether anything is kept for the region. It never blocks."""
        return False

    def withdraw(self, region: Region) -> None:
        """In the producer: the region is being given up, and nobody is reading it."""

    def read(
        self, peer: str, offer: BufferDescriptor, copies: Sequence[Copy], stream: int
    ) -> object:
        """In the reader: make the copies. Raises Unavailable, Stalled or OSError.

        If it returns anything, they are still queued on `stream`, and the caller keeps that until
        they have run. Otherwise, and after an error, no further byte is written.
        """
        raise NotImplementedError

    def map(self, peer: str, offer: BufferDescriptor) -> Region | None:
        """In the reader: the region itself, if this route allows. It lasts while it is kept."""
        return None

    def forget(self, peer: str, region: int | None = None) -> None:
        """In the reader: drop what is kept for one of a peer's regions, or for all of them."""

    def close(self) -> None:
        """Drop what is kept for every peer."""
