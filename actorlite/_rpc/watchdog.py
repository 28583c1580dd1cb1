"""Finds a silent host by what the kernel knows of a connection, which a held GIL cannot fake.

TCP's user time-out alone does not serve: it also ends a connection whose peer is alive but has
stopped reading. So keep-alive probes run on each connection to another host, and we look for
data or probes that go unacknowledged.
"""

import contextlib
import socket
import struct
from collections.abc import Callable

from actorlite._core.threads import IoThread, Ticker
from actorlite._rpc import addresses

# Of `host_timeout`, how long each waits on a silent host. A node is the first to give up, so that
# a host that is cut off has ended its processes before the driver replaces them.
NODE_SHARE, SHARE = 0.6, 0.8

_USER_TIMEOUT = 18  # TCP_USER_TIMEOUT, which some builds of Python lack
# Of tcp_info: retransmits, probes, rto, unacked, last_data_sent, last_data_recv and last_ack_recv.
_INFO = struct.Struct("=2xBB4xI12xI16xI4xII")
_LOOKS = 16  # in the time that a host may be silent


def give_up_after(sock: socket.socket, seconds: float) -> None:
    """Have the kernel end the connection once the peer takes no byte and answers no probe."""
    step = min(max(int(seconds / 8), 1), 3600)
    with contextlib.suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, step)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, step)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, min(int(seconds / step) + 1, 127))
        sock.setsockopt(socket.IPPROTO_TCP, _USER_TIMEOUT, min(int(seconds * 1000), 2**31 - 1))


def be_patient(sock: socket.socket) -> None:
    """Let a peer that has merely stopped reading keep its connection from now on."""
    with contextlib.suppress(OSError):
        sock.setsockopt(socket.IPPROTO_TCP, _USER_TIMEOUT, 0)


class Watchdog:
    """Ticks on the I/O thread, and only while there is a connection to watch."""

    def __init__(self, io: IoThread, seconds: float) -> None:
        self._seconds = seconds
        self._watched: dict[socket.socket, Callable[[], None]] = {}
        self._ticker = Ticker(io, seconds / _LOOKS, self._tick)

    def watch(self, sock: socket.socket, on_silence: Callable[[], None]) -> None:
        with contextlib.suppress(OSError):  # it has been reset already
            theirs = sock.getpeername()[0]
            if theirs != sock.getsockname()[0] and not addresses.is_loopback(theirs):
                give_up_after(sock, self._seconds)
                self._watched[sock] = on_silence
                self._ticker.start()
        be_patient(sock)

    def forget(self, sock: socket.socket) -> None:
        self._watched.pop(sock, None)

    def _tick(self) -> bool:
        for sock, on_silence in list(self._watched.items()):
            if sock in self._watched and self._is_silent(sock):
                on_silence()
        return bool(self._watched)

    def _is_silent(self, sock: socket.socket) -> bool:
        info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _INFO.size)
        figures = _INFO.unpack(info.ljust(_INFO.size, b"\0"))
        resends, probes, rto_us, unacknowledged, sent_ms, *heard_ms = figures
        # We still hear a host that cannot hear us. The pause doubles with each resend, so the
        # present pause says how long we have been resending.
        if resends and rto_us / 1e6 * (1 - 0.5**resends) + sent_ms / 1e3 > self._seconds:
            return True
        # Probes of a full window can be minutes apart, so one unanswered probe proves nothing.
        return bool(min(heard_ms) > self._seconds * 1000 and (unacknowledged or probes > 1))
