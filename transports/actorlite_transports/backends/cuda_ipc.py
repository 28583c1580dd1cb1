"""The "cuda_ipc" route: the reader maps the producer's GPU memory and copies on the GPU."""

from actorlite_transports.backends.mapping import MappingTransport
from actorlite_transports.interface import BufferDescriptor
from actorlite_transports.memory.device import PeerDeviceSlab
from actorlite_transports.memory.region import Region


class CudaIpc(MappingTransport):
    def _open(self, offer: BufferDescriptor) -> Region:
        assert offer.lands_on is not None
        return PeerDeviceSlab(offer.lands_on, offer.handle, offer.size)
