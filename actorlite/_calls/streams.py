"""Reads the items of a call to a generator."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any, Generic, NoReturn, Self, TypeVar

from actorlite._core.future import Future, settled
from actorlite._core.operation import (
    Awaited,
    Operation,
    Steps,
    blocking,
    nothing,
)
from actorlite._data.objects import Objects
from actorlite._errors import (
    CallCancelledError,
    MethodRaised,
    Unsendable,
)
from actorlite._refs.ref import Packed, Ref, ResultSlot
from actorlite._refs.table import Arrival
from actorlite._rpc.buffers import ReceiveBuffer
from actorlite._rpc.link import Link
from actorlite._rpc.messages import Credit, Item

T_co = TypeVar("T_co", covariant=True)

END = object()


class StreamBuffer(ResultSlot):
    """Holds the items that have come. Its own outcome is the generator's end."""

    number = 0  # of its call, if that is not its ref's

    def __init__(self, call: str, ahead: int) -> None:
        super().__init__(call)
        self.credit_every = max(ahead // 2, 1)  # items
        self.items = deque[Arrival]()
        self.signal: Future[None] = settled(None)  # the reader replaces it before it waits
        self.link: Link | None = None

    def notify(self) -> None:
        super().notify()
        self.signal.settle(None)


def on_item(objects: Objects, link: Link, item: Item) -> None:
    arrival = objects.table.accept(link.peer, item.value)  # its refs count even if it is dropped
    if isinstance(buffer := link.requests.get(item.call), StreamBuffer):
        buffer.link = link
        buffer.items.append(arrival)
        if not buffer.signal.done:
            buffer.signal.settle(None)


def take_item(settled: list[Future[Any]], link: Link, item: Item, received: ReceiveBuffer) -> bool:
    """Do as `on_item` does on a waiting thread, for an item with no refs; see _rpc/poller.py."""
    buffer = link.requests.get(item.call)
    if not isinstance(buffer, StreamBuffer) or not isinstance(item.value, bytes):
        return False
    packed = Packed(item.value)
    if not received.consume():
        return False
    buffer.link, signal = link, buffer.signal
    buffer.items += ((packed, None),)
    if not signal.done:
        signal.value, signal.done = None, True
        settled += (signal,)
    return True


class Stream(Generic[T_co]):
    """Gives the items of an actor's generator to one reader, by `async for` or `for`.

    The generator is closed by `aclose()`, by leaving a `with` block, by cancelling the reader, and
    by dropping the stream.
    """

    __slots__ = (
        "_objects",
        "_ref",
        "_buffer",
        "_taken",
        "_closed",
        "_cut",
        "_on_drop",
        "__weakref__",
    )

    def __init__(self, objects: Objects, ref: Ref[Any]) -> None:
        self._objects = objects
        assert isinstance(ref._slot, StreamBuffer)
        self._ref = ref
        self._buffer = ref._slot
        self._taken = 0  # since the last credit
        self._closed: Future[Any] | None = None
        self._cut = ""  # why it was cut short, so that its end does not pass for the generator's
        self._on_drop: Callable[[], None] | None = None  # is called in place of cancelling it

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T_co:
        item: T_co = await Awaited(self._next())
        if item is END:
            raise StopAsyncIteration
        return item

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T_co:
        item: T_co = blocking(self._next())
        if item is END:
            raise StopIteration
        return item

    def aclose(self) -> Operation[None]:
        """Close it now. The wait ends when the generator's `finally` has run."""
        waits = self._objects.self_waits
        ours = self._ref._id in waits.calls and threading.get_ident() == waits.thread
        closed = self._close()
        return Operation("Closing a stream", settled(None) if ours else closed, nothing)

    close = aclose

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *_: object) -> None:
        closing = self.aclose()
        if kind is None or issubclass(kind, Exception):  # a cancelled task is not kept waiting
            await closing

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._close()

    def __del__(self) -> None:
        if self._on_drop is not None:
            self._on_drop()
        elif self._closed is None and not self._buffer.done:
            objects = self._objects
            objects.links.io.call(objects.table.cancel, self._ref._id, self._buffer)

    def __repr__(self) -> str:
        return f"<Stream from {self._buffer.call}()>"

    def __await__(self) -> NoReturn:
        raise TypeError(
            f"{self._buffer.call}() is a generator. Read it with `async for`, or `for`."
        )

    def __reduce__(self) -> NoReturn:
        raise Unsendable(
            "A Stream is read by the process that opened it. Send the handle, and call the "
            "generator from there."
        )

    def _next(self) -> Steps[Any]:
        """Wait for the next item, or give `END`. No failure lets an item go missing unnoticed."""
        objects, buffer = self._objects, self._buffer
        try:
            while (wait := self._next_wait()) is not None:
                yield objects.reader.replies.wait(wait, (self._ref,))
            if not buffer.items or self._closed is not None:
                return (yield from self._end())
            packed = buffer.items.popleft()[0]
            if packed.stored is None:
                return self._pay(objects.reader.unpack(packed), buffer.credit_every)
            return self._pay((yield from objects.reader.resolve(objects.ref_to(packed))), 1)
        except BaseException as error:
            self._close(cut=f"as reading it raised {type(error).__name__}")
            raise

    def _end(self) -> Steps[object]:
        if self._cut:
            raise CallCancelledError(
                f"The stream from {self._buffer.call}() was closed before its end, {self._cut}. "
                "Call the generator again."
            )
        if self._closed is None and self._buffer.error is not None:
            if isinstance(self._buffer.error, MethodRaised):
                self._close()  # a generator that has raised is at its end, as in Python
            yield from self._objects.reader.resolve(self._ref)
        return END

    def _next_wait(self) -> Future[None] | None:
        buffer = self._buffer
        if not buffer.items:
            self._objects.table.request(self._ref)
            if buffer.signal.done:
                buffer.signal = Future()
            ended = buffer.done or self._closed is not None  # read first: items come before it
            if not buffer.items:
                return None if ended else buffer.signal
        admitted = buffer.items[0][1]
        return None if admitted is None or admitted.done else admitted

    def _skip(self) -> bool:
        """Drop the next item unread, if it has come."""
        if has_item := bool(self._buffer.items):
            is_stored = self._buffer.items.popleft()[0].stored is not None
            self._pay(None, 1 if is_stored else self._buffer.credit_every)
        return has_item

    def _pay(self, item: Any, every: int) -> T_co:
        buffer, self._taken = self._buffer, self._taken + 1
        if self._taken >= every and buffer.link is not None and not buffer.done:
            buffer.link.send(Credit(buffer.number or self._ref._id[1], self._taken))
            self._taken = 0
        taken: T_co = item
        return taken

    def _close(self, cut: str = "") -> Future[Any]:
        if self._closed is None:
            self._cut = cut
            self._buffer.mark_seen()
            self._closed = settled(None)  # before a reader is woken, which then sees the end
            self._closed = self._objects.table.cancel(self._ref._id, self._buffer)
            self._buffer.items.clear()
        return self._closed
