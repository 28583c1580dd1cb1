"""Host tensors, on the routes that the runtime picks."""

import sys

import numpy as np
import pytest
import torch

import actorlite as al
from actorlite._calls.process import Process
from actorlite._data import pool
from actorlite_transports.backends import shm
from cast import LARGE, Box, Worker, workers
from support import eventually, stores

pytestmark = pytest.mark.usefixtures("runtime")

BOTH_ROUTES = pytest.mark.parametrize(
    ("runtime", "route"), [({}, "shm"), ({"transports": ["tcp"]}, "tcp")], indirect=["runtime"]
)


@BOTH_ROUTES
async def test_tensors_go_straight_to_their_reader_and_the_driver_can_read_any_mix(route):
    def mix(self):
        return {"list": [self.tensor(1), self.tensor(2)], "box": Box(self.array(3)), "n": (4, "x")}

    producer, consumer = await workers(2)
    assert await consumer.total(producer.tensor(2), producer.tensor(1, size=8)) == 2 * LARGE + 8
    assert (await al.stats(consumer)).received == {route: 4 * LARGE, "inline": 32}
    assert (await al.stats()).received == {}

    assert torch.equal(await producer.tensor(5), torch.full((LARGE,), 5.0))
    value = await al.call(producer, mix)
    assert [t.sum() for t in (*value["list"], value["box"].item)] == [LARGE, 2 * LARGE, 3 * LARGE]
    assert value["n"] == (4, "x")
    stats = await al.stats()
    assert (stats.bytes, stats.reserved_bytes, stats.received) == (0, 0, {route: 16 * LARGE})


@BOTH_ROUTES
@pytest.mark.parametrize("size", [4, LARGE])
async def test_values_do_not_change(route, size):
    def make(self):
        self.made = self.array(1, size)
        return self.made

    producer, vandal, reader = await workers(3)
    result = al.call(producer, make)
    await al.call(producer, lambda self: self.made.fill(9))
    await al.call(vandal, lambda _, array: array.fill(8), result)
    (await result).fill(7)
    mine = np.ones(size)
    put, call = al.put(mine), reader.total(mine)
    mine.fill(6)
    (await put).fill(5)
    assert [await reader.total(result), await reader.total(put), await call] == [size] * 3


async def test_a_read_tensor_is_not_overwritten_when_memory_is_reused():
    producer = await al.spawn(Worker)
    kept = [(await producer.array(n))[::2] for n in range(20)]
    for n in range(20):
        await producer.array(-n)
    assert [set(view) for view in kept] == [{n} for n in range(20)]


async def test_a_tensor_arrives_detached_and_only_its_own_elements_move():
    actor, base = await al.spawn(Worker), torch.randn(512, 512, requires_grad=True)
    for tensor in (base, (base * 2).t(), base[3, :10], base[::2, 1::3], base[0, 0], base[:0]):
        before = sum((await al.stats(actor)).received.values())
        back = await actor.echo(tensor)
        assert torch.equal(back, tensor) and not back.requires_grad and back._base is None
        assert sum((await al.stats(actor)).received.values()) - before == tensor.nbytes


async def test_parameters_stay_parameters_and_tied_weights_stay_tied():
    model = torch.nn.Sequential(torch.nn.Embedding(512, 64), torch.nn.Linear(64, 512))
    model[1].weight = model[0].weight
    model[1].bias.requires_grad_(False)
    actor = await al.spawn(Worker)
    state = await actor.echo(model.state_dict())
    assert state["0.weight"].data_ptr() == state["1.weight"].data_ptr()
    assert (await al.stats(actor)).received["shm"] == model[0].weight.nbytes
    back = await actor.echo(model)
    assert back[0].weight is back[1].weight and type(back[0].weight) is torch.nn.Parameter
    assert back[0].weight.requires_grad and not back[1].bias.requires_grad
    assert torch.equal(back(torch.arange(5)), model(torch.arange(5)))


async def test_an_actor_that_only_passes_refs_on_never_imports_torch():
    def relay(_, ref):
        return consumer.total(ref).result(), "torch" in sys.modules

    producer, middle, consumer = await workers(3)
    assert await al.call(middle, relay, al.by_ref(producer.tensor())) == (LARGE, False)


@pytest.mark.parametrize("runtime", [{"transports": ["shm", "tcp"]}], indirect=True)
async def test_when_shared_memory_cannot_be_mapped_tcp_serves_and_that_is_logged_once(
    monkeypatch, caplog
):
    def refuse(handle, size):
        raise PermissionError("as in another container")

    monkeypatch.setattr(shm, "PeerSlab", refuse)
    for producer in await workers(2):
        assert [(await producer.array(n)).sum() for n in (1, 2)] == [LARGE, 2 * LARGE]
    assert (await al.stats()).received == {"tcp": 16 * LARGE}
    assert caplog.text.count("as in another container") == 1


@pytest.mark.parametrize("runtime", [{"transports": ["cuda_ipc"]}], indirect=True)
async def test_with_no_route_for_a_tensor_the_error_says_why():
    with pytest.raises(
        al.TransferError, match="cuda_ipc needs both the tensor and its reader on a"
    ):
        await (await al.spawn(Worker)).array()


@pytest.mark.parametrize("runtime", [{"store_limit": 10 * LARGE}], indirect=True)
async def test_past_the_store_limit_storing_fails_at_once_and_loses_nothing():
    actor, roomy = await al.spawn(Worker), await al.options(store_limit=1e9).spawn(Worker)
    kept = [actor.array(1), actor.array(2)]
    with pytest.raises(al.StoreFullError, match=r"1,048,576 more bytes.*2,097,152.*2,621,440"):
        await actor.array()
    assert await roomy.total(*kept, roomy.array(size=4 * LARGE)) == 7 * LARGE
    ref = al.put(np.ones(LARGE))
    with pytest.raises(al.StoreFullError):
        actor.echo(np.ones(LARGE))
    del ref
    assert (await al.put(np.ones(LARGE))).sum() == LARGE


async def test_idle_memory_goes_back_to_the_system_in_producer_and_reader(monkeypatch):
    def mapped(_=None):
        with open("/proc/self/maps") as maps:
            return maps.read().count("memfd:actorlite") > 0

    monkeypatch.setattr(pool, "IDLE_SECONDS", 0)
    reader = await al.spawn(Worker)
    ref = al.put(np.ones(LARGE))
    assert await reader.total(ref) == (await ref).sum()
    assert mapped() and await al.call(reader, mapped)
    del ref
    await eventually(lambda: not (mapped() or al.call(reader, mapped).result()))
    await eventually(lambda: not Process.current.objects.pool.arenas.landing.reserved)
    assert (await al.stats()).reserved_bytes == 0


async def test_abandoned_reads_leave_nothing_stored():
    producer = await al.spawn(Worker)
    ref = producer.array(size=16 * LARGE)
    await al.wait([ref])
    for _ in range(20):
        al.get(ref)
    del ref
    await stores(producer, 0)
