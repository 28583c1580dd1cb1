"""Waits for the replies to calls, and takes them on the waiting thread."""

from collections.abc import Generator, Sequence
from functools import partial
from typing import Any

import msgspec

from actorlite._core.future import Future
from actorlite._core.operation import Waitable
from actorlite._refs.ref import Packed, Ref, ResultSlot
from actorlite._refs.self_waits import SelfWaits
from actorlite._refs.table import RefTable
from actorlite._rpc.buffers import ReceiveBuffer
from actorlite._rpc.dispatch import LinkTable
from actorlite._rpc.link import Link
from actorlite._rpc.messages import Result
from actorlite._rpc.waiting import Waiter


class Replies:
    def __init__(self, links: LinkTable, table: RefTable) -> None:
        self.kind = _Wait
        self._table = table
        self._self_waits = table.self_waits
        self._waiter = links.waiter
        self._settled = links.poller.settled
        links.poller.takers[Result] = self._take

    def wait(self, future: Future[Any], refs: Sequence[Ref[Any]], spare: int = 0) -> Waitable:
        """Return what to wait on for `future`, which needs all but `spare` of `refs` to finish."""
        return self.kind(self._self_waits, self._waiter, future, refs, spare)

    def sleep(self, future: Future[Any], refs: Sequence[Ref[Any]]) -> Waitable:
        """Return the same for a future that our own threads settle, so that it reads nothing."""
        return self.kind(self._self_waits, None, future, refs, 0)

    def _take(self, link: Link, result: Result, buffer: ReceiveBuffer) -> bool:
        """Take a value that has no refs in it, save the one that keeps its tensors stored."""
        number, value, requests = result.id, result.value, link.requests
        slot: Any = requests.get(number)
        if slot is None or value is None or result.failure is not None:
            return False
        is_stream = type(slot) is not ResultSlot
        if isinstance(value, bytes):
            packed = Packed(value)
            taken = buffer.consume()
        else:
            packed = Packed(value.pickle, (), value.stored, None, value.descriptor)
            taken = self._table.accept_storage(link.peer, value, packed, buffer.consume)
        if taken and number in requests:  # or else another thread has just cancelled it
            del requests[number]
            slot.value, slot.done = packed, True
            if slot.callbacks or is_stream:
                self._settled += (slot,)
            if (race := slot.race) is not None:
                race.left -= 1
                if not race.left:
                    race.done = True
                    if race.callbacks:
                        self._settled += (race,)
            slot.lent = None
        return taken


class _Wait(msgspec.Struct):
    """Stands in front of a future, and raises if the wait for it could never end."""

    self_waits: SelfWaits
    waiter: Waiter | None
    future: Future[Any]
    refs: Sequence[Ref[Any]]
    spare: int

    def __await__(self) -> Generator[Any, None, None]:
        if self.self_waits.threads and self.self_waits.needs_watching(self.refs):
            return self.self_waits.watch(self.future, self.refs, self.spare).__await__()
        if self.self_waits.task is not None:
            self.self_waits.check_await(self.refs, self.spare)
        return self.future.__await__() if self.waiter is None else self.waiter.wait(self.future)

    def block(self, timeout: float | None = None) -> bool:
        future, waiter = self.future, self.waiter
        if self.self_waits.thread is None or future.done:
            return future.block(timeout) if waiter is None else waiter.block(future, timeout)
        block = future.block if waiter is None else partial(waiter.block, future)
        return self.self_waits.block(block, timeout, self.refs, self.spare)


class NotedWait(_Wait):
    """Also reports its beginning and its end to `SelfWaits.on_wait`."""

    def __await__(self) -> Generator[Any, None, None]:
        with self.self_waits.lending_cpus():
            yield from super().__await__()

    def block(self, timeout: float | None = None) -> bool:
        with self.self_waits.lending_cpus():
            return super().block(timeout)
