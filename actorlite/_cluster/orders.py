"""What a process has asked the driver to keep: actors, and placement groups.

An order ends when it is undone, or when the process that gave it ends.
"""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING

import msgspec

from actorlite._cluster import obituary, packing
from actorlite._cluster.life import Init, Life
from actorlite._cluster.placement import Claim
from actorlite._cluster.resources import Need, Pool, Share
from actorlite._cluster.scheduler import CalledOff
from actorlite._errors import ActorDiedError, PlacementError
from actorlite._wire import messages
from actorlite._wire.link import Link
from actorlite._wire.messages import Bundle, Rank, Reserve, Seat, Spawn
from actorlite._wire.pending import Pending

if TYPE_CHECKING:
    from actorlite._cluster.supervisor import Supervisor


class Order:
    """All of it belongs to the I/O thread."""

    def __init__(self, supervisor: Supervisor, link: Link, number: int) -> None:
        self.id = (link.peer, number)
        self.owner: str | None = link.peer  # None once it belongs to the runtime
        self.intent = Pending[str]()  # why it is ending
        self.gone = Pending[None]()
        self._supervisor = supervisor
        self._link = link

    async def carry_out(self) -> None:
        """Answer the request, and return when nothing of the order is left."""
        raise NotImplementedError

    def end(self, intent: str) -> None:
        if not self.intent.done:
            self.intent.settle(intent)


class Reservation(Order):
    """A placement group."""

    def __init__(self, supervisor: Supervisor, link: Link, reserve: Reserve) -> None:
        super().__init__(supervisor, link, reserve.id)
        self.pools: dict[Pool, int] = {}  # with the index of each bundle
        self.bundles: list[Bundle] = []
        self.shares: list[Share] = []
        self.gangs: set[Gang] = set()
        self._reserve = reserve

    async def carry_out(self) -> None:
        reserve, scheduler = self._reserve, self._supervisor.scheduler
        needs = [Need.of(*bundle) for bundle in reserve.bundles]
        claim = Claim("A placement group", needs, packing.BY_NAME[reserve.strategy])
        claim.permanent = self._supervisor.shares_above(self.id[0])
        try:
            shares = self.shares = await scheduler.place(claim, reserve.timeout, self.intent)
        except CalledOff:
            self._link.refuse(reserve.id, PlacementError(f"A placement group {self.intent.value}."))
            return
        except Exception as error:
            self._link.refuse(reserve.id, error)
            return
        for index, share in enumerate(shares):
            self.pools[share.as_pool()] = index
            self.bundles.append(Bundle(index, share.pool.host, share.gpus, self.id))
        self._link.send(messages.Reserved(reserve.id, self.bundles))
        await self.intent
        intent, gangs = self.intent.value, list(self.gangs)
        for gang in gangs:
            gang.end(intent if intent in obituary.ORDERLY else "ended with its placement group")
        for gang in gangs:
            await gang.gone
        scheduler.release(shares)


class Gang(Order):
    """One actor, or the ranks of a group: they are placed and started together, or not at all."""

    def __init__(self, supervisor: Supervisor, link: Link, spawn: Spawn, inits: list[Init]):
        super().__init__(supervisor, link, spawn.id)
        self.spawn = spawn
        self.inits = inits
        self.lives: list[Life] = []
        self.launched = Pending[None]()  # well or badly
        self.group: Reservation | None = None
        self._port: tuple[Link, int] | None = None

    @property
    def names(self) -> list[str]:
        spawn = self.spawn
        name = spawn.name or spawn.title
        return [name] if spawn.size is None else [f"{name}[{n}]" for n in range(spawn.size)]

    async def carry_out(self) -> None:
        spawn, names = self.spawn, self._supervisor.names
        refusal = None
        try:
            if actor := await names.claim(self):
                self._link.send(messages.Found(spawn.id, actor))
            else:
                self._link.send(messages.Spawned(spawn.id, await self._start()))
        except Exception as error:
            if isinstance(error, CalledOff):
                error = ActorDiedError(f"{spawn.title} {self.intent.value} before it was started.")
            refusal = messages.Refused(spawn.id, messages.Failure.of(error))
            self.end("ended because another rank could not be started")
        self.launched.settle(None)
        for life in self.lives:
            await life.gone
        self._let_go()
        if refusal is not None:  # only now, so that its shares are free when the error is raised
            self._link.send(refusal)

    def end(self, intent: str) -> None:
        super().end(intent)
        for life in self.lives:
            life.shut_down(intent) if intent in obituary.ORDERLY else life.end(intent)

    async def place(
        self, count: int, called_off: Pending[str], moving: bool = False
    ) -> list[Share]:
        spawn, where, scheduler = self.spawn, self.spawn.where, self._supervisor.scheduler
        label = spawn.name or spawn.title
        label = label if count == 1 else f"A group of {count:,} {label}"
        claim = Claim(label, [Need.of(spawn.cpus, spawn.gpus)] * count, packing.actors)
        claim.host = where.host and scheduler.find_host(where.host)
        claim.permanent = () if spawn.shared else self._supervisor.shares_above(self.id[0])
        if where.group is not None:
            group = self.group = self._supervisor.reservation(where.group, label)
            group.gangs.add(self)
            claim.bundles = pools = list(group.pools)
            claim.in_order = spawn.size is not None and not where.inherited
            if where.bundles is not None:
                claim.bundles = [pools[index] for index in where.bundles]
                if count > 1 and len(where.bundles) > 1:
                    claim.strategy = packing.one_each
                else:
                    claim.bundles = list(dict.fromkeys(claim.bundles))
        if not spawn.recipe.mask_gpus:
            await scheduler.survey()
        # The other bundles are most likely held for good, by the other ranks.
        timeout = 0 if moving and where.group is not None else where.timeout
        try:
            return await scheduler.place(claim, timeout, called_off)
        except PlacementError as error:
            if not where.inherited:
                raise
            hint = "It inherits its spawner's placement group; placement=None opts out."
            raise type(error)(f"{error} {hint}") from None

    def reseat(self, seat: Seat, share: Share) -> Seat:
        bundle = None if self.group is None else self.group.pools[share.pool]
        return msgspec.structs.replace(seat, host=share.pool.host, gpus=share.gpus, bundle=bundle)

    async def _start(self) -> list[str]:
        spawn, io = self.spawn, self._supervisor.links.io
        shares = await self.place(spawn.size or 1, self.intent)
        try:
            ranks = await self._ranks(shares)
            if self.intent.done:
                raise CalledOff
        except BaseException:
            self._supervisor.scheduler.release(shares)
            raise
        for name, share, rank in zip(self.names, shares, ranks, strict=True):
            seat = Seat(
                actor=None,
                name=name,
                host="",
                cpus=spawn.cpus,
                gpu_share=spawn.gpus,
                gpus=[],
                rank=rank,
                bundles=[] if self.group is None else self.group.bundles,
                bundle=None,
                restarts=0,
                restartable=spawn.max_restarts > 0,
                named=spawn.name is not None,
            )
            self.lives.append(Life(self._supervisor, self, self.reseat(seat, share), share))
        launches = [io.start(life.launch()) for life in self.lives]
        await asyncio.gather(*launches, return_exceptions=True)
        for life in self.lives:
            io.start(life.live())
        return [launch.result().peer for launch in launches]

    async def _ranks(self, shares: Sequence[Share]) -> Sequence[Rank | None]:
        if self.spawn.size is None:
            return [None]
        hosts = [share.pool.host for share in shares]
        keeper = self._supervisor.scheduler.keepers.get(hosts[0])
        if keeper is None:
            raise ActorDiedError(f"A group cannot be started: host {hosts[0]} has been lost.")
        request = keeper.ask(messages.HoldPort(self._supervisor.links.next_id()))
        await request
        held: messages.PortHeld = request.take()
        self._port = keeper, held.id
        sizes, seen, ranks = Counter(hosts), Counter[str](), []
        for rank, host in enumerate(hosts):
            ranks.append(Rank(rank, len(hosts), seen[host], sizes[host], held.address))
            seen[host] += 1
        return ranks

    def _let_go(self) -> None:
        self._supervisor.names.free(self)
        self.lives, self.inits = [], []  # the first arguments go now, without the cycle collector
        if self._port is not None:
            self._port[0].send(messages.FreePort(self._port[1]))
        if self.group is not None:
            self.group.gangs.discard(self)
