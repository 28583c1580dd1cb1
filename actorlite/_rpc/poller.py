"""Polls a process's connections, for the I/O thread and for users' threads that are waiting.

A message that goes by way of the I/O thread costs two wake-ups, which is several times its work. So
a thread that waits for a call reads the connections itself. The rules:

1. A waiting thread *takes* calls and their answers, and holds `state_lock` while it does. At any
   other message it leaves the connection to the I/O thread, so a link's messages stay in order.
2. A message stays in its buffer until the step that acts on it, and that step has no call in it.
   So after Ctrl-C, or while a signal handler waits, the I/O thread can go on from there.
3. A wait *mutes* the I/O thread, which messages would otherwise wake for nothing. That outlasts the
   wait, because the next replies often come before the next wait has begun.
4. A timer unmutes it `MUTE_SECONDS` after the last wait, so no user's code keeps a message unread
   for longer. Whoever knows that it will not be reading unmutes it at once.
"""

import asyncio
import select
import socket
from collections.abc import Callable, Mapping
from functools import partial
from time import monotonic
from typing import Any

from actorlite._core import future as futures
from actorlite._core.future import Future, Posts, batched, hand_over, this_thread
from actorlite._core.lock import holds_state_lock, state_lock
from actorlite._core.threads import IoThread
from actorlite._core.timer import Timer
from actorlite._rpc.buffers import ReceiveBuffer, Take, Turn
from actorlite._rpc.link import Link

MUTE_SECONDS = 0.02

_RENEW_SECONDS = MUTE_SECONDS / 4
_NEEDED_SECONDS = 0.25  # after a peer has waited for the I/O thread, since it may well do so again
_MOST_READY = 64


class Poller:
    """Holds the epoll set of all connections. `state_lock` guards it and their buffers."""

    def __init__(self, io: IoThread, handle: Callable[[Link, ReceiveBuffer], object]) -> None:
        """`handle` acts on all the messages in a buffer, on the I/O thread."""
        self.epoll = select.epoll()
        self.takers: dict[type, Take] = {}  # that are safe on any user's thread
        self.more_takers: list[dict[type, Take]] = []  # each has those, and some for one loop
        self.settled: list[Future[Any]] = []  # by a taker, and their subscribers not told yet
        self.muted_until = 0.0
        self.serving_until = 0.0  # see `note_serving`
        self._io = io
        self._handle = handle
        self._connections: dict[int, tuple[Link, ReceiveBuffer]] = {}
        self._gate = select.epoll()  # holds `epoll`, so that one system call mutes all of it
        self._gate.register(self.epoll, select.EPOLLIN)
        self._muted = False
        self._needed_until = 0.0
        self._timer = Timer(MUTE_SECONDS)
        self._renew_at = 0.0  # when a mute is next worth a system call
        futures.before_sleep.append(self.unmute)
        io.call(io.loop.add_reader, self._gate.fileno(), batched, self._read_ready)
        io.call(io.loop.add_reader, self._timer.file.fileno(), self._on_timer)

    # On the I/O thread

    def add(self, link: Link, sock: socket.socket) -> ReceiveBuffer:
        buffer = ReceiveBuffer(sock)
        self._connections[sock.fileno()] = link, buffer
        self.epoll.register(sock, select.EPOLLIN)
        return buffer

    def remove(self, buffer: ReceiveBuffer) -> None:
        """Stop reading a connection, and close it."""
        with state_lock:
            self.epoll.unregister(buffer.sock)
            del self._connections[buffer.sock.fileno()]
            buffer.close()

    def close(self) -> None:
        """Stop polling, after every connection has been removed."""
        with state_lock:
            if not self._gate.closed:
                futures.before_sleep.remove(self.unmute)
                self._io.loop.remove_reader(self._gate.fileno())
                self._io.loop.remove_reader(self._timer.file.fileno())
                self._gate.close()
                self._timer.file.close()
                self._muted = False
                # A user's loop may still watch the set, which closes when the last one lets go.
                self.epoll = self._gate

    def read(self, link: Link, buffer: ReceiveBuffer) -> bool:
        """Read once from a connection and act on its messages. Returns whether more may come."""
        with state_lock:
            if buffer.closed:
                return False
            buffer.turn = Turn.IO_THREAD
            received = buffer.receive()
        while True:
            self._handle(link, buffer)
            with state_lock:
                if buffer.closed:
                    return False
                if not buffer.has_frame:  # a waiting thread may have added to it meanwhile
                    buffer.turn = None
                    return received

    def note_needed(self) -> None:
        """Keep the I/O thread unmuted for a while."""
        self._needed_until = monotonic() + _NEEDED_SECONDS
        self.unmute()

    def note_serving(self) -> None:
        """Have waiting threads leave the reading to this one, as most messages are now for it."""
        self.serving_until = self._needed_until = monotonic() + MUTE_SECONDS
        if self._muted:
            self.unmute()

    def _read_ready(self) -> None:
        for descriptor, _ in self.epoll.poll(0, _MOST_READY):
            if connection := self._connections.get(descriptor):
                self.read(*connection)

    def _catch_up(self) -> None:
        """Finish whatever a user's thread was doing here when it was interrupted."""
        with state_lock:
            self._open_gate()
            settled, self.settled[:] = self.settled[:], ()
            left = [each for each in list(self._connections.values()) if each[1].turn is not None]
        for future in settled:
            future.notify()
        for connection in left:
            self.read(*connection)

    def _on_timer(self) -> None:
        with state_lock:
            if self._timer.has_expired():
                self._open_gate()

    # On any thread

    def add_takers(self, takers: Mapping[type, Take]) -> None:
        for table in (self.takers, *self.more_takers):
            table.update(takers)

    def mute(self) -> float:
        """Keep messages from waking the I/O thread for the next moments, and return the time."""
        now = monotonic()
        self.muted_until = now + MUTE_SECONDS
        if now > self._renew_at and now > self._needed_until and not futures.sleepers:
            try:
                with state_lock:
                    self._close_gate(now)
            except BaseException:
                self._io.call(self._catch_up)
                raise
        return now

    def unmute(self) -> None:
        if holds_state_lock():  # so this may be a signal handler, in the middle of any step here
            self._io.call(self._catch_up)
        elif self._muted:
            with state_lock:
                self._open_gate()

    def take_ready(
        self,
        takers: Mapping[type, Take],
        loop: asyncio.AbstractEventLoop | None = None,
        due: Posts | None = None,
    ) -> bool:
        """Take what has arrived, on a user's thread, and return False if nothing has.

        A loop that calls this gets its callbacks in `due`, where an interrupt cannot lose them.
        """
        try:
            ready = self.epoll.poll(0, _MOST_READY)
        except ValueError:
            if not self.epoll.closed:
                raise
            return False
        if not ready:
            return False
        try:
            with state_lock:
                self._take(ready, takers)
                if self.settled:
                    self._notify(loop, due)
        except BaseException:
            self._io.call(self._catch_up)
            raise
        return True

    def _take(self, ready: list[tuple[int, int]], takers: Mapping[type, Take]) -> None:
        connections = self._connections
        for descriptor, _ in ready:
            if descriptor in connections:
                link, buffer = connections[descriptor]
                link.send_buffer.burst = 0
                if not buffer.take(link, takers):
                    buffer.turn = Turn.IO_THREAD  # or an interrupted waiter would think it its own
                    self._io.call(batched, partial(self.read, link, buffer))

    def _notify(self, loop: asyncio.AbstractEventLoop | None, due: Posts | None) -> None:
        posts = {} if loop is None or due is None else {loop: due}
        try:
            this_thread.posts, this_thread.defer = posts, self._io.call
            for future in self.settled:
                future.notify()
            del self.settled[:]
            this_thread.posts = this_thread.defer = None
            hand_over(posts, loop)
        except BaseException:
            this_thread.posts = this_thread.defer = None
            hand_over(posts, loop)
            raise

    def _close_gate(self, now: float) -> None:
        if not self._io.closed and not self._gate.closed:
            if not self._muted:
                self._gate.modify(self.epoll, 0)
            self._muted, self._renew_at = True, now + _RENEW_SECONDS
            self._timer.restart()  # last, or it could run out during a signal handler, too soon
            if futures.sleepers:  # one has just looked, and found it unmuted
                self._open_gate()

    def _open_gate(self) -> None:
        if not self._io.closed and not self._gate.closed:
            self._gate.modify(self.epoll, select.EPOLLIN)
            self._muted, self._renew_at = False, 0.0
