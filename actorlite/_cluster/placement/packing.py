"""Defines the placement strategies. Each finds a share for every need, or takes nothing."""

import heapq
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence

from actorlite._cluster.placement.resources import Need, ResourcePool, Share

Needs = Sequence[Need]
Pools = Sequence[ResourcePool]
Strategy = Callable[[Needs, Pools], list[Share] | None]

MOST_TRIES = 100_000  # packing is NP-hard, so the search for an arrangement is bounded


def strict_pack(needs: Needs, pools: Pools) -> list[Share] | None:
    """Put all on one host, the one with the least room to spare."""
    cpus, gpus = totals(needs)
    large = [pool for pool in pools if pool.free_cpus >= cpus and sum(pool.free) >= gpus]
    budget = iter(range(MOST_TRIES))
    for pool in sorted(large, key=_room):
        shares = _all_or_none(needs, _first_fit(needs, [pool])) or _search(needs, [pool], budget)
        if shares:
            return shares
    return None


def pack(needs: Needs, pools: Pools) -> list[Share] | None:
    """Use few hosts, and keep neighbours together."""
    return (
        strict_pack(needs, pools)
        or _all_or_none(needs, _first_fit(needs, sorted(pools, key=_room, reverse=True)))
        or _search(needs, pools, iter(range(MOST_TRIES)))
    )


def spread(needs: Needs, pools: Pools) -> list[Share] | None:
    """Spread evenly over as many hosts as have room."""
    return _all_or_none(needs, _least_loaded(needs, pools)) or pack(needs, pools)


def strict_spread(needs: Needs, pools: Pools) -> list[Share] | None:
    """Put each on a host of its own."""
    if len(needs) > len(pools):
        return None
    return _all_or_none(needs, _least_loaded(needs, pools, most=1)) or _search(
        needs, sorted(pools, key=_room), iter(range(MOST_TRIES)), apart=True
    )


def one_each(needs: Needs, pools: Pools) -> list[Share] | None:
    """Take need i from pool i."""
    shares = (pool.take(need) for need, pool in zip(needs, pools, strict=False))
    return _all_or_none(needs, iter(lambda: next(shares, None), None))


def actors(needs: Needs, pools: Pools) -> list[Share] | None:
    """Place equal needs: on distinct GPUs while there are enough, or else on the idlest host."""
    need = needs[0]
    if need.devices > 1:
        return pack(needs, pools)
    found = _on_distinct_gpus(needs, pools) if need.devices else _by_load(needs, pools)
    shares = _all_or_none(needs, found)
    if shares is not None:  # ranks on one host are neighbours
        order = {pool: n for n, pool in enumerate(dict.fromkeys(share.pool for share in shares))}
        shares.sort(key=lambda share: order[share.pool])
    return shares


BY_NAME: dict[str, Strategy] = {
    strategy.__name__: strategy for strategy in (pack, spread, strict_pack, strict_spread)
}


def totals(needs: Needs) -> tuple[int, int]:
    return sum(need.cpus for need in needs), sum(need.gpus for need in needs)


def _room(pool: ResourcePool) -> tuple[int, int]:
    return sum(pool.free), pool.free_cpus


def _all_or_none(needs: Needs, found: Iterable[Share]) -> list[Share] | None:
    shares = [share for _, share in zip(needs, found, strict=False)]
    if len(shares) == len(needs):
        return shares
    for share in shares:
        share.give_back()
    return None


def _first_fit(needs: Needs, pools: Pools) -> Iterator[Share]:
    tried = Counter[Need]()  # a pool that has refused a need will refuse it again
    for need in needs:
        while tried[need] < len(pools) and (share := pools[tried[need]].take(need)) is None:
            tried[need] += 1
        if tried[need] == len(pools) or share is None:
            return
        yield share


def _least_loaded(needs: Needs, pools: Pools, most: float = float("inf")) -> Iterator[Share]:
    loads = [0] * len(pools)
    heaps: dict[Need, list[tuple[int, int]]] = {}  # of (load, pool); a stale load is too low
    for need in needs:
        if need not in heaps:
            heaps[need] = sorted(zip(loads, range(len(pools)), strict=True))
        heap, share = heaps[need], None
        while heap and share is None:
            load, at = heap[0]
            if load != loads[at]:
                heapq.heapreplace(heap, (loads[at], at))
            elif load >= most or (share := pools[at].take(need)) is None:
                heapq.heappop(heap)
        if share is None:
            return
        loads[at] += 1
        yield share


def _by_load(needs: Needs, pools: Pools) -> Iterator[Share]:
    heap = sorted((pool.tenants / (pool.cpus or 1), at) for at, pool in enumerate(pools))
    while heap:
        _, at = heapq.heappop(heap)
        pool = pools[at]
        if share := pool.take(needs[0]):
            yield share
            heapq.heappush(heap, (pool.tenants / (pool.cpus or 1), at))


def _on_distinct_gpus(needs: Needs, pools: Pools) -> Iterator[Share]:
    """Yield shares in rounds, each of which uses a GPU once."""
    need = needs[0]

    def preference(pool: ResourcePool) -> tuple[int, int, int]:
        slots = pool.roomy_slots(need)
        fullest = pool.free[slots[0]] if slots else 0
        return max(len(needs) - len(slots), 0), fullest, len(slots)

    pools, placed = sorted(pools, key=preference), True
    while placed:
        placed = False
        for pool in pools:
            for slot in pool.roomy_slots(need):
                if need.cpus <= pool.free_cpus:
                    placed = True
                    yield pool.take_slots(need, (slot,))


def _search(
    needs: Needs, pools: Pools, budget: Iterator[int], apart: bool = False
) -> list[Share] | None:
    """Fit unequal needs by backtracking, largest first, where the quick ways have failed."""
    cpus, gpus = totals(needs)
    if (
        len(set(needs)) == 1
        or cpus > sum(pool.free_cpus for pool in pools)
        or gpus > sum(sum(pool.free) for pool in pools)
    ):
        return None
    order = sorted(range(len(needs)), key=needs.__getitem__, reverse=True)
    taken: list[Share] = []
    used: set[ResourcePool] = set()

    def tries(need: Need) -> Iterator[Share]:
        seen = set()
        for pool, _ in zip(pools, budget, strict=False):
            if apart and pool in used:
                continue
            if (state := (pool.free_cpus, *sorted(pool.free))) not in seen:
                seen.add(state)
                for slots in list(pool.options(need)):
                    yield pool.take_slots(need, slots)

    stack = [tries(needs[order[0]])]
    while stack:
        if (share := next(stack[-1], None)) is not None:
            taken.append(share)
            used.add(share.pool)
            if len(taken) == len(needs):
                by_position = dict(zip(order, taken, strict=True))
                return [by_position[position] for position in range(len(needs))]
            stack.append(tries(needs[order[len(taken)]]))
        else:
            stack.pop()
            if taken:
                used.discard(taken[-1].pool)
                taken.pop().give_back()
    return None
