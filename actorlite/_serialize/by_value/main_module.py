"""Puts what comes from a script in a worker's own __main__, where pickle and typing look for it."""

import re
import sys
import types
from collections.abc import Callable
from typing import Any

_WORD = re.compile(r"(?<![.\w])[^\W\d]\w*")

_namespace: dict[str, Any] = {}  # empty in a process that has a script of its own
_on_first_name: list[Callable[[], None]] = []

Names = tuple[dict[str, Any], dict[str, tuple[str, str]]]  # by value, and as (module, attribute)


def adopt(on_first_name: Callable[[], None] = lambda: None) -> None:
    """Note that this process runs no script, so that its __main__ is free."""
    global _namespace
    _namespace = vars(sys.modules["__main__"])
    _on_first_name[:] = [on_first_name]


def bind(obj: Any) -> None:
    if _namespace and obj.__module__ == "__main__":
        while _on_first_name:
            _on_first_name.pop()()
        if obj.__qualname__.isidentifier():
            _namespace[obj.__qualname__] = obj


def names_in(annotations: dict[str, Any]) -> Names:
    """Find the script's globals that are named by annotations in quotes, or postponed ones."""
    script = vars(sys.modules["__main__"])
    names: Names = {}, {}
    for text in [text for each in annotations.values() for text in _quoted(each)]:
        for name in script.keys() & _WORD.findall(text):
            value = script[name]
            home = getattr(value, "__module__", "") if callable(value) else ""
            if isinstance(value, types.ModuleType):
                names[1][name] = value.__name__, ""
            elif home in ("__main__", "typing") or type(value) in _ALIASES:
                names[0][name] = value
            elif home and isinstance(value, type):
                names[1][name] = home, value.__name__
    return names


def bind_names(names: Names) -> None:
    """Define those names, save any that would import a package only for an annotation's sake."""
    if _namespace:
        _namespace.update(names[0])
        for name, (home, attribute) in names[1].items():
            if home.partition(".")[0] in sys.stdlib_module_names:
                __import__(home)
            if (module := sys.modules.get(home)) is not None:
                _namespace[name] = getattr(module, attribute, None) if attribute else module


_ALIASES = types.GenericAlias, types.UnionType


def _quoted(annotation: Any) -> list[str]:
    if isinstance(annotation, type) and not isinstance(annotation, _ALIASES):
        return []
    if isinstance(text := getattr(annotation, "__forward_arg__", annotation), str):
        return [text]
    parts = getattr(annotation, "__args__", ())
    return [text for part in parts for text in _quoted(part)] if type(parts) is tuple else []
