"""The "tcp" route: host bytes over a connection of their own, so that they delay no call.

The reader sends a region's id and a list of ranges. The producer answers with one status byte,
then the ranges' bytes back to back.
"""

import contextlib
import socket
import struct
import threading
import weakref
from collections.abc import Sequence
from typing import ClassVar

from actorlite_transports.errors import Stalled
from actorlite_transports.interface import Context, Export, Pair, Quote, Range, Transport
from actorlite_transports.memory.region import Region, window

_PAIR = struct.Struct("<QQ")  # a request's (region, count), and each range's (offset, nbytes)
_MOST_RANGES = 1 << 20
_MOST_IN_A_CALL = 1024  # Linux's IOV_MAX
_ACCEPTED, _REFUSED = b"\x01", b"\x00"  # a reason follows a refusal
_LONGEST_REASON = 200


class Tcp(Transport):
    """Keeps a connection for each concurrent read. A read ends when no byte has come in time.

    Threads share its lists and dictionaries through single operations.
    """

    name = "tcp"
    trials: ClassVar = {"host": ""}

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._offered = weakref.WeakValueDictionary[int, Region]()
        self._idle: dict[str, list[socket.socket]] = {}  # by peer
        self._busy: dict[socket.socket, str] = {}
        self._served: dict[socket.socket, threading.Thread] = {}

    @staticmethod
    def quote(pair: Pair) -> Quote | str:
        return Quote(50, None, staged=pair.source_gpu is not None)

    def export(self, region: Region) -> bytes:
        self._offered[region.id] = region
        return b""

    def submit(self, peer: str, export: Export, ranges: Sequence[Range], stream: int) -> None:
        idle, sock = self._idle.setdefault(peer, []), None
        try:
            with contextlib.suppress(IndexError):
                sock = idle.pop()
            sock = sock or self._open(peer)
            self._busy[sock] = peer
            for first in range(0, len(ranges), _MOST_RANGES):
                _fetch(sock, export.region, ranges[first : first + _MOST_RANGES])
        except BaseException as error:
            if sock is not None:
                del self._busy[sock]
                sock.close()  # it stopped mid-answer, and would feed the rest to the next read
            if isinstance(error, BlockingIOError | TimeoutError):
                raise Stalled(self._context.timeout) from None
            raise
        del self._busy[sock]
        idle.append(sock)
        if self._idle.get(peer) is not idle:  # the peer has been forgotten meanwhile
            sock.close()

    def forget(self, peer: str, region: int | None = None) -> None:
        if region is None:
            for sock in self._idle.pop(peer, ()):
                sock.close()
            for sock in [sock for sock, its_peer in list(self._busy.items()) if its_peer == peer]:
                _interrupt(sock)

    def serve(self, sock: socket.socket) -> None:
        thread = threading.Thread(target=self._serve, args=[sock], name="actorlite-tcp")
        thread.daemon = True
        self._served[sock] = thread
        try:
            thread.start()
        except RuntimeError as error:
            del self._served[sock]
            with sock, contextlib.suppress(OSError):
                sock.send(_REFUSED + str(error).encode()[:_LONGEST_REASON])

    def _open(self, peer: str) -> socket.socket:
        sock = self._context.connect(peer)
        # Python's own time-outs make the socket non-blocking, which costs a poll for each receive.
        limit = struct.pack("ll", *divmod(max(int(self._context.timeout * 1e6), 1), 10**6))
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, limit)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, limit)
        return sock

    def close(self) -> None:
        for peer in list(self._idle):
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
        _send(sock, window(region.address, region.size), ranges)
        return True


def _fetch(sock: socket.socket, region: int, ranges: Sequence[Range]) -> None:
    request = [_PAIR.pack(region, len(ranges))]
    request += (_PAIR.pack(offset, nbytes) for offset, _, nbytes in ranges)
    with contextlib.suppress(BrokenPipeError, ConnectionResetError):  # it may have said why
        sock.sendall(b"".join(request))
    if _receive(sock, len(_ACCEPTED)) != _ACCEPTED:
        raise ConnectionError(f"in the producer, {sock.recv(_LONGEST_REASON).decode()}")
    start = stop = 0
    for _, target, nbytes in (*ranges, (0, 0, 0)):  # neighbours are received together
        if target != stop:
            _fill(sock, window(start, stop - start))
            start = target
        stop = target + nbytes


def _send(sock: socket.socket, memory: memoryview, ranges: Sequence[tuple[int, int]]) -> None:
    """Send many ranges in each call, as the rows of a column slice are each a few KiB."""
    for first in range(0, len(ranges), _MOST_IN_A_CALL):
        views = [memory[at : at + nbytes] for at, nbytes in ranges[first : first + _MOST_IN_A_CALL]]
        sent = sock.sendmsg(views)
        for view in views:
            if sent < len(view):
                sock.sendall(view[max(sent, 0) :])
            sent -= len(view)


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


def _interrupt(sock: socket.socket) -> None:
    """Wake a thread that is blocked on the socket; closing it would not."""
    with contextlib.suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
