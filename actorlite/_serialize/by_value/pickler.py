"""Chooses what travels by value. cloudpickle supplies the rest, such as modules and properties."""

import copyreg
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

from actorlite._serialize.by_value import classes, functions, main_module, sentinels
from actorlite._serialize.by_value.skeletons import IMMUTABLE_TYPE

LRU_CACHE = type(functools.cache(len))

_SINGLE_DISPATCH = functools.singledispatch(len).__code__  # type: ignore[attr-defined]
_TYPE_ALIAS = getattr(typing, "TypeAliasType", None)
_METHODS = frozenset({types.MethodType, types.BuiltinMethodType})
_NAMED_TYPES = frozenset({typing.NewType, typing.ParamSpec, typing.TypeVarTuple, _TYPE_ALIAS})


class CodePickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: Any, for_child: bool = False) -> None:
        super().__init__(file, 5)
        self.for_child = for_child  # of multiprocessing
        self.shared: dict[int, Any] = {}  # it is empty until a function has gone by value

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if issubclass(kind, type):
            if obj.__flags__ & IMMUTABLE_TYPE:  # so it is not written in Python
                return super().reducer_override(obj)
            return NotImplemented if is_importable(obj) else classes.reduce_class(obj, CodePickler)
        if kind is types.FunctionType:
            return NotImplemented if is_importable(obj) else self._reduce_function(obj)
        if kind in _METHODS and (module := _module_that_draws(obj)):
            return getattr, (module, obj.__name__)
        if reduce := _REDUCERS.get(kind):
            return reduce(obj)
        if kind is object or kind in sentinels.KINDS:
            return sentinels.reduce(obj, search=bool(self.shared))
        if issubclass(kind, enum.Enum):
            return NotImplemented if is_importable(kind) else classes.reduce_member(obj)
        if issubclass(kind, property) and kind is not property:  # as abstract and cached ones are
            return _property, (kind, obj.fget, obj.fset, obj.fdel), object.__getstate__(obj)
        # Some modules, such as torch.backends.cudnn, have a class of their own.
        is_odd_module = kind is not types.ModuleType and issubclass(kind, types.ModuleType)
        if is_odd_module and sys.modules.get(name := obj.__name__) is obj:
            return importlib.import_module, (name,)
        if kind.__module__ == "__main__" and kind not in copyreg.dispatch_table:
            reduced = obj.__reduce_ex__(5)
            return sentinels.reduce_global(obj, reduced) if isinstance(reduced, str) else reduced
        return NotImplemented

    def _reduce_function(self, function: Any) -> tuple[Any, ...]:
        if function.__code__ is _SINGLE_DISPATCH:
            arguments, registry = (function.__wrapped__,), dict(function.registry)
            return functools.singledispatch, arguments, registry, None, None, _register
        return functions.reduce(function, self.shared, self.for_child, CodePickler)


def _module_that_draws(method: Any) -> types.ModuleType | None:
    """A function such as `randint` is bound to a hidden generator, whose state must not travel."""
    for module in map(sys.modules.get, ("random", "numpy.random")):
        if module is not None and vars(module).get(getattr(method, "__name__", "")) is method:
            return module
    return None


def _is_local(obj: Any) -> bool:
    return bool(obj.__module__ == "__main__" or "<locals>" in getattr(obj, "__qualname__", ""))


def _reduce_cache(cached: Any) -> Any:
    if not _is_local(cached):
        return NotImplemented
    own = {name: value for name, value in vars(cached).items() if name != "cache_parameters"}
    return _cached, (cached.__wrapped__, cached.cache_parameters()), own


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


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    main_module.bind(cached := functools.lru_cache(**parameters)(function))
    return cached


def _register(dispatcher: Any, registry: dict[type, Any]) -> None:
    for kind, implementation in registry.items():
        dispatcher.register(kind, implementation)
    if isinstance(dispatcher, types.FunctionType):
        main_module.bind(dispatcher)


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
