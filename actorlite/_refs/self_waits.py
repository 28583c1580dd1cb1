"""Turns an actor's wait for a call that it would have to run itself into an error."""

from __future__ import annotations

import asyncio
import math
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from actorlite._core.future import Future
from actorlite._rpc.messages import RefId

if TYPE_CHECKING:
    from actorlite._refs.ref import Ref

_RECHECK = 0.25  # another process's call may still be on its way here when the wait begins


class SelfWaits:
    """In the driver it stays empty, and objects to nothing."""

    def __init__(self) -> None:
        self.calls: dict[RefId, bool] = {}  # to this actor, and unanswered; with whether urgent
        self.thread: int | None = None  # the one that runs them
        self.task: asyncio.Task[Any] | None = None  # while it runs, no other call can start
        self.opened = False  # __init__ has ended, so an urgent call can

    def _is_ours(self, ref: Ref[Any]) -> bool:
        return ref._id in self.calls and not ref._slot.done  # its caller's death also settles it

    def check_await(self, ref: Ref[Any]) -> None:
        if self.task is None or not self._is_ours(ref) or (self.opened and self.calls.get(ref._id)):
            return
        if asyncio.current_task() is self.task:
            raise RuntimeError(
                "This would wait for ever: the call is to this same actor, which starts no other "
                "call during __init__ or with max_concurrency=1. Call the method on self instead."
            )

    def block(
        self, pending: Future[Any], refs: Sequence[Ref[Any]], spare: int, timeout: float | None
    ) -> bool:
        """Block for `pending`, which needs all but `spare` of `refs` to finish."""
        if pending.done or threading.get_ident() != self.thread:
            return pending.block(timeout)
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while sum(map(self._is_ours, refs)) <= spare:
            left = deadline - time.monotonic()
            if pending.block(min(left, _RECHECK)) or left <= _RECHECK:
                return pending.done
        raise RuntimeError(
            "result() would wait for ever: the call is to this same actor, which cannot run it "
            "while it is blocked. Call the method on self, or await the ref in an async method."
        )
