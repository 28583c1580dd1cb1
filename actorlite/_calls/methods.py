"""Finds a class's methods, and what a caller needs to know of each."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from actorlite._rpc.messages import Method

F = TypeVar("F", bound=Callable[..., Any])

_URGENT = "_actorlite_urgent"
_DEEPEST = 100  # wrappers around one method
_TORCH_MODULE = "torch.nn.modules.module"  # whose __getattr__ gives only what `_attributes` finds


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
            elif _may_give_a_method(member):
                methods[name] = msgspec.structs.replace(describe(member, skip=1), is_certain=False)
            else:
                methods.pop(name, None)
    for name, member in _attributes(instance).items():
        if _is_method(member) and isinstance(name, str):
            methods[name] = describe(member, skip=not isinstance(member, types.FunctionType))
        elif isinstance(member, type) and isinstance(name, str):
            methods[name] = Method(is_certain=False)
    return {name: method for name, method in methods.items() if name.isprintable()}


def has_getattr(cls: type) -> bool:
    """Return whether instances may have methods that `methods_of` cannot find."""
    return any(
        "__getattr__" in vars(base) or inspect.isfunction(vars(base).get("__getattribute__"))
        for base in cls.__mro__
        if base.__module__ != _TORCH_MODULE
    )


def _attributes(instance: object) -> dict[Any, Any]:
    """Return what is in an instance's dictionary and slots, and a torch module's submodules."""
    found: dict[Any, Any] = {}
    for base in type(instance).__mro__:
        for name, slot in vars(base).items():
            if isinstance(slot, types.MemberDescriptorType):
                with contextlib.suppress(AttributeError):
                    found[name] = slot.__get__(instance)
    with contextlib.suppress(AttributeError):
        found |= object.__getattribute__(instance, "__dict__")
    if any(base.__module__ == _TORCH_MODULE for base in type(instance).__mro__):
        found |= found.get("_modules", {})
    return found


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
    if isinstance(wrapper, types.FunctionType):
        return vars(wrapper).get("__wrapped__")
    if isinstance(wrapper, type):
        return None
    # It is a decorator that is written as a class, or some other callable object.
    inner = inspect.getattr_static(wrapper, "__wrapped__", None)
    call = inspect.getattr_static(type(wrapper), "__call__", None)
    return call if inner is None and isinstance(call, types.FunctionType) else inner


def _is_method(member: object) -> bool:
    wrappers = (functools.partialmethod, functools.singledispatchmethod)
    if isinstance(member, type) or hasattr(type(member), "_actorlite"):  # a handle or a group
        return False
    return isinstance(member, wrappers) or callable(member)


def _may_give_a_method(member: object) -> bool:
    """Return whether it is a class, or a descriptor such as a property."""
    is_slot = isinstance(member, types.MemberDescriptorType | types.GetSetDescriptorType)
    return isinstance(member, type) or (hasattr(type(member), "__get__") and not is_slot)
