"""`stream`. A helper thread reads each batch, and its waiter only waits."""

import asyncio
from collections import deque
from collections.abc import Generator
from typing import Any, Self

from actorlite._errors import TransferError
from actorlite._objects.objects import Objects
from actorlite._weights.attendance import Attendance
from actorlite._weights.copier import Copier, attending
from actorlite._weights.manifest import Row
from actorlite._weights.targets import ByQueue, add_move
from actorlite._wire.operation import Operation, nothing
from actorlite._wire.pending import Pending, settled
from actorlite._wire.threads import Helpers
from actorlite_transports import routes, tensors
from actorlite_transports.libraries import Flat


class WeightStream:
    """One version as (name, tensor), for `for` or `async for`. The tensors are the reader's own.

    They are read about a bucket at a time. `version` is None until the first has come.
    """

    def __init__(self, objects: Objects, attendance: Attendance, size: int, helpers: Helpers):
        self._attendance = attendance
        self._helpers = helpers
        self._io = objects.links.io
        self._batches = _batches(objects, attendance, Copier(objects, attendance), size)
        self._ready = deque[tuple[str, Any]]()
        self._next: Pending[Any] | None = None
        self._closed: Pending[Any] | None = None
        self._complete = False

    @property
    def version(self) -> int | None:
        return self._attendance.version

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> tuple[str, Any]:
        while (wait := self._advance()) is not None:
            wait.block()
        if not self._ready:
            raise StopIteration
        return self._ready.popleft()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[str, Any]:
        try:
            while (wait := self._advance()) is not None:
                await wait
        except asyncio.CancelledError:
            self.close()
            raise
        if not self._ready:
            raise StopAsyncIteration
        return self._ready.popleft()

    def close(self) -> Operation[None]:
        """Give up the rest. A publisher that is waiting for this reader fails."""
        if self._closed is None:
            self._attendance.stop.settle(None)
            self._ready.clear()
            self._closed = self._helpers.run(_close, self._next, self._batches)
        return Operation("Closing a stream", self._closed, nothing)

    aclose = close

    def __del__(self) -> None:
        if self._closed is None:
            self._attendance.stop.settle(None)
            self._io.call(self._helpers.submit, _close, self._next, self._batches)

    def _advance(self) -> Pending[Any] | None:
        while not self._ready and self._closed is None:
            self._next = self._next or self._helpers.run(next, self._batches, None)
            if not self._next.done:
                return self._next
            fetched, self._next = self._next, None
            if fetched.failure is not None or fetched.value is None:
                self._closed, self._complete = settled(None), fetched.failure is None
                fetched.take()
            else:
                self._ready += fetched.value
                fetched.value.clear()
        if not self._ready and not self._complete:  # or part of a version would pass for the whole
            raise TransferError("This stream was closed, or failed, before its end. Open another.")
        return None


def _close(running: Pending[Any] | None, batches: Generator[Any, None, None]) -> None:
    if running is not None:
        running.block()
    batches.close()


def _batches(
    objects: Objects, attendance: Attendance, copier: Copier, size: int
) -> Generator[list[tuple[str, Any]], None, None]:
    """Each is confirmed by the publisher before it is handed on."""
    names: dict[int, list[str]] = {}
    landing: dict[int, Flat] = {}
    named = index = 0

    def allocate(number: int) -> Flat:
        layout = attendance.manifest.layouts[number]
        gpu = routes.destination(
            layout, objects.reader.wish, attendance.link.peer == objects.links.me
        )
        return tensors.allocate(
            tensors.moved(layout, gpu), copier.streams, objects.pool.arenas.landing
        )

    with attending(attendance, copier):
        while True:
            part, whole, complete = attendance.next_part(), attendance.manifest, []
            for name, number in whole.names[named:]:
                names.setdefault(number, []).append(name)
                if not whole.layouts[number].nbytes:
                    complete.append((name, allocate(number).tensor))
            named, groups = len(whole.names), _in_groups(whole.parts[index], size)
            for rows in groups:
                queues = ByQueue()
                for row in rows:
                    number, start, nbytes, *_ = row
                    flat = landing[number] = landing.get(number) or allocate(number)
                    add_move(queues, flat, row)
                    if start + nbytes == flat.layout.nbytes:
                        complete += ((name, flat.tensor) for name in names.pop(number))
                        del landing[number]
                    del flat
                copier.copy(part, queues)
                copier.finish()
                if rows is groups[-1] and not part.last:
                    attendance.took(index + 1)  # so that its bucket is filled again meanwhile
                done = rows is groups[-1]
                attendance.confirm(attendance.took(index + done))
                if done and part.last:
                    attendance.end(None)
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
