"""Refs to one item of a value, and views as arguments."""

import collections
import enum
from collections.abc import Iterable

import numpy as np
import pytest

import actorlite as al
from cast import LARGE, Box, Worker, workers
from support import eventually, stores

pytestmark = pytest.mark.usefixtures("runtime")

ONE = 4 * LARGE  # bytes


def batch(self, padding=0):
    pair = self.array(2), self.array(3)
    return {"a": self.array(1), "pair": pair, "n": [4, 5], (1, 2): "x", "pad": bytes(padding)}


@pytest.mark.parametrize("padding", [0, 2 << 20])
async def test_only_the_items_tensors_move(padding):
    producer, reader = await workers(2)
    ref = al.call(producer, batch, padding)
    assert await reader.total(ref["a"], last=ref["pair"][-1]) == 4 * LARGE
    assert await reader.arguments(ref["n"][1], ref[1, 2]) == ((5, "x"), {})
    assert (await al.stats(reader)).received == {"shm": 2 * ONE}
    assert ref["pair"][0].result().mean() == 2 and await ref["n"] == [4, 5]
    assert (await al.stats()).received == {"shm": ONE}


async def test_it_can_be_taken_of_an_unfinished_call_and_of_a_small_value():
    producer, reader = await workers(2)
    ref = producer.after("go", {"x": (1, 2)})
    waiting, item = reader.echo(ref["x"][1]), ref["x"]
    assert await al.wait([item], timeout=0) == ([], [item])
    producer.open("go")
    assert (await waiting, await item, await al.put([7])[0]) == (2, (1, 2), 7)


async def test_it_travels_and_keeps_the_value_as_any_ref_does():
    producer, keeper = await workers(2)
    await keeper.keep(Box(al.call(producer, batch)["pair"]))
    await keeper.keep(al.by_ref(al.call(producer, batch)["a"]))
    boxed, bare = await al.call(keeper, lambda self: self.kept)
    await keeper.forget()
    assert isinstance(bare, al.Ref) and (await bare).mean() == 1
    assert await keeper.total(boxed.item[1]) == 3 * LARGE
    del boxed, bare
    await stores(producer, 0)


async def test_it_takes_the_choices_of_get():
    ref = al.call(await al.spawn(Worker), lambda self: [batch(self)])[0]
    into = np.zeros(LARGE, "f4")
    assert await al.get(ref["pair"][1], into=into) is into and (into == 3).all()
    assert not (await al.get(ref["a"], view=True)).flags.writeable
    assert await al.get(ref, select=["n"]) == {"n": [4, 5]}


async def test_keys_may_be_of_the_scripts_own_classes_and_values_of_subclasses():
    kind, row = enum.Enum("Kind", "A B"), collections.namedtuple("Row", "x y")
    ref = al.put(collections.OrderedDict({kind.B: row(1, np.ones(LARGE))}))
    assert await (await al.spawn(Worker)).total(ref[kind.B][np.int64(1)]) == LARGE


@pytest.mark.parametrize("size", [3, LARGE])
async def test_a_wrong_key_raises_where_it_is_read(size):
    reader, ref = await al.spawn(Worker), al.put({"a": [np.ones(size)]})
    for item, error, words in [
        (ref["b"], KeyError, "has 'a'"),
        (ref["a"][1], IndexError, "a list of 1"),
        (ref["a"]["x"], TypeError, "needs a dict, and the value is a list"),
        (ref["a"][0][0], TypeError, "the value is a tensor"),
    ]:
        for read in (item, reader.echo(item)):
            with pytest.raises(error, match=words):
                await read
    assert await reader.total(ref["a"][0]) == size


async def test_a_failed_call_raises_its_own_error_for_any_item():
    producer, reader = await workers(2)
    item = producer.fail(ZeroDivisionError("no"))["a"]
    for read in (item, reader.echo(item), reader.echo(al.view(item))):
        with pytest.raises(ZeroDivisionError):
            await read


async def test_misuse_is_refused_at_once():
    reader, ref = await al.spawn(Worker), al.put([1, 2])
    assert not isinstance(ref, Iterable)
    for misuse in (list, lambda r: 1 in r, lambda r: r[:1], lambda r: r[[0]], lambda r: r[r]):
        with pytest.raises(TypeError):
            misuse(ref)
    with pytest.raises(ValueError, match="is not one"):
        al.revoke(ref[0])
    with pytest.raises(TypeError, match="takes a Ref"):
        al.view(np.ones(3))
    with pytest.raises(TypeError, match="only for a direct argument"):
        reader.echo([al.view(ref)])
    assert ref[0] == ref[0] != ref[1] != ref and repr(ref[0]).endswith("[0]>")


async def test_a_key_that_the_actor_cannot_rebuild_fails_only_that_call():
    class Key:
        def __reduce__(self):
            return int, ("not a number",)

    reader, ref = await al.spawn(Worker), al.put({1: np.ones(LARGE)})
    with pytest.raises(al.SerializationError):
        await reader.total(ref[Key()])
    assert await reader.total(ref[1]) == LARGE


async def test_polling_an_item_gets_there():
    ref = al.put({"a": np.ones(32 * LARGE)})

    def has_come():
        try:
            return ref["a"].result(timeout=0).all()
        except TimeoutError:
            return False

    await eventually(has_come)


def look(_, array, *rest):
    return float(array.mean()), array.flags.writeable


async def test_a_view_as_an_argument_is_read_only_and_keeps_the_object():
    producer, reader = await workers(2)
    for fill in range(4):  # after the first, the reader has the memory mapped and asks for nothing
        assert await al.call(reader, look, al.view(producer.array(fill))) == (fill, False)
        await reader.keep(value=al.view(producer.array(fill)))
    await stores(producer, 4)
    await reader.total(*(producer.array(-1) for _ in range(8)))
    assert await al.call(reader, lambda self: [a.mean() for a in self.kept]) == [0, 1, 2, 3]
    assert (await al.stats(reader)).held_bytes == 4 * ONE
    await reader.forget()
    await stores(producer, 0)
    assert await reader.echo(al.view(al.put(5))) == 5


async def test_a_revoke_names_the_actor_that_has_a_view_from_an_argument():
    reader = await al.spawn(Worker)
    ref = al.put(np.ones(LARGE))
    await reader.total(ref), await reader.keep(al.view(ref))
    with pytest.raises(TimeoutError, match="by Worker"):
        await al.revoke(ref, 0.2)
    await reader.forget(), await al.revoke(ref)


@pytest.mark.parametrize("shared", [0, LARGE])
async def test_views_and_items_work_in_groups_and_spawns(shared):
    ref = al.put([np.full(LARGE, 1.0), np.full(LARGE, 2.0)])
    group = await al.spawn_group(Worker, 2, al.view(ref[1]))
    assert await al.call(group, lambda self: look(self, *self.kept)) == [(2, False)] * 2
    each = al.scatter([ref[0], al.view(ref[1])])
    assert await al.call(group, look, each, np.ones(shared), ref[0]) == [(1, True), (2, False)]
    restarted = await al.options(max_restarts=1).spawn(Worker, ref[0])
    with pytest.raises(al.ActorDiedError):
        await restarted.crash()
    assert await al.call(restarted, lambda self: look(self, *self.kept)) == (1, True)
    await al.stop(restarted), await group.forget()


async def test_a_tensors_own_tensor_attributes_move_with_it():
    import torch

    weight = torch.ones(3)
    weight.scale = torch.full((LARGE,), 2.0)
    ref = al.put({"w": weight, "other": torch.ones(LARGE)})
    for got in (await ref["w"], (await al.get(ref, select=["w"]))["w"]):
        assert got.scale.mean() == 2
    assert (await al.stats()).received["local"] == 2 * ONE
