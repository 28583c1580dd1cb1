"""Sends a class as its skeleton and then its attributes, so that these can refer to the class.

A process makes each class once. When it arrives again only its public data attributes change, and
in the process that defined it nothing does. Anything more would swap an actor's methods for copies
with other globals. A task worker wants just that, as each task is to have its submitter's globals.
"""

import abc
import enum
import operator
import sys
import types
import weakref
from typing import Any

from cloudpickle import cloudpickle

from actorlite._serialize.by_value import annotations, main_module, sentinels, skeletons
from actorlite._serialize.by_value.annotations import Names, NewPickler
from actorlite._serialize.by_value.skeletons import Skeleton

_FOR_INSTANCES = frozenset(
    {"__new__", "__setstate__", "__hash__", "__eq__", "__dataclass_fields__"}
)
_IN_THE_SKELETON = frozenset({
    "__dict__", "__weakref__", "__slots__", "__module__", "__orig_bases__", "__slotnames__",
    "__class__", "_abc_impl", "__annotate_func__", "__annotations_cache__",
})  # fmt: skip
_METHODS = types.FunctionType, staticmethod, classmethod, property
_SLOTS = types.MemberDescriptorType, types.GetSetDescriptorType

_unfinished = weakref.WeakSet[type]()
_data_names = weakref.WeakKeyDictionary[type, set[str]]()  # as of each foreign class's last arrival


class _Step:
    """Has a function called at its place in a pickle, before anything later has been rebuilt."""

    def __init__(self, *call: Any) -> None:
        self._call = call

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call[0], self._call[1:]


def reduce_class(cls: type, pickler: NewPickler) -> tuple[Any, ...]:
    generic = vars(cls).get("__pydantic_generic_metadata__")
    if generic and generic["origin"]:  # pydantic has its own record of each `Model[int]`
        return operator.getitem, (generic["origin"], generic["args"])
    attributes = _attributes(cls)
    public = [name for name in attributes if not name.startswith("_")]
    data = [name for name in public if not hasattr(type(attributes[name]), "__get__")]
    data = [name for name in data if name not in vars(cls).get("_member_map_", ())]
    for value in attributes.values():
        if type(value) is object:
            sentinels.track(value)
    steps = [_Step(_set_attributes, cls, each, data) for each in _stages(cls, attributes) if each]
    if issubclass(cls, enum.Enum):
        steps[1:1] = [_Step(_fill_member, each, vars(each)) for each in skeletons.members(cls)]
    virtual = abc._get_dump(cls)[0] if isinstance(cls, abc.ABCMeta) else ()  # type: ignore[attr-defined]
    names = annotations.names_in(annotations.of(cls), vars(sys.modules["__main__"]), pickler)
    state = steps, public, data, [each() for each in virtual], names
    # cloudpickle's ids, so that a class is the same one if the user pickles it with that too.
    arguments = cloudpickle._get_or_create_tracker_id(cls), *skeletons.describe(cls)
    return _find_or_build, arguments, state, None, None, _finish


def reduce_member(member: enum.Enum) -> Any:
    """Reduce a member in a way that works before its class is whole."""
    cls = type(member)
    if cls._member_map_.get(member._name_) is member:
        return _member, (cls, member._name_)
    return _combination, (cls, member._value_, vars(member))


def _attributes(cls: type) -> dict[str, Any]:
    own = {
        name: value
        for name, value in list(vars(cls).items())
        if name not in _IN_THE_SKELETON
        and not name.startswith(("__struct_", "__msgspec_"))
        and not (type(value) in _SLOTS and value.__objclass__ is cls and value.__name__ == name)
        and type(value).__name__ != "CField"  # ctypes makes them from `_fields_`
    }
    return own | ({"__annotations__": given} if (given := annotations.of(cls)) else {})


def _stages(cls: type, attributes: dict[str, Any]) -> list[dict[str, Any]]:
    """Divide the attributes into groups, each of which is set before the next is rebuilt.

    A method's globals, or an attribute, may hold an instance of the class itself. That is rebuilt
    before the class is whole, so what it needs comes first. A singleton's `__new__` comes last.
    """
    first, special, methods, last = (dict[str, Any]() for _ in range(4))
    data = []
    for name, value in attributes.items():
        if name == "__new__" and not _takes_arguments(cls):
            last[name] = value
        elif name in _FOR_INSTANCES or skeletons.is_constant(value):
            first[name] = value
        elif name.startswith("__"):
            special[name] = value
        elif hasattr(type(value), "__get__"):
            methods[name] = value
        else:
            data.append({name: value})
    return [first, special, methods, *data, last]


def _takes_arguments(cls: type) -> bool:
    return hasattr(cls, "__getnewargs__") or hasattr(cls, "__getnewargs_ex__")


# What the unpickler calls.

renews_methods = False  # is set in a task worker


def _find_or_build(id: str, *skeleton: Any) -> type:
    cls: type | None = cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.get(id)
    if cls is None:
        _unfinished.add(new := skeletons.build(Skeleton(*skeleton)))
        cls = cloudpickle._lookup_class_or_track(id, new)
    return cls


def _set_attributes(cls: type, attributes: dict[str, Any], data: list[str]) -> None:
    if cls not in _unfinished:
        is_foreign = cls in _data_names
        if renews_methods:
            methods = (name for name, value in attributes.items() if type(value) in _METHODS)
            data = [*data, *(name for name in methods if name != "__new__")]
        attributes = {name: attributes[name] for name in data if is_foreign and name in attributes}
    assign = skeletons.native(type(cls), "__setattr__")
    for name, value in attributes.items():
        assign(cls, name, value)


def _finish(cls: Any, state: tuple[object, list[str], list[str], list[type | None], Names]) -> None:
    _, public, data, virtual, names = state
    delete, assign = (skeletons.native(type(cls), each) for each in ("__delattr__", "__setattr__"))
    if cls in _unfinished:
        for name, value in [(name, vars(cls)[name]) for name in public if name in vars(cls)]:
            delete(cls, name), assign(cls, name, value)  # to put them back in their order
        for subclass in filter(None, virtual):
            abc.ABCMeta.register(cls, subclass)
        main_module.bind(cls)
        annotations.define(names, main_module.namespace or {})
    elif cls not in _data_names:
        return
    for name in _data_names.get(cls, set()).difference(data) & vars(cls).keys():
        delete(cls, name)
    _data_names[cls] = set(data)
    _unfinished.discard(cls)


def _member(cls: type[enum.Enum], name: str) -> enum.Enum:
    return cls._member_map_[name]


def _fill_member(member: enum.Enum, attributes: dict[str, Any]) -> None:
    if type(member) in _unfinished:
        vars(member).update(attributes)


def _combination(cls: Any, value: Any, attributes: dict[str, Any]) -> Any:
    """Rebuild a value that has no name of its own, such as two flags together."""
    if cls not in _unfinished:
        return cls(value)
    base = cls._member_type_
    member = object.__new__(cls) if base is object else base.__new__(cls, value)
    vars(member).update(attributes)
    return member
