"""Ends the pins of an actor's GPU reads once their copies have run, mostly with no other thread.

A helper that waited for each copy would take the GIL just as the method begins. The copy has nearly
always run by the time that the call is answered, so the actor looks then.
"""

from collections import deque
from collections.abc import Callable

from actorlite._core.future import this_thread
from actorlite._core.threads import IoThread, ThreadPool, Ticker
from actorlite_transports.memory import cuda

LARGEST_QUEUED = 2 << 30  # bytes of new tensors, on a waiter: their allocation can take a while

_TICK = 0.01  # a read goes to a helper within twice this, if its call lasts that long

_Read = tuple[cuda.Fence, Callable[[], None], object]  # its end, what follows, and what it uses


class QueuedReads:
    """Holds reads that a GPU may still be running. Whichever thread pops one ends it."""

    def __init__(self, io: IoThread, helpers: ThreadPool) -> None:
        self.reads = deque[_Read]()
        self._helpers = helpers
        self._added = self._seen = 0  # so far, and by the last tick
        self._ticker = Ticker(io, _TICK, self._tick)

    def add(self, fence: cuda.Fence, then: Callable[[], None], keep: object) -> None:
        self.reads.append((fence, then, keep))
        self._added += 1
        self._ticker.start()

    def end(self, keep: int = 0) -> None:
        """End all but the last few, or leave them to helpers. It never waits."""
        while len(self.reads) > keep:
            try:
                read = self.reads.popleft()
            except IndexError:
                return
            if not this_thread.may_block or not read[0].has_passed():
                self._helpers.submit(end_after, *read)
            else:
                read[1]()

    def _tick(self) -> bool:
        recent, self._seen = self._added - self._seen, self._added
        self.end(keep=recent)
        return bool(recent or self.reads)


def end_after(fence: cuda.Fence, then: Callable[[], None], keep: object) -> None:
    try:
        fence.wait()
    finally:
        then()
