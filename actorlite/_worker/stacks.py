"""Describes where a process's threads and tasks are, even if it cannot answer a message."""

from __future__ import annotations

import asyncio
import contextlib
import faulthandler
import gc
import io
import itertools
import os
import signal
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from types import CoroutineType, FrameType, GeneratorType
from typing import Any

from actorlite._core import forks
from actorlite._rpc.peers import id_of
from actorlite._worker.job import Job
from actorlite_transports.memory.host import memory_file, open_memory_files

_MOST_STACKS = 200  # that differ


def of_calls(jobs: Sequence[Job]) -> str:
    lines = []
    for title, running in (("Running", True), ("Queued", False)):
        names = Counter(job.call.name for job in jobs if job.running is running).most_common(20)
        listed = ", ".join(f"{name}()" + f" x {n:,}" * (n > 1) for name, n in names)
        lines.append(f"{title}: {listed or 'no call'}\n")
    return "".join(lines)


def of_threads() -> list[str]:
    """Describe each thread's stack, the main thread first, leaving out our idle ones."""
    names, found = {thread.ident: thread.name for thread in threading.enumerate()}, []
    for ident, frame in _current_frames().items():
        name = names.get(ident, str(ident))
        idle = name.startswith("actorlite-") and frame.f_code.co_name == "_work"
        if ident != threading.get_ident() and not idle:
            text = f"Thread {name}\n{_format([f for f, _ in traceback.walk_stack(frame)][::-1])}"
            found.append((ident != threading.main_thread().ident, text))
    return [text for _, text in sorted(found)][:_MOST_STACKS]


def of_tasks(loop: asyncio.AbstractEventLoop, jobs: Sequence[Job]) -> list[str]:
    """Describe each task's stack. Tasks that wait at the same place are listed once."""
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
        more = f", and {len(others):,} more at the same place" * bool(others)
        found.append(f"Task {name}{more}\n{_format(frames)}")
    return sorted(found)


def _current_frames() -> dict[int, FrameType]:
    """Get each thread's frame. Before Python 3.11.9, a collection meanwhile can deadlock."""
    pause = sys.version_info < (3, 11, 9) and gc.isenabled()
    if pause:
        gc.disable()
    try:
        return sys._current_frames()
    finally:
        if pause:
            gc.enable()


def _is_ours(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("actorlite.")


def _format(frames: list[FrameType]) -> str:
    """Format frames outermost first, without those by which we came to the user's code."""
    if frames and frames[0].f_code.co_filename == "<string>":  # a worker's first line
        frames = frames[1:]
    frames = list(itertools.dropwhile(_is_ours, frames[:-1])) + frames[-1:]
    return "".join(traceback.StackSummary.extract((f, f.f_lineno or 0) for f in frames).format())


def _awaiting(awaitable: Any) -> Iterator[FrameType]:
    """Yield the frames of an await chain, by exact type, so that no user code runs."""
    while True:
        if type(awaitable) is CoroutineType:
            frame, awaitable = awaitable.cr_frame, awaitable.cr_await
        elif type(awaitable) is GeneratorType:
            frame, awaitable = awaitable.gi_frame, awaitable.gi_yieldfrom
        else:
            return
        if frame is not None:
            yield frame


_SIGNAL = signal.SIGRTMAX - 3
_TIMEOUT = 2.0

_files: list[io.FileIO] = []  # open for as long as the process lives


def allow_dumps(peer: str) -> None:
    """Let a signal dump this actor's main thread. Dumping running threads would crash it."""
    with contextlib.suppress(OSError):
        _files.append(forks.private(memory_file(_name(peer))))
        os.fchmod(_files[0].fileno(), 0o600)
        faulthandler.register(_SIGNAL, _files[0], all_threads=False)


def dump_main_thread(peer: str) -> str | None:
    """Return a local actor's main stack: empty if it is stopped, and None if it is not here."""
    for pid, path in open_memory_files(_name(peer)):
        with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
            file.seek(0, os.SEEK_END)
            os.kill(pid, _SIGNAL)
            text, deadline = b"", time.monotonic() + _TIMEOUT
            while time.monotonic() < deadline:
                time.sleep(0.1)
                if not (more := file.read()) and text:
                    break
                text += more
            return text.decode(errors="replace")
    return None


def _name(peer: str) -> str:
    return f"stacks-of-{id_of(peer)}"
