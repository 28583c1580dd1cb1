"""Waits for a future by reading messages, on a blocked thread or on an event loop.

A wait *spins* for a moment before it sleeps, because waking a core that has gone idle takes longer
than a whole call. On a loop it spins in slices, and the loop has a turn after each. It spins for
longer while no other thread wants its core.
"""

import asyncio
import contextlib
import contextvars
import io
import math
import os
import resource
import select
import weakref
from collections.abc import Callable, Generator, Mapping
from time import monotonic
from typing import Any

from actorlite._core import forks
from actorlite._core.future import Future, Posts, reraise_if_interrupt, run_posts, this_thread
from actorlite._core.lock import holds_state_lock
from actorlite._rpc.buffers import Take
from actorlite._rpc.poller import MUTE_SECONDS, Poller

SPIN_SECONDS = 300e-6
EXTRA_SECONDS = 700e-6
PATIENT_SECONDS = 10e-3  # in place of those, where a GPU would wait for a sleeping core

_SLICE = 50e-6  # about as long as the loop's other callbacks
_BUSY_TURN = 100e-6  # a loop that takes this long for a turn has better things to do than spin
_MISS, _MOST_CREDIT, _TRY_EVERY = 4, 32, 32
_THREAD = resource.RUSAGE_THREAD
_ONE = (1).to_bytes(8, "little")


class SpinCredit:
    """Guesses whether a spin will pay. It has no lock, since it is only a guess.

    A spin that gets its message earns 1, and one that misses costs `_MISS`. Without credit, only an
    occasional wait spins, to find out whether that has changed.
    """

    __slots__ = ("extra_seconds", "_credit", "_skipped", "_preempted")

    def __init__(self) -> None:
        self._credit, self._skipped, self._preempted = _MISS, 0, 0
        self.extra_seconds = EXTRA_SECONDS

    def allows(self) -> bool:
        if self._credit:
            return True
        self._skipped += 1
        return not self._skipped % _TRY_EVERY

    def extends(self, deadline: float) -> bool:
        """Let a spin outlast its deadline, unless the thread has lately had to give up its core."""
        before, self._preempted = self._preempted, resource.getrusage(_THREAD).ru_nivcsw
        return before == self._preempted and monotonic() < deadline + self.extra_seconds

    def record(self, hit: bool) -> None:
        if not hit:
            self._credit = max(self._credit - _MISS, 0)
        elif self._credit < _MOST_CREDIT:
            self._credit += 1


class LoopReader:
    """Has one event loop read the connections whenever it is idle. It belongs to that loop."""

    def __init__(self, poller: Poller, loop: asyncio.AbstractEventLoop) -> None:
        self.wait_credit = SpinCredit()
        self.takers: Mapping[type, Take] = poller.takers
        self.after_read: Callable[[], None] | None = None  # an actor's, whose loop always reads
        self._poller = poller
        self._epoll = poller.epoll  # keeps its descriptor from reuse while the loop watches that
        self._loop = loop
        self._attached = False
        self._context = contextvars.Context()  # callbacks must not keep a caller's variables alive
        self._idle_credit = SpinCredit()
        self._spinning = False  # one task or callback at a time
        self._idle_until = 0.0  # while an idle actor spins
        self._is_idle: Callable[[], bool] | None = None  # see `stay_awake`

    def stay_awake(self, is_idle: Callable[[], bool]) -> None:
        """Have an idle actor spin for much longer, and through messages that bring it no work.

        A stage of a GPU pipeline has its turn every few milliseconds. If its core sleeps between,
        the call starts late and then runs with cold caches, while the GPU waits.
        """
        self._is_idle, self._idle_credit.extra_seconds = is_idle, PATIENT_SECONDS

    def attach(self) -> None:
        self._context.copy().run(self._loop.add_reader, self._epoll.fileno(), self._on_readable)
        self._attached = True

    def detach(self) -> None:
        self._attached = False
        self._loop.remove_reader(self._epoll.fileno())

    def close(self) -> None:
        """Detach it, from any thread."""
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self.detach)

    def wait(self, future: Future[Any]) -> Generator[Any, None, None]:
        if not self._attached:
            self.attach()
        now = self._poller.mute()
        if not self._spinning and self.wait_credit.allows():
            deadline = now + SPIN_SECONDS
            try:
                self._spinning = True
                yield
                while not future.done and monotonic() < now + _BUSY_TURN:
                    if now >= deadline and not self.wait_credit.extends(deadline):
                        break
                    self.read_for(_SLICE)
                    if not future.done:
                        now = monotonic()
                        yield
            finally:
                self._spinning = False
            if future.done or now >= deadline:
                self.wait_credit.record(future.done)
        if not future.done:
            yield from future.sleep(self._loop)

    def read_for(self, seconds: float = 0.0) -> None:
        """Poll until anything comes, from inside a task or a call. A new call starts after that."""
        if self._read_until(monotonic() + seconds) and self.after_read is not None:
            self._loop.call_soon(self.after_read, context=self._context)

    def expect_call(self) -> None:
        """Note that the actor has nothing left to do, and that its next call may come soon."""
        now = self._poller.mute()
        if self._idle_credit.allows():
            self._idle_until = now + SPIN_SECONDS
            if not self._spinning:
                self._spinning = True
                self._loop.call_soon(self._spin_while_idle, context=self._context)

    def _spin_while_idle(self) -> None:
        try:
            if self._idle_until and self._read_until(monotonic() + _SLICE):
                self._after_read()
        finally:
            until = self._idle_until
            if until and monotonic() > until and not self._idle_credit.extends(until):
                self._idle_until = 0.0
                self._idle_credit.record(False)
            if self._idle_until:
                self._loop.call_soon(self._spin_while_idle, context=self._context)
            else:
                self._spinning = False

    def _read_until(self, deadline: float) -> bool:
        """Poll until anything comes, and return False if nothing does."""
        take_ready, takers, loop = self._poller.take_ready, self.takers, self._loop
        due: Posts = []
        try:
            while True:  # Python 3.13 lets an interrupt in a loop's condition skip the `except`
                if take_ready(takers, loop, due):
                    break
                os.sched_yield()  # the peer may be waiting for this very core
                if monotonic() > deadline:
                    return False
            if due:
                loop.call_soon(run_posts, due)
            return True
        except BaseException:
            loop.call_soon(run_posts, due)
            raise

    def _on_readable(self) -> None:
        if self.after_read is None and monotonic() > self._poller.muted_until:
            self.detach()  # nobody has waited for some time, so the I/O thread is reading
            return
        due: Posts = []
        try:
            has_read = self._poller.take_ready(self.takers, self._loop, due)
            if due:
                run_posts(due)
        except BaseException:
            self._loop.call_soon(run_posts, due)
            raise
        if has_read and self.after_read is not None:
            self._after_read()

    def _after_read(self) -> None:
        assert self.after_read is not None
        until, self._idle_until, now = self._idle_until, 0.0, monotonic()
        self.after_read()
        if self._is_idle is not None and not self._idle_until and self._is_idle():
            self._idle_until = until
        elif until:  # only now, as that would delay the call
            self._idle_credit.record(now < until + self._idle_credit.extra_seconds)


class Waiter:
    """Waits for futures that a message will settle. Any thread may use it."""

    def __init__(self, poller: Poller) -> None:
        self._poller = poller
        self._credit = SpinCredit()
        self._loops = weakref.WeakValueDictionary[int, LoopReader]()  # each is kept by its loop
        self._leader: dict[int, object] = {}  # a lock that knows its holder, even after Ctrl-C
        self._bell = forks.private(io.FileIO(os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC), "r+"))

    def be_patient(self) -> None:
        """Have waits spin for much longer, as this process drives GPUs and has cores to spare."""
        for credit in self._credit, *(each.wait_credit for each in list(self._loops.values())):
            credit.extra_seconds = PATIENT_SECONDS

    def reader_of(self, loop: asyncio.AbstractEventLoop) -> LoopReader:
        if (reader := self._loops.get(id(loop))) is None:
            reader = self._loops[id(loop)] = LoopReader(self._poller, loop)
            reader.wait_credit.extra_seconds = self._credit.extra_seconds
        return reader

    def wait(self, future: Future[Any]) -> Generator[Any, None, None]:
        """Wait on the running loop until the future is settled."""
        if future.done or self._cannot_read() or self._is_in_the_way():
            return future.__await__()
        return self.reader_of(asyncio.get_running_loop()).wait(future)

    def block(self, future: Future[Any], timeout: float | None) -> bool:
        """Block this thread until the future is settled, and return False on a time-out."""
        if future.done or self._cannot_read() or self._is_in_the_way():
            return future.block(timeout)
        now, token = self._poller.mute(), object()
        deadline = math.inf if timeout is None else now + float(timeout)
        try:
            # One blocked thread reads for all. Several would only wake each other.
            if self._leader.setdefault(0, token) is token:
                self._read_until_settled(future, now, deadline)
        finally:
            if 0 in self._leader and self._leader[0] is token:
                del self._leader[0]
        return future.done or future.block(None if timeout is None else deadline - monotonic())

    def read_now(self) -> None:
        """Take the answers that have arrived, for code that is about to look without waiting."""
        if not self._cannot_read():
            self._poller.take_ready(self._poller.takers)

    def close(self) -> None:
        self._bell.close()
        for reader in list(self._loops.values()):
            reader.close()

    def _cannot_read(self) -> bool:
        """Return whether this is the I/O thread, or a signal handler in the middle of a read."""
        return holds_state_lock() or not this_thread.may_block or self._bell.closed

    def _is_in_the_way(self) -> bool:
        until = self._poller.serving_until
        return bool(until) and monotonic() < until

    def _read_until_settled(self, future: Future[Any], now: float, deadline: float) -> None:
        """Read until the future is settled, the time is up, or nothing has come for some time."""
        poller = self._poller
        take_ready, takers = poller.take_ready, poller.takers
        if now >= deadline:
            take_ready(takers)
        elif self._credit.allows():
            until, extends = now + SPIN_SECONDS, self._credit.extends
            while not future.done and (now := monotonic()) < deadline:
                if now > until and not extends(until):
                    break
                if not take_ready(takers):
                    os.sched_yield()  # the peer may be waiting for this very core
            self._credit.record(future.done)
        while not future.done and self._sleep(future, min(deadline - monotonic(), MUTE_SECONDS)):
            take_ready(takers)
            if poller.mute() > deadline or self._is_in_the_way():
                return

    def _sleep(self, future: Future[Any], seconds: float) -> bool:
        """Sleep until a message comes or another thread settles the future. Say if either did."""
        sleep, epoll, ring = select.poll(), self._poller.epoll, self._ring
        try:
            sleep.register(epoll, select.POLLIN)
            sleep.register(bell := self._bell.fileno(), select.POLLIN)
            future.subscribe(ring, repeatable=True)
            events = sleep.poll(max(seconds, 0) * 1000)
            if (bell, select.POLLIN) in events:
                self._bell.read(len(_ONE))
            return bool(events) and not self._bell.closed
        except ValueError:
            if not self._bell.closed:
                raise
            return False
        except OSError as error:  # poll() refuses more descriptors than the process's limit
            reraise_if_interrupt(error)
            return False
        finally:
            future.unsubscribe(ring)

    def _ring(self) -> None:
        with contextlib.suppress(ValueError):  # it has closed
            self._bell.write(_ONE)
