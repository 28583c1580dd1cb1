"""Forwards a worker's output a line at a time with a prefix, or has it written to a file."""

import asyncio
import io
import os
import re
from collections.abc import Mapping
from typing import Protocol

_LONGEST_LINE = 64 << 10
_TAIL_BYTES = 8 << 10
_TAIL_LINES = 12
_TAIL_WIDTH = 300


class Sink(Protocol):
    def print(self, stream: str, text: str) -> None:
        """Take whole lines, without blocking."""

    async def flush(self) -> None:
        """Wait, briefly, until they have been written."""


def _last_lines(data: bytes) -> list[str]:
    lines = [line.decode(errors="replace")[:_TAIL_WIDTH] for line in data.splitlines()]
    return [line for line in lines if line.strip()][-_TAIL_LINES:]


class LogFile:
    """Opens the file that a worker writes its output to directly."""

    def __init__(self, cwd: bytes, env: Mapping[bytes, bytes], name: str, marker: str) -> None:
        folder = os.path.expanduser(env.get(b"ACTORLITE_LOG_DIR", b"").strip())
        folder = os.path.join(cwd, folder or b"actorlite-logs")
        os.makedirs(folder, exist_ok=True)
        stem = re.sub(r"[^A-Za-z0-9_]+", "-", f"{name[:80]}-{marker}").strip("-")
        self.file = io.FileIO(os.path.join(folder, f"{stem}.log".encode()), "a+")

    def last_lines(self) -> list[str]:
        fd = self.file.fileno()
        return _last_lines(os.pread(fd, _TAIL_BYTES, max(os.fstat(fd).st_size - _TAIL_BYTES, 0)))

    def close(self) -> None:
        self.file.close()


class Output:
    """Reads a worker's stdout and stderr on the I/O thread, whether or not anyone wants them."""

    def __init__(self, sink: Sink | None, prefix: str, pipes: dict[str, io.FileIO]) -> None:
        # A tail for each stream, so that a crash's stack dump does not push out the last prints.
        self._tails = dict.fromkeys(pipes, b"")
        self._partial = dict.fromkeys(pipes, b"")
        self._sink = sink
        self._prefix = prefix
        self._pipes = pipes
        self._loop = asyncio.get_running_loop()
        for stream, pipe in pipes.items():
            os.set_blocking(pipe.fileno(), False)
            self._loop.add_reader(pipe.fileno(), self._read, stream)

    def last_lines(self) -> list[str]:
        self._drain()
        return [line for tail in self._tails.values() for line in _last_lines(tail)]

    def close(self) -> None:
        self._drain()
        for stream in list(self._pipes):
            self._close(stream)

    def _drain(self) -> None:
        """Forward what the worker wrote before it exited, a last unfinished line included."""
        for stream in list(self._pipes):
            for _ in range(16):  # a pipe holds at most 1 MiB, but a subprocess may keep filling it
                if not self._read(stream):
                    break
            self._forward(stream, b"", everything=True)

    def _read(self, stream: str) -> bool:
        data = self._pipes[stream].read(64 << 10)
        if data is not None:
            self._tails[stream] = (self._tails[stream] + data)[-_TAIL_BYTES:]
            self._forward(stream, data, everything=not data)
            if not data:
                self._close(stream)
        return bool(data)

    def _close(self, stream: str) -> None:
        pipe = self._pipes.pop(stream)
        self._loop.remove_reader(pipe.fileno())
        pipe.close()

    def _forward(self, stream: str, data: bytes, everything: bool) -> None:
        if self._sink is None:
            return
        data = self._partial[stream] + data
        # A carriage return ends a line too, or a progress bar would show only when it was done.
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1
        if everything or len(data) - end > _LONGEST_LINE:
            end = len(data)
        self._partial[stream] = data[end:]
        if end:  # whole strings at a time, since a flood can be millions of lines
            text = data[:end].decode(errors="replace").replace("\r\n", "\n").replace("\r", "\n")
            text = text.removesuffix("\n").replace("\n", f"\n{self._prefix}")
            self._sink.print(stream, f"{self._prefix}{text}\n")
