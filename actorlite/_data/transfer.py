"""Brings one stored object to a destination, by carrying out a transfer's state machine."""

import threading
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

from actorlite import _errors
from actorlite._core import timeline
from actorlite._core.future import Future
from actorlite._core.threads import IoThread, ThreadPool
from actorlite._core.tracebacks import in_place_of
from actorlite._data import descriptors
from actorlite._data.copier import Copier, Leg, Moved, Step
from actorlite._data.descriptors import Descriptor
from actorlite._data.destinations import Destination, Wanted
from actorlite._data.holds import Holds
from actorlite._data.pins import PeerPins
from actorlite._data.plans import CopyPlan
from actorlite._data.producer import Producer, ReaderCapabilities, lost_with
from actorlite._data.transfer_state import Do, Instruction, NoRouteLeft, State, TransferState
from actorlite._data.views import ViewLease, Views
from actorlite._errors import RouteRefused, TransferError
from actorlite._rpc import messages
from actorlite._rpc.link import Request
from actorlite._rpc.liveness import silence
from actorlite_transports.arrays.libraries import Buffer
from actorlite_transports.errors import Stalled
from actorlite_transports.interface import Transport
from actorlite_transports.memory.arena import Arena
from actorlite_transports.memory.layout import Lane
from actorlite_transports.memory.locks import Span

CANCELLED = TransferError("This read was cancelled. Call al.get() again.")

_Event = Callable[[], list[Instruction]]
_JOBS = Do.PREPARE, Do.PLAN, Do.COPY, Do.DRAIN, Do.SHARE


class Source(NamedTuple):
    """Names what a transfer reads."""

    stored: messages.RefId
    descriptor: bytes  # empty if it has to be asked for
    forced: str | None = None  # the one route to take
    keep: object = None  # keeps the object stored meanwhile, such as a ref
    vouched: bool = False  # the caller has its own way to know that the bytes were good


class Services(Protocol):
    """Lists what a transfer needs of its engine."""

    io: IoThread
    reader: ReaderCapabilities
    transports: Mapping[str, Transport]
    arena: Arena
    background: ThreadPool
    holds: Holds
    views: Views

    def record(self, producer: Producer, moved: Moved, failed: list[RouteRefused]) -> None: ...

    def take_followers(self, leader: "Transfer") -> list["Transfer"]: ...

    def dispatch(self, transfer: "Transfer") -> None: ...

    def on_stalled(self, producer: Producer, error: BaseException) -> None: ...


class Transfer:
    """Feeds events to a `TransferState`, and does what that says.

    `_lock` guards the state. Only actorlite's own threads take it, so Ctrl-C cannot cut a change
    short, and never while they hold `state_lock`. A user's thread only puts the transfer in a
    queue, or asks the I/O thread to cancel it.
    """

    def __init__(
        self, engine: Services, producer: Producer, source: Source, destination: Destination
    ):
        self.landed: Future[None] = Future()  # the tensors are ready on the destination's streams
        self.finished: Future[None] = Future()  # nothing more will be written, even by a GPU
        self.producer_failed = False  # a request was refused, or was never answered
        self.producer = producer
        self.source = source
        self.descriptor = descriptors.decode(source.descriptor) if source.descriptor else None
        self._engine = engine
        self._destination = destination
        self._is_counted = destination.is_counted
        self._state = TransferState()
        self._lock = threading.RLock()
        self._events: deque[_Event] = deque()
        self._job: list[Instruction] = []  # whoever pops it runs it, or reports it as failed
        self._copier = Copier(producer.link.peer, engine.transports, destination, engine.arena)
        self._wanted: Wanted | None = None
        self._legs: list[Leg] = []
        self._plan: CopyPlan | None = None
        self._steps: list[Step] = []
        self._lease = 0  # its id, once it has been asked for
        self._pin: tuple[PeerPins, int] | None = None
        self._exports: list[tuple[int, str]] = []  # (buffer, route)
        self._windows: dict[int, messages.Staged] = {}  # by step
        self._spent: list[int] = []  # windows that the producer may reuse
        self._views: ViewLease | None = None
        self._viewed = Counter[str]()  # bytes that have needed no copy, by route

    def start(self, leads: bool = False, here: bool = False, to_the_end: bool = False) -> None:
        """Begin. With `here`, this thread does the jobs until the producer has to be asked.

        The last job is a wait for the GPU, which it does only if it is told to go `to_the_end`.
        """
        self._post(partial(self._state.start, self.descriptor is not None, leads), here, to_the_end)

    def follow(self) -> None:
        self._post(self._state.follow)

    def stop(self, error: BaseException) -> None:
        self._post(partial(self._state.stop, error))

    def cancel(self) -> Future[None]:
        """Stop it, from any thread. Returns `finished`."""
        if not self.landed.done:
            self._engine.io.call(self.stop, CANCELLED)
        return self.finished

    # Driving the state machine

    def _post(self, event: _Event, here: bool = False, to_the_end: bool = False) -> None:
        """Handle an event. With `here`, this thread goes on to any job that results."""
        queue = self.producer.queue
        while self._handle(event):
            may_wait = to_the_end or not self._state.delivered or queue.can_spare_this_thread
            if not (here and may_wait):
                self._enqueue()
                return
            if (outcome := self._work()) is None:
                return
            event = outcome

    def _handle(self, event: _Event) -> bool:
        """Handle an event and any that follow from it, and return whether there is a new job."""
        with self._lock:
            self._events.append(event)
            if len(self._events) > 1:
                return False
            has_job = False
            while self._events:
                for instruction in self._events[0]():
                    if instruction.do in _JOBS:
                        self._job.append(instruction)
                        has_job = True
                    else:
                        self._carry_out(instruction)
                self._events.popleft()
            return has_job

    def _enqueue(self) -> None:
        # Once it is delivered, only a wait for the GPU is left, which should hold up no other read.
        pool = self._engine.background if self._state.delivered else self.producer.queue
        try:
            pool.enqueue(self._resume)
        except RuntimeError as error:
            if self._state.state is State.DRAINING:
                self._resume()
            else:
                self.stop(error)

    def _resume(self) -> None:
        if (outcome := self._work()) is not None:
            self._post(outcome, here=True)

    def _work(self) -> _Event | None:
        """Run the job, unless it has been recalled, and return the event that ends it."""
        try:
            do, step = self._job.pop()
        except IndexError:
            return None
        try:
            if do is Do.PREPARE:
                return self._prepare()
            if do is Do.PLAN:
                return self._make_steps()
            if do is Do.COPY:
                self._copy(step)
            elif do is Do.DRAIN:
                self._copier.drain()
            else:
                self._share()
        except BaseException as error:  # it may be the user's code that has raised it
            return partial(self._state.job_failed, in_place_of(error), self._copier.queued)
        return partial(self._state.job_done, self._copier.queued)

    def _carry_out(self, instruction: Instruction) -> None:
        do, link = instruction.do, self.producer.link
        if do is Do.DESCRIBE or do is Do.LEASE:
            self._lease = self._lease or link.next_id()
            number, views = self.source.stored[1], self._destination.views
            name, describe = self._engine.reader.name, do is Do.DESCRIBE
            self._ask(
                messages.Lease(
                    link.next_id(), self._lease, number, name, views, describe, self._exports
                )
            )
        elif do is Do.STAGE:
            leg, _, window, *_ = self._steps[instruction.step]
            ranges = [(buffer, offset, nbytes) for buffer, offset, _, nbytes in window]
            spent, self._spent, (route, lands_on, _) = self._spent, [], leg.route
            stage = messages.Stage(link.next_id(), self._lease, spent, route, lands_on, ranges)
            self._ask(stage, instruction.step)
        elif do is Do.VERIFY:
            self._ask(messages.Verify(link.next_id(), self._lease, self.source.stored[1]))
        elif do is Do.PING:
            self._ask(messages.Ping(link.next_id()))
        elif do is Do.RECALL_JOB:
            self._recall_job()
        elif do is Do.RELEASE:
            self._release()
        elif do is Do.DELIVER:
            moved = [*self._copier.moved(self._legs), *self._viewed.items()]
            moved = moved if self._is_counted else []
            self._engine.record(self.producer, moved, self._state.failed_routes)
            self.landed.settle(None)
        elif do is Do.FAIL:
            self._fail()
        else:
            self.finished.settle(None)

    # Requests

    def _ask(self, message: Any, step: int | None = None) -> None:
        request, attempt = self.producer.ask(message), self._state.attempt
        request.subscribe(partial(self._post, partial(self._answered, request, attempt, step)))

    def _answered(self, request: Request[Any], attempt: int, step: int | None) -> list[Instruction]:
        state = self._state
        if request.error is not None:
            self.producer_failed = True
            return state.refused(attempt, request.error)
        answer = request.value
        if attempt != state.attempt:
            return []
        if isinstance(answer, messages.Declined):
            asked = (leg for leg in self._legs if not leg.route.staged)
            legs = asked if step is None else [self._steps[step].leg]
            ways = [leg.way for leg in legs if leg.route.name == answer.route]
            refusal = RouteRefused(answer.route, answer.reason, answer.lasting, ways)
            return state.refused(attempt, refusal)
        if isinstance(answer, messages.Staged):
            assert step is not None
            self._windows[step] = answer
            return state.staged(attempt, step)
        if isinstance(answer, messages.Grant):
            self._copier.handles.update(zip(self._exports, answer.handles, strict=True))
            self.descriptor = self.descriptor or descriptors.decode(answer.descriptor)
        return state.answered(attempt)

    # Jobs

    def _prepare(self) -> _Event:
        (descriptor, wanted), source, copier = self._describe(), self.source, self._copier
        failed = [way for refusal in self._state.failed_routes for way in refusal.ways]
        legs = self._legs = self.producer.legs(descriptor, wanted, source.forced, failed)
        direct = [leg for leg in legs if not leg.route.staged]
        self._exports = [(n, leg.route.name) for leg in direct for n in copier.unmapped(leg)]
        at_hand = len(direct) == len(legs) and not self._exports
        needs_lease = not (at_hand and (source.vouched or (bool(legs) and self._try_pin())))
        return partial(self._state.prepared, needs_lease, descriptor.live)

    def _describe(self) -> tuple[Descriptor, Wanted]:
        assert self.descriptor is not None
        if self._wanted is None:
            self._copier.buffers = self.descriptor.buffers
            self._wanted = self._destination.prepare(self.descriptor)
        return self.descriptor, self._wanted

    def _try_pin(self) -> bool:
        """Try to pin the object, which lets it be read without asking its producer."""
        assert self.descriptor is not None
        link = self.producer.link
        if link.lost or link.exit is not None:
            return False
        pins = self.producer.pins(self.descriptor)  # even for views, as the next may then be direct
        if self._pin is None and pins is not None and not self._destination.views:
            position = pins.choose(number := self.source.stored[1])
            self._pin = (pins, position) if pins.pin(number, position) else None
        return self._pin is not None

    def _make_steps(self) -> _Event:
        if self._plan is None:
            self._viewed.clear()
            self._plan = self._destination.plan(self._view)
        self._steps = self._copier.steps(self._plan, self._legs)
        staged = [step.leg.route.staged for step in self._steps]
        return partial(self._state.planned, staged or [False])

    def _view(
        self, lane: Lane, buffer: int, spans: list[Span]
    ) -> Sequence[tuple[int, object] | None]:
        leg = next(leg for leg in self._legs if leg.lane == lane and buffer in leg.buffers)
        route, engine = leg.route, self._engine
        if not self._copier.is_in_reach(leg):
            return ()
        region, offset = self._copier.region(leg, buffer), self._copier.buffers[buffer].offset
        spans = [(offset + start, offset + stop) for start, stop in spans]
        began = timeline.on and timeline.now()
        places: Sequence[tuple[int, object] | None]
        if self._destination.views:
            self._views = self._views or engine.views.under(self.producer.link, self._lease)
            self._views.keep(region, sum(stop - start for start, stop in spans))
            places = [(region.address + start, self._views) for start, _ in spans]
        else:
            places = engine.holds.take(region, spans)
        found = zip(spans, places, strict=False)
        nbytes = sum(stop - start for (start, stop), place in found if place)
        self._viewed[route.name] += nbytes
        if began and nbytes:
            timeline.add(
                "transfer", route.name, began, bytes=nbytes, source=self.producer.link.peer
            )
        return places

    def _copy(self, number: int) -> None:
        if self._steps:
            staged = self._windows.pop(number) if self._steps[number].window else None
            self._copier.run(self._steps[number], staged)
            self._spent += [] if staged is None else [staged.id]
        link = self.producer.link
        if self._lease and link.send_buffer.closed and link.exit is None:
            # The producer takes a client that has disconnected for gone, and reuses the memory.
            raise lost_with(link.cause or messages.Cause(f"The link to {link.peer} has closed"))
        if number + 1 >= len(self._steps):
            self._destination.finish()

    def _share(self) -> None:
        followers = self._engine.take_followers(self)
        whole = self._destination.whole_tensors() if followers else {}
        for follower in followers:
            follower._clone(self.descriptor, whole)

    def _clone(self, descriptor: Descriptor | None, whole: Mapping[int, Buffer]) -> None:
        """Copy a leader's tensors, on its thread. If they do not serve, start afresh."""
        self._post(self._state.offered)
        if self._state.state is not State.CLONING:
            return
        destination, copier, self.descriptor = self._destination, self._copier, descriptor
        try:
            self._describe()
            if not destination.can_clone(whole):
                self.follow()
                self._engine.io.call(self._engine.dispatch, self)
                return
            copier.clone(destination.plan(lambda *_: ()), destination.chunks(), whole)
            destination.finish()
            copier.drain()
        except BaseException as error:
            self._post(partial(self._state.job_failed, in_place_of(error), copier.queued))
        else:
            self._post(self._state.job_done)

    # Endings

    def _recall_job(self) -> None:
        try:
            self._job.pop()
        except IndexError:
            return
        self._events.append(partial(self._state.job_failed, CANCELLED, self._copier.queued))

    def _release(self) -> None:
        link, self._views, has_views = self.producer.link, None, self._views is not None
        if self._pin is not None:
            self._pin[0].unpin(self._pin[1])
        if self._lease and not has_views:
            link.send(messages.Done(self._lease))
        if link.lost:  # the clean-up for that may have run before we mapped anything
            for transport in self._engine.transports.values():
                self._engine.background.submit(transport.forget, link.peer)
        self._copier.close()
        self.source, self._pin = self.source._replace(keep=None), None
        del self._destination

    def _fail(self) -> None:
        assert self._state.error is not None
        error = self._explain(self._state.error)
        self.landed.fail(error)
        if isinstance(self._state.error, Stalled):
            self._engine.io.call(self._engine.on_stalled, self.producer, error)

    def _explain(self, error: BaseException) -> BaseException:
        link = self.producer.link
        failed = "; ".join(dict.fromkeys(map(str, self._state.failed_routes)))
        if isinstance(error, Stalled | RuntimeError) and link.cause is not None:
            return lost_with(link.cause)
        if isinstance(error, Stalled):
            return silence(link.peer, error.args[0])
        if isinstance(error, NoRouteLeft) and failed and self.source.forced:
            return TransferError(f"This read cannot go by {failed}.")
        if isinstance(error, NoRouteLeft):
            return TransferError(
                f"No route can serve this read: {error}.{f' Tried {failed}.' * bool(failed)} Allow "
                "another route, in transport= or al.start(transports=...)."
            )
        return explained(error)


def explained(error: BaseException) -> BaseException:
    """Return what a reader is to be told of an error in its own process."""
    told: BaseException
    if isinstance(error, ImportError):
        text = f"This value holds tensors, and {error.name} cannot be imported here."
        told = _errors.SerializationError(f"{text} Install it.")
    elif _errors.is_out_of_memory(error):
        told = _errors.StoreFullError(f"The reader has no room for this value: {error}")
    elif isinstance(error, _errors.ActorliteError | ValueError | TypeError | LookupError):
        return error
    else:
        told = TransferError(f"A read failed: {type(error).__name__}: {error}")
    told.__cause__ = error
    return told
