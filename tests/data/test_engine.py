"""What the transfer engine promises: pins, shared fetches, queues and the choice of route."""

import asyncio
import errno
import os
import signal
import time

import numpy as np
import pytest

import actorlite as al
from actorlite._data.pins import PinTable
from cast import LARGE, Worker, workers
from support import freeze, stores

IMPATIENT = pytest.mark.parametrize("runtime", [{"read_timeout": 2}], indirect=True)
ONLY_TCP = pytest.mark.parametrize("runtime", [{"transports": ["tcp"]}], indirect=True)


async def received(actor=None):
    return (await al.stats(actor)).received


@IMPATIENT
async def test_a_snapshot_in_mapped_memory_is_read_while_its_producer_is_stopped(runtime):
    actor = await al.spawn(Worker)
    pid, first, second = await actor.pid(), actor.array(1, 5000), actor.array(2, 5000)
    await first, await al.wait([second])
    await freeze(pid)
    try:
        assert (await second == 2).all()
    finally:
        os.kill(pid, signal.SIGCONT)


async def test_a_pin_keeps_an_object_until_its_reader_unpins_it_or_dies(runtime):
    def pin(self, handle, number):
        from actorlite._data.pins import PeerPins

        self.pins = getattr(self, "pins", None) or PeerPins(handle)
        position = self.pins.choose(number)
        return position if self.pins.pin(number, position) else None

    table, reader = PinTable(), await al.spawn(Worker)
    assert await al.call(reader, pin, table.handle, 7) is None
    table.add(7)
    first, _ = [await al.call(reader, pin, table.handle, 7) for _ in range(2)]
    table.remove(7)
    assert await al.call(reader, pin, table.handle, 7) is None
    await al.call(reader, lambda self: self.pins.unpin(first))
    assert table.is_pinned(7) and not table.is_pinned(8)
    await al.kill(reader)
    assert not table.is_pinned(7)
    table.close()


async def test_a_read_that_races_a_revoke_gives_the_value_or_an_error(runtime):
    def publish(self, fill):
        self.ref = al.put(np.full(4 * LARGE, fill, np.float32))
        return [self.ref]

    def replace(self, delay):
        time.sleep(delay)
        al.revoke(self.ref).result()
        self.ref = al.put(np.full(4 * LARGE, -1, np.float32))

    actor, outcomes = await al.spawn(Worker), set()
    for fill in range(100):
        [ref] = await al.call(actor, publish, fill)
        assert (await ref == fill).all()
        replaced = al.call(actor, replace, fill * 50e-6)  # to land at any point of a read
        with pytest.raises(al.ObjectLostError, match="revoke"):
            while True:
                outcomes.add(bool((await al.get(ref) == fill).all()))
        await replaced
    assert outcomes == {True}
    await al.stop(actor)


@ONLY_TCP
async def test_one_ref_given_twice_is_fetched_once_and_each_argument_is_its_own(runtime):
    def change_one(_, one, other):
        one += 1
        return float(one[0]), float(other[-1])

    producer, reader = await workers(2)
    ref = producer.array(5)
    assert await al.call(reader, change_one, ref, ref) == (6, 5)
    assert await received(reader) == {"tcp": 4 * LARGE}


@ONLY_TCP
async def test_reads_that_overlap_share_one_fetch_even_if_the_first_is_dropped(runtime):
    actor = await al.spawn(Worker)
    pid, ref, target = await actor.pid(), actor.array(5), np.zeros(LARGE, np.float32)
    await al.wait([ref])
    await freeze(pid)
    reads = [al.get(ref), al.get(ref), al.get(ref, into=target), al.get(ref)]
    del reads[0]
    await al.stats()
    os.kill(pid, signal.SIGCONT)
    arrays = await asyncio.gather(*reads)
    assert all((array == 5).all() for array in arrays) and not np.shares_memory(*arrays[::2])
    assert await received() == {"tcp": 4 * LARGE}


@IMPATIENT
@pytest.mark.parametrize("route", ["shm", "tcp"])
async def test_a_stopped_producer_delays_no_read_from_another(runtime, route):
    def make(_):
        return {"tokens": np.ones(20_000), "text": "x" * 1_100_000}

    stopped, healthy = await workers(2)
    pid, refs = await stopped.pid(), [al.call(stopped, make) for _ in range(60)]
    await al.wait(refs, count=len(refs)), await healthy.array()
    await freeze(pid)
    try:
        reads = [al.get(ref, select=["tokens"], transport=route) for ref in refs]
        stalled = [asyncio.ensure_future(read) for read in reads]
        assert (await al.get(healthy.array(3), transport=route) == 3).all()
        assert not any(task.done() for task in stalled)
        errors = await asyncio.gather(*stalled, return_exceptions=True)
    finally:
        os.kill(pid, signal.SIGCONT)
    assert {type(error) for error in errors} == {al.TransferError}
    del refs, reads, stalled, errors
    await stores(stopped, 0)


@pytest.mark.parametrize(("code", "routes"), [(errno.EMFILE, "tcp shm"), (errno.EACCES, "tcp")])
@pytest.mark.parametrize("runtime", [{"transports": ["shm", "tcp"]}], indirect=True)
async def test_a_route_is_tried_again_only_if_its_failure_can_pass(
    runtime, monkeypatch, caplog, code, routes
):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    actor = await al.spawn(Worker)
    with monkeypatch.context() as patch:
        patch.setattr("actorlite_transports.backends.shm.PeerSlab", refuse)
        assert (await actor.array(1) == 1).all()
    assert (await actor.array(2) == 2).all()
    assert list(await received()) == routes.split()
    assert caplog.text.count(os.strerror(code)) == 1
