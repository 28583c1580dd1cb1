"""Runs a loader over placeholders, and records which part of each it would copy where.

A tensor is *followed* if the loader only takes views of it, copies those into tensors that were
there before, and does nothing else with that memory. Any other is *lost*: wherever the loader needs
its values it gets ones, and from then on its writes to the model are left out.

At a pull, all that was followed is written first, and then the loader gets what was lost. So a
tensor is also lost if the loader's other work touches its memory, even before the copy.
"""

import contextlib
import gc
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import msgspec
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from actorlite._data.destinations import target_of
from actorlite._data.plans import Overlaps
from actorlite._weights import casts
from actorlite._weights.shards import Shard
from actorlite_transports.arrays import libraries
from actorlite_transports.memory.layout import c_strides

_MOST_SHARDS = 1024  # of one copy, such as one of every third head
_aten = torch.ops.aten
_COPIES = _aten._to_copy.default, _aten.clone.default
# These reach a tensor's memory without passing torch's dispatcher.
_UNDISPATCHED = (
    "numpy",
    "tolist",
    "__format__",
    "apply_",
    "map_",
    "map2_",
    "__array__",
    "__dlpack__",
)
_ADDRESSES = ("data_ptr", "untyped_storage")

_Spans = dict[
    int, list[tuple[int, int, str]]
]  # by storage: (start, stop, the name if it is a copy)


class _Source(msgspec.Struct, weakref=True):
    """Stands for one tensor of the version. It lives as long as any placeholder for it does."""

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    recorder: "weakref.ref[_Recorder]"


class Placeholder(torch.Tensor):
    """Stands for a view of a source, or for a copy of one, and has no values."""

    source: _Source
    view_of_source: torch.Tensor  # on the meta device
    looks: torch.Tensor  # likewise, with its own dtype and strides
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls, source: _Source, view: Any, looks: Any, device: Any) -> "Placeholder":
        geometry = looks.shape, looks.stride(), looks.storage_offset()
        made: Any = torch.Tensor._make_wrapper_subclass(
            cls, *geometry, dtype=looks.dtype, device=device
        )
        made.source, made.view_of_source, made.looks = source, view, looks
        return made  # type: ignore[no-any-return]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a placeholder for {self.source.name!r}, of shape {tuple(self.shape)}>"

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        """Serve a thread of the loader's. The recorder sees too little there to follow anything."""
        source = next(each for each in _tensors_in((args, kwargs)) if type(each) is cls).source
        if (recorder := source.recorder()) is None:
            raise RuntimeError("The loader has kept a placeholder of target_for(). Pull a version.")
        recorder.lose([source.name])
        return recorder.__torch_dispatch__(func, types, args, kwargs)


def record(
    kinds: Mapping[str, tuple[torch.dtype, tuple[int, ...]]],
    load: Callable[[Iterator[tuple[str, Any]]], object],
) -> dict[str, list[Shard]]:
    """Return the shards of each name that can be followed. One that is ignored has none."""
    recorder = _Recorder()
    with recorder, _Guard(recorder), torch.no_grad():
        load((name, recorder.begin(name, *kind)) for name, kind in kinds.items())
    if recorder.alive:
        gc.collect()  # what is left then, the loader has kept
    recorder.lose([*recorder.alive, *_overlapping(recorder.shards)])
    recorder.lose_what_the_loader_would_overwrite()
    return {name: recorder.shards.get(name, []) for name in kinds if name not in recorder.lost}


class _Recorder(TorchDispatchMode):
    """Sees every operation that the loader makes."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.shards: dict[str, list[Shard]] = {}
        self.lost: set[str] = set()
        self.alive = weakref.WeakValueDictionary[str, _Source]()
        self._new = {0}  # storages that the loader has made
        self._copied: _Spans = {}
        self._touched: _Spans = {}  # in any other way

    def begin(self, name: str, dtype: torch.dtype, shape: tuple[int, ...]) -> Placeholder:
        source = self.alive[name] = _Source(name, dtype, shape, weakref.ref(self))
        whole = torch.empty(shape, dtype=dtype, device="meta")
        return Placeholder(source, whole, whole, torch.device("cpu"))

    def lose(self, names: Iterable[str]) -> None:
        self.lost.update(names)

    def stand_in(self, placeholder: Placeholder) -> torch.Tensor:
        self.lost.add(placeholder.source.name)
        ones = torch.ones(placeholder.shape, dtype=placeholder.dtype, device=placeholder.device)
        self._new.add(_storage(ones))
        return ones

    def touch(self, tensor: torch.Tensor, is_remembered: bool = True) -> None:
        if (storage := _storage(tensor)) not in self._new:
            self.lose(_names_at(self._copied, storage, *_span(tensor)))
            if is_remembered:
                self._touched.setdefault(storage, []).append((*_span(tensor), ""))

    def lose_what_the_loader_would_overwrite(self) -> None:
        count = 0
        while count != (count := len(self.lost)):
            for storage, copies in self._copied.items():
                again = [*self._touched.get(storage, ()), *(c for c in copies if c[2] in self.lost)]
                for start, stop, _ in again:
                    self.lose(_names_at(self._copied, storage, start, stop))

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if Placeholder in types:
            if (result := self._follow(func, args, kwargs)) is not None:
                return result
            original = args[0]
            args, kwargs = tree_map_only(Placeholder, self.stand_in, (args, kwargs))
            if func._schema.is_mutable and isinstance(original, Placeholder):
                return original
        if func.is_view:
            return func(*args, **kwargs)
        given = _tensors_in((args, kwargs))
        for tensor in given:
            self.touch(tensor)
        written = _tensors_in(kwargs.get("out", args[0])) if func._schema.is_mutable else []
        is_zeroing = func is _aten.zero_.default or (func is _aten.fill_.Scalar and args[1] == 0)
        if self.lost and not is_zeroing and not self._new.issuperset(map(_storage, written)):
            return written[0] if func._schema.returns else None
        result = func(*args, **kwargs)
        self._new |= {*map(_storage, _tensors_in(result))} - {*map(_storage, given)}
        return result

    def _follow(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Return the result of an operation on a placeholder, or None if it cannot be followed."""
        if func is _aten.copy_.default:
            return args[0] if self._record(*args[:2]) else None
        if not isinstance(given := args[0], Placeholder) or func.overloadpacket is _aten.as_strided:
            return None
        source, view, device = given.source, given.view_of_source, given.device
        if func.overloadpacket in (_aten.to, _aten.contiguous, _aten.reshape):
            with self:  # in inference mode these come whole
                return func.decompose(*args, **kwargs)
        if func in _COPIES:
            looks = func(given.looks, **{k: v for k, v in kwargs.items() if k != "device"})
            if given.dtype not in (source.dtype, looks.dtype):
                return None  # it has been rounded on the way
            return Placeholder(source, view, looks, kwargs.get("device") or device)
        if not (func.is_view or func is _aten._unsafe_view.default):
            return None
        looks = func(given.looks, *args[1:], **kwargs)
        with contextlib.suppress(RuntimeError):  # only the copy has such a view
            views = func(view, *args[1:], **kwargs)
            pairs = zip(tree_leaves(views), tree_leaves(looks), strict=True)
            if all(_is_view_of(v, view) and each.dtype == given.dtype for v, each in pairs):
                return tree_map(lambda v, each: Placeholder(source, v, each, device), views, looks)
        return None

    def _record(self, target: Any, given: Any) -> bool:
        if isinstance(target, Placeholder) or not libraries.is_plain_torch(target):
            return False
        source = given.source
        dtypes = {str(each).removeprefix("torch.") for each in (source.dtype, target.dtype)}
        can_cast = len(dtypes) == 1 or all(map(casts.is_float, dtypes))
        if not can_cast or given.dtype not in (source.dtype, target.dtype):
            return False
        if target.numel() and (
            _storage(target) in self._new or target.is_conj() or target.is_neg()
        ):
            return False
        try:
            view = given.view_of_source.expand(target.shape)
        except RuntimeError:
            raise ValueError(
                f"The loader copies {tuple(given.shape)} of {source.name!r} into a tensor of shape "
                f"{tuple(target.shape)}. It does not fit this version."
            ) from None
        shards = _shards(target.detach(), view, source.shape) if target.numel() else []
        if shards is not None:
            self.shards.setdefault(source.name, []).extend(shards)
            self._copied.setdefault(_storage(target), []).append((*_span(target), source.name))
        return shards is not None


class _Guard(TorchFunctionMode):
    """Sees what the recorder cannot, such as `tensor.numpy()` and `parameter.data = tensor`."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, recorder = getattr(func, "__name__", ""), self._recorder
        is_rebinding = name == "__set__" and func.__self__.__name__ == "data"
        if is_rebinding or name in _ADDRESSES or name in _UNDISPATCHED:
            args = tree_map_only(Placeholder, recorder.stand_in, args)
            for tensor in _tensors_in(args):
                recorder.touch(tensor, is_remembered=name not in _ADDRESSES)
            if is_rebinding and recorder.lost:
                return None
        return func(*args, **(kwargs or {}))


def _overlapping(shards: Mapping[str, list[Shard]]) -> list[str]:
    """Name the tensors whose copies overwrite each other in part, so that their order matters."""
    names = [name for name, its in shards.items() for _ in its]
    tensors = [shard.tensor for its in shards.values() for shard in its]
    overlaps = Overlaps(map(target_of, range(len(names)), names, tensors))
    return [names[position] for position in overlaps.rivals if position not in overlaps.ties]


def _names_at(spans: _Spans, storage: int, low: int, high: int) -> list[str]:
    return [name for start, stop, name in spans.get(storage, ()) if start < high and low < stop]


def _tensors_in(tree: Any) -> list[torch.Tensor]:
    return [each for each in tree_leaves(tree) if isinstance(each, torch.Tensor)]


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
