"""Runs plain methods on threads, for an actor that has `threads=`.

A thread reads its call's arguments and snapshots the result itself. So queued calls hold no
tensors, copies are ordered on that thread's CUDA streams, and its next call cannot change the
result. The answer is sent from the loop, which owns the mailbox.
"""

import asyncio
import contextlib
import contextvars
import threading
from collections.abc import Callable
from functools import partial
from types import CoroutineType
from typing import Any, TypeVar

from actorlite._core.future import post
from actorlite._core.threads import ThreadPool
from actorlite._errors import SerializationError
from actorlite._refs.ref import Ref
from actorlite._rpc.messages import RefId
from actorlite._worker import batching
from actorlite._worker.job import Job
from actorlite._worker.runner import Runner
from actorlite._worker.stream_sender import RunStep
from actorlite_transports.memory import cuda

T = TypeVar("T")

_MOST_URGENT = 64  # plain calls at once, each on a further thread


class ThreadedRunner(Runner):
    has_threads = True

    def __init__(self, count: int, jobs: dict[RefId, Job], *of_any_runner: Any) -> None:
        super().__init__(*of_any_runner)
        waits = self._objects.self_waits
        self._jobs = jobs
        self._running: set[RefId] = set()
        self._pool = ThreadPool("method", count, for_users=True)
        self._urgent_pool = ThreadPool("urgent-method", _MOST_URGENT, for_users=True)
        self._own_context = contextvars.copy_context()  # of __init__, __enter__ and __exit__
        waits.thread_count, waits.needs_thread = count, self._needs_thread
        waits.is_serial = self.serial
        waits.needs_turn = lambda ref: bool((job := jobs.get(ref._id)) and job.ticket)
        batching.on_threads[self._loop] = lambda work: self._on_thread(
            False, self._context.copy(), work
        )

    async def run_plain(self, work: Callable[[], T]) -> T:
        for variable, its_value in contextvars.copy_context().items():
            self._own_context.run(variable.set, its_value)
        value = await self._on_thread(False, self._own_context, work)
        for variable, its_value in self._own_context.items():
            variable.set(its_value)
        return value

    async def read_early(self, job: Job) -> None:
        if not job.is_ready():
            read = partial(job.read_arguments_here, self._objects)
            with contextlib.suppress(SerializationError):  # the call will meet it too
                await self._on_thread(False, self._context.copy(), read)

    def close(self) -> None:
        self._pool.close(timeout=0)
        self._urgent_pool.close(timeout=0)

    def _begin(self) -> None:
        while starts := self._urgent or self._starts:
            if self.is_async(job := starts.popleft()):
                self._context.run(self._begin_task, job)
            else:
                self._spawn(self._run_on_thread(job))

    def _step_runner(self, job: Job) -> RunStep:
        return partial(self._on_thread, job.call.urgent, contextvars.copy_context())

    async def _run_on_thread(self, job: Job) -> None:
        job.task, context = asyncio.current_task(), self._context.copy()
        try:
            if job.cancelled:
                raise asyncio.CancelledError
            finish = await self._on_thread(job.call.urgent, context, partial(self._work, job))
        except BaseException as error:
            self.fail(job, error)
        else:
            job.task = None
            context.run(finish)

    def _work(self, job: Job) -> Callable[[], None]:
        """Run a call on this thread, and return what is left for the loop to do."""
        if job.cancelled or self.abandoned:
            return partial(self._on_finished, job)
        self._running.add(job.id)
        waits = self._objects.self_waits
        if job.ticket is not None:
            waits.has_turn = threading.get_ident()
        relayed = True
        try:
            job.read_arguments_here(self._objects)
            method, args, kwargs = self._take_call(job)
            relayed = False
            result = [method(*args, **kwargs)]
            del method, args, kwargs
            if type(result[0]) is CoroutineType:  # a plain decorator around an async method
                return partial(self._begin_task, job, result[0])
            self._leave_if_forked(SystemExit())
            outcome = None if job.cancelled else (self._pack(job, result, is_alone=False), None)
        except BaseException as error:
            return partial(self._conclude, job, self._pack_failure(job, error, relayed))
        finally:
            self._running.discard(job.id)
            if job.ticket is not None:
                waits.has_turn = None
        return partial(self._conclude, job, outcome)

    def _needs_thread(self, ref: Ref[Any]) -> bool:
        """Return whether a call to this actor has a thread now, or is waiting for one."""
        if (job := self._jobs.get(ref._id)) is None:
            return False  # it is still on its way, and the waiter will look again
        return job.id in self._running or not (job.running or self.is_async(job))

    async def _on_thread(
        self, urgent: bool, context: contextvars.Context, work: Callable[[], T]
    ) -> T:
        """Run some work. If the wait is cancelled after it has begun, that is raised at its end."""

        def run() -> None:
            if ticket.acquire(blocking=False):
                if not urgent:
                    self._objects.self_waits.threads.add(threading.get_ident())
                try:
                    cuda.select_home()
                    values.append(context.run(work))
                except BaseException as error:
                    errors.append(error)
                post(self._loop, asyncio.Event.set, ended)

        values, errors = list[T](), list[BaseException]()  # emptied, so that they keep nothing
        ticket, ended, is_cancelled = threading.Lock(), asyncio.Event(), False
        (self._urgent_pool if urgent else self._pool).enqueue(run)
        while not ended.is_set():
            try:
                await ended.wait()
            except asyncio.CancelledError:
                if ticket.acquire(blocking=False):  # so it will never begin
                    raise
                is_cancelled = True
        if is_cancelled:
            errors[:] = [asyncio.CancelledError()]
        if errors:
            raise errors.pop()
        return values.pop()
