"""The "cuda_ipc" route: the reader maps the producer's GPU memory, and its own GPU copies."""

import ctypes
from typing import ClassVar

from actorlite_transports.backends import segment_server
from actorlite_transports.backends.mapping import MappingTransport
from actorlite_transports.interface import Context, Export, Pair, Quote
from actorlite_transports.memory.device import PeerDeviceSlab
from actorlite_transports.memory.driver import IpcHandle
from actorlite_transports.memory.region import Region


class CudaIpc(MappingTransport):
    name = "cuda_ipc"
    trials: ClassVar = {"GPU": "Check `nvidia-smi topo -p2p r`, and that PCIe's ACS is off."}

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._segments = segment_server.SegmentServer(context.timeout)

    @staticmethod
    def quote(pair: Pair) -> Quote | str:
        if pair.same_process:
            return "works only between two processes"
        if not pair.same_kernel:
            return "needs both processes on one host"
        if not pair.between_gpus:
            return "needs both the tensor and its reader on a GPU"
        if pair.pooled and not pair.mappable:
            return "is not supported for this GPU"
        # Whether two GPUs have peer access shows only as we map, since a mask may hide one.
        return Quote(10, pair.target_gpu, not (pair.mappable or pair.segmented), pair.segmented)

    def exports_at_once(self, region: Region) -> bool:
        return not region.pieces

    def export(self, region: Region) -> bytes:
        return self._segments.offer(region) if region.pieces else super().export(region)

    def close(self) -> None:
        self._segments.close()
        super().close()

    def _open(self, export: Export) -> Region:
        assert export.lands_on is not None
        if len(export.handle) == ctypes.sizeof(IpcHandle):
            return PeerDeviceSlab(export.lands_on, export.handle, export.size)
        timeout = self._context.timeout
        return segment_server.fetch(export.handle, export.size, export.lands_on, timeout)
