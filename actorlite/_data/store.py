"""The store: the tensors that this process keeps for readers, and the count of them."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from actorlite._core.future import Future, settled
from actorlite._core.threads import ThreadPool
from actorlite._data.pool import MemoryPool
from actorlite._errors import (
    ObjectLostError,
    StoreFullError,
)
from actorlite._refs.ref import Ref, ResultSlot
from actorlite._refs.table import FREED, RefTable
from actorlite_transports.arrays.libraries import Buffer
from actorlite_transports.contents import Contents
from actorlite_transports.live import AllocationTable, Live
from actorlite_transports.snapshot import Snapshot

_READY = settled(None)
_REVOKED = ObjectLostError(
    "A value has been withdrawn by al.revoke(). Ask its owner for a new ref."
)


class Stored:
    def __init__(self, contents: Contents, nbytes: int, ready: Future[None], origin: str) -> None:
        self.contents = contents
        self.nbytes = nbytes
        self.ready = ready  # the GPU has finished writing it
        self.origin = origin  # what this process was doing, such as "return from Sampler.sample()"
        self.since = time.monotonic()
        self.users = 1  # its ref until that is revoked, and each lease
        self.unused = Future[Future[None]]()  # and then: its memory has been given up


class Store:
    """Safe on any thread: `_lock` guards the objects and their counts."""

    def __init__(
        self, table: RefTable, pool: MemoryPool, helpers: ThreadPool, limit: int | None
    ) -> None:
        self.objects = 0
        self.nbytes = 0
        self._table = table
        self._pool = pool
        self._helpers = helpers
        self._limit = limit
        self._nothing = Contents(pool.arenas)
        self.allocations = AllocationTable()
        self._lock = threading.RLock()
        self._stored: dict[int, Stored] = {}
        self._revoked: dict[int, Stored] = {}  # until their refs go
        table.on_free = self._free

    def add(
        self, buffers: Sequence[Buffer], inline_bytes: int, copy: bool, origin: str
    ) -> Ref[Any]:
        """Store the tensors, on the calling thread. They stay for as long as the ref does."""
        nbytes = inline_bytes + sum(buffer.layout.nbytes for buffer in buffers)
        arenas = self._pool.arenas
        if not buffers:
            return self.keep(nbytes, lambda: self._nothing, origin)
        if copy:
            return self.keep(nbytes, lambda: Snapshot(arenas, buffers), origin)
        return self.keep(nbytes, lambda: Live(arenas, self.allocations, buffers), origin)

    def keep(
        self, nbytes: int, make: Callable[[], Contents], origin: str = "publish weights"
    ) -> Ref[Any]:
        """Store what `make` gives, if there is room for `nbytes` more."""
        self._table.collect()  # what the caller has just dropped makes room for this
        with self._lock:
            if self._limit is not None and self.nbytes + nbytes > self._limit:
                raise self._full(nbytes, f"its store_limit is {self._limit:,}")
            self.nbytes += nbytes
        try:
            contents = make()
        except BaseException as error:
            with self._lock:
                self.nbytes -= nbytes
            if isinstance(error, MemoryError):
                raise self._full(nbytes, str(error)) from None
            raise
        # The job holds the contents, so their blocks are not reused under a copy still queued.
        ready = self._helpers.run(contents.settle) if contents.fences else _READY
        ref = self._table.create(ResultSlot())
        with self._lock:
            self._stored[ref._id[1]] = Stored(contents, nbytes, ready, origin)
            self.objects += 1
        return ref

    def enter(self, number: int) -> Stored | BaseException:
        """Keep an object until `leave`, or say why it cannot be read."""
        with self._lock:
            stored = self._stored.get(number)
            if stored is None:
                return _REVOKED if number in self._revoked else FREED
            stored.users += 1
            return stored

    def share(self, stored: Stored) -> bool:
        """Like `enter`, for an object that has already been entered, unless all have left it."""
        with self._lock:
            stored.users += bool(stored.users)
            return bool(stored.users)

    def leave(self, stored: Stored) -> None:
        with self._lock:
            stored.users -= 1
            if stored.users:
                return
            self.objects -= 1
            self.nbytes -= stored.nbytes
            contents, stored.contents = stored.contents, self._nothing
        stored.unused.settle(self._pool.give_up(contents.release()))

    def revoke(self, number: int) -> Stored | None:
        """Refuse new reads. Returns the object, to wait for its readers."""
        with self._lock:
            if (stored := self._stored.pop(number, None)) is not None:
                self._revoked[number] = stored
                self.leave(stored)
            return self._revoked.get(number)

    def listing(self) -> dict[int, Stored]:
        """Those whose refs are still held, by number."""
        with self._lock:
            return self._stored | {n: each for n, each in self._revoked.items() if each.users}

    def is_revoked(self, number: int) -> bool:
        return number in self._revoked

    def close(self) -> None:
        with self._lock:
            self._stored.clear()
            self._revoked.clear()

    def _full(self, nbytes: int, reason: str) -> StoreFullError:
        return StoreFullError(
            f"Cannot store {nbytes:,} more bytes: this process holds {self.nbytes:,} in "
            f"{self.objects:,} objects, and {reason}. Drop refs that are no longer needed, "
            "or give it more room."
        )

    def _free(self, number: int) -> None:
        with self._lock:
            self._revoked.pop(number, None)
            if (stored := self._stored.pop(number, None)) is not None:
                self.leave(stored)
