"""Defines what a transport does: it quotes for two places, then exports, copies and releases.

A transport is a subclass of `Transport` in `backends/`, listed in `registry.py`. Nothing else
knows one from another by its name.
"""

import socket
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, NamedTuple

import msgspec

from actorlite_transports.memory.region import Region


class Place(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """Says where a process runs."""

    host: str  # "<kernel>/<pid namespace>"
    rdma: bool = False  # it has a network that reads remote memory, which TCP cannot use


class Pair(NamedTuple):
    """Says where some bytes are and where they are wanted. A GPU is a UUID, and None the host."""

    producer: Place
    reader: Place
    same_process: bool
    source_gpu: str | None
    target_gpu: str | None
    mappable: bool  # the system gives a handle by which another process can map the source
    pooled: bool  # the source is in a slab of ours, and not under a user's tensor
    segmented: bool = False  # the source is in an expandable segment that can be exported

    @property
    def same_host(self) -> bool:
        return self.producer.host == self.reader.host

    @property
    def same_kernel(self) -> bool:
        """Return whether they are on one machine, though perhaps in two containers."""
        return self.producer.host.partition("/")[0] == self.reader.host.partition("/")[0]

    @property
    def between_gpus(self) -> bool:
        return self.source_gpu is not None and self.target_gpu is not None


class Quote(NamedTuple):
    """Says how a transport would serve a pair."""

    cost: int  # the cheapest is tried first
    lands_on: str | None  # the GPU that it can read from and write to, or None for the host
    staged: bool  # the producer must first copy the bytes to where the transport can reach them
    or_staged: bool = False  # if reading them in place is refused, staging may still work


class Export(NamedTuple):
    """Describes a region that its producer has exported."""

    region: int
    size: int
    handle: bytes
    lands_on: str | None = None
    last_resort: bool = True  # no other route may serve, so a slow read is better than none


class Range(NamedTuple):
    """Names some of an exported region's bytes, and where they go."""

    offset: int
    target: int  # an address in the reader
    nbytes: int


Submission = Callable[[int], None]


class Context(NamedTuple):
    """Holds what a process gives to each of its transports."""

    timeout: float  # seconds that a producer may be silent
    interface: Callable[[], str | None]  # names the network interface that the process listens on
    connect: Callable[[str], socket.socket]  # dials the peer's `serve`, and proves the secret
    later: Callable[[float, Callable[[], None]], None]  # runs a job on a helper, after some seconds


class Transport:
    """Moves bytes by one route. Each method is safe on any thread, and may block by default.

    A transport either `maps`, and implements `map` and `mappings`, or else implements `submit`.
    """

    name: ClassVar[str]
    optional: ClassVar[bool] = True  # al.start(transports=...) can leave it out
    maps: ClassVar[bool] = False  # the reader maps the producer's memory, and the engine copies
    extra: ClassVar[str] = ""  # the one of actorlite's extras that installs its library
    # The memory, "host" or "GPU", that `actorlite doctor` times it on, with advice if it is slow.
    trials: ClassVar[Mapping[str, str]] = {}

    def __init__(self, context: Context) -> None:
        self._context = context

    @staticmethod
    def quote(pair: Pair) -> Quote | str:
        """Say how it would serve the pair, or give the reason why it cannot. This is pure."""
        raise NotImplementedError

    @staticmethod
    def is_installed() -> bool:
        return True

    # In the producer

    def exports_at_once(self, region: Region) -> bool:
        """Return whether `export` would return without blocking."""
        return True

    def export(self, region: Region) -> bytes:
        """Make the region readable, and return the handle that a reader needs."""
        raise NotImplementedError

    def reader_holds(self, region: Region) -> bool:
        """Return whether a reader keeps the memory taken until it is told to `forget` it."""
        return False

    def must_release(self, region: Region) -> bool:
        """Return whether `release` has anything to do. This never blocks."""
        return False

    def release(self, region: Region) -> None:
        """Undo `export`, since the region or some of its pages are being given up."""

    def serve(self, sock: socket.socket) -> None:
        """Take over a connection that a reader's `Context.connect` has made. It must not block."""
        sock.close()

    # In the reader

    def submit(self, peer: str, export: Export, ranges: Sequence[Range], stream: int) -> None:
        """Copy the ranges, after the work on `stream`. It writes nothing once it has ended."""
        raise NotImplementedError

    def prepare(self, peer: str, reads: Sequence[tuple[Export, Sequence[Range]]]) -> Submission:
        """Return a function that submits them all, given a stream. It may be called many times."""

        def submit_each(stream: int) -> None:
            for export, ranges in reads:
                self.submit(peer, export, ranges, stream)

        return submit_each

    def map(self, peer: str, export: Export) -> Region:
        """Map the region. The mapping lasts until it is both forgotten and dropped."""
        raise NotImplementedError

    def mappings(self, peer: str, lands_on: str | None) -> Mapping[int, Region]:
        """Return the peer's regions that are mapped now for a device, by id. It never blocks."""
        return {}

    def forget(self, peer: str, region: int | None = None) -> None:
        """Drop what is kept for one of a peer's regions, or for all of them."""

    def trim(self) -> None:
        """Drop what is kept only to make later reads quick."""

    def counters(self) -> dict[str, int]:
        """Return the fields that it adds to `al.stats()`."""
        return {}

    def close(self) -> None:
        """Drop what is kept for every peer."""
