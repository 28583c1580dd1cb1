"""Finds and kills all that an actor started, even what has left its process group.

It is also run as a script once the driver has died, so it imports only the standard library.
"""

import contextlib
import os
import signal
import sys
import time

# In each worker's environment, and so in that of its subprocesses. The value is "<agent>/<n>".
MARKER = b"ACTORLITE_PROCESS"

_TIMEOUT = 5.0  # a process stuck in a driver or on a dead mount may never go
_EXITING = 4  # PF_EXITING


def _fields(pid: int) -> list[bytes]:
    with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
        return file.read().rpartition(b")")[2].split()


def _stat(pid: int) -> tuple[bool, int, int, int]:
    """Return whether a process has any thread left, its parent, its session and its start time."""
    fields = _fields(pid)
    running = fields[0] not in (b"Z", b"X") or int(fields[17]) > 1
    return running, int(fields[1]), int(fields[3]), int(fields[19])


def parent_of(pid: int) -> int:
    return _stat(pid)[1]


def is_running(pid: int) -> bool:
    """Return whether a process or a thread is there, and has not begun to exit."""
    try:
        return not int(_fields(pid)[6]) & _EXITING
    except (OSError, IndexError):
        return False


def start_time(pid: int) -> int:
    try:
        return _stat(pid)[3]
    except (OSError, IndexError):
        return 0


def exit_status(pid: int) -> int:
    """Return the wait status of a process that has begun to exit, or 0 if that cannot be seen."""
    try:
        fields = _fields(pid)
        return int(fields[49]) if int(fields[6]) & _EXITING else 0
    except (OSError, IndexError):
        return 0


def find(prefix: bytes, session: int | None, since: int, known: set[tuple[int, int]]) -> list[int]:
    """Find marked processes, members of the session, those `known`, and their descendants."""
    children: dict[int, list[tuple[int, int]]] = {}
    found = []
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError, IndexError):
            running, parent, its_session, started = _stat(pid)
            if not running or started < since:
                continue
            children.setdefault(parent, []).append((pid, started))
            if its_session == session or (pid, started) in known or _is_marked(pid, prefix):
                found.append((pid, started))
    for pid, _ in found:
        found += children.pop(pid, [])
    known.update(found)  # one that is dying has lost its environment, and is still waited for
    return [pid for pid, _ in found]


def _is_marked(pid: int, prefix: bytes) -> bool:
    with open(f"/proc/{pid}/environ", "rb", buffering=0) as file:
        return b"\0" + MARKER + b"=" + prefix in b"\0" + file.read()


def sweep(prefix: bytes, session: int | None, since: int) -> None:
    """Kill the processes whose marker starts with `prefix`, and return when they are gone."""
    deadline = time.monotonic() + _TIMEOUT
    known: set[tuple[int, int]] = set()
    pause = 0.001
    while (pids := find(prefix, session, since, known)) and time.monotonic() < deadline:
        for pid in pids:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(pause)
        pause = min(pause * 2, 0.05)


if __name__ == "__main__":
    sweep(sys.argv[1].encode(), None, int(sys.argv[2]))
