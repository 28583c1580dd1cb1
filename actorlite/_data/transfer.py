"""One transfer: brings a granted object's tensors into the reader. Runs on a helper thread."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from actorlite._core import timeline
from actorlite._data.lease import Lease, RouteFailed, Views
from actorlite._rpc.link import Request
from actorlite._rpc.messages import PICKLE, Grant, Piece, Stage
from actorlite_transports.arrays import libraries, tensors
from actorlite_transports.arrays.libraries import Buffer
from actorlite_transports.arrays.streams import Streams
from actorlite_transports.errors import Unavailable
from actorlite_transports.interface import BufferDescriptor, Copy, Transport
from actorlite_transports.memory import cuda, layout
from actorlite_transports.memory.arena import Arena
from actorlite_transports.memory.region import Region

# A staged read takes two pieces of this size from the producer. Those on a GPU are larger, because
# two processes take turns on it, and each turn costs a fraction of a millisecond.
STAGED_ON_HOST = 64 << 20
STAGED_ON_GPU = 128 << 20


class Move(NamedTuple):
    """Some of a piece's bytes, and where they go."""

    piece: Piece
    start: int
    target: int
    nbytes: int


class Abandoned(Exception):
    """Nobody wants the read any more."""


class Transfer:
    """Call `finish` whatever happens."""

    def __init__(
        self,
        lease: Lease,
        grant: Grant,
        transports: Mapping[str, Transport],
        streams: Streams,
        wanted: Callable[[], bool],
    ) -> None:
        self.moved = Counter[str]()  # tensor bytes by route
        self.views: Views | None = None
        self.lease = lease
        self.grant = grant
        self._transports = transports
        self._streams = streams
        self._wanted = wanted
        self._fences: list[cuda.Fence] = []
        self._keep: list[object] = []

    @property
    def queued(self) -> bool:
        """Whether copies on a GPU are still reading the producer's memory."""
        return bool(self._fences)

    def view(self, piece: Piece, make_views: Callable[[], Views]) -> Buffer | None:
        """The stored memory itself, if the route allows."""
        offer = self.grant.offers[piece.offer]
        if not piece.layout.nbytes or piece.index == PICKLE or (region := self.map(offer)) is None:
            return None
        self.views = self.views or make_views()
        self.views.regions[region.id] = region
        here, address = tensors.moved(piece.layout, region.gpu), region.address + piece.offset
        tensor = libraries.BY_NAME[here.library].wrap(here, address, here.gpu, self.views)
        if here.library == "numpy":
            tensor.flags.writeable = False
        self.moved[offer.route] += here.nbytes
        return Buffer(here, address, tensor)

    def allocate(self, piece: Piece, pool: Arena, library: str | None = None) -> Buffer:
        lands_on = self.grant.offers[piece.offer].lands_on
        return tensors.allocate(tensors.moved(piece.layout, lands_on, library), self._streams, pool)

    def copy(self, landings: Sequence[tuple[Piece, Buffer]]) -> None:
        """Afterwards each tensor is ready for use on the reader's stream."""
        by_stream: dict[int, list[Move]] = {}
        for piece, buffer in landings:
            if nbytes := piece.layout.nbytes:
                stream = tensors.stream_handle(buffer.layout, self._streams)
                by_stream.setdefault(stream, []).append(Move(piece, 0, buffer.address, nbytes))
        for stream, moves in by_stream.items():
            self.move(moves, stream)

    def move(self, moves: Sequence[Move], stream: int) -> None:
        """Each target is on the device that its piece's offer lands on."""
        by_offer: dict[int, list[Move]] = {}
        for move in moves:
            by_offer.setdefault(move.piece.offer, []).append(move)
        for number, group in by_offer.items():
            offer, began = self.grant.offers[number], timeline.on and timeline.now()
            if offer.region:
                copies = [Copy(piece.offset + start, at, n) for piece, start, at, n in group]
                self._read(offer, copies, stream)
            else:
                self._read_staged(offer, group, stream)
            self.moved[offer.route] += sum(m.nbytes for m in group if m.piece.index != PICKLE)
            if began:
                nbytes, source = sum(move.nbytes for move in group), self.lease.link.peer
                timeline.add("transfer", offer.route, began, bytes=nbytes, source=source)

    def map(self, offer: BufferDescriptor) -> Region | None:
        """The producer's memory itself, if the route allows."""
        return self._attempt(offer, self._transports[offer.route].map) if offer.region else None

    def finish(self) -> None:
        """Wait until every copy has run."""
        while self._fences:
            self._fences.pop().wait()
        self._keep.clear()

    def _attempt(self, offer: BufferDescriptor, action: Callable[..., Any], *args: object) -> Any:
        if not self._wanted():
            raise Abandoned
        try:
            return action(self.lease.link.peer, offer, *args)
        except (Unavailable, OSError) as error:
            raise RouteFailed(offer.route, str(error), isinstance(error, Unavailable)) from None

    def _read(self, offer: BufferDescriptor, copies: list[Copy], stream: int) -> None:
        keep = self._attempt(offer, self._transports[offer.route].read, copies, stream)
        if keep is not None and offer.lands_on is not None:
            self._keep.append(keep)
            self._fences.append(cuda.Fence(offer.lands_on, stream))

    def _read_staged(self, offer: BufferDescriptor, moves: list[Move], stream: int) -> None:
        """The producer fills one window while we copy the other."""
        lease, previous = self.lease, None
        size = STAGED_ON_HOST if offer.lands_on is None else STAGED_ON_GPU
        for turn, window in enumerate(windows(moves, size)):
            ranges = [(move.piece.index, move.start, move.nbytes) for move in window]
            stage = Stage(lease.next_id(), lease.id, turn % 2, offer.route, offer.lands_on, ranges)
            current = window, lease.ask(stage)
            if previous is not None:
                self._read_window(*previous, stream)
            previous = current
        if previous is not None:
            self._read_window(*previous, stream)

    def _read_window(self, window: list[Move], request: Request[Any], stream: int) -> None:
        staged = self.lease.answer(request)
        offsets, _ = layout.pack(move.nbytes for move in window)
        copies = [
            Copy(staged.offset + offset, move.target, move.nbytes)
            for move, offset in zip(window, offsets, strict=True)
        ]
        self._read(staged.offer, copies, stream)
        self.finish()  # the next request lets the producer overwrite this window


def windows(moves: Sequence[Move], size: int) -> Iterator[list[Move]]:
    """Cut moves into lists that each pack into `size` bytes."""
    window: list[Move] = []
    room = size
    for piece, start, target, left in moves:
        while left:
            nbytes = min(left, room)
            window.append(Move(piece, start, target, nbytes))
            start, target, left = start + nbytes, target + nbytes, left - nbytes
            room -= layout.round_up(nbytes)
            if not room:
                yield window
                window, room = [], size
    if window:
        yield window
