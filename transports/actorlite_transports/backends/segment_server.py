"""Passes the descriptors of expandable segments from producer to reader, over a Unix socket.

Any local process can connect to it. So it answers only to a ticket, which is random, and which a
reader gets over its authenticated link.
"""

import contextlib
import os
import socket
import threading
import time
import weakref
from collections.abc import Callable

import msgspec

from actorlite_transports.errors import Stalled, Unavailable, is_shortage
from actorlite_transports.memory import device, segments
from actorlite_transports.memory.driver import CudaError
from actorlite_transports.memory.region import Region
from actorlite_transports.memory.segments import PeerSegment

_RANDOM_BYTES = 16  # of the socket's name, and of each ticket
_AT_ONCE = 16  # descriptors in one message
_LONGEST_MESSAGE = 4096

_decode = msgspec.msgpack.Decoder(list[int] | str).decode  # the pieces' sizes, or a refusal


class SegmentServer:
    """Serves from the first offer on, a thread for each connection. `_lock` guards the start."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._lock = threading.Lock()
        self._name = os.urandom(_RANDOM_BYTES)
        self._listener: socket.socket | None = None
        self._threads = weakref.WeakSet[threading.Thread]()
        self._offers = weakref.WeakValueDictionary[bytes, Region]()
        self._tickets = weakref.WeakKeyDictionary[Region, bytes]()

    def offer(self, region: Region) -> bytes:
        """Return the handle that `fetch` needs. It is good for as long as the region lives."""
        with self._lock:
            if self._listener is None:
                with contextlib.ExitStack() as undo:
                    listener = undo.enter_context(_socket())
                    listener.bind(_address(self._name))
                    listener.listen()
                    self._start(self._accept, listener)
                    self._listener = listener
                    undo.pop_all()
            ticket = self._tickets.setdefault(region, os.urandom(_RANDOM_BYTES))
            self._offers[ticket] = region
        return self._name + ticket

    def close(self) -> None:
        with self._lock:
            listener, self._listener = self._listener, None
        if listener is not None:
            listener.shutdown(socket.SHUT_RDWR)
            for thread in list(self._threads):
                thread.join(1)
            listener.close()

    def _start(self, job: Callable[[socket.socket], None], sock: socket.socket) -> None:
        thread = threading.Thread(target=job, args=[sock], name="actorlite-segments", daemon=True)
        try:
            thread.start()
        except RuntimeError as error:
            sock.close()
            raise OSError(str(error)) from None
        self._threads.add(thread)

    def _accept(self, listener: socket.socket) -> None:
        while True:
            try:
                self._start(self._serve, listener.accept()[0])
            except OSError as error:
                if error.errno is not None and not is_shortage(error):
                    return  # it has been shut down
                time.sleep(0.05)

    def _serve(self, sock: socket.socket) -> None:
        with sock, contextlib.suppress(OSError):
            sock.settimeout(self._timeout)
            if (region := self._offers.get(sock.recv(_RANDOM_BYTES))) is not None:
                _send(sock, region)


def _send(sock: socket.socket, region: Region) -> None:
    assert region.gpu is not None
    for start in range(0, len(region.pieces), _AT_ONCE):
        pieces, descriptors = region.pieces[start : start + _AT_ONCE], []
        try:
            for piece in pieces:
                descriptors.append(segments.export(region.gpu, piece))
            sizes = msgspec.msgpack.encode([piece.size for piece in pieces])
            socket.send_fds(sock, [sizes], descriptors, socket.MSG_NOSIGNAL)
        except (CudaError, LookupError) as error:
            sock.send(msgspec.msgpack.encode(str(error)), socket.MSG_NOSIGNAL)
            return
        finally:
            for fd in descriptors:
                os.close(fd)


def fetch(handle: bytes, size: int, gpu: str, timeout: float) -> PeerSegment:
    """Map the segment that a producer has offered."""
    try:
        with _socket() as sock:
            sock.settimeout(timeout)
            sock.connect(_address(handle[:_RANDOM_BYTES]))
            sock.send(handle[_RANDOM_BYTES:], socket.MSG_NOSIGNAL)
            segment = PeerSegment(gpu, size)
            while segment.filled < size:
                _receive(sock, segment)
            return segment
    except TimeoutError:
        raise Stalled(timeout) from None
    except ConnectionRefusedError:
        raise Unavailable("the producer's Unix socket is in another network namespace") from None
    except CudaError as error:
        raise device.refusal_to_map(error) from None


def _receive(sock: socket.socket, segment: PeerSegment) -> None:
    message, descriptors, _, _ = socket.recv_fds(sock, _LONGEST_MESSAGE, _AT_ONCE)
    try:
        sizes = _decode(message) if message else "it has hung up"
        if isinstance(sizes, str):
            raise OSError(f"the producer cannot export an expandable segment: {sizes}")
        if len(sizes) != len(descriptors):
            raise OSError("this process has too many open files to map an expandable segment")
        segment.add(sizes, descriptors)
    finally:
        for fd in descriptors:
            os.close(fd)


def _socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def _address(name: bytes) -> str:
    return f"\0actorlite-{name.hex()}"  # abstract, so that nothing outlives the process
