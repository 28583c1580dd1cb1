"""The "cuda_ipc" route: the reader maps the producer's GPU memory and copies on the GPU."""

from actorlite_transports.device import PeerDeviceSlab
from actorlite_transports.interface import Offer
from actorlite_transports.mapping import MappingTransport
from actorlite_transports.memory import Region


class CudaIpc(MappingTransport):
    def _open(self, offer: Offer) -> Region:
        assert offer.lands_on is not None
        return PeerDeviceSlab(offer.lands_on, offer.handle, offer.size)
