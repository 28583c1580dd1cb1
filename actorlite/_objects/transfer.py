"""One transfer: copies a granted object's tensors into the reader's own. Runs on a helper."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from actorlite._wire.link import Link, Request
from actorlite._wire.messages import Cause, Failure, Grant, Stage
from actorlite_transports import cuda, layout, routes, tensors
from actorlite_transports.arena import Arena
from actorlite_transports.interface import Copy, Offer, Transport, Unavailable
from actorlite_transports.tensors import Flat

STAGED_BYTES = 32 << 20  # a staged read takes two pieces of this size from the producer

_Ranges = list[tuple[int, int, int]]  # (piece, start, nbytes)


class StoreRequest(Request[Any]):
    """A request to the process that stores an object."""

    __slots__ = ()

    def lose(self, cause: Cause) -> None:
        text = (
            f"A value is lost with the process that stored it. {cause.event}. "
            f"Read an actor's tensors before stopping it.{cause.details}"
        )
        self.fail(Failure("ObjectLostError", text))


class RouteFailed(Exception):
    def __init__(self, route: str, error: Exception) -> None:
        super().__init__(f"{route}: {error}")
        self.route = route
        self.lasting = isinstance(error, Unavailable)


class Transfer:
    def __init__(
        self,
        link: Link,
        next_id: Callable[[], int],
        grant: Grant,
        wish: routes.Wish,
        streams: cuda.Streams,
        transports: Mapping[str, Transport],
    ) -> None:
        self.moved = Counter[str]()  # tensor bytes by route
        self._link = link
        self._next_id = next_id
        self._grant = grant
        self._wish = wish
        self._streams = streams
        self._transports = transports
        self._queued_on: dict[str, int] = {}  # the stream of each GPU that has copies queued
        self._fences: list[cuda.Fence] = []
        self._keep: list[object] = []

    @property
    def queued(self) -> bool:
        """Whether the producer's memory is still in use after `run`."""
        return bool(self._fences)

    def run(self, pool: Arena, same_process: bool) -> list[Any]:
        """The tensors, ready for use on the reader's streams. Call `finish` whatever happens."""
        pieces, offers = self._grant.pieces, self._grant.offers
        flats: list[Flat] = []
        by_offer: list[list[int]] = [[] for _ in offers]
        for index, piece in enumerate(pieces):
            offer = offers[piece.offer]
            if offer.lands_on is None:
                flats.append(tensors.allocate(piece.layout, pool))
            else:
                stream = cuda.stream_on(offer.lands_on, self._streams)
                flats.append(tensors.allocate_on_gpu(piece.layout, stream))
            if piece.layout.nbytes:
                by_offer[piece.offer].append(index)
                if piece.layout.library != "bytes":
                    self.moved[offer.route] += piece.layout.nbytes
        try:
            for offer, indices in zip(offers, by_offer, strict=True):
                if offer.region:
                    copies = [
                        Copy(pieces[i].offset, flats[i].address, flats[i].layout.nbytes)
                        for i in indices
                    ]
                    self._copy(offer, copies)
                else:
                    self._copy_staged(offer, indices, flats)
        finally:
            self._fences += (cuda.Fence(*queue) for queue in self._queued_on.items())
        return [
            self._place(flat, offers[p.offer], same_process)
            for flat, p in zip(flats, pieces, strict=True)
        ]

    def finish(self) -> None:
        """Wait until nothing reads the producer's memory any more."""
        while self._fences:
            self._fences.pop().wait()
        self._keep.clear()

    def _copy(self, offer: Offer, copies: list[Copy]) -> None:
        stream = 0
        if offer.lands_on is not None:
            stream = cuda.stream_on(offer.lands_on, self._streams).cuda_stream
        try:
            keep = self._transports[offer.route].read(self._link.peer, offer, copies, stream)
        except (Unavailable, OSError) as error:
            raise RouteFailed(offer.route, error) from None
        if offer.lands_on is not None:
            self._keep.append(keep)
            self._queued_on[offer.lands_on] = stream

    def _copy_staged(self, offer: Offer, indices: list[int], flats: list[Flat]) -> None:
        """The producer fills one piece while we copy the other."""
        previous = None
        for turn, ranges in enumerate(_windows(indices, flats)):
            stage = Stage(self._next_id(), self._grant.id, turn % 2, offer.route, ranges)
            current = ranges, self._link.ask(stage, StoreRequest())
            if previous is not None:
                self._copy_window(*previous, flats)
            previous = current
        if previous is not None:
            self._copy_window(*previous, flats)

    def _copy_window(self, ranges: _Ranges, request: Request[Any], flats: list[Flat]) -> None:
        request.block()
        staged = request.take()
        offsets, _ = layout.pack(nbytes for _, _, nbytes in ranges)
        copies = [
            Copy(staged.offset + offset, flats[index].address + start, nbytes)
            for (index, start, nbytes), offset in zip(ranges, offsets, strict=True)
        ]
        self._copy(staged.offer, copies)

    def _place(self, flat: Flat, offer: Offer, same_process: bool) -> Any:
        gpu = routes.destination(flat.layout, self._wish, same_process)
        if gpu is None or gpu == offer.lands_on:
            return flat.tensor
        return tensors.upload(flat.tensor, cuda.stream_on(gpu, self._streams))


def _windows(indices: list[int], flats: list[Flat]) -> Iterator[_Ranges]:
    """Cut tensors into lists of ranges that each pack into STAGED_BYTES."""
    ranges: _Ranges = []
    room = STAGED_BYTES
    for index in indices:
        start, size = 0, flats[index].layout.nbytes
        while start < size:
            nbytes = min(size - start, room)
            ranges.append((index, start, nbytes))
            start += nbytes
            room -= layout.round_up(nbytes)
            if not room:
                yield ranges
                ranges, room = [], STAGED_BYTES
    if ranges:
        yield ranges
