"""The one rule for waiting: what every public operation returns."""

import contextlib
import logging
import math
import numbers
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

from actorlite._core import timeline
from actorlite._core.future import Future
from actorlite._core.threads import IoThread

T_co = TypeVar("T_co", covariant=True)

log = logging.getLogger("actorlite")


def check_seconds(name: str, seconds: object) -> None:
    """Seconds, or None. A negative number is a deadline that has already passed."""
    if seconds is None:
        return
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, not {seconds!r}.")
    if math.isnan(seconds):
        raise ValueError(f"{name} must be a number of seconds, not NaN.")


class Operation(Generic[T_co]):
    """Work that has already started. Await it on any loop, or call `result()`."""

    def __init__(
        self, what: object, pending: Future[Any], convert: Callable[[Any], T_co] | None = None
    ) -> None:
        self._what = what  # for messages
        self._pending = pending
        self._convert = convert

    def __await__(self) -> Generator[Any, None, T_co]:
        with self._traced():
            yield from self._pending.__await__()
        return self._finish()

    def result(self, timeout: float | None = None) -> T_co:
        """Block this thread for the value. TimeoutError leaves the work running."""
        check_seconds("timeout", timeout)
        with self._traced():
            done = self._block(timeout)
        if not done:
            raise TimeoutError(f"{self._what} did not finish in {timeout} s; it is still running.")
        return self._finish()

    def __repr__(self) -> str:
        return f"<{self._what}: {'done' if self._pending.done else 'running'}>"

    def _traced(self) -> contextlib.AbstractContextManager[None]:
        return timeline.waiting(self._what, self._pending)

    def _block(self, timeout: float | None) -> bool:
        return self._pending.block(timeout)

    def _finish(self) -> T_co:
        """Runs on the waiter's thread, which is where users' code belongs."""
        value: T_co = self._pending.take()
        return value if self._convert is None else self._convert(value)


class Undoable(Operation[T_co]):
    """Undone if its wait is cancelled, or if it is dropped with its value never taken."""

    _open = False  # nobody has had the outcome, and it has not been undone
    _waited = False

    def __init__(
        self,
        what: str,
        pending: Future[Any],
        convert: Callable[[Any], T_co],
        io: IoThread,
        undo: Callable[[], object],
    ) -> None:
        super().__init__(what, pending, convert)
        self._io = io
        self._undo_job = undo
        self._open = True

    def __await__(self) -> Generator[Any, None, T_co]:
        self._waited = True
        try:
            return (yield from super().__await__())
        finally:
            self._undo()

    def __del__(self) -> None:
        if self._open and not self._waited and not self._io.closed:
            log.warning("%s was undone, because it was dropped and never awaited.", self._what)
        self._undo()

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(f"{name!r} was asked of an operation, not of its value. Await it.")

    def _block(self, timeout: float | None) -> bool:
        self._waited = True
        return super()._block(timeout)

    def _finish(self) -> T_co:
        self._open = False
        return super()._finish()

    def _undo(self) -> None:
        if self._open:
            self._open = False
            self._io.call(self._undo_job)


def nothing(_: object) -> None:
    """The `convert` of an operation that has no value."""
