"""Holds what is common to the transports whose reader maps another process's memory."""

import threading
from collections.abc import Mapping

from actorlite_transports.errors import Unavailable
from actorlite_transports.interface import Context, Export, Transport
from actorlite_transports.memory.region import Region


class MappingTransport(Transport):
    """Maps each region once. Threads share its dictionaries through single operations."""

    maps = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._mappings: dict[str, dict[str | None, dict[int, Region]]] = {}  # by peer and device
        self._opening: dict[str, threading.Lock] = {}  # by peer, as opening may wait for it

    def _open(self, export: Export) -> Region:
        raise NotImplementedError

    def export(self, region: Region) -> bytes:
        if region.handle is None:
            raise Unavailable("the system gives no handle to share this memory by")
        return region.handle

    def reader_holds(self, region: Region) -> bool:
        return True

    def map(self, peer: str, export: Export) -> Region:
        with self._opening.setdefault(peer, threading.Lock()):
            mappings = self._mappings.setdefault(peer, {}).setdefault(export.lands_on, {})
            if (region := mappings.get(export.region)) is None:
                region = mappings[export.region] = self._open(export)
            return region

    def mappings(self, peer: str, lands_on: str | None) -> Mapping[int, Region]:
        return self._mappings.get(peer, {}).get(lands_on, {})

    def forget(self, peer: str, region: int | None = None) -> None:
        if region is None:
            self._mappings.pop(peer, None)
            self._opening.pop(peer, None)
        else:
            for mappings in list(self._mappings.get(peer, {}).values()):
                mappings.pop(region, None)

    def close(self) -> None:
        self._mappings.clear()
