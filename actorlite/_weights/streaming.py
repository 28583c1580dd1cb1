"""Implements `stream`, which gives one version as new tensors, about a bucket at a time."""

import asyncio
import itertools
from collections import deque
from collections.abc import Generator
from typing import Any, Self

from actorlite._core.future import Future, settled, until
from actorlite._core.operation import (
    Awaited,
    Operation,
    Steps,
    blocking,
    nothing,
)
from actorlite._data.descriptors import Chunk, Descriptor
from actorlite._data.destinations import NewTensors, Wanted
from actorlite._data.objects import Objects
from actorlite._errors import (
    TransferError,
)
from actorlite._weights.manifest import Manifest
from actorlite._weights.reader_state import ReaderState
from actorlite_transports.arrays.streams import Streams, current_streams
from actorlite_transports.memory import cuda

_Batches = Generator[list[tuple[str, Any]], None, None]


class WeightStream:
    """Gives one version as (name, tensor), by `for` or `async for`. The tensors are new.

    They are read about a bucket at a time. `version` is None until the first has come.
    """

    def __init__(self, objects: Objects, state: ReaderState, size: int) -> None:
        self._state = state
        self._io = objects.links.io
        self._batches = _batches(objects, state, current_streams(), size)
        self._ready = deque[tuple[str, Any]]()
        self._next: Future[Any] | None = None
        self._closed: Future[Any] | None = None
        self._complete = False

    @property
    def version(self) -> int | None:
        return self._state.version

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
        cuda.select_home()  # a helper may have been the first to use the GPU
        return self._ready.popleft() if self._ready else None

    def close(self) -> Operation[None]:
        """Give up the rest. A publisher that is waiting for this reader fails."""
        if self._closed is None:
            self._state.stop.settle(None)
            self._ready.clear()
            self._closed = self._io.run(_close, self._next, self._batches)
        return Operation("Closing a stream", until([self._closed], lambda _: False), nothing)

    aclose = close

    def __del__(self) -> None:
        if self._closed is None:
            self._state.stop.settle(None)
            self._io.run(_close, self._next, self._batches)

    def _advance(self) -> Future[Any] | None:
        while not self._ready and self._closed is None:
            self._next = self._next or self._state.run(next, self._batches, None)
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


async def _close(running: Future[Any] | None, batches: _Batches) -> None:
    if running is not None:
        await running
    batches.close()  # which does not block, as no copy runs between two batches


class _Chunks(NewTensors):
    """Acts as the destination of each group of chunks in turn, and keeps unfinished tensors."""

    manifest: Manifest
    group: list[Chunk]

    def prepare(self, descriptor: Descriptor) -> Wanted:
        return self.want(self.manifest.layouts, self.group)


def _batches(objects: Objects, state: ReaderState, streams: Streams, size: int) -> _Batches:
    """Yield lists of (name, tensor), each once the publisher has confirmed it."""
    names: dict[int, list[str]] = {}
    named = index = 0
    with state.reading():
        part, engine = state.next_part(), objects.engine
        same_process = state.link.peer == objects.links.me
        destination = _Chunks(objects.reader.devices, same_process, streams, engine.arena)
        while True:
            whole = destination.manifest = state.manifest
            empty = []  # tensors with no bytes, and so with no chunk in any part
            for name, number in whole.names[named:]:
                if number not in names and not whole.layouts[number].nbytes:
                    empty.append((number, 0, 0, 0, 0))
                names.setdefault(number, []).append(name)
            named, groups = len(whole.names), _in_groups([*empty, *whole.parts[index]], size)
            for group in groups:
                destination.group = group
                state.transfer(part, destination).block()
                complete: list[tuple[str, Any]] = []
                for number, start, nbytes, _, _ in group:
                    if start + nbytes == whole.layouts[number].nbytes:
                        complete += zip(
                            names.pop(number),
                            itertools.repeat(destination.tensors.pop(number).tensor),
                        )
                done = group is groups[-1]
                if done and not part.last:
                    state.acknowledge(index + 1)  # so that its bucket is filled again meanwhile
                state.confirm(index + done)
                if done and part.last:
                    state.end(None)
                yield complete
            if part.last:
                return
            part, index = state.next_part(), index + 1


def _in_groups(chunks: list[Chunk], size: int) -> list[list[Chunk]]:
    groups, room = [list[Chunk]()], size
    for chunk in chunks:
        if chunk[2] > room and groups[-1]:
            groups.append([])
            room = size
        groups[-1].append(chunk)
        room -= chunk[2]
    return groups
