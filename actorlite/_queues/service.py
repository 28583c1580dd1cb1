"""Serves the queues that this process is the home of, and takes the answers of any other's.

A home holds each item's pickle, and its refs. So it keeps the tensors stored in their putter until
the getter has read them from there.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from actorlite._calls.process import Process
from actorlite._core.lock import state_lock
from actorlite._errors import QueueClosedError
from actorlite._queues.state import Asker, QueueState
from actorlite._refs.ref import Packed
from actorlite._refs.table import Arrival
from actorlite._rpc import messages
from actorlite._rpc.buffers import ReceiveBuffer
from actorlite._rpc.link import Link
from actorlite._rpc.messages import Dequeue, Dequeued, Enqueue, Enqueued

_CONFIRM_SECONDS = 0.005  # for which a getter's confirmation waits for its next request

_services: dict[Process, "Service"] = {}


def of(process: Process) -> "Service":
    if (service := _services.get(process)) is None:
        with state_lock:
            service = _services.get(process) or _services.setdefault(process, Service(process))
    return service


class Service:
    """Acts on queues' messages on the I/O thread. A waiting thread takes the simple answers."""

    def __init__(self, process: Process) -> None:
        self.objects = process.objects
        self.queues: dict[int, QueueState] = {}
        self._links = links = process.links
        self._table = process.objects.table
        self._settled = links.poller.settled
        self._timers: dict[Asker, asyncio.TimerHandle] = {}
        self._unconfirmed: dict[tuple[Link, int], list[int]] = {}  # `state_lock` guards it
        handlers: dict[type, Callable[[Link, Any], object]] = {
            Enqueue: self._on_enqueue,
            Dequeue: self._on_dequeue,
            Dequeued: self._on_dequeued,
            messages.Confirm: self._on_confirm,
            messages.GiveUp: self._on_give_up,
            messages.CloseQueue: self._on_close,
            messages.AskQueue: self._on_ask,
        }
        links.handlers.update(handlers)
        links.poller.add_takers({Enqueued: self._take_answer, Dequeued: self._take_answer})
        links.on_lost.append(self._on_lost)
        self.objects.on_close.append(partial(_forget, process))

    # A getter's side

    def confirm_soon(self, home: Link, queue: int, request: int) -> None:
        """Tell a queue's home that we have the items, with our next request if that comes soon."""
        with state_lock:
            if not self._unconfirmed:
                io = self._links.io
                io.call(io.loop.call_later, _CONFIRM_SECONDS, self._confirm_all)
            self._unconfirmed.setdefault((home, queue), []).append(request)

    def unconfirmed(self, home: Link, queue: int) -> list[int]:
        """Return the requests to confirm. It is harmless to do that twice."""
        with state_lock:
            requests = self._unconfirmed.get((home, queue), [])
            taken = requests[:]
            del requests[:-1]  # the last stays, in case this request is interrupted
        return taken

    def _confirm_all(self) -> None:
        with state_lock:
            unconfirmed, self._unconfirmed = self._unconfirmed, {}
        for (home, queue), requests in unconfirmed.items():
            home.send(messages.Confirm(queue, requests))

    def _on_dequeued(self, link: Link, answer: Dequeued) -> None:
        arrivals = [self._table.accept(link.peer, value) for value in answer.values]
        if (request := link.requests.pop(answer.id, None)) is not None:
            request.settle(arrivals)

    def _take_answer(self, link: Link, answer: Enqueued | Dequeued, buffer: ReceiveBuffer) -> bool:
        """Take an answer that has no refs on a waiting thread; see _rpc/poller.py."""
        arrivals, number, requests = list[Arrival](), answer.id, link.requests
        for value in answer.values if isinstance(answer, Dequeued) else ():
            if isinstance(value, bytes):
                arrivals.append((Packed(value), None))
            elif value.refs:
                return False
            else:
                arrivals.append(self._table.accept(link.peer, value))
        if (taken := buffer.consume()) and number in requests:
            request = requests[number]
            del requests[number]
            request.value, request.done = arrivals, True
            if request.callbacks:
                self._settled += (request,)
        return taken

    # The home's side

    def _on_enqueue(self, link: Link, put: Enqueue) -> None:
        arrival = self._table.accept(link.peer, put.value)
        if (queue := self.queues.get(put.queue)) is None:
            link.send(Enqueued(put.id))  # nobody has the queue any more
            return
        queue.put((link.peer, put.id), put.version, arrival)
        self._serve(queue, link, put)

    def _on_dequeue(self, link: Link, get: Dequeue) -> None:
        if (queue := self.queues.get(get.queue)) is not None:
            for request in get.confirmed:
                queue.confirm((link.peer, request))
            queue.get((link.peer, get.id), get.count, get.min_version)
            self._serve(queue, link, get)

    def _on_confirm(self, link: Link, confirm: messages.Confirm) -> None:
        if (queue := self.queues.get(confirm.queue)) is not None:
            for request in confirm.requests:
                queue.confirm((link.peer, request))
            self._answer(queue)

    def _on_give_up(self, link: Link, message: messages.GiveUp) -> None:
        if (queue := self.queues.get(message.queue)) is not None:
            self._cancel_timer(asker := (link.peer, message.request))
            queue.give_up(asker, message.used, message.lost)
            self._answer(queue)

    def _on_close(self, link: Link, close: messages.CloseQueue) -> None:
        if (queue := self.queues.get(close.queue)) is not None:
            queue.is_closed = True
            self._answer(queue)
        link.send(messages.Ok(close.id))

    def _on_ask(self, link: Link, ask: messages.AskQueue) -> None:
        queue = self.queues.get(ask.queue) or QueueState(0)
        link.send(messages.QueueReport(ask.id, queue.size, queue.dropped, queue.lost))

    def _on_lost(self, peer: str) -> None:
        for asker in [asker for asker in self._timers if asker[0] == peer]:
            self._cancel_timer(asker)
        for queue in list(self.queues.values()):
            queue.lose(peer)
            self._answer(queue)

    def forget(self, number: int) -> None:
        """End a queue that no process has."""
        if (queue := self.queues.pop(number, None)) is not None:
            queue.is_closed = True
            self._answer(queue)

    def _serve(self, queue: QueueState, link: Link, request: Enqueue | Dequeue) -> None:
        """Answer a new request if it can be, or else start the timer for its wait."""
        if link.peer != self._links.me:
            self._links.poller.note_serving()
        self._answer(queue)
        if request.timeout is not None and queue.is_waiting(asker := (link.peer, request.id)):
            what = "room for an item" if isinstance(request, Enqueue) else "item, or too few,"
            error = TimeoutError(f"The queue had no {what} in time.")
            later = self._links.io.loop.call_later
            self._timers[asker] = later(request.timeout, self._expire, queue, asker, error)

    def _answer(self, queue: QueueState) -> None:
        for answer in queue.answers():
            if self._timers:
                self._cancel_timer(answer.to)
            link, request = self._links.to(answer.to[0]), answer.to[1]
            if answer.items is None:
                link.refuse(request, QueueClosedError("The queue has been closed."))
            elif answer.items:
                self._lend(link, request, [item.value for item in answer.items])
            else:
                link.send(Enqueued(request), 0)

    def _lend(self, link: Link, request: int, arrivals: list[Arrival]) -> None:
        for _, admitted in arrivals:
            if admitted is not None and not admitted.done:  # its refs are not counted yet
                admitted.subscribe(partial(self._lend, link, request, arrivals))
                return
        link.send(
            Dequeued(request, [self._table.export(each, link.peer) for each, _ in arrivals]), 0
        )

    def _expire(self, queue: QueueState, asker: Asker, error: Exception) -> None:
        del self._timers[asker]
        if queue.expire(asker):
            self._links.to(asker[0]).refuse(asker[1], error)
            self._answer(queue)

    def _cancel_timer(self, asker: Asker) -> None:
        if (timer := self._timers.pop(asker, None)) is not None:
            timer.cancel()


def _forget(process: Process) -> None:
    _services.pop(process).queues.clear()
