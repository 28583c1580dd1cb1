"""Defines what `publish` returns, which drives the packing on the thread that it needs."""

import collections
from collections.abc import Iterator
from typing import Any

from actorlite._core.future import Future, settled
from actorlite._core.operation import (
    Expired,
    Operation,
    Steps,
)
from actorlite._core.threads import ThreadPool
from actorlite._errors import (
    TransferError,
)
from actorlite._weights.publisher import Packing, Publisher
from actorlite._weights.version import Version

_ABANDONED = TransferError("Its publish() was cancelled, or dropped.")


class PublishOperation(Operation[int]):
    """Waits for one publish. `lazy` is the user's iterator, if the source is one.

    Only whoever waits advances that, and always to its end, since other ranks may be waiting in its
    collectives. If it `is_eager`, that is done here instead.
    """

    def __init__(
        self,
        publisher: Publisher,
        version: Version,
        packing: Packing,
        lazy: Iterator[Any] | None,
        is_eager: bool,
        helpers: ThreadPool,
    ) -> None:
        super().__init__("publish()", version.outcome)
        self._publisher = publisher
        self._version = version
        self._lazy = lazy
        self._waited = False
        self._packer = _Packer(version, packing)
        if lazy is not None and is_eager:
            try:
                self._packer.advance()
            except KeyboardInterrupt:
                self._lazy = None
                raise
            finally:
                self._drain()
        elif lazy is None and self._packer.advance() is not None:  # a snapshot is taken by now
            helpers.submit(self._packer.run)

    def _steps(self) -> Steps[int]:
        self._waited = True  # so if it is dropped unfinished, its caller has given up
        try:
            while self._lazy is not None and (wait := self._packer.advance()) is not None:
                yield wait
            self._drain()
            return (yield from super()._steps())
        except Expired:
            raise
        except BaseException as error:
            self._give_up()
            if not isinstance(error, GeneratorExit | KeyboardInterrupt):
                self._drain()
            raise

    def __del__(self) -> None:
        if self._lazy is not None or self._waited:
            self._give_up()

    def _give_up(self) -> None:
        if self._lazy is not None:
            self._version.fail(_ABANDONED)
        elif not self._version.outcome.done:
            self._publisher.abandon(self._version, _ABANDONED)  # its tensors may now change

    def _drain(self) -> None:
        lazy, self._lazy = self._lazy, None
        if lazy is not None:
            self._packer.close()
            _drain(lazy)


class _Packer:
    def __init__(self, version: Version, packing: Packing) -> None:
        self.close = packing.close
        self._version = version
        self._packing = packing
        self._wait: Future[Any] | None = None

    def advance(self) -> Future[Any] | None:
        """Go on until there is something to wait for, or nothing left to do."""
        try:
            while not self._version.outcome.done:
                if self._wait is not None and not self._wait.done:
                    return self._wait
                if (wait := next(self._packing, None)) is None:
                    break
                self._wait = wait
        except BaseException as error:
            self._version.fail(error)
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


def draining(lazy: Iterator[Any], is_eager: bool) -> Operation[None]:
    """Return the operation of `publish(send=False)`, whose waiter runs the source to its end."""
    if is_eager:
        _drain(lazy)
    return Operation("publish()", settled(lazy), _drain)


def _drain(lazy: Iterator[Any]) -> None:
    collections.deque(lazy, maxlen=0)
