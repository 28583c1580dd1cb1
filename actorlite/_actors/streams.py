"""The reader's side of a call to a generator."""

import threading
from collections import deque
from typing import Any, Generic, NoReturn, Self, TypeVar

from actorlite._errors import CallCancelledError, Unsendable
from actorlite._objects.objects import Objects
from actorlite._objects.refs import Cell, Packed, Ref
from actorlite._wire.link import Link
from actorlite._wire.messages import Credit, Item
from actorlite._wire.operation import Operation, nothing
from actorlite._wire.pending import Pending, settled

T_co = TypeVar("T_co", covariant=True)

WINDOW = 64  # items that a generator may be ahead of its reader,
WINDOW_BYTES = 64 << 20  # and bytes of tensors, past which it makes no further item


class Feed(Cell):
    """The items that have come. Its own outcome is the generator's end."""

    __slots__ = ("items", "signal", "link")

    def __init__(self, call: str) -> None:
        super().__init__(call)
        self.items = deque[tuple[Packed, Pending[None] | None]]()  # and see `RefTable.accept`
        self.signal: Pending[None] = settled(None)  # the reader replaces it before it waits
        self.link: Link | None = None

    def _notify(self) -> None:
        super()._notify()
        self.signal.settle(None)


def on_item(objects: Objects, link: Link, item: Item) -> None:
    arrival = objects.table.accept(link.peer, item.value)  # its refs count even if it is dropped
    if type(feed := link.requests.get(item.call)) is Feed:
        feed.link = link
        feed.items.append(arrival)
        if not feed.signal.done:
            feed.signal.settle(None)


class Stream(Generic[T_co]):
    """The items of an actor's generator, for `async for` or `for`, by one reader at a time.

    The generator is closed by `aclose()`, by leaving a `with` block, by cancelling the reader, and
    by dropping the stream.
    """

    __slots__ = ("_ref", "_feed", "_taken", "_closed", "_cut", "__weakref__")

    def __init__(self, ref: Ref[Any]) -> None:
        assert isinstance(ref._cell, Feed)
        self._ref = ref
        self._feed = ref._cell
        self._taken = 0  # since the last credit
        self._closed: Pending[Any] | None = None
        self._cut = False  # it was cancelled, so its end must not pass for the generator's own

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T_co:
        try:
            while (wait := self._next_wait()) is not None:
                self._ref._objects.self_waits.check_await(self._ref)
                await wait
            if (packed := self._take()) is None:
                if self._has_failed():
                    await self._ref
                raise StopAsyncIteration
            objects = self._ref._objects
            if packed.stored is None:
                return self._pay(objects.reader.unpack(packed), WINDOW // 2)
            return self._pay(await objects.ref_to(packed), 1)
        except BaseException as error:
            self._close(cut=not isinstance(error, Exception))
            raise

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T_co:
        try:
            while (wait := self._next_wait()) is not None:
                self._ref._objects.self_waits.block(wait, [self._ref], 0, None)
            if (packed := self._take()) is None:
                if self._has_failed():
                    self._ref.result()
                raise StopIteration
            objects = self._ref._objects
            if packed.stored is None:
                return self._pay(objects.reader.unpack(packed), WINDOW // 2)
            return self._pay(objects.ref_to(packed).result(), 1)
        except BaseException as error:
            self._close(cut=not isinstance(error, Exception))
            raise

    def aclose(self) -> Operation[None]:
        """Close it now. The wait ends when the generator's `finally` has run."""
        waits = self._ref._objects.self_waits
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
        if self._closed is None and not self._feed.done:
            objects = self._ref._objects
            objects.links.io.call(objects.table.cancel, self._ref._id, self._feed)

    def __repr__(self) -> str:
        return f"<Stream from {self._feed.call}()>"

    def __await__(self) -> NoReturn:
        raise TypeError(f"{self._feed.call}() is a generator. Read it with `async for`, or `for`.")

    def __reduce__(self) -> NoReturn:
        raise Unsendable(
            "A Stream is read by the process that opened it. Send the handle, and call the "
            "generator from there."
        )

    def _next_wait(self) -> Pending[None] | None:
        feed = self._feed
        if not feed.items:
            self._ref._objects.table.request(self._ref)
            if feed.signal.done:
                feed.signal = Pending()
            ended = feed.done or self._closed is not None  # read first: items come before the end
            if not feed.items:
                return None if ended else feed.signal
        admitted = feed.items[0][1]
        return None if admitted is None or admitted.done else admitted

    def _take(self) -> Packed | None:
        items = self._feed.items
        return items.popleft()[0] if items and self._closed is None else None

    def _has_failed(self) -> bool:
        if self._cut:
            raise CallCancelledError(
                f"The stream from {self._feed.call}() was cancelled before its end, by al.cancel() "
                "or with the task that was reading it. Call the generator again."
            )
        return self._closed is None and self._feed.failure is not None

    def _pay(self, item: Any, every: int) -> T_co:
        feed, self._taken = self._feed, self._taken + 1
        if self._taken >= every and feed.link is not None and not feed.done:
            feed.link.send(Credit(self._ref._id[1], self._taken))
            self._taken = 0
        taken: T_co = item
        return taken

    def _close(self, cut: bool = False) -> Pending[Any]:
        if self._closed is None:
            self._cut = cut
            self._feed.mark_seen()
            self._closed = settled(None)  # before a reader is woken, which then sees the end
            self._closed = self._ref._objects.table.cancel(self._ref._id, self._feed)
            self._feed.items.clear()
        return self._closed
