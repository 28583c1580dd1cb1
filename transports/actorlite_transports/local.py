"""The "local" route: producer and reader are one process, so an address is all it takes."""

from collections.abc import Sequence

from actorlite_transports import cuda, memory
from actorlite_transports.interface import Copy, Offer, Transport


class Local(Transport):
    def export(self, region: memory.Region) -> bytes:
        return region.address.to_bytes(8, "little")

    def read(self, peer: str, offer: Offer, copies: Sequence[Copy], stream: int) -> None:
        base = int.from_bytes(offer.handle, "little")
        moves = [(target, base + offset, nbytes) for offset, target, nbytes in copies]
        if offer.lands_on is not None:
            cuda.enqueue_copies(offer.lands_on, stream, moves)
        else:
            for move in moves:
                memory.copy(*move)
