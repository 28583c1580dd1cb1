"""Runs a loader over placeholders, and records which part of each it would copy where.

A tensor is *followed* if the loader only takes views of it, copies those into tensors that were
there before, and does not touch what it has copied again. Anything else stops the loader, before it
can write a value that came from a placeholder, and it is started again on the names that are left.
"""

import contextlib
import gc
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from actorlite._weights import casts
from actorlite._weights.shards import Shard
from actorlite_transports.arrays import libraries
from actorlite_transports.memory.layout import c_strides

_MOST_SHARDS = 1024  # of one copy, such as one of every third head
_aten = torch.ops.aten
# These reach a tensor's memory without passing torch's dispatcher.
_UNDISPATCHED = ("__set__", "data_ptr", "untyped_storage", "numpy", "tolist", "__dlpack__")


class _CannotFollow(RuntimeError):
    pass


class _Source:
    """Stands for one tensor of the version. It lives as long as any placeholder for it does."""

    def __init__(self, name: str, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
        self.name, self.dtype, self.shape = name, dtype, shape


class Placeholder(torch.Tensor):
    """Has the shape and strides of a view of a source, and no values."""

    source: _Source
    geometry: torch.Tensor  # the same view of a tensor on the meta device
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, source: _Source, view: torch.Tensor, dtype: torch.dtype) -> "Placeholder":
        made: Any = torch.Tensor._make_wrapper_subclass(
            cls,
            view.shape,
            view.stride(),
            view.storage_offset(),
            dtype=dtype,
            device=torch.device("cpu"),
        )
        made.source, made.geometry = source, view
        return made  # type: ignore[no-any-return]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a placeholder for {self.source.name!r}, of shape {tuple(self.shape)}>"

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> NoReturn:
        raise _CannotFollow("This is a placeholder of target_for(). Pull a version first.")


def record(
    kinds: Mapping[str, tuple[torch.dtype, tuple[int, ...]]],
    load: Callable[[Iterator[tuple[str, Any]]], object],
) -> dict[str, list[Shard]]:
    """Return the shards of each name that can be followed. One that is ignored has none."""
    recorder, names = _Recorder(), list(kinds)[::-1]
    left, put_aside = names.copy(), set[str]()

    def placeholders() -> Iterator[tuple[str, Any]]:
        while left:
            name = left.pop()
            yield name, recorder.begin(name, *kinds[name])
        if recorder.lost:  # a placeholder that is put aside may be waiting for one of those
            put_aside.update(recorder.alive)

    while count := len(left):
        try:
            with recorder, _Guard(), torch.no_grad():
                load(placeholders())
        except (RuntimeError, TypeError):  # as when it wants a placeholder's values
            if len(left) == count:
                raise
            recorder.lost.update(recorder.alive, [names[len(left)]])
        else:
            break
    if recorder.alive:
        gc.collect()  # what is left then, the loader has kept
    lost = {*recorder.lost, *recorder.alive, *(put_aside - recorder.shards.keys())}
    return {name: recorder.shards.get(name, []) for name in kinds if name not in lost}


class _Guard(TorchFunctionMode):
    """Stops what the recorder cannot see, such as `parameter.data = placeholder`."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func.__name__ in _UNDISPATCHED and Placeholder in map(type, args):
            raise _CannotFollow(f"{func.__name__} needs memory, which a placeholder lacks.")
        return func(*args, **(kwargs or {}))


class _Recorder(TorchDispatchMode):
    """Sees every operation that the loader makes."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.shards: dict[str, list[Shard]] = {}
        self.lost: set[str] = set()  # names that cannot be followed
        self.alive = weakref.WeakValueDictionary[str, _Source]()
        self._new: set[int] = set()  # storages that the loader has made
        self._written: dict[int, list[tuple[int, int, str]]] = {}  # by storage: (start, stop, name)

    def begin(self, name: str, dtype: torch.dtype, shape: tuple[int, ...]) -> Placeholder:
        source = self.alive[name] = _Source(name, dtype, shape)
        return Placeholder(source, torch.empty(shape, dtype=dtype, device="meta"), dtype)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        sources = [each.source.name for each in given if isinstance(each, Placeholder)]
        if sources and (result := self._follow(func, args, kwargs)) is not None:
            return result
        if func.is_view and not sources:
            return func(*args, **kwargs)
        if lost := sources + [name for each in given for name in self._writers_of(each)]:
            self.lost.update(lost)
            raise _CannotFollow(f"{func} needs the values of {lost[0]!r}.")
        result = func(*args, **kwargs)
        made = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor)]
        self._new.update({*map(_storage, made)} - {*map(_storage, given)})
        return result

    def _follow(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Return the result of an operation on a placeholder, or None if it cannot be followed."""
        if func is _aten.copy_.default:
            return args[0] if self._record(*args[:2]) else None
        if not isinstance(given := args[0], Placeholder):
            return None
        source, dtype = given.source, kwargs.get("dtype") or given.dtype
        if func in (_aten._to_copy.default, _aten.clone.default):
            is_first_cast = given.dtype in (source.dtype, dtype)
            return Placeholder(source, given.geometry, dtype) if is_first_cast else None
        if not (func.is_view or func is _aten._unsafe_view.default):
            return None
        if func.overloadpacket in (_aten.to, _aten.contiguous):
            with self:  # in inference mode these come whole
                return func.decompose(*args, **kwargs)
        if func is _aten.view.dtype and given.dtype != source.dtype:
            return None
        with contextlib.suppress(RuntimeError):
            views = func(given.geometry, *args[1:], **kwargs)
            if all(_is_view_of(each, given.geometry) for each in tree_leaves(views)):
                return tree_map_only(
                    torch.Tensor, lambda v: Placeholder(source, v, given.dtype), views
                )
        return None

    def _record(self, target: Any, given: Any) -> bool:
        if isinstance(target, Placeholder) or not libraries.is_plain_torch(target):
            return False
        source = given.source
        dtypes = {str(each).removeprefix("torch.") for each in (source.dtype, target.dtype)}
        can_cast = len(dtypes) == 1 or all(map(casts.is_float, dtypes))
        if not can_cast or given.dtype not in (source.dtype, target.dtype):
            return False
        if target.numel() and _storage(target) in self._new:
            return False
        try:
            view = given.geometry.expand(target.shape)
        except RuntimeError:
            raise ValueError(
                f"The loader copies {tuple(given.shape)} of {source.name!r} into a tensor of shape "
                f"{tuple(target.shape)}. It does not fit this version."
            ) from None
        shards = _shards(target.detach(), view, source.shape) if target.numel() else []
        if shards is not None:
            self.shards.setdefault(source.name, []).extend(shards)
            self._written.setdefault(_storage(target), []).append((*_span(target), source.name))
        return shards is not None

    def _writers_of(self, tensor: torch.Tensor) -> list[str]:
        if not (written := self._written.get(_storage(tensor))):
            return []
        low, high = _span(tensor)
        return [name for start, stop, name in written if start < high and low < stop]


def _is_view_of(view: torch.Tensor, base: torch.Tensor) -> bool:
    is_plain = view.dtype == base.dtype and not (view.is_conj() or view.is_neg())
    return is_plain and view.untyped_storage()._cdata == base.untyped_storage()._cdata


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if libraries.is_plain_torch(tensor) else 0


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.itemsize * bool(
        tensor.numel()
    )


def _shards(target: torch.Tensor, view: torch.Tensor, whole: tuple[int, ...]) -> list[Shard] | None:
    """Return the shards that make `target` a copy of a view of a whole tensor, unless too many."""
    strides, found = c_strides(whole), list[Shard]()
    by_stride = {stride: axis for axis, stride in enumerate(strides) if whole[axis] > 1}
    left = [(target.squeeze(), int(view.storage_offset()), view.squeeze().stride())]
    while left:
        part, start, steps = left.pop()
        offset = [start // stride % length for stride, length in zip(strides, whole, strict=True)]
        ours: dict[int, int] = {}  # for axes of the whole, the axis of `part` that runs along each
        for axis in sorted(range(part.ndim), key=steps.__getitem__):
            length, step = part.shape[axis], steps[axis]
            along = by_stride.get(step)
            room = 0 if along is None or along in ours else whole[along] - offset[along]
            if along is not None and length <= room:
                ours[along] = axis
                continue
            if along is not None and room == whole[along] and not length % room:
                split = (*steps[:axis], step * room, step, *steps[axis + 1 :])  # two axes in one
                left.append((torch.unflatten(part, axis, (-1, room)), start, split))
            elif len(found) + len(left) + length > _MOST_SHARDS:
                return None
            else:
                others = (*steps[:axis], *steps[axis + 1 :])
                left += ((part.select(axis, n), start + n * step, others) for n in range(length))
            break
        else:
            shape = [part.shape[ours[n]] if n in ours else 1 for n in range(len(whole))]
            ordered = part.permute([ours[n] for n in sorted(ours)]).view(shape)
            found.append(Shard(ordered, shape=whole, offset=offset))
    return found
