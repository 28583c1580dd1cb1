"""Defines `al.Executor`."""

import concurrent.futures
import math
import queue
import threading
from collections.abc import Callable
from functools import partial
from typing import Any, ParamSpec, TypeVar

from actorlite._api import checks, tasks
from actorlite._api.options import Options
from actorlite._api.runtime import start
from actorlite._calls.process import Process, current
from actorlite._calls.streams import Stream
from actorlite._core.lock import state_lock
from actorlite._core.tracebacks import without_frames
from actorlite._refs.ref import Ref

P = ParamSpec("P")
T = TypeVar("T")

_Future = concurrent.futures.Future[Any]


class Executor(concurrent.futures.Executor):
    """Runs functions as tasks, behind the standard interface. It starts or joins the runtime."""

    def __init__(self, max_workers: int | None = None, *, options: Options | None = None) -> None:
        most = checks.limit("max_workers", max_workers, least=1) or math.inf
        if options is not None and not isinstance(options, Options):
            raise TypeError(f"options must be what al.options() gives, not {options!r}.")
        self._given = {} if options is None else options._given
        tasks.check(self._given)
        self._runtime = start().result()
        self._process = current()
        try:
            self._pool = tasks.new_pool(self._process, self._given, "", most)
        except BaseException:
            self._runtime._leave().result()
            raise
        self._lock = threading.RLock()  # guards the rest
        self._is_shut_down = False
        self._unfinished: dict[_Future, Ref[Any]] = {}
        self._finished = queue.SimpleQueue[_Future]()
        # It runs only while a future is unfinished, and keeps the program from exiting till then.
        self._thread: threading.Thread | None = None

    def submit(
        self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs
    ) -> concurrent.futures.Future[T]:
        future = concurrent.futures.Future[T]()
        with self._lock:
            if self._is_shut_down or Process.current is not self._process:
                raise RuntimeError("cannot schedule new futures after shutdown")
            try:
                ref = self._submit(fn, args, kwargs, future)
            except Exception as error:  # as other executors do, for what cannot be pickled
                future.set_exception(error)
                return future
            self._unfinished[future] = ref
            if self._thread is None:
                self._note_wait(+1)
                self._thread = threading.Thread(target=self._deliver, name="actorlite-executor")
                self._thread.daemon = False
                self._thread.start()
        ref._slot.subscribe(partial(self._finished.put, future))
        future.add_done_callback(self._on_done)
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        with self._lock:
            self._is_shut_down, thread, futures = True, self._thread, list(self._unfinished)
        for future in futures if cancel_futures else ():
            future.cancel()
        if thread is not None and wait and thread is not threading.current_thread():
            try:
                thread.join()
            except KeyboardInterrupt:
                self._cancel_all()
                raise
        if thread is None or not thread.is_alive():
            left = self._runtime._leave()
            if wait:
                left.result()

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        if kind is not None and issubclass(kind, KeyboardInterrupt):
            self._cancel_all()
        self.shutdown()

    def _cancel_all(self) -> None:
        """End the running futures too, as Ctrl-C reaches no worker."""
        for future, ref in self._unfinished.copy().items():
            if not future.cancel():
                ref._resolver.cancel(ref)

    def _submit(self, fn: Any, args: Any, kwargs: Any, future: _Future) -> Ref[Any]:
        may_start = future.set_running_or_notify_cancel
        ref: Ref[Any] = tasks.submit(self._given, None, fn, args, kwargs, self._pool, may_start)
        if isinstance(ref, Stream):
            ref._close()
            raise TypeError(f"{fn!r} is a generator, and a future has one value. Use al.submit().")
        return ref

    def _on_done(self, future: _Future) -> None:
        if future.cancelled() and (ref := self._unfinished.get(future)) is not None:
            ref._resolver.cancel(ref)

    def _deliver(self) -> None:
        is_last = False
        while not is_last:
            future = self._finished.get()
            self._settle(future, self._unfinished[future])
            with self._lock:
                del self._unfinished[future], future
                if is_last := not self._unfinished:
                    self._thread = None
                    self._note_wait(-1)
        if self._is_shut_down:
            self._runtime._leave().result()

    def _settle(self, future: _Future, ref: Ref[Any]) -> None:
        slot: Any = ref._slot
        with state_lock:
            may_start, slot.may_start = slot.may_start, None
        if may_start is not None:  # it has never been sent, so the future does not know
            may_start()
        if not future.cancelled():
            try:
                value = ref.result()
            except BaseException as error:
                future.set_exception(without_frames(error))
            else:
                future.set_result(value)

    def _note_wait(self, change: int) -> None:
        """A task may wait for any future unseen, so its CPUs are lent while one is open."""
        if (on_wait := self._process.objects.self_waits.on_wait) is not None:
            on_wait(change)
