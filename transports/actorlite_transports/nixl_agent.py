"""This process's NIXL agent, with its caches: what is registered here, and what peers offered."""

import itertools
import os
import threading
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import msgspec

from actorlite_transports import nixl_setup
from actorlite_transports.interface import Unavailable

MOST_PEERS = 64  # connections that are kept
MOST_REGIONS_A_PEER = 1024


class Memory(NamedTuple):
    address: int
    size: int
    device: int | None  # a CUDA index of the process that has it, or None for the host
    serial: int = 0  # tells apart allocations that had the same address


class Remote(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A region that a peer has registered."""

    agent: str
    memory: Memory
    metadata: bytes


class _Registration:
    def __init__(self, descriptors: Any) -> None:
        self.descriptors = descriptors
        self.users: set[Hashable] = set()
        self.metadata = b""


class _Peer:
    def __init__(self, agent: str) -> None:
        self.agent = agent
        self.regions: dict[Memory, bytes] = {}
        self.reads = 0
        self.expired = False  # it takes no new read, and is dropped after its last

    def accepts(self, remote: Remote) -> bool:
        """NIXL adds new regions to a peer, but does not replace what it knows of an address."""
        if remote.agent != self.agent:
            return False
        if remote.memory in self.regions:
            return self.regions[remote.memory] == remote.metadata
        start, size, device, _ = remote.memory
        return len(self.regions) < MOST_REGIONS_A_PEER and not any(
            known.device == device
            and known.address < start + size
            and start < known.address + known.size
            for known in self.regions
        )


class Ticket(NamedTuple):
    """A read in flight."""

    peer: str
    state: _Peer
    request: int
    generation: int


class Agent:
    """Safe on any thread. `_lock` guards everything, and only these methods take it."""

    def __init__(self) -> None:
        self.registrations = 0  # so far
        self._lock = threading.Condition(threading.Lock())
        self._nixl: Any = None
        self._name = ""
        self._cannot_start: str | None = None
        self._generations = itertools.count(1)
        self._generation = 0
        self._registered: dict[Memory, _Registration] = {}
        self._peers: dict[str, _Peer] = {}  # least recently used first

    @property
    def regions(self) -> int:
        return len(self._registered)

    def register(self, memories: Sequence[Memory], user: Hashable) -> None:
        """Keep these registered until `user` has released them. Repeating it costs nothing."""
        with self._lock:
            for memory in memories:
                self._register(memory).users.add(user)

    def offer(self, memory: Memory, user: Hashable) -> Remote:
        """Register, and describe it for a reader."""
        with self._lock:
            entry = self._register(memory)
            entry.users.add(user)
            entry.metadata = entry.metadata or self._nixl.getLocalPartialMD(entry.descriptors, True)
            return Remote(self._name, memory, entry.metadata)

    def release(self, memories: Sequence[Memory], user: Hashable) -> None:
        with self._lock:
            for memory in memories:
                if (entry := self._registered.get(memory)) is not None:
                    entry.users.discard(user)
                    if not entry.users:
                        del self._registered[memory]
                        self._nixl.deregisterMem(entry.descriptors)

    def begin(
        self, peer: str, remote: Remote, device: int | None, moves: Sequence[tuple[int, int, int]]
    ) -> Ticket:
        """Start (target, source, nbytes) copies into registered memory. Always `end` the ticket."""
        with self._lock:
            state = self._load(peer, remote)
            nixl, theirs = nixl_setup.bindings(), remote.memory.device
            targets = nixl.nixlXferDList(
                _segment(device), [(t, n, device or 0) for t, _, n in moves]
            )
            sources = nixl.nixlXferDList(
                _segment(theirs), [(s, n, theirs or 0) for _, s, n in moves]
            )
            request = None
            try:
                request = self._nixl.createXferReq(nixl.NIXL_READ, targets, sources, remote.agent)
                self._nixl.postXferReq(request)
            except Exception:
                if request is not None:
                    self._nixl.releaseXferReq(request)
                self._expire(peer, state)
                raise
            state.reads += 1
            return Ticket(peer, state, request, self._generation)

    def is_done(self, ticket: Ticket) -> bool:
        """Raises if the read has failed."""
        with self._lock:
            if ticket.generation != self._generation:
                raise ConnectionAbortedError("the agent was restarted to end a stalled read")
            try:
                status = self._nixl.getXferStatus(ticket.request)
            except Exception:
                self._expire(ticket.peer, ticket.state)
                raise
            return bool(status == nixl_setup.bindings().NIXL_SUCCESS)

    def end(self, ticket: Ticket) -> None:
        with self._lock:
            if ticket.generation == self._generation:
                self._nixl.releaseXferReq(ticket.request)
                ticket.state.reads -= 1
                if ticket.state.expired:
                    self._expire(ticket.peer, ticket.state)

    def forget(self, peer: str) -> None:
        """Drop a peer's metadata and connection, once its reads in flight have ended."""
        with self._lock:
            if (state := self._peers.get(peer)) is not None:
                self._expire(peer, state)

    def stop(self, because_of: Ticket | None = None) -> None:
        """Destroy the agent. The next use starts another.

        Nothing less stops a stalled read: with its request released and its peer removed, it still
        writes to its target when the peer resumes.
        """
        with self._lock:
            if because_of is None or because_of.generation == self._generation:
                self._generation = 0
                self._registered.clear()
                self._peers.clear()
                self._nixl = None
                self._lock.notify_all()

    def _start(self) -> None:
        if self._cannot_start is not None:
            raise Unavailable(self._cannot_start)
        if self._nixl is None:
            self._name = f"actorlite-{os.urandom(8).hex()}"
            try:
                self._nixl = nixl_setup.start_agent(self._name)
            except Unavailable as error:
                self._cannot_start = str(error)
                raise
            self._generation = next(self._generations)

    def _register(self, memory: Memory) -> _Registration:
        self._start()
        if memory not in self._registered:
            described = [(memory.address, memory.size, memory.device or 0, "")]
            descriptors = nixl_setup.bindings().nixlRegDList(_segment(memory.device), described)
            self._nixl.registerMem(descriptors)
            self._registered[memory] = _Registration(descriptors)
            self.registrations += 1
        return self._registered[memory]

    def _load(self, peer: str, remote: Remote) -> _Peer:
        while (state := self._peers.get(peer)) and (state.expired or not state.accepts(remote)):
            self._expire(peer, state)
            if state.reads:
                self._lock.wait()  # removing a peer disconnects it; each read has a deadline
        self._start()
        state = self._peers.pop(peer, None) or _Peer(remote.agent)
        for other, oldest in list(self._peers.items())[: max(len(self._peers) + 1 - MOST_PEERS, 0)]:
            self._expire(other, oldest)
        self._peers[peer] = state
        if remote.memory not in state.regions:
            self._nixl.loadRemoteMD(remote.metadata)
            state.regions[remote.memory] = remote.metadata
        return state

    def _expire(self, peer: str, state: _Peer) -> None:
        state.expired = True
        if not state.reads and self._peers.get(peer) is state:
            del self._peers[peer]
            self._nixl.invalidateRemoteMD(state.agent)
            self._lock.notify_all()


def _segment(device: int | None) -> Any:
    nixl = nixl_setup.bindings()
    return nixl.DRAM_SEG if device is None else nixl.VRAM_SEG
