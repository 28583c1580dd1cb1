"""One transfer: brings a granted object's tensors into the reader. Runs on a helper thread."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from actorlite._objects.lease import Lease, RouteFailed, Views
from actorlite._wire.link import Request
from actorlite._wire.messages import PICKLE, Grant, Piece, Stage
from actorlite_transports import cuda, layout, libraries, tensors
from actorlite_transports.arena import Arena
from actorlite_transports.interface import Copy, Offer, Transport, Unavailable
from actorlite_transports.libraries import Flat

# A staged read takes two pieces of this size from the producer. Those on a GPU are larger, because
# two processes take turns on it, and each turn costs a fraction of a millisecond.
STAGED_ON_HOST = 64 << 20
STAGED_ON_GPU = 128 << 20

_Ranges = list[tuple[int, int, int]]  # (piece, start, nbytes)
_Landings = list[tuple[Piece, Flat]]


class Abandoned(Exception):
    """Nobody wants the read any more."""


class Transfer:
    """Call `finish` whatever happens."""

    def __init__(
        self,
        lease: Lease,
        grant: Grant,
        transports: Mapping[str, Transport],
        streams: cuda.Streams,
        wanted: Callable[[], bool],
    ) -> None:
        self.moved = Counter[str]()  # tensor bytes by route
        self.views: Views | None = None
        self._lease = lease
        self._grant = grant
        self._transports = transports
        self._streams = streams
        self._wanted = wanted
        self._fences: list[cuda.Fence] = []
        self._keep: list[object] = []

    @property
    def queued(self) -> bool:
        """Whether copies on a GPU are still reading the producer's memory."""
        return bool(self._fences)

    def view(self, piece: Piece, make_views: Callable[[], Views]) -> Flat | None:
        """The stored memory itself, if the route allows."""
        offer = self._grant.offers[piece.offer]
        if not offer.region or not piece.layout.nbytes or piece.index == PICKLE:
            return None
        region = self._attempt(offer, self._transports[offer.route].map)
        if region is None:
            return None
        self.views = self.views or make_views()
        self.views.regions[region.id] = region
        here, address = tensors.moved(piece.layout, region.gpu), region.address + piece.offset
        tensor = libraries.BY_NAME[here.library].wrap(here, address, here.gpu, self.views)
        if here.library == "numpy":
            tensor.flags.writeable = False
        self.moved[offer.route] += here.nbytes
        return Flat(here, address, tensor)

    def allocate(self, piece: Piece, pool: Arena, library: str | None = None) -> Flat:
        lands_on = self._grant.offers[piece.offer].lands_on
        return tensors.allocate(tensors.moved(piece.layout, lands_on, library), self._streams, pool)

    def copy(self, landings: Sequence[tuple[Piece, Flat]]) -> None:
        """Afterwards each tensor is ready for use on the reader's stream."""
        groups: dict[tuple[int, int], _Landings] = {}
        for piece, flat in landings:
            if piece.layout.nbytes:
                stream = tensors.stream_handle(flat.layout, self._streams)
                groups.setdefault((piece.offer, stream), []).append((piece, flat))
        for (number, stream), group in groups.items():
            offer = self._grant.offers[number]
            if offer.region:
                copies = [Copy(p.offset, flat.address, p.layout.nbytes) for p, flat in group]
                self._read(offer, copies, stream)
            else:
                self._read_staged(offer, group, stream)
            self.moved[offer.route] += sum(p.layout.nbytes for p, _ in group if p.index != PICKLE)

    def finish(self) -> None:
        """Wait until every copy has run."""
        while self._fences:
            self._fences.pop().wait()
        self._keep.clear()

    def _attempt(self, offer: Offer, action: Callable[..., Any], *args: object) -> Any:
        if not self._wanted():
            raise Abandoned
        try:
            return action(self._lease.link.peer, offer, *args)
        except (Unavailable, OSError) as error:
            raise RouteFailed(offer.route, str(error), isinstance(error, Unavailable)) from None

    def _read(self, offer: Offer, copies: list[Copy], stream: int) -> None:
        keep = self._attempt(offer, self._transports[offer.route].read, copies, stream)
        if keep is not None and offer.lands_on is not None:
            self._keep.append(keep)
            self._fences.append(cuda.Fence(offer.lands_on, stream))

    def _read_staged(self, offer: Offer, group: _Landings, stream: int) -> None:
        """The producer fills one piece while we copy the other."""
        lease, addresses = self._lease, {piece.index: flat.address for piece, flat in group}
        size = STAGED_ON_HOST if offer.lands_on is None else STAGED_ON_GPU
        previous = None
        for turn, ranges in enumerate(_windows(group, size)):
            stage = Stage(lease.next_id(), lease.id, turn % 2, offer.route, offer.lands_on, ranges)
            current = ranges, lease.ask(stage)
            if previous is not None:
                self._read_window(*previous, addresses, stream)
            previous = current
        if previous is not None:
            self._read_window(*previous, addresses, stream)

    def _read_window(
        self, ranges: _Ranges, request: Request[Any], addresses: dict[int, int], stream: int
    ) -> None:
        staged = self._lease.answer(request)
        offsets, _ = layout.pack(nbytes for _, _, nbytes in ranges)
        copies = [
            Copy(staged.offset + offset, addresses[index] + start, nbytes)
            for (index, start, nbytes), offset in zip(ranges, offsets, strict=True)
        ]
        self._read(staged.offer, copies, stream)
        self.finish()  # the next request lets the producer overwrite this piece


def _windows(group: _Landings, size: int) -> Iterator[_Ranges]:
    """Cut tensors into lists of ranges that each pack into `size` bytes."""
    ranges: _Ranges = []
    room = size
    for piece, _ in group:
        start = 0
        while start < piece.layout.nbytes:
            nbytes = min(piece.layout.nbytes - start, room)
            ranges.append((piece.index, start, nbytes))
            start += nbytes
            room -= layout.round_up(nbytes)
            if not room:
                yield ranges
                ranges, room = [], size
    if ranges:
        yield ranges
