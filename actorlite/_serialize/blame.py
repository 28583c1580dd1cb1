"""Finds the part of a value that cannot be pickled, for the error message."""

import contextlib
import itertools
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from actorlite._errors import SerializationError
from actorlite._serialize.by_value import functions
from actorlite._serialize.pickling import Pickler

_DEEPEST = 20
_WIDEST = 10_000


def explain(action: str, parts: Iterable[tuple[str, object]], error: Exception) -> Exception:
    """Make the error for a value that failed to pickle. `parts` are its named pieces."""
    path, culprit = "it", None
    visited: set[int] = set()
    code: str | None = None  # the last of the script's functions and classes on the path
    for _ in range(_DEEPEST):
        for name, part in itertools.islice(parts, _WIDEST):
            if id(part) not in visited and not _pickles(part):
                path, culprit = name, part
                break
        else:
            break
        visited.add(id(culprit))
        if isinstance(culprit, type | types.FunctionType) and culprit.__module__ == "__main__":
            code = culprit.__qualname__.partition(".")[0]
        parts = _parts_of(path, culprit)
    kind = "" if culprit is None else f", a {type(culprit).__name__},"
    advice = "Leave it out, or create it in the process that uses it."
    if code is not None:
        advice += (
            f" {code} is part of the script, so it travels by value with all that it uses. Move it "
            "to a module, and each process will import it."
        )
    return SerializationError(
        f"Cannot {action}: {path}{kind} cannot be pickled ({type(error).__name__}: {error}). "
        + advice
    )


def _pickles(value: object) -> bool:
    try:
        Pickler().dump(value)
    except Exception:
        return False
    return True


def _parts_of(path: str, value: Any) -> Iterator[tuple[str, object]]:
    with contextlib.suppress(Exception):  # users' containers may raise anything
        if isinstance(value, Mapping):
            yield from ((f"{path}[{key!r}]", item) for key, item in value.items())
        elif isinstance(value, tuple) and hasattr(value, "_fields"):
            yield from ((f"{path}.{name}", getattr(value, name)) for name in value._fields)
        elif isinstance(value, list | tuple | set | frozenset):
            yield from ((f"{path}[{index}]", item) for index, item in enumerate(value))
        elif isinstance(value, types.FunctionType):
            code = value.__code__
            for name, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
                yield f"{name} (used by {path})", cell.cell_contents
            for name in functions.names_in(code).globals:
                if name in value.__globals__:
                    yield f"{name} (used by {path})", value.__globals__[name]
            yield f"a default of {path}", (value.__defaults__, value.__kwdefaults__)
        else:
            names = [*getattr(value, "__dict__", ()), *getattr(type(value), "__slots__", ())]
            for name in names:
                if not name.startswith(("__dict", "__weakref", "_abc_")) and hasattr(value, name):
                    yield f"{path}.{name}", getattr(value, name)
            if not isinstance(value, type):
                yield type(value).__name__, type(value)
