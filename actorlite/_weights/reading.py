"""`pull` and `stream`: each runs on a helper thread, and its waiter only waits."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Generator, Iterator
from typing import Any, Self

from actorlite._errors import ActorliteError, StoreFullError, TransferError
from actorlite._objects.objects import Objects
from actorlite._weights import manifest
from actorlite._weights.attendance import Attendance
from actorlite._weights.fetching import Fetcher
from actorlite._weights.manifest import Named, Row
from actorlite._weights.targets import ByQueue, TargetPlan, add_move
from actorlite._wire.link import Request
from actorlite._wire.messages import Part
from actorlite._wire.operation import Operation, nothing
from actorlite._wire.pending import Pending, settled
from actorlite._wire.threads import Helpers
from actorlite_transports import cuda, routes, tensors
from actorlite_transports.libraries import Flat


class _Copier:
    """Queues copies on the streams that were current when the read was asked for."""

    def __init__(self, objects: Objects, attendance: Attendance) -> None:
        self.streams = cuda.current_streams()
        self._attendance = attendance
        self._fetcher = Fetcher(objects.reader, attendance.known, lambda: not attendance.stop.done)
        self._queued: list[object] = []
        self._used: set[tuple[str, int]] = set()

    def copy(self, part: Part, queues: ByQueue) -> None:
        for like, copies in queues.values():
            stream = tensors.stream_handle(like, self.streams)
            if like.gpu is not None:
                self._used.add((like.gpu, stream))
            stored = self._attendance.link.peer, part.stored
            self._queued.append(self._fetcher.copy(stored, copies, stream))

    def mark(self) -> tuple[list[cuda.Fence], list[object]]:
        """Fences after what has been queued, and what to keep until they are passed."""
        queued, used, self._queued, self._used = self._queued, self._used, [], set()
        return [cuda.Fence(*queue) for queue in used], queued

    def finish(self) -> None:
        _pass(self.mark())


def _pass(mark: tuple[list[cuda.Fence], list[object]]) -> None:
    for fence in mark[0]:
        fence.wait()
    mark[1].clear()


@contextlib.contextmanager
def _attending(attendance: Attendance, copier: _Copier) -> Iterator[None]:
    """After an error no copy is still running, and the publisher knows why."""
    try:
        yield
    except BaseException as error:
        with contextlib.suppress(Exception):
            copier.finish()
        attendance.end(str(error) or "it was closed.")
        if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
            raise StoreFullError(f"The reader has no room for these weights: {error}") from None
        if isinstance(error, ActorliteError | ValueError | TimeoutError | GeneratorExit):
            raise
        raise TransferError(f"A read of weights failed: {type(error).__name__}: {error}") from None
    attendance.end(None)


class Pull(Operation[int]):
    """If its wait is cancelled, or times out, the wait ends only once the writes have."""

    def __init__(self, objects: Objects, attendance: Attendance, named: Named, helpers: Helpers):
        known = attendance.known
        plan, known.plan = known.plan, None  # ours alone, until we give it back
        if plan is None or not named.fits(plan.fingerprint):
            plan = TargetPlan(named)
        self._stop = attendance.stop
        job = _Filling(attendance, _Copier(objects, attendance), named, plan, helpers)
        super().__init__("pull()", helpers.run(job.run))

    def __await__(self) -> Generator[Any, None, int]:
        try:
            return (yield from super().__await__())
        except asyncio.CancelledError:
            self._stop.settle(None)
            while not self._pending.done:
                with contextlib.suppress(asyncio.CancelledError):
                    yield from self._pending.__await__()
            raise

    def _block(self, timeout: float | None) -> bool:
        done = False
        try:
            done = super()._block(timeout)
        finally:
            if not done:
                self._stop.settle(None)
                self._pending.block()
        if not done:
            raise TimeoutError(f"pull() did not finish in {timeout} s, and was stopped.")
        return True


class _Filling:
    def __init__(
        self,
        attendance: Attendance,
        copier: _Copier,
        named: Named,
        plan: TargetPlan,
        helpers: Helpers,
    ) -> None:
        self._attendance = attendance
        self._copier = copier
        self._named = named
        self._plan = plan
        self._helpers = helpers
        self._detours: dict[int, Flat] = {}
        self._passed: Pending[Any] = settled(None)

    def run(self) -> int:
        attendance, index, last = self._attendance, 0, False
        with _attending(attendance, self._copier):
            try:
                while not last:
                    part = attendance.next_part()
                    self._write(part, index)
                    index, last, mark = index + 1, part.last, self._copier.mark()
                    if last or not mark[0]:
                        answer = self._confirm(self._passed, mark, index)
                    else:  # the next part's copies can queue up behind these meanwhile
                        self._passed = self._helpers.run(self._confirm, self._passed, mark, index)
                attendance.confirm(answer)
            finally:
                self._passed.block()
                del self._named
        attendance.known.plan = self._plan
        assert attendance.version is not None
        return attendance.version

    def _write(self, part: Part, index: int) -> None:
        attendance, named, copier = self._attendance, self._named, self._copier
        stale = self._plan.manifest is not None and self._plan.manifest is not attendance.manifest
        if stale:
            self._plan = TargetPlan(named)
        self._plan.match(attendance.manifest, attendance.whole or part.last, untouched=not index)
        queues, awkward = self._plan.part(index)
        try:
            copier.copy(part, queues)
        finally:
            if not index:
                named.mark_changed()
        for position, row in awkward:  # one at a time, so the extra memory is one tensor's
            target = manifest.describe("", named.tensors[position])
            if position not in self._detours:
                self._detours[position] = tensors.allocate(target.layout, copier.streams)
            add_move(queues := ByQueue(), self._detours[position], row)
            copier.copy(part, queues)
            if row[1] + row[2] == target.layout.nbytes:
                tensors.assign(target, self._detours.pop(position).tensor, copier.streams)

    def _confirm(
        self, earlier: Pending[Any], mark: tuple[list[cuda.Fence], list[object]], parts: int
    ) -> Request[Any]:
        _pass(mark)
        earlier.block()
        earlier.take()
        return self._attendance.took(parts)


class WeightStream:
    """One version as (name, tensor), for `for` or `async for`. The tensors are the reader's own.

    They are read about a bucket at a time. `version` is None until the first has come.
    """

    def __init__(self, objects: Objects, attendance: Attendance, size: int, helpers: Helpers):
        self._attendance = attendance
        self._helpers = helpers
        self._io = objects.links.io
        self._batches = _batches(objects, attendance, _Copier(objects, attendance), size)
        self._ready = deque[tuple[str, Any]]()
        self._next: Pending[Any] | None = None
        self._closed: Pending[Any] | None = None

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
                self._closed = settled(None)
                fetched.take()
            else:
                self._ready += fetched.value
                fetched.value.clear()
        return None


def _close(running: Pending[Any] | None, batches: Generator[Any, None, None]) -> None:
    if running is not None:
        running.block()
    batches.close()


def _batches(
    objects: Objects, attendance: Attendance, copier: _Copier, size: int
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

    with _attending(attendance, copier):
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
