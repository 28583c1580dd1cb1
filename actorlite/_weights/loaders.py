"""Builds the target of a pull from what an engine's own loader does with a checkpoint."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from actorlite_transports.arrays.streams import Streams, in_torch_streams

Loader = Callable[[Iterator[tuple[str, Any]]], object]


class LoaderTarget(dict[str, Any]):
    """Maps each name to the shards that the loader would fill, or to a tensor to pass to it."""

    def __init__(self, shards: Mapping[str, Any], whole: Mapping[str, Any], load: Loader) -> None:
        super().__init__({**shards, **whole})
        self.whole = list(whole)
        self._load = load

    def load_the_rest(self, streams: Streams) -> None:
        if self.whole:
            with in_torch_streams(streams):
                self._load((name, self[name]) for name in self.whole)


def target_for(kinds: Mapping[str, tuple[str, tuple[int, ...]]], load: Loader) -> LoaderTarget:
    """`kinds` has the dtype and the shape of each name."""
    import torch

    from actorlite._weights import placeholders

    typed = {name: (getattr(torch, dtype), shape) for name, (dtype, shape) in kinds.items()}
    shards = placeholders.record(typed, load)
    whole = {
        name: torch.empty(shape, dtype=dtype, device="cpu")
        for name, (dtype, shape) in typed.items()
        if name not in shards
    }
    return LoaderTarget(shards, whole, load)
