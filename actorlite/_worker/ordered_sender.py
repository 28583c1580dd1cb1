"""Advances a generator of a rank in lockstep, only in the turns that the leader gives it."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable
from time import monotonic
from typing import Any

from actorlite._core.future import post
from actorlite._data.objects import Objects
from actorlite._errors import QueueFullError
from actorlite._worker.job import Job
from actorlite._worker.stream_sender import RunStep, StreamSender

# What a stream that nobody is reading may hold, while another rank's reader has it advance.
MOST_UNREAD = 16_384
MOST_UNREAD_BYTES = 256 << 20

_MOST_STEPS = 32  # in one turn
_ROUND_SECONDS = 0.004  # for a turn of each of the actor's calls, unless single steps take longer


class OrderedSender(StreamSender):
    """Asks for steps while its own reader has room, and takes whichever steps any rank asks for.

    Quick steps share a turn, and so a message.
    """

    def __init__(
        self,
        objects: Objects,
        job: Job,
        where: str,
        ahead: int,
        propose: Callable[[int], None],
        end_turn: Callable[[], None],
    ) -> None:
        super().__init__(objects, job, where, ahead)
        self.is_plain = True  # so its steps hold the turn until they have ended
        self._propose = propose
        self._end_turn = end_turn
        self._loop = asyncio.get_running_loop()
        self._turn_ends = -math.inf  # so that it pauses after every item
        self._steps = self._allowed = 0
        self._pickled_bytes = 0  # about so many are in its unread pickles
        self._stride = 1  # how many it asks for next
        self._began = 0.0, 0  # the time and the steps when its turn did
        self._wake: asyncio.Future[None] | None = None  # while it waits for a turn

    def allow(self, steps: int) -> bool:
        """Let it take that many steps in all, and return whether it has begun to."""
        is_new, self._allowed = steps > self._allowed, max(steps, self._allowed)
        if not is_new or self._wake is None or self._wake.done():
            return False
        self._wake.set_result(None)
        return True

    def credit(self, items: int) -> None:
        self._pickled_bytes -= (
            self._pickled_bytes * items // max(self._sent - self._taken, items, 1)
        )
        self._taken += items
        post(self._loop, self._ask, None)

    async def run(self, source: Any, run_step: RunStep | None) -> None:
        self.is_plain = not isinstance(source, AsyncIterator)
        await self._pause()
        await super().run(source, run_step)

    async def _pause(self) -> None:
        if self._job.cancelled:  # and the generator has swallowed that
            raise asyncio.CancelledError
        if self._steps == self._allowed:
            if self._steps:
                self._finish_turn()
            self._wake = self._loop.create_future()
            try:
                self._ask()
                await self._wake
            finally:
                self._wake = None
            self._began = monotonic(), self._steps
        self._steps += 1

    def _finish_turn(self) -> None:
        seconds, steps = monotonic() - self._began[0], self._steps - self._began[1]
        share = _ROUND_SECONDS / max(len(self._objects.self_waits.calls), 1)
        fitting = int(steps * share / max(seconds, 1e-9))
        self._stride = max(1, min(fitting, 2 * steps, _MOST_STEPS))
        if self.is_plain:
            self._end_turn()

    def _ask(self, _: None = None) -> None:
        if self._wake is None or self._wake.done() or self._job.is_unread:
            return
        if self._is_full():
            self._job.link.send_buffer.flush()
        else:
            room = self._ahead - (self._sent - self._taken)
            self._propose(self._steps + (1 if self._stored else min(self._stride, room)))

    def _send(self, box: list[Any]) -> int:
        job, unread = self._job, self._sent - self._taken
        if unread > self._ahead and not job.is_unread and self._is_full():
            nbytes = self._stored_bytes + self._pickled_bytes
            if unread >= self._ahead + MOST_UNREAD or nbytes >= MOST_UNREAD_BYTES:
                job.is_unread = True
                text = (
                    f"The stream from {self._where} ends here, as it had {unread:,} unread items "
                    f"of {nbytes:,} bytes while another rank's stream was read. Read the ranks' "
                    "streams together, or drop those that you do not need."
                )
                job.link.refuse(job.call.id, QueueFullError(text))
        if job.is_unread:
            box.clear()
            return 0
        nbytes = super()._send(box)
        self._pickled_bytes += nbytes
        return nbytes
