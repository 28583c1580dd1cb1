"""Wraps Linux's timerfd, which Python has only from 3.13 on."""

import ctypes
import io
import os
import time

from actorlite._core import forks

_libc = ctypes.PyDLL(None, use_errno=True)  # its calls keep the GIL, as they never block


class Timer:
    """Makes its file readable some seconds after its last `restart`.

    Unlike a loop's timer, any thread can put it off, and that wakes nobody.
    """

    def __init__(self, seconds: float) -> None:
        descriptor = _libc.timerfd_create(time.CLOCK_MONOTONIC, os.O_NONBLOCK | os.O_CLOEXEC)
        if descriptor < 0:
            raise OSError(code := ctypes.get_errno(), os.strerror(code))
        self.file = forks.private(io.FileIO(descriptor))
        self._once = (ctypes.c_long * 4)(0, 0, *divmod(round(seconds * 1e9), 10**9))

    def restart(self) -> None:
        _libc.timerfd_settime(self.file.fileno(), 0, self._once, None)

    def has_expired(self) -> bool:
        """Return True once for each time that it has run out."""
        return self.file.read(8) is not None
