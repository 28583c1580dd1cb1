"""Defines `al.Queue`."""

import math
import numbers
from collections.abc import AsyncIterator, Callable, Iterator
from operator import itemgetter
from typing import Any, Generic, TypeVar

import msgspec

from actorlite._api import checks
from actorlite._calls.process import Process, current
from actorlite._core.future import settled
from actorlite._core.lock import state_lock
from actorlite._core.operation import Operation, nothing
from actorlite._errors import ActorDiedError, QueueClosedError
from actorlite._queues import service
from actorlite._queues.operations import Address, Get, Put, QueueRequest, ValueOf
from actorlite._queues.state import QueueState
from actorlite._refs.ref import Ref
from actorlite._rpc.link import BestEffortRequest
from actorlite._rpc.messages import AskQueue, CloseQueue

T = TypeVar("T")

_FIRST = itemgetter(0)


class QueueStats(msgspec.Struct, frozen=True):
    size: int  # the items that are waiting
    dropped: int  # for being older than a getter's `min_version`
    lost: int  # with their putters


class Queue(Generic[T]):
    """Passes values from any process to any other, first in and first out. It can be sent anywhere.

    Tensors stay in their putter until a getter reads them. A `maxsize` of 0 sets no limit. The
    queue lasts until no process has it, or the process that made it ends.
    """

    def __init__(self, maxsize: int = 0) -> None:
        self._maxsize = checks.whole("maxsize", maxsize)
        self._token: Ref[Any] | None = None  # from its first use on
        self._address: Address | None = None

    def put(
        self, item: T | Ref[T], *, version: float | None = None, timeout: float | None = None
    ) -> Operation[None]:
        """Add a snapshot of the item, once there is room. A ref is replaced by its value."""
        if version is not None or timeout is not None:
            version, timeout = _version("version", version), checks.seconds("timeout", timeout)
        address = self._bind()
        packed = address.service.objects.pack(
            ValueOf(item) if isinstance(item, Ref) else item,
            lambda: ("put this item in a queue", [("item", item)]),
        )
        return Put(address, packed, version, timeout)

    def get(
        self, *, min_version: float | None = None, timeout: float | None = None
    ) -> Operation[T]:
        """Take the next item, dropping those with an older version than `min_version`.

        A wait that is cancelled or times out takes no item.
        """
        return self._get(1, min_version, timeout, _FIRST)

    def get_many(
        self, count: int, *, min_version: float | None = None, timeout: float | None = None
    ) -> Operation[list[T]]:
        """Take `count` items at once, or what is left of them after `close`. See `get`."""
        if (count := checks.whole("count", count, least=1)) > (self._maxsize or math.inf):
            raise ValueError(
                f"get_many({count:,}) would wait for ever, as the queue holds at most "
                f"{self._maxsize:,} items. Ask for fewer, or raise maxsize."
            )
        return self._get(count, min_version, timeout, list)

    def close(self) -> Operation[None]:
        """Refuse further items. Getters take what is left, and then get QueueClosedError."""
        process = Process.current
        if process is None or (self._token and self._token._resolver is not process.objects.reader):
            return Operation("queue.close()", settled(None))  # it has gone with its runtime
        _, home, number, _ = self._bind()
        request = home.ask(CloseQueue(home.next_id(), number), BestEffortRequest())
        return Operation("queue.close()", request, nothing)

    def stats(self) -> Operation[QueueStats]:
        """Count the items that are waiting, and those that have been dropped or lost so far."""
        _, home, number, _ = self._bind()
        request = home.ask(AskQueue(home.next_id(), number), QueueRequest())
        return Operation("queue.stats()", request, lambda r: QueueStats(r.size, r.dropped, r.lost))

    def __iter__(self) -> Iterator[T]:
        return self

    def __next__(self) -> T:
        get: Get[T] = Get(self._bind(), 1, None, None, _FIRST)
        try:
            return get.result()
        except QueueClosedError:
            if get.met_the_end:
                raise StopIteration from None
            raise

    def __aiter__(self) -> AsyncIterator[T]:
        return self

    async def __anext__(self) -> T:
        get: Get[T] = Get(self._bind(), 1, None, None, _FIRST)
        try:
            return await get
        except QueueClosedError:
            if get.met_the_end:
                raise StopAsyncIteration from None
            raise

    def __getstate__(self) -> dict[str, Any]:
        self._bind()
        return {**vars(self), "_address": None}

    def __repr__(self) -> str:
        return f"al.Queue(maxsize={self._maxsize})"

    def _get(
        self,
        count: int,
        oldest: float | None,
        timeout: float | None,
        convert: Callable[[list[Any]], Any],
    ) -> Operation[Any]:
        if oldest is not None or timeout is not None:
            oldest, timeout = _version("min_version", oldest), checks.seconds("timeout", timeout)
        return Get(self._bind(), count, oldest, timeout, convert)

    def _bind(self) -> Address:
        process, address = current(), self._address
        if address is not None and address.service.objects is process.objects:
            return address
        mine = service.of(process)
        with state_lock:
            if self._token is None:
                token = process.objects.token(mine.forget)
                mine.queues[token._id[1]] = QueueState(self._maxsize)
                self._token = token
        if self._token._resolver is not process.objects.reader:
            raise ActorDiedError("This queue's runtime has been shut down. Make a new one.")
        home, number = self._token._id
        address = self._address = Address(mine, process.links.to(home), number, self._token)
        return address


def _version(name: str, value: object) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, such as a step, and not {value!r}.")
    if not -(2**63) < float(value) < 2**63:
        raise ValueError(f"{name} must be a finite number below 2**63, not {value!r}.")
    return int(value) if isinstance(value, numbers.Integral) else float(value)
