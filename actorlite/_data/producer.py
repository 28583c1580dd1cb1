"""Holds what a reader keeps for each process that it reads from."""

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from actorlite._core.future import Future
from actorlite._core.threads import ThreadPool
from actorlite._data.copier import Leg
from actorlite._data.descriptors import Descriptor
from actorlite._data.destinations import Wanted
from actorlite._data.pins import PeerPins
from actorlite._data.transfer_state import NoRouteLeft
from actorlite._errors import ObjectLostError, RouteRefused
from actorlite._rpc.buffers import ReceiveBuffer
from actorlite._rpc.link import Link, Request
from actorlite._rpc.liveness import LivenessCheck
from actorlite._rpc.messages import Cause, Ok
from actorlite_transports import registry
from actorlite_transports.errors import Unavailable, is_shortage
from actorlite_transports.interface import Pair, Place
from actorlite_transports.registry import Route

_THREADS = 4  # of one producer's queue

Way = tuple[Pair, Route]


class ReaderCapabilities(NamedTuple):
    """Describes this process as a reader."""

    name: str  # for errors
    peer: str
    place: Place
    routes: tuple[str, ...]  # those that it may use


def lost_with(cause: Cause) -> ObjectLostError:
    return ObjectLostError(
        f"A value is lost with the process that stored it. {cause.event}. Read an actor's "
        f"tensors, and results over 1 MiB, before stopping it.{cause.details}"
    )


class _StoreRequest(Request[Any]):
    __slots__ = ()

    def lose(self, cause: Cause) -> None:
        self.fail(lost_with(cause))


def take_ok(settled: list[Future[Any]], link: Link, ok: Ok, buffer: ReceiveBuffer) -> bool:
    """Take a producer's `Ok` on a waiting thread, by the rules of `_rpc/poller.py`."""
    request = link.requests.get(ok.id)
    if type(request) is not _StoreRequest or not buffer.consume():
        return False
    if ok.id in link.requests:  # or else it has just been given up
        del link.requests[ok.id]
        request.value, request.done = ok, True
        settled += (request,)
    return True


class Producer:
    """Keeps one producer's routes, pin table and queue, so that its stall delays no other.

    It is safe on any thread. `_lock` guards the opening of the pin table.
    """

    def __init__(self, link: Link, reader: ReaderCapabilities, liveness: LivenessCheck) -> None:
        self.link = link
        self.queue = ThreadPool("read", most=_THREADS)
        self.is_self = link.peer == reader.peer
        self._reader = reader
        self._liveness = liveness
        self._refused: dict[Way, RouteRefused] = {}  # for good
        self._routes: dict[tuple[Any, ...], Route] = {}
        self._lock = threading.Lock()
        self.opened_pins: PeerPins | None = None
        self._has_pins = not self.is_self

    def ask(self, message: Any) -> Request[Any]:
        """Send a request, which fails if the producer dies or falls silent."""
        link, number, request = self.link, message.id, _StoreRequest()

        def give_up(error: BaseException) -> None:
            if link.requests.pop(number, None) is not None:
                request.fail(error)

        link.ask(message, request)
        self._liveness.watch(link, request, give_up)
        return request

    def legs(
        self, descriptor: Descriptor, wanted: Wanted, forced: str | None, failed: Sequence[Way]
    ) -> list[Leg]:
        """Choose the route for each buffer of each lane, or raise NoRouteLeft."""
        legs, buffers = [], descriptor.buffers
        for lane, numbers in wanted.items():
            alike: dict[tuple[str | None, bool, bool, bool], list[int]] = {}
            for number in numbers:
                each = buffers[number]
                key = each.gpu, each.mappable, each.pooled, each.segmented
                alike.setdefault(key, []).append(number)
            only = None if lane.library == "bytes" else forced  # a pickle is no tensor
            for (gpu, *kind), group in alike.items():
                pair = Pair(
                    descriptor.place, self._reader.place, self.is_self, gpu, lane.gpu, *kind
                )
                route = self.route(pair, only, failed)
                legs.append(Leg(lane, route, pair, group, self._is_last(pair, route, only, failed)))
        return legs

    def _is_last(self, pair: Pair, route: Route, forced: str | None, failed: Sequence[Way]) -> bool:
        try:
            return not (forced is None and self.route(pair, None, [*failed, (pair, route)]))
        except NoRouteLeft:
            return True

    def route(self, pair: Pair, forced: str | None, failed: Sequence[Way] = ()) -> Route:
        key = pair, forced, len(self._refused), *failed
        if (route := self._routes.get(key)) is None:
            earlier = {} if forced else self._refused
            refused = [route for its_pair, route in (*earlier, *failed) if its_pair == pair]
            try:
                allowed = [forced] if forced else self._reader.routes
                route = self._routes[key] = registry.choose(pair, allowed, refused)
            except Unavailable as error:
                reasons = dict.fromkeys(map(str, (error, *earlier.values())))
                raise NoRouteLeft("; ".join(reasons)) from None
        return route

    def remember(self, refusals: Sequence[RouteRefused]) -> None:
        """Record lasting refusals. Call it once another route has shown that the peer is alive."""
        lasting = {way: each for each in refusals if each.lasting for way in each.ways}
        self._refused = self._refused | lasting

    def pins(self, descriptor: Descriptor) -> PeerPins | None:
        """Return its pin table, if this process can open that."""
        with self._lock:
            if self.opened_pins is None and self._has_pins:
                self._has_pins = descriptor.place.host == self._reader.place.host
                try:
                    self.opened_pins = PeerPins(descriptor.pins) if self._has_pins else None
                except OSError as error:
                    self._has_pins = is_shortage(error)
            return self.opened_pins

    def close(self) -> None:
        """Take no more jobs. Those that are queued still run."""
        self.opened_pins, self._has_pins = None, False
        self.queue.close(timeout=0)
