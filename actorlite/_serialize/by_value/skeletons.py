"""Makes the empty class that the attributes of a class from another process are then set on.

A class statement runs *hooks*: the metaclass, and the bases' `__init_subclass__`. They cannot be
given the statement's body again, since the methods in it may refer to the class. So:

1. The hooks of the script and of `abc`, `enum` and `typing` are not run again. What they did is in
   the attributes and the globals that travel. They do run if a library's are mixed with them.
2. A library's hooks are run, since they may keep a registry or a C layout in this process. They get
   the class's constants and keywords. If they refuse that, the class is made without them.
3. What cannot be added to a class later is in its skeleton: slots, a Struct's fields, and an enum's
   members.
"""

import abc
import ast
import contextlib
import enum
import inspect
import sys
import types
import weakref
from typing import Any, NamedTuple

import msgspec
from cloudpickle.cloudpickle import _should_pickle_by_reference as is_importable

from actorlite._serialize.by_value import annotations

IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE

_NO_EFFECTS = frozenset({"builtins", "abc", "enum", "typing", "typing_extensions"})
_CONSTANTS = frozenset({type(None), bool, int, float, str, bytes})
_FILLED_LATER = list, dict, set  # by __init__, and not by __new__
_FROM_THE_START = "__module__", "__slots__", "__orig_bases__", "__dict__", "__class__"

_keywords = weakref.WeakKeyDictionary[type, dict[str, Any]]()


class Skeleton(NamedTuple):
    metaclass: Any  # `type` if it is inherited, since one such as ctypes' has no name to go by
    name: str
    bases: tuple[type, ...]
    namespace: dict[str, Any]
    keywords: dict[str, Any] | None  # None if no hook is to be run
    constants: dict[str, Any]  # for the hooks to see
    fields: dict[str, dict[str, Any]]  # of a Struct: the arguments of each `msgspec.field`
    members: dict[str, tuple[Any, ...]]  # of an enum: how to make each one's object


def describe(cls: type) -> Skeleton:
    own = vars(cls)
    namespace = {name: own[name] for name in _FROM_THE_START if name in own}
    if not isinstance(namespace.get("__dict__"), property):
        namespace.pop("__dict__", None)
    namespace["__qualname__"] = cls.__qualname__
    metaclass = type if type(cls) is type(cls.__base__) else type(cls)
    head = metaclass, cls.__name__, cls.__bases__, namespace
    if issubclass(cls, msgspec.Struct):
        namespace.pop("__slots__", None)
        if "__post_init__" in own:
            namespace["__post_init__"] = _post_init
        return Skeleton(*head, _struct_options(cls), {}, _struct_fields(cls), {})
    if issubclass(cls, enum.Enum):
        return Skeleton(*head, None, {}, {}, {each._name_: _mixin(each) for each in members(cls)})
    if not (hooks := _library_hooks(cls)):
        return Skeleton(*head, None, {}, {}, {})
    if cls not in _keywords:
        _keywords[cls] = _read_keywords(cls) if any(map(_takes_keywords, hooks)) else {}
    constants = {name: value for name, value in own.items() if name[:1] != "_"}
    constants = {name: value for name, value in constants.items() if is_constant(value)}
    return Skeleton(*head, _keywords[cls], constants, {}, {})


def build(skeleton: Skeleton) -> type:
    metaclass, name, bases, namespace, given, constants, fields, _ = skeleton
    keywords = given or {}
    metaclass = max(metaclass, *map(type, bases), key=lambda kind: len(kind.__mro__))
    namespace = {sys.intern(key): value for key, value in namespace.items()}
    if issubclass(metaclass, type(msgspec.Struct)):
        namespace |= {name: msgspec.field(**arguments) for name, arguments in fields.items()}
        namespace["__annotations__"] = dict.fromkeys(fields, Any)
        struct: type = type(msgspec.Struct).__new__(metaclass, name, bases, namespace, **keywords)
        return struct
    for body in [] if given is None else [namespace | constants, namespace]:
        with contextlib.suppress(Exception):
            prepared = metaclass.__prepare__(name, bases, **keywords)
            prepared.update(body)
            cls: type = metaclass(name, bases, prepared, **keywords)
            _keywords[cls] = keywords
            return cls
    cls = _without_hooks(metaclass, name, bases, namespace)
    if issubclass(cls, enum.Enum):
        made = {name: _make_member(cls, name, *how) for name, how in skeleton.members.items()}
        type.__setattr__(cls, "_member_map_", made)
    return cls


def members(cls: type[enum.Enum]) -> list[enum.Enum]:
    """Return an enum's members without their aliases. Iteration would skip some of a flag's."""
    return [each for name, each in cls._member_map_.items() if name == each._name_]


def is_constant(value: object) -> bool:
    return type(value) in _CONSTANTS or (type(value) is tuple and all(map(is_constant, value)))


def native(kind: type, name: str) -> Any:
    """Return the first implementation of a special method that is not written in Python."""
    found = (vars(base).get(name) for base in kind.__mro__)
    return next(each for each in found if isinstance(each, _NATIVE))


_NATIVE = types.WrapperDescriptorType, types.BuiltinFunctionType


# Hooks


class _Catcher:
    """Takes a new class from `type`, which tells it of that just before `__init_subclass__`."""

    cls: type | None = None

    def __set_name__(self, owner: type, name: str) -> None:
        self.cls = owner
        raise RuntimeError


def _without_hooks(
    metaclass: type[type], name: str, bases: tuple[type, ...], namespace: dict[str, Any]
) -> type:
    catcher = _Catcher()
    try:
        type.__new__(metaclass, name, bases, {**namespace, "_catcher": catcher})
    except RuntimeError:
        if catcher.cls is None:
            raise
    assert catcher.cls is not None
    type.__delattr__(catcher.cls, "_catcher")
    if isinstance(catcher.cls, abc.ABCMeta):
        abc._abc_init(catcher.cls)  # type: ignore[attr-defined]
    return catcher.cls


def _library_hooks(cls: type) -> list[Any]:
    places = [(base, "__init_subclass__") for base in cls.__mro__[1:]]
    places += [
        (meta, name) for meta in inspect.getmro(type(cls)) for name in ("__new__", "__init__")
    ]
    return [
        getattr(owner, name)
        for owner, name in places
        if name in vars(owner) and owner.__module__ not in _NO_EFFECTS
        if owner.__flags__ & IMMUTABLE_TYPE or is_importable(owner)
    ]


def _takes_keywords(hook: Any) -> bool:
    code = getattr(hook, "__code__", None)
    positional = 1 if inspect.ismethod(hook) else 4  # the class; or its name, bases and body too
    return code is not None and bool(
        code.co_argcount + code.co_kwonlyargcount > positional
        or code.co_flags & inspect.CO_VARKEYWORDS
    )


def _read_keywords(cls: type) -> dict[str, Any]:
    """Find a class statement's keywords in its source, since Python keeps no record of them."""
    found: dict[str, Any] = {}
    with contextlib.suppress(Exception):  # there is no source, or a keyword is an expression
        source = inspect.getsource(cls)
        tree = ast.parse(f"if 1:\n{source}" if source[0].isspace() else source)
        statement = next(node for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
        for keyword in statement.keywords:
            if keyword.arg not in (None, "metaclass"):
                found[str(keyword.arg)] = _evaluate(keyword.value, sys.modules[cls.__module__])
    return found


def _evaluate(node: ast.expr, module: types.ModuleType) -> Any:
    if isinstance(node, ast.Attribute):
        return getattr(_evaluate(node.value, module), node.attr)
    return getattr(module, node.id) if isinstance(node, ast.Name) else ast.literal_eval(node)


# Structs


def _struct_options(cls: type[msgspec.Struct]) -> dict[str, Any]:
    config = cls.__struct_config__
    options = {name: getattr(config, name) for name in dir(config) if name[0] != "_"}
    return options | {"kw_only": any(name not in cls.__match_args__ for name in _own_fields(cls))}


def _struct_fields(cls: Any) -> dict[str, dict[str, Any]]:
    names = cls.__struct_fields__
    encoded = dict(zip(names, cls.__struct_encode_fields__, strict=True))
    defaults = dict(zip(reversed(names), reversed(cls.__struct_defaults__), strict=False))
    fields = {name: {"name": encoded[name]} for name in _own_fields(cls)}
    for name, arguments in fields.items():
        default = defaults.get(name, msgspec.NODEFAULT)
        if isinstance(default, msgspec._core.Factory):
            arguments["default_factory"] = default.factory
        elif default is not msgspec.NODEFAULT:
            arguments["default"] = default
    return fields


def _own_fields(cls: type[msgspec.Struct]) -> list[str]:
    own = annotations.of(cls)
    return [name for name in cls.__struct_fields__ if name in own]


def _post_init(struct: Any) -> None:
    """Stand in for the real method, as msgspec looks that up only when it makes the class."""
    struct.__post_init__()


# Enums


def _mixin(member: enum.Enum) -> tuple[Any, ...]:
    """Return the built-in type that a member is an instance of, and the arguments to make it."""
    base: Any = native(type(member), "__new__").__self__
    if base is object:
        return base, ()
    if base in _FILLED_LATER:
        return base, (base(member),)
    if hasattr(base, "__getnewargs__"):
        return base, base.__getnewargs__(member)
    return base, base.__reduce__(member)[1]


def _make_member(cls: type, name: str, base: Any, arguments: tuple[Any, ...]) -> Any:
    member = base.__new__(cls, *arguments)
    if base in _FILLED_LATER:
        base.__init__(member, *arguments)
    vars(member)["_name_"] = name  # which is its hash
    return member
