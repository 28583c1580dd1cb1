"""Allocates offsets within one slab by best fit, with no memory, lock or clock."""

from bisect import bisect_left, insort
from collections.abc import Iterable


class FreeList:
    """Tracks the holes in a range of `size` bytes. Neighbouring holes are always merged."""

    def __init__(self, size: int, taken: Iterable[tuple[int, int]] = ()) -> None:
        """`taken` are the (offset, nbytes) that are in use already."""
        self.used, free_from = 0, 0
        self._by_size: list[tuple[int, int]] = []
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}
        for offset, nbytes in [*sorted(taken), (size, 0)]:
            if offset > free_from:
                self._add(free_from, offset)
            self.used, free_from = self.used + nbytes, offset + nbytes

    def holes(self) -> list[tuple[int, int]]:
        """Return the (offset, nbytes) of each hole."""
        return [(start, size) for size, start in self._by_size]

    def take(self, nbytes: int) -> int | None:
        """Take `nbytes` from the smallest hole that has them, and return the offset or None."""
        position = bisect_left(self._by_size, (nbytes, 0))
        if position == len(self._by_size):
            return None
        size, start = self._by_size[position]
        self._remove(start, start + size)
        if size > nbytes:
            self._add(start + nbytes, start + size)
        self.used += nbytes
        return start

    def take_hole(self, start: int) -> int:
        """Take all of the hole that starts there, and return its size."""
        end = self._end_of[start]
        self._remove(start, end)
        self.used += end - start
        return end - start

    def give(self, offset: int, nbytes: int) -> None:
        start, end = offset, offset + nbytes
        if start in self._start_of:
            start = self._start_of[start]
            self._remove(start, offset)
        if end in self._end_of:
            end = self._end_of[end]
            self._remove(offset + nbytes, end)
        self._add(start, end)
        self.used -= nbytes

    def _add(self, start: int, end: int) -> None:
        insort(self._by_size, (end - start, start))
        self._end_of[start] = end
        self._start_of[end] = start

    def _remove(self, start: int, end: int) -> None:
        del self._by_size[bisect_left(self._by_size, (end - start, start))]
        del self._end_of[start], self._start_of[end]
