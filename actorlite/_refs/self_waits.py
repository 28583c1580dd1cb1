"""Turns an actor's wait for a call that it would have to run itself into an error."""

import asyncio
import math
import threading
import time
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple

from actorlite._core.future import Future
from actorlite._core.operation import (
    Waitable,
)
from actorlite._refs.ref import Ref
from actorlite._rpc.messages import RefId

_RECHECK = 0.25  # another process's call may still be on its way here when the wait begins


class SelfWaits:
    """Tracks the unanswered calls to this actor. In the driver it stays empty."""

    def __init__(self) -> None:
        self.calls: dict[RefId, bool] = {}  # to this actor, and unanswered; with whether urgent
        self.thread: int | None = None  # the one that runs them
        self.task: asyncio.Task[Any] | None = None  # while it runs, no other call can start
        self.opened = False  # __init__ has ended, so an urgent call can

    def is_ours(self, ref: Ref[Any]) -> bool:
        return ref._id in self.calls and not ref._slot.done  # its caller's death also settles it

    def guard(self, future: Future[Any], refs: Sequence[Ref[Any]], spare: int = 0) -> Waitable:
        """Return what to wait on for `future`, which needs all but `spare` of `refs` to finish."""
        return future if self.thread is None else _Guard(self, future, refs, spare)


class _Guard(NamedTuple):
    """Stands in front of a future, and raises if the wait for it could never end."""

    waits: SelfWaits
    future: Future[Any]
    refs: Sequence[Ref[Any]]
    spare: int

    def __await__(self) -> Generator[Any, None, None]:
        waits = self.waits
        if waits.task is not None and asyncio.current_task() is waits.task:
            ours = filter(waits.is_ours, self.refs)
            if sum(not (waits.opened and waits.calls.get(ref._id)) for ref in ours) > self.spare:
                raise RuntimeError(
                    "This would wait for ever: the call is to this same actor, which starts no "
                    "other call during __init__ or with max_concurrency=1. Call the method on self "
                    "instead."
                )
        return self.future.__await__()

    def block(self, timeout: float | None = None) -> bool:
        future = self.future
        if future.done or threading.get_ident() != self.waits.thread:
            return future.block(timeout)
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while sum(map(self.waits.is_ours, self.refs)) <= self.spare:
            left = deadline - time.monotonic()
            if future.block(min(left, _RECHECK)) or left <= _RECHECK:
                return future.done
        raise RuntimeError(
            "result() would wait for ever: the call is to this same actor, which cannot run it "
            "while it is blocked. Call the method on self, or await the ref in an async method."
        )
