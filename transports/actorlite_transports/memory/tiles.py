"""Copies many 2-D blocks within one GPU by a single kernel, which can also narrow float32.

torch takes a launch for each block, and moves a slice of columns one element at a time.
"""

import array
import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from actorlite_transports.memory import kernels

UNIT = 16  # the bytes of the source that a thread reads at once
# By the source's dtype and the target's: the instruction that rounds two numbers, as torch does.
CASTS = {
    ("float32", "bfloat16"): "cvt.rn.bf16x2.f32",
    ("float32", "float16"): "cvt.rn.f16x2.f32",
}
_THREADS = 256
_AT_ONCE = 4  # units that a thread reads before it writes any
_UNITS_A_TILE = 16 << 10

Cast = tuple[str, str] | None


class Tile(NamedTuple):
    """Describes rows of `width` units. Addresses and pitches are multiples of a unit's size."""

    target: int
    source: int
    target_pitch: int
    source_pitch: int
    width: int
    rows: int


class Tiles:
    """Holds tiles that all take the same cast. Keep it until they have been copied."""

    def __init__(self, gpu: str, cast: Cast, tiles: Iterable[Tile]) -> None:
        kernel, numbers = kernel_for(gpu, cast), array.array("Q")
        assert kernel is not None
        for tile in tiles:
            for small in split(tile, cast):
                numbers.extend(number % kernels.WRAP for number in small)
        self._kernel = kernel
        self._table = kernels.Table(gpu, numbers, len(Tile._fields))

    def run(self, stream: int) -> None:
        self._table.launch(self._kernel, _THREADS, stream)


def kernel_for(gpu: str, cast: Cast) -> int | None:
    return kernels.load(gpu, _source(cast))


def target_unit(cast: Cast) -> int:
    return UNIT if cast is None else UNIT // 2


def split(tile: Tile, cast: Cast) -> Iterator[Tile]:
    """Cut a tile into those that one block of threads copies."""
    target, source, target_pitch, source_pitch, width, rows = tile
    most_rows, unit = max(_UNITS_A_TILE // width, 1), target_unit(cast)
    for y in range(0, rows, most_rows):
        to, of, height = target + y * target_pitch, source + y * source_pitch, rows - y
        for x in range(0, width, _UNITS_A_TILE):
            size = min(width - x, _UNITS_A_TILE), min(height, most_rows)
            yield Tile(to + x * unit, of + x * UNIT, target_pitch, source_pitch, *size)


@functools.cache
def _source(cast: Cast) -> bytes:
    """Return the kernel's PTX. Thread t takes units t, t + `_THREADS` and so on, row after row."""
    reads, writes = "", ""
    for n in range(_AT_ONCE):
        a, b, c, d = (f"%v{4 * n + k}" for k in range(4))
        reads += f"""
            setp.lt.u32 %is{n}, %unit, %count;
            div.u32 %y, %unit, %width;
            mul.lo.u32 %x, %y, %width;
            sub.u32 %x, %unit, %x;
            cvt.u64.u32 %row, %y;
            mad.lo.u64 %from, %row, %source_pitch, %source;
            mad.wide.u32 %from, %x, {UNIT}, %from;
            mad.lo.u64 %to{n}, %row, %target_pitch, %target;
            mad.wide.u32 %to{n}, %x, {target_unit(cast)}, %to{n};
            @%is{n} ld.global.v4.b32 {{{a}, {b}, {c}, {d}}}, [%from];
            add.u32 %unit, %unit, {_THREADS};"""
        if cast is None:
            writes += f"@%is{n} st.global.v4.b32 [%to{n}], {{{a}, {b}, {c}, {d}}};"
        else:  # its first operand goes to the upper half
            writes += f"""
                {CASTS[cast]} %x, {b}, {a};
                {CASTS[cast]} %y, {d}, {c};
                @%is{n} st.global.v2.b32 [%to{n}], {{%x, %y}};"""
    return f"""
        .version 7.0
        .target {"sm_60" if cast is None else "sm_80"}
        .address_size 64
        .visible .entry copy(.param .u64 table) {{
            .reg .pred %is<{_AT_ONCE}>;
            .reg .b32 %unit, %count, %width, %x, %y, %v<{4 * _AT_ONCE}>;
            .reg .b64 %row, %target, %source, %target_pitch, %source_pitch, %from, %to<{_AT_ONCE}>;

            ld.param.u64 %row, [table];
            mov.u32 %x, %ctaid.x;
            mad.wide.u32 %row, %x, 48, %row;
            ld.global.u64 %target, [%row];
            ld.global.u64 %source, [%row + 8];
            ld.global.u64 %target_pitch, [%row + 16];
            ld.global.u64 %source_pitch, [%row + 24];
            ld.global.u32 %width, [%row + 32];
            ld.global.u32 %count, [%row + 40];
            mul.lo.u32 %count, %count, %width;
            mov.u32 %unit, %tid.x;
        AGAIN:
            {reads}
            {writes}
            @%is{_AT_ONCE - 1} bra AGAIN;
        }}
    """.encode()
