"""Lets `multiprocessing` in an actor send the script's code to its child processes.

It sends functions and classes by name, and expects a child to run the script again. An actor has no
script to give it, so a pool's worker would die at its first task, and the pool would wait for ever.

So they go by value, with their token. A child that has the token already, from its fork or from an
earlier task, uses what it has. Names would not do, as an actor may have two functions of one name.
"""

import io
import os
import pickle
import sys
import types
from typing import Any, NoReturn

from actorlite._core.imports import when_imported
from actorlite._errors import SerializationError
from actorlite._serialize.by_value import main_module
from actorlite._serialize.by_value.pickler import LRU_CACHE, CodePickler

_is_prepared = _has_spawned = _is_spawned = False
_inherited: set[str] | None = None  # the tokens that every forked child has
_received: dict[str, Any] = {}


def prepare() -> None:
    global _is_prepared
    _is_prepared = True
    os.register_at_fork(before=_note_fork)
    when_imported("multiprocessing.reduction", _install)


def _install(reduction: Any) -> None:
    reduction.ForkingPickler.reducer_override = staticmethod(_reduce)


def _note_fork() -> None:
    global _inherited
    if _inherited is None:
        _inherited = set(main_module.by_token.copy())


def _reduce(obj: Any) -> Any:
    global _has_spawned
    _has_spawned |= sys.modules["multiprocessing.context"].get_spawning_popen() is not None
    is_code = isinstance(obj, type | types.FunctionType) or type(obj) is LRU_CACHE
    if not is_code or obj.__module__ != "__main__":
        return NotImplemented
    token, name = main_module.token_of(obj), obj.__qualname__
    if not (_has_spawned or _is_spawned) and token in (_inherited or ()):
        return _find, (token, name, "it is unknown there")  # its globals may be large
    try:
        CodePickler(file := io.BytesIO(), for_child=True).dump(obj)
    except Exception as error:
        if _has_spawned:
            raise _failure(name, f"{type(error).__name__}: {error}") from None
        return _find, (token, name, f"{type(error).__name__}: {error}")  # the reader may have it
    return _find, (token, name, file.getvalue())


def _failure(name: str, reason: str) -> SerializationError:
    return SerializationError(
        f"{name} is part of the script, and cannot be sent to a child process by value ({reason}). "
        "Move it to a module."
    )


def _find(token: str, name: str, data: bytes | str) -> Any:
    """Return some code, given its pickle or else the reason why there is none."""
    global _is_spawned
    if not _is_prepared:
        _is_spawned = True
        main_module.adopt()
        prepare()
    if (found := _received.get(token, main_module.by_token.get(token))) is not None:
        return found
    if isinstance(data, str):
        return _unusable(_failure(name, data))
    try:
        return _received.setdefault(token, pickle.loads(data))
    except Exception as error:
        return _unusable(_failure(name, f"{type(error).__name__}: {error}"))


def _unusable(error: SerializationError) -> type:
    """Stand in for a function or a class. To raise in unpickling would end a pool's worker."""

    def fail(*args: object, **kwargs: object) -> NoReturn:
        raise error

    body = dict.fromkeys(("__init__", "__getattr__", "__reduce__", "__repr__"), fail)
    quiet = {"__new__": lambda cls, *_, **__: object.__new__(cls), "__setstate__": lambda *_: None}
    return type("Unusable", (), body | quiet)
