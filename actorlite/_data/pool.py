"""Gives memory back to the system, once every reader has unmapped it."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence

from actorlite._core.future import Future, settled
from actorlite._core.threads import ThreadPool
from actorlite._rpc.dispatch import LinkTable
from actorlite._rpc.link import Link
from actorlite._rpc.messages import Unmap
from actorlite_transports.interface import Transport
from actorlite_transports.memory.arena import ArenaSet
from actorlite_transports.memory.region import Region

IDLE_SECONDS = 5.0  # how long an empty slab is kept for the next object
UNMAP_TIMEOUT = 2.0  # how long anyone waits for readers to unmap; the release goes on after that
_TICK = 1.0
_NOTHING_TO_DO = settled(None)


class MemoryPool:
    """Its state belongs to the I/O thread, where it ticks only while there are slabs."""

    def __init__(
        self, links: LinkTable, transports: Mapping[str, Transport], helpers: ThreadPool
    ) -> None:
        self.arenas = ArenaSet(
            on_growth=lambda: links.io.call(self._start_ticking),
            on_shortage=self._make_room,
        )
        self._links = links
        self._transports = transports
        self._helpers = helpers
        self._ticking = False
        self._releases: set[asyncio.Task[None]] = set()
        links.handlers[Unmap] = self._on_unmap
        links.on_lost.append(lambda peer: helpers.submit(self.forget, peer))

    @property
    def reserved(self) -> int:
        """The bytes in the store's arenas, used or not."""
        return sum(arena.reserved for arena in self.arenas.of_store())

    def give_up(self, regions: Sequence[Region]) -> Future[None]:
        """From any thread: release users' allocations that nobody is reading."""
        shared = [region for region in regions if region.readers or self._must_withdraw(region)]
        return self._links.io.run(self._give_up, shared) if shared else _NOTHING_TO_DO

    async def trim(self) -> None:
        self._retire(0)
        await _wait_briefly(self._releases)

    def forget(self, peer: str, region: int | None = None) -> None:
        """Unmap a peer's memory here. It can block, so it is for helper threads."""
        for transport in self._transports.values():
            transport.forget(peer, region)

    def close(self, readers_gone: bool) -> None:
        for transport in self._transports.values():
            transport.close()
        for arena in self.arenas.all():
            for region in arena.abandon():
                if readers_gone or region.gpu is None:
                    with contextlib.suppress(Exception):  # CUDA may already have been torn down
                        region.close()

    def _make_room(self) -> None:
        self._links.io.run(self.trim).block()

    def _start_ticking(self) -> None:
        if not self._ticking:
            self._ticking = True
            self._links.io.loop.call_later(_TICK, self._tick)

    def _tick(self) -> None:
        self._ticking = False
        self._retire(IDLE_SECONDS)
        if any(arena.reserved for arena in self.arenas.all()):
            self._start_ticking()

    def _retire(self, idle_for: float) -> None:
        if idle := [region for arena in self.arenas.all() for region in arena.retire(idle_for)]:
            self._start_release(idle)

    async def _give_up(self, regions: Sequence[Region]) -> None:
        await _wait_briefly({self._start_release(regions)})

    def _start_release(self, regions: Sequence[Region]) -> asyncio.Task[None]:
        task = self._links.io.start(self._release(regions))
        self._releases.add(task)
        task.add_done_callback(self._releases.discard)
        return task

    async def _release(self, regions: Sequence[Region]) -> None:
        if any(map(self._must_withdraw, regions)):
            await self._helpers.run(self._withdraw, regions)
        mapped: dict[str, list[int]] = {}
        for region in regions:
            for peer in region.readers:
                mapped.setdefault(peer, []).append(region.id)
        links = self._links
        requests = {p: links.to(p).ask(Unmap(links.next_id(), ids)) for p, ids in mapped.items()}
        on_gpu = any(region.gpu for region in regions)
        for peer, request in requests.items():
            await request
            while on_gpu and request.error is not None and links.to(peer).exit is None:
                await asyncio.sleep(_TICK)  # cut off but alive: it may still have it mapped
        if any(region.pooled for region in regions):
            await self._helpers.run(_close, regions)

    def _must_withdraw(self, region: Region) -> bool:
        return any(transport.must_withdraw(region) for transport in self._transports.values())

    def _withdraw(self, regions: Sequence[Region]) -> None:
        for region in regions:
            for transport in self._transports.values():
                transport.withdraw(region)

    def _on_unmap(self, link: Link, unmap: Unmap) -> None:
        def forget_all() -> None:
            for region in unmap.regions:
                self.forget(link.peer, region)

        link.confirm(unmap.id, self._helpers.run(forget_all))


def _close(regions: Sequence[Region]) -> None:
    for region in regions:
        region.close()


async def _wait_briefly(tasks: set[asyncio.Task[None]]) -> None:
    if tasks:
        await asyncio.wait(tasks, timeout=UNMAP_TIMEOUT)
