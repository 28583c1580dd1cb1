"""Sends a function as its code, and then its closure and the globals that it uses.

Functions in one pickle share their globals and cells as they did at home. cloudpickle's do not
share cells, and it searches all of `sys.modules` for each, which takes longer than several calls.
"""

import builtins
import contextlib
import dis
import functools
import importlib
import os
import sys
import types
from typing import Any, NamedTuple

from cloudpickle.cloudpickle import _should_pickle_by_reference as is_importable

from actorlite._serialize.by_value import annotations, main_module
from actorlite._serialize.by_value.annotations import NewPickler

_OF_A_MODULE = "__name__", "__package__", "__path__", "__file__"
_ATTRIBUTES = "__name__", "__qualname__", "__module__", "__doc__", "__defaults__", "__kwdefaults__"
_GLOBAL_USES = frozenset({"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL"})
_CLASS_BODY_USES = frozenset({"LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"})

_of_child: dict[bytes, dict[str, Any]] = {}


class _Names(NamedTuple):
    globals: tuple[str, ...]
    attributes: frozenset[str]


class _Namespace:
    """Stands for the globals of a module in the reader's process."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __reduce__(self) -> tuple[Any, ...]:
        return _namespace_of, (self._module,)


class _Cell:
    """Stands for an empty cell. It keeps the real one, so that the id of that is not reused."""

    def __init__(self, real: types.CellType) -> None:
        self._real = real

    def __reduce__(self) -> tuple[Any, ...]:
        return _empty_cell, ()


class _ChildsNamespace:
    """Stands for a child process's one copy of some globals, which all of its tasks share."""

    def __init__(self, real: dict[str, Any]) -> None:
        self._token = real.setdefault("__token__", os.urandom(16))

    def __reduce__(self) -> tuple[Any, ...]:
        return _childs_namespace, (self._token,)


def reduce(
    function: types.FunctionType, shared: dict[int, Any], for_child: bool, pickler: NewPickler
) -> tuple[Any, ...]:
    """Reduce a function. `shared` has this pickle's stand-ins, by the id of what they stand for."""
    code, real = function.__code__, function.__globals__
    used = {name: real[name] for name in names_in(code).globals if name in real}
    annotated = annotations.of(function)
    is_scripts = real.get("__name__") == "__main__"
    is_global = is_scripts and function.__qualname__.isidentifier()
    names = annotations.names_in(annotated, real, pickler) if is_global else None
    if is_scripts and for_child:
        namespace = shared.setdefault(id(real), _ChildsNamespace(real))
    elif function.__module__ == "__main__" and not is_scripts and _is_library(real):
        # A library's decorator has made it, and must go on using that library's own globals.
        namespace, used = _Namespace(real["__name__"]), {}
    else:
        namespace = shared.setdefault(id(real), {n: real[n] for n in _OF_A_MODULE if n in real})
    closure = function.__closure__ or ()
    cells = tuple(shared.setdefault(id(cell), _Cell(cell)) for cell in closure)
    contents = {}
    for position, cell in enumerate(closure):
        with contextlib.suppress(ValueError):  # it is empty
            contents[position] = cell.cell_contents
    attributes = {name: getattr(function, name) for name in _ATTRIBUTES}
    attributes["__annotations__"] = annotated
    submodules = _submodules([*used.values(), *contents.values()], names_in(code).attributes)
    state = used, names, contents, attributes, vars(function), submodules
    return _make, (code, namespace, cells), state, None, None, _fill


@functools.lru_cache(4096)
def names_in(code: types.CodeType) -> _Names:
    """Return the names that some code uses, with those of the functions and classes in it."""
    found, assigned, attributes = list[str](), set[str](), set(code.co_names)
    for instruction in dis.get_instructions(code):
        operation, name = instruction.opname, instruction.argval
        if operation in _GLOBAL_USES or (operation in _CLASS_BODY_USES and name not in assigned):
            found.append(name)
        elif operation == "STORE_NAME":
            assigned.add(name)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            found += names_in(inner).globals
            attributes |= names_in(inner).attributes
    return _Names(tuple(dict.fromkeys(found)), frozenset(attributes))


def _is_library(namespace: dict[str, Any]) -> bool:
    module = sys.modules.get(namespace.get("__name__", ""))
    return type(module) is types.ModuleType and vars(module) is namespace and is_importable(module)


def _submodules(values: list[Any], attributes: frozenset[str]) -> list[str]:
    """Find the modules that code may reach as `package.name`, which the reader must import."""
    names = [each.__name__ for each in values if issubclass(type(each), types.ModuleType)]
    given = len(names)
    for package in names:  # which grows meanwhile
        names += [name for each in attributes if (name := f"{package}.{each}") in sys.modules]
    return names[given:]


# What the unpickler calls.


def _namespace_of(module: str) -> dict[str, Any]:
    return vars(importlib.import_module(module))


def _childs_namespace(token: bytes) -> dict[str, Any]:
    return _of_child.setdefault(token, {"__name__": "__main__"})


def _empty_cell() -> types.CellType:
    return types.CellType()


def _make(
    code: types.CodeType, namespace: dict[str, Any], cells: tuple[types.CellType, ...]
) -> types.FunctionType:
    namespace.setdefault("__builtins__", vars(builtins))
    return types.FunctionType(code, namespace, None, None, cells or None)


def _fill(function: Any, state: tuple[Any, ...]) -> None:
    used, names, contents, attributes, own, submodules = state
    for name in submodules:
        with contextlib.suppress(ImportError):  # the code may only seem to use it
            importlib.import_module(name)
    namespace = function.__globals__
    if names is not None:
        annotations.define(names, namespace)
    # In a child process, a pool's initializer may have set some already.
    namespace.update({name: value for name, value in used.items() if name not in namespace})
    for position, value in contents.items():
        function.__closure__[position].cell_contents = value
    for name, value in attributes.items():
        setattr(function, name, value)
    vars(function).update(own)
    main_module.bind(function)
