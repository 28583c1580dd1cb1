"""Turns an actor's wait for a call that it would have to run itself into an error."""

import asyncio
import math
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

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

    def block(
        self,
        block: Callable[[float | None], bool],
        timeout: float | None,
        refs: Sequence[Ref[Any]],
        spare: int,
    ) -> bool:
        """Wait by `block`, which takes a time-out, for as long as the wait can still end."""
        if threading.get_ident() != self.thread:
            return block(timeout)
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while sum(map(self.is_ours, refs)) <= spare:
            left = deadline - time.monotonic()
            if (done := block(min(left, _RECHECK))) or left <= _RECHECK:
                return done
        raise RuntimeError(
            "result() would wait for ever: the call is to this same actor, which cannot run it "
            "while it is blocked. Call the method on self, or await the ref in an async method."
        )
