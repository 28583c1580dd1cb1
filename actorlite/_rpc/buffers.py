"""Buffers the two directions of a connection, and polls connections for what arrives."""

import select
import socket
from collections.abc import Callable
from time import monotonic
from typing import Any

from actorlite._core.future import batched, reraise_if_interrupt
from actorlite._core.lock import state_lock
from actorlite._core.threads import IoThread
from actorlite._rpc.frames import FrameDecoder


class ReceiveBuffer:
    """This is the receiving half of a connection. A thread must claim it before reading it.

    The I/O thread reads it, except during a busy poll.
    """

    def __init__(self, sock: socket.socket, peer: str, poller: select.epoll) -> None:
        self.sock = sock
        self.peer = peer
        self.decoder = FrameDecoder()
        self.closed = False
        self._poller = poller
        self._claim: dict[int, object] = {}  # a lock that knows its holder, even after Ctrl-C

    def claim(self, holder: object) -> bool:
        return self._claim.setdefault(0, holder) is holder

    def is_held_by(self, holder: object) -> bool:
        return self._claim.get(0) is holder

    def release(self, holder: object) -> None:
        """Give up the claim if `holder` has it, and close the socket if the buffer is closed."""
        # With no call in it, neither a signal handler nor another thread can come between these.
        if 0 in self._claim and self._claim[0] is holder:
            del self._claim[0]
        if self.closed and self.claim(self):
            self.sock.close()

    def mute(self, muted: bool) -> None:
        """Set whether data that arrives is kept from waking the I/O thread."""
        try:
            self._poller.modify(self.sock, 0 if muted else select.EPOLLIN)
        except OSError as error:  # it is closing
            reraise_if_interrupt(error)
        except ValueError:
            if not self.closed:
                raise


class Poller:
    """Reads connections on the I/O thread. Any thread may adjust its epoll set."""

    def __init__(self, io: IoThread, read: Callable[[ReceiveBuffer], bool]) -> None:
        self._io = io
        self._read = read
        self._poller = select.epoll()
        self._by_descriptor: dict[int, ReceiveBuffer] = {}
        io.call(io.loop.add_reader, self._poller.fileno(), batched, self._read_ready)

    def add(self, sock: socket.socket, peer: str) -> ReceiveBuffer:
        receive_buffer = self._by_descriptor[sock.fileno()] = ReceiveBuffer(
            sock, peer, self._poller
        )
        self._poller.register(sock, select.EPOLLIN)
        return receive_buffer

    def remove(self, receive_buffer: ReceiveBuffer) -> None:
        """Stop reading a connection. Its socket is closed now, or at the end of a busy poll."""
        self._poller.unregister(receive_buffer.sock)
        del self._by_descriptor[receive_buffer.sock.fileno()]
        receive_buffer.closed = True
        receive_buffer.release(self)

    def close(self) -> None:
        """Close the epoll set, after every connection has been removed."""
        if not self._poller.closed:
            self._io.loop.remove_reader(self._poller.fileno())
            self._poller.close()

    def read(self, receive_buffer: ReceiveBuffer) -> bool:
        """Read once from a connection, and return whether there may be more."""
        try:
            return receive_buffer.claim(self) and self._read(receive_buffer)
        finally:
            receive_buffer.release(self)

    def _read_ready(self) -> None:
        for descriptor, _ in self._poller.poll(0, 64):
            if receive_buffer := self._by_descriptor.get(descriptor):
                self.read(receive_buffer)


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
        self._buffer = bytearray()
        self._sent: list[int] = []  # how much of that the kernel has just taken
        self._blocked = True  # no socket yet, or a full one: only the I/O thread writes
        self.closed = False
        self._flush_due = False
        self._burst = 0
        self._last_send = 0.0

    @property
    def backlog(self) -> int:
        """Return how many bytes the kernel has not taken yet."""
        return len(self._buffer)

    def send(self, frame: bytes, busy: bool = False, unsent: list[Any] | None = None) -> None:
        """Queue a frame. `unsent` is emptied in the same step, for a caller that is interrupted."""
        try:
            with state_lock:
                if self.closed:
                    return
                self._buffer += frame
                if unsent:
                    del unsent[:]
                if self._blocked:
                    return
                now = monotonic()
                gap = _BUSY_GAP if busy else _BURST_GAP
                self._burst = self._burst + 1 if now - self._last_send < gap else 0
                if self._burst < _BURST_LENGTH or len(self._buffer) >= _MERGED_BYTES:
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

    def flush(self) -> None:
        with state_lock:
            if self._buffer and not self._blocked:
                self._write()

    def end_burst(self) -> None:
        """Send what is queued, and stop merging writes, as the sender now waits for the peer."""
        self._burst = 0
        if self._buffer:
            self.flush()

    def attach(self, sock: socket.socket) -> None:
        """Start writing to a socket, on the I/O thread. Only the first is used, to keep order."""
        with state_lock:
            if self._socket is None and not self.closed:
                self._socket = sock
                self._blocked = False
                self.flush()

    def close(self) -> None:
        """Drop what is queued. The I/O thread calls this before it closes the socket."""
        with state_lock:
            if self._socket is not None:
                self._io.loop.remove_writer(self._socket.fileno())
            self._socket = None
            self.closed = self._blocked = True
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
        assert self._socket is not None
        try:
            if self._sent:
                del self._buffer[: self._sent[0]], self._sent[0]
            # Ctrl-C is raised as soon as a call returns. With `n = send(...)` it would lose the
            # count, and those calls would be sent twice; here C code has stored it by then.
            self._sent.extend(map(self._socket.send, (self._buffer,), (socket.MSG_NOSIGNAL,)))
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
                self._blocked = True
                self._io.call(self._await_room)
            else:
                self._blocked = False

    def _await_room(self) -> None:
        if self._socket is not None:
            self._io.loop.add_writer(self._socket.fileno(), self._on_room)

    def _on_room(self) -> None:
        with state_lock:
            if self._socket is not None:
                self._io.loop.remove_writer(self._socket.fileno())
                self._write()
