"""Publishes users' tensors where they lie, with no copy."""

import threading
from collections.abc import Sequence
from typing import Any

from actorlite_transports.arrays import libraries, tensors
from actorlite_transports.arrays.libraries import Buffer
from actorlite_transports.arrays.streams import current_streams
from actorlite_transports.contents import Contents, Span
from actorlite_transports.errors import Unavailable
from actorlite_transports.memory import cuda, device
from actorlite_transports.memory.arena import ArenaSet
from actorlite_transports.memory.layout import Layout
from actorlite_transports.memory.region import Region
from actorlite_transports.snapshot import Snapshot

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


class AllocationTable:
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


def locate(buffer: Buffer) -> Key:
    """What is to be exported for this tensor.

    An address alone says nothing once it can be freed. A published tensor is kept alive, so it
    cannot be; on a GPU, where the allocator can still be told to let go, CUDA's serial joins it.
    """
    layout, tensor = buffer.layout, buffer.tensor
    if layout.gpu is not None:
        found = device.allocation_at(layout.gpu, buffer.address)
        start, size, serial = found or (buffer.address, layout.nbytes, 0)
        return start, size, layout.gpu, serial
    if layout.library == "torch":
        storage = tensor.untyped_storage()
        return storage.data_ptr(), storage.nbytes(), None, 0
    numpy = libraries.BY_NAME["numpy"]
    while libraries.name_of(tensor.base) == "numpy" and numpy.is_flat(tensor.base):
        tensor = tensor.base
    start = numpy.describe(tensor).address
    if not start <= buffer.address <= start + tensor.nbytes - layout.nbytes:
        return buffer.address, layout.nbytes, None, 0
    return start, tensor.nbytes, None, 0


class Live(Contents):
    live = True

    def __init__(
        self, arenas: ArenaSet, allocations: AllocationTable, buffers: Sequence[Buffer]
    ) -> None:
        super().__init__(arenas)
        in_place = [_can_publish(buffer) for buffer in buffers]
        rest = [buffer for buffer, here in zip(buffers, in_place, strict=True) if not here]
        self._rest = Snapshot(arenas, rest)
        self._buffers = [_own_alias(f) for f, here in zip(buffers, in_place, strict=True) if here]
        self._states = list(map(_state, self._buffers))
        self._table = allocations
        self._allocations = allocations.acquire([locate(buffer) for buffer in self._buffers])
        published = (
            Span(buffer.layout, allocation, buffer.address - allocation.address)
            for buffer, allocation in zip(self._buffers, self._allocations, strict=True)
        )
        copied = iter(self._rest.spans)
        self.spans = [next(published if here else copied) for here in in_place]
        streams = current_streams()
        queues = {
            (buffer.layout.gpu, tensors.stream_handle(buffer.layout, streams))
            for buffer in self._buffers
            if buffer.layout.gpu is not None
        }
        busy = [cuda.Fence(*queue) for queue in queues if not cuda.is_idle(*queue)]
        self.fences = [*self._rest.fences, *busy]

    def changed(self) -> Layout | None:
        for buffer, state in zip(self._buffers, self._states, strict=True):
            if _state(buffer) != state:
                return buffer.layout
        return None

    def release(self) -> list[Region]:
        return self._table.release(self._allocations, self._buffers)


def _can_publish(buffer: Buffer) -> bool:
    if buffer.layout.gpu is not None:
        try:
            cuda.runtime()
        except Unavailable:
            return False
    return bool(buffer.address and buffer.layout.nbytes)


def _own_alias(buffer: Buffer) -> Buffer:
    """It shares memory and version counter, and keeps them if the user's tensor is repointed."""
    return (
        buffer._replace(tensor=buffer.tensor.detach())
        if buffer.layout.library == "torch"
        else buffer
    )


def _state(buffer: Buffer) -> Any:
    if buffer.layout.library != "torch":
        return None  # NumPy and CuPy count no changes
    storage = buffer.tensor.untyped_storage()  # resize_() on this frees memory, and counts nothing
    return libraries.BY_NAME["torch"].version(buffer.tensor), storage.data_ptr(), storage.nbytes()
