"""Puts what comes from a script in a worker's own __main__, where pickle and typing look for it.

Each also gets a *token*, by which the worker's child processes know it.
"""

import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

from cloudpickle import cloudpickle

namespace: dict[str, Any] = {}  # empty in a process that has a script of its own
by_token = weakref.WeakValueDictionary[str, Any]()

_tokens = weakref.WeakKeyDictionary[Any, str]()
_on_first_name: list[Callable[[], None]] = []


def adopt(on_first_name: Callable[[], None] = lambda: None) -> None:
    """Note that this process runs no script, so that its __main__ is free."""
    global namespace
    namespace = vars(sys.modules["__main__"])
    _on_first_name[:] = [on_first_name]


def bind(code: Any) -> None:
    """Note a function or a class that has arrived whole."""
    if namespace and code.__module__ == "__main__":
        while _on_first_name:
            _on_first_name.pop()()
        token_of(code)
        if code.__qualname__.isidentifier():
            namespace[code.__qualname__] = code


def token_of(code: Any) -> str:
    if (token := _tokens.get(code)) is None:
        is_class = isinstance(code, type)
        token = cloudpickle._get_or_create_tracker_id(code) if is_class else os.urandom(16).hex()
        _tokens[code], by_token[token] = token, code
    return token
