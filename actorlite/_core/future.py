"""Defines a future that any thread can settle, and that any loop or thread can wait for."""

import asyncio
import math
import queue
import threading
import time
from collections.abc import Callable, Generator, Iterable
from contextvars import Context
from functools import partial
from typing import Any, Generic, TypeVar

from actorlite._core.lock import holds_state_lock, without_state_lock
from actorlite._core.tracebacks import copy_of, without_frames

T = TypeVar("T")
Posts = list[tuple[Callable[[Any], object], Any]]

_NAP_SECONDS = 0.25
_LOCKED_SECONDS = 0.001


class _Thread(threading.local):
    posts: dict[asyncio.AbstractEventLoop, Posts] | None = None  # during `batched`
    may_block = True  # not so on the thread that does the settling
    # While a user's thread reads messages, this runs a callback on one of ours instead.
    defer: Callable[[Callable[[], object]], None] | None = None


this_thread = _Thread()

# A thread that sleeps on a future counts on another to read the message that settles it.
sleepers: set[object] = set()
before_sleep: list[Callable[[], None]] = []


def rely_on_io_thread() -> None:
    """Make sure that the I/O thread is reading messages, as this one will not."""
    for callback in before_sleep:
        callback()


def reraise_if_interrupt(error: OSError) -> None:
    """Raise the error again if a signal handler raised it, which its lack of an errno shows."""
    if error.errno is None:
        raise error


def _sleep_on(gate: "queue.SimpleQueue[None]", seconds: float) -> None:
    """Sleep until the gate opens or the time is up.

    The main thread sleeps in short naps, because only it runs signal handlers. A Ctrl-C that comes
    just before it falls asleep, or lands on another thread, would otherwise be lost.
    """
    on_main = threading.get_ident() == threading.main_thread().ident
    nap, deadline = _NAP_SECONDS if on_main else threading.TIMEOUT_MAX, time.monotonic() + seconds
    while True:
        try:
            return gate.get(timeout=min(seconds, nap))
        except queue.Empty:
            if seconds <= nap:
                return None
        seconds = max(deadline - time.monotonic(), 0)


def post(loop: asyncio.AbstractEventLoop, callback: Callable[[T], object], argument: T) -> None:
    """Run `callback(argument)` on another thread's loop."""
    posts = this_thread.posts
    if posts is None:
        _hand_over(loop, [(callback, argument)])
    elif loop in posts:
        posts[loop].append((callback, argument))
    else:
        posts[loop] = [(callback, argument)]


def batched(work: Callable[[], object]) -> None:
    """Do `work`, then wake each loop once for all that it posted.

    Waking a loop for each message would make two threads trade the GIL for each message.
    """
    posts = this_thread.posts = {}
    try:
        work()
    finally:
        this_thread.posts = None
        hand_over(posts)


def hand_over(
    posts: dict[asyncio.AbstractEventLoop, Posts], mine: asyncio.AbstractEventLoop | None = None
) -> None:
    """Wake each loop but `mine` for its posts. Doing so twice is harmless."""
    for loop, callbacks in posts.items():
        if loop is not mine:
            _hand_over(loop, callbacks)


def _hand_over(loop: asyncio.AbstractEventLoop, posts: Posts) -> None:
    try:  # noqa: SIM105 - suppress() costs a microsecond on every call
        loop.call_soon_threadsafe(run_posts, posts)
    except RuntimeError:
        pass  # the loop has closed, and its waiters with it


def run_posts(posts: Posts) -> None:
    posts.reverse()
    try:
        while True:  # Python 3.13 lets an interrupt in `while posts` skip the `finally`
            if not posts:
                return
            callback, argument = posts.pop()
            callback(argument)
    finally:
        if posts:  # a task has let SystemExit or KeyboardInterrupt out; the others still wake
            asyncio.get_running_loop().call_soon(run_posts, posts[::-1])


class Wakeup(asyncio.Future[None]):
    """This asyncio future has one waiting task, which `wake` resumes at once.

    An ordinary future resumes it a turn of the loop later, and that turn is a twentieth of a
    round trip.
    """

    _resume: tuple[Callable[[Any], object], Context] | None = None

    def add_done_callback(
        self, fn: Callable[[Any], object], /, *, context: Context | None = None
    ) -> None:
        if self._resume is None and context is not None and not self.done():
            self._resume = fn, context
        else:
            super().add_done_callback(fn, context=context)

    def cancel(self, msg: Any = None) -> bool:
        if self._resume is not None:
            (fn, context), self._resume = self._resume, None
            super().add_done_callback(fn, context=context)
        return super().cancel(msg)

    def wake(self) -> None:
        if not self.done():
            self.set_result(None)
            if self._resume is not None:
                (fn, context), self._resume = self._resume, None
                context.run(fn, self)
                del fn  # on Python 3.12, the traceback of the task's exception keeps this frame


class Future(Generic[T]):
    """A future holds a value or an exception. The thread that was handed the job settles it once.

    It needs no lock: a subscriber and the settler may both see the other's write, and then the
    one that pops the callback from the dictionary calls it.

    Ctrl-C can cut a callback short on a user's thread. So a user's thread that has read a message
    runs only the *repeatable* ones, which it is harmless to run again, and defers the others.
    """

    __slots__ = ("done", "value", "error", "callbacks")
    value: T

    def __init__(self) -> None:
        self.done = False
        self.error: BaseException | None = None
        self.callbacks: dict[Callable[[], object], bool] = {}  # and whether each is repeatable

    def settle(self, value: T) -> None:
        self.value = value
        self.notify()

    def fail(self, error: BaseException) -> None:
        self.error = error if error.__traceback__ is None else without_frames(error)
        self.notify()

    def settle_by(self, job: Callable[..., T], *args: object) -> None:
        """Run the job, and hold what it returns or raises."""
        try:
            value = job(*args)
        except Exception as error:
            self.fail(error)
        else:
            self.settle(value)

    def offer(self, value: T) -> None:
        """Settle the future unless it is settled already. A repeatable callback may call this."""
        if not self.done:
            self.value, self.done = value, True
        self.notify()

    def notify(self) -> None:
        """Mark the future as settled, and run the callbacks that have not run yet."""
        self.done = True
        callbacks = self.callbacks
        if callbacks:
            for callback, repeatable in list(callbacks.items()):
                if repeatable:
                    callback()
                    callbacks.pop(callback, None)
                elif this_thread.defer is not None:
                    this_thread.defer(self.notify)
                elif callbacks.pop(callback, None) is not None:
                    callback()

    @property
    def watchers(self) -> int:
        return len(self.callbacks)

    def subscribe(self, callback: Callable[[], object], repeatable: bool = False) -> None:
        """Run the callback on the thread that settles the future, or at once if it is settled."""
        self.callbacks[callback] = repeatable
        if self.done and self.unsubscribe(callback):
            callback()

    def unsubscribe(self, callback: Callable[[], object]) -> bool:
        """Remove the callback, and return whether that has kept it from being called."""
        return self.callbacks.pop(callback, None) is not None

    def __await__(self) -> Generator[Any, None, None]:
        """Wait until the future is settled, with a value or with an exception."""
        if holds_state_lock():  # in a signal handler, where only blocking gives the lock up
            while not self.block(_LOCKED_SECONDS):
                yield
        elif not self.done:
            if this_thread.may_block:
                rely_on_io_thread()
            yield from self.sleep(asyncio.get_running_loop())

    def sleep(self, loop: asyncio.AbstractEventLoop) -> Generator[Any, None, None]:
        """Suspend the running task until the future is settled, whoever is reading messages."""
        future = Wakeup(loop=loop)
        wake = partial(post, loop, Wakeup.wake, future)
        self.subscribe(wake, True)
        try:
            yield from future
        finally:
            self.callbacks.pop(wake, None)

    def block(self, timeout: float | None = None) -> bool:
        """Block this thread until the future is settled, and return False on a time-out."""
        if not self.done:
            if not this_thread.may_block:
                raise RuntimeError(
                    "result() would wait for ever on actorlite's I/O thread, where the garbage "
                    "collector has run this finalizer. In __del__, make the call and do not wait."
                )
            gate: queue.SimpleQueue[None] = queue.SimpleQueue()
            wake = partial(gate.put, None)
            try:
                sleepers.add(gate)
                self.subscribe(wake, True)
                rely_on_io_thread()
                seconds = math.inf if timeout is None else max(float(timeout), 0)
                without_state_lock(_sleep_on, gate, seconds)
            finally:
                sleepers.discard(gate)
                self.callbacks.pop(wake, None)
        return self.done

    def result(self) -> T:
        """Return the value of a settled future, or raise a copy of its exception."""
        if self.error is not None:
            raise copy_of(self.error)
        return self.value


def settled(value: T) -> Future[T]:
    future: Future[T] = Future()
    future.settle(value)
    return future


P = TypeVar("P", bound=Future[Any])


def until(outcomes: Iterable[P], decides: Callable[[P], object]) -> Future[P | None]:
    """Return a future for the first outcome that `decides` accepts, or None if there is none.

    Settle the returned future yourself to call off the wait.
    """
    race: Future[P | None] = Future()
    watches: dict[P, Callable[[], None]] = {}

    def on_settled(outcome: P) -> None:
        if decides(outcome):
            race.offer(outcome)
        else:
            waiting.discard(outcome)
            if not waiting:
                race.offer(None)

    def unwatch() -> None:
        for outcome, callback in list(watches.items()):
            if not outcome.done:  # one that is may yet have to run its callback again
                outcome.unsubscribe(callback)

    outcomes = dict.fromkeys(outcomes)
    waiting = set(outcomes)
    for outcome in outcomes:
        if not race.done:
            callback = watches[outcome] = partial(on_settled, outcome)
            outcome.subscribe(callback, True)
    if not outcomes:
        race.settle(None)
    race.subscribe(unwatch, True)
    return race


async def wait_until(outcomes: Iterable[P], decides: Callable[[P], object]) -> P | None:
    race = until(outcomes, decides)
    try:
        await race
        return race.value
    finally:
        if not race.done:
            race.settle(None)


async def wait_first(*outcomes: Future[Any]) -> None:
    await wait_until(outcomes, lambda _: True)


def has_failed(outcome: Future[Any]) -> bool:
    return outcome.error is not None
