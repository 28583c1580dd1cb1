"""Chooses what travels by value. cloudpickle sends functions, and this fills the gaps in that."""

import enum
import functools
import importlib
import marshal
import sys
import types
import typing
from collections.abc import Callable
from typing import Any

from cloudpickle import cloudpickle
from cloudpickle.cloudpickle import _should_pickle_by_reference as is_importable

from actorlite._serialize.by_value import classes, main_module, sentinels
from actorlite._serialize.by_value.skeletons import IMMUTABLE_TYPE

LRU_CACHE = type(functools.cache(len))

_SINGLE_DISPATCH = functools.singledispatch(len).__code__  # type: ignore[attr-defined]
_TYPE_ALIAS = getattr(typing, "TypeAliasType", None)
_NAMED_TYPES = frozenset({typing.NewType, typing.ParamSpec, typing.TypeVarTuple, _TYPE_ALIAS})
_Fill = tuple[Callable[[Any, Any], object], Any]  # cloudpickle's state setter, and the state


class Globals:
    """Stands for the namespace of a module in the reader's process."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __reduce__(self) -> tuple[Any, ...]:
        return _namespace_of, (self._module,)


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    globals_ref: dict[int, Any]  # cloudpickle's. It is empty until a function has gone by value.

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if issubclass(kind, type):
            if obj.__flags__ & IMMUTABLE_TYPE:  # so it is not written in Python
                return super().reducer_override(obj)
            return NotImplemented if is_importable(obj) else classes.reduce_class(obj)
        if kind is types.FunctionType:
            return NotImplemented if is_importable(obj) else self._reduce_function(obj)
        if reduce := _REDUCERS.get(kind):
            return reduce(obj)
        if kind is object or kind in sentinels.KINDS:
            return sentinels.reduce(obj, search=bool(self.globals_ref))
        if issubclass(kind, enum.Enum):
            return NotImplemented if is_importable(kind) else classes.reduce_member(obj)
        if issubclass(kind, property) and kind is not property:  # as abstract and cached ones are
            return _property, (kind, obj.fget, obj.fset, obj.fdel), getattr(obj, "__dict__", None)
        is_odd_module = kind is not types.ModuleType and issubclass(kind, types.ModuleType)
        if (
            is_odd_module and sys.modules.get(name := obj.__name__) is obj
        ):  # as torch.backends.cudnn
            return importlib.import_module, (name,)
        return NotImplemented

    def _reduce_function(self, function: Any) -> tuple[Any, ...]:
        if function.__code__ is _SINGLE_DISPATCH:
            arguments, registry = (function.__wrapped__,), dict(function.registry)
            return functools.singledispatch, arguments, registry, None, None, _register
        make, (code, namespace, *rest), state, _, _, fill = super().reducer_override(function)
        home = function.__globals__.get("__name__")
        is_wrapper = function.__module__ == "__main__" and home != "__main__"
        module = sys.modules.get(home) if is_wrapper else None
        if module and vars(module) is function.__globals__ and is_importable(module):
            # A library's decorator has made it, and must go on using that library's own globals.
            namespace, state[1]["__globals__"] = Globals(home), {}
        return make, (code, namespace, *rest), (fill, state), None, None, _fill_function


def _is_local(obj: Any) -> bool:
    return bool(obj.__module__ == "__main__" or "<locals>" in getattr(obj, "__qualname__", ""))


def _reduce_cache(cached: Any) -> Any:
    if not _is_local(cached):
        return NotImplemented
    return _cached, (cached.__wrapped__, cached.cache_parameters())


def _reduce_named_type(named: Any) -> Any:
    """Reduce a `NewType` or the like, which pickle would look for in the reader's __main__."""
    if cloudpickle._lookup_module_and_qualname(named):
        return NotImplemented
    kind, name = type(named), named.__name__
    if kind is not _TYPE_ALIAS:
        arguments = [named.__supertype__] if kind is typing.NewType else []
        return _named_type, (cloudpickle._get_or_create_tracker_id(named), kind, name, *arguments)
    if named.__type_params__:
        return functools.partial(kind, type_params=named.__type_params__), (name, named.__value__)
    box: list[Any] = []  # filled afterwards, as the value may refer to the alias
    return _alias, (name, box), (box, named.__value__), None, None, _fill_alias


_REDUCERS: dict[Any, Callable[[Any], Any]] = {
    types.CodeType: lambda code: (marshal.loads, (marshal.dumps(code),)),  # with the file's name
    functools.cached_property: lambda it: (type(it), (it.func,), {"attrname": it.attrname}),
    functools.singledispatchmethod: lambda it: (
        type(it), (it.func,), dict(it.dispatcher.registry), None, None, _register,
    ),
    functools.partialmethod: lambda it: (type(it), (it.func,), vars(it)),
    LRU_CACHE: _reduce_cache,
    **dict.fromkeys(_NAMED_TYPES, _reduce_named_type),
}  # fmt: skip


# What the unpickler calls.


def _namespace_of(module: str) -> dict[str, Any]:
    return vars(importlib.import_module(module))


def _fill_function(function: types.FunctionType, fill: _Fill) -> None:
    fill[0](function, fill[1])
    main_module.bind(function)


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    main_module.bind(cached := functools.lru_cache(**parameters)(function))
    return cached


def _register(dispatcher: Any, registry: dict[type, Any]) -> None:
    for kind, implementation in registry.items():
        dispatcher.register(kind, implementation)


def _property(kind: type[property], *accessors: Any) -> property:
    made = property.__new__(kind)
    property.__init__(made, *accessors)
    return made


def _alias(name: str, box: list[Any]) -> Any:
    exec(f"type {name} = _box[0]", namespace := {"_box": box, "__name__": "__main__"})
    return namespace[name]


def _fill_alias(alias: Any, state: tuple[list[Any], Any]) -> None:
    state[0].append(state[1])


def _named_type(id: str, kind: Any, *arguments: Any) -> Any:
    named = kind(*arguments)
    named.__module__ = "__main__"
    return cloudpickle._lookup_class_or_track(id, named)
