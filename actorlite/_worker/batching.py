"""Gathers the calls to a method marked `@al.batch`, and runs them together.

One batch of a method runs at a time. Its callers are resumed as it ends, before anything else can
run, so a method may return views of a buffer that it will use again. A `call_timeout` counts from
the start of the batch.

In a group in lockstep a batch runs in a turn of its own. Its calls have started in one order, and
are cancelled in one order, so it has the same calls on every rank.
"""

import asyncio
import contextvars
import inspect
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence, Set
from time import monotonic
from types import CoroutineType
from typing import Any, NamedTuple, Protocol

import msgspec

from actorlite._core.future import Wakeup
from actorlite._core.tracebacks import copy_of
from actorlite._worker import call_timeouts

RunBatch = Callable[[Callable[[], None]], None]  # is given a function that ends its turn
StartClock = Callable[[], float]  # starts a call's `call_timeout`, and returns its seconds


class BatchTurns(Protocol):
    """Is the part of a `Lockstep` that gives batches their turns."""

    def offer_batch(self, name: str, run: RunBatch) -> None: ...

    def propose_batch(self, name: str, ranks: tuple[int, ...]) -> None: ...


_Ordered = tuple[BatchTurns, tuple[int, ...]]

# Is set in a call that runs in lockstep, and has the ranks that run it.
ordered_call = contextvars.ContextVar[_Ordered]("ordered_call")

# What runs a plain method for each loop that does not run them itself.
on_threads: dict[asyncio.AbstractEventLoop, Callable[[Callable[[], Any]], Awaitable[Any]]] = {}

MARK = "_actorlite_batch"  # the attribute of a wrapper that has its `BatchedMethod`

_NO_LISTS = str, bytes, tuple, Mapping, Set
_RETRY_SECONDS = 0.005


class BatchedMethod(NamedTuple):
    function: Callable[..., Any]
    parameters: int  # after self
    max_size: int
    wait: float


class BatchCall(msgspec.Struct, eq=False):
    """Holds one call until its batch has run."""

    args: Sequence[Any]
    kwargs: dict[str, Any]
    due: float
    batcher: "_Batcher"
    deliver: Callable[[list[Any]], None] | None  # gets its result or its exception, in a list
    start_clock: StartClock | None
    is_cancelled: Callable[[], bool] = bool

    def cancel(self) -> None:
        """Leave the batch, unless that has begun."""
        if self in self.batcher.waiting:
            del self.batcher.waiting[self]
            if self.deliver is not None:
                self.deliver([asyncio.CancelledError()])


_batchers: dict[tuple[Any, ...], "_Batcher"] = {}  # that have calls; each belongs to its loop


def batched_method(function: Any) -> BatchedMethod | None:
    """Describe a function if it is `al.batch`'s own wrapper, with no other decorator around it."""
    method: BatchedMethod | None = getattr(function, MARK, None)
    return method if method and method.function is getattr(function, "__wrapped__", None) else None


def add(
    method: BatchedMethod,
    instance: object,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    deliver: Callable[[list[Any]], None],
    start_clock: StartClock | None,
) -> BatchCall:
    if kwargs or len(args) != method.parameters:
        try:
            bound = inspect.signature(method.function).bind(instance, *args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{method.function.__qualname__}(): {error}") from None
        bound.apply_defaults()
        args, kwargs = bound.args[1:], bound.kwargs
    loop, ordered = asyncio.get_running_loop(), ordered_call.get(None)
    key = method.function, id(instance), loop, ordered
    if (batcher := _batchers.get(key)) is None:
        batcher = _batchers[key] = _Batcher(key, method, instance, loop, ordered)
    elif batcher.task is not None and batcher.task is asyncio.current_task():
        raise RuntimeError(
            f"This would wait for ever: {method.function.__qualname__}() runs one batch at a time, "
            "and is awaiting itself."
        )
    call = BatchCall(args, kwargs, monotonic() + method.wait, batcher, deliver, start_clock)
    batcher.waiting[call] = None
    batcher.schedule()
    return call


async def call_in_batch(
    method: BatchedMethod,
    instance: object,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    sees_it_out: bool = False,
    start_clock: StartClock | None = None,
) -> Any:
    """Give one call's result. With `sees_it_out`, a cancel waits for a batch that has begun."""

    def deliver(result: list[Any]) -> None:
        outcome.append(result.pop())
        wakeup.wake()

    wakeup, outcome = Wakeup(), list[Any]()
    call = add(method, instance, args, kwargs, deliver, start_clock)
    # A cancelled task resumes a turn of the loop later, which may be too late to leave the batch.
    call.is_cancelled = wakeup.cancelled
    del args, kwargs
    try:
        await wakeup
    except asyncio.CancelledError:
        if sees_it_out and not outcome and call not in call.batcher.waiting:
            await (wakeup := Wakeup())
        raise
    finally:
        call.deliver = None
        call.cancel()
    if isinstance(outcome[0], BaseException):
        raise outcome.pop()
    return outcome.pop()


class _Batcher:
    """Holds the calls to one method of one instance."""

    def __init__(
        self,
        key: tuple[Any, ...],
        method: BatchedMethod,
        instance: object,
        loop: asyncio.AbstractEventLoop,
        ordered: _Ordered | None,
    ) -> None:
        self._key = key
        self._method = method
        self._instance = instance
        self._loop = loop
        self._ordered = ordered
        self.waiting: dict[BatchCall, None] = {}
        self._timer: asyncio.Handle | None = None
        self._is_full = False  # so the timer is for now
        self._is_offered = False  # to the lockstep, which will have it `_take` a batch
        self._taken = deque[list[BatchCall]]()  # the first is running
        self.task: asyncio.Task[None] | None = None

    def schedule(self) -> None:
        if not self.waiting:
            if not (self._taken or self._timer or self._is_offered):
                _batchers.pop(self._key, None)
            return
        if self._ordered is not None and not self._is_offered:
            self._is_offered = True
            self._ordered[0].offer_batch(self._name, self._take)
        if self._ordered is None and self._taken:
            return  # the next batch grows meanwhile
        if len(self.waiting) >= self._method.max_size and not self._is_full:
            if self._timer is not None:
                self._timer.cancel()
            self._timer, self._is_full = self._loop.call_soon(self._on_due), True
        elif self._timer is None:
            self._timer = self._loop.call_later(
                next(iter(self.waiting)).due - monotonic(), self._on_due
            )

    @property
    def _name(self) -> str:
        return f"{self._method.function.__qualname__}{self._ordered[1] if self._ordered else ''}"

    def _on_due(self) -> None:
        if self._ordered is None:
            self._take(None)
        else:
            self._ordered[0].propose_batch(self._name, self._ordered[1])
            # That turn may go to another instance of the class, so we ask until we have had one.
            self._timer = self._loop.call_later(_RETRY_SECONDS, self._on_due)

    def _take(self, end_turn: Callable[[], None] | None) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer, self._is_full, self._is_offered = None, False, False
        calls = []
        for call in self.waiting:
            if not call.is_cancelled():
                calls.append(call)
            if len(calls) == self._method.max_size:
                break
        for call in calls:
            del self.waiting[call]
        if calls:
            self._taken.append(calls)
        if self._ordered is not None or not calls:
            self.schedule()
        if calls and len(self._taken) == 1:
            self._run(calls, end_turn)
        elif end_turn is not None:
            end_turn()

    def _run(self, calls: list[BatchCall], end_turn: Callable[[], None] | None) -> None:
        function, loop = self._method.function, self._loop
        columns = map(list, zip(*[call.args for call in calls], strict=True))
        named = {name: [call.kwargs[name] for call in calls] for name in calls[0].kwargs}
        clocks = [call.start_clock for call in calls if call.start_clock and call.deliver]
        limits: list[float] = []

        def work() -> Any:
            limits.extend(start() for start in clocks)
            return function(self._instance, *columns, **named)

        if loop in on_threads and not inspect.iscoroutinefunction(function):
            self.task = loop.create_task(self._await(on_threads[loop](work), end_turn))
            return
        try:
            results = work()
        except BaseException as error:
            results = [error] * len(calls)
        if type(results) is not CoroutineType:
            self._finish(results, end_turn)
            return
        limited = self._within(limits[0], results) if limits else results
        self.task = loop.create_task(self._await(limited, None))
        if end_turn is not None:  # if it has no await, then its callers have been resumed by then
            loop.call_soon(loop.call_soon, end_turn)

    async def _within(self, seconds: float, work: Awaitable[Any]) -> Any:
        """Cancel a batch that runs too long, which the cancelling of its calls does not do."""
        try:
            async with asyncio.timeout(seconds) as limit:
                return await work
        except TimeoutError:
            if not limit.expired():
                raise
        raise call_timeouts.timed_out(f"{self._method.function.__qualname__}()", seconds)

    async def _await(self, work: Awaitable[Any], end_turn: Callable[[], None] | None) -> None:
        try:
            results = await work
        except BaseException as error:
            results = [error] * len(self._taken[0])
        self._loop.call_soon(self._finish, results, end_turn)  # as no task can resume another

    def _finish(self, results: Any, end_turn: Callable[[], None] | None) -> None:
        calls, self.task = self._taken[0], None
        try:
            for call, outcome in zip(calls, self._one_each(results, len(calls)), strict=True):
                deliver, call.deliver = call.deliver, None
                if deliver is not None:
                    deliver([copy_of(outcome) if isinstance(outcome, BaseException) else outcome])
        finally:
            self._taken.popleft()
            if end_turn is not None:
                end_turn()
            if self._taken:
                self._loop.call_soon(self._run, self._taken[0], None)
            self.schedule()

    def _one_each(self, results: Any, count: int) -> list[Any]:
        name = f"{self._method.function.__qualname__}() is batched"
        try:
            # A tuple is more likely several results for the whole batch than one for each call.
            if type(results) is not list and (
                isinstance(results, _NO_LISTS) or not isinstance(results, Iterable)
            ):
                raise TypeError(
                    f"{name}, so it must return a list, and not {type(results).__name__}."
                )
            listed = list(results)
        except Exception as error:
            return [error] * count
        if len(listed) == count:
            return listed
        text = f"{name}, and returned {len(listed):,} results for {count:,} calls."
        return [ValueError(f"{text} Return one for each call, in order.")] * count
