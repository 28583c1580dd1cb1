"""The "shm" route: the reader maps the producer's shared slab and copies from it."""

from actorlite_transports.backends.mapping import MappingTransport
from actorlite_transports.errors import Unavailable
from actorlite_transports.interface import BufferDescriptor
from actorlite_transports.memory.host import PeerSlab
from actorlite_transports.memory.region import Region


class Shm(MappingTransport):
    def _open(self, offer: BufferDescriptor) -> Region:
        try:
            return PeerSlab(offer.handle, offer.size)
        except (OSError, MemoryError) as error:
            raise Unavailable(f"the producer's shared memory cannot be mapped: {error}") from None
