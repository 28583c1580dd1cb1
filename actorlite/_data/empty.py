"""Makes tensors in the store for `al.empty`, and hands them over to readers with no snapshot.

Each is wrapped over its block through an *owner*, which the tensor and all of its views keep alive.
So once a result has been pickled and dropped, an owner that has gone shows that nothing else can
reach the memory.
"""

import logging
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from actorlite._data import live
from actorlite._data.contents import Contents
from actorlite._data.pool import MemoryPool
from actorlite._data.store import Store
from actorlite._refs.ref import Ref
from actorlite_transports.arrays import captures, libraries, tensors
from actorlite_transports.arrays.libraries import Buffer
from actorlite_transports.memory import host
from actorlite_transports.memory.arena import Block
from actorlite_transports.memory.layout import Layout
from actorlite_transports.memory.region import Region, copy_on_host

log = logging.getLogger("actorlite")


class _Owner:
    __slots__ = ("store", "ref", "block", "nbytes", "__weakref__")

    def __init__(self, store: Store, ref: Ref[Any], block: Block, nbytes: int) -> None:
        self.store = weakref.ref(store)
        self.ref = ref  # to the object that counts it in the store
        self.block = block
        self.nbytes = nbytes


# By address. They outlive the runtime that made them, so this is the process's.
owners = weakref.WeakValueDictionary[int, _Owner]()


class _Unfilled(Contents):
    def __init__(self, pool: MemoryPool, gpu: str | None, nbytes: int) -> None:
        super().__init__(pool.arenas)
        self._pool = pool
        self._gpu = gpu
        self._nbytes = nbytes

    def fill(self) -> None:
        if self._gpu is not None:
            captures.watch()
            self._pool.await_kernels(self._nbytes)
        self._add_block(self._arenas.for_snapshots(self._gpu).allocate(self._nbytes))

    def release(self) -> list[Region]:
        if self._gpu is not None and self.blocks:
            self._pool.keep_for_kernels(self.blocks[0])
        return []


def allocate(store: Store, pool: MemoryPool, layout: Layout, origin: str) -> Any:
    """Return an unfilled tensor, which counts as an object of the store until it is dropped."""
    if layout.nbytes:
        contents = _Unfilled(pool, layout.gpu, layout.nbytes)
        ref, _ = store.add(contents, layout.nbytes, origin)
        block = contents.blocks[0]
        owner = owners[block.address] = _Owner(store, ref, block, layout.nbytes)
        return tensors.over(layout, block.address, owner).tensor
    library = libraries.BY_NAME[layout.library]
    return library.empty(layout, layout.gpu, None).tensor


def blocks_of(store: Store, buffers: Sequence[Buffer]) -> dict[int, Block]:
    """Return the blocks of the tensors that lie in memory from `allocate`, by index."""
    return {index: owner.block for index, owner in _owners_of(store, buffers).items()}


def hand_over(
    store: Store, buffers: list[Buffer], drop: Callable[[], None]
) -> tuple[dict[int, Block], list[object]]:
    """Drop a value, and return the blocks of its tensors that nothing else refers to, by index.

    Their entries in `buffers` are left with no tensor. Less than half of a block is not worth
    keeping it for. It also returns their old refs, whose end would delay the answer if it came now.
    """
    watches = _detach(_owners_of(store, buffers), buffers)
    if watches:
        drop()
    free, refs = {}, list[object]()
    for index, (watch, block, ref) in watches.items():
        if (owner := watch()) is None:
            free[index] = block
            if block.region.gpu is not None:
                store.discount(ref._id[1])
                refs.append(ref)
        else:
            buffers[index] = tensors.over(*buffers[index][:2], owner)
    return free, refs


def regions_in_use() -> set[Region]:
    return {owner.block.region for owner in _alive()}


def _owners_of(store: Store, buffers: Sequence[Buffer]) -> dict[int, _Owner]:
    found = {}
    for index, buffer in enumerate(buffers if owners else ()):
        if buffer.layout.library in ("torch", "numpy") and buffer.layout.nbytes:
            owner = owners.get(live.span_of(buffer)[0])
            if owner is not None and owner.store() is store:
                found[index] = owner
    return found


def _detach(
    found: dict[int, _Owner], buffers: list[Buffer]
) -> dict[int, tuple[weakref.ref[_Owner], Block, Ref[Any]]]:
    spare = {owner: owner.nbytes for owner in found.values()}
    for index, owner in found.items():
        spare[owner] -= 2 * buffers[index].layout.nbytes
    watches = {}
    for index, owner in found.items():
        if spare[owner] <= 0:
            watches[index] = weakref.ref(owner), owner.block, owner.ref
            buffers[index] = buffers[index]._replace(tensor=None)
    return watches


def _alive() -> list[_Owner]:
    return [owner for watch in owners.valuerefs() if (owner := watch())]


# The store is shared memory, but a forked child expects tensors of its own. They are copied before
# the fork, since the parent may write to them as soon as it has returned.


class _Fork(threading.local):
    copies: Sequence[tuple[Block, host.PrivateSlab | None]] = ()


_fork = _Fork()


def _copy_for_child() -> None:
    blocks = [owner.block for owner in _alive() if owner.block.region.gpu is None]
    _fork.copies = [(block, _private_copy(block)) for block in blocks]


def _private_copy(block: Block) -> host.PrivateSlab | None:
    try:
        copy = host.PrivateSlab(block.size)
        copy.commit(0, block.size)
    except MemoryError as error:
        log.warning("A forked child will crash if it uses a tensor from al.empty(): %s", error)
        return None
    copy_on_host([(copy.address, block.address, block.size)], keep=(copy, block))
    return copy


def _adopt_copies() -> None:
    for block, copy in _fork.copies:
        host.forbid_access(block.address, block.size)
        if copy is not None:
            copy.move_to(block.address)
    owners.clear()
    _forget_copies()


def _forget_copies() -> None:
    _fork.copies = ()


os.register_at_fork(
    before=_copy_for_child, after_in_parent=_forget_copies, after_in_child=_adopt_copies
)
