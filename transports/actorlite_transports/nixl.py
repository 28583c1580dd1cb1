"""The "nixl" route: one-sided reads of host or GPU memory, through UCX."""

import contextlib
import time
from collections.abc import Iterator, Sequence

import msgspec

from actorlite_transports import cuda
from actorlite_transports.interface import Copy, Offer, Stalled, Transport, Unavailable
from actorlite_transports.layout import ALIGNMENT
from actorlite_transports.memory import Region
from actorlite_transports.nixl_agent import Agent, Memory, Remote, Ticket

_SLOWEST = 100e6  # bytes a second; NIXL reports no progress, so size extends the deadline
_AFTER_LOSS = 1.0  # seconds for UCX to notice by itself that a peer has gone


class Nixl(Transport):
    slow_to_export = True

    def __init__(self, patience: float) -> None:
        self.agent = Agent()
        self._patience = patience
        self._deadlines: dict[Ticket, float] = {}  # shared through single dictionary operations

    def export(self, region: Region) -> bytes:
        with _as_unavailable("register memory"), _on(region.gpu):
            return msgspec.msgpack.encode(self.agent.offer(_memory(region), region.id))

    def withdraw(self, region: Region) -> None:
        if self.agent.regions:
            with _on(region.gpu):
                self.agent.release([_memory(region)], region.id)

    def read(self, peer: str, offer: Offer, copies: Sequence[Copy], stream: int) -> None:
        remote = msgspec.msgpack.decode(offer.handle, type=Remote)
        device = None
        if offer.lands_on is not None:
            device = cuda.index_of(offer.lands_on)
            # UCX writes on a stream of its own, and earlier kernels may still use this memory.
            cuda.Fence(offer.lands_on, stream).wait()
        moves = [(target, remote.memory.address + offset, n) for offset, target, n in copies]
        targets, user = _targets(copies, device), object()
        with _on(offer.lands_on):
            try:
                with _as_unavailable("register memory"):
                    self.agent.register(targets, user)
                self._transfer(peer, remote, device, moves)
            except (Unavailable, Stalled):
                raise
            except Exception as error:
                raise ConnectionError(f"the read failed: {error}") from None
            finally:
                self.agent.release(targets, user)

    def forget(self, peer: str, region: int | None = None) -> None:
        """One region needs no action: stale metadata is replaced when its address is offered."""
        if region is None:
            for ticket in list(self._deadlines):
                if ticket.peer == peer:
                    self._deadlines[ticket] = time.monotonic() + _AFTER_LOSS
            self.agent.forget(peer)

    def close(self) -> None:
        self.agent.stop()

    def _transfer(
        self, peer: str, remote: Remote, device: int | None, moves: list[tuple[int, int, int]]
    ) -> None:
        ticket = self.agent.begin(peer, remote, device, moves)
        began = time.monotonic()
        allowed = self._patience + sum(nbytes for _, _, nbytes in moves) / _SLOWEST
        self._deadlines[ticket] = began + allowed
        try:
            while not self.agent.is_done(ticket):
                now = time.monotonic()
                if now > self._deadlines[ticket]:
                    self.agent.stop(because_of=ticket)
                    raise Stalled(now - began)
                time.sleep(min((now - began) / 32, 0.002))  # late by 3% at most, and never spinning
        finally:
            del self._deadlines[ticket]
            self.agent.end(ticket)


def _memory(region: Region) -> Memory:
    device = None if region.gpu is None else cuda.index_of(region.gpu)
    return Memory(region.address, region.size, device, region.serial)


def _targets(copies: Sequence[Copy], device: int | None) -> list[Memory]:
    """What to register. Neighbours on the host share one registration."""
    merged: list[Memory] = []
    for _, target, nbytes in sorted(copies, key=lambda copy: copy.target):
        last = merged[-1] if merged and device is None else None
        if last is not None and target - (last.address + last.size) < ALIGNMENT:
            merged[-1] = last._replace(size=max(last.size, target + nbytes - last.address))
        else:
            merged.append(Memory(target, nbytes, device))
    return merged


def _on(gpu: str | None) -> contextlib.AbstractContextManager[object]:
    return contextlib.nullcontext() if gpu is None else cuda.on(gpu)


@contextlib.contextmanager
def _as_unavailable(action: str) -> Iterator[None]:
    try:
        yield
    except Unavailable:
        raise
    except Exception as error:
        raise Unavailable(f"NIXL cannot {action}: {error}") from None
