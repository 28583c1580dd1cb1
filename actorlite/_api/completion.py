"""Implements `al.as_completed`, which gives each of some refs as it finishes."""

import math
import time
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import Any, Generic, Self, TypeVar

from actorlite._core import timeline
from actorlite._core.future import Future
from actorlite._core.operation import Awaited, Steps, blocking
from actorlite._data.reader import Reader
from actorlite._refs.ref import Ref

T = TypeVar("T")


class _Arrivals:
    """Lists positions as their refs finish. A step may be run again, and on any thread."""

    def __init__(self) -> None:
        self.positions = deque[int]()
        self.signal = Future[None]()  # replaced by each wait

    def add(self, position: int) -> None:
        self.positions.append(position)
        self.ring()

    def ring(self) -> None:
        self.signal.offer(None)


class AsCompleted(Generic[T]):
    """Is an iterator for `for` and for `async for`. It lets go of each ref that it has given."""

    def __init__(self, refs: Sequence[Ref[T]], timeout: float | None) -> None:
        self._arrivals = arrivals = _Arrivals()
        self._left = {n: (ref, partial(arrivals.add, n)) for n, ref in enumerate(refs)}
        self._count, self._timeout = len(refs), timeout
        self._deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        self._timer: list[Any] = []  # belongs to the I/O thread
        self._reader: Reader | None = None  # of the runtime that is still running
        for ref, callback in self._left.values():
            if not ref._slot.done:
                self._reader = Reader.of(ref)
                self._reader.table.request(ref)
            ref._slot.subscribe(callback, repeatable=True)
        self._to_self = [ref for ref in refs if Reader.of(ref).self_waits.is_ours(ref)]
        if self._reader is not None and self._deadline < math.inf:
            io = self._reader.links.io
            io.call(_set_timer, io.loop, self._deadline, arrivals, self._timer)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Ref[T]:
        if (ref := self._take() or blocking(self._steps())) is None:
            raise StopIteration
        return ref

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Ref[T]:
        if (ref := self._take() or await Awaited(self._steps())) is None:
            raise StopAsyncIteration
        return ref

    def __del__(self) -> None:
        for ref, callback in self._left.values():
            ref._slot.unsubscribe(callback)
        if self._reader is not None and self._deadline < math.inf:
            self._reader.links.io.call(_cancel_timer, self._timer)

    def _take(self) -> Ref[T] | None:
        while self._arrivals.positions:
            if entry := self._left.pop(self._arrivals.positions.popleft(), None):
                if not self._left:
                    self._arrivals.ring()  # for any other consumer
                return entry[0]
        return None

    def _steps(self) -> Steps[Ref[T] | None]:
        arrivals = self._arrivals
        while self._left:
            assert self._reader is not None
            if arrivals.signal.done:  # or else another consumer may be waiting for it
                arrivals.signal = Future()
            signal, is_due = arrivals.signal, time.monotonic() >= self._deadline
            if is_due:
                self._reader.links.waiter.read_now()
            if (ref := self._take()) or not self._left:
                return ref
            if is_due:
                raise TimeoutError(
                    f"{len(self._left):,} of {self._count:,} refs did not finish in "
                    f"{self._timeout} s; they are still running."
                )
            only_ours = self._to_self if len(self._left) <= len(self._to_self) else ()
            with timeline.waiting("al.as_completed()", signal):
                yield self._reader.replies.wait(signal, only_ours, len(self._left) - 1)
        return None


def _set_timer(loop: Any, deadline: float, arrivals: _Arrivals, timer: list[Any]) -> None:
    """Ring at the deadline. The loop's clock is coarse, so it may take a second try."""
    if (left := deadline - time.monotonic()) > 0:
        timer[:] = [loop.call_later(max(left, 0.001), _set_timer, loop, deadline, arrivals, timer)]
    else:
        arrivals.ring()


def _cancel_timer(timer: list[Any]) -> None:
    while timer:
        timer.pop().cancel()
