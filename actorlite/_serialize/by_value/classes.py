"""Sends a class as its skeleton and then its attributes, so that these can refer to the class.

A process makes each class once. When it arrives again only its public data attributes change, and
in the process that defined it nothing does. Anything more would swap an actor's methods for copies
with other globals.
"""

import abc
import enum
import types
import weakref
from typing import Any

from cloudpickle import cloudpickle

from actorlite._serialize.by_value import main_module, sentinels, skeletons
from actorlite._serialize.by_value.main_module import Names
from actorlite._serialize.by_value.skeletons import Skeleton

# A method's globals may hold an instance of its own class, which is then rebuilt before the class
# is whole. So what that needs is set first.
_FOR_INSTANCES = frozenset(
    {"__new__", "__setstate__", "__hash__", "__eq__", "__dataclass_fields__"}
)
_IN_THE_SKELETON = frozenset({
    "__dict__", "__weakref__", "__slots__", "__module__", "__orig_bases__", "__slotnames__",
    "_abc_impl", "__annotate_func__", "__annotations_cache__",
})  # fmt: skip
_SLOTS = types.MemberDescriptorType, types.GetSetDescriptorType

_unfinished = weakref.WeakSet[type]()
_data_names = weakref.WeakKeyDictionary[type, set[str]]()  # as of each foreign class's last arrival


class _Step:
    """Has a function called at its place in a pickle, before anything later has been rebuilt."""

    def __init__(self, *call: Any) -> None:
        self._call = call

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call[0], self._call[1:]


def reduce_class(cls: type) -> tuple[Any, ...]:
    stages: list[dict[str, Any]] = [{}, {}, {}, {}]
    data = []
    for name, value in _attributes(cls).items():
        is_method = hasattr(type(value), "__get__")
        if name in _FOR_INSTANCES or skeletons.is_constant(value):
            stages[0][name] = value
        else:
            stages[1 if name.startswith("__") else 2 if is_method else 3][name] = value
        if not (is_method or name.startswith("_") or name in getattr(cls, "_member_map_", ())):
            data.append(name)
        if type(value) is object:
            sentinels.track(value)
    steps = [_Step(_set_attributes, cls, stage, data) for stage in stages if stage]
    if issubclass(cls, enum.Enum):
        steps[1:1] = [_Step(_fill_member, each, vars(each)) for each in skeletons.members(cls)]
    virtual = abc._get_dump(cls)[0] if isinstance(cls, abc.ABCMeta) else ()  # type: ignore[attr-defined]
    names = main_module.names_in(skeletons.annotations_of(cls))
    state = steps, data, [each() for each in virtual], names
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
        and not (type(value) in _SLOTS and value.__objclass__ is cls)
        and type(value).__name__ != "CField"  # ctypes makes them from `_fields_`
    }
    if annotations := skeletons.annotations_of(cls):
        own["__annotations__"] = annotations
    return own


# What the unpickler calls.


def _find_or_build(id: str, *skeleton: Any) -> type:
    cls: type | None = cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.get(id)
    if cls is None:
        _unfinished.add(new := skeletons.build(Skeleton(*skeleton)))
        cls = cloudpickle._lookup_class_or_track(id, new)
    return cls


def _set_attributes(cls: type, attributes: dict[str, Any], data: list[str]) -> None:
    if cls not in _unfinished:
        is_foreign = cls in _data_names
        attributes = {name: attributes[name] for name in data if is_foreign and name in attributes}
    assign = skeletons.native(type(cls), "__setattr__")
    for name, value in attributes.items():
        assign(cls, name, value)


def _finish(cls: Any, state: tuple[object, list[str], list[type | None], Names]) -> None:
    _, data, virtual, names = state
    if cls in _unfinished:
        for subclass in filter(None, virtual):
            abc.ABCMeta.register(cls, subclass)
        main_module.bind(cls)
        main_module.bind_names(names)
    elif cls not in _data_names:
        return
    for name in _data_names.get(cls, set()).difference(data) & vars(cls).keys():
        skeletons.native(type(cls), "__delattr__")(cls, name)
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
