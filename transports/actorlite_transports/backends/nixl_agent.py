"""Runs this process's NIXL agent, and caches what is registered here and what peers offer.

NIXL matches memory by address and "device id", adds to what it knows of a peer, and never replaces
any of it. Its UCX back end makes no other use of that id, so each registration gets a new one, its
*tag*. Stale metadata then matches nothing, even when an address comes back.
"""

import itertools
import os
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import msgspec

from actorlite_transports.backends import nixl_setup
from actorlite_transports.errors import Unavailable

MOST_PEERS = 256
MOST_REGIONS_A_PEER = 4096  # stale ones included; past this the peer is loaded afresh
MOST_DISCONNECTS = 64  # each leaves UCX with an open socket, until the agent is destroyed

CHANGED = AttributeError, TypeError  # what bindings raise that are not as we know them


class Memory(NamedTuple):
    address: int
    size: int
    on_gpu: bool
    serial: int = 0  # tells apart allocations that had the same address


class Remote(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """Describes a region that a peer has registered."""

    agent: str
    tag: int
    memory: Memory
    metadata: bytes


class Move(NamedTuple):
    within: Memory  # what to register for the target
    target: int
    remote: Remote
    offset: int  # in that
    nbytes: int


class Prepared:
    """Holds the moves of a read from one agent, and NIXL's descriptors while those stay good."""

    def __init__(self, moves: Sequence[Move]) -> None:
        self.moves = moves
        self.nbytes = sum(move.nbytes for move in moves)
        self.targets = list(dict.fromkeys(move.within for move in moves))
        self.remotes = {move.remote.tag: move.remote for move in moves}
        self.agent = moves[0].remote.agent
        self.tags: list[int] = []  # of the targets, when the descriptors were made
        self.descriptors: tuple[Any, ...] = ()


class _Registration:
    def __init__(self, tag: int, descriptors: Any) -> None:
        self.tag = tag
        self.descriptors = descriptors
        self.users: set[Hashable] = set()
        self.metadata = b""


class _Peer:
    def __init__(self, name: str, agent: str) -> None:
        self.name = name
        self.agent = agent
        self.tags: set[int] = set()
        self.reads = 0
        self.expired = False  # it takes no new read, and is dropped after its last

    def accepts(self, read: Prepared) -> bool:
        new = len(read.remotes.keys() - self.tags)
        has_room = not new or len(self.tags) + new <= MOST_REGIONS_A_PEER
        return read.agent == self.agent and has_room and not self.expired


class Ticket:
    """Tracks one read in flight."""

    def __init__(self, peer: _Peer, targets: list[Memory], agent: str) -> None:
        self.peer = peer
        self.targets = targets
        self.agent = agent
        self.request: int | None = None


class Agent:
    """Wraps NIXL's agent for any thread. `_lock` guards it all, and only these methods take it."""

    def __init__(self, interface: Callable[[], str | None], emulates: bool) -> None:
        """An agent that `emulates` has the peer send whatever it cannot read directly."""
        self.registrations = 0  # so far
        self.emulates = emulates
        self._interface = interface
        self._lock = threading.Condition(threading.Lock())
        self._nixl: Any = None
        self.name = ""  # a new one at each start
        self._cannot_start: str | None = None
        self._tags = itertools.count(1)
        self._disconnects = 0
        self._registered: dict[Memory, _Registration] = {}
        self._uncounted: set[Memory] = set()
        self._peers: dict[str, _Peer] = {}  # least recently used first

    @property
    def regions(self) -> int:
        return len(self._registered) - len(self._uncounted)

    def offer(self, memory: Memory, user: Hashable) -> Remote:
        """Register memory until each `user` has withdrawn it. Repeating this costs nothing."""
        with self._lock:
            entry = self._register(memory, user)
            entry.metadata = entry.metadata or self._nixl.getLocalPartialMD(entry.descriptors, True)
            return Remote(self.name, entry.tag, memory, entry.metadata)

    def offer_for_good(self, memory: Memory) -> Remote:
        """Register memory of our own, which is left out of the counts."""
        remote = self.offer(memory, self)
        with self._lock:
            if memory in self._registered and memory not in self._uncounted:
                self._uncounted.add(memory)
                self.registrations -= 1
        return remote

    def share(self, memories: Iterable[Memory], user: Hashable) -> None:
        """Keep whichever of these are registered until `user` has withdrawn them too."""
        with self._lock:
            for entry in filter(None, map(self._registered.get, memories)):
                entry.users.add(user)

    def withdraw(self, memory: Memory, user: Hashable) -> None:
        with self._lock:
            self._release(memory, user)

    def begin(self, peer: str, read: Prepared) -> Ticket:
        """Register the targets and start the read. `end` it once it is done or has failed."""
        with self._lock:
            state = self._load(peer, read)
            ticket = Ticket(state, read.targets, self.name)
            state.reads += 1
            try:
                self._post(ticket, read)
            except BaseException:
                self._end(ticket)
                raise
            return ticket

    def is_done(self, ticket: Ticket) -> bool:
        """Return whether the read has ended, or raise its error if it has failed."""
        with self._lock:
            if ticket.agent != self.name:
                raise ConnectionAbortedError("the agent has been stopped")
            try:
                status = self._nixl.getXferStatus(ticket.request)
            except Exception:
                ticket.peer.expired = True
                raise
            return bool(status == nixl_setup.bindings().NIXL_SUCCESS)

    def end(self, ticket: Ticket) -> None:
        with self._lock:
            if ticket.agent == self.name:
                self._end(ticket)

    def forget(self, peer: str) -> None:
        """Drop a peer's metadata and connection, once its reads in flight have ended."""
        with self._lock:
            if (state := self._peers.get(peer)) is not None:
                self._expire(state)

    def stop(self, because_of: Ticket | None = None) -> None:
        """Destroy the agent. The next use starts another.

        Nothing less stops a stalled read: with its request released and its peer removed, it still
        writes to its target when the peer resumes.
        """
        with self._lock:
            if because_of is None or because_of.agent == self.name:
                self._stop()

    def _start(self) -> None:
        if self._cannot_start is not None:
            raise Unavailable(self._cannot_start)
        if self._nixl is None:
            name = f"actorlite-{os.urandom(8).hex()}"
            nixl_setup.check_resources()
            try:
                self._nixl = nixl_setup.start_agent(name, self._interface(), self.emulates)
                self.name = name
            except Unavailable as error:
                self._cannot_start = str(error)
                raise

    def _stop(self) -> None:
        self._registered.clear()
        self._uncounted.clear()
        self._peers.clear()
        self._nixl, self.name, self._disconnects = None, "", 0
        self._lock.notify_all()

    def _register(self, memory: Memory, user: Hashable) -> _Registration:
        self._start()
        if (entry := self._registered.get(memory)) is None:
            tag = next(self._tags)
            described = [(memory.address, memory.size, tag, "")]
            entry = _Registration(tag, nixl_setup.bindings().nixlRegDList(_kind(memory), described))
            try:
                self._nixl.registerMem(entry.descriptors)
            except CHANGED:
                raise
            except Exception as error:
                raise OSError(f"NIXL cannot register memory: {error}") from None
            self._registered[memory] = entry
            self.registrations += 1
        entry.users.add(user)
        return entry

    def _release(self, memory: Memory, user: Hashable) -> None:
        if (entry := self._registered.get(memory)) is not None:
            entry.users.discard(user)
            if not entry.users:
                del self._registered[memory]
                self._nixl.deregisterMem(entry.descriptors)

    def _post(self, ticket: Ticket, read: Prepared) -> None:
        tags = [self._register(memory, ticket).tag for memory in read.targets]
        if read.tags != tags:
            read.descriptors, read.tags = _describe(read.moves, read.targets, tags), tags
        try:
            operation = nixl_setup.bindings().NIXL_READ
            ticket.request = self._nixl.createXferReq(operation, *read.descriptors, read.agent)
            self._nixl.postXferReq(ticket.request)
        except Exception:
            ticket.peer.expired = True
            raise

    def _end(self, ticket: Ticket) -> None:
        ticket.peer.reads -= 1
        if ticket.request is not None:
            self._nixl.releaseXferReq(ticket.request)
        for memory in ticket.targets:
            self._release(memory, ticket)
        if ticket.peer.expired:
            self._expire(ticket.peer)

    def _load(self, peer: str, read: Prepared) -> _Peer:
        while (state := self._peers.get(peer)) and not state.accepts(read):
            self._disconnects += not state.expired
            self._expire(state)
            if state.reads:
                self._lock.wait()  # removing a peer would break them; each has a deadline
        if self._disconnects > MOST_DISCONNECTS and not any(p.reads for p in self._peers.values()):
            self._stop()
        self._start()
        state = self._peers.pop(peer, None) or _Peer(peer, read.agent)
        for oldest in list(self._peers.values())[: max(len(self._peers) + 1 - MOST_PEERS, 0)]:
            self._disconnects += not oldest.expired
            self._expire(oldest)
        self._peers[peer] = state
        for tag in read.remotes.keys() - state.tags:
            self._nixl.loadRemoteMD(read.remotes[tag].metadata)
            state.tags.add(tag)
        return state

    def _expire(self, state: _Peer) -> None:
        state.expired = True
        if not state.reads and self._peers.get(state.name) is state:
            del self._peers[state.name]
            self._nixl.invalidateRemoteMD(state.agent)
            self._lock.notify_all()


def _describe(moves: Sequence[Move], targets: list[Memory], tags: list[int]) -> tuple[Any, Any]:
    """Return NIXL's lists of the targets and of the sources."""
    tag_of, as_list = dict(zip(targets, tags, strict=True)), nixl_setup.bindings().nixlXferDList
    ours = [(move.target, move.nbytes, tag_of[move.within]) for move in moves]
    theirs = [(m.remote.memory.address + m.offset, m.nbytes, m.remote.tag) for m in moves]
    return as_list(_kind(targets[0]), ours), as_list(_kind(moves[0].remote.memory), theirs)


def _kind(memory: Memory) -> Any:
    nixl = nixl_setup.bindings()
    return nixl.VRAM_SEG if memory.on_gpu else nixl.DRAM_SEG
