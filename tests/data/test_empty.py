"""Tensors that are made in the store, and are handed over when nothing else refers to them."""

import numpy as np
import pytest
import torch

import actorlite as al
from cast import LARGE, Box, Worker, workers
from support import run_script, stores

MIB = 1 << 20

pytestmark = pytest.mark.usefixtures("runtime")


class Maker:
    """Its store has room for one of its tensors, and so none for a snapshot of it."""

    def make(self, fill, dtype="f4"):
        out = al.empty((4, LARGE // 4), dtype)
        out[...] = fill
        return out

    async def make_async(self, fill, dtype):
        return {"x": Box(self.make(fill, dtype)), "n": 1}

    def stream(self, fill, dtype):
        yield self.make(fill, dtype)

    async def stream_async(self, fill, dtype):
        yield self.make(fill, dtype)

    def parts(self, fill, dtype):
        out = self.make(fill, dtype)
        return out[0], out[1:].T


@pytest.mark.parametrize("dtype", ["f4", torch.float32])
async def test_a_result_that_nothing_else_refers_to_takes_no_snapshot(dtype):
    maker = await al.options(store_limit=3 * MIB // 2).spawn(Maker)
    got = [await maker.make(0, dtype)]
    await stores(maker, 0)
    got.append((await maker.make_async(1, dtype))["x"].item)
    for fill, stream in ((2, maker.stream), (3, maker.stream_async)):
        await stores(maker, 0)
        got += [item async for item in stream(fill, dtype)]
    await stores(maker, 0)
    row, rest = await maker.parts(4, dtype)
    assert [(each.shape, each.min(), each.max()) for each in (*got, row, rest)] == [
        *(((4, LARGE // 4), n, n) for n in range(4)),
        ((LARGE // 4,), 4, 4),
        ((LARGE // 4, 3), 4, 4),
    ]
    assert isinstance(row, np.ndarray if dtype == "f4" else torch.Tensor)


ALIASES = {
    "itself": lambda out: out,
    "a view": lambda out: out[1:],
    "detached": lambda out: torch.as_tensor(out).detach(),
    "in NumPy": np.asarray,
    "by DLPack": lambda out: np.from_dlpack(out),
    "a memoryview": lambda out: np.asarray(memoryview(np.asarray(out))),
    "its storage": lambda out: torch.empty(0).set_(torch.as_tensor(out).untyped_storage()),
}


@pytest.mark.parametrize("dtype", ["f4", torch.float32])
async def test_a_result_that_has_an_alias_is_copied_as_usual(dtype):
    def make(self, alias):
        out = Maker.make(self, 1, dtype)
        self.alias = alias(out)
        return out

    def scribble(self):
        self.alias[...] = 2

    maker = await al.spawn(Worker)
    for name, alias in ALIASES.items():
        ref = al.call(maker, make, alias)
        before = await ref
        await al.call(maker, scribble)
        assert (before == 1).all() and ((await ref) == 1).all(), name
    await al.call(maker, lambda self: delattr(self, "alias"))


async def test_overlapping_views_arrive_apart_and_identical_ones_tied():
    def make(self):
        out = al.empty(2 * LARGE + 1, "f4")
        out[:] = np.arange(len(out))
        return out, out[1 : LARGE + 1], out[:LARGE], out[:]

    ref = al.call(await al.spawn(Worker), make)
    for route in (None, "tcp"):
        reads = [al.get(ref, transport=route) for _ in range(2)]
        for whole, shifted, start, same in [await read for read in reads]:
            assert np.array_equal(whole, np.arange(len(whole))) and shifted[-1] == LARGE
            whole[1] = -1
            assert (shifted[0], start[1], same[1]) == (1, 1, -1)


async def test_a_small_part_is_copied_so_that_it_does_not_keep_the_whole():
    maker = await al.spawn(Worker)
    ref = al.call(maker, lambda _: al.empty(64 * MIB, "u1")[:MIB])
    await al.wait([ref]), await al.trim(maker)
    assert (await al.stats(maker)).reserved_bytes <= 4 * MIB


async def test_it_is_copied_as_an_argument_and_by_put():
    reader, out = await al.spawn(Worker), al.empty(LARGE, torch.float32).fill_(1)
    refs = reader.total(out), al.put(out)
    out.fill_(2)
    assert await refs[0] == (await refs[1]).sum() == LARGE


async def test_published_in_place_it_is_never_staged_and_is_counted_once():
    def publish(self):
        self.out = al.empty(LARGE, torch.float32).fill_(1)
        return al.put(self.out, copy=False)

    producer = await al.options(store_limit=MIB).spawn(Worker)
    ref = await al.call(producer, publish)
    view, into = await al.get(ref, view=True), await al.get(ref, into=torch.zeros(LARGE))
    assert (await al.stats(producer)).bytes == MIB
    await al.call(producer, lambda self: self.out.fill_(2).ndim)  # which breaks the rules
    assert (view == 2).all() and (into == 1).all()
    with pytest.raises(al.TransferError, match="was changed"):
        await ref
    await al.call(producer, lambda self: delattr(self, "out"))


async def test_a_full_store_says_so_and_a_dropped_tensor_makes_room():
    def fill_up(_):
        kept = al.empty(MIB, "u1")
        with pytest.raises(al.StoreFullError, match="store_limit is 1,572,864"):
            al.empty(MIB, "u1")
        for _ in range(20):
            del kept
            kept = al.empty(MIB, "u1")
        return al.stats().result().bytes - kept.nbytes

    assert await al.call(await al.options(store_limit=3 * MIB // 2).spawn(Worker), fill_up) == 0
    with pytest.raises(al.StoreFullError, match="more than this machine has"):
        al.empty((1 << 40, 1 << 40), "f4")


@pytest.mark.parametrize("shape", [(), 3, np.int64(3), [2, 0, 3], torch.Size([2, 3]), range(1, 4)])
async def test_it_has_the_shape_dtype_and_strides_that_its_library_would_give(shape):
    for dtype in ("f4", " Float32\n", np.uint8, bool, "U3", "M8[s]", ">i2", [("a", "f4", 2)]):
        ours = al.empty(shape, dtype)
        theirs = np.empty(shape, "float32" if dtype == " Float32\n" else dtype)
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert ours.flags.writeable and ours.flags.c_contiguous and ours.flags.aligned
    for dtype in (torch.bfloat16, torch.bool, torch.complex64):
        ours = al.empty(shape, dtype, device=" CPU ")
        assert (ours.shape, ours.dtype) == (theirs.shape, dtype) and ours.is_contiguous()


@pytest.mark.parametrize(
    ("shape", "dtype", "device", "error", "words"),
    [
        ((2, -1), "f4", None, ValueError, "negative"),
        ((0, 1 << 70), "f4", None, ValueError, "too large"),
        ((1,) * 33, "f4", None, ValueError, "32 axes"),
        (2.5, "f4", None, TypeError, "whole numbers"),
        ("23", "f4", None, TypeError, "whole numbers"),
        ((True,), "f4", None, TypeError, "whole numbers"),
        (None, "f4", None, TypeError, "whole numbers"),
        (2, None, None, TypeError, "dtype must be"),
        (2, "flaot", None, TypeError, "dtype must be"),
        (2, object, None, TypeError, "holds no objects"),
        (2, str, None, TypeError, "has a size"),
        (2, torch.qint8, None, TypeError, "quantized"),
        (2, torch.float32, "tpu", ValueError, "device must be"),
        (2, torch.float32, "cuda:99", ValueError, "GPUs"),
    ],
)
async def test_a_bad_shape_dtype_or_device_is_a_clear_error(shape, dtype, device, error, words):
    with pytest.raises(error, match=words):
        al.empty(shape, dtype, device=device)
    assert (await al.stats()).objects == 0


async def test_it_works_as_an_output_and_with_autograd():
    def merge(_, *parts):
        return torch.cat(parts, out=al.empty(2 * LARGE, torch.float32))

    def scaled(_):
        weight = torch.ones(LARGE, requires_grad=True)
        return al.empty(LARGE, torch.float32).copy_(weight * 3)

    maker, reader = await workers(2)
    merged = al.call(maker, merge, maker.tensor(1), maker.tensor(2))
    assert await reader.total(al.view(merged), al.call(maker, scaled)) == 6 * LARGE


def test_it_is_private_across_a_fork_and_outlives_its_runtime(tmp_path):
    source = """
        import os, warnings, actorlite as al

        warnings.simplefilter("ignore", DeprecationWarning)  # of fork() with threads
        with al.start():
            out, (wait, go) = al.empty(1 << 18, "i8"), os.pipe()
            out[:] = 1
            if not (child := os.fork()):
                os.read(wait, 1)
                seen = int(out.max())
                out[:] = 3
                os._exit(seen)
            out[:] = 2
            os.write(go, b".")
            print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), out.max())
        with al.start():
            ref = al.put(out, copy=False)
            print(ref.result().min(), out.max())
    """
    assert run_script(tmp_path, source) == "1 2\n2 2\n"
