"""Publishes users' tensors where they lie, with no copy."""

from collections.abc import Mapping, Sequence
from typing import Any

from actorlite._data.allocations import AllocationTable, Key
from actorlite._data.snapshot import Snapshot
from actorlite_transports.arrays import libraries
from actorlite_transports.arrays.libraries import Buffer
from actorlite_transports.memory import device, segments
from actorlite_transports.memory.arena import ArenaSet, Block
from actorlite_transports.memory.layout import Layout
from actorlite_transports.memory.region import Region


class Live(Snapshot):
    """Publishes in place the tensors that it can, and takes a snapshot of the rest."""

    live = True

    def __init__(
        self,
        arenas: ArenaSet,
        table: AllocationTable,
        sources: Sequence[Buffer],
        placed: Mapping[int, Block],
    ) -> None:
        super().__init__(arenas, sources, placed)
        in_place = [index for index, source in self._sources.items() if _can_publish(source)]
        self._published = {index: _own_alias(self._sources.pop(index)) for index in in_place}
        self._watched = [*self._published.values(), *(_own_alias(sources[n]) for n in placed)]
        self._states = list(map(_state, self._watched))
        self._allocations = table
        self._keys: dict[Key, Buffer] = {}

    def fill(self) -> None:
        super().fill()
        numbers: dict[Key, int] = {}
        published, self._published = self._published, {}
        for index, source in published.items():
            if (key := locate(source)) not in numbers:
                self._keys[key], numbers[key] = source, len(self.buffers)
                self.buffers.append((self._allocations.acquire(key, id(self)), 0))
            nbytes, offset = source.layout.nbytes, source.address - key.address
            self._chunks.append((index, 0, nbytes, numbers[key], offset))
        self._follow(source.layout for source in published.values())

    def changed(self) -> Layout | None:
        for source, state in zip(self._watched, self._states, strict=True):
            if _state(source) != state:
                return source.layout
        return None

    def release(self) -> list[Region]:
        self._watched, self._states = [], []
        return self._allocations.release(self._keys, id(self))


def locate(buffer: Buffer) -> Key:
    """Return the key of the allocation that has to be exported for this tensor.

    An address alone says nothing once it can be freed. A published tensor is kept alive, so it
    cannot be; on a GPU, where the allocator can still be told to let go, CUDA's serial joins it.
    """
    gpu, address, nbytes = buffer.layout.gpu, buffer.address, buffer.layout.nbytes
    if gpu is None:
        return Key(*span_of(buffer))
    if whole := device.allocation_at(gpu, address):
        return Key(whole.address, whole.size, gpu, (whole,))
    if pieces := segments.pieces_under(gpu, address, nbytes):
        return Key(pieces[0].address, sum(piece.size for piece in pieces), gpu, pieces, True)
    return Key(address, nbytes, gpu)


def span_of(buffer: Buffer) -> tuple[int, int]:
    """Return the address and size of a torch tensor's storage, or of a NumPy array's base."""
    layout, tensor = buffer.layout, buffer.tensor
    if layout.library == "torch":
        storage = tensor.untyped_storage()
        return storage.data_ptr(), storage.nbytes()
    numpy = libraries.BY_NAME["numpy"]
    while libraries.name_of(tensor.base) == "numpy" and numpy.is_flat(tensor.base):
        tensor = tensor.base
    start = numpy.describe(tensor).address
    if not start <= buffer.address <= start + tensor.nbytes - layout.nbytes:
        return buffer.address, layout.nbytes
    return start, tensor.nbytes


def _can_publish(buffer: Buffer) -> bool:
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
