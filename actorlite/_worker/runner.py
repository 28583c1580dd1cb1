"""Runs the user's code for each call that may start, and answers it."""

import asyncio
import contextvars
import inspect
import logging
import os
import traceback
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from time import monotonic
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import TYPE_CHECKING, Any, TypeVar

from actorlite._calls.process import Process
from actorlite._data.objects import pickle_scalars
from actorlite._errors import CallTimeoutError, SerializationError
from actorlite._refs.ref import Packed
from actorlite._rpc.link import Link
from actorlite._rpc.messages import Boot, Failure, Result, Target
from actorlite._serialize import exceptions
from actorlite._worker import batching, mistakes
from actorlite._worker.call_timeouts import CallTimeouts
from actorlite._worker.context import group_call
from actorlite._worker.job import Job
from actorlite._worker.stream_sender import TURN, RunStep, StreamSender

if TYPE_CHECKING:
    from actorlite._worker.lockstep import Lockstep

T = TypeVar("T")
_Outcome = tuple[Packed | None, Failure | None] | None  # None for a call that was cancelled

_GENERATORS = frozenset({GeneratorType, AsyncGeneratorType})
_METHOD = Target.METHOD  # an enum's attributes are slow to look up

log = logging.getLogger("actorlite")


class Runner:
    """Runs calls on the actor's loop: plain methods at once, and async ones as tasks."""

    has_threads = False

    def __init__(
        self,
        process: Process,
        boot: Boot,
        lockstep: "Lockstep | None",
        spawn: Callable[[Coroutine[Any, Any, None]], None],
        on_finished: Callable[[Job], None],
    ) -> None:
        self.instance: Any = None
        self.serial = boot.max_concurrency == 1  # one call at a time
        self.abandoned = False  # the runtime is ending: start nothing, and answer nothing
        self.is_free = False  # __init__ has ended, and no job is waiting here for the loop's turn
        self.failures = 0  # calls that have raised, so far
        self.timeouts: CallTimeouts | None = None
        self._objects = process.objects
        self._unanswered = process.objects.self_waits.calls
        self._store = process.objects.store
        self._queued = process.objects.engine.queued
        self._name, self._stream_ahead = boot.assignment.name, boot.stream_ahead
        self._lockstep = lockstep
        self._spawn = spawn
        self._on_finished = on_finished
        self._loop = asyncio.get_running_loop()
        self._poller = process.links.poller
        self._reader = process.links.waiter.reader_of(self._loop)
        self._quick: set[str] = set()  # the methods whose last call took less than a turn
        self._quick_and_plain: set[str] = set()
        self._async_methods: dict[str, bool] = {}
        self._batched: dict[str, batching.BatchedMethod] = {}
        self._context = contextvars.copy_context()
        self._starts = deque[Job]()
        self._urgent = deque[Job]()
        self._unbegun = 0  # tasks that have not taken their first step
        self._held = 0.0  # by plain methods, since the loop last had a turn
        self._stays_awake = False
        self._last_name = ""
        self._answered: set[Link] = set()  # links that may still be merging our answers

    def open(self, instance: object) -> None:
        """Begin to run calls, each from the context variables that __init__ has left."""
        self.instance, self._context = instance, contextvars.copy_context()
        self.is_free = True

    def stay_awake(self) -> None:
        """Expect the next call after a slow one too, and for longer."""
        self._stays_awake = True
        self._reader.stay_awake(lambda: not self._unanswered)

    def is_async(self, job: Job) -> bool:
        call = job.call
        if call.streams or call.target is not _METHOD:
            return call.streams or call.target is Target.ASYNC_FUNCTION
        known = self._async_methods.get(call.name)
        if known is None:
            member = inspect.getattr_static(self.instance, call.name, None)
            known = inspect.iscoroutinefunction(getattr(member, "__func__", member))
            self._async_methods[call.name] = known
            if batched := batching.batched_method(member):
                self._batched[call.name] = batched
        return known

    async def run_plain(self, work: Callable[[], T]) -> T:
        """Run some of the user's code that is no call, wherever plain methods run."""
        return work()

    async def read_early(self, job: Job) -> None:
        """Read a plain call's arguments where it will run, if that is not the loop."""

    def close(self) -> None:
        """Let any threads end, once they have run what they have."""

    def _step_runner(self, job: Job) -> RunStep | None:
        """Return what is to run the steps of a plain generator, if the loop is not."""
        return None

    def is_quick(self, job: Job) -> bool:
        """Return whether it is for a plain method whose last call took less than a turn."""
        return job.call.name in self._quick_and_plain and job.call.target is _METHOD

    def run_now(self, job: Job) -> bool:
        """Begin a job that needs no task. Call it outside any task, and if `is_free`."""
        call = job.call
        if self._unbegun or call.target is not _METHOD:
            return False
        if call.name not in self._quick_and_plain or self._held > TURN:
            if joins := call.name in self._batched and job.ticket is None:
                self._context.copy().run(self._join_batch, job)
            return joins
        began = monotonic()
        self._context.copy().run(self._run_plain, job)
        self._held += self._time(job, began)
        return True

    def start(self, job: Job) -> None:
        """Begin a job, in a context of its own, after those that were started before it."""
        if job.call.urgent:
            self._urgent.append(job)
        else:
            self._starts.append(job)
        if self.is_free:
            self._begin()

    def _begin(self) -> None:
        while starts := self._urgent or self._starts:
            if self.is_async(starts[0]):
                self._context.run(self._begin_task, starts.popleft())
            elif self._unbegun or self._held > TURN or asyncio.current_task(self._loop):
                self.is_free = False
                self._loop.call_soon(self._resume)  # after the first steps of those tasks
                return
            else:
                began, job = monotonic(), starts.popleft()
                self._quick_and_plain.add(job.call.name if job.call.target is _METHOD else "")
                self._context.copy().run(self._run_plain, job)
                self._held += self._time(job, began)

    def _time(self, job: Job, began: float) -> float:
        """Return how long a call took. After a quick one, the loop reads the next by itself."""
        if (seconds := monotonic() - began) > TURN:
            self._quick.discard(job.call.name)
            self._quick_and_plain.discard(job.call.name)
        else:
            self._quick.add(job.call.name)
        if not self._unanswered and (seconds <= TURN or self._stays_awake):
            self._reader.expect_call()
        return seconds

    def _resume(self) -> None:
        self.is_free, self._held = True, 0.0
        self._begin()

    def _begin_task(self, job: Job, begun: Awaitable[Any] | None = None) -> None:
        self._unbegun += 1
        self._spawn(self._run_async(job, begun))

    def _run_plain(self, job: Job) -> None:
        if bound := self._bind(job):
            method, args, kwargs = bound
            try:
                result = [method(*args, **kwargs)]
            except BaseException as error:
                self.fail(job, error)
                return
            if type(result[0]) is CoroutineType:  # a plain decorator around an async method
                self._begin_task(job, result[0])
            else:
                self.succeed(job, result)

    def _join_batch(self, job: Job) -> None:
        def deliver(result: list[Any]) -> None:
            if isinstance(result[0], BaseException):
                self.fail(job, result.pop())
            else:
                self.succeed(job, result)
            self._time(job, job.arrived)

        if bound := self._bind(job):
            try:
                method = self._batched[job.call.name]
                clock = self.timeouts.postpone(job) if self.timeouts else None
                job.task = batching.add(method, self.instance, *bound[1:], deliver, clock)
            except TypeError as error:
                self.fail(job, error)

    async def _run_async(self, job: Job, begun: Awaitable[Any] | None = None) -> None:
        self._unbegun -= 1
        job.task, began = asyncio.current_task(), monotonic()
        if self.serial and not job.call.urgent:
            self._objects.self_waits.task = asyncio.current_task()
        if job.ticket is not None and self._lockstep is not None:
            self._lockstep.begin_task(job)
        try:
            if begun is None:
                if not (bound := self._bind(job)):
                    return
                if job.call.target is _METHOD and (batched := self._batched.get(job.call.name)):
                    clock = self.timeouts.postpone(job) if self.timeouts else None
                    begun = batching.call_in_batch(batched, self.instance, *bound[1:], True, clock)
                else:
                    begun = bound[0](*bound[1], **bound[2])
                del bound  # the method alone decides how long its arguments live
                if job.call.streams:
                    begun = self._sender_for(job).run(begun, self._step_runner(job))
            elif job.cancelled and job.task is not None:
                job.task.cancel()
                job.task = None  # so that it is cancelled only once
            result = [await begun]
        except BaseException as error:
            self.fail(job, error)
        else:
            self.succeed(job, result)
        self._time(job, began)

    def _sender_for(self, job: Job) -> StreamSender:
        if job.ticket is not None and self._lockstep is not None:
            return self._lockstep.sender_for(job, self.where(job))
        return StreamSender(self._objects, job, self.where(job), self._stream_ahead)

    def _bind(self, job: Job) -> tuple[Callable[..., Any], Any, dict[str, Any]] | None:
        """Return the function and its arguments, or None if the call has failed already."""
        call = job.call
        if self.abandoned:
            return None
        if job.cancelled:
            self._on_finished(job)
            return None
        if call.name != self._last_name:
            # Answers are merged only within a run of one quick method. Another method may hold
            # the GIL, or crash, and must not take the earlier answers with it.
            self._last_name = call.name
            while self._answered:
                self._answered.pop().send_buffer.flush()
        if call.name not in self._quick:
            self._poller.unmute()
        try:
            return self._take_call(job)
        except BaseException as error:
            self.fail(job, error, relayed=True)
            return None

    def _take_call(self, job: Job) -> tuple[Callable[..., Any], Any, dict[str, Any]]:
        if self.timeouts is not None:
            self.timeouts.begin(job)
        if job.call.ticket is not None:
            group_call.set((job.link.peer, job.call.ticket, {}))
        args, kwargs = job.take_arguments(self._objects)
        if job.call.target is not _METHOD:
            return args[0], (self.instance, *args[1:]), kwargs
        if not callable(method := getattr(self.instance, job.call.name)):
            raise mistakes.not_a_method(self._name, job.call.name, method)
        return method, args, kwargs

    def succeed(self, job: Job, result: list[Any]) -> None:
        """Answer with the value in `result`. It is in a list so that packing it can drop it."""
        if self._objects.table.forked:
            self._leave_if_forked(SystemExit())
        if job.cancelled:
            self._on_finished(job)
            return
        try:
            data = pickle_scalars(result, result[0])
            packed = Packed(data) if data else self._pack(job, result, len(self._unanswered) == 1)
        except BaseException as error:
            self.fail(job, error)
        else:
            self._answer(job, packed, None)
        finally:
            if self._store.unready:
                self._store.await_unready(self._reader.read_for)

    def _pack(self, job: Job, result: list[Any], is_alone: bool) -> Packed:
        if type(result[0]) in _GENERATORS:
            raise SerializationError(
                f"{self.where(job)} returned a generator. To stream its items, make the "
                "method a generator itself, with `yield from`, or `async for` and `yield`."
            )
        packed = self._objects.pack_result(
            result,
            lambda: (f"return from {self.where(job)}", [("result", each) for each in result]),
            is_idle=is_alone,
        )
        # A `Forward` that is read later finds no value that has refs, and keeps a GPU waiting.
        if is_alone and (packed.refs or self._store.unready):
            self._reader.read_for()
        return packed

    def fail(self, job: Job, error: BaseException, relayed: bool = False) -> None:
        self._conclude(job, self._pack_failure(job, error, relayed))

    def _pack_failure(self, job: Job, error: BaseException, relayed: bool) -> _Outcome:
        self._leave_if_forked(error)
        packed = None
        if job.cancelled:
            if not (relayed or isinstance(error, asyncio.CancelledError | CallTimeoutError)):
                text = exceptions.describe(error, self.where(job), relayed).traceback
                log.error("A call failed after it had been cancelled. %s", text)
            return None
        mistakes.explain(error)
        if exceptions.can_travel(error):
            try:
                packed = self._objects.pack(error, lambda: ("send an exception", []))
            except BaseException:
                packed = None  # it arrives as a RemoteError
        return packed, exceptions.describe(error, self.where(job), relayed)

    def _conclude(self, job: Job, outcome: _Outcome) -> None:
        if outcome is None:
            self._on_finished(job)
        else:
            self.failures += outcome[1] is not None
            self._answer(job, *outcome)

    def _answer(self, job: Job, packed: Packed | None, failure: Failure | None) -> None:
        self._on_finished(job)  # first: whoever has the answer may count on the room that it left
        if self.abandoned:
            return
        link, objects, value = job.link, self._objects, None if failure else packed
        if objects.forwarder.loans:
            objects.forwarder.forward(job.id, value)
        if value is not None and not (value.refs or value.stored):
            link.send(Result(job.call.id, value.pickle), len(self._unanswered))
        elif link.lost and failure is not None:
            log.error("A call failed after its caller had ended. %s", failure.traceback)
        else:
            objects.table.answer(link, job.call.id, packed, failure)
        self._answered.add(link)
        if value is not None:
            objects.forwarder.remember(job.id, value)
        if self._queued.reads:
            self._queued.end()
        if job.spent:
            objects.table.drop_soon(job.spent)
            job.spent = None

    def where(self, job: Job) -> str:
        return f"{self._name}.{job.call.name}()"

    def _leave_if_forked(self, error: BaseException) -> None:
        """End a forked child that has run off the end of a method, so that it serves no call."""
        if self._objects.table.forked:
            if isinstance(error, SystemExit) and isinstance(error.code or 0, int):
                os._exit(int(error.code or 0))
            traceback.print_exception(error)
            os._exit(1)
