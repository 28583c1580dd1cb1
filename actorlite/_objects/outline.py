"""A value with blanks for its tensors: what `select=` and `into=` look at before any moves."""

from collections.abc import Mapping, Sequence
from typing import Any

from actorlite._objects.pickling import Blank, Pickler
from actorlite_transports import libraries


class _Collector(Pickler):
    """Pickling is the one walk that reaches into every kind of object."""

    def __init__(self) -> None:
        super().__init__([])
        self.found: list[Any] = []

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is Blank or libraries.name_of(obj):
            self.found.append(obj)
            return tuple, ()
        return super().reducer_override(obj)


def tensors_in(value: object) -> list[Any]:
    """The blanks and tensors anywhere in a value."""
    collector = _Collector()
    collector.dump(value)
    return collector.found


def has_tensors(value: object) -> bool:
    """Quick for a tensor, and for a list or a dict that starts with one."""
    parts = value.values() if type(value) is dict else value if type(value) is list else [value]
    return type(next(iter(parts), None)) is Blank or bool(tensors_in(value))


def pick(value: object, keys: Sequence[Any]) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        kind = "a tensor" if type(value) is Blank else f"a {type(value).__name__}"
        raise TypeError(f"select= takes keys of a stored mapping, and this value is {kind}.")
    present = set(value.keys())
    if missing := [key for key in keys if key not in present]:
        raise KeyError(
            f"select= names {listing(missing)}; the value has {listing(list(value.keys()))}."
        )
    return {key: value[key] for key in keys}


def listing(names: Sequence[object], most: int = 8) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more if names else "nothing"
