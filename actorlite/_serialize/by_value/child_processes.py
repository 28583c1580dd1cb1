"""Lets `multiprocessing` in an actor send the script's code to its child processes.

It sends functions and classes by name, and expects a child to run the script again. An actor has no
script to give it, so a pool's worker would die at its first task, and the pool would wait for ever.
"""

import io
import os
import pickle
import sys
import types
from typing import Any

from actorlite._core.imports import when_imported
from actorlite._errors import SerializationError
from actorlite._serialize.by_value import main_module
from actorlite._serialize.by_value.pickler import LRU_CACHE, CodePickler, Globals

_has_spawned = False
_inherited: set[str] | None = None  # the names in __main__ at the last fork


def prepare() -> None:
    os.register_at_fork(before=_note_fork)
    when_imported("multiprocessing.reduction", _install)


def _install(reduction: Any) -> None:
    reduction.ForkingPickler.reducer_override = staticmethod(_reduce)


def _note_fork() -> None:
    global _inherited
    _inherited = set(vars(sys.modules["__main__"]))


def _reduce(obj: Any) -> Any:
    global _has_spawned
    _has_spawned |= sys.modules["multiprocessing.context"].get_spawning_popen() is not None
    is_code = isinstance(obj, type | types.FunctionType) or type(obj) is LRU_CACHE
    if not is_code or obj.__module__ != "__main__":
        return NotImplemented
    name = obj.__qualname__
    if not _has_spawned and _inherited is not None and name in _inherited:
        return _find, (name, b"")  # its globals may be large, and a forked child has them already
    try:
        _Pickler(file := io.BytesIO()).dump(obj)
    except Exception as error:
        raise SerializationError(
            f"{name} is part of the script, and cannot be sent to a child process by value "
            f"({type(error).__name__}: {error}). Move it to a module."
        ) from None
    return _find, (name, file.getvalue())


class _Pickler(CodePickler):
    """Has the script's functions share the child's __main__, as a pool's initializer expects."""

    def _reduce_function(self, function: Any) -> tuple[Any, ...]:
        reduced = super()._reduce_function(function)
        if function.__globals__.get("__name__") != "__main__":
            return reduced
        make, (code, _, *rest), state, _, _, fill = reduced
        return make, (code, Globals("__main__"), *rest), (fill, state), None, None, _fill


def _fill(function: types.FunctionType, how: tuple[Any, Any]) -> None:
    fill, state = how
    brought = state[1][1]["__globals__"]
    for name in brought.keys() & function.__globals__.keys():
        del brought[name]
    fill(function, state)


def _find(name: str, data: bytes) -> Any:
    if (found := getattr(sys.modules["__main__"], name, None)) is None:
        main_module.adopt()
        found = pickle.loads(data)
    return found
