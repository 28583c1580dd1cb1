"""Defines regions of memory, and reads, writes and copies host memory by address."""

import _thread
import ctypes
import functools
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from actorlite_transports.memory.layout import round_up
from actorlite_transports.memory.limits import usable_cpus

_BYTES_A_THREAD = 4 << 20
_MOST_THREADS = 8

_cpus = functools.cache(usable_cpus)
_ids = itertools.count(1)

# ctypes builds a class for each array length, so one oversized class serves every window.
_Unbounded = ctypes.c_char * (1 << 46)


class Piece(NamedTuple):
    """Describes one allocation of CUDA's. Its address can come back, and its serial never does."""

    address: int
    size: int
    serial: int


class Region:
    """Describes one allocation from the system, which is the unit that readers map."""

    pooled = True  # a slab of ours, and not the memory under a user's tensor
    sparse = False  # its pages are resident only between `commit` and `decommit`
    serial = 0  # CUDA's number for a user's allocation
    pieces: tuple[Piece, ...] = ()  # if it is part of an expandable segment

    def __init__(self, address: int, size: int, gpu: str | None = None) -> None:
        self.id = next(_ids)  # addresses come back after a free; ids never do
        self.address = address
        self.size = size
        self.gpu = gpu
        self.handle: bytes | None = None  # what a process on this host needs to map it
        self.readers: set[str] = set()  # who may have mapped it; only ever added to

    def commit(self, offset: int, nbytes: int) -> None:
        """Make pages of a sparse region resident, or raise MemoryError."""

    def decommit(self, offset: int, nbytes: int) -> bool:
        """Give pages of a sparse region back to the system. Returns whether that worked."""
        return False

    def held(self, offset: int, nbytes: int) -> list[tuple[int, int]]:
        """Return the (start, stop) of the parts of a range that readers have tensors on."""
        return []

    def close(self) -> None:
        """Free the memory, once no reader has it mapped. Host memory waits for its references."""


def memory_from(address: int, keep: object) -> Any:
    """Return a buffer of all memory from a host address on. `keep` lives as long as it does."""
    anchor = _Unbounded.from_address(address)
    anchor.keep = keep  # type: ignore[attr-defined]
    return anchor


def window(address: int, nbytes: int, keep: object = None) -> memoryview:
    """Return writable bytes at a host address. `keep` lives as long as anything made from them."""
    return memoryview(memory_from(address, keep)).cast("B")[:nbytes]


def copy_on_host(moves: Sequence[tuple[int, int, int]], keep: object = None) -> None:
    """Make (target, source, nbytes) copies between host addresses, without the GIL.

    One core does not fill the memory bus, so large copies are shared among a few threads. Ctrl-C
    can end this function before those threads, so they hold `keep`: the owners of both sides.
    """
    total = sum(nbytes for _, _, nbytes in moves)
    count = min(total // _BYTES_A_THREAD, _MOST_THREADS)
    count = min(count, _cpus()) if count > 1 else 1
    if count == 1:
        _copy(moves)
        return
    mine, *others = split(moves, round_up(-(-total // count)))
    running: list[threading.Lock] = []
    try:
        for share in others:
            busy = threading.Lock()
            busy.acquire()
            try:
                # Thread.start() waits for each thread to be up, which takes as long as its share.
                _thread.start_new_thread(_copy_share, (share, [keep], busy.release))
                running.append(busy)
            except RuntimeError:  # the interpreter is exiting, or has all the threads it may
                mine += share
        _copy(mine)
    finally:
        for busy in running:
            busy.acquire()


def _copy(moves: Sequence[tuple[int, int, int]]) -> None:
    for move in moves:
        ctypes.memmove(*move)


def _copy_share(
    moves: Sequence[tuple[int, int, int]], keep: list[object], done: Callable[[], None]
) -> None:
    _copy(moves)
    keep.clear()  # before the caller goes on, so that what it drops next is freed at once
    done()


def split(moves: Sequence[tuple[int, int, int]], size: int) -> list[list[tuple[int, int, int]]]:
    """Cut moves into lists of at most `size` bytes."""
    shares: list[list[tuple[int, int, int]]] = []
    room = 0
    for target, source, nbytes in moves:
        while nbytes:
            if not room:
                shares.append([])
                room = size
            step = min(nbytes, room)
            shares[-1].append((target, source, step))
            target, source, nbytes, room = target + step, source + step, nbytes - step, room - step
    return shares
