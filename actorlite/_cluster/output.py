"""Forwards actors' output to the driver's, a line at a time, with a prefix."""

import asyncio
import contextlib
import io
import sys
import threading
from collections import deque

from actorlite._wire.threads import Helpers

BACKLOG = 16 << 20  # characters; past this, output is dropped and counted
_LONGEST_LINE = 64 << 10
_TAIL_LINES = 12
_TAIL_WIDTH = 300


class Printer:
    """Writes on its own thread, as the driver's stdout can block. `_lock` guards the counts."""

    def __init__(self) -> None:
        self._thread = Helpers("print", most=1)
        self._lock = threading.Lock()
        self._backlog = 0
        self._dropped = 0

    def print(self, stream: str, text: str) -> None:
        with self._lock:
            if self._backlog > BACKLOG:
                self._dropped += text.count("\n")
                return
            self._backlog += len(text)
        self._thread.submit(self._write, stream, text)

    async def flush(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1):
                await self._thread.run(lambda: None)

    def close(self) -> None:
        self._thread.close(patience=1)

    def _write(self, stream: str, text: str) -> None:
        _write(stream, text)
        with self._lock:
            self._backlog -= len(text)
            dropped = 0 if self._backlog else self._dropped
            self._dropped -= dropped
        if dropped:
            _write("stderr", f"(actorlite) {dropped:,} lines came too fast and were dropped\n")


def _write(stream: str, text: str) -> None:
    file = getattr(sys, stream)  # looked up each time: notebooks and tests replace it
    with contextlib.suppress(OSError, ValueError, AttributeError):  # closed, or None
        try:
            file.write(text)
        except UnicodeEncodeError:
            file.write(text.encode("ascii", "backslashreplace").decode())
        file.flush()


class Output:
    """One worker's stdout and stderr. Belongs to the I/O thread."""

    def __init__(self, printer: Printer, prefix: str, pipes: dict[str, io.FileIO]) -> None:
        # A tail for each stream, so that a crash's stack dump does not push out the last prints.
        self._tails = {stream: deque[str](maxlen=_TAIL_LINES) for stream in pipes}
        self._printer = printer
        self._prefix = prefix
        self._pipes = pipes
        self._partial = dict.fromkeys(pipes, b"")
        self._loop = asyncio.get_running_loop()
        for stream, pipe in pipes.items():
            self._loop.add_reader(pipe.fileno(), self._read, stream)

    @property
    def tail(self) -> list[str]:
        return [line for tail in self._tails.values() for line in tail]

    def drain(self) -> None:
        """Forward what the worker wrote before it exited, a last unfinished line included."""
        for stream in list(self._pipes):
            for _ in range(16):  # a pipe holds at most 1 MiB, but a subprocess may keep filling it
                if not self._read(stream):
                    break
            self._forward(stream, b"", everything=True)

    def close(self) -> None:
        self.drain()
        for stream in list(self._pipes):
            self._close(stream)

    def _read(self, stream: str) -> bool:
        data = self._pipes[stream].read(64 << 10)
        if data is not None:
            self._forward(stream, data, everything=not data)
            if not data:
                self._close(stream)
        return bool(data)

    def _close(self, stream: str) -> None:
        pipe = self._pipes.pop(stream)
        self._loop.remove_reader(pipe.fileno())
        pipe.close()

    def _forward(self, stream: str, data: bytes, everything: bool) -> None:
        data = self._partial[stream] + data
        # A carriage return ends a line too, or a progress bar would show only when it was done.
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
        if everything or len(data) - end > _LONGEST_LINE:
            end = len(data)
        self._partial[stream] = data[end:]
        if lines := [line.decode(errors="replace") for line in data[:end].splitlines()]:
            last = lines[-_TAIL_LINES:]
            self._tails[stream].extend(line[:_TAIL_WIDTH] for line in last if line.strip())
            self._printer.print(stream, "".join(f"{self._prefix}{line}\n" for line in lines))
