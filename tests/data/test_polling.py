"""Waits that give up, and are tried again."""

import asyncio
import contextlib
import fractions
import weakref

import numpy as np
import pytest

import actorlite as al
from actorlite._data import reader
from cast import LARGE, Worker
from support import eventually, stores

pytestmark = pytest.mark.usefixtures("runtime")


async def blocking(waitable):
    return waitable.result(timeout=0)


async def awaiting(waitable):
    async with asyncio.timeout(0):
        return await waitable


async def poll(attempt, waitable, pause):
    for _ in range(100):
        with contextlib.suppress(TimeoutError):
            return await attempt(waitable)
        await asyncio.sleep(pause)
    pytest.fail("the value never came")


async def test_polling_a_large_value_goes_on_with_one_transfer():
    ref = (await al.spawn(Worker)).array(size=64 * LARGE)
    await al.wait([ref])
    for _ in range(100_000):
        try:
            assert ref.result(timeout=1e-4).sum() == 64 * LARGE
            break
        except TimeoutError:
            pass
    assert (await al.stats()).received["shm"] in (256 * LARGE, 512 * LARGE)


@pytest.mark.parametrize("attempt", [blocking, awaiting])
async def test_polling_seldom_still_ends(monkeypatch, attempt):
    monkeypatch.setattr(reader, "_PARKED_SECONDS", 0.01)
    ref = (await al.spawn(Worker)).array(size=8 * LARGE)
    await al.wait([ref])
    assert (await poll(attempt, ref, pause=0.1)).sum() == 8 * LARGE


@pytest.mark.parametrize("attempt", [blocking, awaiting])
async def test_polling_a_groups_results_moves_each_ranks_tensor_once(attempt):
    results = (await al.spawn_group(Worker, 2)).array(al.scatter([1, 2]), 8 * LARGE)
    await al.wait(results, count=2)
    first = await poll(attempt, results, pause=0.05)
    assert [array.sum() for array in first] == [8 * LARGE, 16 * LARGE]
    assert (await al.stats()).received["shm"] == 64 * LARGE
    first[0][:] = 7
    assert (await results)[0].sum() == 8 * LARGE


async def test_a_read_that_was_given_up_goes_with_its_ref(monkeypatch):
    monkeypatch.setattr(reader, "_PARKED_SECONDS", 3600)
    actor = await al.spawn(Worker)
    ref = actor.array(size=64 * LARGE)
    await al.wait([ref])
    parked = ref._resolver._parked
    while not parked:  # unless the read outruns us
        with contextlib.suppress(TimeoutError):
            ref.result(timeout=0)
    read = weakref.ref(parked[ref._id, ()][0])
    del ref
    await stores(actor, 0)
    await eventually(lambda: read() is None)


@pytest.mark.parametrize("seconds", [np.float32(0.01), np.int64(0), fractions.Fraction(1, 100)])
async def test_any_real_number_is_a_timeout(seconds):
    stored = al.put(np.ones(LARGE))
    view = await al.get(stored, view=True)
    with (await al.spawn(Worker)).hang() as ref:
        assert await al.wait([ref], timeout=seconds) == ([], [ref])
        with pytest.raises(TimeoutError):
            ref.result(seconds)
    with pytest.raises(TimeoutError):
        await al.revoke(stored, timeout=seconds)
    assert view.sum() == LARGE
