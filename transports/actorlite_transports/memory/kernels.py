"""Loads and launches our CUDA kernels. Each block of threads does one row of a table."""

import array
import ctypes
import functools
import logging

from actorlite_transports.memory import cuda
from actorlite_transports.memory.arena import Arena
from actorlite_transports.memory.device import DeviceSlab
from actorlite_transports.memory.driver import CudaError, check, value_of

WRAP = 1 << 64  # a table's numbers are unsigned

log = logging.getLogger("actorlite")


@functools.cache
def load(gpu: str, source: bytes) -> int | None:
    """Return the kernel `copy` of some PTX. The driver compiles that, so it needs no toolkit."""
    try:
        with cuda.on(gpu) as cu:
            module = value_of(cu.cuModuleLoadData, source)
            return value_of(cu.cuModuleGetFunction, module, b"copy")
    except CudaError as error:
        log.warning("Tensors are copied one by one, as CUDA cannot load our kernel: %s", error)
        return None


class Table:
    """Holds a kernel's rows on its GPU. Keep it until each launch has run."""

    def __init__(self, gpu: str, numbers: "array.array[int]", columns: int) -> None:
        nbytes, side = len(numbers) * numbers.itemsize, cuda.side_stream(gpu)
        self._gpu = gpu
        self._rows = len(numbers) // columns
        self._block = _tables(gpu).allocate(nbytes)
        cuda.enqueue_copies(gpu, side, [(self._block.address, numbers.buffer_info()[0], nbytes)])
        cuda.Fence(gpu, side).wait()

    def launch(self, kernel: int, threads: int, stream: int, *arguments: int) -> None:
        """Queue the kernel, with this table's address before its other arguments."""
        values = (ctypes.c_uint64 * (1 + len(arguments)))(self._block.address, *arguments)
        first = ctypes.addressof(values)
        pointers = type(values)(*range(first, first + ctypes.sizeof(values), 8))
        grid, block = (self._rows, 1, 1), (threads, 1, 1)
        with cuda.on(self._gpu) as cu:
            check(cu.cuLaunchKernel(kernel, *grid, *block, 0, stream, pointers, None))


@functools.cache
def _tables(gpu: str) -> Arena:
    """Return a few MiB that are kept for good, since freeing GPU memory waits for every kernel."""
    return Arena(functools.partial(DeviceSlab, gpu))
