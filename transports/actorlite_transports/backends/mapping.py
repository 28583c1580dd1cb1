"""Transports whose reader has the producer's memory in its own address space."""

import threading
from collections.abc import Sequence

from actorlite_transports.errors import Unavailable
from actorlite_transports.interface import BufferDescriptor, Copy, Transport
from actorlite_transports.memory import cuda
from actorlite_transports.memory.region import Region, copy_on_host


class MappingTransport(Transport):
    """Maps each region once. `_lock` guards the mappings."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._mappings: dict[str, dict[int, Region]] = {}

    def _open(self, offer: BufferDescriptor) -> Region:
        raise NotImplementedError

    def export(self, region: Region) -> bytes:
        if region.handle is None:
            raise Unavailable("the system gives no handle to share this memory by")
        return region.handle

    def map(self, peer: str, offer: BufferDescriptor) -> Region:
        with self._lock:
            mapping = self._mappings.get(peer, {}).get(offer.region)
            if mapping is None:
                mapping = self._open(offer)
                self._mappings.setdefault(peer, {})[offer.region] = mapping
            return mapping

    def read(
        self, peer: str, offer: BufferDescriptor, copies: Sequence[Copy], stream: int
    ) -> Region | None:
        region = self.map(peer, offer)
        moves = [(target, region.address + offset, nbytes) for offset, target, nbytes in copies]
        if offer.lands_on is None:
            copy_on_host(moves)
            return None
        cuda.enqueue_copies(offer.lands_on, stream, moves)
        return region

    def forget(self, peer: str, region: int | None = None) -> None:
        with self._lock:
            if region is None:
                self._mappings.pop(peer, None)
            else:
                self._mappings.get(peer, {}).pop(region, None)

    def close(self) -> None:
        with self._lock:
            self._mappings.clear()
