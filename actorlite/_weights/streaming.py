"""`stream`. A helper thread reads each batch, and its waiter only waits."""

import asyncio
from collections import deque
from collections.abc import Generator
from typing import Any, Self

from actorlite._core.future import Future, settled
from actorlite._core.operation import (
    Awaited,
    Operation,
    Steps,
    blocking,
    nothing,
)
from actorlite._core.threads import ThreadPool
from actorlite._data.objects import Objects
from actorlite._errors import (
    TransferError,
)
from actorlite._weights.copier import Copier, reading_version
from actorlite._weights.manifest import Row
from actorlite._weights.reader_state import ReaderState
from actorlite._weights.targets import ByQueue, add_move
from actorlite_transports import routes
from actorlite_transports.arrays import tensors
from actorlite_transports.arrays.libraries import Buffer


class WeightStream:
    """One version as (name, tensor), for `for` or `async for`. The tensors are the reader's own.

    They are read about a bucket at a time. `version` is None until the first has come.
    """

    def __init__(self, objects: Objects, reader_state: ReaderState, size: int, helpers: ThreadPool):
        self._reader_state = reader_state
        self._helpers = helpers
        self._io = objects.links.io
        self._batches = _batches(objects, reader_state, Copier(objects, reader_state), size)
        self._ready = deque[tuple[str, Any]]()
        self._next: Future[Any] | None = None
        self._closed: Future[Any] | None = None
        self._complete = False

    @property
    def version(self) -> int | None:
        return self._reader_state.version

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[str, Any]:
        if (item := blocking(self._next_item())) is None:
            raise StopIteration
        return item

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[str, Any]:
        if (item := await Awaited(self._next_item())) is None:
            raise StopAsyncIteration
        return item

    def _next_item(self) -> Steps[tuple[str, Any] | None]:
        try:
            while (wait := self._advance()) is not None:
                yield wait
        except asyncio.CancelledError:
            self.close()
            raise
        return self._ready.popleft() if self._ready else None

    def close(self) -> Operation[None]:
        """Give up the rest. A publisher that is waiting for this reader fails."""
        if self._closed is None:
            self._reader_state.stop.settle(None)
            self._ready.clear()
            self._closed = self._helpers.run(_close, self._next, self._batches)
        return Operation("Closing a stream", self._closed, nothing)

    aclose = close

    def __del__(self) -> None:
        if self._closed is None:
            self._reader_state.stop.settle(None)
            self._io.call(self._helpers.submit, _close, self._next, self._batches)

    def _advance(self) -> Future[Any] | None:
        while not self._ready and self._closed is None:
            self._next = self._next or self._helpers.run(next, self._batches, None)
            if not self._next.done:
                return self._next
            fetched, self._next = self._next, None
            if fetched.error is not None or fetched.value is None:
                self._closed, self._complete = settled(None), fetched.error is None
                fetched.result()
            else:
                self._ready += fetched.value
                fetched.value.clear()
        if not self._ready and not self._complete:  # or part of a version would pass for the whole
            raise TransferError("This stream was closed, or failed, before its end. Open another.")
        return None


def _close(running: Future[Any] | None, batches: Generator[Any, None, None]) -> None:
    if running is not None:
        running.block()
    batches.close()


def _batches(
    objects: Objects, reader_state: ReaderState, copier: Copier, size: int
) -> Generator[list[tuple[str, Any]], None, None]:
    """Each is confirmed by the publisher before it is handed on."""
    names: dict[int, list[str]] = {}
    landing: dict[int, Buffer] = {}
    named = index = 0

    def allocate(number: int) -> Buffer:
        layout = reader_state.manifest.layouts[number]
        gpu = routes.destination(
            layout, objects.reader.capabilities, reader_state.link.peer == objects.links.me
        )
        return tensors.allocate(
            tensors.moved(layout, gpu), copier.streams, objects.pool.arenas.landing
        )

    with reading_version(reader_state, copier):
        while True:
            part, whole, complete = reader_state.next_part(), reader_state.manifest, []
            for name, number in whole.names[named:]:
                names.setdefault(number, []).append(name)
                if not whole.layouts[number].nbytes:
                    complete.append((name, allocate(number).tensor))
            named, groups = len(whole.names), _in_groups(whole.parts[index], size)
            for rows in groups:
                queues = ByQueue()
                for row in rows:
                    number, start, nbytes, *_ = row
                    buffer = landing[number] = landing.get(number) or allocate(number)
                    add_move(queues, buffer, row)
                    if start + nbytes == buffer.layout.nbytes:
                        complete += ((name, buffer.tensor) for name in names.pop(number))
                        del landing[number]
                    del buffer
                copier.copy(part, queues)
                copier.finish()
                if rows is groups[-1] and not part.last:
                    reader_state.acknowledge(
                        index + 1
                    )  # so that its bucket is filled again meanwhile
                done = rows is groups[-1]
                reader_state.confirm(reader_state.acknowledge(index + done))
                if done and part.last:
                    reader_state.end(None)
                yield complete
            if part.last:
                return
            index += 1


def _in_groups(rows: list[Row], size: int) -> list[list[Row]]:
    groups, room = [list[Row]()], size
    for row in rows:
        if row[2] > room and groups[-1]:
            groups.append([])
            room = size
        groups[-1].append(row)
        room -= row[2]
    return groups
