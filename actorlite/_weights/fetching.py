"""Copies bytes out of a part, by the best route, into addresses of this process."""

import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec

from actorlite._data import transfer
from actorlite._data.reader import Attempts, Reader
from actorlite._data.transfer import Move, Transfer
from actorlite._errors import (
    TransferError,
)
from actorlite._rpc.liveness import silence
from actorlite._rpc.messages import RefId
from actorlite._weights.reader_state import Known
from actorlite_transports import routes
from actorlite_transports.errors import Stalled, Unavailable
from actorlite_transports.memory import cuda, layout
from actorlite_transports.memory.batch import Batch
from actorlite_transports.memory.region import Region

_MOST_REMEMBERED = 8  # objects whose mappings are: the source itself, and buckets


class Copies:
    """From one part to one device. It keeps its batch for the next version."""

    def __init__(self, gpu: str | None) -> None:
        self.gpu = gpu
        self.moves: dict[tuple[int, int], tuple[int, int]] = {}  # (target, nbytes): (span, offset)
        self.prepared: tuple[object, Batch, int] | None = None  # for spans that lie so; its bytes


class _Mapped(NamedTuple):
    """Where a part's spans are in this process. Its publisher can have them unmapped."""

    route: str
    gpu: str | None
    base: int
    spans: list[int]  # from `base`
    regions: list[weakref.ref[Region]]


class Fetcher:
    """For one read. What it returns must be kept until the copies on the stream have run."""

    def __init__(self, reader: Reader, known: Known, wanted: Callable[[], bool]) -> None:
        self._reader = reader
        self._known = known
        self._wanted = wanted

    def copy(self, stored: RefId, copies: Copies, stream: int) -> object:
        mapped: _Mapped | None = self._known.mappings.get((stored, copies.gpu))
        regions: Sequence[Region | None] = (
            [region() for region in mapped.regions] if mapped else [None]
        )
        if mapped is None or None in regions:
            if (found := self._by_lease(stored, copies, stream)) is None:
                return None
            mapped, regions = found
            recent = list(self._known.mappings.items())[1 - _MOST_REMEMBERED :]
            self._known.mappings = {**dict(recent), (stored, copies.gpu): mapped}
        prepared, shape = copies.prepared, (mapped.gpu, mapped.spans)
        if prepared is None or prepared[0] != shape:
            moves = [
                (at, mapped.spans[s] + offset, n) for (at, n), (s, offset) in copies.moves.items()
            ]
            batch = Batch(moves, copies.gpu, within=mapped.gpu == copies.gpu)
            prepared = copies.prepared = shape, batch, sum(n for _, _, n in moves)
        prepared[1].run(0, mapped.base, stream)
        self._reader.count({mapped.route: prepared[2]})
        return regions, prepared

    def _by_lease(
        self, stored: RefId, copies: Copies, stream: int
    ) -> tuple[_Mapped, list[Region]] | None:
        """Map the part; or, where the route does not allow that, make the copies."""
        capabilities = msgspec.structs.replace(
            self._reader.capabilities, device=copies.gpu or routes.CPU
        )
        attempts = Attempts(self._reader, capabilities, {})

        def map_or_move(moving: Transfer) -> tuple[_Mapped, list[Region]] | None:
            if (found := _map(moving)) is None:
                self._move(moving, copies, stream)
            attempts.record(moving)
            return found

        try:
            return attempts.run(attempts.lease(stored, None), map_or_move, self._wanted)
        except Stalled as stalled:
            raise silence(stored[0], stalled.args[0]) from None
        except Unavailable as error:
            raise TransferError(f"Weights cannot be copied to a GPU: {error}.") from None

    def _move(self, moving: Transfer, copies: Copies, stream: int) -> None:
        grant, direct, by_host = moving.grant, list[Move](), list[Move]()
        for (target, nbytes), (span, offset) in copies.moves.items():
            piece = grant.pieces[span]
            lands = grant.offers[piece.offer].lands_on == copies.gpu
            (direct if lands else by_host).append(Move(piece, offset, target, nbytes))
        moving.move(direct, stream)
        for window in transfer.windows(by_host, transfer.STAGED_ON_HOST):
            assert copies.gpu is not None
            offsets, size = layout.pack(move.nbytes for move in window)
            block = self._reader.pool.arenas.landing.allocate(size)
            stops = [
                m._replace(target=block.address + at) for m, at in zip(window, offsets, strict=True)
            ]
            moving.move(stops, 0)
            onward = [(m.target, s.target, m.nbytes) for m, s in zip(window, stops, strict=True)]
            cuda.enqueue_copies(copies.gpu, stream, onward)
            cuda.Fence(copies.gpu, stream).wait()


def _map(moving: Transfer) -> tuple[_Mapped, list[Region]] | None:
    grant = moving.grant
    if len({(offer.route, offer.lands_on) for offer in grant.offers}) > 1:
        return None
    regions = []
    for offer in grant.offers:
        if (region := moving.map(offer)) is None:
            return None
        regions.append(region)
    starts = [regions[piece.offer].address + piece.offset for piece in grant.pieces]
    spans, weak = [start - starts[0] for start in starts], list(map(weakref.ref, regions))
    return _Mapped(grant.offers[0].route, regions[0].gpu, starts[0], spans, weak), regions
