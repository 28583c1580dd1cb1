"""Runs actorlite's own threads: one for I/O, and pools for work that blocks."""

import asyncio
import contextvars
import logging
import queue
import threading
import time
import weakref
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, TypeVar

import uvloop

from actorlite._core.future import Future, this_thread
from actorlite._core.lock import state_lock
from actorlite._errors import (
    ActorDiedError,
)

T = TypeVar("T")
_Job = tuple[Callable[..., object], tuple[object, ...]]

_IDLE_SECONDS = 10.0

log = logging.getLogger("actorlite")

_ENDED = ActorDiedError("The runtime has been shut down. Call al.start() again.")


class IoThread:
    """Reads this process's messages. It runs no user code and never blocks."""

    def __init__(self) -> None:
        self.loop = uvloop.new_event_loop()
        self.closed = False
        self.ended = Future[None]()  # settled as the thread's last act
        self.before_close: list[Callable[[], None]] = []  # run as the loop is about to close
        self._tasks: set[asyncio.Task[Any]] = set()  # owned by the thread
        self._promises: dict[Future[Any], bool] = {}  # whoever pops one settles it
        self._context = contextvars.Context()  # callbacks must not keep a caller's variables alive
        self._last_job: Callable[[], None] = lambda: None
        self._on_drops: dict[weakref.ref[Any], tuple[Any, ...]] = {}
        self._dropped = self.waker(self._run_on_drop)
        self._thread = threading.Thread(target=self._run, name="actorlite-io", daemon=True)
        self._thread.start()

    def call(self, callback: Callable[..., object], *args: object) -> None:
        """Run the callback on this thread, unless it is stopping. Even `__del__` may call this."""
        if not self.closed:
            try:  # noqa: SIM105 - suppress() costs a microsecond on every call
                self.loop.call_soon_threadsafe(callback, *args, context=self._context)
            except RuntimeError:
                pass

    def waker(self, callback: Callable[[Any], object]) -> Callable[[Any], object]:
        """Return a callback for a weak reference, which has `callback` run on this thread.

        It is all C code, so Ctrl-C cannot skip it, as it can skip a `__del__`. The weak reference
        must be dropped before this thread ends.
        """
        return partial(self.loop.call_soon_threadsafe, callback, context=self._context)

    def on_drop(self, target: object, callback: Callable[..., object], *args: object) -> None:
        """Run `callback(*args)` on this thread once `target` has been freed."""
        self._on_drops[weakref.ref(target, self._dropped)] = callback, *args
        if self.closed:
            self._on_drops.clear()

    def _run_on_drop(self, watch: weakref.ref[Any]) -> None:
        if (job := self._on_drops.pop(watch, None)) is not None:
            job[0](*job[1:])

    def start(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """Start a task that is cancelled when this thread stops. Call it on this thread."""
        task = self.loop.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def run(self, work: Callable[..., Coroutine[Any, Any, T]], *args: object) -> Future[T]:
        """Run `work(*args)` on this thread. The future is settled even if the thread stops."""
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
        """Stop the loop, and then run `last_job` on this thread, where it may now block."""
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
            self.closed = True
            self._on_drops.clear()
            for callback in self.before_close:
                callback()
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


class Ticker:
    """Calls `tick` on the I/O thread at intervals, from a `start` until it returns False."""

    def __init__(self, io: IoThread, seconds: float, tick: Callable[[], bool]) -> None:
        self._io = io
        self._seconds = seconds
        self._tick = tick
        self._is_set = False  # written by the I/O thread

    def start(self) -> None:
        """Make sure that a tick begins after this. Call it from any thread, once there is work."""
        if not self._is_set:
            self._io.call(self._set)

    def _set(self) -> None:
        if not self._is_set:
            self._is_set = True
            self._io.loop.call_later(self._seconds, self._on_due)

    def _on_due(self) -> None:
        self._is_set = False
        if self._tick():
            self._set()


class ThreadPool:
    """Runs jobs on threads that start on demand, and end when idle.

    ThreadPoolExecutor does not serve: it refuses work while the interpreter exits, which is when
    the runtime shuts down, and it joins its threads there with no time limit.

    `state_lock` guards the threads and the count of spare ones. Each change to those is one step
    with no call in it, so Ctrl-C leaves a job either queued or not.
    """

    def __init__(self, name: str, most: int = 16, for_users: bool = False) -> None:
        """Threads `for_users` last until `close`. They are no daemons, as that is inherited."""
        self._for_users = for_users
        self._name = name
        self._most = most
        self._threads: set[threading.Thread] = set()
        self._workers = 0
        self._spare = 0  # idle workers less queued jobs
        self._closed = False
        self._jobs = queue.SimpleQueue[_Job | None]()

    @property
    def is_running(self) -> bool:
        return any(thread.is_alive() for thread in list(self._threads))

    @property
    def has_idle_thread(self) -> bool:
        return self._spare > 0

    @property
    def can_spare_this_thread(self) -> bool:
        """Return whether this is a thread of the pool, and no job would wait if it were held up."""
        has_room = self._spare > 0 or self._workers < self._most
        return has_room and threading.current_thread() in self._threads

    def enqueue(self, job: Callable[..., object], *args: object) -> None:
        """Have a thread run the job, or raise RuntimeError if there is none to be had."""
        while not self._try_put((job, args), self._most):
            try:
                self._grow()
            except RuntimeError:
                if self._try_put((job, args), most=1):
                    return
                raise

    def submit(self, job: Callable[..., object], *args: object) -> None:
        """Enqueue the job, or else run it here, since a job that is dropped is a hang."""
        try:
            self.enqueue(job, *args)
        except RuntimeError:
            job(*args)

    def run(self, job: Callable[..., T], *args: object) -> Future[T]:
        """Submit the job, and return a future for its outcome."""
        outcome = Future[T]()
        self.submit(outcome.settle_by, job, *args)
        return outcome

    def close(self, timeout: float = 2.0) -> None:
        """Finish the queued jobs. A thread that is stuck for longer is left to end by itself."""
        with state_lock:
            self._closed = True
            self._jobs.put(None)
        deadline = time.monotonic() + timeout
        for thread in list(self._threads):
            if thread is not threading.current_thread():
                thread.join(max(deadline - time.monotonic(), 0))

    def _try_put(self, item: _Job, most: int) -> bool:
        """Queue a job if a thread is idle, or if there are `most` threads for it to wait for."""
        with state_lock:
            if self._closed:
                raise RuntimeError("the runtime has been shut down")
            if self._spare <= 0 and self._workers < most:
                return False
            self._spare -= 1
            self._jobs.put(item)
            return True

    def _grow(self) -> None:
        """Start a thread, without the lock, which a finalizer might need before it is up."""
        ticket, name = [True], f"actorlite-{self._name}"
        thread = threading.Thread(target=self._work, args=[ticket], name=name)
        thread.daemon = not self._for_users
        thread.start()
        self._enrol(thread, ticket)

    def _enrol(self, thread: threading.Thread, ticket: list[bool]) -> bool:
        """Count a new thread, unless there are enough. It does so too, in case of a Ctrl-C."""
        ended = {each for each in list(self._threads) if not each.is_alive()}
        with state_lock:
            self._threads -= ended
            if ticket and self._workers < self._most:
                self._threads |= {thread}
                self._workers += 1
                self._spare += 1
            del ticket[:]
            return thread in self._threads

    def _work(self, ticket: list[bool]) -> None:
        if not self._enrol(threading.current_thread(), ticket):
            return
        while True:
            try:
                if (
                    item := self._jobs.get(timeout=None if self._for_users else _IDLE_SECONDS)
                ) is None:
                    self._jobs.put(None)  # for the next worker
                    return
            except queue.Empty:
                if self._retire():
                    return
                continue
            try:
                item[0](*item[1])
            except Exception:
                log.exception("A job of actorlite's %s threads failed", self._name)
            del item  # an idle thread keeps no tensor alive
            with state_lock:
                self._spare += 1

    def _retire(self) -> bool:
        with state_lock:
            if retires := self._spare > 0:
                self._spare -= 1
                self._workers -= 1
            return retires
