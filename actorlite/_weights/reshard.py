"""Decides which rank's shard each part of a target is read from.

Everything here is arithmetic on manifests and layouts. These are its rules:

- All ranks that have a name agree about its shape and dtype.
- Two shards of a name are either replicas, which have the same box, or share no element.
- Each element that is wanted is read once, and no other is read.
- Of replicas, those on the reader's host come first. Successive tensors and successive readers
  take turns among them.

A model repeats a few layers, so the geometry is worked out once for all the names that are cut
alike.
"""

import math
import operator
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec

from actorlite._core.text import listing
from actorlite._data import plans
from actorlite._data.plans import Piece, Read, Role, Target
from actorlite._weights import boxes, manifest
from actorlite._weights.boxes import Box
from actorlite._weights.manifest import Manifest
from actorlite_transports.memory.layout import Layout

_Holders = tuple[tuple[int, int], ...]  # each a family, and a position in its ranks' holdings
_Replica = tuple[int, int, int]  # a rank, its family's position in the holders, and its shard


class Unreadable(ValueError):
    """The ranks' shards of a tensor do not fit together, or leave a hole."""


class Rank(NamedTuple):
    """Describes a publisher, as one reader sees it."""

    name: str
    is_near: bool  # it is on the reader's host
    seat: int  # the reader's number among those that take turns


class Entry(msgspec.Struct, frozen=True, gc=False):
    """Says who has a tensor. Tied names have equal entries."""

    holders: _Holders
    firsts: tuple[int, ...]  # the number of its first shard in each family


class Catalog:
    """Merges the ranks' manifests. A *family* is the ranks that have the same index."""

    def __init__(self, manifests: Sequence[Manifest]) -> None:
        self.manifests = manifests
        self.extras = dict.fromkeys(name for each in manifests for name in each.extras)
        families: dict[bytes, list[int]] = {}
        for rank, each in enumerate(manifests):
            families.setdefault(each.index, []).append(rank)
        self.families = list(families.values())
        self.listing: bytes | None = None  # that of a `WeightVersion`, once one has been made
        found: dict[str, tuple[int, ...]] = {}
        for family, encoded in enumerate(families):
            for name, holding, first in zip(*manifest.decode_index(encoded), strict=True):
                found[name] = (*found.get(name, ()), family, holding, first)
        self.entries = {name: _entry(threes) for name, threes in found.items()}

    def whole(self, entry: Entry) -> Layout:
        """Return the layout of a whole tensor, as the first of its ranks has it."""
        family, holding = entry.holders[0]
        return self.manifests[self.families[family][0]].holdings[holding].whole


class _Uses(NamedTuple):
    """Lists the targets that take the same pieces from the same ranks."""

    firsts: list[tuple[int, ...]]  # as in their tensors' entries
    targets: list[Target]


class _Pattern(NamedTuple):
    """Holds the pieces that fill one kind of target from one kind of tensor."""

    pieces: list[tuple[Piece, list[_Replica]]]  # each with the nearest ranks that have it
    turns: int  # after which the choice among those repeats
    uses: dict[tuple[int, Role], _Uses]  # by turn


class Resharder:
    """Gathers the reads from each rank that fill some targets."""

    def __init__(self, ranks: Sequence[Rank]) -> None:
        self._ranks = ranks
        self._reads: list[dict[int, tuple[Read, ...]]] = [{} for _ in ranks]
        self._unlisted: list[list[tuple[Piece, int, int, Role, _Uses]]] = [[] for _ in ranks]
        self._shards: dict[_Holders, dict[Box, list[_Replica]]] = {}
        self._patterns: dict[Hashable, _Pattern] = {}

    def use(self, catalog: Catalog) -> None:
        """Take names from this catalog from now on. Its shards' numbers go on from the last's."""
        self._catalog, self._shards, self._patterns = catalog, {}, {}

    def check(self, name: str) -> None:
        """Raise `Unreadable` if the ranks disagree about a tensor, or their shards overlap."""
        holders = self._catalog.entries[name].holders
        if holders not in self._shards:
            self._shards[holders] = self._list_shards(name, holders)

    def add(self, name: str, offset: tuple[int, ...], target: Target, role: Role) -> None:
        """Plan the filling of a target, which is the box of a checked tensor at that offset."""
        entry = self._catalog.entries[name]
        key = entry.holders, offset, target.layout, target.strides, target.lazy_sign
        if (pattern := self._patterns.get(key)) is None:
            pieces = list(self._pieces(name, offset, target))
            turns = math.lcm(*(len(replicas) for _, replicas in pieces))
            pattern = self._patterns[key] = _Pattern(pieces, turns, {})
        turn = entry.firsts[0] % pattern.turns
        if (uses := pattern.uses.get((turn, role))) is None:
            uses = pattern.uses[turn, role] = _Uses([], [])
            for piece, replicas in pattern.pieces:
                seat = self._ranks[replicas[0][0]].seat
                rank, family, shard = replicas[(seat + turn) % len(replicas)]
                self._unlisted[rank].append((piece, family, shard, role, uses))
        uses.firsts.append(entry.firsts)
        uses.targets.append(target)

    def reads(self, rank: int) -> Mapping[int, Sequence[Read]]:
        """Return what is wanted of each of a rank's shards, once all the names are added."""
        reads, unlisted, self._unlisted[rank] = self._reads[rank], self._unlisted[rank], []
        for piece, family, shard, role, uses in unlisted:
            for firsts, target in zip(*uses, strict=True):
                number, read = firsts[family] + shard, Read(piece, target, role)
                reads[number] = (*reads[number], read) if number in reads else (read,)
        return reads

    def forget(self, rank: int) -> None:
        """Free a rank's reads, once all its parts have been planned."""
        self._reads[rank] = {}

    def _list_shards(self, name: str, holders: _Holders) -> dict[Box, list[_Replica]]:
        catalog, shards = self._catalog, dict[Box, list[_Replica]]()
        kinds: dict[str, list[int]] = {}
        for position, (family, number) in enumerate(holders):
            for rank in catalog.families[family]:
                holding = catalog.manifests[rank].holdings[number]
                kinds.setdefault(f"{holding.whole.dtype} {holding.whole.shape}", []).append(rank)
                for shard, box in enumerate(holding.shards):
                    if box.size:
                        shards.setdefault(box, []).append((rank, position, shard))
        if len(kinds) > 1:
            sides = (f"{kind} on {self._named(ranks)}" for kind, ranks in kinds.items())
            raise Unreadable(f"The ranks disagree about {name!r}: it is {', and '.join(sides)}.")
        if pair := boxes.overlapping(list(shards)):
            one, other = (f"{box} on {self._named([n for n, _, _ in shards[box]])}" for box in pair)
            raise Unreadable(
                f"Two shards of {name!r} partly overlap: {one}, and {other}. Shards must be equal, "
                "or share no element."
            )
        return shards

    def _pieces(
        self, name: str, offset: tuple[int, ...], target: Target
    ) -> Iterator[tuple[Piece, list[_Replica]]]:
        entry, wanted = self._catalog.entries[name], Box(offset, target.layout.shape)
        whole, shards, left = self._catalog.whole(entry), self._shards[entry.holders], wanted.size
        for box, replicas in shards.items():
            if (common := boxes.intersection(box, wanted)) is None:
                continue
            left -= common.size
            source, corner = _minus(common.offset, box.offset), _minus(common.offset, offset)
            piece = plans.cut(whole.resized(box.shape), source, common.shape, corner, target)
            yield piece, [each for each in replicas if self._ranks[each[0]].is_near] or replicas
        if left:
            hole, *others = boxes.holes(wanted, shards)
            ranks = sorted(n for family, _ in entry.holders for n in self._catalog.families[family])
            raise Unreadable(
                f"{name!r} has a hole: no rank has published {hole}"
                f"{f' or {len(others):,} more boxes' * bool(others)} of its {whole.shape}. "
                f"What there is of it is on {self._named(ranks)}. If others hold the rest, "
                "count them in ranks=."
            )

    def _named(self, ranks: Sequence[int]) -> str:
        return listing([_Verbatim(self._ranks[rank].name) for rank in ranks], most=4)


class _Verbatim(str):
    __repr__ = str.__str__


def _entry(threes: tuple[int, ...]) -> Entry:
    return Entry(tuple(zip(threes[::3], threes[1::3], strict=True)), threes[2::3])


def _minus(index: tuple[int, ...], origin: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(map(operator.sub, index, origin))
