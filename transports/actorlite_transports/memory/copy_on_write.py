"""Maps a shared slab copy-on-write, so that a reader has writable tensors of its own with no copy.

A page that the reader has not written is still the producer's page. So the rules are:

1. The reader locks a tensor's pages before it lets go of the object, and the producer reuses no
   page that is locked.
2. A mapping covers the whole slab and is kept, since faulting pages in costs half as much as
   copying them. Tensors that share a page are in different mappings, called *layers*.
3. When a tensor is dropped, the pages that it has written are discarded, so that the next tensor
   there shows the slab again.
4. Once the producer has gone, and every process that could still copy from the slab has unmapped
   it, its readers give back the pages that none of them has locked.
"""

import io
import mmap
import os
import re
import threading

from actorlite_transports.memory import host, locks
from actorlite_transports.memory.locks import Span

MOST_LAYERS = 8

_PAGE = mmap.PAGESIZE
_IDLE, _BUSY = re.compile(b"\0+"), re.compile(b"\1+")
_ENTRY_BYTES = 8  # of the page map. The last has the flags: 128 present, 64 swapped, 32 a file's.
_UNWRITTEN = bytes(flags for flags in range(256) if flags & 32 or not flags & (128 | 64))


class Layer(host.Mapping):
    """Maps all of a slab privately. `busy` has a flag for each page that a tensor is on."""

    def __init__(self, file: io.FileIO, size: int) -> None:
        # A mapping keeps its description's locks, so it gets a description that has none.
        with _reopened(file) as own:
            flags = mmap.MAP_PRIVATE | host.NO_RESERVE
            super().__init__(size, mmap.PROT_READ | mmap.PROT_WRITE, flags, own.fileno())
        self.busy = bytearray(size // _PAGE)

    def written(self, start: int, stop: int) -> int | None:
        """Count the bytes of the pages that are private copies, or return None if we cannot."""
        first, count = (self.address + start) // _PAGE, (stop - start) // _PAGE
        try:
            with io.FileIO("/proc/self/pagemap") as file:
                entries = os.pread(file.fileno(), count * _ENTRY_BYTES, first * _ENTRY_BYTES)
        except OSError:
            return None
        flags = entries[_ENTRY_BYTES - 1 :: _ENTRY_BYTES]
        return len(flags.translate(None, _UNWRITTEN)) * _PAGE if len(flags) == count else None

    def is_idle(self, start: int, stop: int) -> bool:
        return self.busy.find(1, start // _PAGE, stop // _PAGE) < 0

    def mark(self, start: int, stop: int, busy: bool) -> None:
        self.busy[start // _PAGE : stop // _PAGE] = bytes([busy]) * ((stop - start) // _PAGE)

    def runs(self, pattern: re.Pattern[bytes], start: int, stop: int) -> list[Span]:
        found = pattern.finditer(self.busy, start // _PAGE, stop // _PAGE)
        return [(run.start() * _PAGE, run.end() * _PAGE) for run in found]


class CopyOnWriteSlab:
    """Holds one reader's layers of a slab, and its locks on it. Every span is of whole pages.

    `_lock` guards it, and no thread that Ctrl-C can interrupt may use it.
    """

    def __init__(self, handle: bytes, size: int) -> None:
        self._size = size
        self._lock = threading.Lock()
        self._layers: list[Layer] = []
        self._unswept: list[Span] | None = None  # once orphaned: where it may have spare pages
        self._adopt(host.open_by_handle(handle, "r+"))

    def take(self, spans: list[Span]) -> list[Layer | None]:
        """Lock the pages of some tensors, and return the layer of each, if there is one for it."""
        runs = locks.merged(spans)
        are_apart = sum(b - a for a, b in runs) == sum(b - a for a, b in spans)
        with self._lock:
            if are_apart:  # as they nearly always are
                return [self._take(runs)] * len(spans)
            layers: list[Layer | None] = []
            try:
                for span in spans:
                    layers.append(self._take([span]))
            except (OSError, MemoryError):
                layers += [None] * (len(spans) - len(layers))
            return layers

    def release(self, layer: Layer, spans: list[Span], unlock: bool) -> int:
        """Free the pages of tensors that have been dropped. Return how many bytes were written."""
        spans, total = locks.merged(spans), 0
        for span in spans:
            if (written := layer.written(*span)) != 0:
                layer.discard(*span)
            total += written or 0
        with self._lock:
            self._free(layer, spans, unlock)
        return total

    def relock(self) -> None:
        """Move our locks to a new description, and leave the old one to a child that shares it."""
        with self._lock:
            old, file = self._file, _reopened(self._file)
            try:
                for layer in self._layers:
                    for span in layer.runs(_BUSY, 0, self._size):
                        locks.lock(file, *span)
                self._adopt(file)
            except BaseException:
                file.close()
                raise
            old.close()

    def sweep(self) -> None:
        """Give back the pages that nobody can see, if the slab is orphaned."""
        with self._lock:
            if self._unswept is None and locks.locked(self._file, *locks.MAPPED_WHOLE):
                return
            spans = [(0, self._size)] if self._unswept is None else locks.merged(self._unswept)
            self._unswept = []
            for span in self._not_ours(spans):
                theirs = locks.locked(self._file, *span)
                self._unswept += theirs
                for start, stop in locks.gaps(*span, theirs):
                    host.punch_hole(self._file, start, stop - start)

    def close(self) -> None:
        """Close the descriptor. The locks stay until the last tensor has gone."""
        self._file.close()

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self.close()

    def _adopt(self, file: io.FileIO) -> None:
        # This mapping keeps the locks in a process that closes the descriptor, as a daemon does.
        self._anchor = host.Mapping(_PAGE, host.NO_ACCESS, mmap.MAP_PRIVATE, file.fileno())
        self._file = file

    def _take(self, spans: list[Span]) -> Layer | None:
        idle = (each for each in self._layers if all(each.is_idle(*span) for span in spans))
        if (layer := next(idle, None)) is None:
            if len(self._layers) == MOST_LAYERS:
                return None
            self._layers.append(layer := Layer(self._file, self._size))
        try:
            for start, stop in spans:
                layer.mark(start, stop, busy=True)
                locks.lock(self._file, start, stop)
                # mlockall() copies every page, and so may a kernel that has no page map.
                if layer.written(start, start + _PAGE) != 0:
                    layer.discard(start, stop)
        except BaseException:
            self._free(layer, spans, unlock=True)
            raise
        return layer

    def _free(self, layer: Layer, spans: list[Span], unlock: bool) -> None:
        for span in spans:
            layer.mark(*span, busy=False)
        for span in self._not_ours(spans) if unlock else ():
            locks.unlock(self._file, *span)
        if self._unswept is not None:
            self._unswept += spans

    def _not_ours(self, spans: list[Span]) -> list[Span]:
        for layer in self._layers:
            spans = [run for span in spans for run in layer.runs(_IDLE, *span)]
        return spans


def _reopened(file: io.FileIO) -> io.FileIO:
    return io.FileIO(f"/proc/self/fd/{file.fileno()}", "r+")
