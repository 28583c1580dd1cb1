"""Sends by value the classes and functions that their reader cannot import.

cloudpickle does that work. This fills the gaps that scripts and notebooks run into.
"""

import enum
import functools
import importlib
import marshal
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

_LRU_CACHE = type(functools.cache(len))
_Fill = tuple[Callable[[Any, Any], object], Any]  # cloudpickle's state setter, and the state

_defined_here = weakref.WeakSet[type]()
_arrived = weakref.WeakSet[type]()
_script: dict[str, Any] = {}  # in a worker, the namespace of __main__


def adopt_main() -> None:
    """Put what comes from the script in our own __main__, where pickle and torch.save look."""
    global _script
    _script = vars(sys.modules["__main__"])


def reduce(obj: Any, cloudpickle: Callable[[Any], Any]) -> Any:
    kind = type(obj)
    if kind is types.CodeType:
        return marshal.loads, (marshal.dumps(obj),)  # cloudpickle drops the file's name
    if kind is functools.cached_property:
        return kind, (obj.func,), {"attrname": obj.attrname}
    if kind is functools.singledispatchmethod:
        return _dispatcher, (obj.func, dict(obj.dispatcher.registry))
    if kind is _LRU_CACHE and _is_local(obj):
        return _cached, (obj.__wrapped__, obj.cache_parameters())
    is_odd_module = kind is not types.ModuleType and issubclass(kind, types.ModuleType)
    if is_odd_module and sys.modules.get(name := obj.__name__) is obj:  # as torch.backends.cudnn
        return importlib.import_module, (name,)
    reduced = cloudpickle(obj)
    if reduced is NotImplemented or len(reduced) < 6:
        return reduced
    is_class = issubclass(kind, type)
    if is_class and obj not in _arrived:
        _defined_here.add(obj)
    complete = _complete_class if is_class else _complete_function
    return *reduced[:2], (reduced[5], reduced[2]), None, None, complete


def _is_local(obj: Any) -> bool:
    return bool(obj.__module__ == "__main__" or "<locals>" in getattr(obj, "__qualname__", ""))


def _cached(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _dispatcher(function: Callable[..., Any], registry: dict[type, Any]) -> Any:
    method = functools.singledispatchmethod(function)
    for kind, implementation in registry.items():
        method.register(kind, implementation)
    return method


def _complete_function(function: types.FunctionType, fill: _Fill) -> None:
    fill[0](function, fill[1])
    _name_in_main(function)


def _complete_class(cls: type, fill: _Fill) -> None:
    """Fill in a class when it first arrives. After that, only its data attributes are updated.

    cloudpickle fills it in at every arrival. That would swap an actor's methods for copies with
    other globals, and do the same to the user's own class when an instance came home.
    """
    if cls in _defined_here:
        return
    if cls not in _arrived:
        fill[0](cls, fill[1])
        _arrived.add(cls)
        _name_in_main(cls)
    elif not issubclass(cls, enum.Enum):
        for name, value in fill[1][0].items():
            if not name.startswith("_") and not hasattr(value, "__get__"):
                setattr(cls, name, value)


def _name_in_main(obj: type | types.FunctionType) -> None:
    if _script and obj.__module__ == "__main__" and obj.__qualname__.isidentifier():
        _script[obj.__qualname__] = obj
