"""Queues the copies of a read between GPUs on the actor's thread that has asked for it.

A transfer passes from thread to thread, and each pass takes as long as a GPU needs for a few
hundred MiB. This covers what a direct read does not, which is `al.get` and live tensors. It keeps
rules 2 to 4 of `transfer_state.py`, and leaves anything unusual to a transfer.
"""

import os
from collections.abc import Callable
from functools import partial

from actorlite._core import timeline
from actorlite._core.future import Future
from actorlite._core.tracebacks import in_place_of
from actorlite._data import descriptors, mapped
from actorlite._data.descriptors import Descriptor
from actorlite._data.destinations import Destination
from actorlite._data.engine import TransferEngine
from actorlite._data.mapped import MappedObject
from actorlite._data.plans import CopyPlan
from actorlite._data.queued_reads import LARGEST_QUEUED, end_after
from actorlite._data.transfer import CANCELLED, Source, explained
from actorlite._rpc.link import Request
from actorlite._rpc.messages import Ok, Verify
from actorlite._rpc.waiting import SPIN_SECONDS
from actorlite_transports.arrays import tensors
from actorlite_transports.memory import cuda
from actorlite_transports.memory.batch import FEWEST_FOR_A_KERNEL, Move
from actorlite_transports.memory.driver import CudaError
from actorlite_transports.memory.layout import Lane


def start(
    engine: TransferEngine, source: Source, destination: Destination, is_idle: bool
) -> "EagerRead | None":
    """Begin a read, or return None if it takes a transfer, which can use the same destination.

    A thread that `is_idle` waits a moment for the two GPUs, and for the producer's answer.
    """
    if not source.descriptor or destination.views or not mapped.can_pin(engine, source.stored):
        return None
    descriptor = descriptors.decode(source.descriptor)
    if not descriptor.buffers or descriptor.buffers[0].gpu is None:
        return None
    layouts = descriptors.decode_table(descriptor.tensors).layouts
    if len(layouts) >= FEWEST_FOR_A_KERNEL:
        return None
    read = EagerRead(engine, is_idle, sum(layout.nbytes for layout in layouts))
    return read if read.begin(source, descriptor, destination) else None


def _moves(found: MappedObject, plan: CopyPlan, lane: Lane) -> list[Move] | None:
    """Return a plan's copies, if it has nothing but runs of bytes."""
    moves = []
    for buffer, copies in plan.copies.get(lane, {}).items():
        region, start = found.buffers[buffer]
        for copy in copies:
            if copy.rows > 1:
                return None
            moves.append((copy.target, region.address + start + copy.source, copy.nbytes))
    return None if any(plan.detours.get(lane, {}).values()) else moves


class EagerRead:
    """Follows one read's copies to their end. It has the futures of a `Transfer`."""

    def __init__(self, engine: TransferEngine, is_idle: bool, nbytes: int) -> None:
        self.landed: Future[None] = Future()
        self.finished: Future[None] = Future()
        self._engine = engine
        self._is_idle = is_idle
        self._nbytes = nbytes  # of the whole object, and then of its copies
        self._route = ""
        self._unpin: Callable[[], None] = lambda: None
        self._stream: tuple[str, int] | None = None  # that may have copies of ours: (GPU, handle)
        self._unended = [True]  # whoever pops it settles `landed`

    def begin(self, source: Source, descriptor: Descriptor, destination: Destination) -> bool:
        """Queue the copies or fail the read, or else return False with nothing written."""
        found = None
        try:
            lanes = list(destination.prepare(descriptor))
            if len(lanes) != 1 or (gpu := lanes[0].gpu) is None:
                return False
            if destination.only_queues(may_allocate=self._nbytes <= LARGEST_QUEUED):
                found = mapped.find(self._engine, source.stored, descriptor, gpu, source.forced)
            if found is None or (fence := self._queue(found, lanes[0], destination)) is None:
                return False
            self._follow(found, fence, descriptor.live, keep=(found, destination))
        except BaseException as error:  # a signal handler may have raised it, at any step
            abandon = self._abandon, explained(in_place_of(error)), (found, destination)
            self._engine.io.call(self._engine.background.submit, *abandon)
            if not isinstance(error, Exception):
                raise
        return True

    def cancel(self) -> Future[None]:
        """Have it fail once its copies have run, as those cannot be taken back."""
        self._engine.io.call(self.finished.subscribe, partial(self._end, CANCELLED))
        return self.finished

    def _queue(
        self, found: MappedObject, lane: Lane, destination: Destination
    ) -> cuda.Fence | None:
        assert lane.gpu is not None
        position, began = found.pins.choose(found.number), timeline.on and timeline.now()
        self._unpin = partial(found.pins.unpin, position)
        if not found.pin(position, self._nbytes, self._is_idle):
            return None
        if (moves := _moves(found, destination.plan(lambda *_: ()), lane)) is None:
            self._unpin()
            return None
        self._stream = lane.gpu, tensors.stream_handle(lane, destination.streams)
        cuda.enqueue_copies(*self._stream, moves)
        self._route, self._nbytes = found.route, sum(move[2] for move in moves)
        if began:
            found.trace(began, self._nbytes)
        return cuda.Fence(*self._stream)

    def _follow(self, found: MappedObject, fence: cuda.Fence, live: bool, keep: object) -> None:
        engine = self._engine
        if not live:
            engine.in_background(end_after, fence, self._finish_snapshot, keep)
            self._land(None)
        elif self._is_idle and engine.copy_credit.allows():
            engine.copy_credit.record(self._verify_here(found, fence, keep))
        else:
            engine.in_background(self._verify_after, found, fence, keep)

    def _finish_snapshot(self) -> None:
        self._unpin()
        self.finished.settle(None)

    def _verify_here(self, found: MappedObject, fence: cuda.Fence, keep: object) -> bool:
        """See a live read to its end if that takes only a moment, and return whether it did."""
        if not fence.passes_by(cuda.deadline_for(self._nbytes), os.sched_yield):
            self._engine.in_background(self._verify_after, found, fence, keep)
            return False
        request = _ask(found)
        self.finished.settle(None)
        is_answered = self._engine.waiter.block(request, SPIN_SECONDS)
        request.subscribe(lambda: self._end(request.error))
        return is_answered

    def _verify_after(self, found: MappedObject, fence: cuda.Fence, keep: object) -> None:
        try:
            fence.wait()
        except CudaError as error:
            self._end(explained(in_place_of(error)))
        else:
            request = _ask(found)
            request.subscribe(lambda: self._end(request.error))
        self.finished.settle(None)

    def _abandon(self, error: BaseException, keep: object) -> None:
        if self._stream is not None:
            mapped.outlast_copies(*self._stream)
        self._end(error)
        self.finished.settle(None)

    def _end(self, error: BaseException | None) -> None:
        self._unpin()
        self._land(error)

    def _land(self, error: BaseException | None) -> None:
        try:
            self._unended.pop()
        except IndexError:
            return
        if error is None:
            self._engine.count(((self._route, self._nbytes),))
            self.landed.settle(None)
        else:
            self.landed.fail(error)


def _ask(found: MappedObject) -> Request[Ok]:
    """Ask the producer whether the object has changed."""
    return found.producer.ask(Verify(found.producer.link.next_id(), 0, found.number))
