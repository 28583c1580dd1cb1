"""Publishes users' tensors where they lie, with no copy."""

from collections.abc import Mapping, Sequence
from typing import Any

from actorlite._core.lock import state_lock
from actorlite._data.snapshot import Snapshot
from actorlite_transports.arrays import libraries, tensors
from actorlite_transports.arrays.libraries import Buffer
from actorlite_transports.arrays.streams import current_streams
from actorlite_transports.errors import Unavailable
from actorlite_transports.memory import cuda, device
from actorlite_transports.memory.arena import ArenaSet
from actorlite_transports.memory.layout import Layout
from actorlite_transports.memory.region import Region

Key = tuple[int, int, str | None, int]  # an allocation's address, size, GPU and serial


class Allocation(Region):
    """Describes the memory under some of the user's tensors."""

    pooled = False

    def __init__(self, key: Key) -> None:
        super().__init__(*key[:3])
        self.key = key
        self.serial = key[3]
        self.users: set[object] = set()
        self.keep: object = None  # tensors that hold it until the last reader has unmapped it


class AllocationTable:
    """Keeps one `Allocation` for each that is published, however many objects share it.

    It is safe on any thread: `state_lock` guards the table and the users.
    """

    def __init__(self) -> None:
        self._by_key: dict[Key, Allocation] = {}

    def acquire(self, key: Key, user: object) -> Allocation:
        """Return the allocation, which stays until `user` releases it."""
        with state_lock:
            allocation = self._by_key.get(key) or self._by_key.setdefault(key, Allocation(key))
            allocation.users.add(user)
        if allocation.gpu is not None and allocation.serial and allocation.handle is None:
            allocation.handle = device.ipc_handle(allocation.gpu, allocation.address)
        return allocation

    def release(self, keys: Mapping[Key, object], user: object) -> list[Region]:
        """Return the allocations that now have no user. Each keeps its value in `keys` alive.

        The user need not have acquired them all, since an interrupt may have stopped it.
        """
        with state_lock:
            return self._release(keys, user)

    def _release(self, keys: Mapping[Key, object], user: object) -> list[Region]:
        unused: list[Region] = []
        for key, keep in keys.items():
            if (allocation := self._by_key.get(key)) is not None:
                allocation.users.discard(user)
                if not allocation.users:
                    allocation.keep = keep
                    unused.append(self._by_key.pop(key))
        return unused


class Live(Snapshot):
    """Publishes in place the tensors that it can, and takes a snapshot of the rest."""

    live = True

    def __init__(self, arenas: ArenaSet, table: AllocationTable, sources: Sequence[Buffer]) -> None:
        super().__init__(arenas, sources)
        in_place = [index for index, source in self._sources.items() if _can_publish(source)]
        self._published = {index: _own_alias(self._sources.pop(index)) for index in in_place}
        self._states = list(map(_state, self._published.values()))
        self._allocations = table
        self._keys: dict[Key, object] = {}

    def fill(self) -> None:
        super().fill()
        numbers: dict[Key, int] = {}
        for index, source in self._published.items():
            if (key := locate(source)) not in numbers:
                self._keys[key], numbers[key] = source, len(self.buffers)
                self.buffers.append((self._allocations.acquire(key, id(self)), 0))
            nbytes, offset = source.layout.nbytes, source.address - key[0]
            self._chunks.append((index, 0, nbytes, numbers[key], offset))
        streams = current_streams()
        for lane in {source.layout.lane for source in self._published.values()}:
            handle = tensors.stream_handle(lane, streams)
            if lane.gpu is not None and not cuda.is_idle(lane.gpu, handle):
                self.streams.add((lane.gpu, handle))

    def changed(self) -> Layout | None:
        for source, state in zip(self._published.values(), self._states, strict=True):
            if _state(source) != state:
                return source.layout
        return None

    def release(self) -> list[Region]:
        return self._allocations.release(self._keys, id(self))


def locate(buffer: Buffer) -> Key:
    """Return the key of the allocation that has to be exported for this tensor.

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


def _can_publish(buffer: Buffer) -> bool:
    if buffer.layout.gpu is not None:
        try:
            cuda.runtime()
        except Unavailable:
            return False
    return bool(buffer.address and buffer.layout.nbytes)


def _own_alias(buffer: Buffer) -> Buffer:
    """Return an alias that keeps the memory and version counter if the tensor is repointed."""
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
