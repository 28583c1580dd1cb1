"""Opens a process's links on first use, dispatches their messages, and ends them."""

import asyncio
import contextlib
import itertools
import logging
import math
import socket
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from actorlite._core.future import wait_until
from actorlite._core.lock import state_lock
from actorlite._core.threads import IoThread
from actorlite._errors import ActorliteError, CallTimeoutError
from actorlite._rpc import messages, watchdog
from actorlite._rpc.buffers import ReceiveBuffer
from actorlite._rpc.connections import Connector, Listener
from actorlite._rpc.frames import ProtocolError
from actorlite._rpc.handshake import Purpose
from actorlite._rpc.link import Link, Request
from actorlite._rpc.messages import Cause, Exited, Leaving, Message, Ok, Ping, Refused, Watch
from actorlite._rpc.peers import PeerSet, address_of, runtime_of
from actorlite._rpc.poller import Poller
from actorlite._rpc.waiting import Waiter
from actorlite_transports.errors import is_shortage

# A death is two events: the socket closes, and the driver reports the exit. Each waits this long
# for the other, the first so that errors can say why, the second so that last replies are read.
_TIMEOUT = 0.4
_NEAR_TIMEOUT = 0.03  # for last replies that cross no network
_REDIAL_PAUSE, _DIALS_BEFORE_FAILING = 0.05, 20  # while this process is short of descriptors
MOST_REMEMBERED = 256  # exits, with their causes. Of earlier ones, a process keeps one bit.

SHUT_DOWN = Cause("The runtime was shut down", "\nCall al.start() and spawn again.", shutdown=True)
_SPAWN_AGAIN = "\nSpawn a new actor to go on."

log = logging.getLogger("actorlite")


class _LinkToSelf(Link):
    def __init__(self, links: "LinkTable") -> None:
        super().__init__(links.me, links.io, links.next_id)
        self._links = links
        self._queue = deque[Message]()
        self.send = self._enqueue

    def _enqueue(
        self, message: Message, in_flight: int | None = None, unsent: list[Any] | None = None
    ) -> None:
        try:
            if unsent:
                del unsent[:]
            self._queue.append(message)
            self._links.io.call(self._deliver)
        except BaseException:
            self._links.io.call(self._deliver)
            raise

    def _deliver(self) -> None:
        if self._queue:
            self._links.dispatch(self, self._queue.popleft())


class LinkTable:
    """Holds a link to each peer, and a handler for each kind of message.

    Any thread may call `to`, and `state_lock` guards the table. The rest runs on the I/O thread.
    """

    def __init__(
        self,
        io: IoThread,
        me: str,
        driver: str,
        secret: bytes,
        listener: socket.socket,
        timeout: float,
    ) -> None:
        """A peer on another host is lost when that host has been silent for `timeout` seconds."""
        self.io = io
        self.me = me
        self.driver = driver
        self.next_id = itertools.count(1).__next__
        self.handlers: dict[type, Callable[[Link, Any], object]] = {
            Refused: self._on_refused,
            Ping: lambda link, ping: link.send(Ok(ping.id)),
            Leaving: self._on_leaving,
            Exited: self._on_exited,
        }
        for kind in messages.PLAIN_ANSWERS:
            self.handlers[kind] = self._on_answer
        self.on_lost: list[Callable[[str], None]] = []
        self.on_exit: list[Callable[[str], None]] = []
        self.on_bulk: Callable[[socket.socket], object] = socket.socket.close
        self.on_join: Callable[[socket.socket], None] = socket.socket.close
        self.listener = Listener(io, me, secret, listener, self._on_accepted)
        self._connector = Connector(me, secret, timeout)
        self._watchdog = watchdog.Watchdog(io, timeout)
        self.poller = Poller(io, self._handle)
        self.waiter = Waiter(self.poller)
        self.by_peer: dict[str, Link] = {me: _LinkToSelf(self)}  # lost ones stay, as tombstones
        self._buried: dict[str, None] = {}  # those of processes that have exited, oldest first
        self._forgotten = PeerSet(runtime_of(me))  # such processes that have no link left
        self._closed = False

    def to(self, peer: str) -> Link:
        link = self.by_peer.get(peer)
        if link is None:
            with state_lock:
                link = self.by_peer.get(peer) or self._add(peer, dial=True)
        return link

    def requests(self) -> list[Request[Any]]:
        """Return this process's requests that have no answer yet."""
        links = list(self.by_peer.values())
        return [request for link in links for request in list(link.requests.values())]

    async def ask_all(
        self, peers: Iterable[str], make: Callable[[int], Message], timeout: float
    ) -> dict[str, Any]:
        """Ask each peer, and return the answers that come in time. `make` gets the request id."""
        number = self.next_id()
        requests = {peer: self.to(peer).ask(make(number)) for peer in peers}
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                await wait_until(requests.values(), lambda _: False)
        for peer in requests:
            self.to(peer).requests.pop(number, None)
        return {peer: r.value for peer, r in requests.items() if r.done and r.error is None}

    async def open_bulk(self, peer: str) -> socket.socket:
        sock = await self._connector.dial(peer, Purpose.BULK)
        watchdog.be_patient(sock)
        sock.setblocking(True)
        return sock

    def dispatch(self, link: Link, message: Message) -> None:
        if not link.lost:
            self.handlers[type(message)](link, message)

    async def take_leave(self, cause: Cause, timeout: float = math.inf) -> None:
        """Tell every peer that we are leaving, and wait until the kernel has all that was sent."""
        deadline = self.io.loop.time() + timeout
        for link in list(self.by_peer.values()):
            if link.receive_buffers:
                link.send(Leaving(cause))
        while any(link.send_buffer.backlog for link in list(self.by_peer.values())):
            if self.io.loop.time() > deadline:
                break
            await asyncio.sleep(0.002)

    async def close(self, linger: float = 0) -> None:
        """End every link. With `linger`, first give the peers that long to hang up."""
        self.listener.close()
        with state_lock:
            self._closed = True
        self.waiter.close()
        self.poller.unmute()
        links = list(self.by_peer.values())
        # Closing a socket that has unread bytes resets it, and drops what we have not yet sent.
        for link in links:
            self._hang_up(link)
        deadline = self.io.loop.time() + linger
        while any(link.receive_buffers for link in links) and self.io.loop.time() < deadline:
            await asyncio.sleep(0.001)
        for link in links:
            self.lose(link)
            link.fail_requests(link.exit or SHUT_DOWN)
        self.poller.close()

    def _add(self, peer: str, dial: bool) -> Link:
        link = Link(peer, self.io, self.next_id)
        if self._closed or runtime_of(peer) != runtime_of(self.me):
            link.lost, link.cause = True, SHUT_DOWN
            link.send_buffer.close()
        elif peer in self._forgotten:
            link.exit = link.cause = Cause(f"Process {peer} ended long ago", _SPAWN_AGAIN)
            link.lost = True
            link.send_buffer.close()
            self._remember(peer)
        else:
            if dial:
                self.io.call(self._start_dialing, link)
            if self.driver not in (self.me, peer):
                self.to(self.driver).send(Watch(peer))
        self.by_peer[peer] = link
        return link

    def _start_dialing(self, link: Link) -> None:
        with state_lock:
            if self.by_peer.get(link.peer) is link:  # or else `_add` was interrupted
                self.io.start(self._dial(link))

    async def _dial(self, link: Link) -> None:
        """Connect a link. A lost link is final, so a shortage in this process is waited out."""
        for attempt in itertools.count(1):
            try:
                self._attach(link, await self._connector.dial(link.peer, Purpose.MESSAGES))
                return
            except (OSError, ProtocolError, MemoryError) as error:
                if link.receive_buffers or link.lost:
                    return
                if not is_shortage(error):
                    self.lose(link, str(error))
                    return
                if not attempt % _DIALS_BEFORE_FAILING:
                    text = f"No connection to process {link.peer} can be made for now: {error}."
                    link.give_up_requests(ActorliteError(f"{text} Try again when that has passed."))
            await asyncio.sleep(_REDIAL_PAUSE)

    def _on_accepted(self, sock: socket.socket, peer: str, purpose: Purpose) -> None:
        if purpose is Purpose.BULK:
            self.on_bulk(sock)
        elif purpose is Purpose.JOIN:
            self.on_join(sock)
        else:
            self.adopt(peer, sock)

    def adopt(self, peer: str, sock: socket.socket) -> Link:
        """Make an authenticated connection part of the link to `peer`."""
        link = self._without_dialing(peer)
        self._attach(link, sock)
        return link

    def _without_dialing(self, peer: str) -> Link:
        with state_lock:
            return self.by_peer.get(peer) or self._add(peer, dial=False)

    def _attach(self, link: Link, sock: socket.socket) -> None:
        if link.lost:
            sock.close()
            return
        link.receive_buffers.append(self.poller.add(link, sock))
        self._watchdog.watch(sock, partial(self.lose, link, "its host has fallen silent"))
        link.send_buffer.attach(sock)

    def _handle(self, link: Link, receive_buffer: ReceiveBuffer) -> None:
        handlers, ended = self.handlers, receive_buffer.ended  # before the last bytes are looked at
        try:
            for message in receive_buffer.feed():
                handler = handlers.get(kind := type(message))
                if handler is None:
                    raise ProtocolError(f"this process takes no {kind.__name__} message")
                if kind in messages.OF_TRANSFERS:
                    self.poller.note_needed()
                handler(link, message)
        except Exception as error:
            # Skipping a message would leave someone waiting for ever. A lost link fails them.
            bug = not isinstance(error, ProtocolError)
            log.warning("Closed the connection with %s: %s.", link.peer, error, exc_info=bug)
            self.lose(link, str(error))
        if ended and receive_buffer.timed_out:
            self.lose(link, "its host has fallen silent")
        elif ended and not receive_buffer.closed:
            self._hang_up(link)
            self._detach(link, receive_buffer)
            if not link.receive_buffers:
                self.lose(link)

    def _hang_up(self, link: Link) -> None:
        link.send_buffer.close()
        for receive_buffer in link.receive_buffers:
            with contextlib.suppress(OSError):
                receive_buffer.sock.shutdown(socket.SHUT_WR)

    def _detach(self, link: Link, receive_buffer: ReceiveBuffer) -> None:
        link.receive_buffers.remove(receive_buffer)
        self._watchdog.forget(receive_buffer.sock)
        self.poller.remove(receive_buffer)

    def lose(self, link: Link, reason: str = "its connection closed") -> None:
        if link.lost:
            return
        link.lost, link.reason = True, reason
        link.send_buffer.close()
        for receive_buffer in list(link.receive_buffers):
            self._detach(link, receive_buffer)
        for callback in self.on_lost:
            callback(link.peer)
        if link.exit is not None:
            self._bury(link, link.exit)
        else:
            guess = link.farewell or Cause(f"Process {link.peer} cannot be reached: {reason}")
            self.io.loop.call_later(_TIMEOUT, lambda: link.fail_requests(link.cause or guess))

    def _bury(self, link: Link, cause: Cause) -> None:
        for callback in self.on_exit:
            callback(link.peer)
        sender, number = cause.overdue or ("", 0)
        if sender == self.me and (request := link.requests.pop(number, None)) is not None:
            request.fail(CallTimeoutError(f"{cause.event}.{cause.details}"))
        link.fail_requests(cause)
        with state_lock:
            self._remember(link.peer)

    def _remember(self, peer: str) -> None:
        self._buried[peer] = None
        if len(self._buried) > MOST_REMEMBERED:
            oldest = next(iter(self._buried))
            self._forgotten.add(oldest)
            del self._buried[oldest]
            self.by_peer.pop(oldest, None)

    def exited(self, peer: str, cause: Cause) -> None:
        link = self._without_dialing(peer)
        link.exit = cause
        if link.lost:
            self._bury(link, cause)
        elif link.receive_buffers:
            is_near = address_of(peer)[0] == address_of(self.me)[0]
            self.io.loop.call_later(_NEAR_TIMEOUT if is_near else _TIMEOUT, self._cut_off, link)
        else:
            self.lose(link)

    def _cut_off(self, link: Link) -> None:
        """Read an exited peer's last messages, and end its link.

        The link is still open if a fork of the peer has its sockets, or if we were too busy to
        read.
        """
        for receive_buffer in list(link.receive_buffers):
            while self.poller.read(link, receive_buffer):
                pass
        self.lose(link)

    def _on_leaving(self, link: Link, message: Leaving) -> None:
        link.farewell = message.cause

    def _on_exited(self, link: Link, message: Exited) -> None:
        self.exited(message.peer, message.cause)

    def _on_answer(self, link: Link, message: Any) -> None:
        if (request := link.requests.pop(message.id, None)) is not None:
            request.settle(message)

    def _on_refused(self, link: Link, message: Refused) -> None:
        link.stopped |= message.stopping
        if (request := link.requests.pop(message.id, None)) is not None:
            request.fail(message.failure.error())
