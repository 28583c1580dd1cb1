"""Publishes users' tensors where they lie, with no copy."""

import threading
from collections.abc import Sequence
from typing import Any

from actorlite_transports import cuda, device, libraries, tensors
from actorlite_transports.arenas import Arenas
from actorlite_transports.contents import Contents, Span
from actorlite_transports.interface import Unavailable
from actorlite_transports.layout import Layout
from actorlite_transports.libraries import Flat
from actorlite_transports.memory import Region
from actorlite_transports.snapshot import Snapshot
from actorlite_transports.streams import current_streams

Key = tuple[int, int, str | None, int]  # an allocation's address, size, GPU and serial


class Allocation(Region):
    """The memory under some of the user's tensors."""

    pooled = False

    def __init__(self, key: Key) -> None:
        super().__init__(*key[:3])
        self.key = key
        self.serial = key[3]
        self.users = 0
        self.keep: object = None  # tensors that hold it until the last reader has unmapped it


class Allocations:
    """One `Allocation` for each that is published, however many objects share it.

    Safe on any thread: `_lock` guards the table and the counts of users.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._by_key: dict[object, Allocation] = {}

    def acquire(self, found: Sequence[Key]) -> list[Allocation]:
        allocations = []
        with self._lock:
            for key in found:
                allocation = self._by_key.get(key) or self._by_key.setdefault(key, Allocation(key))
                allocation.users += 1
                allocations.append(allocation)
        for allocation in allocations:
            if allocation.gpu is not None and allocation.serial and allocation.handle is None:
                allocation.handle = device.ipc_handle(allocation.gpu, allocation.address)
        return allocations

    def release(self, allocations: Sequence[Allocation], keep: Sequence[object]) -> list[Region]:
        with self._lock:
            return self._release(allocations, keep)

    def _release(self, allocations: Sequence[Allocation], keep: Sequence[object]) -> list[Region]:
        unused: list[Region] = []
        for allocation, tensor in zip(allocations, keep, strict=True):
            allocation.users -= 1
            if not allocation.users:
                allocation.keep = tensor
                unused.append(self._by_key.pop(allocation.key))
        return unused


def locate(flat: Flat) -> Key:
    """What is to be exported for this tensor.

    An address alone says nothing once it can be freed. A published tensor is kept alive, so it
    cannot be; on a GPU, where the allocator can still be told to let go, CUDA's serial joins it.
    """
    layout, tensor = flat.layout, flat.tensor
    if layout.gpu is not None:
        found = device.allocation_at(layout.gpu, flat.address)
        start, size, serial = found or (flat.address, layout.nbytes, 0)
        return start, size, layout.gpu, serial
    if layout.library == "torch":
        storage = tensor.untyped_storage()
        return storage.data_ptr(), storage.nbytes(), None, 0
    numpy = libraries.BY_NAME["numpy"]
    while libraries.name_of(tensor.base) == "numpy" and numpy.is_flat(tensor.base):
        tensor = tensor.base
    start = numpy.describe(tensor).address
    if not start <= flat.address <= start + tensor.nbytes - layout.nbytes:
        return flat.address, layout.nbytes, None, 0
    return start, tensor.nbytes, None, 0


class Live(Contents):
    live = True

    def __init__(self, arenas: Arenas, allocations: Allocations, flats: Sequence[Flat]) -> None:
        super().__init__(arenas)
        in_place = [_can_publish(flat) for flat in flats]
        rest = [flat for flat, here in zip(flats, in_place, strict=True) if not here]
        self._rest = Snapshot(arenas, rest)
        self._flats = [_own_alias(f) for f, here in zip(flats, in_place, strict=True) if here]
        self._states = list(map(_state, self._flats))
        self._table = allocations
        self._allocations = allocations.acquire([locate(flat) for flat in self._flats])
        published = (
            Span(flat.layout, allocation, flat.address - allocation.address)
            for flat, allocation in zip(self._flats, self._allocations, strict=True)
        )
        copied = iter(self._rest.spans)
        self.spans = [next(published if here else copied) for here in in_place]
        streams = current_streams()
        queues = {
            (flat.layout.gpu, tensors.stream_handle(flat.layout, streams))
            for flat in self._flats
            if flat.layout.gpu is not None
        }
        busy = [cuda.Fence(*queue) for queue in queues if not cuda.is_idle(*queue)]
        self.fences = [*self._rest.fences, *busy]

    def changed(self) -> Layout | None:
        for flat, state in zip(self._flats, self._states, strict=True):
            if _state(flat) != state:
                return flat.layout
        return None

    def release(self) -> list[Region]:
        return self._table.release(self._allocations, self._flats)


def _can_publish(flat: Flat) -> bool:
    if flat.layout.gpu is not None:
        try:
            cuda.runtime()
        except Unavailable:
            return False
    return bool(flat.address and flat.layout.nbytes)


def _own_alias(flat: Flat) -> Flat:
    """It shares memory and version counter, and keeps them if the user's tensor is repointed."""
    return flat._replace(tensor=flat.tensor.detach()) if flat.layout.library == "torch" else flat


def _state(flat: Flat) -> Any:
    if flat.layout.library != "torch":
        return None  # NumPy and CuPy count no changes
    storage = flat.tensor.untyped_storage()  # resize_() on this frees memory, and counts nothing
    return libraries.BY_NAME["torch"].version(flat.tensor), storage.data_ptr(), storage.nbytes()
