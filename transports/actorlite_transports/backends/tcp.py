"""The "tcp" route: host bytes over a connection of their own, so that they delay no call.

The reader sends a region's id and a list of ranges. The producer answers with one status byte,
then the ranges' bytes back to back.
"""

import contextlib
import socket
import struct
import threading
import time
import weakref
from collections.abc import Callable, Sequence

from actorlite_transports.errors import Stalled
from actorlite_transports.interface import BufferDescriptor, Copy, Transport
from actorlite_transports.memory.region import Region, window

_PAIR = struct.Struct("<QQ")  # a request's (region, count), and each range's (offset, nbytes)
_MOST_RANGES = 1 << 20
_ACCEPTED = b"\x01"


class _Line:
    """The connection to one producer. `turn` lets one read use it at a time."""

    def __init__(self) -> None:
        self.turn = threading.Lock()
        self.socket: socket.socket | None = None
        self.stalled_at = 0.0

    def close(self) -> None:
        if self.socket is not None:
            self.socket.close()
            self.socket = None


class Tcp(Transport):
    """`connect` gives an authenticated, blocking socket whose other end reaches `serve`.

    A read ends when no byte has come for `timeout` seconds.
    """

    def __init__(self, connect: Callable[[str], socket.socket], timeout: float) -> None:
        self._connect = connect
        self._timeout = timeout
        # Threads share these through single dictionary operations.
        self._offered = weakref.WeakValueDictionary[int, Region]()
        self._lines: dict[str, _Line] = {}
        self._served: dict[socket.socket, threading.Thread] = {}

    def export(self, region: Region) -> bytes:
        self._offered[region.id] = region
        return b""

    def read(self, peer: str, offer: BufferDescriptor, copies: Sequence[Copy], stream: int) -> None:
        request = [_PAIR.pack(offer.region, len(copies))]
        request += (_PAIR.pack(copy.offset, copy.nbytes) for copy in copies)
        line, began = self._lines.setdefault(peer, _Line()), time.monotonic()
        with line.turn:
            if line.stalled_at > began:  # the read ahead of us has waited for both
                raise Stalled(self._timeout)
            try:
                sock = line.socket = line.socket or self._open(peer)
                sock.sendall(b"".join(request))
                _receive(sock, len(_ACCEPTED))
                for copy in copies:
                    _fill(sock, window(copy.target, copy.nbytes))
            except BaseException as error:
                line.close()  # it stopped mid-answer, and would feed the rest to the next read
                if isinstance(error, BlockingIOError | TimeoutError):
                    line.stalled_at = time.monotonic()
                    raise Stalled(self._timeout) from None
                raise

    def _open(self, peer: str) -> socket.socket:
        sock = self._connect(peer)
        # Python's own time-outs make the socket non-blocking, which costs a poll for each receive.
        limit = struct.pack("ll", *divmod(max(int(self._timeout * 1e6), 1), 10**6))
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, limit)
        return sock

    def forget(self, peer: str, region: int | None = None) -> None:
        if region is None and (line := self._lines.pop(peer, None)):
            _interrupt(line.socket)
            with line.turn:
                line.close()

    def serve(self, sock: socket.socket) -> None:
        """Answer a reader's requests on a new thread, until it hangs up."""
        thread = threading.Thread(target=self._serve, args=[sock], name="actorlite-tcp")
        thread.daemon = True
        self._served[sock] = thread
        thread.start()

    def close(self) -> None:
        for peer in list(self._lines):
            self.forget(peer)
        for sock, thread in list(self._served.items()):
            _interrupt(sock)
            thread.join()

    def _serve(self, sock: socket.socket) -> None:
        with sock, contextlib.suppress(OSError):
            while self._answer(sock):
                pass
        del self._served[sock]

    def _answer(self, sock: socket.socket) -> bool:
        number, count = _PAIR.unpack(_receive(sock, _PAIR.size))
        region = self._offered.get(number)
        if region is None or count > _MOST_RANGES:
            return False
        ranges = list(_PAIR.iter_unpack(_receive(sock, count * _PAIR.size)))
        if any(offset + nbytes > region.size for offset, nbytes in ranges):
            return False
        sock.sendall(_ACCEPTED)
        for offset, nbytes in ranges:
            sock.sendall(window(region.address + offset, nbytes))
        return True


def _fill(sock: socket.socket, view: memoryview) -> None:
    while view:
        received = sock.recv_into(view, 0, socket.MSG_WAITALL)
        if not received:
            raise ConnectionResetError("the connection closed in the middle of a transfer")
        view = view[received:]


def _receive(sock: socket.socket, nbytes: int) -> bytearray:
    data = bytearray(nbytes)
    _fill(sock, memoryview(data))
    return data


def _interrupt(sock: socket.socket | None) -> None:
    """Wake a thread that is blocked on the socket; closing it would not."""
    if sock is not None:
        with contextlib.suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)
