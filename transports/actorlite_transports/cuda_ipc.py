"""The "cuda_ipc" route: the reader maps the producer's GPU slab and copies on the GPU."""

from collections.abc import Sequence

from actorlite_transports import cuda
from actorlite_transports.interface import Copy, MappingTransport, Offer
from actorlite_transports.memory import Region


class CudaIpc(MappingTransport):
    def _open(self, offer: Offer) -> Region:
        assert offer.lands_on is not None
        return cuda.PeerDeviceSlab(offer.lands_on, offer.handle, offer.size)

    def read(self, peer: str, offer: Offer, copies: Sequence[Copy], stream: int) -> Region:
        assert offer.lands_on is not None
        slab = self._mapped(peer, offer)
        moves = ((target, slab.address + offset, nbytes) for offset, target, nbytes in copies)
        cuda.enqueue_copies(offer.lands_on, stream, moves)
        return slab
