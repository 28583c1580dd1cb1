"""Defines a link, this process's ordered conversation with one peer, and its open requests."""

from collections.abc import Callable
from typing import Any, TypeVar

from actorlite._core.future import Future, rely_on_io_thread, settled
from actorlite._core.threads import IoThread
from actorlite._errors import (
    ActorDiedError,
)
from actorlite._rpc.buffers import ReceiveBuffer, SendBuffer
from actorlite._rpc.messages import Cancel, Cause, Failure, Ok, Refused

T = TypeVar("T")


class Request(Future[T]):
    """A request is a future for a peer's answer."""

    __slots__ = ()

    def lose(self, cause: Cause) -> None:
        """Fail the request, because the peer will never answer."""
        self.fail(ActorDiedError(f"{cause.event}.{cause.details}"))

    def cancel(self, ended: Future[Any]) -> None:
        """End the request, whose answer is not wanted. `ended` is for its end in the peer."""
        raise NotImplementedError


class BestEffortRequest(Request[Any]):
    """This request asks for something to end, so it also succeeds when the peer dies."""

    __slots__ = ()

    def lose(self, cause: Cause) -> None:
        self.settle(None)


class Link:
    """Sends messages to one peer, and matches the answers to their requests.

    Any thread may call its methods, except `fail_requests`. Its state belongs to the I/O thread. If
    both ends dial at once there are two connections. Each end then writes to one of them only, and
    reads both.
    """

    def __init__(self, peer: str, io: IoThread, next_id: Callable[[], int]) -> None:
        self.peer = peer
        self.next_id = next_id
        self.send_buffer = SendBuffer(io)
        self.send = self.send_buffer.send
        self.receive_buffers: list[ReceiveBuffer] = []
        self.requests: dict[int, Request[Any]] = {}  # whoever pops one settles it
        self.lost = False  # no more messages will be handled; this is final
        self.stopped = False  # we know that the peer has been told to stop
        self.reason = ""  # what the connection itself showed
        self.farewell: Cause | None = None  # the peer has said that it is leaving
        self.exit: Cause | None = None  # the driver has seen the peer's process end
        self.cause: Cause | None = None  # set when requests start to fail

    @property
    def closing(self) -> bool:
        """Return whether a new call would be in vain."""
        return self.lost or self.stopped or self.farewell is not None or self.exit is not None

    def expect(self, number: int, request: Request[Any]) -> None:
        self.requests[number] = request
        if self.cause is not None and self.requests.pop(number, None) is not None:
            request.lose(self.cause)

    def ask(
        self, message: Any, request: Request[Any] | None = None, unsent: list[Any] | None = None
    ) -> Request[Any]:
        """Send a request. An interrupt leaves it either sent and expected, or neither.

        `unsent` must hold something, and is emptied in the step that sends the message.
        """
        rely_on_io_thread()
        self.call(message, request := request or Request(), unsent or [None])
        return request

    def call(self, message: Any, request: Request[Any], unsent: list[Any]) -> None:
        """Do as `ask` does, for a request whose answer a waiting thread can take."""
        requests = self.requests
        try:
            requests[message.id] = request
            if self.cause is not None and requests.pop(message.id, None) is not None:
                request.lose(self.cause)
            self.send(message, len(requests) - 1, unsent)
        except BaseException:
            if unsent:
                requests.pop(message.id, None)
            raise

    def cancel(self, number: int) -> Future[Any]:
        """End a call here at once. The outcome is settled when it has ended in the peer too."""
        if (request := self.requests.pop(number, None)) is None:
            return settled(None)
        ended = self.ask(Cancel(self.next_id(), number), BestEffortRequest())
        request.cancel(ended)
        return ended

    def refuse(self, number: int, error: BaseException) -> None:
        self.send(Refused(number, Failure.of(error)))

    def confirm(self, number: int, future: Future[Any]) -> None:
        """Answer with `Ok` once `future` is settled."""
        future.subscribe(lambda: self.send(Ok(number)))

    def fail_requests(self, cause: Cause) -> None:
        self.cause = cause
        for number in list(self.requests):
            if (request := self.requests.pop(number, None)) is not None:
                request.lose(cause)

    def give_up_requests(self, error: Exception) -> None:
        """Fail the open requests, on a link that may yet work. Calls are cancelled as well."""
        for number in list(self.requests):
            if (request := self.requests.pop(number, None)) is not None:
                if getattr(request, "call", None):
                    self.send(Cancel(0, number))
                request.fail(error)
