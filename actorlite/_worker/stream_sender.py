"""Advances an actor's generator, and sends its items, while the reader has room."""

import asyncio
import math
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from functools import partial
from time import monotonic
from typing import Any

from actorlite._core.future import Future, settled
from actorlite._data.objects import Objects
from actorlite._rpc.messages import Item
from actorlite._worker.job import Job

TURN = 0.001  # seconds that calls may hold the loop in a row, before its other work gets a turn
WINDOW_BYTES = 64 << 20  # of unread tensors, past which a generator makes no further item

_WINDOWS = 4  # that a `store_limit` has room for, at least
_END = object()

RunStep = Callable[[Callable[[], Any]], Awaitable[Any]]  # on another thread


class StreamSender:
    """Sends one stream from the actor's loop. Only `credit` runs on the I/O thread."""

    def __init__(self, objects: Objects, job: Job, where: str, ahead: int) -> None:
        self._objects = objects
        self._job = job
        self._where = where
        self._ahead = ahead
        self._window = min(WINDOW_BYTES, (objects.settings.store_limit or math.inf) / _WINDOWS)
        self._sent = 0
        self._taken = 0
        self._turn_ends = monotonic() + TURN
        self._stored = deque[tuple[int, int]]()  # (number, bytes) of the unread items with tensors
        self._stored_bytes = 0
        self._signal: Future[None] = settled(None)
        job.credit = self.credit

    def credit(self, items: int) -> None:
        self._taken += items
        if not self._signal.done:
            self._signal.settle(None)

    async def run(self, source: Any, run_step: RunStep | None) -> None:
        """Send every item. However this ends, the generator's `finally` has run by then."""
        if isinstance(source, AsyncIterator):
            try:
                async for item in source:
                    box, item = [item], None
                    self._send(box)
                    # One that never awaits would otherwise keep the loop from every other call.
                    if monotonic() > self._turn_ends or self._is_full() or self._job.cancelled:
                        await self._pause()
            finally:
                if hasattr(source, "aclose"):
                    await source.aclose()
        elif isinstance(source, Iterator):
            step = partial(self._advance, source)
            try:
                while step() if run_step is None else await run_step(step):
                    await self._pause()
            finally:
                if close := getattr(source, "close", None):
                    close() if run_step is None else await run_step(close)
        else:
            raise TypeError(
                f"{self._where} is a generator, but a decorator has made it return a "
                f"{type(source).__name__}. Call it from another method or function."
            )

    def _advance(self, source: Iterator[Any]) -> bool:
        if has_item := (box := [next(source, _END)])[0] is not _END:
            self._send(box)
        return has_item

    def _send(self, box: list[Any]) -> int:
        """Send the one item in `box`, and take it out. Return the size of its pickle."""
        job, objects, nbytes = self._job, self._objects, 0
        if not job.cancelled:
            packed = objects.pack_result(
                box, lambda: (f"yield from {self._where}", [("item", item) for item in box])
            )
            payload = objects.table.export(packed, job.link.peer)
            job.link.send(Item(job.call.id, payload), self._sent - self._taken)
            self._sent += 1
            if packed.nbytes:
                self._stored.append((self._sent, packed.nbytes))
                self._stored_bytes += packed.nbytes
            nbytes = len(packed.pickle)
        box.clear()
        return nbytes

    def _is_full(self) -> bool:
        stored, taken = self._stored, self._taken
        while stored and stored[0][0] <= taken:
            self._stored_bytes -= stored.popleft()[1]
        return self._sent - taken >= self._ahead or self._stored_bytes >= self._window

    async def _pause(self) -> None:
        if not self._is_full():
            await asyncio.sleep(0)
        elif len(self._objects.self_waits.calls) == 1:  # nothing more is coming to merge them with
            self._job.link.send_buffer.flush()
        while not self._job.cancelled and self._is_full():
            self._signal = Future()
            if self._is_full():
                with self._objects.self_waits.lending_cpus():
                    await self._signal
        self._turn_ends = monotonic() + TURN
        if self._job.cancelled:  # we may be first to see it, or the generator has swallowed it
            self._job.task = None  # a second cancellation would interrupt its `finally`
            raise asyncio.CancelledError
