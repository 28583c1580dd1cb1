"""Counts forks, and closes our descriptors in the child, where they would hide our death."""

import contextlib
import os
import weakref
from functools import partial
from typing import Protocol, TypeVar


class _Closable(Protocol):
    def close(self) -> None: ...


_C = TypeVar("_C", bound=_Closable)
_private = weakref.WeakSet[_Closable]()
_counts = {"begun": 0, "ended": 0}


def mark() -> int:
    """Return a mark of this moment, for `since`."""
    return _counts["ended"]


def since(mark: int) -> bool:
    """Return whether this process may have forked after a mark was taken."""
    return _counts["begun"] != mark


def private(resource: _C) -> _C:
    """Have a socket or an unbuffered file closed in any forked child."""
    _private.add(resource)
    return resource


def _enter_child() -> None:
    _counts["ended"] = _counts["begun"]
    for resource in list(_private):
        with contextlib.suppress(OSError):
            # uvloop counts a socket that it polls as in use, which makes close() wait.
            getattr(resource, "_real_close", resource.close)()


def _count(stage: str) -> None:
    _counts[stage] += 1


os.register_at_fork(
    before=partial(_count, "begun"),
    after_in_parent=partial(_count, "ended"),
    after_in_child=_enter_child,
)
