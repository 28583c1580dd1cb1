"""Tracks who has which share of the CPUs and GPUs of a host or a bundle."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from actorlite._rpc.messages import Gpu

# Amounts are whole numbers of these. Every fraction that people write divides it, so ten of 0.1 or
# three of 1/3 make exactly one. Any other is rounded down, so that equal shares still fit.
WHOLE = 720_720 * 10**6


@functools.lru_cache(1024)
def units(amount: float) -> int:
    if amount == int(amount):
        return int(amount) * WHOLE
    from fractions import Fraction

    return max(int(Fraction(amount).limit_denominator(10**6) * WHOLE), 1)


class Need(NamedTuple):
    """Says what one actor or bundle asks for. Needs sort by their GPUs first."""

    devices: int  # how many GPUs
    each: int  # units of each of them
    cpus: int

    @classmethod
    def of(cls, cpus: float, gpus: float) -> "Need":
        return cls(int(gpus) if gpus >= 1 else int(gpus > 0), units(min(gpus, 1)), units(cpus))

    @property
    def gpus(self) -> int:
        return self.devices * self.each


class ResourcePool:
    """Holds all that a host has, or what a bundle has taken from one."""

    def __init__(self, host: str, cpus: int, gpus: Sequence[Gpu] = (), each: int = WHOLE) -> None:
        self.host = host
        self.root: ResourcePool = self  # the host's own; a host that rejoins has a new one
        self.cpus = self.free_cpus = cpus
        self.tenants = 0
        self.set_gpus(gpus, each)

    def set_gpus(self, gpus: Sequence[Gpu], each: int = WHOLE) -> None:
        """Set its GPUs, before any is taken. A *slot* is a position in this list."""
        self.gpus = tuple(gpus)
        self.each = each
        self.free = [each] * len(gpus)

    def emptied(self) -> "ResourcePool":
        return ResourcePool(self.host, self.cpus, self.gpus, self.each)

    def could_hold(self, need: Need) -> bool:
        return need.cpus <= self.cpus and need.devices <= len(self.gpus) and need.each <= self.each

    def roomy_slots(self, need: Need) -> list[int]:
        """Return the GPUs with room, fullest first, so that fractions fill one at a time."""
        free = self.free
        return sorted((n for n in range(len(free)) if free[n] >= need.each), key=free.__getitem__)

    def options(self, need: Need) -> Iterator[tuple[int, ...]]:
        """Yield the ways to meet a need here that differ in what they leave, best first."""
        if need.cpus > self.free_cpus:
            return
        slots = self.roomy_slots(need) if need.devices else []
        if need.devices == 1:
            for _, alike in itertools.groupby(slots, self.free.__getitem__):
                yield (next(alike),)
        elif len(slots) >= need.devices:
            yield tuple(slots[: need.devices])

    def take(self, need: Need) -> "Share | None":
        slots = next(self.options(need), None)
        return None if slots is None else self.take_slots(need, slots)

    def take_slots(self, need: Need, slots: tuple[int, ...]) -> "Share":
        self._adjust(need, slots, -1)
        return Share(self, need, slots)

    def _adjust(self, need: Need, slots: tuple[int, ...], sign: int) -> None:
        self.tenants -= sign
        self.free_cpus += sign * need.cpus
        for slot in slots:
            self.free[slot] += sign * need.each


class Share(NamedTuple):
    pool: ResourcePool
    need: Need
    slots: tuple[int, ...]

    @property
    def gpus(self) -> list[Gpu]:
        return [self.pool.gpus[slot] for slot in self.slots]

    def as_pool(self) -> ResourcePool:
        pool = ResourcePool(self.pool.host, self.need.cpus, self.gpus, self.need.each)
        pool.root = self.pool.root
        return pool

    def give_back(self) -> None:
        self.pool._adjust(self.need, self.slots, +1)
