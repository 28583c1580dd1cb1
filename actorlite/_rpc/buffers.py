"""Buffers the two directions of a connection."""

import enum
import itertools
import socket
from collections.abc import Callable, Mapping, Sequence
from time import monotonic
from typing import Any

from actorlite._core.future import reraise_if_interrupt
from actorlite._core.lock import state_lock
from actorlite._core.threads import IoThread
from actorlite._rpc.frames import BAD_FRAME, FrameDecoder, decode, frame, length_of
from actorlite._rpc.messages import Message

_READ_SIZE = 96 << 10  # malloc would map new pages for each read that is much larger


class Turn(enum.Enum):
    """Says who is acting on a connection's messages."""

    WAITER = enum.auto()  # or was, until it was interrupted
    IO_THREAD = enum.auto()


_WAITER = Turn.WAITER


class ReceiveBuffer(FrameDecoder):
    """This is the receiving half of a connection. `state_lock` guards its socket and its turn."""

    def __init__(self, sock: socket.socket) -> None:
        super().__init__()
        self.sock = sock
        self.turn: Turn | None = None
        self.ended = False  # nothing more will come
        self.timed_out = False  # which is why
        self.closed = False
        self._end = 0  # of the frame that a waiter is taking
        # Ctrl-C is raised as soon as a call returns. With `chunk = recv(...)` it would lose the
        # bytes; by advancing this, C code has stored them by then.
        self._reads = map(self.data.extend, map(sock.recv, itertools.repeat(_READ_SIZE)))

    def receive(self) -> bool:
        """Read once on the I/O thread, and return whether anything came."""
        try:
            chunk = self.sock.recv(_READ_SIZE)
        except OSError as error:
            self._note(error)
            return False
        self.data += chunk
        self.ended |= not chunk
        return bool(chunk)

    def take(self, link: Any, takers: Mapping[type, "Take"]) -> bool:
        """Read once on a waiting thread, and have the messages taken in order.

        It returns False if the I/O thread has to go on from here.
        """
        data, is_free = self.data, self.turn is None
        if is_free:
            self.turn = _WAITER
        try:
            next(self._reads)  # even for the I/O thread, or the socket would keep waking this one
        except OSError as error:
            self._note(error)
            if is_free and not self.ended:
                self.turn = None if self.turn is _WAITER else self.turn
                return True
            return False
        if not is_free:
            return False
        try:
            while True:
                self._end = end = 4 + length_of(data)[0]
                if len(data) < end:
                    return False
                message = decode(data[4:end])
                if type(message) not in takers or not takers[type(message)](link, message, self):
                    return False
                if not data:
                    self.turn = None if self.turn is _WAITER else self.turn
                    return True
        except BAD_FRAME:  # or only the start of one, or the end of the connection
            return False

    def consume(self) -> bool:
        """Drop the message that a waiter is taking, unless the I/O thread has taken over."""
        if self.turn is not _WAITER:
            return False
        del self.data[: self._end]
        return True

    def close(self) -> None:
        self.closed, self.turn = True, Turn.IO_THREAD
        self.sock.close()

    def _note(self, error: OSError) -> None:
        if not isinstance(error, BlockingIOError):
            reraise_if_interrupt(error)
            self.timed_out |= isinstance(error, TimeoutError)
            self.ended = True


# Acts on a message after `ReceiveBuffer.consume`, or returns False to leave it to the I/O thread.
Take = Callable[[Any, Any, ReceiveBuffer], bool]

_FLAGS = (int(socket.MSG_NOSIGNAL),)
_BURST_GAP = 25e-6  # well under any round trip by way of the I/O threads
# Each direct write lets the I/O thread take the GIL, which widens the next gap. So that this cannot
# keep a busy link from ever merging, a sender that knows that it is busy gets a wider one.
_BUSY_GAP = 250e-6
BUSY_FROM = 8  # calls or items in flight
_BURST_LENGTH = 3  # a call and the bookkeeping around it is not yet load
_MERGED_BYTES = 8 << 10  # then the sender writes, so that the peer can start on them


class SendBuffer:
    """This is the sending half of a connection, an ordered queue of bytes that never blocks.

    Any thread may use it, and `state_lock` guards all of its state.
    """

    def __init__(self, io: IoThread) -> None:
        self._io = io
        self._socket: socket.socket | None = None
        self._send: Callable[[bytearray, int], int]  # the socket's
        self._buffer = bytearray()
        self._sent: list[int] = []  # how much of that the kernel has just taken
        self.blocked = True  # no socket yet, or a full one: only the I/O thread writes
        self.closed = False
        self.merges = True  # the frames of a burst, into fewer writes
        self._flush_due = False
        self.burst = 0  # frames sent in quick succession, with no word from the peer
        self._last_send = 0.0
        self.earlier: set[SendBuffer] = set()  # are flushed before this one next writes

    @property
    def backlog(self) -> int:
        """Return how many bytes the kernel has not taken yet."""
        return len(self._buffer)

    def send(
        self, message: Message, in_flight: int | None = None, unsent: list[Any] | None = None
    ) -> None:
        """Queue a message. `unsent` is emptied in the same step, for a caller that is interrupted.

        `in_flight` is how many other calls or items the sender has under way, if it knows.
        """
        data = frame(message)
        try:
            with state_lock:
                if self.closed:
                    return
                self._buffer += data
                if unsent:
                    del unsent[:]
                if self.blocked:
                    return
                if in_flight == 0 or not self.merges:
                    self._write()
                    return
                now = monotonic()
                gap = _BUSY_GAP if in_flight and in_flight >= BUSY_FROM else _BURST_GAP
                self.burst = self.burst + 1 if now - self._last_send < gap else 0
                if self.burst < _BURST_LENGTH or len(self._buffer) >= _MERGED_BYTES:
                    self._write()
                    self._last_send = monotonic()
                else:
                    self._last_send = now
                    if not self._flush_due:
                        self._flush_due = True
                        self._io.call(self._flush_merged)
        except BaseException:
            self._io.call(self._resume)
            raise

    def send_together(self, messages: Sequence[Message]) -> None:
        """Send several messages now, in one write. It is not for a thread that Ctrl-C can reach."""
        with state_lock:
            if not self.closed:
                self._buffer += b"".join(map(frame, messages))
                self.flush()

    def flush(self) -> None:
        with state_lock:
            if self._buffer and not self.blocked:
                self._write()

    def attach(self, sock: socket.socket) -> None:
        """Start writing to a socket, on the I/O thread. Only the first is used, to keep order."""
        with state_lock:
            if self._socket is None and not self.closed:
                self._socket, self._send = sock, sock.send
                self.blocked = False
                self.flush()

    def close(self) -> None:
        """Drop what is queued. The I/O thread calls this before it closes the socket."""
        with state_lock:
            if self._socket is not None:
                self._io.loop.remove_writer(self._socket.fileno())
            self._socket = None
            self.closed = self.blocked = True
            self._buffer = bytearray()

    def _flush_merged(self) -> None:
        with state_lock:
            self._flush_due = False
            self.flush()

    def _resume(self) -> None:
        """Send what an interrupted `send` has left, or it would wait for the next message."""
        with state_lock:
            self._flush_due = False
            if self._buffer and self._socket is not None:
                self._write()

    def _write(self) -> None:
        """Write what the kernel will take. A signal handler may run this again in mid-write."""
        try:
            if self.earlier:
                for other in list(self.earlier):
                    other.flush()
                self.earlier.clear()
            if self._sent:
                del self._buffer[: self._sent[0]], self._sent[0]
            # Ctrl-C is raised as soon as a call returns. With `n = send(...)` it would lose the
            # count, and those calls would be sent twice; here C code has stored it by then.
            self._sent.extend(map(self._send, (self._buffer,), _FLAGS))
        except BlockingIOError:
            pass
        except OSError as error:
            reraise_if_interrupt(error)
            # The reading half ends the link, after it has read the peer's last replies.
            self.closed = True
            self._buffer.clear()
        finally:
            if self._sent:
                del self._buffer[: self._sent[0]], self._sent[0]
            if self._buffer:
                self.blocked = True
                self._io.call(self._await_room)
            else:
                self.blocked = False

    def _await_room(self) -> None:
        if self._socket is not None:
            self._io.loop.add_writer(self._socket.fileno(), self._on_room)

    def _on_room(self) -> None:
        with state_lock:
            if self._socket is not None:
                self._io.loop.remove_writer(self._socket.fileno())
                self._write()
