"""Keeps the identity of sentinels, the objects that code compares with `is`.

A module's code finds its sentinels by importing them. Code that travels would bring copies.
"""

import contextlib
import dataclasses
import functools
import importlib
import os
import sys
import types
from typing import Any

KINDS = frozenset(
    type(value) for value in vars(dataclasses).values() if type(value).__module__ == "dataclasses"
)

_tokens: dict[int, bytes] = {}  # by id. They are few, being globals and class attributes.
_by_token: dict[bytes, object] = {}


def track(sentinel: object) -> None:
    """Give a bare `object()` one copy in each process, however often it is sent."""
    if id(sentinel) not in _tokens:
        _tracked(os.urandom(16), sentinel)


def reduce(sentinel: object, search: bool) -> Any:
    """Reduce a bare `object()`, or one of `KINDS`. To `search` every module takes milliseconds."""
    if type(sentinel) is not object:
        name = _name_in(dataclasses, sentinel)
        return _imported, ("dataclasses", name)
    if search and (home := _home_of(sentinel)):
        track(sentinel)
        return _imported_or_tracked, (*home, _tokens[id(sentinel)])
    if id(sentinel) not in _tokens and _name_in(sys.modules["__main__"], sentinel):
        track(sentinel)
    return (_tracked, (_tokens[id(sentinel)],)) if id(sentinel) in _tokens else NotImplemented


def reduce_global(sentinel: object, name: str) -> tuple[Any, ...]:
    """Reduce an object of the script whose `__reduce__` gives its name there."""
    return _global, (type(sentinel), name, getattr(sentinel, "__dict__", {}))


@functools.lru_cache(1024)
def _home_of(sentinel: object) -> tuple[str, str] | None:
    for home, module in list(sys.modules.items()):
        is_importable = type(module) is types.ModuleType and vars(module).get("__spec__")
        if is_importable and home != "__main__" and (name := _name_in(module, sentinel)):
            return home, name
    return None


def _name_in(module: types.ModuleType, sentinel: object) -> str | None:
    return next((name for name, value in list(vars(module).items()) if value is sentinel), None)


def _global(cls: type, name: str, attributes: dict[str, Any]) -> object:
    script = vars(sys.modules["__main__"])
    if type(script.get(name)) is not cls:
        script[name] = object.__new__(cls)
        getattr(script[name], "__dict__", {}).update(attributes)
    return script[name]


def _imported(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _imported_or_tracked(module: str, name: str, token: bytes) -> object:
    """Return a module's sentinel, unless it was only the sender's script that put it there."""
    if token not in _by_token:
        with contextlib.suppress(ImportError, AttributeError):
            if type(found := _imported(module, name)) is object:
                return found
    return _tracked(token)


def _tracked(token: bytes, new: object = None) -> object:
    sentinel = _by_token.setdefault(token, object() if new is None else new)
    _tokens[id(sentinel)] = token
    return sentinel
