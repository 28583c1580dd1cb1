"""Defines the one lock that guards all the state that users' threads share with ours.

A signal handler or a finalizer can make a call in the middle of any other. With a lock for each
table, it would take them in any order, and deadlock with a thread that nests them the other way.
Under the GIL, separate locks would let little more run at once.

Hold it briefly. A wait for a future gives it up meanwhile, since only a handler or a finalizer
waits with it held, and the thread that would end the wait may need it.
"""

import os
import threading
from collections.abc import Callable
from typing import Any

state_lock = threading.RLock()

# These are the methods by which threading.Condition and logging do the same things.
_internals: Any = state_lock
holds_state_lock: Callable[[], bool] = _internals._is_owned
os.register_at_fork(after_in_child=_internals._at_fork_reinit)


def without_state_lock(wait: Callable[..., object], *args: object) -> None:
    """Run `wait(*args)` with the lock released, however many times this thread holds it."""
    if not holds_state_lock():
        wait(*args)
        return
    saved = _internals._release_save()
    try:
        wait(*args)
    finally:
        _internals._acquire_restore(saved)
