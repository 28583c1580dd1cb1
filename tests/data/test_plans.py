"""Copy plans, checked by running them on plain bytes and comparing with NumPy."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import astuple, replace

from actorlite._data import detours, plans
from actorlite._data.destinations import target_of
from actorlite._data.plans import CopyPlan, Overlaps, Role
from actorlite_transports.arrays.libraries import BY_NAME
from actorlite_transports.memory import tiles
from actorlite_transports.memory.region import window


def layout_of(array):
    return BY_NAME["numpy"].describe(array).layout


def copies_of(plan):
    return [copy for buffers in plan.copies.values() for copy in buffers[0]]


@st.composite
def views(draw, shape, gaps):
    """An array of zeros with its axes in any order, and the array that it is a view of."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 2, -1])) if gaps else 1 for _ in shape]
    spare = [draw(st.integers(0, 2)) if gaps else 0 for _ in shape]
    base = np.zeros([shape[axis] * abs(steps[axis]) + spare[axis] for axis in order], np.int16)
    view = base.transpose(np.argsort(order))[tuple(slice(None, None, step) for step in steps)]
    return view[tuple(map(slice, shape))], base


def moves_for(source, target, chunks):
    read = plans.Read(plans.whole(layout_of(source), target), target, Role.WRITE)
    return list(plans.moves(chunks, {0: [read]}))


def unpacked(packings, buffer):
    """Fill each scratch buffer, and return the moves out of them all, laid end to end."""
    moves, scratch = [], bytearray()
    for packing in packings:
        base = len(scratch)
        scratch += bytes(packing.size)
        for offset, at, nbytes in (run for copy in packing.copies[0] for run in copy.runs()):
            scratch[base + at : base + at + nbytes] = buffer[offset : offset + nbytes]
        moves += (replace(move, offset=base + move.offset) for move in packing.moves)
    return moves, scratch


@settings(max_examples=500)
@given(st.data(), st.lists(st.integers(1, 5), min_size=1, max_size=4))
def test_a_plan_writes_each_element_once_however_the_source_is_cut(data, shape):
    source, dense = data.draw(views(shape, gaps=False))
    target, whole = data.draw(views(shape, gaps=True))
    source[...] = np.arange(1, source.size + 1).reshape(shape)
    cuts = sorted({0, source.size, *data.draw(st.lists(st.integers(0, source.size)))})
    cuts = [cut * source.itemsize for cut in cuts]
    # Each chunk lies 7 bytes further into the buffer than the one before it would suggest.
    chunks = [(0, a, b - a, 0, a + 7 * n) for n, (a, b) in enumerate(itertools.pairwise(cuts))]
    buffer = bytes(7).join(dense.tobytes()[start : start + n] for _, start, n, _, _ in chunks)
    wanted = target_of(0, "target", target)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plans, "NARROWEST_ROW", 1)
        moves = moves_for(source, wanted, chunks)
        if most := data.draw(st.sampled_from([0, 2, 20, 600])):  # by way of scratch buffers
            moves, buffer = unpacked(plans.pack(moves, most), buffer)
        plan = CopyPlan(moves)
    runs = [run for copy in copies_of(plan) for run in copy.runs()]
    for offset, address, nbytes in runs:
        window(address, nbytes)[:] = buffer[offset : offset + nbytes]
    assert np.array_equal(target, source) and np.count_nonzero(whole) == source.size
    assert sum(nbytes for _, _, nbytes in runs) == source.nbytes


@settings(max_examples=500)
@given(st.data(), st.lists(st.integers(1, 3), max_size=2), st.integers(1, 13), st.booleans())
def test_tiles_cover_a_detour_exactly_and_are_aligned(data, outer, width, casts):
    whole = np.zeros([n + 1 for n in outer] + [16], "f2" if casts else "f4")
    left = data.draw(st.sampled_from([at for at in (0, 1, 4, 8) if at + width <= 16]))
    target = whole[(*map(slice, outer), slice(left, left + width))]
    source = np.arange(1, target.size + 1, dtype="f4").reshape(target.shape)
    (move,) = moves_for(source, target_of(0, "target", target), [(0, 0, source.nbytes, 0, 0)])
    cast = ("float32", "float16") if casts else None
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(detours, "_SMALLEST_TILE", 0)
        patch.setattr(tiles, "_UNITS_A_TILE", data.draw(st.integers(1, 9)))
        found = detours.as_tiles(move, source.ctypes.data)
        small = [part for tile in found or () for part in tiles.split(tile, cast)]
    assert (found is None) == bool(left % 4 or width % 4)
    for to, of, target_pitch, source_pitch, units, rows in small:
        for y in range(rows):
            values = np.frombuffer(window(of + y * source_pitch, 16 * units), "f4")
            row = values.astype(whole.dtype).tobytes()
            window(to + y * target_pitch, len(row))[:] = row
    assert not found or (np.array_equal(target, source) and np.count_nonzero(whole) == source.size)


def plan_for(source, target):
    wanted, chunk = target_of(0, "target", target), (0, 0, source.nbytes, 0, 0)
    return CopyPlan(moves_for(source, wanted, [chunk]))


def test_half_of_a_wide_matrix_takes_one_strided_copy():
    (copy,) = copies_of(plan_for(np.empty((100, 8192)), np.empty((100, 16384))[:, 8192:]))
    assert astuple(copy)[2:] == (8 * 8192, 100, 8 * 8192, 8 * 16384)


def test_narrow_rows_are_left_to_the_library():
    plan = plan_for(np.empty((100, 100)), np.empty((100, 100)).T)
    assert (copies_of(plan), len(plan.detours["numpy", None][0])) == ([], 1)


def roles(sources, *arrays):
    targets = [target_of(n, "target", array) for n, array in enumerate(arrays)]
    return list(map(Overlaps(targets).role, sources, targets))


def test_targets_that_share_memory_are_written_once_or_checked():
    matrix = np.empty((4, 6))
    assert roles([0, 0], matrix, matrix) == [Role.WRITE, Role.SKIP]
    assert roles([0, 1], matrix, matrix) == [Role.WRITE, Role.CHECK]
    assert roles([0, 1], matrix[:3], matrix[2:]) == [Role.WRITE_AND_CHECK] * 2
    assert roles([0, 1], matrix[:2], matrix[2:]) == [Role.WRITE] * 2
    assert roles([0, 1], matrix[:, :3], matrix[:, 3:]) == [Role.WRITE] * 2


@settings(max_examples=500)
@given(st.lists(st.tuples(st.slices(6), st.slices(6), st.booleans()), min_size=2, max_size=4))
def test_no_overlap_goes_unnoticed(cuts):
    matrix = np.empty((6, 6))
    arrays = [(matrix.T if flip else matrix)[rows, columns] for rows, columns, flip in cuts]
    found = roles(range(len(arrays)), *arrays)
    unchecked = [array for array, role in zip(arrays, found, strict=True) if role is Role.WRITE]
    for n, array in enumerate(unchecked):
        assert not any(np.shares_memory(array, other) for other in unchecked[:n])
