"""Defines where a ref's value goes: to new tensors for `await ref`, or the user's for `into=`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from actorlite._data import descriptors, plans
from actorlite._data.copier import Moved
from actorlite._data.descriptors import Chunk, Descriptor
from actorlite._data.destinations import (
    Devices,
    InPlace,
    NewTensors,
    Viewer,
    Wanted,
    serves,
    target_of,
)
from actorlite._data.into import Match
from actorlite._data.plans import CopyPlan, Overlaps, Read, Role, Target
from actorlite._refs.ref import Packed
from actorlite._serialize import outline
from actorlite._serialize.pickling import PICKLE, Placeholder, Sideband
from actorlite_transports.arrays import libraries
from actorlite_transports.arrays.libraries import Buffer
from actorlite_transports.arrays.streams import Streams, await_pinned
from actorlite_transports.memory.arena import Arena
from actorlite_transports.memory.layout import Layout

_MOST_CACHED_TARGETS = 4096  # of one plan, since a cached plan outlives its read


class ReadOptions(NamedTuple):
    """Says what the user has asked of a read. See `al.get`."""

    streams: Streams
    devices: Devices
    forced: str | None = None
    view: bool = False
    select: Sequence[Any] | None = None
    into: Any = None
    keys: tuple[Any, ...] = ()  # that lead to the item of the value that is being read

    @property
    def chooses(self) -> bool:
        """Return whether it takes the value's pickle to know which tensors are wanted."""
        return self.select is not None or self.into is not None or bool(self.keys)

    def choose(self, value: Any) -> Any:
        """Return the part of a value, or of its outline, that has been asked for."""
        value = outline.follow(value, self.keys)
        return value if self.select is None else outline.pick(value, self.select)


def _outline(packed: Packed, pickle: Any) -> Any:
    """Rebuild a value with placeholders for its tensors. This runs the user's code."""
    return Sideband(packed.refs, {PICKLE: pickle}, outline=True).load(packed.pickle)


class ValueTensors(NewTensors):
    """Takes all of a value's stored tensors, those under the selected keys, or only its pickle."""

    def __init__(
        self,
        packed: Packed,
        options: ReadOptions,
        same_process: bool,
        arena: Arena,
        pickle: Any = None,
    ) -> None:
        """`pickle` is the stored one, if it has been read already."""
        super().__init__(options.devices, same_process, options.streams, arena)
        self.views = options.view
        self._packed = packed
        self._options = options
        self._pickle = pickle

    def prepare(self, descriptor: Descriptor) -> Wanted:
        self.copy_on_write = not descriptor.live
        layouts, chunks = descriptors.decode_table(descriptor.tensors)
        if (indices := self._select(len(layouts))) is not None:
            chunks = [chunk for chunk in chunks if chunk[0] in indices]
        return self.want(layouts, chunks)

    def landed(self) -> dict[int, Any]:
        """Return the tensors by index, and a stored pickle under PICKLE."""
        found = {
            PICKLE if each.layout.library == "bytes" else index: each.tensor
            for index, each in self.tensors.items()
        }
        return {PICKLE: self._pickle} | found

    def _select(self, count: int) -> set[int | None] | None:
        packed, options = self._packed, self._options
        if not options.chooses:
            return None
        if not packed.pickle and self._pickle is None:
            return {count - 1}  # the pickle comes last, and it has to be read before the others
        try:
            value = _outline(packed, self._pickle)
        except Exception:
            return None  # it needs its tensors to be rebuilt, so all of them move
        found = outline.tensors_in(options.choose(value))
        return {each.index for each in found if type(each) is Placeholder}


class ValueInPlace(InPlace):
    """Fills the structure that was given as `into=`."""

    match: Match  # once it is prepared

    def __init__(
        self,
        packed: Packed,
        options: ReadOptions,
        pickle: Any,
        count: Callable[[Moved], None],
    ) -> None:
        """`count` is told of the bytes that came inline."""
        super().__init__(options.streams)
        self._packed = packed
        self._options = options
        self._pickle = pickle
        self._count = count

    def prepare(self, descriptor: Descriptor) -> Wanted:
        match = self.match = Match(self._rebuild(), self._options.into)
        self.names, self.tensors = match.paths, match.tensors
        self._targets = list(map(target_of, range(len(match.paths)), match.paths, match.tensors))
        self._layouts = descriptors.decode_table(descriptor.tensors).layouts
        for target, placeholder in zip(self._targets, match.placeholders, strict=True):
            match.check(target.position, target.layout, self._layout_of(placeholder))
        pairs = tuple(zip((each.index for each in match.placeholders), self._targets, strict=True))
        plan = _cached_plan if len(pairs) <= _MOST_CACHED_TARGETS else _plan
        self.overlaps, self._plan, self._chunks = plan(descriptor.tensors, pairs)
        return self._plan.nbytes

    def only_queues(self, may_allocate: bool) -> bool:
        is_stored = all(each.index is not None for each in self.match.placeholders)
        return is_stored and all(target.layout.gpu for target in self._targets)

    def plan(self, view: Viewer) -> CopyPlan:
        for target, path, tensor in zip(self._targets, self.names, self.tensors, strict=True):
            library = libraries.BY_NAME[target.layout.library]
            if library.why_unreadable(tensor) or library.address(tensor) != target.address:
                raise ValueError(
                    f"{path} was given other memory during the read. Await that first."
                )
        for target, tensor in zip(self._targets, self.tensors, strict=True):
            libraries.BY_NAME[target.layout.library].mark_changed(tensor)
        await_pinned((t.address for t in self._targets if t.layout.gpu is None), self.streams)
        return self._plan

    def finish(self) -> None:
        inline: dict[Placeholder, int] = {}  # numbered below the stored tensors
        for target, placeholder in zip(self._targets, self.match.placeholders, strict=True):
            if placeholder.index is None:
                role = self.overlaps.role(inline.setdefault(placeholder, -1 - len(inline)), target)
                source = placeholder.rebuild(target.layout.library)
                corner = (0,) * len(source.layout.shape)
                self.write(target.layout.lane, [(target, corner, role, source.tensor)])
                self._count([("inline", source.layout.nbytes)])
        self.check_shared_memory()

    def chunks(self) -> Sequence[Chunk]:
        return self._chunks

    def whole_tensors(self) -> Mapping[int, Buffer]:
        whole = {}
        for target, placeholder in zip(self._targets, self.match.placeholders, strict=True):
            layout = self._layout_of(placeholder)
            alike = target.strides == tuple(stride * layout.itemsize for stride in layout.strides)
            if placeholder.index is not None and alike and not target.lazy_sign:
                whole[placeholder.index] = Buffer(target.layout, target.address, None)
        return whole

    def can_clone(self, whole: Mapping[int, Buffer]) -> bool:
        pairs = zip(self._targets, self.match.placeholders, strict=True)
        return all(p.index is None or serves(whole.get(p.index), t.layout) for t, p in pairs)

    def _layout_of(self, placeholder: Placeholder) -> Layout:
        return placeholder.layout or self._layouts[placeholder.index or 0]

    def _rebuild(self) -> Any:
        try:
            value = _outline(self._packed, self._pickle)
        except Exception as error:
            raise ValueError(
                f"into= cannot take this value, which cannot be rebuilt without its tensors "
                f"({type(error).__name__}: {error}). Read it without into=."
            ) from None
        return self._options.choose(value)


def _plan(
    table: bytes, pairs: tuple[tuple[int | None, Target], ...]
) -> tuple[Overlaps, CopyPlan, list[Chunk]]:
    """Plan the filling of each target from the stored tensor that it is paired with."""
    layouts, chunks = descriptors.decode_table(table)
    overlaps, reads = Overlaps(target for _, target in pairs), dict[int, list[Read]]()
    for index, target in pairs:
        if index is not None:
            wanted = reads.setdefault(index, [])
            if target.layout.nbytes and (role := overlaps.role(index, target)) is not Role.SKIP:
                wanted.append(Read(plans.whole(layouts[index], target), target, role))
    chunks = [chunk for chunk in chunks if chunk[0] in reads]
    return overlaps, CopyPlan(plans.moves(chunks, reads)), chunks


_cached_plan = functools.lru_cache(16)(_plan)
