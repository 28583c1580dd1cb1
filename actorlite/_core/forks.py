"""Closes our descriptors in a forked child, which would otherwise hide this process's death."""

import contextlib
import os
import weakref
from typing import Protocol, TypeVar


class _Closable(Protocol):
    def close(self) -> None: ...


_C = TypeVar("_C", bound=_Closable)
_private = weakref.WeakSet[_Closable]()


def private(resource: _C) -> _C:
    """Have a socket or an unbuffered file closed in any forked child."""
    _private.add(resource)
    return resource


def _close_all() -> None:
    for resource in list(_private):
        with contextlib.suppress(OSError):
            # uvloop counts a socket that it polls as in use, which makes close() wait.
            getattr(resource, "_real_close", resource.close)()


os.register_at_fork(after_in_child=_close_all)
