"""The threads that actorlite owns: one for I/O, and helpers for work that blocks."""

import asyncio
import contextvars
import logging
import queue
import threading
import time
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

import uvloop

from actorlite._core.future import Future, this_thread
from actorlite._errors import (
    ActorDiedError,
)

T = TypeVar("T")

log = logging.getLogger("actorlite")

_ENDED = ActorDiedError("The runtime has been shut down. Call al.start() again.")


class IoThread:
    """Reads all of this process's messages. It runs no user code and never blocks."""

    def __init__(self) -> None:
        self.loop = uvloop.new_event_loop()
        self.closed = False
        self.ended = Future[None]()  # settled as the thread's last act
        self._tasks: set[asyncio.Task[Any]] = set()  # owned by the thread
        self._promises: dict[Future[Any], bool] = {}  # whoever pops one settles it
        self._context = contextvars.Context()  # callbacks must not keep a caller's variables alive
        self._last_job: Callable[[], None] = lambda: None
        self._thread = threading.Thread(target=self._run, name="actorlite-io", daemon=True)
        self._thread.start()

    def call(self, callback: Callable[..., object], *args: object) -> None:
        """From any thread, and from `__del__`. Dropped once the thread is stopping."""
        if not self.closed:
            try:  # noqa: SIM105 - suppress() costs a microsecond on every call
                self.loop.call_soon_threadsafe(callback, *args, context=self._context)
            except RuntimeError:
                pass

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """On this thread: a task that is cancelled, at the latest, when the thread stops."""
        task = self.loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def run(self, work: Callable[..., Coroutine[Any, Any, T]], *args: object) -> Future[T]:
        """From any thread: run `work(*args)` here. The outcome is settled whatever happens."""
        outcome = Future[T]()

        async def run() -> None:
            try:
                value = await work(*args)
            except Exception as error:
                if self._promises.pop(outcome, False):
                    outcome.fail(error)
            else:
                if self._promises.pop(outcome, False):
                    outcome.settle(value)

        self._promises[outcome] = True
        self.call(lambda: self.start(run()))
        if self.closed and self._promises.pop(outcome, False):
            outcome.fail(_ENDED)
        return outcome

    def stop(self, last_job: Callable[[], None]) -> None:
        """`last_job` runs here after the loop has closed, so it may block."""
        self._last_job = last_job
        self.call(self.loop.stop)
        self.closed = True

    def join(self) -> None:
        self._thread.join()

    def _run(self) -> None:
        this_thread.may_block = False
        try:
            self.loop.run_forever()
            while tasks := list(self._tasks):  # the set may empty before the wait has begun
                for task in tasks:
                    task.cancel()
                self.loop.run_until_complete(asyncio.wait(tasks))
            self.loop.close()
        finally:
            self.closed = True
            for outcome in list(self._promises):
                if self._promises.pop(outcome, False):
                    outcome.fail(_ENDED)
            try:
                self._last_job()
            finally:
                self.ended.settle(None)


class ThreadPool:
    """Threads that start on demand. `_lock` guards the list and the count of spare ones.

    ThreadPoolExecutor does not serve: it refuses work while the interpreter exits, which is when
    the runtime shuts down, and it joins its threads there with no time limit.
    """

    def __init__(self, name: str, most: int = 16) -> None:
        self._name = name
        self._most = most
        self._lock = threading.RLock()  # a finalizer may submit a job
        self._threads: list[threading.Thread] = []
        self._ending: list[threading.Thread] = []  # so that `close` can be repeated, to wait
        self._spare = 0  # idle threads less queued jobs
        self._closed = False
        self._jobs = queue.SimpleQueue[tuple[Callable[..., object], tuple[object, ...]] | None]()

    def submit(self, job: Callable[..., object], *args: object) -> None:
        with self._lock:
            if self._spare <= 0 and len(self._threads) < self._most and not self._closed:
                self._grow()
            if queued := bool(self._threads):
                self._spare -= 1
                self._jobs.put((job, args))
        if not queued:
            job(*args)  # there is no thread to be had, and a job that is dropped is a hang

    def run(self, job: Callable[..., T], *args: object) -> Future[T]:
        outcome = Future[T]()

        def run() -> None:
            try:
                value = job(*args)
            except Exception as error:
                outcome.fail(error)
            else:
                outcome.settle(value)

        self.submit(run)
        return outcome

    def close(self, timeout: float = 2.0) -> None:
        """Finish the queued jobs. A thread that is stuck for longer is left to end by itself."""
        with self._lock:
            self._closed = True
            threads, self._threads = self._threads, []
            self._ending += threads
        for _ in threads:
            self._jobs.put(None)
        deadline = time.monotonic() + timeout
        for thread in self._ending:
            thread.join(max(deadline - time.monotonic(), 0))

    def _grow(self) -> None:
        thread = threading.Thread(target=self._work, name=f"actorlite-{self._name}", daemon=True)
        try:
            thread.start()
        except RuntimeError:
            return  # the interpreter is exiting, or the process has all the threads it may
        self._threads.append(thread)
        self._spare += 1

    def _work(self) -> None:
        while (item := self._jobs.get()) is not None:
            try:
                item[0](*item[1])
            except Exception:
                log.exception("A job of actorlite's %s threads failed", self._name)
            del item  # an idle thread keeps no tensor alive
            with self._lock:
                self._spare += 1
