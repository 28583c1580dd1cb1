"""Stands in for as much of CuPy as actorlite uses, over the stand-in driver's memory."""

import contextlib
import ctypes
import math
import os
import sys
import weakref
from types import SimpleNamespace

import libcuda
import numpy


class _Memory:
    def __init__(self, ptr, size, owner, device_id):
        self.ptr, self.owner, self.device = ptr, owner, SimpleNamespace(id=device_id)


def _alloc(size):
    libcuda.cuInit(0)
    expandable = "STAND_IN_EXPANDABLE" in os.environ
    address = libcuda.allocate(max(size, 1), expandable)
    memory = _Memory(address, size, None, libcuda.visible.index(libcuda.current()))
    if not expandable:
        weakref.finalize(memory, libcuda.cuMemFree_v2, address).atexit = False
    return memory


class _Stream(contextlib.nullcontext):
    ptr = 0


@contextlib.contextmanager
def _device(index):
    previous, libcuda._thread.gpu = libcuda.current(), libcuda.visible[index]
    yield
    libcuda._thread.gpu = previous


cuda = sys.modules["cupy.cuda"] = SimpleNamespace(
    alloc=_alloc,
    Device=_device,
    UnownedMemory=_Memory,
    MemoryPointer=lambda memory, _: memory,
    Stream=SimpleNamespace(null=_Stream()),
    get_current_stream=lambda _: cuda.Stream.null,
)


class ndarray:
    base = None

    def __init__(self, shape, dtype, memory=None, strides=None):
        nbytes = math.prod(shape) * numpy.dtype(dtype).itemsize
        self.data = memory or _alloc(nbytes)
        self.device = self.data.device
        raw = (ctypes.c_char * nbytes).from_address(self.data.ptr)
        self.host = numpy.ndarray(shape, dtype, raw, strides=strides)

    def __getattr__(self, name):
        if name not in ("shape", "dtype", "strides", "itemsize", "nbytes", "flags", "sum"):
            raise AttributeError(name)
        return getattr(self.host, name)

    def __getitem__(self, key):
        return self.host[key]

    def __setitem__(self, key, value):
        self.host[key] = getattr(value, "host", value)

    def __eq__(self, other):
        return self.host == other.host


int32 = numpy.int32


def arange(*args, **kwargs):
    return asarray(numpy.arange(*args, **kwargs))


def asarray(values):
    array = ndarray(values.shape, values.dtype)
    array.host[...] = values
    return array
