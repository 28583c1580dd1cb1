"""Unusual tensors, and tensors in unusual places."""

import warnings

import numpy as np
import pytest
import torch

import actorlite as al
from cast import Box, Worker

pytestmark = pytest.mark.usefixtures("runtime")


def raw(tensor):
    return tensor.contiguous().view(torch.uint8)


@pytest.mark.parametrize("count", [16, 1 << 17])
async def test_every_dtype_that_torch_can_view_bytes_as(count):
    data = torch.randint(0, 2, (count,), dtype=torch.uint8)
    dtypes = {d for d in vars(torch).values() if isinstance(d, torch.dtype) and "q" not in str(d)}
    with warnings.catch_warnings(action="ignore"):
        sent = [data.clone().view(dtype) for dtype in sorted(dtypes, key=str)]
        got = await (await al.spawn(Worker)).echo(sent)
    assert len(got) > 30
    assert [t.dtype for t in got] == [t.dtype for t in sent]
    assert all(torch.equal(raw(tensor), data) for tensor in got)


async def test_layouts_and_modes():
    with torch.inference_mode():
        inferred = torch.randn(300, 300)
    image = torch.randn(4, 3, 64, 64).to(memory_format=torch.channels_last)
    negated = torch.randn(300, 300, dtype=torch.complex64).conj().imag
    sent = [inferred, image, negated]
    actor = await al.spawn(Worker)
    for got in (await actor.echo(sent), await al.put(sent, copy=False)):
        assert all(map(torch.equal, got, sent))
        assert got[1].is_contiguous(memory_format=torch.channels_last)
        assert got[0].add_(1).requires_grad_().sum().requires_grad  # an ordinary tensor


@pytest.mark.filterwarnings("ignore::UserWarning")
async def test_sparse_meta_quantized_and_subclassed_tensors():
    class Tagged(torch.Tensor):
        pass

    dense = torch.randn(300, 300).relu()
    tagged = dense.as_subclass(Tagged)
    tagged.tag = "kept"
    sent = [dense.to_sparse().requires_grad_(), dense.to_sparse_csr(), dense.to("meta"), tagged]
    actor = await al.spawn(Worker)
    coo, csr, meta, back = await actor.echo(sent)
    assert (coo.layout, csr.layout, coo.requires_grad) == (
        torch.sparse_coo,
        torch.sparse_csr,
        False,
    )
    assert torch.equal(coo.to_dense(), dense) and torch.equal(csr.to_dense(), dense)
    assert meta.is_meta and meta.shape == dense.shape
    assert (type(back), back.tag) == (Tagged, "kept") and torch.equal(back, tagged)
    assert (await al.stats(actor)).received["shm"] > 2 * dense.nbytes
    quantized = torch.quantize_per_tensor(dense, 0.1, 0, torch.qint8)
    assert torch.equal(await actor.echo(quantized), quantized)
    assert torch.equal(
        (await al.get(al.put({"s": coo, "d": dense}), select=["s"]))["s"].to_dense(), dense
    )


@pytest.mark.parametrize("copy", [True, False])
async def test_ten_elements_of_a_gigabyte_are_all_that_moves(copy):
    huge, actor = torch.empty(1 << 28), await al.spawn(Worker)
    huge[1000:1010] = torch.arange(10)
    ref = al.put(huge[1000:1010], copy=copy)
    assert await al.call(actor, lambda _, t: (t.tolist(), t.untyped_storage().nbytes()), ref) == (
        list(range(10)),
        40,
    )
    assert (await al.stats()).bytes == sum((await al.stats(actor)).received.values()) == 40


async def test_packing_keeps_each_tensor_aligned():
    filler = [torch.ones(2048) for _ in range(8)]  # uses up what may travel inline
    sent = [*filler, torch.ones(3, dtype=torch.bfloat16), torch.arange(5.0).double()]
    views = await al.get(al.put(sent), view=True)
    assert (await al.stats()).received["local"] == 6 + 40
    assert all(map(torch.equal, views, sent)) and all(v.data_ptr() % 64 == 0 for v in views)


@pytest.mark.parametrize("side", [3, 200])
async def test_numpy_arrays_of_every_kind(side):
    square = np.arange(side * side, dtype=np.float64).reshape(side, side)
    structured = np.zeros(side * side, np.dtype([("a", "u1"), ("b", ">f8", 2)], align=True))
    structured["b"][:, 1] = square.ravel()
    frozen = square.copy()
    frozen.flags.writeable = False
    sent = [np.asfortranarray(square), structured, structured[::2], square.astype(">i4"), frozen]
    sent += [
        square.astype(object),
        square.astype("U6"),
        np.ma.masked_less(square, 4),
        np.float32(2),
    ]
    got = await (await al.spawn(Worker)).echo(sent)
    for a, b in zip(got, sent, strict=True):
        assert (type(a), a.dtype, a.shape) == (type(b), b.dtype, b.shape) and np.array_equal(a, b)
    assert got[0].flags.f_contiguous and got[4].flags.writeable and got[7].mask.sum() == 4


async def test_tensors_inside_a_tensordict_a_module_and_a_dataclass_take_the_fast_route():
    TensorDict = pytest.importorskip("tensordict").TensorDict
    batch = TensorDict({"obs": torch.randn(256, 64), "next": {"r": torch.randn(256, 64)}}, [256])
    model, actor = torch.nn.Linear(128, 128, bias=False), await al.spawn(Worker)
    ref = actor.echo((batch, model, Box(torch.ones(256, 64))))
    got = await ref
    assert type(got[0]) is TensorDict and got[0].batch_size == (256,) and (got[0] == batch).all()
    assert torch.equal(got[1].weight, model.weight) and got[2].item.all()
    assert (await al.stats(actor)).received == {"shm": 4 * 65536}
    into = (
        torch.zeros_like(batch),
        torch.nn.Linear(128, 128, bias=False),
        Box(torch.zeros(256, 64)),
    )
    await al.get(ref, into=into)
    assert (into[0] == batch).all() and torch.equal(into[1].weight, model.weight)
    assert into[2].item.all()


class Slotted(torch.Tensor):
    __slots__ = ("scale", "unset")


class Cached(torch.nn.Parameter):
    def __getstate__(self):
        return [self.scale]

    def __setstate__(self, state):
        self.scale, self.note = state[0], "rebuilt"


def rebuild(data, scale):
    tensor = data.as_subclass(Reduced)
    tensor.scale, tensor.note = scale, "rebuilt"
    return tensor


class Reduced(torch.Tensor):
    def __reduce_ex__(self, protocol):
        return rebuild, (self.as_subclass(torch.Tensor), self.scale)


class Extended(torch.Tensor):
    def __reduce_ex__(self, protocol):
        function, (*rest, state) = super().__reduce_ex__(protocol)
        return function, (*rest, state | {"note": "rebuilt"})


@pytest.mark.parametrize("size", [4, 1 << 16])
async def test_tensor_subclasses_keep_their_slots_and_their_pickling_hooks(size):
    sent = [torch.randn(size).as_subclass(kind) for kind in (Slotted, Cached, Reduced, Extended)]
    for tensor in sent:
        tensor.scale, tensor.note = 0.25, "as sent"
    ref = al.put(sent)
    got = await ref
    assert [(type(each), each.scale) for each in got] == [(type(each), 0.25) for each in sent]
    assert [each.note for each in got] == ["as sent", "rebuilt", "rebuilt", "rebuilt"]
    assert all(map(torch.equal, got, sent)) and not hasattr(got[0], "unset")
    assert sum((await al.stats()).received.values()) == 4 * 4 * size
    filled = await al.get(ref, into=[torch.zeros(size) for _ in sent])
    assert all(map(torch.equal, filled, sent))
