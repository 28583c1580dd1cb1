"""Tries each route to a stored object in turn, with a lease and a transfer for each try."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

import msgspec

from actorlite._errors import TransferError
from actorlite._objects.lease import Lease, Pieces, RouteFailed
from actorlite._objects.transfer import Transfer
from actorlite._wire.messages import RefId
from actorlite_transports.routes import Wish
from actorlite_transports.streams import Streams

if TYPE_CHECKING:
    from actorlite._objects.reader import Reader

T = TypeVar("T")


class Attempts:
    """For one read, and one thread at a time."""

    def __init__(self, reader: Reader, wish: Wish, streams: Streams) -> None:
        self.failed: list[RouteFailed] = []
        self._reader = reader
        self._wish = wish
        self._streams = streams

    def lease(self, stored: RefId, pieces: Pieces) -> Lease:
        """Ask for the object, by the routes that are not known to fail. It does not block."""
        reader, wish = self._reader, self._wish
        if self.failed or stored[0] in reader.unavailable:
            without = {*reader.unavailable.get(stored[0], ()), *(f.route for f in self.failed)}
            left = tuple(route for route in wish.routes if route not in without)
            wish = msgspec.structs.replace(wish, routes=left)
        return Lease(reader.links, reader.patience, stored, wish, pieces)

    def run(self, lease: Lease, work: Callable[[Transfer], T], wanted: Callable[[], bool]) -> T:
        """Do `work` under this lease, and under a new one whenever its route fails."""
        while True:
            try:
                return self._try(lease, work, wanted)
            except RouteFailed as failed:
                again = any(failed.route == earlier.route for earlier in self.failed)
                # A dying producer makes any route fail, and the next request will say so.
                if again and self._wish.forced == failed.route:
                    raise TransferError(f"This read cannot go by {failed}.") from None
                failed.__context__ = None  # tracebacks would tie us into a cycle
                self.failed.append(failed.with_traceback(None))
            lease = self.lease(lease.stored, lease.pieces)

    def record(self, transfer: Transfer) -> None:
        """For `work` to call, before it lets anyone see that the bytes have come."""
        self._reader.record(transfer.lease.link.peer, transfer.moved, self.failed)

    def _try(self, lease: Lease, work: Callable[[Transfer], T], wanted: Callable[[], bool]) -> T:
        reader, transfer = self._reader, None
        try:
            grant = lease.answer(lease.granted)
            transfer = Transfer(lease, grant, reader.transports, self._streams, wanted)
            return work(transfer)
        finally:
            try:
                if transfer is not None:
                    transfer.finish()
            finally:
                if transfer is None or transfer.views is None:
                    lease.end()
                if lease.link.lost:  # the clean-up for that may have run before we mapped anything
                    reader.pool.forget(lease.link.peer)
