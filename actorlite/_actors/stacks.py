"""Where a process's threads and tasks are, as text."""

from __future__ import annotations

import asyncio
import contextlib
import faulthandler
import io
import os
import signal
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import TYPE_CHECKING, Any

from actorlite._wire import forks
from actorlite_transports.host import memory_file, open_memory_files

if TYPE_CHECKING:
    from actorlite._actors.jobs import Job

_MOST_STACKS = 200  # that differ
_DUMP_SIGNAL = signal.SIGRTMAX - 3
_DUMP_SECONDS = 2.0

_dumps: list[io.FileIO] = []  # open for as long as the process lives


def of_calls(jobs: Sequence[Job]) -> str:
    lines = []
    for title, running in (("Running", True), ("Queued", False)):
        names = Counter(job.call.name for job in jobs if job.running is running).most_common(20)
        listed = ", ".join(f"{name}()" + f" x {n:,}" * (n > 1) for name, n in names)
        lines.append(f"{title}: {listed or 'no call'}\n")
    return "".join(lines)


def of_threads() -> list[str]:
    """The main thread first. Our own idle ones are left out."""
    names, found = {thread.ident: thread.name for thread in threading.enumerate()}, []
    for ident, frame in sys._current_frames().items():
        name = names.get(ident, str(ident))
        idle = name.startswith("actorlite-") and frame.f_code.co_name == "_work"
        if ident != threading.get_ident() and not idle:
            text = f"Thread {name}\n{''.join(traceback.format_stack(frame))}"
            found.append((ident != threading.main_thread().ident, text))
    return [text for _, text in sorted(found)][:_MOST_STACKS]


def of_tasks(loop: asyncio.AbstractEventLoop, jobs: Sequence[Job]) -> list[str]:
    """Those that wait at the same place are listed once."""
    calls = {job.task: f"{job.call.name}()" for job in jobs}
    alike: dict[tuple[object, ...], list[tuple[str, list[FrameType]]]] = {}
    for task in asyncio.all_tasks(loop):
        if task is not asyncio.current_task(loop):  # that one is in its thread's stack
            frames = list(_awaiting(task.get_coro()))
            place = tuple((frame.f_code, frame.f_lineno) for frame in frames)
            name = f"for {calls[task]}" if task in calls else task.get_name()
            alike.setdefault(place, []).append((name, frames))
    found = []
    for (name, frames), *others in list(alike.values())[:_MOST_STACKS]:
        lines = traceback.StackSummary.extract((f, f.f_lineno or 0) for f in frames).format()
        more = f", and {len(others):,} more at the same place" * bool(others)
        found.append(f"Task {name}{more}\n{''.join(lines)}")
    return sorted(found)


def _awaiting(awaitable: Any) -> Iterator[FrameType]:
    while frame := getattr(awaitable, "cr_frame", None) or getattr(awaitable, "gi_frame", None):
        yield frame
        awaitable = getattr(awaitable, "cr_await", None) or getattr(awaitable, "gi_yieldfrom", None)


def allow_dump(peer: str) -> None:
    """In an actor: on a signal, write the threads' stacks to a memfd. That needs no GIL."""
    with contextlib.suppress(OSError):
        _dumps.append(forks.private(memory_file(_dump_name(peer))))
        os.fchmod(_dumps[0].fileno(), 0o600)
        faulthandler.register(_DUMP_SIGNAL, _dumps[0])


def dump(peer: str) -> str | None:
    """From another process on its machine. Empty if it is stopped, and None if it is not here."""
    for pid, path in open_memory_files(_dump_name(peer)):
        with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
            file.seek(0, os.SEEK_END)
            os.kill(pid, _DUMP_SIGNAL)
            text, deadline = b"", time.monotonic() + _DUMP_SECONDS
            while time.monotonic() < deadline:
                time.sleep(0.1)
                if not (more := file.read()) and text:
                    break
                text += more
            return text.decode(errors="replace")
    return None


def _dump_name(peer: str) -> str:
    return f"stacks-of-{peer.partition('@')[0]}"
