"""Pickles a task's function, and numbers it so that each worker is sent it only once.

A function carries the values that its globals and its closure have at each `submit`. So it is
pickled again every time, unless those are all immutable and still the same objects.
"""

import contextlib
import inspect
import itertools
import operator
import types
import weakref
from collections.abc import Callable
from typing import Any

import msgspec
from cloudpickle.cloudpickle import _should_pickle_by_reference as is_importable

from actorlite._calls import methods
from actorlite._calls.submit import Signature
from actorlite._core.text import printable
from actorlite._data.objects import Objects
from actorlite._rpc.messages import Define, Target
from actorlite._serialize.by_value import functions

_IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes, types.ModuleType})
_MOST_KEPT, _LARGEST_KEPT = 256, 256 << 10  # pickles, that the next may turn out to equal


class Function(msgspec.Struct, eq=False):
    define: Define
    signature: Signature


class Watch:
    """Tells whether a function would still have the same pickle."""

    def __init__(self, by_value: list[types.FunctionType]) -> None:
        self._functions = [(weakref.ref(fn), _globals_of(fn)) for fn in by_value]
        self._parts = self._look()

    @classmethod
    def of(cls, fn: Any) -> "Watch | None":
        """Return None if the function uses something mutable, so that only pickling it can tell."""
        by_value = _constant_functions(fn) if type(fn) is types.FunctionType else None
        return None if by_value is None else cls(by_value)

    def is_unchanged(self) -> bool:
        now, was = self._look(), self._parts
        return len(now) == len(was) and all(map(operator.is_, now, was))

    def _look(self) -> list[Any]:
        parts = []
        for each, names in self._functions:
            if (fn := each()) is not None:
                parts += _parts(fn, names)
        return parts


def _apply(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return fn(*args, **kwargs)


_next_id = itertools.count(1).__next__
_by_pickle: dict[tuple[bytes, bool], Function] = {}  # threads share these by single operations
_constant = weakref.WeakKeyDictionary[Any, tuple[Function, Watch]]()


def prepare(objects: Objects, fn: Any) -> tuple[Function, tuple[Any, ...]]:
    """Return what a worker is to call, and any arguments that go before the user's."""
    known = _constant.get(fn) if type(fn) is types.FunctionType else None
    if known is not None and known[1].is_unchanged():
        return known[0], ()
    name = printable(getattr(fn, "__name__", None) or type(fn).__name__)
    packed = objects.pack(fn, lambda: (f"submit {name}()", [(name, fn)]))
    if packed.refs or packed.stored:  # which only an argument can keep alive
        return _function(fn, name, objects.pack(_apply, lambda: ("", [])).pickle, True, 1), (fn,)
    watch = Watch.of(fn)
    if (function := _by_pickle.get(key := (packed.pickle, watch is not None))) is None:
        function = _function(fn, name, *key)
        if len(_by_pickle) >= _MOST_KEPT:
            _by_pickle.clear()
        if len(packed.pickle) <= _LARGEST_KEPT:
            _by_pickle[key] = function
    if watch is not None:
        if len(_constant) >= _MOST_KEPT:  # one that calls itself keeps its own entry alive
            _constant.clear()
        _constant[fn] = function, watch
    return function, ()


def _function(fn: Any, name: str, pickle: bytes, is_constant: bool, leading: int = 0) -> Function:
    method = methods.describe(fn, skip=inspect.ismethod(fn))
    parameters = (*[name] * leading, *method.parameters)
    define = Define(_next_id(), pickle, inspect.iscoroutinefunction(fn), is_constant)
    return Function(define, Signature(Target.METHOD, name, name, parameters, method.streams))


def _globals_of(fn: types.FunctionType) -> tuple[str, ...]:
    return functions.names_in(fn.__code__).globals


def _parts(fn: types.FunctionType, names: tuple[str, ...]) -> list[Any]:
    """List the objects that a function's pickle is made from."""
    parts = [fn.__code__, fn.__defaults__, *map(fn.__globals__.get, names), *fn.__dict__.values()]
    if fn.__kwdefaults__:
        parts += fn.__kwdefaults__.values()
    for cell in fn.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is empty
            parts.append(cell.cell_contents)
    return parts


def _constant_functions(fn: types.FunctionType) -> list[types.FunctionType] | None:
    """Return the functions that travel by value with this one, unless any uses mutable data."""
    found: dict[types.FunctionType, None] = {}
    left: list[Any] = [fn]
    while left:
        each = left.pop()
        if (kind := type(each)) in (tuple, frozenset):
            left += each
        elif kind is types.FunctionType and not is_importable(each):
            left += [] if each in found else _parts(each, _globals_of(each))[1:]
            found[each] = None
        elif not (kind in _IMMUTABLE or _goes_by_name(each)):
            return None
    return list(found)


def _goes_by_name(value: Any) -> bool:
    if type(value) is types.BuiltinFunctionType:
        return value.__self__ is None or type(value.__self__) is types.ModuleType
    return isinstance(value, type | types.FunctionType) and bool(is_importable(value))
