"""`put(copy=False)`, `revoke`, and `get` with `view`, `into` and `select`."""

import asyncio
import os
import signal
import weakref

import numpy as np
import pytest
import torch

import actorlite as al
from actorlite._data import copier
from cast import LARGE, Box, Worker, workers
from support import eventually, freeze, stores

pytestmark = pytest.mark.usefixtures("runtime")


async def test_a_live_tensor_is_not_copied_and_is_let_go_with_its_last_ref():
    tensor, reader = torch.ones(LARGE), await al.spawn(Worker)
    storage, ref = weakref.ref(tensor.untyped_storage()), al.put({"t": tensor}, copy=False)
    stats = await al.stats()
    assert (stats.objects, stats.bytes, stats.reserved_bytes) == (1, 4 * LARGE, 0)
    assert (await al.get(ref, view=True))["t"].data_ptr() == tensor.data_ptr()
    assert (await ref)["t"].data_ptr() != tensor.data_ptr()
    del tensor
    assert await al.call(reader, lambda _, value: value["t"].sum().item(), ref) == LARGE
    del ref
    await eventually(lambda: storage() is None)


async def test_a_live_tensor_is_staged_in_bounded_pieces():
    reader, array = await al.spawn(Worker), np.arange(copier.STAGED_ON_HOST // 2)
    ref = al.put(array, copy=False)
    assert await al.call(reader, lambda _, a: np.array_equal(a, np.arange(len(a))), ref)
    assert 0 < (await al.stats()).reserved_bytes <= 3 * copier.STAGED_ON_HOST < array.nbytes


@pytest.mark.parametrize("change", ["optimizer", "freed storage", "into"])
async def test_other_changes_to_a_live_tensor_are_caught_too(change):
    weight = torch.nn.Parameter(torch.ones(LARGE))
    ref = al.put(weight, copy=False)
    if change == "optimizer":
        weight.sum().backward()
        torch.optim.SGD([weight]).step()
    elif change == "into":
        await al.get(al.put(torch.zeros(LARGE)), into=weight)
    else:
        weight.untyped_storage().resize_(0)  # as FSDP does
    with pytest.raises(al.TransferError, match="was changed after"):
        await ref


async def test_a_change_in_the_middle_of_a_read_is_caught(monkeypatch):
    def copy_then_meddle(self, *step):
        copy(self, *step)
        tensor.add_(1)

    tensor, copy = torch.ones(LARGE), copier.Copier.run
    monkeypatch.setattr(copier.Copier, "run", copy_then_meddle)
    with pytest.raises(al.TransferError, match="was changed after"):
        await al.put(tensor, copy=False)


async def test_a_view_keeps_its_object_alive_and_outlives_its_producer():
    producer = await al.spawn(Worker)
    ref = producer.array(5)
    view, again = await al.get(ref, view=True), await al.get(ref, view=True)
    assert np.shares_memory(view, again) and not view.flags.writeable
    part = view[10:20]
    del ref, view, again
    for n in range(5):
        await producer.array(n)
    await al.trim(producer)
    await stores(producer, 1)
    assert set(part) == {5}
    del part
    await stores(producer, 0)
    view = await al.get(producer.array(6), view=True)
    await al.kill(producer)
    await al.shutdown()
    assert set(view) == {6}


@pytest.mark.parametrize(
    "value", ["plain", np.ones(3), np.ones(LARGE)], ids=["plain", "inline", "large"]
)
async def test_revoke_refuses_new_reads_at_once_and_frees_whoever_holds_a_ref(value):
    holder, ref = await al.spawn(Worker), al.put(value)
    await holder.keep(al.by_ref(ref))
    await al.call(holder, lambda self: self.kept[0].result())
    await al.revoke(ref)
    assert (await al.stats()).objects == 0
    for read in (ref, holder.echo(ref), al.call(holder, lambda self: self.kept.pop().result())):
        with pytest.raises(al.ObjectLostError, match=r"withdrawn by al\.revoke"):
            await read
    await al.revoke(ref)


async def test_revoke_waits_for_views_and_names_their_holders():
    def look(self, ref):
        self.keep(al.get(ref, view=True).result())

    (first, second), ref = await workers(2), al.put(np.ones(LARGE))
    await asyncio.gather(*(al.call(actor, look, al.by_ref(ref)) for actor in (first, second)))
    with pytest.raises(TimeoutError) as caught:
        await al.revoke(ref, timeout=0.05)
    assert all(
        f"Worker (pid {actor.pid().result()})" in str(caught.value) for actor in (first, second)
    )
    with pytest.raises(al.ObjectLostError):
        await ref
    revoking = al.revoke(ref)
    await al.kill(first)
    assert await al.call(second, lambda self: self.kept[0].sum()) == LARGE
    with pytest.raises(TimeoutError, match="still running"):
        revoking.result(timeout=0.05)
    await second.forget()
    await revoking
    assert (await al.stats()).objects == 0


async def test_only_the_process_that_put_a_value_revokes_it():
    actor = await al.spawn(Worker)
    for ref in (actor.array(), await al.call(actor, lambda _: al.put(1))):
        with pytest.raises(ValueError, match=r"this process made with al\.put"):
            al.revoke(ref)


async def test_into_fills_a_model_in_place_tied_or_not():
    def model(tied):
        made = torch.nn.Sequential(torch.nn.Embedding(512, 64), torch.nn.Linear(64, 512))
        made[1].weight = made[0].weight if tied else made[1].weight
        return made.append(torch.nn.BatchNorm1d(512))

    source = model(tied=True)
    ref = (await al.spawn(Worker)).echo(source.state_dict())
    for tied, as_state in ((True, True), (False, True), (False, False)):
        target = model(tied)
        addresses = [parameter.data_ptr() for parameter in target.parameters()]
        into = target.state_dict() if as_state else target
        assert await al.get(ref, into=into) is into
        assert all(map(torch.equal, target.state_dict().values(), source.state_dict().values()))
        assert [parameter.data_ptr() for parameter in target.parameters()] == addresses


@pytest.mark.parametrize("rows", [2, 300])
async def test_into_takes_any_strides_another_library_and_plain_values(rows):
    source, frame = torch.randn(rows, 300), torch.zeros(rows, 900)
    ref = al.put({"a": source, "b": source + 1, "c": Box(source + 2), "step": 7, "ids": [1, 2]})
    with torch.inference_mode():
        transposed = torch.zeros(300, rows).t()
    into = {"a": frame[:, 1::3], "b": np.zeros((rows, 300), "f4"), "c": Box(transposed)}
    await al.get(ref, into=(into := {**into, "step": 0, "ids": []}))
    assert torch.equal(frame[:, 1::3], source) and not frame[:, ::3].any()
    assert np.array_equal(into["b"], (source + 1).numpy()) and torch.equal(transposed, source + 2)
    assert (into["step"], into["ids"]) == (7, [1, 2])


@pytest.mark.parametrize("size", [4, LARGE])
async def test_into_is_checked_before_any_byte_is_written(size):
    ref = al.put({"first": torch.ones(size), "second": [torch.ones(size)]})
    first, good, frozen = torch.zeros(size), torch.zeros(size), np.zeros(size, "f4")
    frozen.flags.writeable = False
    for rest, text in [
        ({}, "lacks 'second'"),
        ({"second": [good], "third": good}, "'third' too many"),
        ({"second": [good, good]}, r"into\['second'\] does not match"),
        ({"second": good}, "is a Tensor, and the value has a list"),
        ({"second": [None]}, "is None, and the value has a tensor"),
        ({"second": [good[1:]]}, rf"\[0\] is float32 of shape \({size - 1},\).*\({size},\)"),
        ({"second": [good.int()]}, "is int32 .* is float32"),
        ({"second": [good[:1].expand(size)]}, "elements overlap"),
        ({"second": [good.to("meta")]}, "not a dense tensor"),
        ({"second": [frozen]}, "read-only"),
    ]:
        with pytest.raises(ValueError, match=text):
            await al.get(ref, into={"first": first, **rest})
        assert not first.any() and not good.any()
    with pytest.raises(ValueError, match="neither view= nor device="):
        al.get(ref, into=first, view=True)


async def test_into_raises_the_calls_own_error_and_a_given_up_read_never_writes():
    async def late(self):
        await self.after("go")
        return self.array()

    actor, buffer = await al.spawn(Worker), np.zeros(LARGE, "f4")
    with pytest.raises(KeyError):
        await al.get(actor.fail(KeyError(np.ones(LARGE))), into=buffer)
    ref = al.call(actor, late)
    reads = al.get(ref, into=buffer), al.get(ref, into=buffer)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(reads[0], 0.01)
    with pytest.raises(TimeoutError, match="was stopped"):
        reads[1].result(0.01)
    await actor.open("go")
    assert (await ref).all() and not buffer.any()
    with pytest.raises(al.TransferError, match="was cancelled"):
        await reads[0]


@pytest.mark.parametrize("padding", [0, 2 << 20])
async def test_select_moves_only_the_chosen_tensors(padding):
    def make(self):
        tied = self.array(1)
        return {
            "a": tied,
            "b": Box([self.array(2)]),
            "c": self.array(3),
            4: tied[:],
            "p": bytes(padding),
        }

    ref = al.call(await al.spawn(Worker), make)
    got = await al.get(ref, select=[4, "b"])
    assert list(got) == [4, "b"] and (got[4].sum(), got["b"].item[0].sum()) == (LARGE, 2 * LARGE)
    assert len((await al.get(ref, select=("p",)))["p"]) == padding
    assert await al.get(ref, select=[]) == {}
    assert (await al.stats()).received == {"shm": 8 * LARGE}
    into = {"c": np.zeros(LARGE, "f4")}
    assert (await al.get(ref, select=["c"], into=into))["c"].sum() == 3 * LARGE
    with pytest.raises(KeyError, match="names 'z'; the value has 'a', 'b'"):
        await al.get(ref, select=["z"])
    with pytest.raises(TypeError, match="this value is a list"):
        await al.get(al.put([1]), select=[0])
    with pytest.raises(TypeError, match=r"a list of keys, such as \['a'\]"):
        al.get(ref, select="a")


@pytest.mark.parametrize("runtime", [{"read_timeout": 0.5}], indirect=True)
async def test_reads_from_a_stopped_producer_fail_and_work_again_when_it_resumes():
    producer, reader = await workers(2)
    result, put = producer.array(), await al.call(producer, lambda self: al.put(self.array()))
    await reader.total(np.ones(1))
    pid = await producer.pid()
    await freeze(pid)
    try:
        reads = result, put, reader.total(result), reader.total(put)
        for error in await asyncio.gather(*reads, return_exceptions=True):
            assert isinstance(error, al.TransferError) and "read_timeout" in str(error)
    finally:
        os.kill(pid, signal.SIGCONT)
    assert [(await result).sum(), (await put).sum(), await reader.total(put)] == [LARGE] * 3
