"""Puts an item in a queue, and gets items from one, so that a wait that is given up takes none."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from actorlite._api.wait import Wait
from actorlite._core.future import rely_on_io_thread, settled
from actorlite._core.operation import ABANDONED, Expired, Operation, Steps
from actorlite._errors import (
    ActorDiedError,
    CallCancelledError,
    ObjectLostError,
    StoreFullError,
    TransferError,
)
from actorlite._queues.service import Service
from actorlite._refs.counting import Journal
from actorlite._refs.ref import Packed, Ref
from actorlite._refs.table import Arrival
from actorlite._rpc.link import Link, Request
from actorlite._rpc.messages import Cause, Confirm, Dequeue, Enqueue, GiveUp

T = TypeVar("T")

_PASSING = StoreFullError, TransferError, MemoryError  # so the item goes back, for another try
_SETTLED = settled(None)
_FETCH_SECONDS = 0.25  # for a ref's owner to answer, however short the time limit is


class Address(NamedTuple):
    """Leads to one queue, and keeps it in being."""

    service: Service
    home: Link
    number: int
    token: Ref[Any]


class QueueRequest(Request[Any]):
    __slots__ = ()

    def lose(self, cause: Cause) -> None:
        text = f"The queue has ended with the process that made it. {cause.event}.{cause.details}"
        self.fail(ActorDiedError(text))


class ValueOf(NamedTuple):
    """Stands in an item for a ref, which the getter replaces by its value."""

    ref: Ref[Any]


def _mind_silence(address: Address, id: int, request: Request[Any]) -> None:
    """End a wait that has a time limit if the home, which keeps that time, has fallen silent."""

    def give_up(_: BaseException) -> None:
        if address.home.requests.pop(id, None) is not None:
            address.home.send(GiveUp(address.number, id))
            request.fail(TimeoutError("The process that made the queue does not answer."))

    address.service.objects.reader.liveness.watch(address.home, request, give_up)


class Put(Operation[None]):
    def __init__(
        self, address: Address, packed: Packed, version: float | None, timeout: float | None
    ) -> None:
        super().__init__("queue.put()", request := QueueRequest())
        self._address, home, table = address, address.home, address.service.objects.table
        self._id = home.next_id()
        unsent: Journal = [None]
        try:
            value = table.export(packed, home.peer, unsent)
            home.call(Enqueue(self._id, address.number, value, version, timeout), request, unsent)
        except BaseException:
            table.take_back(home.peer, unsent)
            raise
        if packed.stored is not None:
            rely_on_io_thread()  # the getter may ask for the tensors
        if timeout is not None:
            _mind_silence(address, self._id, request)

    def _steps(self) -> Steps[None]:
        address = self._address
        try:
            yield address.service.objects.reader.replies.wait(self._future, ())
        except ABANDONED:
            if (request := address.home.requests.pop(self._id, None)) is not None:
                address.home.send(GiveUp(address.number, self._id))
                request.fail(TimeoutError("queue.put() was given up when its wait was cancelled."))
            raise
        self._future.result()


class Get(Operation[T]):
    """Asks for items at once. They are its own only from when a wait for it has returned them."""

    _id = 0  # of the request that the home must yet hear the end of

    def __init__(
        self,
        address: Address,
        count: int,
        min_version: float | None,
        timeout: float | None,
        convert: Callable[[list[Any]], T],
    ) -> None:
        self._what, self._convert = "queue.get()", convert
        self._address = address
        self._wanted = count, min_version
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._values: list[Any] | None = None
        self._ask()

    def __del__(self) -> None:
        if self._id:
            self._address.service.objects.links.io.call(_give_up, self._address, self._id)

    @property
    def met_the_end(self) -> bool:
        """Return whether a QueueClosedError is this queue's, and not that of a failed item."""
        return self._future.error is not None

    def _ask(self) -> None:
        service, home, number, _ = self._address
        timeout = self._deadline and max(self._deadline - time.monotonic(), 0)
        self._future, self._id = (request := QueueRequest()), home.next_id()
        confirmed = service.unconfirmed(home, number)
        home.call(Dequeue(self._id, number, *self._wanted, timeout, confirmed), request, [None])
        if timeout is not None:
            _mind_silence(self._address, self._id, request)

    def _steps(self) -> Steps[T]:
        assert self._convert is not None
        while self._values is None:
            if not self._id:
                self._ask()
            used, lost = list[int](), list[int]()
            try:
                self._values = yield from self._receive(used, lost)
            except Expired:
                raise TimeoutError("queue.get() had no item in time, and has taken none.") from None
            finally:
                if self._values is None and self._id:
                    id, self._id = self._id, 0
                    _give_up(self._address, id, used, lost)
        return self._convert(self._values)

    def _receive(self, used: list[int], lost: list[int]) -> Steps[list[Any] | None]:
        """Read the items, or give None if one has been lost. Note those that are not to go back."""
        (service, home, number, _), request = self._address, self._future
        objects, values = service.objects, list[Any]()
        reader = objects.reader
        yield reader.replies.wait(request, ())
        arrivals: list[Arrival] = request.result()
        has_refs = False
        for position, (packed, admitted) in enumerate(arrivals):
            has_refs |= bool(packed.refs or packed.stored)
            if admitted is not None:
                yield admitted
            value = None
            try:
                if packed.stored is None:
                    value = reader.unpack(packed)
                else:
                    value = yield from reader.resolve(objects.ref_to(packed))
                if type(value) is ValueOf:
                    value = yield from self._read_ref(value.ref)
            except ObjectLostError:
                lost.append(position)
                return None
            except Exception as error:
                is_its_own = type(value) is ValueOf and value.ref._slot.error is not None
                if is_its_own or not isinstance(error, _PASSING):
                    used.append(position)  # it would fail every getter in the same way
                raise
            values.append(value)
        if self._values is not None or request is not self._future:
            return self._values  # another wait for this same operation has come first
        if has_refs:
            home.send(Confirm(number, [self._id]))
        else:
            service.confirm_soon(home, number, self._id)
        self._future, self._id = _SETTLED, 0  # which drops the items' refs
        return values

    def _read_ref(self, ref: Ref[Any]) -> Steps[Any]:
        objects = self._address.service.objects
        if self._deadline is not None and not ref._slot.done:
            left = max(self._deadline - time.monotonic(), _FETCH_SECONDS)
            if not (yield from Wait([ref], 1, left)._steps())[0]:
                raise Expired
        return (yield from objects.reader.resolve(ref))


def _give_up(address: Address, id: int, used: Sequence[int] = (), lost: Sequence[int] = ()) -> None:
    if (request := address.home.requests.pop(id, None)) is not None:
        request.fail(CallCancelledError("Another wait for this queue.get() was given up."))
    address.home.send(GiveUp(address.number, id, tuple(used), tuple(lost)))
