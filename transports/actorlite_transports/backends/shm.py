"""The "shm" route: the reader maps the producer's shared slab and copies from it."""

from typing import ClassVar

from actorlite_transports.backends.mapping import MappingTransport
from actorlite_transports.errors import Unavailable, is_shortage
from actorlite_transports.interface import Export, Pair, Quote
from actorlite_transports.memory.host import PeerSlab
from actorlite_transports.memory.region import Region


class Shm(MappingTransport):
    name = "shm"
    trials: ClassVar = {"host": ""}

    @staticmethod
    def quote(pair: Pair) -> Quote | str:
        if not pair.same_host:
            return "needs both processes on one host"
        staged = pair.source_gpu is not None or not pair.mappable
        return Quote(40 if pair.between_gpus else 20, None, staged)  # that goes through the host

    def _open(self, export: Export) -> Region:
        try:
            return PeerSlab(export.handle, export.size)
        except OSError as error:
            if is_shortage(error):
                raise
            raise Unavailable(f"the producer's shared memory cannot be mapped: {error}") from None
