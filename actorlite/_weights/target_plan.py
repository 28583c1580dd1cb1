"""Checks a pull's target against a version, and plans the copies of each part."""

from collections.abc import Sequence
from typing import NamedTuple

from actorlite._core.text import listing
from actorlite._data import plans
from actorlite._data.destinations import target_of
from actorlite._data.plans import Overlaps, Role
from actorlite._weights import casts, manifest
from actorlite._weights.named import Named, pinned_address
from actorlite._weights.relays import PartPlan
from actorlite._weights.reshard import Catalog, Rank, Resharder, Unreadable
from actorlite_transports.memory.layout import Layout


class Rules(NamedTuple):
    """Says how far a target may differ from the version."""

    cast: bool
    strict: bool


class TargetPlan:
    """Holds addresses, and no tensor. It serves for as long as the fingerprint is the same."""

    def __init__(self, named: Named) -> None:
        self.fingerprint = named.fingerprint()
        self.pinned = pinned_address(named)
        self.labels = list(map(repr, named.names))
        self._targets = list(map(target_of, range(len(named.names)), self.labels, named.tensors))
        self._extras = dict.fromkeys(named.extras)
        self._locations = named.all_locations()
        self._by_name = {name: range(0) for name in named.keys if name not in self._extras}
        self._by_name.update(named.by_name())
        self._planned_for: tuple[Catalog, Sequence[Rank], Rules] | None = None

    def begin(self, catalog: Catalog | None, ranks: Sequence[Rank], rules: Rules) -> None:
        """Plan for a version, unless that is done. With no catalog, `add` has to follow."""
        if catalog is not None and self._planned_for == (catalog, ranks, rules):
            return
        self.overlaps = Overlaps(self._targets)
        self._ranks, self._rules, self._planned_for = ranks, rules, None
        self._resharder = Resharder(ranks)
        self.seen: set[str] = set()  # the version's names
        self._parts: dict[tuple[int, int], PartPlan] = {}
        if catalog is not None:
            self.add(catalog, is_last=True, untouched=True)
            self._planned_for = catalog, ranks, rules

    def add(self, catalog: Catalog, is_last: bool, untouched: bool) -> None:
        """Check and plan these names and, if they are the last, check that none lacks."""
        state = "Nothing has been written." if untouched else "It is now partly written."
        self._resharder.use(catalog)
        self.seen.update(catalog.entries, catalog.extras)
        try:
            different = [
                fault
                for name in catalog.entries
                if self._by_name.get(name) and (fault := self._add(catalog, name))
            ]
        except Unreadable as error:
            raise ValueError(f"{error} {state}") from None
        faults = self._unmatched(catalog, is_last) + different[:8]
        if faults := faults + [f"{len(different) - 8:,} more differ"] * (len(different) > 8):
            raise ValueError(f"The target does not match the weights: {'; '.join(faults)}. {state}")

    def part(self, rank: int, index: int, chunks: bytes) -> PartPlan:
        if (plan := self._parts.get((rank, index))) is None:
            reads = self._resharder.reads(rank)
            moves = plans.moves(manifest.chunks_in(chunks, reads), reads)
            plan = self._parts[rank, index] = PartPlan(moves, self._ranks[rank].is_near)
            if self._planned_for and index + 1 == len(self._planned_for[0].manifests[rank].parts):
                self._resharder.forget(rank)
        return plan

    def _add(self, catalog: Catalog, name: str) -> str | None:
        """Plan one name, or say how the target differs."""
        self._resharder.check(name)
        entry = catalog.entries[name]
        theirs = catalog.whole(entry)
        for position in self._by_name[name]:
            target, location = self._targets[position], self._locations[position]
            ours = target.layout
            shape, offset = location or (ours.shape, (0,) * len(ours.shape))
            if shape != theirs.shape or not self._can_take(ours, theirs):
                fault = f"{name!r} is {ours.dtype} {shape}, not {theirs.dtype} {theirs.shape}"
                return fault + _hint(ours, theirs) * (shape == theirs.shape)
            role = self.overlaps.role((entry, offset), target)
            if ours.nbytes and role is not Role.SKIP:
                self._resharder.add(name, offset, target, role)
        return None

    def _can_take(self, ours: Layout, theirs: Layout) -> bool:
        return ours.dtype == theirs.dtype or (self._rules.cast and _converts(ours, theirs))

    def _unmatched(self, catalog: Catalog, is_last: bool) -> list[str]:
        ours = self._by_name | self._extras
        if self._rules.strict:
            missing = [name for name in (*catalog.entries, *catalog.extras) if name not in ours]
            extra = [name for name in ours if name not in self.seen] if is_last else []
            faults = [f"it is missing {listing(missing)}"] * bool(missing)
            return faults + [f"it has extra {listing(extra)}"] * bool(extra)
        if is_last and self.seen.isdisjoint(ours):
            names = (
                f"{listing([*ours], 3)} in the target, and {listing(sorted(self.seen), 3)} in them"
            )
            return [f"there is no name in common, with {names}"]
        return []


def _hint(ours: Layout, theirs: Layout) -> str:
    if _converts(ours, theirs):
        return " (cast=True would convert it)"
    are_floats = casts.is_float(ours.dtype) and casts.is_float(theirs.dtype)
    return f" ({ours.library} cannot convert that, so publish it with dtype=)" * are_floats


def _converts(ours: Layout, theirs: Layout) -> bool:
    are_floats = casts.is_float(ours.dtype) and casts.is_float(theirs.dtype)
    return are_floats and casts.has(ours.library, theirs.dtype)
