"""Decides which request gets which CPUs and GPUs, and when, with no I/O.

1. A claim gets all of its shares at once, or none.
2. One that would not fit even if nothing else were running is refused, and does not wait.
3. Claims are served in the order made. One that waits holds back later ones, but only from the
   kind of resource that it wants, and only on the hosts or bundles that could serve it.
   It does not hold back the children of an actor whose end it is waiting for.
4. A claim of higher priority goes ahead of those that are waiting.
"""

import bisect
from collections.abc import Iterable, Sequence

import msgspec

from actorlite._cluster.placement import packing
from actorlite._cluster.placement.resources import WHOLE, Need, ResourcePool, Share, units
from actorlite._rpc.messages import Gpu


class Claim(msgspec.Struct, eq=False):
    label: str
    needs: Sequence[Need]
    strategy: packing.Strategy
    bundles: Sequence[ResourcePool] | None = None  # None: it draws on the hosts themselves
    host: str | None = None
    in_order: bool = False  # rather than by `strategy`, need i from bundle i if that is free
    permanent: Sequence[Share] = ()  # held by its ancestors, and so for as long as it exists
    priority: int = 0
    prefers: Sequence[str] = ()  # the hosts to try first
    asker: object = None  # lets a holder tell its own further claims from those of others
    shares: list[Share] | None = None  # the outcome is one of these two
    refusal: str | None = None

    @property
    def kinds(self) -> list[str]:
        return [kind for kind, n in zip(_KINDS, packing.totals(self.needs), strict=True) if n]


_KINDS = ("cpus", "gpus")


class Planner:
    """Queues claims. A method that returns claims returns those that it has decided."""

    def __init__(self) -> None:
        self.hosts: dict[str, ResourcePool] = {}
        self.waiting: list[Claim] = []
        self._remarks: dict[str, str] = {}
        # Each kind of resource in a pool is kept for the first claim that waits for it.
        self._reserved: dict[tuple[ResourcePool, str], Claim] = {}

    def add_host(self, name: str, cpus: int) -> list[Claim]:
        self.hosts[name] = ResourcePool(name, units(cpus))
        return self._serve()

    def set_gpus(self, host: str, gpus: Sequence[Gpu], remark: str = "") -> list[Claim]:
        """Add a host's GPUs, once for each host. `remark` goes in refusals."""
        self.hosts[host].set_gpus(gpus)
        self._remarks[host] = remark
        return self._serve()

    def remove_host(self, name: str) -> list[Claim]:
        del self.hosts[name]
        self._remarks.pop(name, None)
        for claim in self.waiting:
            claim.refusal = self._why_never(claim)
        return self._serve()

    def has(self, pool: ResourcePool) -> bool:
        return self.hosts.get(pool.host) is pool.root

    def submit(self, claim: Claim) -> list[Claim]:
        """Give the claim its shares or a refusal, or make it wait. Return any others decided."""
        if self._try(claim):
            return []
        claim.refusal = self._why_never(claim)
        if claim.refusal is not None:
            return []
        if not self.waiting or self.waiting[-1].priority >= claim.priority:
            self._wait(claim)
            return []
        bisect.insort(self.waiting, claim, key=lambda each: -each.priority)
        return [each for each in self._serve() if each is not claim]

    def withdraw(self, claim: Claim) -> list[Claim]:
        self.waiting = [other for other in self.waiting if other is not claim]
        return self._serve()

    def release(self, shares: Iterable[Share]) -> list[Claim]:
        for share in shares:
            share.give_back()
        return self._serve()

    def describe_wait(self, claim: Claim) -> str:
        pools = self._pools(claim)
        cpus, gpus = sum(p.free_cpus for p in pools), sum(sum(p.free) for p in pools)
        text = f"{claim.label} waits for {_amounts(*packing.totals(claim.needs))}"
        ahead = {self._reserved.get((pool, kind), claim) for pool in pools for kind in claim.kinds}
        if labels := sorted({other.label for other in ahead if other is not claim}):
            text += f", behind {', '.join(labels[:3])}"
        where = "" if claim.bundles is None else " in its bundles"
        return f"{text}. Free now{where}: cpus={cpus / WHOLE:g}, gpus={gpus / WHOLE:g}."

    def _pools(self, claim: Claim) -> list[ResourcePool]:
        pools = self.hosts.values() if claim.bundles is None else claim.bundles
        return [p for p in pools if self.has(p) and claim.host in (None, p.host)]

    def _try(self, claim: Claim) -> bool:
        pools = self._pools(claim)
        if self._reserved:
            kinds = claim.kinds
            ahead = {p: {self._reserved.get((p, kind)) for kind in kinds} - {None} for p in pools}
            stuck = {w for w in set().union(*ahead.values()) if w and self._waits_on(w, claim)}
            pools = [pool for pool in pools if ahead[pool] <= stuck]
        preferred = [pool for pool in pools if pool.host in claim.prefers] if claim.prefers else []
        claim.shares = (preferred and _fit(claim, preferred, claim.bundles)) or _fit(
            claim, pools, claim.bundles
        )
        return claim.shares is not None

    def _waits_on(self, waiter: Claim, claim: Claim) -> bool:
        """Return whether the waiter needs what the claim's ancestors hold."""
        if not any(share.need.cpus or share.need.devices for share in claim.permanent):
            return False
        burdened = msgspec.structs.replace(waiter, permanent=claim.permanent)
        return self._why_never(burdened) is not None

    def _wait(self, claim: Claim) -> None:
        self.waiting.append(claim)
        needs, kinds = set(claim.needs), claim.kinds
        for pool in self._pools(claim):
            if any(map(pool.could_hold, needs)):
                for kind in kinds:
                    self._reserved.setdefault((pool, kind), claim)

    def _serve(self) -> list[Claim]:
        queue, self.waiting, decided = self.waiting, [], []
        self._reserved.clear()
        # Claims with a priority may keep coming, so those that no task made take what fits first.
        for claim in queue if queue and queue[0].priority else ():
            if claim.asker is None and claim.refusal is None and not self._try(claim):
                break
        for claim in queue:
            if claim.refusal is not None or claim.shares is not None or self._try(claim):
                decided.append(claim)
            else:
                self._wait(claim)
        return decided

    def _why_never(self, claim: Claim) -> str | None:
        copies = {pool: pool.emptied() for pool in self._pools(claim)}
        if not copies:
            return f"{claim.label} cannot be placed: its host has left, or has none of its bundles."
        held = [share for share in claim.permanent if share.pool in copies]
        for share in held:
            copies[share.pool].take_slots(share.need, share.slots)
        pools = list(copies.values())
        in_order = claim.bundles and [copies.get(pool, pool) for pool in claim.bundles]
        if _fit(claim, pools, in_order) is not None:
            return None
        advice = "Ask for less, or run where there is more."
        if any(share.need.cpus or share.need.devices for share in held):
            advice = "That leaves out what the actors above it, and their groups, hold."
        return f"{claim.label} asks for {self._shortage(claim, pools)}. {advice}"

    def _shortage(self, claim: Claim, pools: list[ResourcePool]) -> str:
        unit, scope = "host", "the cluster" if len(pools) > 1 else f"host {pools[0].host}"
        remark = self._remarks.get(pools[0].host, "") if len(pools) == 1 else ""
        if claim.bundles is not None:
            unit, remark = "bundle", ""
            scope = "its bundle" if len(pools) == 1 else "its placement group"
        elif len(self.hosts) == 1:
            scope = "this host"
        cpus, gpus = packing.totals(claim.needs)
        has_cpus, has_gpus = sum(p.free_cpus for p in pools), sum(sum(p.free) for p in pools)
        if gpus > has_gpus:
            return f"{_amounts(0, gpus)}, and {scope} has {has_gpus / WHOLE:g}{remark}"
        if cpus > has_cpus:
            return f"{_amounts(cpus, 0)}, and {scope} has {has_cpus / WHOLE:g}"
        for need in dict.fromkeys(claim.needs):
            if not any(pool.could_hold(need) for pool in pools):
                return f"{_amounts(need.cpus, need.gpus)} on one {unit}, and no {unit} has that"
        if claim.strategy is packing.strict_spread and len(claim.needs) > len(pools):
            return f"{len(claim.needs):,} hosts with 'strict_spread', and there are {len(pools):,}"
        parts = f"{_amounts(cpus, gpus)} in {len(claim.needs):,} parts"
        if claim.strategy.__name__ in packing.BY_NAME:
            parts += f" with strategy {claim.strategy.__name__!r}"
        return f"{parts}, and they do not fit the {len(pools):,} {unit}(s) in any way found"


def _fit(
    claim: Claim, pools: list[ResourcePool], bundles: Sequence[ResourcePool] | None
) -> list[Share] | None:
    usable = bundles is not None and set(pools).issuperset(bundles[: len(claim.needs)])
    if claim.in_order and bundles and usable and (shares := packing.one_each(claim.needs, bundles)):
        return shares
    return None if claim.strategy is packing.one_each else claim.strategy(claim.needs, pools)


def _amounts(cpus: int, gpus: int) -> str:
    named = zip(_KINDS, (cpus, gpus), strict=True)
    return ", ".join(f"{kind}={amount / WHOLE:g}" for kind, amount in named if amount) or "a place"
