"""Pickles users' values with their tensors and refs taken out, and puts them back on reading.

The pickle reaches what was taken out through the read's `Sideband`, which is the first entry of its
memo. A preamble puts it there as protocol 5's out-of-band buffer, since the unpickler passes along
whatever object it is given as one. A small tensor then needs no function to be looked up by name,
which would cost as much as all the rest.
"""

from __future__ import annotations

import copyreg
import pickle
import sys
import types
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from actorlite._core.tracebacks import builtin_base, construct, take_apart
from actorlite._refs.ref import ByRef, ItemRef, Packed, Ref
from actorlite._rpc.messages import RefId
from actorlite._serialize import torch_parts
from actorlite._serialize.by_value.pickler import CodePickler
from actorlite_transports.arrays import libraries, streams, tensors
from actorlite_transports.arrays.libraries import Buffer
from actorlite_transports.memory import cuda
from actorlite_transports.memory.layout import Layout
from actorlite_transports.memory.region import window

if TYPE_CHECKING:
    import torch

INLINE_TENSOR = 8 << 10  # a host tensor up to this size travels inside the message,
INLINE_TOTAL = 64 << 10  # until a value's inline tensors add up to this

PICKLE = -1  # the key, among a value's tensors, of a pickle that is so large that it is stored

_LOOKED_AT = 256  # bytes
_PREAMBLE = pickle.PROTO + b"\x05" + pickle.NEXT_BUFFER + pickle.MEMOIZE + pickle.POP
_LARGEST_REUSED = 64 << 10  # a pickler keeps asking for as much memory as it has ever needed
_NO_TENSORS: Mapping[int, Any] = {}
_CODE = frozenset({type, types.FunctionType, types.CodeType})
_Reduced = tuple[Any, ...]


class Placeholder:
    """Stands where a tensor would be, in the outline of a value or where one was not selected."""

    __slots__ = ("index", "layout", "data", "dtype", "state")

    def __init__(self, index: int | None, layout: Layout | None = None, data: bytes = b"") -> None:
        self.index = index  # of a stored tensor; an inline one has its layout and data instead
        self.layout = layout
        self.data = data
        self.dtype: Any = None  # a structured one, which a layout cannot spell
        self.state: Any = None  # of a torch tensor, which may have tensors in it too

    def rebuild(self, library: str | None = None) -> Buffer:
        assert self.layout is not None
        buffer = tensors.allocate(tensors.moved(self.layout, None, library), {})
        if self.data:
            window(buffer.address, len(self.data))[:] = self.data
        return buffer


class Sideband:
    """Supplies a read's refs and tensors to the unpickler, and counts the inline bytes."""

    __slots__ = ("refs", "tensors", "place", "outline", "inline_bytes")

    def __init__(
        self,
        refs: Sequence[Ref[Any]],
        tensors: Mapping[int, Any] = _NO_TENSORS,
        place: Callable[[Buffer], Any] | None = None,
        outline: bool = False,
    ) -> None:
        self.refs = refs
        self.tensors = tensors
        self.place = place  # moves an inline tensor to the device that was asked for
        self.outline = outline  # leave inline tensors as placeholders too
        self.inline_bytes = 0

    def load(self, data: bytes) -> Any:
        return pickle.loads(data or self.tensors[PICKLE], buffers=(self,))

    def __call__(self, name: str, dtype: str, shape: tuple[int, ...], data: bytes) -> Any:
        """Rebuild a small tensor."""
        library = libraries.BY_NAME[name]
        tensor = library.from_small(dtype, shape, data)
        if self.outline:
            return Placeholder(None, library.describe(tensor).layout, data)
        self.inline_bytes += len(data)
        return tensor if self.place is None else self.place(library.describe(tensor))


_SIDEBAND = Sideband(())  # stands for the reader's
_MEMO = {id(_SIDEBAND): (0, _SIDEBAND)}


class _Chunks(list[Any]):
    """Acts as a file that keeps what it is given, so that large buffers are not copied."""

    write = list.append


_spare: list[Pickler] = []  # making one costs as much as pickling a small array


def dump(value: object, refs: list[Ref[Any]], inline: bool) -> tuple[list[Any], list[Buffer], int]:
    """Pickle a value, and add its refs to `refs`. With `inline`, small tensors stay in the pickle.

    It returns the pickle's chunks, the tensors that were taken out, and the bytes of the others.
    """
    try:
        pickler = _spare.pop()
    except IndexError:
        pickler = Pickler()
    pickler.refs, pickler.inline = refs, inline
    pickler.dump(value)
    chunks = [_PREAMBLE, *pickler.chunks]
    parts = chunks, pickler.buffers, pickler.inline_bytes
    pickler.reset()
    if len(chunks) == 2 and len(chunks[1]) <= _LARGEST_REUSED:
        _spare.append(pickler)
    return parts


class Pickler(CodePickler):
    """Pickles one value. Afterwards `chunks`, `refs` and `buffers` are its three parts."""

    def __init__(self) -> None:
        self.chunks = _Chunks()
        self.inline = True
        super().__init__(self.chunks)
        self.reset()

    def reset(self) -> None:
        """Forget the last value, and keep nothing of it alive."""
        del self.chunks[:]
        self.memo = _MEMO  # which copies it
        self.shared = {}
        self.refs: list[Ref[Any]] = []
        self.buffers: list[Buffer] = []
        self.inline_bytes = 0
        self._views: dict[tuple[Any, ...], Any] = {}
        self._alike: dict[tuple[Any, ...], Any] = {}  # small tensors, by how they begin

    def reducer_override(self, obj: Any) -> Any:
        """Take out refs and tensors. The C pickler calls this for all but plain built-ins."""
        kind = type(obj)
        if kind is types.FunctionType and obj in _REBUILDERS:
            return NotImplemented  # by name, without the check that it can be imported
        if kind in _CODE:
            return super().reducer_override(obj)
        if kind is Ref or kind is ByRef or kind is ItemRef:
            ref = obj.ref if kind is ByRef else obj
            self.refs.append(ref._whole)
            if (live := ref._slot.live_value) is not None and not ref._keys:
                parts = live.pickle, live.stored, live.descriptor
                return _live_ref, (_SIDEBAND, len(self.refs) - 1, *parts)
            return _ref, (_SIDEBAND, len(self.refs) - 1, *ref._keys)
        if library := libraries.BY_EXACT_TYPE.get(kind) or libraries.name_of(obj):
            if cuda.count_if_started() and kind in libraries.BY_EXACT_TYPE:  # as its data will be
                streams.await_pinned([libraries.host_address(library, obj)])
            if kind in libraries.BY_EXACT_TYPE and (small := self._reduce_small(library, obj)):
                return small
            return (
                self._reduce_torch(obj) if library == "torch" else self._reduce_array(library, obj)
            )
        if getattr(kind, "__module__", "") == "numpy" and libraries.is_numpy_number(obj):
            return _number, (obj.dtype.char, obj.tobytes())  # NumPy's way pickles a dtype too
        if issubclass(kind, BaseException):
            return _reduce_exception(obj)
        return super().reducer_override(obj)

    def _reduce_small(self, name: str, tensor: Any) -> _Reduced | None:
        """Reduce the commonest kind of small tensor, for which no layout has to be worked out."""
        if not self.inline or not (
            small := libraries.BY_NAME[name].to_small(tensor, INLINE_TENSOR)
        ):
            return None
        dtype, shape, data = small
        # Tied tensors look alike, and only those that do are worth the look at their addresses.
        if (twin := self._alike.setdefault((shape, data[:_LOOKED_AT]), tensor)) is not tensor:
            self._views.setdefault(_view_of(twin), twin)
            if (first := self._views.setdefault(_view_of(tensor), tensor)) is not tensor:
                return _alias, (first,)
        if (total := self.inline_bytes + len(data)) > INLINE_TOTAL:
            return None
        self.inline_bytes = total
        return _SIDEBAND, (name, dtype, shape, data)

    def _reduce_torch(self, tensor: Any) -> Any:
        torch, kind = sys.modules["torch"], type(tensor)
        if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            if (plain := libraries.completed(tensor)) is not tensor:
                return _alias, (plain,)
            return torch_parts.reduce_subclass(tensor)
        if (kind is not torch.Tensor or tensor.__dict__) and not tensor.is_nested:
            return _reduce_with_state(tensor)
        if not libraries.is_plain_torch(tensor):
            return torch_parts.reduce(tensor)
        return self._reduce_view("torch", tensor)

    def _reduce_array(self, library: str, array: Any) -> Any:
        dtype = array.dtype
        if type(array).__name__ != "ndarray":
            return NotImplemented  # a subclass has its own state
        if dtype.hasobject or not dtype.itemsize or dtype.isbuiltin == 2:
            return NotImplemented  # pointers, or a dtype that its name does not rebuild
        if dtype.names is not None or dtype.metadata:
            return _retype, (array.view(dtype.str), dtype)
        return self._reduce_view(library, array)

    def _reduce_view(self, library: str, tensor: Any) -> _Reduced:
        first = self._views.setdefault(_view_of(tensor), tensor)
        if first is not tensor and 0 not in tensor.shape:
            return _alias, (first,)  # tied: the pickler remembers `first`, and it moves once
        buffer = libraries.BY_NAME[library].flatten(tensor)
        layout = buffer.layout
        total = self.inline_bytes + layout.nbytes
        small = layout.nbytes <= INLINE_TENSOR and total <= INLINE_TOTAL
        if small and layout.gpu is None and self.inline:
            self.inline_bytes = total
            data = window(buffer.address, layout.nbytes).tobytes() if layout.nbytes else b""
            return _inline, (_SIDEBAND, msgspec.structs.astuple(layout), data)
        self.buffers.append(buffer)
        return _stored, (_SIDEBAND, len(self.buffers) - 1)


def _view_of(tensor: Any) -> tuple[Any, ...]:
    """Return what is equal for two tensors if they are the same view of the same memory."""
    if hasattr(tensor, "data_ptr"):
        signs = tensor.is_conj(), tensor.is_neg()
        return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), signs
    on_host = getattr(tensor, "__array_interface__", None)
    address = on_host["data"][0] if on_host else tensor.data.ptr
    return address, tensor.dtype.str, tensor.shape, tensor.strides


def _reduce_with_state(tensor: Any) -> Any:
    """Reduce a subclass or a tensor with attributes as torch does, but with its data taken out."""
    torch, kind = sys.modules["torch"], type(tensor)
    own = copyreg.dispatch_table.get(kind)
    if own or kind.__reduce_ex__ not in (
        torch.Tensor.__reduce_ex__,
        torch.nn.Parameter.__reduce_ex__,
    ):
        reduced: Any = own(tensor) if own else tensor.__reduce_ex__(5)
        if isinstance(reduced, str):
            return reduced
        if reduced[0] is not torch._tensor._rebuild_from_type_v2 or len(reduced) > 2:
            state = reduced[2] if len(reduced) > 2 else None
            return _by_own_hook, reduced[:2], state, None, None, _set_tensor_state
        _, kind, _, state = reduced[1]
    else:
        state = tensor.__getstate__()
    with torch._C.DisableTorchFunctionSubclass():
        data = tensor.detach()
    requires_grad = isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad
    return _subclass, (kind, data, requires_grad), state, None, None, _set_tensor_state


def _reduce_exception(error: Any) -> Any:
    """Pickle an exception without `cls(*error.args)`, which most custom constructors break."""
    kind: Any = type(error)
    base = builtin_base(kind)
    if (
        not isinstance(kind.__init__, types.FunctionType)
        or kind.__reduce__ is not base.__reduce__
        or kind.__reduce_ex__ is not base.__reduce_ex__
    ):
        return NotImplemented
    args, attributes = take_apart(error)
    return construct, (kind, args), attributes, None, None, _set_attributes


# What the unpickler calls.


def _ref(sideband: Sideband, index: int, *keys: Any) -> Ref[Any]:
    return ItemRef(sideband.refs[index], keys) if keys else sideband.refs[index]


def _live_ref(
    sideband: Sideband, index: int, pickle: bytes, stored: RefId, descriptor: bytes
) -> Ref[Any]:
    ref = sideband.refs[index]
    ref._slot.learn(Packed(pickle, (), stored, None, descriptor, live=True))
    return ref


def _stored(sideband: Sideband, index: int) -> Any:
    return sideband.tensors[index] if index in sideband.tensors else Placeholder(index)


def _inline(sideband: Sideband, fields: tuple[Any, ...], data: bytes) -> Any:
    placeholder = Placeholder(None, Layout(*fields), data)
    if sideband.outline:
        return placeholder
    buffer = placeholder.rebuild()
    sideband.inline_bytes += len(data)
    return buffer.tensor if sideband.place is None else sideband.place(buffer)


def _number(dtype: str, data: bytes) -> Any:
    import numpy

    return numpy.frombuffer(data, dtype)[0]


def _alias(tensor: Any) -> Any:
    if type(tensor) is Placeholder:
        return tensor
    return tensor.detach() if hasattr(tensor, "detach") else tensor.view()


def _retype(array: Any, dtype: Any) -> Any:
    if type(array) is Placeholder:
        array.dtype = dtype
        return array
    return array.view(dtype)


def _subclass(kind: type[torch.Tensor], data: Any, requires_grad: bool) -> Any:
    import torch

    return (
        data
        if type(data) is Placeholder
        else torch.Tensor._make_subclass(kind, data, requires_grad)
    )


def _by_own_hook(rebuild: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    placeholders = [each for each in arguments if type(each) is Placeholder]
    if not placeholders:
        return rebuild(*arguments)
    placeholders[0].state = [each for each in arguments if each is not placeholders[0]]
    return placeholders[0]


def _set_tensor_state(tensor: Any, state: Any) -> None:
    if type(tensor) is Placeholder:
        tensor.state = tensor.state, state
    elif type(tensor).__setstate__ is not sys.modules["torch"].Tensor.__setstate__:
        tensor.__setstate__(state)
    else:
        for attributes in state if type(state) is tuple else [state]:  # the second are slots
            _set_attributes(tensor, attributes or {})


def _set_attributes(obj: object, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        object.__setattr__(obj, name, value)  # a frozen dataclass refuses setattr()


_REBUILDERS = frozenset({_ref, _live_ref, _stored, _inline, _number})
