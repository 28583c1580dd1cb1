"""Builds the target of a pull from what an engine's own loader does with a checkpoint."""

import collections
import inspect
import sys
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

from actorlite._core.text import listing
from actorlite._weights.shards import Shard
from actorlite_transports.arrays.streams import Streams, in_torch_streams

Loader = Callable[[Iterator[tuple[str, Any]]], object]


class ForLoader(Shard):
    """Takes a whole tensor, or stands for extra state, that is passed to a loader after a pull."""

    __slots__ = ("load",)

    def __init__(self, tensor: Any, load: Loader) -> None:
        super().__init__(tensor, shape=tensor.shape, offset=[0] * tensor.ndim)
        self.load = load


class _WeakShard:
    """Remembers a shard without keeping its memory, so that it can tell when a model has moved."""

    def __init__(self, shard: Shard) -> None:
        tensor, self._shape, self._offset = shard.tensor, shard.shape, shard.offset
        self._storage = weakref.ref(tensor.untyped_storage())
        self._view = tensor.storage_offset(), tensor.shape, tensor.stride()
        self._like = tensor.new_empty(0)

    def revive(self, name: str) -> Shard:
        if (storage := self._storage()) is None or not storage.nbytes():
            raise ValueError(
                f"The memory that the loader filled with {name!r} has been freed, as when a model "
                "is moved or cast. Call target_for() again."
            )
        tensor = self._like.new_empty(0).set_(storage, *self._view)
        return Shard(tensor, shape=self._shape, offset=self._offset)


class LoaderTarget(Mapping[str, Any]):
    """Maps each name to the shards that the loader would fill, or to a tensor to pass to it."""

    def __init__(self, entries: Mapping[str, ForLoader | list[_WeakShard]]) -> None:
        self._entries = entries
        self.whole = [name for name, entry in entries.items() if isinstance(entry, ForLoader)]

    def __getitem__(self, name: str) -> Any:
        entry = self._entries[name]
        return entry if isinstance(entry, ForLoader) else [each.revive(name) for each in entry]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def target_for(
    kinds: Mapping[str, tuple[str, tuple[int, ...]]], extras: Sequence[str], load: Loader
) -> LoaderTarget:
    """`kinds` has the dtype and the shape of each tensor."""
    import torch

    from actorlite._weights import placeholders

    if not callable(load) or isinstance(load, torch.nn.Module) or inspect.iscoroutinefunction(load):
        raise TypeError(
            "target_for() takes a plain function of an iterator of (name, tensor), such as "
            f"model.load_weights, not a {type(load).__name__}."
        )
    for name, (dtype, _) in kinds.items():
        if not hasattr(torch, dtype):
            raise ValueError(f"A loader takes torch tensors, and {name!r} is of NumPy's {dtype}.")
    typed = {name: (getattr(torch, dtype), shape) for name, (dtype, shape) in kinds.items()}
    shards = placeholders.record(typed, lambda weights: _run(load, weights))
    if len(shards) == len(typed) and not any(shards.values()):
        raise ValueError(
            f"The loader has copied none of the version's tensors: {listing([*typed], 3)}. "
            "Check that both sides use the same names."
        )
    entries: dict[str, ForLoader | list[_WeakShard]] = {
        name: list(map(_WeakShard, shards[name]))
        if name in shards
        else ForLoader(torch.empty(shape, dtype=dtype, device="cpu"), load)
        for name, (dtype, shape) in typed.items()
    }
    return LoaderTarget(entries | dict.fromkeys(extras, ForLoader(torch.empty(0), load)))


def pass_on(
    wanted: Mapping[str, ForLoader],
    had: Container[str],
    extras: Mapping[str, Any],
    streams: Streams,
) -> None:
    """Give each loader those of its tensors, and of its extra state, that a version has had."""
    items: dict[Loader, list[tuple[str, Any]]] = {}
    for name, entry in wanted.items():
        if name in had:
            items.setdefault(entry.load, []).append((name, extras.get(name, entry.tensor)))
    for load, its in items.items():
        with in_torch_streams(streams), sys.modules["torch"].no_grad():
            _run(load, its)


def _run(load: Loader, weights: Iterable[tuple[str, Any]]) -> None:
    if inspect.isgenerator(result := load(iter(weights))):
        collections.deque(result, maxlen=0)
