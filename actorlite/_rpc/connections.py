"""Opens authenticated connections in both directions, on the I/O thread."""

import asyncio
import errno
import logging
import os
import socket
from collections.abc import Callable

from actorlite._core import forks
from actorlite._core.threads import IoThread
from actorlite._rpc import addresses, handshake, watchdog
from actorlite._rpc.frames import ProtocolError
from actorlite._rpc.handshake import Purpose
from actorlite._rpc.peers import address_of

MOST_HANDSHAKES = 256  # past this the oldest is dropped, so idle strangers lock nobody out
_DIAL_ATTEMPTS = 5

log = logging.getLogger("actorlite")


def listen(host: str = addresses.LOOPBACK, port: int = 0) -> socket.socket:
    """Listen on a numeric address, or on all of them if `host` is empty."""
    both = not host and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else addresses.family(host)
    return forks.private(
        socket.create_server(
            (host, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both
        )
    )


def connect(address: tuple[str, int], timeout: float) -> socket.socket:
    """Begin to connect to a numeric address, without the loop's look-up on a thread pool."""
    sock = _prepare(socket.socket(addresses.family(address[0])))
    if not addresses.is_loopback(address[0]):
        watchdog.give_up_after(sock, timeout)
    if (code := sock.connect_ex(address)) not in (0, errno.EINPROGRESS):
        sock.close()
        raise OSError(code, os.strerror(code))
    return sock


async def connected(sock: socket.socket) -> None:
    loop, writable = asyncio.get_running_loop(), asyncio.Event()
    loop.add_writer(sock.fileno(), writable.set)
    try:
        await writable.wait()
    finally:
        loop.remove_writer(sock.fileno())
    if code := sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
        raise OSError(code, os.strerror(code))


class Connector:
    """Dials other processes, and proves the secret to them."""

    def __init__(self, me: str, secret: bytes, timeout: float) -> None:
        self._me = me
        self._secret = secret
        self._timeout = timeout

    async def dial(self, peer: str, purpose: Purpose) -> socket.socket:
        # An acceptor hangs up on a slow handshake, and either side's GIL can make one slow.
        for _ in range(_DIAL_ATTEMPTS - 1):
            try:
                return await self._dial(peer, purpose)
            except (ConnectionResetError, BrokenPipeError):
                continue
        return await self._dial(peer, purpose)

    async def _dial(self, peer: str, purpose: Purpose) -> socket.socket:
        sock = connect(address_of(peer), self._timeout)
        try:
            await handshake.dial(sock, self._secret, self._me, peer, purpose)
        except BaseException:
            sock.close()
            raise
        return sock


class Listener:
    """Accepts connections, and hands on those that have proved the secret."""

    def __init__(
        self,
        io: IoThread,
        me: str,
        secret: bytes,
        listener: socket.socket,
        on_accepted: Callable[[socket.socket, str, Purpose], None],
    ) -> None:
        self._io = io
        self._me = me
        self._secret = secret
        self._listener = listener
        self._on_accepted = on_accepted
        self._handshakes: dict[socket.socket, asyncio.Task[None]] = {}
        listener.setblocking(False)

    def open(self) -> None:
        if self._listener.fileno() >= 0:
            self._io.loop.add_reader(self._listener.fileno(), self._accept)

    def close(self) -> None:
        if self._listener.fileno() >= 0:
            self._io.loop.remove_reader(self._listener.fileno())
        self._listener.close()
        for task in self._handshakes.values():
            task.cancel()

    def _accept(self) -> None:
        try:
            sock, address = self._listener.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError as error:  # out of descriptors: the listener stays readable, so pause
            log.warning("Cannot accept a connection: %s. Trying again in a second.", error)
            self._io.loop.remove_reader(self._listener.fileno())
            self._io.loop.call_later(1, self.open)
            return
        if len(self._handshakes) >= MOST_HANDSHAKES:
            log.warning("Closed a connection: %d others await their handshake.", MOST_HANDSHAKES)
            self._handshakes.pop(next(iter(self._handshakes))).cancel()
        task = self._handshakes[sock] = self._io.start(self._admit(_prepare(sock), address))
        task.add_done_callback(lambda _: self._end_handshake(sock, task))

    async def _admit(self, sock: socket.socket, address: tuple[str, int]) -> None:
        try:
            peer, purpose = await handshake.accept(sock, self._secret, self._me)
        except (ProtocolError, OSError, ValueError) as error:
            # One of ours that was killed while dialing is not worth a warning.
            level = logging.INFO if isinstance(error, OSError) else logging.WARNING
            log.log(level, "Closed a connection from %s:%d: %s.", *address[:2], error)
            sock.close()
        else:
            self._on_accepted(sock, peer, purpose)

    def _end_handshake(self, sock: socket.socket, task: asyncio.Task[None]) -> None:
        self._handshakes.pop(sock, None)
        if task.cancelled():
            sock.close()


def _prepare(sock: socket.socket) -> socket.socket:
    sock.setblocking(False)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return forks.private(sock)
