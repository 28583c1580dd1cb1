"""The receiving half of a connection, and which thread reads it now."""

import select
import socket
from collections.abc import Callable

from actorlite._wire.frames import FrameDecoder
from actorlite._wire.pending import batched, reraise_if_interrupt
from actorlite._wire.threads import IoThread


class Inlet:
    """The I/O thread reads it, except during a vigil (vigil.py). Whoever reads it claims it."""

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
        """It may be repeated. The last to let go of a closed inlet closes its socket."""
        # With no call in it, neither a signal handler nor another thread can come between these.
        if 0 in self._claim and self._claim[0] is holder:
            del self._claim[0]
        if self.closed and self.claim(self):
            self.sock.close()

    def mute(self, muted: bool) -> None:
        """While it is muted, what arrives does not wake the I/O thread."""
        try:
            self._poller.modify(self.sock, 0 if muted else select.EPOLLIN)
        except OSError as error:  # it is closing
            reraise_if_interrupt(error)
        except ValueError:
            if not self.closed:
                raise


class Inlets:
    """The I/O thread's: it reads each inlet, through a poller that other threads may adjust too."""

    def __init__(self, io: IoThread, read: Callable[[Inlet], bool]) -> None:
        self._io = io
        self._read = read
        self._poller = select.epoll()
        self._by_descriptor: dict[int, Inlet] = {}
        io.call(io.loop.add_reader, self._poller.fileno(), batched, self._read_ready)

    def add(self, sock: socket.socket, peer: str) -> Inlet:
        inlet = self._by_descriptor[sock.fileno()] = Inlet(sock, peer, self._poller)
        self._poller.register(sock, select.EPOLLIN)
        return inlet

    def remove(self, inlet: Inlet) -> None:
        """Its socket is closed now, or else at the end of its vigil."""
        self._poller.unregister(inlet.sock)
        del self._by_descriptor[inlet.sock.fileno()]
        inlet.closed = True
        inlet.release(self)

    def close(self) -> None:
        """Once each has been removed."""
        if not self._poller.closed:
            self._io.loop.remove_reader(self._poller.fileno())
            self._poller.close()

    def read(self, inlet: Inlet) -> bool:
        """Returns whether there may be more."""
        try:
            return inlet.claim(self) and self._read(inlet)
        finally:
            inlet.release(self)

    def _read_ready(self) -> None:
        for descriptor, _ in self._poller.poll(0, 64):
            if inlet := self._by_descriptor.get(descriptor):
                self.read(inlet)
