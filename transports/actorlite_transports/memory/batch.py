"""Prepares many copies once, so that they can be run again and again."""

import array
import functools
import logging
import threading
from collections.abc import Iterable, Iterator
from typing import Any

from actorlite_transports.memory import cuda
from actorlite_transports.memory.region import copy_on_host

Move = tuple[int, int, int]  # (target, source, nbytes)

# Each copy costs a launch and a gap on the GPU, so from this many on they share one kernel.
FEWEST_FOR_A_KERNEL = 16
_KERNEL_AT_ONCE = 4096
_BYTES_A_BLOCK = 128 << 10
_THREADS = 1024
_WRAP = 1 << 64

_KERNEL = """
extern "C" __global__ void copy_many(
    const unsigned long long* table, unsigned long long to_base, unsigned long long from_base
) {
    const unsigned long long* row = table + 3ull * blockIdx.x;
    const unsigned long long to = to_base + row[0], from = from_base + row[1];
    const unsigned size = (unsigned)row[2], wide = (to | from) % 16 ? 0 : size / 16;
    #pragma unroll 4
    for (unsigned n = threadIdx.x; n < wide; n += blockDim.x)
        ((uint4*)to)[n] = ((const uint4*)from)[n];
    for (unsigned n = 16 * wide + threadIdx.x; n < size; n += blockDim.x)
        ((char*)to)[n] = ((const char*)from)[n];
}
"""

log = logging.getLogger("actorlite")


class Batch:
    """Holds copies whose addresses are relative to the two bases that `run` takes.

    `gpu` is the one that either side is on, and `within` says that both are.
    """

    def __init__(self, moves: Iterable[Move], gpu: str | None, within: bool) -> None:
        self._gpu = gpu
        self._moves = list(moves)  # neighbours are not merged: CUDA copies within one allocation
        self._suits_a_kernel = within and len(self._moves) >= FEWEST_FOR_A_KERNEL
        self._runs = 0
        self._uploading = threading.RLock()
        self._table: tuple[Any, int] | None = None  # the kernel's rows on the GPU, and their count

    def moves(self, target_base: int, source_base: int) -> Iterator[Move]:
        return ((target_base + at, source_base + of, n) for at, of, n in self._moves)

    def run(self, target_base: int, source_base: int, stream: int, keep: object = None) -> None:
        """Make the copies, or on a GPU queue them. Keep the batch until they have run.

        `keep` owns the memory on both sides. See `copy_on_host`.
        """
        gpu, self._runs = self._gpu, self._runs + 1
        moves = self.moves(target_base, source_base)
        if gpu is None:
            copy_on_host(list(moves), keep)
            return
        # Uploading the table costs more than a few copies, so it has to be used again.
        pays = self._suits_a_kernel and (self._runs > 1 or len(self._moves) >= _KERNEL_AT_ONCE)
        if not pays or _kernel(gpu) is None:
            cuda.enqueue_copies(gpu, stream, moves)
            return
        import numpy

        with self._uploading:
            table, rows = self._table = self._table or _upload(gpu, self._moves)
        arguments = tuple(map(numpy.uint64, (table.ptr, target_base, source_base)))
        with cuda.on(gpu), cuda.in_cupy(stream):
            _kernel(gpu)((rows,), (_THREADS,), arguments)


def _upload(gpu: str, moves: list[Move]) -> tuple[Any, int]:
    import cupy

    rows = array.array("Q")
    for target, source, nbytes in moves:
        for start in range(0, nbytes, _BYTES_A_BLOCK):
            size = min(nbytes - start, _BYTES_A_BLOCK)
            rows.extend(((target + start) % _WRAP, (source + start) % _WRAP, size))
    nbytes, side = len(rows) * rows.itemsize, cuda.side_stream(gpu)
    with cuda.on(gpu):
        table = cupy.cuda.Memory(nbytes)  # not from a pool, which may reuse it too soon
    cuda.enqueue_copies(gpu, side, [(table.ptr, rows.buffer_info()[0], nbytes)])
    cuda.Fence(gpu, side).wait()
    return table, len(rows) // 3


@functools.cache
def _kernel(gpu: str) -> Any:
    try:
        import cupy

        with cuda.on(gpu):
            kernel = cupy.RawKernel(_KERNEL, "copy_many")
            kernel.compile()
    except Exception as error:
        log.warning("Tensors are copied one by one, as CuPy cannot compile: %s", error)
        return None
    return kernel
