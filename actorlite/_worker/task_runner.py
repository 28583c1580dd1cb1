"""Runs tasks in a worker, so that whatever one of them does costs no other.

Each answer is in the kernel's hands, and its tensors in another process, before the next task
begins. The node agent is shown which task that is, and so can tell after a crash.
"""

import asyncio
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from actorlite._calls.process import Process
from actorlite._calls.task_functions import Watch
from actorlite._core.future import Future
from actorlite._core.lock import state_lock
from actorlite._refs.ref import Packed
from actorlite._refs.replies import NotedWait
from actorlite._rpc import messages
from actorlite._rpc.call_clock import CallClock
from actorlite._rpc.link import Link
from actorlite._rpc.messages import Define, Failure
from actorlite._serialize.by_value import classes
from actorlite._worker.job import Job
from actorlite._worker.runner import Runner

_HANDOFF_SECONDS = 5.0  # at most, for a submitter to take over the refs in an answer
_LEND_AFTER = 0.002  # seconds of a wait, so that a quick call costs the driver nothing


class TaskRunner(Runner):
    """`state_lock` guards the jobs that have not begun. The functions belong to whoever reads."""

    def __init__(
        self, clock: CallClock, cancel: Callable[[Job], Future[None]], process: Process, *rest: Any
    ) -> None:
        super().__init__(process, *rest)
        self._process, self._clock, self._cancel = process, clock, cancel
        self._functions: dict[str, dict[int, Define]] = {}  # by submitter
        self._next: dict[str, Define] = {}  # likewise
        self._unbegun_jobs: dict[Job, Define] = {}
        self._last: tuple[Define, Any, Watch] | None = None
        classes.renews_methods = True
        links = process.links
        links.handlers.update({Define: self._on_define, messages.TakeBack: self._on_take_back})
        links.handlers[messages.Forget] = lambda link, _: self._functions.pop(link.peer, None)
        links.handlers[messages.MayRetire] = self._on_may_retire
        links.on_lost.append(self._on_lost)
        process.objects.self_waits.on_wait = _Lender(process).note
        process.objects.reader.replies.kind = NotedWait

    def admit(self, job: Job) -> None:
        if job.call.target is messages.Target.METHOD:
            self._unbegun_jobs[job] = self._next[job.link.peer]

    def forget(self, job: Job) -> None:
        self._unbegun_jobs.pop(job, None)

    def is_async(self, job: Job) -> bool:
        function = self._unbegun_jobs.get(job)
        return job.call.streams or (function is not None and function.is_async)

    def run_now(self, job: Job) -> bool:
        return not self.is_async(job) and super().run_now(job)

    def succeed(self, job: Job, result: list[Any]) -> None:
        if self.timeouts is not None and not self._objects.table.forked:
            self.timeouts.end(job)  # already, as the result store may have to be started
        super().succeed(job, result)

    def _take_call(self, job: Job) -> tuple[Callable[..., Any], Any, dict[str, Any]]:
        with state_lock:
            if job.cancelled or (function := self._unbegun_jobs.pop(job, None)) is None:
                raise asyncio.CancelledError
        self._clock.begin(job.id)
        args, kwargs = job.take_arguments(self._objects)
        fn = self._load(function)
        if self.timeouts is not None:  # only now, as loading them may have imported a library
            self.timeouts.begin(job)
        if job.call.streams or function.is_async:
            return fn, args, kwargs
        return partial(self._outside_the_loop, fn), args, kwargs

    def _load(self, function: Define) -> Any:
        """Unpickle a function, unless the last task had it and left its globals as they were."""
        if (last := self._last) is not None and last[0] is function and last[2].is_unchanged():
            return last[1]
        self._last = None
        fn = self._objects.reader.unpack(Packed(function.pickle))
        if function.is_constant and (watch := Watch.of(fn)) is not None:
            self._last = function, fn, watch
        return fn

    def _outside_the_loop(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Let a plain function use `asyncio.run`. Nothing else here needs the loop meanwhile."""
        asyncio._set_running_loop(None)
        try:
            return fn(*args, **kwargs)
        finally:
            asyncio._set_running_loop(self._loop)

    def _answer(self, job: Job, packed: Packed | None, failure: Failure | None) -> None:
        super()._answer(job, packed, failure)
        table = self._objects.table
        if table.handing_off or job.link.send_buffer.backlog:
            self._poller.unmute()
            deadline = time.monotonic() + _HANDOFF_SECONDS
            while (
                table.handing_off or job.link.send_buffer.backlog
            ) and time.monotonic() < deadline:
                time.sleep(0.0002)

    def where(self, job: Job) -> str:
        return f"the task {job.call.name}()"

    def _on_define(self, link: Link, define: Define) -> None:
        link.send_buffer.merges = False
        functions = self._functions.setdefault(link.peer, {})
        self._next[link.peer] = functions.setdefault(define.function, define)

    def _on_take_back(self, link: Link, ask: messages.TakeBack) -> None:
        with state_lock:
            jobs = [job for job in self._unbegun_jobs.copy() if job.link is link]
            for job in jobs:
                self._cancel(job)
        link.send(messages.TakenBack(ask.id, [job.call.id for job in jobs]))

    def _on_may_retire(self, link: Link, ask: messages.MayRetire) -> None:
        table, pools = self._objects.table, self._process.task_pools
        table.collect()
        if table.is_relied_on or (pools is not None and pools.busy):
            link.refuse(ask.id, LookupError("It still owns a value, or has tasks of its own."))
        else:
            link.send(messages.Ok(ask.id))

    def _on_lost(self, peer: str) -> None:
        self._functions.pop(peer, None)
        self._next.pop(peer, None)


class _Lender:
    """Tells the driver while the task is waiting for a ref, so that its CPUs serve others."""

    def __init__(self, process: Process) -> None:
        self._io, self._links = process.io, process.links
        self._waits = 0  # `state_lock` guards these two
        self._has_timer = False
        self._is_lending = False  # the I/O thread's

    def note(self, change: int) -> None:
        with state_lock:
            self._waits += change
            if not self._has_timer and bool(self._waits) != self._is_lending:
                self._has_timer = True
                self._io.call(self._io.loop.call_later, _LEND_AFTER * bool(self._waits), self._tell)

    def _tell(self) -> None:
        with state_lock:
            self._has_timer = False
            if bool(self._waits) != self._is_lending:
                self._is_lending = not self._is_lending
                self._links.to(self._links.driver).send(messages.LendCpus(self._is_lending))
