"""Matches a value's outline with the structure that the user has given as `into=`."""

from collections.abc import Mapping, MutableMapping
from typing import Any

from actorlite._core.text import listing
from actorlite._serialize.modules import ModuleState, hand_over_extra_state, is_module, state_of
from actorlite._serialize.outline import has_tensors
from actorlite._serialize.pickling import Placeholder
from actorlite_transports.arrays import libraries
from actorlite_transports.arrays.streams import Streams
from actorlite_transports.memory.layout import Layout


class Match:
    """Pairs each of a value's tensors with one of the user's, or raises ValueError."""

    def __init__(self, outline: object, into: object) -> None:
        # For each pair: where it is, the user's tensor, and what stands for the value's.
        self.paths: list[str] = []
        self.tensors: list[Any] = []
        self.placeholders: list[Placeholder] = []
        self._plain: list[tuple[Any, Any, Any]] = []
        self._modules: list[ModuleState] = []
        if not has_tensors(outline):
            raise ValueError(f"into= is for tensors, and this value, {_kind(outline)}, has none.")
        self._match(outline, into, "into")

    def check(self, position: int, mine: Layout, theirs: Layout) -> None:
        """Raise ValueError unless a pair's shapes and dtypes are the same."""
        tensor, placeholder = self.tensors[position], self.placeholders[position]
        has = tensor.dtype if getattr(tensor.dtype, "names", None) else mine.dtype
        needs = placeholder.dtype if getattr(placeholder.dtype, "names", None) else theirs.dtype
        if mine.shape != theirs.shape or str(has) != str(needs):
            raise ValueError(
                f"{self.paths[position]} is {has} of shape {mine.shape}, and the value's tensor is "
                f"{needs} of shape {theirs.shape}. Nothing has been written."
            )

    def set_the_rest(self, streams: Streams) -> None:
        """Replace what is not a tensor, so that no stale value sits beside the new ones."""
        for container, key, value in self._plain:
            container[key] = value
        for state in self._modules:
            hand_over_extra_state(state.setters, state, streams)

    def _match(self, value: Any, into: Any, path: str) -> None:
        if type(value) is Placeholder:
            if libraries.name_of(into) is None:
                raise ValueError(f"{path} is {_kind(into)}, and the value has a tensor there.")
            self.paths.append(path)
            self.tensors.append(into)
            self.placeholders.append(value)
            return
        ours = _parts(value)
        theirs: Any = ModuleState(into, path) if is_module(into) else _parts(into)
        if type(theirs) is ModuleState:
            self._modules.append(theirs)
        if (
            ours is None
            or theirs is None
            or isinstance(ours, Mapping) != isinstance(theirs, Mapping)
        ):
            raise ValueError(f"{path} is {_kind(into)}, and the value has {_kind(value)} there.")
        keys, their_keys = _keys(ours), _keys(theirs)
        if keys.keys() != their_keys.keys():
            missing = [key for key in keys if key not in their_keys]
            extra = [key for key in their_keys if key not in keys]
            raise ValueError(
                f"{path} does not match the value: it lacks {listing(missing)}, and has "
                f"{listing(extra)} too many. Nothing has been written. "
                "To read part of a mapping, use select=."
            )
        for key in keys:
            part, their_part, where = ours[key], theirs[key], f"{path}[{key!r}]"
            if libraries.name_of(their_part) or has_tensors(part):
                self._match(part, their_part, where)
            elif _can_replace(theirs, key):
                self._plain.append((theirs, key, part))
            elif part != their_part:
                raise ValueError(
                    f"{where} differs from the value, and {_kind(into)} cannot be changed."
                )


class _Attributes(MutableMapping[str, Any]):
    """Presents an object's fields as a mapping, whether they are in `__dict__` or in slots."""

    def __init__(self, obj: object) -> None:
        self._obj = obj
        state = object.__getstate__(obj)
        parts = state if isinstance(state, tuple) else (state,)
        self._fields = {name: value for part in parts for name, value in (part or {}).items()}

    def __getitem__(self, name: str) -> Any:
        return self._fields[name]

    def __setitem__(self, name: str, value: Any) -> None:
        object.__setattr__(self._obj, name, value)

    def __delitem__(self, name: str) -> None:
        object.__delattr__(self._obj, name)

    def __iter__(self) -> Any:
        return iter(self._fields)

    def __len__(self) -> int:
        return len(self._fields)


def _parts(value: Any) -> Any:
    if isinstance(value, Mapping | list | tuple):
        return value
    if is_module(value):
        return state_of(value)
    return None if libraries.name_of(value) else _Attributes(value) or None


def _can_replace(parts: Any, key: Any) -> bool:
    if type(parts) is ModuleState:
        return key in parts.setters
    return isinstance(parts, MutableMapping | list)


def _keys(parts: Any) -> dict[Any, None]:
    return dict.fromkeys(parts.keys() if isinstance(parts, Mapping) else range(len(parts)))


def _kind(value: object) -> str:
    return "None" if value is None else f"a {type(value).__name__}"
