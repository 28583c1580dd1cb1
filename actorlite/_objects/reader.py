"""What all of a process's reads share."""

import logging
import pickle
import threading
import time
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

from actorlite._errors import SerializationError
from actorlite._objects.landing import Order
from actorlite._objects.lease import RouteFailed
from actorlite._objects.patience import Patience
from actorlite._objects.pickling import Sideband
from actorlite._objects.pool import Pool
from actorlite._objects.reads import Read
from actorlite._objects.refs import Packed, Ref
from actorlite._objects.self_waits import SelfWaits
from actorlite._objects.table import RefTable
from actorlite._wire.links import Links
from actorlite._wire.messages import RefId
from actorlite._wire.threads import Helpers
from actorlite_transports.interface import Transport
from actorlite_transports.routes import Wish
from actorlite_transports.streams import Streams, current_streams

T = TypeVar("T")

_PARKED_SECONDS = 1.0  # at least
_NEXT_BUFFER = pickle.NEXT_BUFFER[0]

log = logging.getLogger("actorlite")


class Reader:
    """Safe on any thread; `_lock` guards the counts."""

    def __init__(
        self,
        links: Links,
        table: RefTable,
        pool: Pool,
        transports: Mapping[str, Transport],
        patience: Patience,
        wish: Wish,
    ) -> None:
        self.links = links
        self.pool = pool
        self.transports = transports
        self.patience = patience
        self.wish = wish
        self.self_waits = SelfWaits()
        # Not the store's helpers: these wait for those of other processes, and of this one.
        self.helpers = Helpers("read", most=32)
        self.unavailable: dict[str, tuple[str, ...]] = {}  # routes that fail for a peer
        self._table = table
        self._lock = threading.RLock()  # a finalizer may read a ref
        self._received = Counter[str]()
        self._logged: set[str] = set()
        self._parked: dict[RefId, tuple[Read[Any], object]] = {}  # whoever pops one has it
        links.on_lost.append(self._forget)

    def read(self, ref: Ref[T], order: Order | None = None) -> Read[T]:
        self._table.request(ref)
        return Read(self, ref, order or Order(self.wish, current_streams()))

    def resume(self, ref: Ref[T], streams: Streams) -> Read[T]:
        """A plain read: the one that a wait has just given up on, or else a new one."""
        read, _ = self._parked.pop(ref._id, (None, None))
        if read is not None:
            read.take_up(ref)
            if read.order.streams == streams and not read.failed:
                return read
        return self.read(ref, Order(self.wish, streams))

    def park(self, ref: Ref[Any], read: Read[Any]) -> None:
        """Otherwise a loop that polls a large value would start its transfer afresh for ever.

        It is kept for twice the time since the last poll, and no longer than the ref is.
        """
        if read.landed.done:
            return
        cell, now, io = ref._cell, time.monotonic(), self.links.io
        gap, cell.polled = now - (cell.polled or now), now
        if cell.done:
            token = weakref.ref(ref, partial(self._unpark, ref._id))
            read.let_go()
            self._parked[ref._id] = read, token
            seconds = max(_PARKED_SECONDS, 2 * gap)
            io.call(io.loop.call_later, seconds, self._unpark, ref._id, token)

    def unpack(self, packed: Packed, sideband: Sideband | None = None) -> Any:
        try:
            if sideband is None:
                if _NEXT_BUFFER not in packed.pickle:  # so nothing was taken out of it
                    return pickle.loads(packed.pickle)
                sideband = Sideband(packed.refs)
            value = sideband.load(packed.pickle)
        except Exception as error:
            raise SerializationError(
                f"A value cannot be rebuilt in this process: {type(error).__name__}: {error}. "
                "Its classes, and the modules that they use, must be importable here too."
            ) from error
        if sideband.inline_bytes:
            self.count({"inline": sideband.inline_bytes})
        return value

    def count(self, moved: Mapping[str, int]) -> None:
        with self._lock:
            for route, nbytes in moved.items():
                self._received[route] += nbytes

    def received(self) -> dict[str, int]:
        with self._lock:
            return dict(+self._received.copy())  # without the routes that moved nothing

    def record(self, peer: str, moved: Mapping[str, int], failed: Sequence[RouteFailed]) -> None:
        """After a transfer. Only then is it clear that a route had failed, and not the producer."""
        self.count(moved)
        for failure in failed:
            if failure.lasting:
                self.unavailable[peer] = (*self.unavailable.get(peer, ()), failure.route)
            if failure.route not in self._logged:
                self._logged.add(failure.route)
                log.warning("Tensors from %s take a slower route, for want of %s", peer, failure)

    def close(self) -> None:
        self._parked.clear()
        self.helpers.close()

    def _unpark(self, ref: RefId, token: object) -> None:
        if self._parked.get(ref, (None, None))[1] is token:
            self._parked.pop(ref, None)

    def _forget(self, peer: str) -> None:
        self.unavailable.pop(peer, None)
