"""Keeps this process's objects for their readers, and counts their bytes."""

import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from actorlite._core.future import Future, settled
from actorlite._core.lock import state_lock
from actorlite._core.threads import IoThread, ThreadPool
from actorlite._core.tracebacks import copy_of
from actorlite._data.allocations import AllocationTable
from actorlite._data.contents import Contents
from actorlite._data.pins import PinTable
from actorlite._data.pool import MemoryPool
from actorlite._errors import ObjectLostError, StoreFullError
from actorlite._refs.ref import Ref, ResultSlot
from actorlite._refs.table import FREED, RefTable
from actorlite._rpc.waiting import SpinCredit
from actorlite_transports.interface import Place
from actorlite_transports.memory import cuda

_READY = settled(None)
_REVOKED = ObjectLostError(
    "A value has been withdrawn by al.revoke(). Ask its owner for a new ref."
)
_FLUSH_TIMEOUT = 2.0  # seconds that a full store waits for dropped objects to be freed
_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.1  # between looks at a pin, which sends no word as it ends


class StoredObject:
    __slots__ = (
        "contents", "nbytes", "origin", "descriptor", "ready", "pinnable", "since", "users",
        "unused", "counts",
    )  # fmt: skip

    def __init__(self, contents: Contents, nbytes: int, origin: str) -> None:
        self.contents = contents
        self.nbytes = nbytes
        self.origin = sys.intern(origin)  # what made it, such as "return from Sampler.sample()"
        self.descriptor = b""
        self.ready: Future[None] = _READY  # the GPU has finished writing it
        self.pinnable = False  # it may be in the pin table
        self.since = time.monotonic()
        self.counts = True  # among the store's objects and bytes
        self.users = 1  # its ref until that is revoked, and each lease
        # Once it is revoked: its users have left, and then its memory has been given up.
        self.unused: Future[Future[None]] | None = None


class Store:
    """Holds stored objects until their refs and readers have gone.

    It is safe on any thread: `state_lock` guards the objects, their counts and the pin table.
    """

    def __init__(
        self,
        io: IoThread,
        table: RefTable,
        pool: MemoryPool,
        helpers: ThreadPool,
        place: Place,
        limit: int | None,
    ) -> None:
        self.objects = 0
        self.nbytes = 0
        self.allocations = AllocationTable(io, pool)
        self.unready: list[tuple[Contents, Future[None], int]] = []  # the actor's loop owns it
        self._io = io
        self._table = table
        self._pool = pool
        self._helpers = helpers
        self._place = place
        self._limit = limit
        self.nothing = Contents(pool.arenas)  # shared by all objects that have no tensors
        self._pins = PinTable()
        self._credit = SpinCredit()
        self._stored: dict[int, StoredObject] = {}
        self._revoked: dict[int, StoredObject] = {}  # until their refs go
        self._pinned: dict[int, StoredObject] = {}  # that are withdrawn, and wait for a pin to end
        table.on_free = self._free

    def add(
        self, contents: Contents, nbytes: int, origin: str, is_idle: bool = False
    ) -> tuple[Ref[Any], bytes]:
        """Fill and store some contents, on the calling thread. Returns a ref and the descriptor.

        The object belongs to its ref from the first step. So whatever interrupts this, dropping the
        ref undoes it.

        A thread that `is_idle` waits for the GPU itself, which is quicker than a helper. It must
        call `await_unready` once it has sent the value.
        """
        if self._limit is not None and self.nbytes + nbytes > self._limit:
            self._table.flush(_FLUSH_TIMEOUT)  # what the caller has just dropped may make room
        ref, stored = self._table.create(ResultSlot()), StoredObject(contents, nbytes, origin)
        number = ref._id[1]
        try:
            with state_lock:
                if self._limit is not None and self.nbytes + nbytes > self._limit:
                    raise self._full(nbytes, f"its store_limit is {self._limit:,}", counted=False)
                self._stored[number] = stored
                self.nbytes += nbytes
                self.objects += 1
            contents.fill()
            stored.descriptor = contents.describe(self._place, self._pins.handle)
            stored.pinnable = contents.table is not None
            if contents.streams:
                stored.ready = Future()
                if is_idle:
                    self.unready.append((contents, stored.ready, nbytes))
                else:
                    self._hand_to_helper(contents, stored.ready)
            if stored.pinnable:
                stored.ready.subscribe(partial(self._list, number))
        except BaseException as error:
            if contents.streams:
                self._hand_to_helper(contents, Future())
            full = self._full(nbytes, str(error), True) if isinstance(error, MemoryError) else None
            del ref, stored, contents  # the traceback would keep them
            if full is not None:
                raise copy_of(full) from None
            raise
        return ref, stored.descriptor

    def await_unready(self, meanwhile: Callable[[], None]) -> None:
        """Give the GPU a moment to finish what an idle thread has added, and do `meanwhile`."""
        while self.unready:
            contents, ready, nbytes = self.unready.pop()
            try:
                self._await_gpu(contents, ready, nbytes, meanwhile)
            except BaseException as error:  # a kernel has failed, or a signal handler has raised
                if not ready.done:
                    ready.fail(RuntimeError(f"the wait for its GPU ended in {error!r}"))
                if not isinstance(error, Exception):
                    raise

    def descriptor_of(self, number: int) -> bytes:
        return b"" if (stored := self._stored.get(number)) is None else stored.descriptor

    def enter(self, number: int, pinned: bool) -> StoredObject | ObjectLostError:
        """Keep an object until `leave`, or return the reason why it cannot be read.

        A reader that has it `pinned` began before it was withdrawn, and so is never too late.
        """
        with state_lock:
            stored = self.find(number) if pinned else self._stored.get(number)
            if stored is None:
                return _REVOKED if number in self._revoked else FREED
            stored.users += 1
            return stored

    def find(self, number: int) -> StoredObject | None:
        """Return an object that a reader has pinned, even if it has been withdrawn since."""
        with state_lock:
            return self._stored.get(number) or self._pinned.get(number)

    def share(self, stored: StoredObject) -> bool:
        """Enter an object once more, unless all have left it."""
        with state_lock:
            stored.users += bool(stored.users)
            return bool(stored.users)

    def leave(self, stored: StoredObject) -> None:
        with state_lock:
            stored.users -= 1
            if stored.users:
                return
            self._discount(stored)
            contents, stored.contents = stored.contents, self.nothing
        given_up = self._pool.give_up(contents.release())
        if stored.unused is not None:
            stored.unused.settle(given_up)

    def discount(self, number: int) -> None:
        """Stop counting an object, as another is about to take over its memory."""
        with state_lock:
            if (stored := self._stored.get(number)) is not None:
                self._discount(stored)

    def revoke(self, number: int) -> StoredObject | None:
        """Refuse new reads. Returns the object, to wait for its readers."""
        unused: Future[Future[None]] = Future()
        with state_lock:
            if (stored := self._stored.pop(number, None)) is not None:
                self._revoked[number], stored.unused = stored, unused
                self._withdraw(number, stored)
            return self._revoked.get(number)

    def listing(self) -> dict[int, StoredObject]:
        """Return the objects whose refs are still held, by number."""
        with state_lock:
            return {n: each for n, each in (self._stored | self._revoked).items() if each.counts}

    def is_revoked(self, number: int) -> bool:
        return number in self._revoked

    def close(self) -> None:
        with state_lock:
            self._stored.clear()
            self._revoked.clear()
            self._pinned.clear()
            self.allocations.close()
            self._pins.close()

    def _discount(self, stored: StoredObject) -> None:
        if stored.counts:
            stored.counts = False
            self.objects -= 1
            self.nbytes -= stored.nbytes

    def _await_gpu(
        self, contents: Contents, ready: Future[None], nbytes: int, meanwhile: Callable[[], None]
    ) -> None:
        if not self._credit.allows():
            self._hand_to_helper(contents, ready)
            return
        deadline = cuda.deadline_for(nbytes)
        fences = [cuda.Fence(*stream) for stream in contents.streams]
        fences = [fence for fence in fences if not fence.passes_by(deadline, meanwhile)]
        self._credit.record(not fences)
        if fences:
            self._helpers.submit(ready.settle_by, contents.settle, fences)
        else:
            ready.settle(None)
            contents.settle(())

    def _hand_to_helper(self, contents: Contents, ready: Future[None]) -> None:
        """Have a helper wait for queued copies. It holds the contents, so no block is reused."""
        fences = [cuda.Fence(*stream) for stream in contents.streams]
        self._helpers.submit(ready.settle_by, contents.settle, fences)

    def _list(self, number: int) -> None:
        with state_lock:
            if (stored := self._stored.get(number)) is not None and stored.ready.error is None:
                self._pins.add(number)

    def _withdraw(self, number: int, stored: StoredObject) -> None:
        if stored.pinnable:
            self._pins.remove(number)
        self._leave_once_unpinned(number, stored, _FIRST_PAUSE)

    def _leave_once_unpinned(self, number: int, stored: StoredObject, pause: float) -> None:
        with state_lock:
            if stored.pinnable and self._pins.is_pinned(number):
                self._pinned[number] = stored
                again = self._leave_once_unpinned, number, stored, min(2 * pause, _LONGEST_PAUSE)
                self._io.call(self._io.loop.call_later, pause, *again)
            else:
                self._pinned.pop(number, None)
                self.leave(stored)

    def _full(self, nbytes: int, reason: str, counted: bool) -> StoreFullError:
        held, objects = self.nbytes - nbytes * counted, self.objects - counted
        return StoreFullError(
            f"Cannot store {nbytes:,} more bytes: this process holds {held:,} in {objects:,} "
            f"objects, and {reason}. Drop refs that are no longer needed, or give it more room."
        )

    def _free(self, number: int) -> None:
        with state_lock:
            self._revoked.pop(number, None)
            if (stored := self._stored.pop(number, None)) is not None:
                self._withdraw(number, stored)
