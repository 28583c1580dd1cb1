"""Takes actors' output to the driver's own, and drops what comes faster than it can go."""

import asyncio
import contextlib
import re
import sys
import threading
from typing import Any

from actorlite._core.future import Future, settled
from actorlite._core.threads import ThreadPool
from actorlite._rpc.dispatch import LinkTable
from actorlite._rpc.messages import Print

BACKLOG = 16 << 20  # characters; past this, output is dropped and counted
_COST_OF_A_WRITE = 400  # as if in characters, so that many short lines are bounded too
_REDRAWN = re.compile(r"\r([^\r\n]+)")
_CLEARED_AND_UNWRAPPED = "\r\x1b[K\x1b[?7l\\1\x1b[?7h"  # one that wrapped would scroll at each step


class _Bounded:
    """Passes output on until its backlog is full, and then drops it. `_lock` guards the counts."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._backlog = 0
        self._dropped = 0
        self._last: Future[Any] = settled(None)

    def _pass_on(self, stream: str, text: str) -> Future[Any]:
        raise NotImplementedError

    def print(self, stream: str, text: str) -> None:
        cost = len(text) + _COST_OF_A_WRITE
        with self._lock:
            if self._backlog > BACKLOG:
                self._dropped += text.count("\n")
                return
            self._backlog += cost
        self._last = self._pass_on(stream, text)
        self._last.subscribe(lambda: self._passed(cost))

    async def flush(self) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(1):
                await self._last

    def _passed(self, cost: int) -> None:
        with self._lock:
            self._backlog -= cost
            dropped = 0 if self._backlog else self._dropped
            self._dropped -= dropped
        if dropped:
            self.print("stderr", f"(actorlite) {dropped:,} lines came too fast and were dropped\n")


class Printer(_Bounded):
    """Writes output in the driver, on a thread of its own, as stdout can block."""

    def __init__(self) -> None:
        super().__init__()
        self._thread = ThreadPool("print", most=1)
        self._open: str | None = None  # the stream whose last line is a bar; for that thread only

    def close(self) -> None:
        self._thread.close(timeout=1)

    def _pass_on(self, stream: str, text: str) -> Future[Any]:
        return self._thread.run(self._write, stream, text)

    def _write(self, stream: str, text: str) -> None:
        file = sys.stdout if stream == "stdout" else sys.stderr  # notebooks and tests replace them
        with contextlib.suppress(OSError, ValueError, AttributeError):  # closed, or None
            is_open = not text.endswith("\n")
            is_terminal = hasattr(file, "isatty") and file.isatty()
            if self._open is not None and (self._open == stream or is_terminal):
                text = "\n" * text.startswith("(") + text  # a new line must not run on from a bar
                self._open = None
            self._open = stream if is_open else self._open
            if is_terminal:
                text = _REDRAWN.sub(_CLEARED_AND_UNWRAPPED, text)
            try:
                file.write(text)
            except UnicodeEncodeError:
                file.write(text.encode("ascii", "backslashreplace").decode())
            file.flush()


class Forwarder(_Bounded):
    """Sends output from a node to the driver."""

    def __init__(self, links: LinkTable) -> None:
        super().__init__()
        self._links = links

    def _pass_on(self, stream: str, text: str) -> Future[Any]:
        return self._links.to(self._links.driver).ask(Print(self._links.next_id(), stream, text))
