"""The "cuda_ipc" route: the reader maps the producer's GPU memory and copies on the GPU."""

from typing import ClassVar

from actorlite_transports.backends.mapping import MappingTransport
from actorlite_transports.interface import Export, Pair, Quote
from actorlite_transports.memory.device import PeerDeviceSlab
from actorlite_transports.memory.region import Region


class CudaIpc(MappingTransport):
    name = "cuda_ipc"
    trials: ClassVar = {"GPU": ""}

    @staticmethod
    def quote(pair: Pair) -> Quote | str:
        if pair.same_process:
            return "works only between two processes"
        if not pair.same_kernel:
            return "needs both processes on one host"
        if pair.source_gpu is None or pair.source_gpu != pair.target_gpu:
            return "needs the tensor and its reader on one GPU"
        if pair.pooled and not pair.mappable:
            return "is not supported for this GPU"
        return Quote(10, pair.target_gpu, staged=not pair.mappable)

    def _open(self, export: Export) -> Region:
        assert export.lands_on is not None
        return PeerDeviceSlab(export.lands_on, export.handle, export.size)
