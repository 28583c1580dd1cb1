"""Resharding plans, checked by running them on plain bytes against gathering and slicing."""

import itertools
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributed.tensor.placement_types import Replicate, Shard, _StridedShard

import actorlite as al
from actorlite._data import plans
from actorlite._weights import boxes, manifest, named, shards
from actorlite._weights.boxes import Box
from actorlite._weights.reshard import Catalog, Rank
from actorlite._weights.target_plan import Rules, TargetPlan
from actorlite_transports.memory.region import window


def index_of(box):
    return (*(slice(at, at + n) for at, n in zip(*box, strict=True)), ...)


def shard_of(whole, box):
    return al.Shard(whole[index_of(box)], shape=whole.shape, offset=box.offset)


def published(source, most=1 << 30):
    """A rank's manifest, and its parts, each of which has up to `most` elements of one shard."""
    writer, found, parts = manifest.ManifestWriter(), named.Named(source, True), []
    for name, positions in found.by_name():
        listed = [(*named.describe(name, found.tensors[n]), found.locations[n]) for n in positions]
        first = writer.add(name, [(buffer.layout, *rest) for buffer, *rest in listed])
        for number, (buffer, itemsize, _) in enumerate(listed, first):
            data = buffer.tensor.tobytes()
            for start in range(0, len(data), most * itemsize):
                chunk = data[start : start + most * itemsize]
                writer.parts.append([(number, start, len(chunk), 0, 8)])
                parts.append(bytes(8) + chunk)
    return manifest.decode(writer.take()), parts


def pull(sources, target, most=1 << 30, near=None, seat=0, cast=False):
    """Fill the target, and return the bytes that each rank has given."""
    manifests, parts = zip(*(published(source, most) for source in sources), strict=True)
    ranks = [Rank(f"rank {n}", near is None or n in near, seat) for n in range(len(sources))]
    found, moved = named.Named(target), Counter()
    plan = TargetPlan(found)
    plan.begin(Catalog(manifests), ranks, Rules(cast, strict=False))
    for rank, each in enumerate(manifests):
        for index, data in enumerate(parts[rank]):
            copies = plan.part(rank, index, each.parts[index]).direct
            for copy in copies.copies.get(("numpy", None), {}).get(0, ()):
                for offset, address, nbytes in copy.runs():
                    window(address, nbytes)[:] = data[offset : offset + nbytes]
                    moved[rank] += nbytes
            for move in copies.detours.get(("numpy", None), {}).get(0, ()):
                offset, piece, to = move.offset, move.piece, move.target
                view = np.ndarray(
                    piece.shape, piece.dtype, data, offset + piece.start, piece.strides
                )
                found.tensors[to.position][index_of((piece.corner, piece.shape))] = view
                moved[rank] += view.nbytes
    return moved


@st.composite
def boxes_in(draw, shape):
    sides = [sorted(draw(st.tuples(st.integers(0, n), st.integers(0, n)))) for n in shape]
    return Box(tuple(a for a, _ in sides), tuple(b - a for a, b in sides))


@st.composite
def tilings(draw, shape):
    """Boxes that tile a tensor, by cuts that need not line up. Some are empty."""
    tiles = [Box((0,) * len(shape), shape)]
    for _ in range(draw(st.integers(0, 6)) if shape else 0):
        offset, lengths = tiles.pop(draw(st.integers(0, len(tiles) - 1)))
        axis = draw(st.integers(0, len(shape) - 1))
        cut = draw(st.integers(0, lengths[axis]))
        for at, n in ((offset[axis], cut), (offset[axis] + cut, lengths[axis] - cut)):
            at, n = (
                (*offset[:axis], at, *offset[axis + 1 :]),
                (*lengths[:axis], n, *lengths[axis + 1 :]),
            )
            tiles.append(Box(at, n))
    return tiles


@st.composite
def views(draw, shape, dtype):
    """A view of zeros, with gaps and its axes in any order, and all the memory under it."""
    order, step = draw(st.permutations(range(len(shape)))), draw(st.sampled_from([1, 1, 2, -1]))
    base = np.zeros([shape[axis] * abs(step) + draw(st.integers(0, 1)) for axis in order], dtype)
    view = base.transpose(np.argsort(order))[(*[slice(None, None, step)] * len(shape), ...)]
    return view[(*map(slice, shape), ...)], base


SHAPES = st.lists(st.integers(1, 6), max_size=3).map(tuple)


@settings(max_examples=400, deadline=None)
@given(st.data(), st.lists(SHAPES, min_size=1, max_size=3), st.integers(1, 4), st.booleans())
def test_a_target_gets_what_gathering_and_slicing_give_and_no_other_byte(data, shapes, count, cast):
    sources, target, expected = [{} for _ in range(count)], {}, []
    for n, shape in enumerate(shapes * 2):
        whole = (np.random.default_rng(n).random(shape) + np.ones(shape)).astype(np.float32)[...]
        for tile in data.draw(tilings(shape)):
            for rank in data.draw(st.sets(st.integers(0, count - 1), min_size=1)):
                sources[rank].setdefault(f"w{n}", []).append(shard_of(whole, tile))
        target[f"w{n}"] = []
        for box in data.draw(st.lists(boxes_in(shape), max_size=2)):
            view, base = data.draw(views(box.shape, np.float16 if cast else np.float32))
            target[f"w{n}"].append(al.Shard(view, shape=shape, offset=box.offset))
            expected.append((view, base, whole[index_of(box)].astype(view.dtype)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plans, "NARROWEST_ROW", data.draw(st.sampled_from([1, 1 << 20])))
        moved = pull(sources, target, data.draw(st.sampled_from([1, 5, 17, 999])), cast=cast)
    for view, base, values in expected:
        assert view.tobytes() == values.tobytes() and np.count_nonzero(base) == values.size
    assert moved.total() == 4 * sum(values.size for _, _, values in expected)


@settings(max_examples=400, deadline=None)
@given(st.data(), st.lists(st.integers(1, 5), min_size=1, max_size=3).map(tuple))
def test_any_shards_are_either_read_right_or_refused_for_the_right_reason(data, shape):
    whole = np.arange(1, 1 + np.prod(shape)).reshape(shape)
    held, wanted = data.draw(st.lists(boxes_in(shape), min_size=1)), data.draw(boxes_in(shape))
    covered, mine = np.zeros(shape, int), np.zeros(wanted.shape, int)
    for box in set(held):
        covered[index_of(box)] += 1
    sources = [{"w": shard_of(whole, box)} for box in held]
    target = {"w": al.Shard(mine, shape=shape, offset=wanted.offset)}
    if covered.max() > 1 or not covered[index_of(wanted)].all():
        with pytest.raises(ValueError, match="partly overlap" if covered.max() > 1 else "a hole"):
            pull(sources, target)
        assert not mine.any()
    else:
        pull(sources, target)
        assert np.array_equal(mine, whole[index_of(wanted)])
    holes = np.zeros(shape, int)
    for hole in boxes.holes(Box((0,) * len(shape), shape), held):
        holes[index_of(hole)] += 1
    assert np.array_equal(holes, covered == 0)


def test_readers_and_tensors_take_turns_among_replicas_and_prefer_their_own_host():
    def moved(names, **options):
        model = {name: np.ones(10, np.uint8) for name in names}
        return pull([model] * 4, {name: np.zeros(10, np.uint8) for name in names}, **options)

    assert [moved("a", seat=seat) for seat in range(4)] == [{rank: 10} for rank in range(4)]
    assert moved("abcdefgh") == dict.fromkeys(range(4), 20)
    assert moved("abcdefgh", near=[1, 3]) == {1: 40, 3: 40}


def test_errors_name_the_tensor_and_the_ranks():
    whole, target = np.ones((4, 6)), {"w": np.zeros((4, 6))}
    top, bottom = shard_of(whole, Box((0, 0), (2, 6))), shard_of(whole, Box((2, 0), (2, 6)))
    for other, text in [
        (
            np.ones((4, 5)),
            r"'w': it is float64 \(4, 6\) on rank 0, and float64 \(4, 5\) on rank 1\.",
        ),
        (whole.astype("f4"), r"float64 \(4, 6\) on rank 0, and float32 \(4, 6\) on rank 1\."),
        (whole, r"'w' partly overlap: \[0:2, 0:6\] on rank 0, and \[0:4, 0:6\] on rank 1\."),
        (top, r"'w' has a hole: no rank has published \[2:4, 0:6\] .* on rank 0, rank 1\."),
    ]:
        with pytest.raises(ValueError, match=f"{text}.* Nothing has been written"):
            pull([{"w": top}, {"w": other}], target)
    assert pull([{"w": top}, {"w": bottom}], target) == {0: 96, 1: 96}


PLACEMENTS = st.one_of(
    st.just(Replicate()),
    st.builds(Shard, st.integers(0, 1)),
    st.builds(_StridedShard, st.integers(0, 1), split_factor=st.integers(1, 3)),
)


@settings(max_examples=300, deadline=None)
@given(
    st.tuples(st.integers(1, 13), st.integers(1, 13)),
    st.lists(st.tuples(PLACEMENTS, st.integers(1, 3)), min_size=1, max_size=3),
)
def test_a_dtensors_shards_are_where_torch_puts_them(shape, axes):
    placements, mesh = zip(*axes, strict=True)
    whole = torch.arange(shape[0] * shape[1]).view(shape)
    for coordinate in itertools.product(*map(range, mesh)):
        local = whole
        for placement, ranks, rank in zip(placements, mesh, coordinate, strict=True):
            if not placement.is_replicate():
                local = placement._split_tensor(local, ranks, with_padding=False)[0][rank]
        lengths, found = shards.cut_by(shape, placements, mesh, coordinate)
        assert lengths == local.shape
        assert sum(local[index].numel() for index, _ in found) == local.numel()
        for index, (_, offset) in found:
            assert torch.equal(local[index], whole[index_of((offset, local[index].shape))])
