"""Runs plain methods on threads, for an actor that has `threads=`.

A thread reads its call's arguments and snapshots the result itself. So queued calls hold no
tensors, copies are ordered on that thread's CUDA streams, and its next call cannot change the
result. The answer is sent from the loop, which owns the mailbox.
"""

import asyncio
import contextvars
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import CoroutineType
from typing import Any, TypeVar

from actorlite._refs.ref import Ref
from actorlite._rpc.messages import RefId
from actorlite._worker.job import Job
from actorlite._worker.runner import Runner
from actorlite._worker.stream_sender import RunStep
from actorlite_transports.memory import cuda

T = TypeVar("T")


class ThreadedRunner(Runner):
    has_threads = True

    def __init__(self, count: int, jobs: dict[RefId, Job], *of_any_runner: Any) -> None:
        super().__init__(*of_any_runner)
        waits = self._objects.self_waits
        self._jobs = jobs
        self._running: set[RefId] = set()
        self._pool = ThreadPoolExecutor(
            count, "method", lambda: waits.threads.add(threading.get_ident())
        )
        self._urgent_pool = ThreadPoolExecutor(1, "urgent-method")
        waits.thread_count, waits.needs_thread = count, self._needs_thread
        waits.is_serial = self.serial

    async def run_plain(self, work: Callable[[], T]) -> T:
        context = contextvars.copy_context()
        value = await _on_thread(self._pool, context, work)
        for variable, its_value in context.items():
            variable.set(its_value)
        return value

    def _begin(self) -> None:
        while starts := self._urgent or self._starts:
            if self.is_async(job := starts.popleft()):
                self._context.run(self._begin_task, job)
            else:
                self._spawn(self._run_on_thread(job))

    def _step_runner(self, job: Job) -> RunStep:
        return partial(_on_thread, self._pool_for(job), contextvars.copy_context())

    def _pool_for(self, job: Job) -> ThreadPoolExecutor:
        return self._urgent_pool if job.call.urgent else self._pool

    async def _run_on_thread(self, job: Job) -> None:
        job.task, context = asyncio.current_task(), self._context.copy()
        try:
            if job.cancelled:
                raise asyncio.CancelledError
            finish = await _on_thread(self._pool_for(job), context, partial(self._work, job))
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
        return partial(self._conclude, job, outcome)

    def _needs_thread(self, ref: Ref[Any]) -> bool:
        """Return whether a call to this actor has a thread now, or is waiting for one."""
        if (job := self._jobs.get(ref._id)) is None:  # it is still on its way
            return not self._is_async_method((ref._slot.call or "").rpartition(".")[2])
        return job.id in self._running or not (job.running or self.is_async(job))


async def _on_thread(
    pool: ThreadPoolExecutor, context: contextvars.Context, work: Callable[[], T]
) -> T:
    """Run some work. If the wait is cancelled once it has begun, that is raised only at its end."""

    def run() -> None:
        cuda.select_home()
        box.append(context.run(work))

    box: list[T] = []  # so that nothing else refers to the value afterwards
    loop, ended, future = asyncio.get_running_loop(), asyncio.Event(), pool.submit(run)
    future.add_done_callback(lambda _: loop.call_soon_threadsafe(ended.set))
    is_cancelled = False
    while not ended.is_set():
        try:
            await ended.wait()
        except asyncio.CancelledError:
            is_cancelled = True
            future.cancel()
    if is_cancelled:
        raise asyncio.CancelledError
    future.result()
    return box.pop()
