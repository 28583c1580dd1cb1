"""Finds and picks the tensors of an outline: a value with placeholders for its tensors."""

import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

from actorlite._core.text import listing
from actorlite._serialize.pickling import Pickler, Placeholder
from actorlite_transports.arrays import libraries


class _Collector(Pickler):
    """Collects tensors by pickling, the one walk that reaches into every kind of object."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[Any] = []

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is Placeholder or libraries.name_of(obj):
            self.found.append(obj)
            # As its state, they are looked at once it is remembered, and so may refer back to it.
            return list, (), obj.state if type(obj) is Placeholder else None
        return super().reducer_override(obj)


def tensors_in(value: object) -> list[Any]:
    """Return the placeholders and tensors anywhere in a value."""
    collector = _Collector()
    collector.dump(value)
    return collector.found


def has_tensors(value: object) -> bool:
    """Return whether a value has tensors. It is quick if a list or a dict starts with one."""
    parts = value.values() if type(value) is dict else value if type(value) is list else [value]
    return type(next(iter(parts), None)) is Placeholder or bool(tensors_in(value))


def pick(value: object, keys: Sequence[Any]) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        text = f"select= takes keys of a stored mapping, and this value is {_kind(value)}."
        raise TypeError(text)
    present = set(value.keys())
    if missing := [key for key in keys if key not in present]:
        raise KeyError(
            f"select= names {listing(missing)}; the value has {listing(list(value.keys()))}."
        )
    return {key: value[key] for key in keys}


def follow(value: Any, keys: Sequence[Any]) -> Any:
    """Return the item that `ref[key][key]...` stands for."""
    for key in keys:
        asked, kind = f"ref[{reprlib.repr(key)}]", _kind(value)
        if isinstance(value, Mapping):
            if key not in value:
                raise KeyError(f"{asked} is not in the value, which has {listing(list(value))}.")
        elif not isinstance(value, list | tuple):
            raise TypeError(f"{asked} needs a dict, a list or a tuple, and the value is {kind}.")
        elif not hasattr(key, "__index__"):
            raise TypeError(f"{asked} needs a dict, and the value is {kind}. Give a position.")
        elif not -len(value) <= key.__index__() < len(value):
            raise IndexError(f"{asked} is not in the value, which is {kind} of {len(value):,}.")
        value = value[key]
    return value


def _kind(value: object) -> str:
    is_tensor = type(value) is Placeholder or libraries.name_of(value)
    return "a tensor" if is_tensor else f"a {type(value).__name__}"
