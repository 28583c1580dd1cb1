"""The "local" route: producer and reader are one process, so the region itself is at hand."""

import weakref
from collections.abc import Mapping, MutableMapping

from actorlite_transports.interface import Context, Export, Pair, Quote, Transport
from actorlite_transports.memory import cuda
from actorlite_transports.memory.region import Region


class Local(Transport):
    name = "local"
    optional = False
    maps = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._exported = weakref.WeakValueDictionary[int, Region]()
        self._mapped: dict[str | None, MutableMapping[int, Region]] = {}

    @staticmethod
    def quote(pair: Pair) -> Quote | str:
        if not pair.same_process:
            return "works only in the process that stores the value"
        if pair.source_gpu == pair.target_gpu:
            return Quote(0, pair.target_gpu, staged=False)
        if pair.between_gpus:  # peer access does not extend to an expandable segment
            return Quote(0, pair.target_gpu, staged=not (pair.mappable or pair.pooled))
        return Quote(0, None, staged=pair.source_gpu is not None)

    def export(self, region: Region) -> bytes:
        self._exported[region.id] = region
        return b""

    def map(self, peer: str, export: Export) -> Region:
        region, gpu = self._exported[export.region], export.lands_on
        if gpu is not None and region.gpu not in (None, gpu):
            cuda.enable_peer_access(gpu, region.gpu)
        self._mapped.setdefault(gpu, weakref.WeakValueDictionary())[region.id] = region
        return region

    def mappings(self, peer: str, lands_on: str | None) -> Mapping[int, Region]:
        return self._mapped.get(lands_on, {})
