"""Copies another process's stored object into this one's store, without unpickling anything."""

from typing import Any

from actorlite._data import descriptors
from actorlite._data.contents import Contents
from actorlite._data.descriptors import Descriptor, TensorTable
from actorlite._data.destinations import Destination, Viewer, Wanted
from actorlite._data.objects import Objects
from actorlite._data.plans import Copy, CopyPlan
from actorlite._data.transfer import Source
from actorlite._refs.ref import Ref
from actorlite._rpc.messages import RefId
from actorlite_transports.arrays import tensors
from actorlite_transports.memory import layout
from actorlite_transports.memory.arena import ArenaSet
from actorlite_transports.memory.layout import Lane


def adopt(
    objects: Objects, stored: RefId, descriptor: bytes, origin: str
) -> tuple[Ref[Any], bytes]:
    """Return the ref that keeps the copy, and its descriptor. The original must last until then."""
    destination = _IntoTheStore(objects, origin)
    transfer = objects.engine.create(Source(stored, descriptor), destination)
    objects.engine.start(transfer)
    transfer.finished.block()
    transfer.landed.result()
    return destination.copy.pop()


class _Copy(Contents):
    """Holds every tensor in host memory. Readers still get each on the device of its layout."""

    def __init__(self, arenas: ArenaSet, original: TensorTable) -> None:
        super().__init__(arenas)
        sizes = [nbytes for _, _, nbytes, _, _ in original.chunks]
        self.offsets, self.size = layout.pack(sizes, tensors.POOLED_FROM)
        pairs = zip(original.chunks, self.offsets, strict=True)
        self.table = TensorTable(original.layouts, [(*chunk[:3], 0, at) for chunk, at in pairs])

    def fill(self) -> None:
        self._take_block(None, self.size)


class _IntoTheStore(Destination):
    def __init__(self, objects: Objects, origin: str) -> None:
        self.streams = {}
        self.copy: list[tuple[Ref[Any], bytes]] = []
        self._objects, self._origin, self._plan = objects, origin, CopyPlan()

    def prepare(self, descriptor: Descriptor) -> Wanted:
        table = descriptors.decode_table(descriptor.tensors)
        contents = _Copy(self._objects.pool.arenas, table)
        self.copy.append(self._objects.store.add(contents, contents.size, self._origin))
        for (_, _, nbytes, buffer, offset), at in zip(table.chunks, contents.offsets, strict=True):
            copy = Copy(offset, contents.blocks[0].address + at, nbytes)
            self._plan.add(Lane("numpy", None), buffer, nbytes, [copy] if nbytes else [])
        return self._plan.nbytes

    def plan(self, view: Viewer) -> CopyPlan:
        return self._plan
