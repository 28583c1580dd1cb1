"""The waiter's half of a read: waits for the tensors to land, then unpickles the value."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Generator
from typing import TYPE_CHECKING, Any, TypeVar

from actorlite import _errors
from actorlite._objects import failures, outline
from actorlite._objects.landing import Landing, Order
from actorlite._objects.pickling import Sideband
from actorlite._objects.refs import Ref
from actorlite._wire import timeline
from actorlite._wire.operation import Operation
from actorlite_transports import routes, tensors
from actorlite_transports.libraries import Flat

if TYPE_CHECKING:
    from actorlite._objects.reader import Reader

T = TypeVar("T")


class Read(Operation[T]):
    """One reader's copy of a ref's value. It goes on in the background until it is dropped."""

    def __init__(self, reader: Reader, ref: Ref[T], order: Order) -> None:
        self._landing = Landing(reader, ref, order)
        self.landed = self._landing.landed
        self.order = order
        super().__init__(ref, self.landed)
        self._reader = reader
        self._ref = ref
        self._value: list[T] = []
        self._landing.start()

    def __del__(self) -> None:
        if not self.landed.done:
            self._landing.abandon()

    def __await__(self) -> Generator[Any, None, T]:
        self._reader.self_waits.check_await(self._ref)
        try:
            return (yield from super().__await__())
        except asyncio.CancelledError:
            if self.order.into is not None and self._landing.abandon():
                yield from self._landing.stopped.await_stubbornly()
            raise

    def let_go(self) -> None:
        """Of the ref, until `take_up`. Once it has landed, it then keeps no ref alive."""
        self._what = "a ref"
        del self._ref

    def take_up(self, ref: Ref[T]) -> None:
        self._what = self._ref = ref

    @property
    def failed(self) -> bool:
        return self._ref._cell.failure is not None or self.landed.failure is not None

    def _traced(self) -> contextlib.AbstractContextManager[None]:
        return timeline.waiting(self._ref._cell.call or "a ref", self.landed)

    def _block(self, timeout: float | None) -> bool:
        done = False
        try:
            done = self._reader.self_waits.block(self.landed, [self._ref], 0, timeout)
        finally:
            if not done and self.order.into is not None and self._landing.abandon():
                self._landing.stopped.block()
        if not done and self.order.into is not None:
            raise TimeoutError(
                f"Reading {self._ref!r} did not finish in {timeout} s, and was stopped."
            )
        return done

    def _finish(self) -> T:
        cell = self._ref._cell
        if cell.failure is not None:
            cell.mark_seen()
            raise failures.revive(cell.failure, self._rebuild_exception())
        if not self._value:
            self._value.append(self._rebuild())
        return self._value[0]

    def _rebuild(self) -> Any:
        self.landed.take()
        if (filling := self._landing.filling) is not None:
            filling.finish(self.order.streams)
            return self.order.into
        value = self._unpack()
        return value if self.order.select is None else outline.pick(value, self.order.select)

    def _rebuild_exception(self) -> object:
        try:
            return self._ref._cell.value and self._unpack()
        except _errors.ActorliteError:
            return None

    def _unpack(self) -> Any:
        packed = self._ref._cell.value
        assert packed is not None
        place = None if self.order.wish.device is None else self._place
        return self._reader.unpack(packed, Sideband(packed.refs, self.landed.take(), place))

    def _place(self, flat: Flat) -> Any:
        gpu = routes.destination(flat.layout, self.order.wish, same_process=False)
        return tensors.place(flat, gpu, self.order.streams)
