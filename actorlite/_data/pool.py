"""Gives memory back to the system, once every reader has unmapped it."""

import asyncio
import contextlib
from collections.abc import Callable, Container, Coroutine, Iterable, Mapping, Sequence
from typing import Any

from actorlite._core.future import Future, settled, this_thread
from actorlite._core.lock import state_lock
from actorlite._core.threads import ThreadPool, Ticker
from actorlite._rpc.dispatch import LinkTable
from actorlite._rpc.link import Link
from actorlite._rpc.messages import Unmap
from actorlite_transports.arrays import captures
from actorlite_transports.interface import Transport
from actorlite_transports.memory.arena import Arena, ArenaSet, Block
from actorlite_transports.memory.region import Region

IDLE_SECONDS = 5.0  # how long an empty slab is kept for the next object
UNMAP_TIMEOUT = 2.0  # how long anyone waits for readers to unmap; the release goes on after that
_TICK = 1.0
_KERNELS_TIMEOUT = 2.0  # a kernel may be a collective, whose peers are waiting for our next step
_MOST_BUSY = 256 << 20  # bytes of dropped tensors that wait for kernels, before al.empty() does
_NOTHING_TO_DO = settled(None)


class MemoryPool:
    """Owns a process's arenas, and frees their idle slabs.

    Its state belongs to the I/O thread, where it ticks only while there are slabs.
    """

    def __init__(
        self,
        links: LinkTable,
        transports: Mapping[str, Transport],
        helpers: ThreadPool,
        flush: Callable[[], None],
    ) -> None:
        """`flush` frees the objects whose refs have just been dropped."""
        self.regions_in_use: Callable[[], Iterable[Region]] = set
        ticker = Ticker(links.io, _TICK, self._tick)
        self.arenas = ArenaSet(
            state_lock,
            before_growth=flush,
            on_growth=ticker.start,
            on_shortage=self._make_room,
        )
        self._links = links
        self._transports = transports
        self._helpers = helpers
        self._releases: set[asyncio.Task[None]] = set()
        self._busy: dict[Block, Future[None]] = {}  # that wait for kernels; any thread adds one
        self._is_synchronizing = False
        links.handlers[Unmap] = self._on_unmap
        links.on_lost.append(lambda peer: helpers.submit(self.forget, peer))

    @property
    def reserved(self) -> int:
        """The bytes in the store's arenas, used or not."""
        return sum(arena.reserved for arena in self.arenas.of_store())

    def give_up(self, regions: Sequence[Region]) -> Future[None]:
        """Release users' allocations that nobody is reading. Any thread may call this."""
        shared = [region for region in regions if region.readers or self._must_withdraw(region)]
        return self._links.io.run(self._give_up, shared) if shared else _NOTHING_TO_DO

    def start_giving_up(self, regions: Sequence[Region]) -> None:
        """Do as `give_up` does, from the I/O thread, so that a `trim` that follows waits for it."""
        if regions:
            self._start(self._release(regions))

    def is_only_mapped(self, region: Region) -> bool:
        """Return whether readers have mapped a GPU region, and no transport has registered it."""
        return region.gpu is not None and bool(region.readers) and not self._must_withdraw(region)

    def keep_for_kernels(self, block: Block) -> None:
        """Keep a GPU block until all that is queued has run, on whichever stream."""
        self._busy[block] = Future()
        self._links.io.call(self._start_synchronizing)

    def await_kernels(self, nbytes: int) -> None:
        """Wait for such blocks if there are many, or a loop that allocates would fill the GPU."""
        busy = [(block.size, idle) for block, idle in self._busy.copy().items()]
        if sum(size for size, _ in busy) > max(2 * nbytes, _MOST_BUSY) and this_thread.may_block:
            busy[0][1].block(_KERNELS_TIMEOUT)

    async def trim(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_KERNELS_TIMEOUT):
                for idle in list(self._busy.values()):
                    await idle
        self._retire(0)
        await self._helpers.run(self._trim_transports)
        await _wait_briefly(self._releases)

    def forget(self, peer: str, region: int | None = None) -> None:
        """Unmap a peer's memory here. It can block, so it is for helper threads."""
        for transport in self._transports.values():
            transport.forget(peer, region)

    def close(self, readers_gone: bool, in_use: Container[Region]) -> None:
        """Free the slabs. One on a GPU that can still be seen is left until the process ends."""
        for transport in self._transports.values():
            transport.close()
        for arena in self.arenas.all():
            for region in arena.close():
                if region.gpu is None or (readers_gone and region not in in_use):
                    with contextlib.suppress(Exception):  # CUDA may already have been torn down
                        region.close()

    def _start_synchronizing(self) -> None:
        if not self._is_synchronizing:
            self._is_synchronizing = True
            self._links.io.start(self._outlast_kernels())

    async def _outlast_kernels(self) -> None:
        """Free the blocks that wait for kernels. However many they are, it takes one helper."""
        while blocks := list(self._busy):
            await self._helpers.run(_synchronize, {block.region.gpu for block in blocks})
            waiters = list(map(self._busy.pop, blocks))
            blocks.clear()
            for idle in waiters:
                idle.settle(None)
        self._is_synchronizing = False

    def _trim_transports(self) -> None:
        for transport in self._transports.values():
            transport.trim()

    def _make_room(self) -> None:
        if this_thread.may_block:
            self._links.io.run(self.trim).block(2 * UNMAP_TIMEOUT)

    def _tick(self) -> bool:
        self._retire(IDLE_SECONDS)
        return any(map(len, self.arenas.all()))

    def _retire(self, idle_for: float) -> None:
        if idle := [region for arena in self.arenas.all() for region in arena.retire(idle_for)]:
            self._start(self._release(idle))
        # A transport that has registered a slab has to let go of it, so none may be reading it.
        spare = set(filter(self._must_withdraw, self.regions_in_use()))
        for arena in self.arenas.all():
            if holes := arena.take_holes(idle_for, spare):
                self._start(self._decommit(arena, holes))

    async def _decommit(self, arena: Arena, holes: list[Block]) -> None:
        def decommit() -> None:
            for hole in holes:
                arena.decommit(hole)
            # A network card would go on reading the old pages, so that comes before any reuse.
            self._withdraw(list(filter(self._must_withdraw, {hole.region for hole in holes})))
            holes.clear()

        await self._helpers.run(decommit)

    async def _give_up(self, regions: Sequence[Region]) -> None:
        await _wait_briefly({self._start(self._release(regions))})

    def _start(self, release: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._links.io.start(release)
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
        return any(transport.must_release(region) for transport in self._transports.values())

    def _withdraw(self, regions: Sequence[Region]) -> None:
        for region in regions:
            for transport in self._transports.values():
                transport.release(region)

    def _on_unmap(self, link: Link, unmap: Unmap) -> None:
        def forget_all() -> None:
            for region in unmap.regions:
                self.forget(link.peer, region)

        link.confirm(unmap.id, self._helpers.run(forget_all))


def _close(regions: Sequence[Region]) -> None:
    for region in regions:
        region.close()


def _synchronize(gpus: Iterable[str | None]) -> None:
    for gpu in filter(None, gpus):
        captures.synchronize(gpu)


async def _wait_briefly(tasks: set[asyncio.Task[None]]) -> None:
    if tasks:
        await asyncio.wait(tasks, timeout=UNMAP_TIMEOUT)
