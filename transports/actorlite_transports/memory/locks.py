"""Locks ranges of a shared slab's file, to show other processes which pages can still be seen.

These are Linux's open file description locks, and all are shared ones. Such a lock lasts until the
last descriptor and the last mapping of its description have gone, in whichever process. So it
covers forked children and clients that have disconnected, and the kernel drops it at a death.
"""

import fcntl
import io
import os
import struct

Span = tuple[int, int]  # (start, stop)

# Whoever maps all of a slab locks this byte, past its end. A slab with no such lock is orphaned.
MAPPED_WHOLE: Span = (1 << 62, (1 << 62) + 1)

_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid
_TEST, _SET = 36, 37  # F_OFD_GETLK, F_OFD_SETLK


def lock(file: io.FileIO, start: int, stop: int) -> None:
    fcntl.fcntl(file, _SET, _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, start, stop - start, 0))


def unlock(file: io.FileIO, start: int, stop: int) -> None:
    fcntl.fcntl(file, _SET, _FLOCK.pack(fcntl.F_UNLCK, os.SEEK_SET, start, stop - start, 0))


def locked(file: io.FileIO, start: int, stop: int) -> list[Span]:
    """Return the parts of a range that other descriptions have locked, in order."""
    found, unasked = [], [(start, stop)]
    while unasked:
        start, stop = unasked.pop()
        question = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, start, stop - start, 0)
        kind, _, first, length, _ = _FLOCK.unpack(fcntl.fcntl(file, _TEST, question))
        if kind != fcntl.F_UNLCK:
            found.append((max(start, first), min(stop, first + length)))
            unasked += gaps(start, stop, found[-1:])
    return merged(found)


def merged(spans: list[Span]) -> list[Span]:
    """Sort spans, and join those that touch or overlap."""
    joined, first, last = [], -1, -1
    for start, stop in sorted(spans):
        if start > last:
            joined.append((first, last))
            first = start
        if stop > last:
            last = stop
    return [*joined, (first, last)][1:]


def gaps(start: int, stop: int, spans: list[Span]) -> list[Span]:
    """Return what is left of a range without some of its parts, which are in order."""
    edges = [start, *(edge for span in spans for edge in span), stop]
    return [(a, b) for a, b in zip(edges[::2], edges[1::2], strict=True) if a < b]
