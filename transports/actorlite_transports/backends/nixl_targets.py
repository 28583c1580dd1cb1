"""Prepares NIXL's reads into GPU memory, and keeps that memory registered from one to the next.

Registering takes longer than a read does. But it can keep the memory taken, so a registration ends
soon after its allocation has been freed.
"""

from collections.abc import Callable, Iterable

from actorlite_transports.backends.nixl_agent import Agent, Memory, Move, Remote
from actorlite_transports.interface import Range
from actorlite_transports.memory import cuda, device, segments
from actorlite_transports.memory.region import Piece

MOST_KEPT = 4096
_CHECK_SECONDS = 0.5

Pieces = tuple[Piece, ...]


def moves_into(
    gpu: str, reads: Iterable[tuple[Remote, Iterable[Range]]]
) -> tuple[list[Move], dict[Memory, Pieces]]:
    """Return the moves, with neighbours merged, and the allocations that they write to."""
    moves, targets = list[Move](), dict[Memory, Pieces]()
    within = Memory(0, 0, True)
    for remote, ranges in reads:
        for offset, target, nbytes in ranges:
            if not within.address <= target <= within.address + within.size - nbytes:
                within, targets[within] = _locate(gpu, target, nbytes)
            last = moves[-1] if moves else None
            if last is not None and last.remote is remote and last.within is within:  # noqa: SIM102
                if (last.target + last.nbytes, last.offset + last.nbytes) == (target, offset):
                    moves[-1] = last._replace(nbytes=last.nbytes + nbytes)
                    continue
            moves.append(Move(within, target, remote, offset, nbytes))
    return moves, targets


def _locate(gpu: str, address: int, nbytes: int) -> tuple[Memory, Pieces]:
    whole = device.allocation_at(gpu, address)
    pieces = (whole,) if whole else segments.pieces_under(gpu, address, nbytes)
    if not pieces:
        return Memory(address, nbytes, True), ()
    size = sum(piece.size for piece in pieces)
    return Memory(pieces[0].address, size, True, max(piece.serial for piece in pieces)), pieces


class KeptTargets:
    """Holds registrations for an agent. Threads share its table through single operations."""

    def __init__(self, agent: Agent, later: Callable[[float, Callable[[], None]], None]) -> None:
        self._agent = agent
        self._later = later
        self._kept: dict[Memory, tuple[str, device.Serials]] = {}  # oldest first
        self._checking: dict[int, object] = {}

    def keep(self, gpu: str, targets: dict[Memory, Pieces]) -> None:
        """Keep those that are registered now, if CUDA can say when they are freed."""
        self._agent.share([memory for memory, pieces in targets.items() if pieces], self)
        for memory in targets.keys() - self._kept.keys():
            if targets[memory]:
                self._kept[memory] = gpu, device.Serials(gpu, targets[memory])
        self._drop(list(self._kept)[:-MOST_KEPT])
        self._schedule()

    def clear(self) -> None:
        self._drop(list(self._kept))

    def _drop(self, memories: list[Memory]) -> None:
        for memory in memories:
            if (kept := self._kept.pop(memory, None)) is not None:
                with cuda.on(kept[0]):
                    self._agent.withdraw(memory, self)

    def _schedule(self) -> None:
        if self._kept and self._checking.setdefault(0, token := object()) is token:
            self._later(_CHECK_SECONDS, self._check)

    def _check(self) -> None:
        self._checking.clear()
        kept = self._kept.copy().items()
        self._drop([memory for memory, (_, serials) in kept if not serials.unchanged()])
        self._schedule()
