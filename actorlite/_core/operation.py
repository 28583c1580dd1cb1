"""Defines operations, and the two drivers that let one wait serve `await` and `result()`.

A wait is written once, as a generator of *steps*. It yields each future that it has to wait for,
and returns its value.

When the waiter gives up, the driver raises the reason at the `yield`: a cancellation, a Ctrl-C or
`Expired`. The generator may then yield more futures to clean up, such as the end of a write into
the user's memory. Those are waited for through any further cancellation, and with no time limit.
"""

import asyncio
import logging
import math
import numbers
import time
from collections.abc import Callable, Generator
from typing import TYPE_CHECKING, Any, Generic, NoReturn, Protocol, TypeVar

from actorlite._core import timeline
from actorlite._core.future import Future
from actorlite._core.threads import IoThread
from actorlite._errors import Unsendable

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

log = logging.getLogger("actorlite")


def check_seconds(name: str, seconds: object) -> None:
    """Refuse anything but a number or None. A negative number is a deadline that has passed."""
    if seconds is None:
        return
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, not {seconds!r}.")
    if math.isnan(seconds):
        raise ValueError(f"{name} must be a number of seconds, not NaN.")


class Waitable(Protocol):
    """A step can wait for a `Future`, or for anything else that has these two methods."""

    def __await__(self) -> Generator[Any, None, None]: ...

    def block(self, timeout: float | None = None) -> bool: ...


class Checkpoint:
    """Waits for nothing, but lets an event loop run its other work."""

    def __await__(self) -> Generator[Any, None, None]:
        yield

    def block(self, timeout: float | None = None) -> bool:
        return True


Steps = Generator[Waitable, None, T]

# The waiter has gone for good. After `Expired` or a Ctrl-C, it may still come back.
ABANDONED = asyncio.CancelledError, GeneratorExit


class Expired(BaseException):
    """The driver raises this in a wait that has timed out, and turns it into a TimeoutError."""


def awaiting(steps: Steps[T]) -> Generator[Any, None, T]:
    """Drive a wait on the running event loop."""
    value: T
    try:
        try:
            while True:
                yield from next(steps).__await__()
        except StopIteration as end:
            value = end.value
            return value
        except (asyncio.CancelledError, Exception) as reason:
            waitable = steps.throw(reason)  # here, as a frame that kept it would make a cycle
        while True:
            try:
                yield from waitable.__await__()
            except asyncio.CancelledError:
                continue
            waitable = next(steps)
    except StopIteration as end:
        value = end.value
        return value
    except BaseException:
        steps.close()
        raise


def blocking(steps: Steps[T], timeout: float | None = None, what: object = None) -> T:
    """Drive a wait on this thread. `what` names the work, for the TimeoutError."""
    value: T
    deadline = None
    if timeout is not None:
        check_seconds("timeout", timeout)
        deadline = time.monotonic() + timeout
    try:
        try:
            while True:
                if not next(steps).block(deadline and deadline - time.monotonic()):
                    raise Expired
        except StopIteration as end:
            value = end.value
            return value
        except BaseException as reason:
            waitable = steps.throw(reason)
        while True:
            waitable.block()
            waitable = next(steps)
    except StopIteration as end:
        value = end.value
        return value
    except Expired:
        raise TimeoutError(f"{what} did not finish in {timeout} s; it is still running.") from None


class Awaited(Generic[T]):
    """Lets a coroutine `await` a generator of steps."""

    __slots__ = ("_steps",)

    def __init__(self, steps: Steps[T]) -> None:
        self._steps = steps

    def __await__(self) -> Generator[Any, None, T]:
        return awaiting(self._steps)


class NoFuture:
    """Explains why `asyncio.wait` and `concurrent.futures.wait` do not take one of these."""

    __slots__ = ()

    def _refuse(self) -> NoReturn:
        raise AttributeError(
            f"{self!r} is not a future. To wait for refs, use al.wait() or al.as_completed(). To "
            "make a future of one, use asyncio.ensure_future(ref) or ref.future()."
        )

    if not TYPE_CHECKING:
        add_done_callback = done = _condition = property(_refuse)


class Operation(NoFuture, Generic[T_co]):
    """An operation is work that has already started. Await it on any loop, or call `result()`."""

    def __init__(
        self, what: object, future: Future[Any], convert: Callable[[Any], T_co] | None = None
    ) -> None:
        self._what = what  # for messages
        self._future = future
        self._convert = convert

    def __await__(self) -> Generator[Any, None, T_co]:
        return awaiting(self._steps())

    def result(self, timeout: float | None = None) -> T_co:
        """Block this thread for the value. TimeoutError leaves the work running."""
        return blocking(self._steps(), timeout, self._what)

    def __repr__(self) -> str:
        return f"<{self._what}: {'done' if self._future.done else 'running'}>"

    def __reduce__(self) -> NoReturn:
        raise Unsendable(
            "An operation, such as al.get() or al.spawn() returns, cannot be sent. Await it, or "
            "call .result(), and pass its value. For a ref's value pass the ref itself, or "
            "ref[key] for one item of it."
        )

    def _steps(self) -> Steps[T_co]:
        """Wait for the work. This runs on the waiter's thread, where users' code belongs."""
        with timeline.waiting(self._what, self._future):
            yield self._future
        value: T_co = self._future.result()
        return value if self._convert is None else self._convert(value)


def stopping(what: str, steps: Steps[T], stop: Callable[[], Future[Any]]) -> Steps[T]:
    """Wrap a wait for work that writes to the user's memory, so that giving up stops the work.

    `stop` returns a future that is settled after the last write. The wait ends only then.
    """
    try:
        return (yield from steps)
    except GeneratorExit:
        raise
    except BaseException as reason:
        yield stop()
        if isinstance(reason, Expired):
            raise TimeoutError(f"{what} did not finish in time, and was stopped.") from None
        raise


class Undoable(Operation[T_co]):
    """This operation is undone if its wait is cancelled, or if it is dropped unawaited."""

    _open = False  # nobody has had the outcome, and it has not been undone
    _waited = False

    def __init__(
        self,
        what: str,
        future: Future[Any],
        convert: Callable[[Any], T_co],
        io: IoThread,
        undo: Callable[[], object],
    ) -> None:
        super().__init__(what, future, convert)
        self._io = io
        self._undo_job = undo
        self._open = True

    def __del__(self) -> None:
        if self._open and not self._waited and not self._io.closed:
            log.warning("%s was undone, because it was dropped and never awaited.", self._what)
        self._undo()

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> NoReturn:
            raise AttributeError(f"{name!r} was asked of an operation, not of its value. Await it.")

    def _steps(self) -> Steps[T_co]:
        self._waited = True
        try:
            with timeline.waiting(self._what, self._future):
                yield self._future
        except ABANDONED:
            self._undo()
            raise
        self._open = False
        return (yield from super()._steps())

    def _undo(self) -> None:
        if self._open:
            self._open = False
            self._io.call(self._undo_job)


def nothing(_: object) -> None:
    """Discard the answer, for an operation that has no value."""
