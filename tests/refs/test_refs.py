"""Passing refs around, and when their objects are freed."""

import asyncio
import copy
import gc
import pickle
import weakref

import numpy as np
import pytest

import actorlite as al
from cast import LARGE, Box, Worker, workers
from support import eventually, freeze, stores

pytestmark = pytest.mark.usefixtures("runtime")


async def test_a_ref_is_replaced_by_its_value_wherever_it_is_an_argument():
    producer, consumer = await workers(2)
    ref = producer.array(2)
    assert await consumer.total(ref) == await consumer.total(named=ref) == 2 * LARGE
    assert await consumer.total(ref, ref, np.ones(LARGE), also=ref) == 7 * LARGE
    assert [(await ref).sum() for _ in range(3)] == [2 * LARGE] * 3
    assert not await al.call(consumer, lambda _, a, b: np.shares_memory(a, b), ref, ref)


async def test_a_ref_in_a_container_or_by_ref_or_returned_stays_a_ref():
    actor, ref = await al.spawn(Worker), al.put("value")
    (in_list, itself), kwargs = await actor.arguments([ref], al.by_ref(ref), k=al.by_ref(ref))
    assert in_list == [ref] and {itself, kwargs["k"], ref} == {ref}
    returned = await al.call(actor, lambda _: al.put("theirs"))
    assert isinstance(returned, al.Ref) and await returned == "theirs"
    assert await al.put(ref) == ref


async def test_a_ref_may_be_dropped_before_its_call_ends_or_as_soon_as_it_is_passed_on():
    async def late_array(self):
        await self.after("go")
        return self.array(3)

    producer, consumer = await workers(2)
    al.call(producer, late_array)
    result = consumer.total(al.call(producer, late_array))
    await producer.open("go")
    assert await result == 3 * LARGE
    results = [consumer.total(producer.array(n), al.put(np.ones(LARGE))) for n in range(50)]
    assert await asyncio.gather(*results) == [(n + 1) * LARGE for n in range(50)]
    await stores(producer, 0)
    await stores(None, 0)


@pytest.mark.parametrize("owner", ["driver", "actor"])
async def test_an_unfinished_ref_outlives_the_actor_that_passed_it_on(owner):
    async def late_array(self):
        await self.after("go")
        return self.array(4)

    def begin(_):
        box = Box(al.call(producer, late_array))
        return al.call(middle, lambda _, box: last.keep(box).result(), box).result()

    producer, first, middle, last = await workers(4)
    await (asyncio.to_thread(begin, None) if owner == "driver" else al.call(first, begin))
    await al.kill(middle)
    await producer.open("go")
    assert await al.call(last, lambda self: self.kept[0].item.result().sum()) == 4 * LARGE
    await last.forget()
    await stores(producer, 0)
    await asyncio.get_running_loop().shutdown_default_executor()


async def test_a_producers_error_fails_every_dependent_call_at_once():
    producer, middle, last = await workers(3)
    never, failed = producer.after("never"), producer.fail(KeyError("origin"))
    second = middle.arguments(never, failed)
    for ref in (second, last.note_async(second), last.arguments(never, key=second)):
        with pytest.raises(KeyError, match="origin") as caught:
            await ref
        assert str(caught.value.__cause__).startswith("In Worker.fail()")
    assert [await actor.notes() for actor in (producer, middle, last)] == [[], [], []]
    await producer.open("never")


async def test_earlier_results_can_be_read_while_the_producer_is_blocked(tmp_path):
    producer, consumer = await workers(2)
    result, put = producer.array(2), await al.call(producer, lambda self: al.put(self.array(3)))
    blocked = producer.block(tmp_path / "started", tmp_path / "release")
    await eventually((tmp_path / "started").exists)
    assert await consumer.total(result, put) == 5 * LARGE
    assert (await result).sum() == 2 * LARGE
    assert (await al.stats(producer)).objects == 2
    assert (await al.wait([blocked], timeout=0))[0] == []
    (tmp_path / "release").touch()


async def test_a_ref_goes_back_to_the_actor_that_made_it():
    actor = await al.spawn(Worker)
    assert await actor.total(actor.array(2)) == 2 * LARGE
    put = await al.call(actor, lambda self: al.put(self.array(3)))
    assert await actor.total(put) == 3 * LARGE
    assert (await al.stats(actor)).received == {"local": 2 * 4 * LARGE}


@pytest.mark.parametrize("readers", [0, 5])
async def test_a_result_is_freed_without_the_cycle_collector(readers):
    producer, *consumers = actors = await workers(1 + readers)
    await asyncio.gather(*(al.call(actor, lambda _: gc.disable()) for actor in actors))
    gc.disable()
    try:
        ref = producer.array()
        await al.wait([ref])
        stats = await al.stats(producer)
        assert (stats.objects, stats.bytes) == (1, 4 * LARGE) and stats.reserved_bytes >= 4 * LARGE
        assert [await consumer.total(ref) for consumer in consumers] == [LARGE] * readers
        for consumer in consumers:
            await al.wait([failed := consumer.fail(al.by_ref(ref))])
            try:
                await consumer.note_async(failed, al.by_ref(ref))
            except TypeError:
                del failed
        copy_here = weakref.ref(await ref)
        del ref
        await stores(producer, 0)
        assert copy_here() is None
    finally:
        gc.enable()


async def test_a_value_keeps_the_refs_in_it_alive():
    producer, keeper = await workers(2)
    outer = keeper.echo([producer.array(2)])
    await al.wait([outer])
    await al.kill(keeper)
    assert (await (await outer)[0]).sum() == 2 * LARGE
    del outer
    await stores(producer, 0)


async def test_a_holders_death_frees_what_only_it_held():
    producer, holder = await workers(2)
    await holder.keep([producer.array(), al.put(np.ones(LARGE))])
    await stores(producer, 1)
    await al.kill(holder)
    await stores(producer, 0)
    await stores(None, 0)


async def test_a_ref_sent_to_an_actor_that_dies_before_taking_it_is_freed():
    owner, receiver = await workers(2)
    await freeze(await receiver.pid())
    call = receiver.keep([await al.call(owner, lambda self: al.put(self.array()))])
    await stores(owner, 1)
    await al.kill(receiver)
    with pytest.raises(al.ActorDiedError):
        await call
    await stores(owner, 0)


async def test_a_value_is_lost_with_the_process_that_stores_it_or_made_the_call():
    producer, caller, reader = await workers(3)
    stored, small = producer.array(), producer.array(size=4)
    theirs = await al.call(caller, lambda _: reader.after("never"))
    await al.wait([stored, small], count=2)
    await asyncio.gather(al.stop(producer), al.kill(caller))
    for read in (stored, reader.total(stored)):
        with pytest.raises(al.ObjectLostError, match=r"stored it\. Worker \(pid \d+ .* stopped"):
            await read
    for read in (theirs, reader.echo(theirs)):
        with pytest.raises(al.ObjectLostError, match=r"owned it\. Worker .* al\.kill"):
            await read
    assert (await small).sum() == 4


async def test_a_ref_can_be_copied_but_not_pickled():
    ref = al.put(1)
    assert copy.deepcopy({"ref": ref})["ref"] is ref
    with pytest.raises(TypeError, match="cannot be pickled outside actorlite"):
        pickle.dumps(ref)


async def test_wait_splits_refs_in_order_and_moves_no_tensor():
    actor, other = await workers(2)
    slow, array, failed = actor.after("go"), actor.array(), actor.fail(KeyError())
    refs = [slow, failed, array]
    assert await al.wait(refs, count=2) == ([failed, array], [slow])
    assert await al.wait(iter(refs), count=3, timeout=0.01) == ([failed, array], [slow])
    assert await al.wait([array, array], count=2) == ([array, array], [])
    assert await al.wait([]) == ([], [])
    in_an_actor = al.call(other, lambda _, refs: al.wait(refs, count=3).result(), refs)
    await actor.open("go")
    assert await in_an_actor == (refs, [])
    assert (await al.stats()).received == (await al.stats(other)).received == {}


def test_misuse_is_refused_at_the_call():
    ref = al.put(1)
    for misuse, error, text in [
        (lambda: al.wait(ref), TypeError, "a list of refs"),
        (lambda: al.wait([1]), TypeError, "takes a Ref"),
        (lambda: al.wait([ref], count=2), ValueError, "count=2 of 1"),
        (lambda: al.wait([ref], timeout="1"), TypeError, "number of seconds"),
        (lambda: ref.result(float("nan")), ValueError, "NaN"),
        (lambda: al.get([ref]), TypeError, "al.gather"),
        (lambda: al.get(ref, device="gpu"), ValueError, "'cpu', 'cuda'"),
        (lambda: al.get(ref, device="cuda:99"), ValueError, "this process sees"),
        (lambda: al.by_ref(1), TypeError, "takes a Ref"),
        (lambda: al.stats("name"), TypeError, "handle"),
    ]:
        with pytest.raises(error, match=text):
            misuse()


async def test_a_task_that_fails_on_a_read_leaves_no_cycle_around_its_ref():
    async def read_in_a_task(_, other):
        gc.disable()
        ref = other.fail(KeyError())
        alive = weakref.ref(ref)
        await asyncio.gather(al.get(ref), return_exceptions=True)
        del ref
        await asyncio.sleep(0)  # asyncio holds what woke this step, and a quick call may not yield
        await other.echo(0)
        return alive()

    reader, other = await workers(2)
    assert await al.call(reader, read_in_a_task, other) is None
