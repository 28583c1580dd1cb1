"""The "shm" route: the reader maps the producer's shared slab and copies from it."""

from collections.abc import Sequence

from actorlite_transports import memory
from actorlite_transports.host import PeerSlab
from actorlite_transports.interface import Copy, MappingTransport, Offer, Unavailable


class Shm(MappingTransport):
    def _open(self, offer: Offer) -> memory.Region:
        try:
            return PeerSlab(offer.handle, offer.size)
        except (OSError, MemoryError) as error:
            raise Unavailable(f"the producer's shared memory cannot be mapped: {error}") from None

    def read(self, peer: str, offer: Offer, copies: Sequence[Copy], stream: int) -> None:
        slab = self._mapped(peer, offer)
        for offset, target, nbytes in copies:
            memory.copy(target, slab.address + offset, nbytes)
