"""Turns an actor's wait for a call that it would have to run itself into an error."""

import asyncio
import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from actorlite._core.future import Future
from actorlite._refs.ref import Ref
from actorlite._rpc.messages import RefId

_RECHECK = 0.25  # another process's call may still be on its way here when the wait begins


class SelfWaits:
    """Tracks the unanswered calls to this actor. In the driver it stays empty.

    Each check is of a wait that needs all but `spare` of `refs` to finish.
    """

    def __init__(self) -> None:
        self.calls: dict[RefId, bool] = {}  # to this actor, and unanswered; with whether urgent
        self.thread: int | None = None  # the one that runs them
        self.task: asyncio.Task[Any] | None = None  # while it runs, no other call can start
        self.opened = False  # __init__ has ended, so an urgent call can
        self.on_wait: Callable[[int], None] | None = None  # gets +1 and -1, in a task worker
        # The rest are for an actor that has `threads=`.
        self.threads: set[int] = set()  # that run its plain methods
        self.thread_count = 0  # the most that there may be
        self.is_serial = False  # it has max_concurrency=1
        self.needs_thread: Callable[[Ref[Any]], bool] = lambda ref: False
        self.has_turn: int | None = None  # the thread that is running a call in lockstep
        self.needs_turn: Callable[[Ref[Any]], bool] = lambda ref: False
        self._waits: dict[int, tuple[Sequence[Ref[Any]], int]] = {}  # by thread

    @contextlib.contextmanager
    def lending_cpus(self) -> Iterator[None]:
        """Count a task as waiting."""
        if (on_wait := self.on_wait) is not None:
            on_wait(+1)
        try:
            yield
        finally:
            if on_wait is not None:
                on_wait(-1)

    def lend_cpus_until(self, future: Future[Any]) -> None:
        """Likewise for something that may need its CPUs, and that it may wait for unseen."""
        if self.on_wait is not None:
            self.on_wait(+1)
            future.subscribe(partial(self.on_wait, -1))

    def is_ours(self, ref: Ref[Any]) -> bool:
        return ref._id in self.calls and not ref._slot.done  # its caller's death also settles it

    def check_await(self, refs: Sequence[Ref[Any]], spare: int) -> None:
        if asyncio.current_task() is self.task:
            ours = filter(self.is_ours, refs)
            if sum(not (self.opened and self.calls.get(ref._id)) for ref in ours) > spare:
                raise RuntimeError(
                    "This would wait for ever: the call is to this same actor, which starts no "
                    "other call during __init__ or with max_concurrency=1. Call the method on self "
                    "instead."
                )

    def needs_watching(self, refs: Sequence[Ref[Any]]) -> bool:
        return threading.get_ident() in self.threads and any(map(self.is_ours, refs))

    async def watch(self, future: Future[Any], refs: Sequence[Ref[Any]], spare: int) -> None:
        """Do as `block` does, on a loop that a plain method is running on its thread."""
        try:
            while not future.done:
                self._waits[threading.get_ident()] = refs, spare
                self._check_thread(refs, spare)
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(_RECHECK):
                        await future
        finally:
            self._waits.pop(threading.get_ident(), None)

    def block(
        self,
        block: Callable[[float | None], bool],
        timeout: float | None,
        refs: Sequence[Ref[Any]],
        spare: int,
    ) -> bool:
        """Wait by `block`, which takes a time-out, for as long as the wait can still end."""
        if (me := threading.get_ident()) != self.thread and me not in self.threads:
            return block(timeout)
        check = self._check_loop if me == self.thread else self._check_thread
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        try:
            self._waits[me] = refs, spare
            while True:
                check(refs, spare)
                left = deadline - time.monotonic()
                if (done := block(min(left, _RECHECK))) or left <= _RECHECK:
                    return done
        finally:
            self._waits.pop(me, None)

    def _check_loop(self, refs: Sequence[Ref[Any]], spare: int) -> None:
        if sum(map(self.is_ours, refs)) > spare:
            raise RuntimeError(
                "result() would wait for ever: the call is to this same actor, which cannot run it "
                "while it is blocked. Call the method on self, or await the ref in an async method."
            )

    def _check_thread(self, refs: Sequence[Ref[Any]], spare: int) -> None:
        """Raise if every thread is waiting for a call that needs one of them."""

        def is_stuck(refs: Sequence[Ref[Any]], spare: int) -> bool:
            return sum(map(self._cannot_start, filter(self.is_ours, refs))) > spare

        ordered = sum(map(self.needs_turn, filter(self.is_ours, refs)))
        if self.has_turn == threading.get_ident() and ordered > spare:
            raise RuntimeError(
                "This would wait for ever: the call is to this actor's own group, which is in "
                "lockstep and so runs one call at a time. Call the method on self."
            )
        waits = [self._waits.get(thread) for thread in list(self.threads)]
        stuck = sum(wait is not None and is_stuck(*wait) for wait in waits)
        count = self.thread_count if self.opened and not self.is_serial else 1
        if stuck >= count and is_stuck(refs, spare):
            raise RuntimeError(
                "This would wait for ever: the call is to this same actor, which has no thread "
                "free to run it. Call the method on self, or raise threads= and max_concurrency=."
            )

    def _cannot_start(self, ref: Ref[Any]) -> bool:
        if self.opened and self.calls.get(ref._id):
            return False  # it is urgent
        return not self.opened or self.is_serial or self.needs_thread(ref)
