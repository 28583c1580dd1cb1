"""Copies exceptions, so that one can be kept and raised many times without keeping anything alive.

A traceback holds its frames, and so all of their variables. Raising an exception adds the waiter's
frames to it, and those hold the future that keeps the exception. Tensors and refs would then be
freed only by the cycle collector.
"""

import traceback
from collections.abc import Iterator
from types import FunctionType, TracebackType
from typing import Any, TypeVar, cast

E = TypeVar("E", bound=BaseException)

_DEEPEST_CHAIN = 8  # causes and contexts can form a loop


def builtin_base(kind: type[BaseException]) -> type[BaseException]:
    return next(cls for cls in kind.__mro__ if cls.__module__ == "builtins")


def construct(kind: type[E], args: Any) -> E:
    """Make an exception without running the constructor of any class but the built-in one."""
    base: Any = builtin_base(kind)
    error: E = base.__new__(kind, *args)
    base.__init__(error, *args)
    return error


def take_apart(error: BaseException) -> tuple[Any, dict[str, Any]]:
    """Return the arguments for `construct`, and the attributes to set afterwards."""
    reduced: Any = builtin_base(type(error)).__reduce__(error)
    state = object.__getstate__(error)
    slots = state[1] if isinstance(state, tuple) else {}
    return reduced[1], {**(reduced[2] if len(reduced) > 2 else {}), **slots}


def copy_of(error: E) -> E:
    """Return an exception to raise in this one's place, with the same traceback and chain."""
    args, attributes = take_apart(error)
    copy = construct(type(error), args)
    for name, value in attributes.items():
        object.__setattr__(copy, name, list(value) if name == "__notes__" else value)
    for name in ("__cause__", "__context__", "__suppress_context__", "__traceback__"):
        object.__setattr__(copy, name, getattr(error, name))
    return copy


def without_frames(error: E, depth: int = _DEEPEST_CHAIN) -> E:
    """Return a copy whose traceback has the same files and lines, and none of the variables."""
    copy, stack = copy_of(error), None
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        code, line = frame.f_code, line or 0
        stub = _stub.__code__.replace(
            co_filename=code.co_filename, co_name=code.co_name, co_firstlineno=line
        )
        stack = TracebackType(stack, FunctionType(stub, {})().gi_frame, -1, line)
    for name in ("__cause__", "__context__"):
        linked = getattr(error, name) if depth else None
        object.__setattr__(
            copy, name, None if linked is None else without_frames(linked, depth - 1)
        )
    object.__setattr__(copy, "__suppress_context__", error.__suppress_context__)
    return copy.with_traceback(stack)


def in_place_of(error: E) -> E:
    """Do as `without_frames` does, for an exception that will not be raised any further.

    Its own frames are emptied. From Python 3.12, one that has passed through a `contextmanager` may
    be in a cycle with them.
    """
    copy, linked = without_frames(error), cast(BaseException | None, error)
    for _ in range(_DEEPEST_CHAIN):
        if linked is not None:
            traceback.clear_frames(linked.__traceback__)
            linked = linked.__context__
    return copy


def _stub() -> Iterator[None]:
    """Provide a frame that has no caller, which only an unstarted generator can do."""
    yield
