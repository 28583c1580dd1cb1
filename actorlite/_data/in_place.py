"""`into=`: matches a value's outline with the user's structure, and checks it before any write."""

from collections.abc import Mapping, MutableMapping
from typing import Any

from actorlite._core.text import listing
from actorlite._serialize.modules import ModuleState, is_module, state_of
from actorlite._serialize.outline import has_tensors
from actorlite._serialize.pickling import Placeholder
from actorlite_transports import routes
from actorlite_transports.arrays import libraries
from actorlite_transports.arrays.libraries import Buffer
from actorlite_transports.arrays.streams import Streams
from actorlite_transports.memory.layout import Layout


class Target:
    """One of the user's tensors."""

    def __init__(self, path: str, tensor: Any, placeholder: Placeholder) -> None:
        name = libraries.name_of(tensor)
        if name is None:
            raise ValueError(f"{path} is {_kind(tensor)}, and the value has a tensor there.")
        self.path = path
        self.placeholder = placeholder
        self.library = libraries.BY_NAME[name]
        if reason := why_unwritable(name, tensor):
            raise ValueError(f"{path} cannot be filled: {reason}.")
        self.buffer: Buffer = self.library.describe(tensor)

    @property
    def device(self) -> str:
        return self.buffer.layout.gpu or routes.CPU

    def check(self, layout: Layout) -> None:
        mine, tensor = self.buffer.layout, self.buffer.tensor
        has = tensor.dtype if getattr(tensor.dtype, "names", None) else mine.dtype
        needs = (
            self.placeholder.dtype
            if getattr(self.placeholder.dtype, "names", None)
            else layout.dtype
        )
        if mine.shape != layout.shape or str(has) != str(needs):
            raise ValueError(
                f"{self.path} is {has} of shape {mine.shape}, and the value's tensor is {needs} of "
                f"shape {layout.shape}. Nothing has been written."
            )

    def takes_directly(self, layout: Layout, lands_on: str | None) -> bool:
        """Whether the stored bytes can be copied over its own."""
        mine = self.buffer.layout
        axes = zip(mine.shape, mine.strides, layout.strides, strict=True)
        same_order = all(length == 1 or a == b for length, a, b in axes)
        return mine.gpu == lands_on and same_order and self.library.is_flat(self.buffer.tensor)


class InPlacePlan:
    """Raises ValueError if the names do not match. Shapes and dtypes wait for `Target.check`."""

    def __init__(self, outline: object, into: object) -> None:
        self.stored: dict[int, list[Target]] = {}  # a tied tensor may have several
        self.inline: list[Target] = []
        self._plain: list[tuple[Any, Any, Any]] = []
        self._modules: list[ModuleState] = []
        if not has_tensors(outline):
            raise ValueError(f"into= is for tensors, and this value, {_kind(outline)}, has none.")
        self._match(outline, into, "into")

    def finish(self, streams: Streams) -> None:
        """What is not a tensor is replaced, so that no stale value sits beside the new ones."""
        for container, key, value in self._plain:
            container[key] = value
        for state in self._modules:
            state.set_extra_state(streams)

    def _match(self, value: Any, into: Any, path: str) -> None:
        if type(value) is Placeholder:
            target = Target(path, into, value)
            if value.index is None:
                self.inline.append(target)
            else:
                self.stored.setdefault(value.index, []).append(target)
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
    """An object's fields, be they in its __dict__ or in slots."""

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


def why_unwritable(library: str, tensor: Any) -> str | None:
    if library == "torch":
        if not libraries.is_plain_torch(tensor):
            return "it is not a dense tensor on the CPU or a GPU"
    elif tensor.dtype.hasobject:
        return "it holds objects"
    elif library == "numpy" and not tensor.flags.writeable:
        return "it is read-only"
    strides = tensor.stride() if library == "torch" else tensor.strides
    expanded = any(n > 1 and not step for n, step in zip(tensor.shape, strides, strict=True))
    return "its elements overlap" if expanded and 0 not in tensor.shape else None
