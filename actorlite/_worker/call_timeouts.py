"""Ends an actor's calls that run past its `call_timeout`. Its node agent deals with the rest."""

import time
from collections import OrderedDict
from collections.abc import Callable
from functools import partial

from actorlite._core.future import Future
from actorlite._core.lock import state_lock
from actorlite._core.threads import IoThread
from actorlite._errors import CallTimeoutError
from actorlite._rpc.call_clock import CallClock, RunningCall
from actorlite._worker.job import Job


def timed_out(where: str, seconds: float) -> CallTimeoutError:
    return CallTimeoutError(
        f"{where} ran past its call_timeout of {seconds:g} s, and was cancelled. Raise that, if "
        "the call needs longer."
    )


class CallTimeouts:
    """Times running calls. `state_lock` guards it, and the I/O thread has its timer."""

    def __init__(
        self,
        io: IoThread,
        where: Callable[[Job], str],
        seconds: float,
        clock: CallClock,
        cancel: Callable[[Job], Future[None]],
    ) -> None:
        self._io, self._where, self._seconds, self._cancel = io, where, seconds, cancel
        self._clock = clock
        self._running = OrderedDict[Job, RunningCall]()  # by deadline, as all have as long
        self._has_timer = False

    def begin(self, job: Job) -> None:
        with state_lock:
            call = RunningCall(
                time.monotonic() + self._seconds, job.id, job.call.name or "a function"
            )
            self._running[job] = call
            if len(self._running) == 1:
                self._clock.show(call)
            if not self._has_timer:
                self._has_timer = True
                self._io.call(self._look)

    def postpone(self, job: Job) -> Callable[[], float]:
        """Stop timing a call. The result starts that afresh, and returns the seconds it has."""

        def start() -> float:
            self.begin(job)
            return self._seconds

        self.end(job)
        return start

    def end(self, job: Job) -> None:
        with state_lock:
            if self._running.pop(job, None) is not None:
                self._clock.show(next(iter(self._running.values()), None))

    def _look(self) -> None:
        with state_lock:
            self._has_timer = False
            for job, call in list(self._running.items()):
                if (left := call.deadline - time.monotonic()) > 0:
                    self._has_timer = True
                    self._io.loop.call_later(left, self._look)
                    return
                if job.timed_out is None:
                    job.timed_out = error = timed_out(self._where(job), self._seconds)
                    # Not before it has ended, or the caller's next call could meet the kill.
                    self._cancel(job).subscribe(partial(job.link.refuse, job.call.id, error))
