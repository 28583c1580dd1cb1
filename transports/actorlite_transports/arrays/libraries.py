"""Puts torch, NumPy and CuPy behind one interface, which maps tensors to layouts and back."""

import contextlib
import ctypes
import functools
import importlib
import operator
import sys
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

from actorlite_transports.arrays import streams
from actorlite_transports.memory import cuda
from actorlite_transports.memory.layout import Layout, is_dense
from actorlite_transports.memory.region import memory_from, window

Small = tuple[str, tuple[int, ...], bytes]  # a tensor's dtype, shape and elements, in C order

# These keep the GIL, since giving it up would cost more than a small copy does.
_address, _size = ctypes.c_void_p, ctypes.c_ssize_t
_read = ctypes.PYFUNCTYPE(ctypes.py_object, _address, _size)(
    ("PyBytes_FromStringAndSize", ctypes.pythonapi)
)
_write = ctypes.PYFUNCTYPE(None, _address, _address, _size)(("memmove", ctypes.PyDLL(None)))

# The commonest dtypes that `__cuda_array_interface__` can spell, which saves two steps.
_TYPE_CODES = {"uint8": "|u1", "int32": "<i4", "int64": "<i8", "float16": "<f2", "float32": "<f4"}

_module = functools.cache(importlib.import_module)  # several times as quick as `import`


class Buffer(NamedTuple):
    """Describes a tensor as one run of bytes. `address` is good while `tensor` lives."""

    layout: Layout
    address: int
    tensor: Any


class Library:
    """Handles one library's tensors. A `stream` is one of its own, or None for the default."""

    def describe(self, tensor: Any) -> Buffer:
        """Describe the tensor as it lies. It is one run of bytes only if `is_flat` says so."""
        raise NotImplementedError

    def is_flat(self, tensor: Any) -> bool:
        return is_dense(tensor.shape, tensor.strides, tensor.itemsize)

    def address(self, tensor: Any) -> int:
        return self.describe(tensor).address

    def storage(self, tensor: Any) -> Any:
        """Return an object that lives as long as any view of the tensor, and has an `address`."""
        return tensor if tensor.base is None else tensor.base

    def byte_strides(self, tensor: Any) -> tuple[int, ...]:
        return tuple(tensor.strides)

    def has_lazy_sign(self, tensor: Any) -> bool:
        """Return whether a conjugation or negation has yet to be applied to its bytes."""
        return False

    def why_unreadable(self, tensor: Any) -> str | None:
        """Say why its elements are not all in its memory, if they are not."""
        return None

    def same_bits(self, tensor: Any, other: Any, stream: Any) -> bool:
        """Compare two tensors of one shape and dtype. `other` may be on the host."""
        raise NotImplementedError

    def flatten(self, tensor: Any) -> Buffer:
        """Return the tensor as one run of bytes, copying it only if `is_flat` is false."""
        if reason := self.why_unreadable(tensor):
            raise ValueError(reason)
        return self.describe(tensor if self.is_flat(tensor) else self._compact(tensor))

    def _compact(self, tensor: Any) -> Any:
        return tensor.copy()

    def to_small(self, tensor: Any, most: int) -> Small | None:
        """Copy out an ordinary, contiguous host tensor of at most `most` bytes, the quick way."""
        return None

    def from_small(self, dtype: str, shape: tuple[int, ...], data: bytes) -> Any:
        raise NotImplementedError

    def empty(self, layout: Layout, gpu: str | None, stream: Any) -> Buffer:
        raise NotImplementedError

    def wrap(self, layout: Layout, address: int, gpu: str | None, keep: object) -> Any:
        """Make a tensor over existing memory. `keep` lives as long as it and its views do."""
        raise NotImplementedError

    def strided(self, row: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        """Return a view of a one-dimensional tensor. The strides are in bytes."""
        raise NotImplementedError

    def assign(self, pairs: Iterable[tuple[Any, Any]], stream: Any) -> None:
        """Copy each (target, source), and convert the dtype. The targets are on one device."""
        raise NotImplementedError

    def stream_handle(self, stream: Any) -> int:
        return 0

    def on_stream(self, stream: Any) -> contextlib.AbstractContextManager[object]:
        return stream or contextlib.nullcontext()

    def version(self, tensor: Any) -> int | None:
        """Return the count of in-place changes, if the library keeps one."""
        return None

    def mark_changed(self, tensor: Any) -> None:
        """Tell the library that we have written to the tensor's memory."""


class Torch(Library):
    def describe(self, tensor: Any) -> Buffer:
        gpu = cuda.gpus()[tensor.get_device()] if tensor.is_cuda else None
        dtype = _torch_name(tensor.dtype)
        layout = Layout("torch", dtype, tuple(tensor.shape), tensor.stride(), tensor.nbytes, gpu)
        return Buffer(layout, tensor.data_ptr(), tensor)

    def flatten(self, tensor: Any) -> Buffer:
        """Do as for any library, but with few calls for a tensor that needs nothing done."""
        buffer = self.describe(tensor)
        if tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
            storage, address = tensor.untyped_storage(), buffer.address
            if address and address + buffer.layout.nbytes <= storage.data_ptr() + storage.nbytes():
                return buffer
        return super().flatten(tensor)

    def is_flat(self, tensor: Any) -> bool:
        dense = tensor.is_contiguous() or is_dense(tensor.shape, tensor.stride())
        return dense and not self.has_lazy_sign(tensor)

    def address(self, tensor: Any) -> int:
        return int(tensor.data_ptr())

    def storage(self, tensor: Any) -> Any:
        return tensor.untyped_storage()

    def byte_strides(self, tensor: Any) -> tuple[int, ...]:
        return _times(tensor.stride(), tensor.itemsize)

    def has_lazy_sign(self, tensor: Any) -> bool:
        return bool(tensor.is_conj() or tensor.is_neg())

    def why_unreadable(self, tensor: Any) -> str | None:
        if not (count := tensor.numel()):
            return None
        if not tensor.is_contiguous():
            count = 1 + sum(map(operator.mul, tensor.shape, tensor.stride())) - sum(tensor.stride())
        needs = (tensor.storage_offset() + count) * tensor.element_size()
        has = tensor.untyped_storage().nbytes() if tensor.data_ptr() else 0
        if has >= needs:
            return None
        return f"its storage has been freed or shrunk: it needs {needs:,} bytes, and has {has:,}"

    def same_bits(self, tensor: Any, other: Any, stream: Any) -> bool:
        import torch

        with self.on_stream(stream):
            pair = (each.detach().to(tensor.device) for each in (tensor, other))
            rows = (
                self._compact(each).reshape(-1).as_strided((each.numel(),), (1,)) for each in pair
            )
            return torch.equal(*(row.view(torch.uint8) for row in rows))

    def _compact(self, tensor: Any) -> Any:
        return tensor.detach().resolve_conj().resolve_neg().contiguous()

    def to_small(self, tensor: Any, most: int) -> Small | None:
        if not tensor.is_cpu or tensor.layout is not sys.modules["torch"].strided:
            return None
        if tensor.is_nested or not 0 < (nbytes := tensor.nbytes) <= most:
            return None
        if tensor.is_quantized or tensor.__dict__ or not tensor.is_contiguous():
            return None
        storage, address = tensor.untyped_storage(), tensor.data_ptr()
        is_there = address and address + nbytes <= storage.data_ptr() + storage.nbytes()
        if not is_there or tensor.is_conj() or tensor.is_neg():
            return None
        return _torch_name(tensor.dtype), tuple(tensor.shape), _read(address, nbytes)

    def from_small(self, dtype: str, shape: tuple[int, ...], data: bytes) -> Any:
        torch = _module("torch")
        tensor = torch.empty(shape, dtype=getattr(torch, dtype), device=_torch_device(None))
        _write(tensor.data_ptr(), data, len(data))
        return tensor

    def empty(self, layout: Layout, gpu: str | None, stream: Any) -> Buffer:
        import torch

        if torch.is_inference_mode_enabled():  # the tensor must not depend on who allocates it
            with torch.inference_mode(False):
                return self.empty(layout, gpu, stream)
        dtype, device = getattr(torch, layout.dtype), _torch_device(gpu)
        with cuda.on_if_any(gpu), self.on_stream(stream):  # the allocator ties memory to a stream
            tensor = torch.empty_strided(layout.shape, layout.strides, dtype=dtype, device=device)
        return Buffer(layout, tensor.data_ptr(), tensor)

    def wrap(self, layout: Layout, address: int, gpu: str | None, keep: object) -> Any:
        torch = _module("torch")
        if torch.is_inference_mode_enabled():  # as in `empty`
            with torch.inference_mode(False):
                return self.wrap(layout, address, gpu, keep)
        dtype = getattr(torch, layout.dtype)
        if gpu is None:
            count = layout.nbytes // dtype.itemsize
            tensor = torch.frombuffer(memory_from(address, keep), dtype=dtype, count=count)
            is_row = layout.strides == (1,)
            return tensor if is_row else tensor.as_strided_(layout.shape, layout.strides)
        code = _TYPE_CODES.get(layout.dtype)
        count = layout.nbytes // dtype.itemsize if code else layout.nbytes
        memory = {"shape": (count,), "typestr": code or "|u1", "data": (address, False)}
        source = types.SimpleNamespace(__cuda_array_interface__={**memory, "version": 2}, keep=keep)
        raw = torch.as_tensor(source, device=_torch_device(gpu))
        if code:
            return raw if layout.strides == (1,) else raw.as_strided_(layout.shape, layout.strides)
        tensor = torch.empty(0, dtype=dtype, device=raw.device)
        return tensor.set_(raw.untyped_storage(), 0, layout.shape, layout.strides)

    def strided(self, row: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        return row.as_strided(shape, [stride // row.itemsize for stride in strides])

    def assign(self, pairs: Iterable[tuple[Any, Any]], stream: Any) -> None:
        import torch

        with self.on_stream(stream), torch.inference_mode():  # any tensor may be written in it
            for target, source in pairs:
                target.copy_(source)

    def stream_handle(self, stream: Any) -> int:
        return 0 if stream is None else int(stream.cuda_stream)

    def on_stream(self, stream: Any) -> contextlib.AbstractContextManager[object]:
        return streams.in_torch(stream)

    def version(self, tensor: Any) -> int | None:
        return None if tensor.is_inference() else int(tensor._version)

    def mark_changed(self, tensor: Any) -> None:
        import torch

        if not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)


def is_plain_torch(tensor: Any) -> bool:
    """Return whether a tensor's elements are simply in its storage, on the CPU or a CUDA GPU."""
    torch = sys.modules["torch"]
    return bool(
        type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and tensor.layout is torch.strided
        and (tensor.is_cpu or tensor.is_cuda)
        and not (tensor.is_quantized or tensor.is_nested)
    )


def host_address(library: str, tensor: Any) -> int:
    """Return where a tensor's elements are, or 0 unless they are simply in host memory."""
    if library == "torch":
        return int(tensor.data_ptr()) if tensor.is_cpu and is_plain_torch(tensor) else 0
    return int(tensor.__array_interface__["data"][0]) if library == "numpy" else 0


def completed(tensor: Any) -> Any:
    """Wait for the collective that will fill a tensor, if any, and return the plain tensor."""
    collectives = sys.modules.get("torch.distributed._functional_collectives")
    pending = issubclass(type(tensor), getattr(collectives, "AsyncCollectiveTensor", ()))
    return tensor.trigger_wait() if pending else tensor


@functools.lru_cache(1024)
def _times(strides: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(stride * itemsize for stride in strides)


@functools.cache
def _torch_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


@functools.cache
def _torch_device(gpu: str | None) -> Any:
    return sys.modules["torch"].device("cpu" if gpu is None else f"cuda:{cuda.index_of(gpu)}")


class NumPy(Library):
    def describe(self, tensor: Any) -> Buffer:
        layout = _array_layout("numpy", tensor, None)
        return Buffer(layout, tensor.__array_interface__["data"][0], tensor)

    def is_flat(self, tensor: Any) -> bool:
        return bool(tensor.flags.c_contiguous or super().is_flat(tensor))

    def to_small(self, tensor: Any, most: int) -> Small | None:
        dtype = tensor.dtype
        is_number = dtype.kind in "biufc" and dtype.isbuiltin != 2
        if not is_number or dtype.metadata or dtype.names or not 0 < tensor.nbytes <= most:
            return None
        return (dtype.str, tensor.shape, tensor.tobytes()) if tensor.flags.c_contiguous else None

    def from_small(self, dtype: str, shape: tuple[int, ...], data: bytes) -> Any:
        return _module("numpy").ndarray(shape, dtype, data).copy()

    def empty(self, layout: Layout, gpu: str | None, stream: Any) -> Buffer:
        import numpy

        array: Any = numpy.ndarray(layout.shape, layout.dtype, strides=_byte_strides(layout))
        return Buffer(layout, array.__array_interface__["data"][0], array)

    def wrap(self, layout: Layout, address: int, gpu: str | None, keep: object) -> Any:
        import numpy

        base = numpy.frombuffer(window(address, layout.nbytes, keep), numpy.uint8)
        return numpy.ndarray(layout.shape, layout.dtype, base, strides=_byte_strides(layout))

    def strided(self, row: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        return _module("numpy").ndarray(shape, row.dtype, row, strides=strides)

    def assign(self, pairs: Iterable[tuple[Any, Any]], stream: Any) -> None:
        for target, source in pairs:
            is_structured = target.dtype.kind == "V" or target.dtype.names
            (target.view(source.dtype) if is_structured else target)[...] = source

    def same_bits(self, tensor: Any, other: Any, stream: Any) -> bool:
        return bool(tensor.view(other.dtype).tobytes() == other.tobytes())


class CuPy(Library):
    def describe(self, tensor: Any) -> Buffer:
        layout = _array_layout("cupy", tensor, cuda.gpus()[tensor.device.id])
        return Buffer(layout, tensor.data.ptr, tensor)

    def is_flat(self, tensor: Any) -> bool:
        return bool(tensor.flags.c_contiguous or super().is_flat(tensor))

    def empty(self, layout: Layout, gpu: str | None, stream: Any) -> Buffer:
        import cupy

        assert gpu is not None
        with cuda.on(gpu), stream or cupy.cuda.Stream.null:
            memory = cupy.cuda.alloc(layout.nbytes)
            array = cupy.ndarray(layout.shape, layout.dtype, memory, _byte_strides(layout))
        return Buffer(layout, memory.ptr, array)

    def wrap(self, layout: Layout, address: int, gpu: str | None, keep: object) -> Any:
        import cupy

        assert gpu is not None
        memory = cupy.cuda.UnownedMemory(address, layout.nbytes, keep, cuda.index_of(gpu))
        pointer = cupy.cuda.MemoryPointer(memory, 0)
        return cupy.ndarray(layout.shape, layout.dtype, pointer, _byte_strides(layout))

    def strided(self, row: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
        return _module("cupy").ndarray(shape, row.dtype, row.data, strides)

    def assign(self, pairs: Iterable[tuple[Any, Any]], stream: Any) -> None:
        import cupy

        for target, source in pairs:
            with cuda.on(cuda.gpus()[target.device.id]), stream or cupy.cuda.Stream.null:
                target[...] = cupy.asarray(source)

    def same_bits(self, tensor: Any, other: Any, stream: Any) -> bool:
        import cupy

        with cuda.on(cuda.gpus()[tensor.device.id]), stream or cupy.cuda.Stream.null:
            pair = (cupy.ascontiguousarray(cupy.asarray(each)) for each in (tensor, other))
            return bool(cupy.array_equal(*(each.reshape(-1).view("u1") for each in pair)))

    def stream_handle(self, stream: Any) -> int:
        return 0 if stream is None else int(stream.ptr)


class Bytes(Library):
    """Lets a large pickle be stored and read like a tensor."""

    def wrap(self, layout: Layout, address: int, gpu: str | None, keep: object) -> Any:
        return window(address, layout.nbytes, keep)


BY_NAME: dict[str, Library] = {"torch": Torch(), "numpy": NumPy(), "cupy": CuPy(), "bytes": Bytes()}


BY_EXACT_TYPE: dict[type, str] = {}  # each library's own class, once `name_of` has met it


def name_of(value: object) -> str | None:
    """Return the name of the library that `value` is a tensor of, without importing any."""
    for name, kind in (("torch", "Tensor"), ("numpy", "ndarray"), ("cupy", "ndarray")):
        base: Any = getattr(sys.modules.get(name), kind, ())
        if issubclass(type(value), base):
            BY_EXACT_TYPE[base] = name
            return name
    return None


def is_numpy_number(value: Any) -> bool:
    return isinstance(value, sys.modules["numpy"].generic) and value.dtype.kind in "biufc"


@functools.lru_cache(256)
def dtype_name(dtype: Any) -> str:
    """Spell a dtype as torch does where it has that type. A structured one is just its size."""
    plain = dtype.isnative and dtype.kind in "biufc"
    return str(dtype.name if plain else dtype.str)


def _array_layout(library: Any, array: Any, gpu: str | None) -> Layout:
    strides = tuple(max(stride, 0) // array.itemsize for stride in array.strides)
    return Layout(library, dtype_name(array.dtype), array.shape, strides, array.nbytes, gpu)


def _byte_strides(layout: Layout) -> tuple[int, ...] | None:
    return tuple(n * layout.itemsize for n in layout.strides) if layout.nbytes else None
