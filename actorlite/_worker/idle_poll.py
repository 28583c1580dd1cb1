"""Busy-polls for an idle actor's next call, if its last caller has been quick to make one."""

import asyncio
from collections.abc import Callable, Sized
from time import monotonic

from actorlite._rpc.busy_poll import BusyPoll, Pace
from actorlite._rpc.link import Link
from actorlite._rpc.messages import Call, Message
from actorlite._worker.job import Job


class IdlePoller:
    """Polls on the actor's loop. `admit` makes a job, which is in `jobs` until it has ended."""

    def __init__(
        self, jobs: Sized, admit: Callable[[Link, Call], Job | None], take: Callable[[Job], None]
    ) -> None:
        self.link: Link | None = None  # of the last caller, while the actor is idle
        self._jobs = jobs
        self._admit = admit
        self._take = take
        self._loop = asyncio.get_running_loop()
        self._pace = Pace()
        self._idle_since = 0.0
        self._job: Job | None = None

    def on_idle(self, link: Link) -> None:
        self.link, self._idle_since = link, monotonic()
        if self._pace.quick:
            self._loop.call_soon(self._watch)  # after the answer, and the loop's other work

    def on_woken(self, link: Link) -> None:
        self._pace.waited(monotonic() - self._idle_since if link is self.link else 1)
        self.link = None

    def _watch(self) -> None:
        try:
            if self.link is not None:
                self.link.watch(self._pace, self._on_message, self._jobs.__len__)
        finally:
            if (job := self._job) is not None:  # only now, so that no user code runs in a busy poll
                self.link = self._job = None
                self._take(job)

    def _on_message(self, poll: BusyPoll, call: Message) -> bool:
        """Take a plain call. One with refs or a stream must stay in order with a link's loss."""
        if type(call) is not Call or call.arguments.refs or call.streams or self.link is None:
            return False
        if not poll.consume():
            return False
        self._job = self._admit(self.link, call)
        return True
