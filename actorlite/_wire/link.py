"""A link: this process's ordered conversation with one peer, and the requests open on it."""

import socket
from collections.abc import Callable
from typing import Any, TypeVar

from actorlite._wire.frames import frame
from actorlite._wire.messages import Cause, Failure, Message
from actorlite._wire.outbox import Outbox
from actorlite._wire.pending import Pending
from actorlite._wire.threads import IoThread

T = TypeVar("T")


class Request(Pending[T]):
    """Waits for a peer's answer."""

    __slots__ = ()

    def lose(self, cause: Cause) -> None:
        """The peer will never answer."""
        self.fail(Failure("ActorDiedError", f"{cause.event}.{cause.details}"))


class Link:
    """`send`, `expect` and `ask` are for any thread. The rest belongs to the I/O thread.

    If both ends dial at once there are two connections. Each end then writes to one of them
    only, and reads both.
    """

    def __init__(self, peer: str, io: IoThread) -> None:
        self.peer = peer
        self.outbox = Outbox(io)
        self.sockets: dict[socket.socket, Callable[[], bool]] = {}  # and what reads each
        self.requests: dict[int, Request[Any]] = {}  # whoever pops one settles it
        self.lost = False  # no more messages will be handled; this is final
        self.farewell: Cause | None = None  # the peer has said that it is leaving
        self.exit: Cause | None = None  # the driver has seen the peer's process end
        self.cause: Cause | None = None  # set when requests start to fail

    def send(self, message: Message) -> None:
        self.outbox.send(frame(message))

    def expect(self, number: int, request: Request[Any]) -> None:
        self.requests[number] = request
        if self.cause is not None and self.requests.pop(number, None) is not None:
            request.lose(self.cause)

    def ask(self, message: Any, request: Request[Any] | None = None) -> Request[Any]:
        request = request or Request()
        self.expect(message.id, request)
        self.send(message)
        return request

    def fail_requests(self, cause: Cause) -> None:
        self.cause = cause
        for number in list(self.requests):
            if (request := self.requests.pop(number, None)) is not None:
                request.lose(cause)
