"""The "local" route: producer and reader are one process, so the region itself is at hand."""

import weakref
from collections.abc import Mapping

from actorlite_transports.interface import Context, Export, Pair, Quote, Transport
from actorlite_transports.memory.region import Region


class Local(Transport):
    name = "local"
    optional = False
    maps = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._exported = weakref.WeakValueDictionary[int, Region]()

    @staticmethod
    def quote(pair: Pair) -> Quote | str:
        if not pair.same_process:
            return "works only in the process that stores the value"
        if pair.source_gpu == pair.target_gpu:
            return Quote(0, pair.target_gpu, staged=False)
        return Quote(0, None, staged=pair.source_gpu is not None)

    def export(self, region: Region) -> bytes:
        self._exported[region.id] = region
        return b""

    def map(self, peer: str, export: Export) -> Region:
        return self._exported[export.region]

    def mappings(self, peer: str) -> Mapping[int, Region]:
        return self._exported
