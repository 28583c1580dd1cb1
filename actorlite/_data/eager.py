"""Queues the copies of a read between GPUs on the actor's thread that has asked for it.

A transfer passes from thread to thread, and each pass takes as long as a GPU needs for a few
hundred MiB. This covers what a direct read does not, which is `al.get` and live tensors. It keeps
rules 2 to 4 of `transfer_state.py`, and leaves anything unusual to a transfer.
"""

import os
from functools import partial

from actorlite._core import timeline
from actorlite._core.future import Future
from actorlite._data import descriptors, mapped
from actorlite._data.destinations import Destination
from actorlite._data.engine import TransferEngine
from actorlite._data.mapped import MappedObject
from actorlite._data.plans import CopyPlan
from actorlite._data.queued_reads import LARGEST_QUEUED, end_after, give_up
from actorlite._data.transfer import CANCELLED, Source, explained
from actorlite._rpc.link import Request
from actorlite._rpc.messages import Ok, Verify
from actorlite._rpc.waiting import SPIN_SECONDS
from actorlite_transports.arrays import tensors
from actorlite_transports.memory import cuda
from actorlite_transports.memory.batch import FEWEST_FOR_A_KERNEL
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
    nbytes = sum(layout.nbytes for layout in layouts)
    try:
        [lane] = destination.prepare(descriptor)
        if lane.gpu is None or not destination.only_queues(nbytes <= LARGEST_QUEUED):
            return None
        found = mapped.find(engine, source.stored, descriptor, lane.gpu, source.forced)
        if found is None or (moves := _moves(found, destination.plan(lambda *_: ()), lane)) is None:
            return None
    except Exception:  # a transfer will meet it too, and explain it
        return None
    read = EagerRead(found, is_idle)
    return read if read.run(lane, destination, moves, descriptor.live) else None


def _moves(found: MappedObject, plan: CopyPlan, lane: Lane) -> list[tuple[int, int, int]] | None:
    """Return each (target, source, nbytes), if the plan has nothing but runs of bytes."""
    moves = []
    for buffer, copies in plan.copies[lane].items():
        region, start = found.buffers[buffer]
        for copy in copies:
            if copy.rows > 1:
                return None
            moves.append((copy.target, region.address + start + copy.source, copy.nbytes))
    return None if any(plan.detours.get(lane, {}).values()) else moves


class EagerRead:
    """Follows one read's copies to their end. It has the futures of a `Transfer`."""

    def __init__(self, found: MappedObject, is_idle: bool) -> None:
        self.landed: Future[None] = Future()
        self.finished: Future[None] = Future()
        self._found = found
        self._is_idle = is_idle
        self._position = found.pins.choose(found.number)
        self._unended = [True]  # whoever pops it settles `landed`
        self._nbytes = 0

    def run(
        self, lane: Lane, destination: Destination, moves: list[tuple[int, int, int]], live: bool
    ) -> bool:
        """Queue the copies, or return False if the object cannot be pinned."""
        assert lane.gpu is not None
        found, engine, began = self._found, self._found.engine, timeline.on and timeline.now()
        nbytes = self._nbytes = sum(move[2] for move in moves)
        stream, keep = tensors.stream_handle(lane, destination.streams), (found, destination)
        try:
            if not found.pin(self._position, nbytes, self._is_idle):
                return False
            cuda.enqueue_copies(lane.gpu, stream, moves)
            fence = cuda.Fence(lane.gpu, stream)
            if began:
                peer = found.producer.link.peer
                timeline.add("transfer", found.route, began, bytes=nbytes, source=peer)
            if not live:
                engine.in_background(end_after, fence, self._finish_snapshot, keep)
                self._land(None)
            elif self._is_idle and engine.copy_credit.allows():
                engine.copy_credit.record(self._verify_here(fence, keep))
            else:
                engine.in_background(self._verify_after, fence, keep)
            return True
        except BaseException:  # as when a signal handler raises, at any step
            abandon = give_up, found.pins, self._position, lane.gpu, stream, keep
            engine.io.call(engine.background.submit, *abandon)
            raise

    def cancel(self) -> Future[None]:
        """Have it fail once its copies have run, as those cannot be taken back."""
        self._found.engine.io.call(self.finished.subscribe, partial(self._end, CANCELLED))
        return self.finished

    def _finish_snapshot(self) -> None:
        self._found.pins.unpin(self._position)
        self.finished.settle(None)

    def _verify_here(self, fence: cuda.Fence, keep: object) -> bool:
        """See a live read to its end if that takes only a moment, and return whether it did."""
        engine = self._found.engine
        if not fence.passes_by(cuda.deadline_for(self._nbytes), os.sched_yield):
            engine.in_background(self._verify_after, fence, keep)
            return False
        request = self._ask()
        self.finished.settle(None)
        try:
            return engine.waiter.block(request, SPIN_SECONDS)
        finally:
            self._end_with(request)

    def _verify_after(self, fence: cuda.Fence, keep: object) -> None:
        try:
            fence.wait()
        except Exception as error:
            self._end(explained(error))
        else:
            self._end_with(self._ask())
        self.finished.settle(None)

    def _ask(self) -> Request[Ok]:
        producer = self._found.producer
        return producer.ask(Verify(producer.link.next_id(), 0, self._found.number))

    def _end_with(self, request: Request[Ok]) -> None:
        request.subscribe(lambda: self._end(request.error))

    def _end(self, error: BaseException | None) -> None:
        self._found.pins.unpin(self._position)
        self._land(error)

    def _land(self, error: BaseException | None) -> None:
        try:
            self._unended.pop()
        except IndexError:
            return
        if error is None:
            self._found.engine.count(((self._found.route, self._nbytes),))
            self.landed.settle(None)
        else:
            self.landed.fail(error)
