"""Lets a reader on the producer's host keep an object from being freed, with no message.

A ref does not suffice for that: the object can be revoked, or lose its owner, during the copy. So
each producer has a memory file, its *pin table*, that lists the objects that are complete.

    reader:   lock a byte of the object's range; check that it is listed; copy; unlock
    producer: unlist the object; reuse its memory only once its range has no lock

Each side makes its own mark before it looks for the other's, so at least one of them sees the
other. The kernel orders the locks, and drops those of a reader that dies.
"""

import fcntl
import itertools
import os

from actorlite._core import forks
from actorlite._core.future import reraise_if_interrupt
from actorlite_transports.memory.host import handle_of, memory_file, open_by_handle

_ENTRIES = 1 << 16  # objects share them; one that has lost its entry is read under a lease
_ENTRY_BYTES = 8
_RANGE = 1 << 20  # bytes to lock for each object. Locks do not nest, so each read takes its own.
_RANGES = 1 << 42


def _entry(number: int) -> tuple[bytes, int]:
    return number.to_bytes(_ENTRY_BYTES, "little"), number % _ENTRIES * _ENTRY_BYTES


def _range(number: int) -> int:
    return number % _RANGES * _RANGE


class PinTable:
    """Lists a producer's complete objects for its readers. `state_lock` guards it."""

    def __init__(self) -> None:
        self._file = forks.private(memory_file("pins-of-actorlite"))
        self.handle = handle_of(self._file)

    def add(self, number: int) -> None:
        if not self._file.closed:
            os.pwrite(self._file.fileno(), *_entry(number))

    def remove(self, number: int) -> None:
        if not self._file.closed:
            os.pwrite(self._file.fileno(), bytes(_ENTRY_BYTES), _entry(number)[1])

    def is_pinned(self, number: int) -> bool:
        """Return whether a read is in progress. Ask only after `remove`."""
        if self._file.closed:
            return False
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, _RANGE, _range(number))
        except (BlockingIOError, PermissionError):
            return True
        fcntl.lockf(self._file, fcntl.LOCK_UN, _RANGE, _range(number))
        return False

    def close(self) -> None:
        self._file.close()


class PeerPins:
    """Pins objects in another process's table, from any thread.

    Closing any descriptor of a file drops all of a process's locks on it. So a process opens each
    producer's table once, and never its own.
    """

    def __init__(self, handle: bytes) -> None:
        self._file = open_by_handle(handle)
        self._turns = itertools.count()

    def choose(self, number: int) -> int:
        """Return a position for one read's pin, so that it is known before the pin is taken."""
        return _range(number) + next(self._turns) % _RANGE

    def pin(self, number: int, position: int) -> bool:
        """Keep the object until `unpin`, or return False if it is not listed."""
        try:
            fcntl.lockf(self._file, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, position)
        except OSError as error:
            reraise_if_interrupt(error)
            return False
        if self.is_listed(number):
            return True
        self.unpin(position)
        return False

    def is_listed(self, number: int) -> bool:
        listed, at = _entry(number)
        return os.pread(self._file.fileno(), _ENTRY_BYTES, at) == listed

    def unpin(self, position: int) -> None:
        fcntl.lockf(self._file, fcntl.LOCK_UN, 1, position)

    def __del__(self) -> None:
        """Close the table. Each read that has a pin delays this, so locks outlast the link."""
        if hasattr(self, "_file"):
            self._file.close()
