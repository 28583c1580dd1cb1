"""Writes spans as they come, in Chrome's JSON trace format."""

import contextlib
import heapq
import itertools
import os
import stat
import time
from collections.abc import Iterator
from typing import Any

import msgspec

from actorlite._core.timeline import Span
from actorlite._rpc.messages import Spans
from actorlite._rpc.peers import number_of

_TRACKS = {"run": "runs", "call": "calls made", "wait": "waits", "transfer": "transfers"}


class TraceFile:
    """Writes a trace, for one thread at a time. An earlier file stays until the first span.

    The format takes only slices that nest, so those that overlap are put on further tracks.
    """

    def __init__(self, path: str) -> None:
        self.error: OSError | None = None
        self._path, self._is_new = path, not os.path.lexists(path)
        self._file = open(path, "ab")  # noqa: SIM115
        self._begun = False
        self._zero = time.time_ns()
        self._pids: dict[str, int] = {}  # our own numbers, as two hosts may have the same pid
        self._titles: dict[str, str] = {}
        self._lanes: dict[tuple[int, str], list[tuple[int, int]]] = {}  # heaps of (free from, lane)
        self._next_id = itertools.count(1).__next__  # of a process or a track

    def add(self, spans: Spans) -> None:
        events = [msgspec.json.encode(event) for event in self._events(spans)]
        self._write(b",\n" * self._begun + b",\n".join(events))

    def close(self, keep: bool) -> None:
        if keep or self._begun:
            self._write(b"\n]}\n")
        elif self._is_new:
            with contextlib.suppress(OSError):
                os.unlink(self._path)
        try:
            self._file.close()
        except OSError as error:
            self.error = self.error or error

    def _write(self, data: bytes) -> None:
        try:
            if not self._begun:
                self._begun = True
                if stat.S_ISREG(os.fstat(self._file.fileno()).st_mode):
                    self._file.truncate(0)
                self._file.write(b'{"traceEvents": [\n')
            self._file.write(data)
            self._file.flush()  # or a forked child would write what is buffered again
        except OSError as error:
            self.error = self.error or error

    def _events(self, spans: Spans) -> Iterator[dict[str, Any]]:
        if (pid := self._pids.get(spans.peer)) is None:
            pid = self._pids[spans.peer] = self._next_id()
            self._titles[spans.peer] = spans.title
            yield {"ph": "M", "name": "process_name", "pid": pid, "args": {"name": spans.title}}
        for span in spans.spans:
            lanes = self._lanes.setdefault((pid, span.kind), [])
            if lanes and lanes[0][0] < span.began:
                lane = heapq.heappop(lanes)[1]
            else:
                lane = self._next_id()
                name = {"name": _TRACKS[span.kind]}
                yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": lane, "args": name}
            heapq.heappush(lanes, (span.ended, lane))
            yield from self._slice(span, pid, lane)

    def _slice(self, span: Span, pid: int, lane: int) -> Iterator[dict[str, Any]]:
        details = dict(span.details)
        if source := details.get("source"):
            details["source"] = self._titles.get(str(source), source)
        at = {"pid": pid, "tid": lane, "ts": max(span.began - self._zero, 0) / 1000}
        took = max(span.ended - span.began, 0) / 1000
        yield {"ph": "X", "cat": span.kind, "name": span.name, **at, "dur": took, "args": details}
        if span.call is not None:  # an arrow, from the call to its run
            caller, number = span.call
            id = number_of(caller) << 32 | number & 0xFFFF_FFFF
            arrow = {"cat": "call", "name": "call", "id": id, **at}
            yield {"ph": "s", **arrow} if span.kind == "call" else {"ph": "f", "bp": "e", **arrow}
