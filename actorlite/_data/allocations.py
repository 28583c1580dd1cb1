"""Tracks the users' allocations that are published, and keeps those on a GPU mapped in between.

Mapping an allocation and unmapping it take a reader about a millisecond each. But a mapping keeps
the memory taken, whatever torch does. So an allocation that is no longer published stays *idle*
only while the user still has the storage that was in it, and only for a few seconds.
"""

import time
import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

from actorlite._core.future import this_thread
from actorlite._core.lock import holds_state_lock, state_lock
from actorlite._core.threads import IoThread
from actorlite._data import pool as pools
from actorlite_transports.arrays import libraries
from actorlite_transports.arrays.libraries import Buffer, Library
from actorlite_transports.memory import device
from actorlite_transports.memory.region import Piece, Region

_UNMAP_SECONDS = 0.1  # that dropping a storage waits for readers to unmap it
# Resizing a storage frees its memory and tells nobody, so we look: this often, and less so at many.
_POLL_SECONDS, _POLL_SECONDS_EACH = 0.02, 100e-6


class Key(NamedTuple):
    """Identifies the memory that has to be exported for a tensor."""

    address: int
    size: int
    gpu: str | None = None
    pieces: tuple[Piece, ...] = ()  # none if CUDA cannot export it
    segmented: bool = False


class Allocation(Region):
    """Describes the memory under some of the user's tensors."""

    pooled = False

    def __init__(self, key: Key) -> None:
        super().__init__(key.address, key.size, key.gpu)
        self.key = key
        if key.segmented:
            self.pieces = key.pieces
        elif key.pieces:
            self.serial = key.pieces[0].serial
        self.users: set[object] = set()
        self.keep: object = None  # tensors that hold it until the last reader has unmapped it


class _Idle(NamedTuple):
    library: Library
    storage: weakref.ref[Any]
    address: int
    since: float

    def has_moved(self) -> bool:
        storage = self.storage()
        return storage is None or self.library.address(storage) != self.address


class AllocationTable:
    """Keeps one `Allocation` for each that is published, however many objects share it.

    It is safe on any thread: `state_lock` guards the table and the users.
    """

    def __init__(self, io: IoThread, pool: pools.MemoryPool) -> None:
        self._io = io
        self._pool = pool
        self._by_key: dict[Key, Allocation] = {}
        self._idle: dict[Key, _Idle] = {}
        self._polling = False  # only the I/O thread changes it

    def acquire(self, key: Key, user: object) -> Allocation:
        """Return the allocation, which stays until `user` releases it."""
        with state_lock:
            allocation = self._by_key.get(key) or self._by_key.setdefault(key, Allocation(key))
            allocation.users.add(user)
            self._idle.pop(key, None)
        if allocation.gpu is not None and allocation.serial and allocation.handle is None:
            allocation.handle = device.ipc_handle(allocation.gpu, allocation.address)
        return allocation

    def release(self, tensors: dict[Key, Any], user: object) -> list[Region]:
        """Return the allocations to give up. Each keeps its `Buffer` in `tensors`, if it has one.

        This empties `tensors`, so that those which are left are the user's. The user need not have
        acquired every key, since an interrupt may have stopped it.
        """
        with state_lock:
            return self._release(tensors, user)

    def _release(self, tensors: dict[Key, Any], user: object) -> list[Region]:
        unused, keys = [], list(tensors)
        for key in keys:
            if (allocation := self._by_key.get(key)) is not None:
                allocation.users.discard(user)
                if allocation.users:
                    continue
                if tensors[key] is not None and self._pool.is_only_mapped(allocation):
                    self._idle[key] = self._watch(key, tensors[key])
                else:
                    allocation.keep = tensors[key]
                    unused.append(self._by_key.pop(key))
        idle = {key: self._idle.pop(key) for key in keys if key in self._idle}
        tensors.clear()  # with none listed, so that a storage that goes now calls nothing off
        self._idle |= idle
        if idle and not self._polling:
            self._io.call(self._start_polling)
        return unused + self._take(key for key, each in idle.items() if each.has_moved())

    def trim(self) -> None:
        """Have readers unmap every idle allocation. The pool's own trim then waits for them."""
        self._pool.start_giving_up(self._take(self._idle))

    def close(self) -> None:
        self._idle.clear()

    def _watch(self, key: Key, buffer: Buffer) -> _Idle:
        library = libraries.BY_NAME[buffer.layout.library]
        storage = library.storage(buffer.tensor)
        watch = weakref.ref(storage, partial(self._on_dropped, key))
        return _Idle(library, watch, library.address(storage), time.monotonic())

    def _on_dropped(self, key: Key, _: object) -> None:
        """Unmap an allocation before the user goes on, perhaps to have torch empty its cache."""
        given_up = self._pool.give_up(self._take([key]))
        if this_thread.may_block and not holds_state_lock():
            given_up.block(_UNMAP_SECONDS)

    def _take(self, keys: Iterable[Key]) -> list[Region]:
        with state_lock:
            idle = list(filter(lambda key: self._idle.pop(key, None) is not None, list(keys)))
            return [self._by_key.pop(key) for key in idle]

    def _start_polling(self) -> None:
        if self._idle and not self._polling:
            self._polling = True
            pause = _POLL_SECONDS + _POLL_SECONDS_EACH * len(self._idle)
            self._io.loop.call_later(pause, self._poll)

    def _poll(self) -> None:
        self._polling, cutoff = False, time.monotonic() - pools.IDLE_SECONDS
        idle = self._idle.copy().items()
        stale = [key for key, each in idle if each.since < cutoff or each.has_moved()]
        self._pool.start_giving_up(self._take(stale))
        self._start_polling()
