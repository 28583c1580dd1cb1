"""Gives idle slabs back to the system, once every reader has unmapped them."""

import asyncio
import contextlib
from collections.abc import Mapping

from actorlite._wire.link import Link
from actorlite._wire.links import Links
from actorlite._wire.messages import Ok, Unmap
from actorlite._wire.threads import Helpers
from actorlite_transports.interface import Transport
from actorlite_transports.memory import Region
from actorlite_transports.snapshot import Arenas

IDLE_SECONDS = 5.0  # how long an empty slab is kept for the next object
_TICK = 1.0


class Pool:
    """Runs on the I/O thread, and only while there are slabs."""

    def __init__(self, links: Links, transports: Mapping[str, Transport], helpers: Helpers) -> None:
        self.arenas = Arenas(on_growth=lambda: links.io.call(self._start_ticking))
        self._links = links
        self._transports = transports
        self._helpers = helpers
        self._ticking = False
        links.handlers[Unmap] = self._on_unmap
        links.on_lost.append(lambda peer: helpers.submit(self.forget, peer))

    def forget(self, peer: str, region: int | None = None) -> None:
        """Unmap a peer's memory here. It can block, so it is for helper threads."""
        for transport in self._transports.values():
            transport.forget(peer, region)

    def close(self, readers_gone: bool) -> None:
        for transport in self._transports.values():
            transport.close()
        for arena in self.arenas.all():
            for region in arena.abandon():
                if readers_gone:
                    with contextlib.suppress(Exception):  # CUDA may already have been torn down
                        region.close()

    def _start_ticking(self) -> None:
        if not self._ticking:
            self._ticking = True
            self._links.io.loop.call_later(_TICK, self._tick)

    def _tick(self) -> None:
        self._ticking = False
        for arena in self.arenas.all():
            for region in arena.retire(IDLE_SECONDS):
                self._links.io.start(self._release(region))
            if arena.reserved:
                self._start_ticking()

    async def _release(self, region: Region) -> None:
        links = [self._links.to(peer) for peer in region.readers - {self._links.me}]
        requests = [link.ask(Unmap(self._links.next_id(), region.id)) for link in links]
        for link, request in zip(links, requests, strict=True):
            await request
            while request.failure is not None and link.exit is None and region.gpu is not None:
                if link.peer == self._links.driver:
                    return
                await asyncio.sleep(_TICK)  # cut off but alive: it may still have it mapped
        await self._helpers.run(region.close)

    def _on_unmap(self, link: Link, unmap: Unmap) -> None:
        unmapped = self._helpers.run(self.forget, link.peer, unmap.region)
        unmapped.subscribe(lambda: link.send(Ok(unmap.id)))
