"""The main thread's stack of an actor that cannot answer: on a signal, with no need of the GIL."""

import contextlib
import faulthandler
import io
import os
import signal
import time

from actorlite._wire import doors, forks
from actorlite_transports.host import memory_file, open_memory_files

_SIGNAL = signal.SIGRTMAX - 3
_PATIENCE = 2.0

_files: list[io.FileIO] = []  # open for as long as the process lives


def allow(peer: str) -> None:
    """In the actor. Reading the frames of other threads, while one runs, would crash it."""
    with contextlib.suppress(OSError):
        _files.append(forks.private(memory_file(_name(peer))))
        os.fchmod(_files[0].fileno(), 0o600)
        faulthandler.register(_SIGNAL, _files[0], all_threads=False)


def take(peer: str) -> str | None:
    """From another process on its machine. Empty if it is stopped, and None if it is not here."""
    for pid, path in open_memory_files(_name(peer)):
        with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
            file.seek(0, os.SEEK_END)
            os.kill(pid, _SIGNAL)
            text, deadline = b"", time.monotonic() + _PATIENCE
            while time.monotonic() < deadline:
                time.sleep(0.1)
                if not (more := file.read()) and text:
                    break
                text += more
            return text.decode(errors="replace")
    return None


def _name(peer: str) -> str:
    return f"stacks-of-{doors.id_of(peer)}"
