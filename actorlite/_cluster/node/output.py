"""Forwards a worker's output with a prefix on each line, or has it written to a file.

A line is held back until it is whole, so that actors' lines do not mix. The exception is one with a
carriage return in it, which is a progress bar and has to show as it changes.
"""

import asyncio
import codecs
import io
import os
import re
from collections.abc import Mapping
from typing import Protocol

_LONGEST_LINE = 64 << 10
_TAIL_BYTES = 64 << 10  # room for the stacks that Python prints at a crash
_TAIL_LINES = 12
_TAIL_WIDTH = 300
# Those stacks would push the cause out of the tail. Only the group is kept: where it crashed.
_STACKS = re.compile(
    rb"^(?:(Current thread 0x.*\n(?:  .*\n){1,5})|(?:Thread 0x|Extension modules:).*\n)"
    rb"(?:  .*\n)*",
    re.MULTILINE,
)


class Sink(Protocol):
    def print(self, stream: str, text: str) -> None:
        """Take whole lines or a progress bar, without blocking."""

    async def flush(self) -> None:
        """Wait, briefly, until they have been written."""


def _last_lines(data: bytes) -> list[str]:
    before, crash, after = data.partition(b"Fatal Python error: ")
    if crash:
        data = before + crash + _STACKS.sub(rb"\1", after)
    shown = (line.rstrip(b"\r").rpartition(b"\r")[2] for line in data.split(b"\n"))
    lines = [line.decode(errors="replace")[:_TAIL_WIDTH] for line in shown]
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


class Prefixer:
    """Puts a prefix at the start of each line of one stream, and after each carriage return."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        # A bar is erased by writing spaces over it, and then its prefix must go too.
        self._erasing = re.compile(rf"\r{re.escape(prefix)}(?=( |\x1b\[A)+(\r|\Z))")
        self._held = ""
        self._last = "\n"  # the last character that was passed on

    def feed(self, data: bytes, is_last: bool = False) -> str:
        text, self._held = self._held + self._decoder.decode(data, is_last), ""
        end = text.rfind("\n") + 1
        is_bar = "\r" in text[end:] or (not end and self._last != "\n")
        if is_last or len(text) - end > _LONGEST_LINE:
            text += "\n" * ((text[-1:] or self._last) != "\n")
        elif not is_bar:
            text, self._held = text[:end], text[end:]
        if not text:
            return ""
        prefix, before, self._last = self._prefix, self._last, text[-1]
        start = {"\n": prefix, "\r": "\r" + prefix}.get(before, "")
        if text[0] == "\r" or (before, text[0]) == ("\r", "\n"):
            start = ""
        # Whole strings at a time, since a flood can be millions of lines.
        text = text.replace("\r\n", "\n")
        text = text[:-1].replace("\n", "\n" + prefix).replace("\r", "\r" + prefix) + text[-1]
        text = start + text.replace(prefix + "\r", "\r")
        return self._erasing.sub("\r" + " " * len(prefix), text) if "\r" in text else text


class Output:
    """Reads a worker's stdout and stderr on the I/O thread, whether or not anyone wants them."""

    def __init__(self, sink: Sink | None, prefix: str, pipes: dict[str, io.FileIO]) -> None:
        # A tail for each stream, so that a crash's stack dump does not push out the last prints.
        self._tails = dict.fromkeys(pipes, b"")
        self._prefixers = {stream: Prefixer(prefix) for stream in pipes}
        self._sink = sink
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
        if self._sink is not None and (text := self._prefixers[stream].feed(data, everything)):
            self._sink.print(stream, text)
