"""The "local" route: producer and reader are one process, so the region itself is at hand."""

import weakref

from actorlite_transports.backends.mapping import MappingTransport
from actorlite_transports.interface import BufferDescriptor
from actorlite_transports.memory.region import Region


class Local(MappingTransport):
    def __init__(self) -> None:
        super().__init__()
        self._offered = weakref.WeakValueDictionary[int, Region]()

    def export(self, region: Region) -> bytes:
        self._offered[region.id] = region
        return b""

    def map(self, peer: str, offer: BufferDescriptor) -> Region:
        return self._offered[offer.region]
