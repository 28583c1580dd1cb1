"""Turns torch tensors and NumPy arrays into a layout and an address, and back."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

from actorlite_transports import cuda
from actorlite_transports.arena import Arena
from actorlite_transports.layout import Layout, is_dense
from actorlite_transports.memory import window

if TYPE_CHECKING:
    import numpy.typing as npt
    import torch

# Fresh pages cost several times the copy that fills them, so tensors of this size and over land
# in memory that earlier reads have warmed. Below it, malloc already reuses its pages.
POOLED_FROM = 64 << 10


class Flat(NamedTuple):
    """A tensor as one run of bytes. `address` is good while `tensor` lives."""

    layout: Layout
    address: int
    tensor: Any


def flatten_torch(tensor: torch.Tensor) -> Flat:
    """Copies only if the elements have gaps or overlap, or a lazy sign is to be applied."""
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.detach().resolve_conj().resolve_neg()
    if not tensor.is_contiguous() and not is_dense(tensor.shape, tensor.stride()):
        tensor = tensor.detach().contiguous()
    gpu = cuda.uuid_of(tensor.get_device()) if tensor.is_cuda else None
    dtype = str(tensor.dtype).removeprefix("torch.")
    layout = Layout("torch", dtype, tuple(tensor.shape), tensor.stride(), tensor.nbytes, gpu)
    return Flat(layout, tensor.data_ptr(), tensor)


def flatten_numpy(array: npt.NDArray[Any]) -> Flat:
    """A structured dtype is described by its size alone."""
    if not array.flags.c_contiguous and not is_dense(array.shape, array.strides, array.itemsize):
        array = array.copy()
    layout = Layout("numpy", array.dtype.str, array.shape, array.strides, array.nbytes)
    return Flat(layout, array.__array_interface__["data"][0], array)


def allocate(layout: Layout, pool: Arena | None) -> Flat:
    """An unfilled host tensor of this layout."""
    if pool is not None and (layout.nbytes >= POOLED_FROM or layout.library == "bytes"):
        block = pool.allocate(layout.nbytes)
        return Flat(
            layout, block.address, wrap(layout, window(block.address, layout.nbytes, block))
        )
    if layout.library == "numpy":
        import numpy

        strides = layout.strides if layout.nbytes else None
        array: Any = numpy.ndarray(layout.shape, layout.dtype, strides=strides)
        return Flat(layout, array.__array_interface__["data"][0], array)
    return _allocate_torch(layout, "cpu")


def allocate_on_gpu(layout: Layout, stream: torch.cuda.Stream) -> Flat:
    """For helper threads: it leaves `stream` current. torch's allocator ties memory to a stream."""
    import torch

    torch.cuda.set_stream(stream)
    return _allocate_torch(layout, stream.device)


def _allocate_torch(layout: Layout, device: str | torch.device) -> Flat:
    import torch

    dtype = getattr(torch, layout.dtype)
    tensor = torch.empty_strided(layout.shape, layout.strides, dtype=dtype, device=device)
    return Flat(layout, tensor.data_ptr(), tensor)


def wrap(layout: Layout, data: memoryview) -> Any:
    """A tensor over existing host bytes."""
    if layout.library == "bytes":
        return data
    if layout.library == "numpy":
        import numpy

        base = numpy.frombuffer(data, numpy.uint8)
        return numpy.ndarray(layout.shape, layout.dtype, base, strides=layout.strides)
    import torch

    count = math.prod(layout.shape)
    tensor = torch.frombuffer(data, dtype=getattr(torch, layout.dtype), count=count)
    return tensor.as_strided_(layout.shape, layout.strides)


def upload(tensor: torch.Tensor, stream: torch.cuda.Stream) -> torch.Tensor:
    import torch

    with torch.cuda.stream(stream):
        return tensor.to(stream.device)
