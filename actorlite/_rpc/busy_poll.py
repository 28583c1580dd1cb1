"""Lets a thread that expects one message at any moment read the socket for it itself.

A round trip by way of two I/O threads is four wake-ups, which cost several times the work. A busy
poll has none, but it spins and holds up its loop. So it is brief, and is used only on a link whose
last messages came that quickly. Any other message stays in the socket, for the I/O thread.
"""

import os
import socket
from collections.abc import Callable
from time import monotonic

from actorlite._core.future import reraise_if_interrupt, this_thread
from actorlite._rpc.buffers import ReceiveBuffer
from actorlite._rpc.frames import sole_message
from actorlite._rpc.messages import Message

LONGEST = 300e-6  # seconds

Take = Callable[["BusyPoll", Message], bool]

_LARGEST = 32 << 10
_MISS = 8  # what one costs in credit, where a hit earns 1
_FIRST_CREDIT, _MOST_CREDIT = 4 * _MISS, 12 * _MISS
_LEAST_PROOF, _MOST_PROOF = 2, 512


class Pace:
    """Guesses whether a busy poll will pay. It has no lock, since it is only a guess.

    A run of short waits starts polls, on credit. When misses have used that up they stop, and the
    next run has to be twice as long. A few are forgiven, as the peer has to start its own.
    """

    __slots__ = ("quick", "_run", "_proof", "_credit")

    def __init__(self) -> None:
        self.quick = False
        self._run = self._credit = 0
        self._proof = _LEAST_PROOF

    def waited(self, seconds: float) -> None:
        """Record how long a reply took while the thread was asleep."""
        if not self.quick:
            self._run = self._run + 1 if seconds < 2 * LONGEST else max(self._run - _MISS, 0)
            self.quick, self._credit = self._run >= self._proof, _FIRST_CREDIT

    def watched(self, in_time: bool) -> None:
        """Record whether a busy poll caught its message."""
        self._credit += 1 if in_time else -_MISS
        if self._credit >= _MOST_CREDIT:
            self._credit, self._proof = _MOST_CREDIT, _LEAST_PROOF
        elif self._credit <= 0:
            self.quick, self._run, self._proof = False, 0, min(self._proof * 2, _MOST_PROOF)


class BusyPoll:
    """Spins on a socket for one message.

    Ctrl-C may come between any two steps, and a signal handler may itself wait for this link.
    """

    __slots__ = ("_receive_buffer", "_muted", "_unread")

    def __init__(self, receive_buffer: ReceiveBuffer) -> None:
        self._receive_buffer = receive_buffer
        self._muted = False
        self._unread: list[int] = []  # the size of the peeked message, while the socket is ours

    def run(self, pace: Pace, take: Take, called_off: Callable[[], object]) -> bool:
        """Poll for the next message, offer it to `take`, and return whether it was taken.

        `take` calls `consume` if it wants the message.
        """
        receive_buffer, deadline, taken = self._receive_buffer, monotonic() + LONGEST, False
        if this_thread.end_poll is not None or not this_thread.may_block:
            return False
        try:
            this_thread.end_poll = self._end
            if (
                receive_buffer.claim(self)
                and receive_buffer.decoder.is_empty
                and not receive_buffer.closed
            ):
                self._muted = True
                receive_buffer.mute(True)
                message = self._peek(deadline, called_off)
                taken = message is not None and take(self, message)
                if taken or not called_off():
                    pace.watched(taken and monotonic() < deadline)
            self._end()
        except BaseException:
            self._end()
            raise
        return taken

    def consume(self) -> bool:
        """Take the message out of the socket, or return False if the poll has been ended."""
        # Looking at `_unread` and reading are one step, in C.
        return bool(list(map(self._receive_buffer.sock.recv, self._unread)))

    def _peek(self, deadline: float, called_off: Callable[[], object]) -> Message | None:
        receive_buffer = self._receive_buffer
        while monotonic() < deadline and this_thread.end_poll is not None and not called_off():
            try:
                data = receive_buffer.sock.recv(_LARGEST, socket.MSG_PEEK)
            except BlockingIOError:
                os.sched_yield()  # the peer may be waiting for this very core
            except OSError as error:
                reraise_if_interrupt(error)
                break
            else:
                self._unread.append(len(data))
                return sole_message(data) if receive_buffer.is_held_by(self) else None
        return None

    def _end(self) -> None:
        """Hand the socket back to the I/O thread. Doing so twice is harmless."""
        self._unread.clear()
        if self._muted:
            self._receive_buffer.mute(False)
        self._receive_buffer.release(self)
        this_thread.end_poll = None
