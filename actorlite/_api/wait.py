"""Implements `al.wait`, which says which of some refs have finished."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from actorlite._core import timeline
from actorlite._core.future import Future
from actorlite._core.operation import (
    Operation,
    Steps,
)
from actorlite._data.reader import Reader
from actorlite._refs.ref import Ref

T = TypeVar("T")
Split = tuple[list[Ref[T]], list[Ref[T]]]


class _Tally:
    """Counts finished refs. Each of its steps may be run again, and on any thread."""

    def __init__(self, reader: Reader, refs: Sequence[Ref[Any]], count: int) -> None:
        self.outcome: Future[Split[Any]] = Future()
        self._io = reader.links.io
        self._refs = refs
        self._count = count
        self._finished: set[int] = set()  # by position, so that a ref given twice counts twice
        self._timer: Any = None  # belongs to the I/O thread
        self._watches: Sequence[tuple[Future[Any], Callable[[], object]]] = []

    def start(self, timeout: float | None) -> None:
        is_due = timeout is not None and timeout <= 0
        if is_due or sum(ref._slot.done for ref in self._refs) >= self._count:
            self.end()
            return
        watches = [(ref._slot, partial(self._on_finished, n)) for n, ref in enumerate(self._refs)]
        self._watches = watches
        for slot, callback in watches:
            slot.subscribe(callback, repeatable=True)
        if self.outcome.done:
            _unsubscribe(watches)  # it ended while we were still subscribing
        elif timeout is not None:
            self._io.call(self._set_timer, timeout)

    def abandon(self) -> None:
        self._io.call(self.end)

    def end(self) -> None:
        done: list[Ref[Any]] = []
        pending: list[Ref[Any]] = []
        for ref in self._refs:
            (done if ref._slot.done else pending).append(ref)
        self.outcome.offer((done, pending))
        _unsubscribe(self._watches)
        self._refs, self._watches = (), []
        if self._timer is not None:
            self._io.call(self._timer.cancel)

    def _on_finished(self, position: int) -> None:
        self._finished.add(position)
        if len(self._finished) >= self._count:
            self.end()

    def _set_timer(self, timeout: float) -> None:
        self._timer = self._io.loop.call_later(timeout, self.end)
        if self.outcome.done:
            self._timer.cancel()


def _unsubscribe(watches: Sequence[tuple[Future[Any], Callable[[], object]]]) -> None:
    for slot, callback in watches:
        slot.unsubscribe(callback)


class Wait(Operation[Split[T]]):
    def __init__(self, refs: Sequence[Ref[T]], count: int, timeout: float | None) -> None:
        # A ref of an earlier runtime is finished, but that runtime can no longer keep time.
        reader = Reader.of(next((ref for ref in refs if not ref._slot.done), refs[0]))
        self._tally = _Tally(reader, refs, count)
        super().__init__("al.wait()", self._tally.outcome)
        self._replies = reader.replies
        self._refs = refs
        self._spare = len(refs) - count if timeout is None else len(refs)
        for ref in refs:
            Reader.of(ref).table.request(ref)
        reader.links.waiter.read_now()
        self._tally.start(timeout)

    def __del__(self) -> None:
        if not self._future.done:
            self._tally.abandon()

    def _steps(self) -> Steps[Split[T]]:
        with timeline.waiting(self._what, self._future):
            yield self._replies.wait(self._future, self._refs, self._spare)
        return self._tally.outcome.value
