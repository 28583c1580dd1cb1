"""Defines the ways in which a route can fail.

An OSError or a MemoryError from a transport is taken to be passing: another route serves this
read, and the next read tries this one again.
"""

import errno

_SHORTAGES = {errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS, errno.EAGAIN}


class Unavailable(Exception):
    """The route cannot serve these two processes, and never will. Another route may."""


class Stalled(Exception):
    """The producer has sent nothing for this many seconds. No other route would do better."""


def is_shortage(error: BaseException) -> bool:
    """Return whether the system was out of descriptors, memory or threads, which can pass."""
    return isinstance(error, MemoryError) or getattr(error, "errno", None) in _SHORTAGES
