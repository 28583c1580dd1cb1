"""Prepares many copies once, so that they can be run again and again."""

import array
import threading
from collections.abc import Iterable, Iterator

from actorlite_transports.memory import cuda, kernels
from actorlite_transports.memory.region import copy_on_host

Move = tuple[int, int, int]  # (target, source, nbytes)

# Each copy costs a launch and a gap on the GPU, so from this many on they share one kernel.
FEWEST_FOR_A_KERNEL = 16
_KERNEL_AT_ONCE = 4096
_BYTES_A_BLOCK = 128 << 10
_THREADS = 1024

# Each block of threads copies one row of the table: (target, source, nbytes). The constants are
# multiples of `_THREADS`.
_KERNEL = b"""
.version 6.0
.target sm_60
.address_size 64
.visible .entry copy(.param .u64 table, .param .u64 target_base, .param .u64 source_base) {
    .reg .pred %is;
    .reg .b32 %n, %v<16>;
    .reg .b64 %row, %target, %source, %size, %wide, %at, %to, %from;

    ld.param.u64 %row, [table];
    mov.u32 %n, %ctaid.x;
    mad.wide.u32 %row, %n, 24, %row;
    ld.global.u64 %target, [%row];
    ld.global.u64 %source, [%row + 8];
    ld.global.u64 %size, [%row + 16];
    ld.param.u64 %to, [target_base];
    ld.param.u64 %from, [source_base];
    add.u64 %target, %target, %to;
    add.u64 %source, %source, %from;

    // The first %wide bytes go 16 at a time. That is none unless both sides are aligned.
    or.b64 %at, %target, %source;
    and.b64 %at, %at, 15;
    setp.eq.u64 %is, %at, 0;
    and.b64 %wide, %size, -16;
    selp.b64 %wide, %wide, 0, %is;
    mov.u32 %n, %tid.x;
    mul.wide.u32 %at, %n, 16;
FOUR_AT_ONCE:
    add.u64 %to, %at, 49152;
    setp.ge.u64 %is, %to, %wide;
    @%is bra ONE_AT_ONCE;
    add.u64 %from, %source, %at;
    add.u64 %to, %target, %at;
    ld.global.v4.b32 {%v0, %v1, %v2, %v3}, [%from];
    ld.global.v4.b32 {%v4, %v5, %v6, %v7}, [%from + 16384];
    ld.global.v4.b32 {%v8, %v9, %v10, %v11}, [%from + 32768];
    ld.global.v4.b32 {%v12, %v13, %v14, %v15}, [%from + 49152];
    st.global.v4.b32 [%to], {%v0, %v1, %v2, %v3};
    st.global.v4.b32 [%to + 16384], {%v4, %v5, %v6, %v7};
    st.global.v4.b32 [%to + 32768], {%v8, %v9, %v10, %v11};
    st.global.v4.b32 [%to + 49152], {%v12, %v13, %v14, %v15};
    add.u64 %at, %at, 65536;
    bra FOUR_AT_ONCE;
ONE_AT_ONCE:
    setp.ge.u64 %is, %at, %wide;
    @%is bra THE_REST;
    add.u64 %from, %source, %at;
    add.u64 %to, %target, %at;
    ld.global.v4.b32 {%v0, %v1, %v2, %v3}, [%from];
    st.global.v4.b32 [%to], {%v0, %v1, %v2, %v3};
    add.u64 %at, %at, 16384;
    bra ONE_AT_ONCE;
THE_REST:
    cvt.u64.u32 %at, %n;
    add.u64 %at, %at, %wide;
BYTE:
    setp.ge.u64 %is, %at, %size;
    @%is ret;
    add.u64 %from, %source, %at;
    add.u64 %to, %target, %at;
    ld.global.u8 %v0, [%from];
    st.global.u8 [%to], %v0;
    add.u64 %at, %at, 1024;
    bra BYTE;
}
"""


class Batch:
    """Holds copies whose addresses are relative to the two bases that `run` takes.

    `gpu` is the one that either side is on, and `within` says that a kernel there can reach both.
    """

    def __init__(self, moves: Iterable[Move], gpu: str | None, within: bool) -> None:
        self._gpu = gpu
        self._moves = list(moves)  # neighbours are not merged: CUDA copies within one allocation
        self._suits_a_kernel = within and len(self._moves) >= FEWEST_FOR_A_KERNEL
        self._runs = 0
        self._uploading = threading.RLock()
        self._table: kernels.Table | None = None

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
        if not pays or (kernel := kernels.load(gpu, _KERNEL)) is None:
            cuda.enqueue_copies(gpu, stream, moves)
            return
        with self._uploading:
            table = self._table = self._table or _upload(gpu, self._moves)
        table.launch(kernel, _THREADS, stream, target_base, source_base)


def _upload(gpu: str, moves: list[Move]) -> kernels.Table:
    rows = array.array("Q")
    for target, source, nbytes in moves:
        for start in range(0, nbytes, _BYTES_A_BLOCK):
            size = min(nbytes - start, _BYTES_A_BLOCK)
            rows.extend(((target + start) % kernels.WRAP, (source + start) % kernels.WRAP, size))
    return kernels.Table(gpu, rows, 3)
