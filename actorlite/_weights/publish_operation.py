"""What `publish` returns: it drives a publisher's steps, on the thread that they need."""

import collections
import time
from collections.abc import Generator, Iterator
from typing import Any

from actorlite._core.failure import Failure
from actorlite._core.future import Future
from actorlite._core.operation import Operation
from actorlite._core.threads import ThreadPool
from actorlite._weights.publisher import Steps
from actorlite._weights.version import Version

_ABANDONED = Failure("TransferError", "Its publish() was cancelled, or dropped.")


class PublishOperation(Operation[int]):
    """`lazy` is the user's iterator. It is advanced only by whoever waits, and always to its end:
    other ranks may be waiting in its collectives.
    """

    def __init__(
        self, version: Version, steps: Steps, lazy: Iterator[Any] | None, helpers: ThreadPool
    ) -> None:
        super().__init__("publish()", version.outcome)
        self._version = version
        self._lazy = lazy
        self._waited = False
        self._steps = _Stepper(version, steps)
        if lazy is None and self._steps.advance() is not None:  # a snapshot is taken by now
            helpers.submit(self._steps.run)

    def __await__(self) -> Generator[Any, None, int]:
        try:
            while self._lazy is not None and (wait := self._steps.advance()) is not None:
                yield from wait.__await__()
            self._drain()
            return (yield from super().__await__())
        except BaseException as error:
            if self._lazy is not None or self._version.readers is not None:
                self._version.fail(_ABANDONED)  # the caller may now change its tensors
            if not isinstance(error, GeneratorExit):
                self._drain()
            raise

    def __del__(self) -> None:
        if self._lazy is not None or (self._waited and self._version.readers is not None):
            self._version.fail(_ABANDONED)

    def _block(self, timeout: float | None) -> bool:
        self._waited = True  # so if it is dropped unfinished, its caller has given up
        try:
            return self._drive(timeout)
        except KeyboardInterrupt:
            self._version.fail(_ABANDONED)
            raise

    def _drive(self, timeout: float | None) -> bool:
        deadline = None if timeout is None else time.monotonic() + timeout
        try:
            while self._lazy is not None and (wait := self._steps.advance()) is not None:
                if not wait.block(deadline and deadline - time.monotonic()):
                    return False
        except Exception:
            self._drain()
            raise
        self._drain()
        return super()._block(deadline and deadline - time.monotonic())

    def _drain(self) -> None:
        lazy, self._lazy = self._lazy, None
        if lazy is not None:
            self._steps.close()
            collections.deque(lazy, maxlen=0)


class Draining(Operation[None]):
    """`publish(send=False)`."""

    def __init__(self, lazy: Iterator[Any]) -> None:
        super().__init__("publish()", Future())
        self._pending.settle(None)
        self._lazy = lazy

    def _finish(self) -> None:
        collections.deque(self._lazy, maxlen=0)


class _Stepper:
    def __init__(self, version: Version, steps: Steps) -> None:
        self.close = steps.close
        self._version = version
        self._steps = steps
        self._wait: Future[Any] | None = None

    def advance(self) -> Future[Any] | None:
        """Go on until there is something to wait for, or nothing left to do."""
        try:
            while not self._version.outcome.done:
                if self._wait is not None and not self._wait.done:
                    return self._wait
                if (wait := next(self._steps, None)) is None:
                    break
                self._wait = wait
        except BaseException as error:
            self._version.fail(Failure.of(error))
            raise
        return None

    def run(self) -> None:
        try:
            while (wait := self.advance()) is not None:
                wait.block()
        except Exception:
            pass  # it is the version's failure
        finally:
            self.close()
