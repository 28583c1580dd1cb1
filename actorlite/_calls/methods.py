"""Finds a class's methods, and what a caller needs to know of each."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, TypeVar

from actorlite._rpc.messages import Method

F = TypeVar("F", bound=Callable[..., Any])

_URGENT = "_actorlite_urgent"
_DEEPEST = 100  # wrappers around one method


def urgent(method: F) -> F:
    """Mark a method whose calls skip the actor's queue and its `max_concurrency`.

    It is for aborting, pausing and health checks. It still cannot interrupt a plain method.
    """
    function = getattr(method, "__func__", method)
    if not isinstance(function, types.FunctionType):
        raise TypeError(f"@al.urgent goes on a method, with no parentheses, and not on {method!r}.")
    setattr(function, _URGENT, True)
    return method


def methods_of(cls: type, instance: object = None) -> dict[str, Method]:
    """Find the methods by name, without running a property or a __getattr__ of the user's."""
    methods: dict[str, Method] = {}
    for base in reversed(cls.__mro__[:-1]):
        for name, member in vars(base).items():
            if isinstance(member, classmethod | staticmethod):
                methods[name] = describe(member.__func__, skip=isinstance(member, classmethod))
            elif _is_method(member):
                methods[name] = describe(member, skip=1)
            else:
                methods.pop(name, None)
    for name, member in getattr(instance, "__dict__", {}).items():
        if _is_method(member) and isinstance(name, str):
            methods[name] = describe(member, skip=inspect.ismethod(member))
    return {name: method for name, method in methods.items() if name.isprintable()}


def describe(function: Any, skip: int = 0) -> Method:
    layers = [function]
    while len(layers) < _DEEPEST and (inner := _inside(layers[-1])) is not None:
        layers.append(inner)
    functions = [layer for layer in layers if isinstance(layer, types.FunctionType)]
    if not functions:
        return Method()
    code = functions[-1].__code__
    # A plain wrapper passes on what it wraps, so the outermost that is not plain decides.
    special = inspect.CO_COROUTINE | inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
    kind = next(filter(None, (each.__code__.co_flags & special for each in functions)), 0)
    return Method(
        parameters=tuple(code.co_varnames[skip : code.co_argcount]),
        streams=kind not in (0, inspect.CO_COROUTINE),
        urgent=any(_URGENT in vars(each) for each in functions),
    )


def _inside(wrapper: Any) -> Any:
    if isinstance(wrapper, functools.partial | functools.partialmethod):
        return wrapper.func
    if isinstance(wrapper, types.MethodType):
        return wrapper.__func__
    return vars(wrapper).get("__wrapped__") if isinstance(wrapper, types.FunctionType) else None


def _is_method(member: object) -> bool:
    wrappers = (functools.partialmethod, functools.singledispatchmethod)
    return isinstance(member, wrappers) or (callable(member) and not isinstance(member, type))
