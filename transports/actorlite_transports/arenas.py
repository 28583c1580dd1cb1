"""All of one process's pooled memory."""

import functools
from collections.abc import Callable

from actorlite_transports.arena import Arena
from actorlite_transports.device import DeviceSlab, PinnedSlab
from actorlite_transports.host import PrivateSlab, SharedSlab
from actorlite_transports.memory import Region


class Arenas:
    """Safe on any thread. The callbacks are those of `Arena`."""

    def __init__(self, on_growth: Callable[[], None], on_shortage: Callable[[], None]) -> None:
        self._make = functools.partial(Arena, on_growth=on_growth, on_shortage=on_shortage)
        self.shared = self._make(SharedSlab)  # snapshots of host tensors
        self.landing = self._make(PrivateSlab)  # host tensors that this process has read
        self._by_gpu: dict[tuple[object, str], Arena] = {}

    def device(self, gpu: str) -> Arena:
        """For snapshots of GPU tensors."""
        return self._of(DeviceSlab, gpu)

    def pinned(self, gpu: str) -> Arena:
        """For GPU tensors on their way to the host."""
        return self._of(PinnedSlab, gpu)

    def of_store(self) -> list[Arena]:
        return [self.shared, *self._by_gpu.values()]

    def all(self) -> list[Arena]:
        return [self.landing, *self.of_store()]

    def _of(self, kind: Callable[[str, int], Region], gpu: str) -> Arena:
        if (kind, gpu) not in self._by_gpu:
            self._by_gpu.setdefault((kind, gpu), self._make(functools.partial(kind, gpu)))
        return self._by_gpu[kind, gpu]
