"""NIXL's caches and settings, on the real library."""

import asyncio
import concurrent.futures
import ctypes
import os
import random
import time

import numpy as np
import psutil
import pytest

import actorlite as al
from actorlite_transports.backends import nixl_agent, nixl_setup
from actorlite_transports.backends.nixl import Nixl
from actorlite_transports.interface import Context, Export, Range
from actorlite_transports.memory.region import Region
from cast import LARGE, Worker, workers
from support import eventually, run_script

only_nixl = pytest.mark.parametrize("runtime", [{"transports": ["nixl"]}], indirect=True)


async def registered(actor, now, so_far=None):
    async def check():
        stats = await al.stats(actor)
        assert stats.nixl_regions == now and so_far in (None, stats.nixl_registrations)
        return True

    await eventually(check)


@only_nixl
@pytest.mark.parametrize("make", ["array", "tensor", pytest.param("gpu", marks=pytest.mark.gpu)])
async def test_publishing_the_same_memory_again_registers_nothing(runtime, make):
    def prepare(self):
        self.list = [
            (self.array if make == "array" else self.tensor)(n, 16 * LARGE) for n in (1, 2, 3)
        ]

    def publish(self, pick):
        return al.put(pick(self.list), copy=False)

    def heads(_, tensors):
        return [(float(tensor.reshape(-1)[0]), tuple(tensor.shape)) for tensor in tensors]

    producer, reader = await workers(2, gpus=0.5 * (make == "gpu"))
    await al.call(producer, prepare)
    first = await al.call(producer, publish, list)
    assert [head for head, _ in await al.call(reader, heads, first)] == [1, 2, 3]
    for _ in range(1000):
        again = await al.call(producer, publish, lambda ts: [t[:100] for t in ts])
        assert await al.call(reader, heads, again) == [(n, (100,)) for n in (1, 2, 3)]
    subset = await al.call(producer, publish, lambda ts: ts[1:])
    views = await al.call(producer, publish, lambda ts: [ts[2][64:128].reshape(8, 8).T, ts[2][1:9]])
    assert await al.call(reader, heads, subset) == [(2, (16 * LARGE,)), (3, (16 * LARGE,))]
    assert await al.call(reader, heads, views) == [(3, (8, 8)), (3, (8,))]
    await registered(producer, 3, so_far=3)
    del first, again
    await registered(producer, 2)
    del subset
    await registered(producer, 1)
    assert await al.call(reader, heads, views) == [(3, (8, 8)), (3, (8,))]
    del views
    await registered(producer, 0, so_far=3)
    await al.trim(reader)
    await registered(reader, 0)


@only_nixl
@pytest.mark.gpu
async def test_targets_stay_registered_between_pulls_until_they_are_freed(runtime):
    async def send(self, fill):
        self.weights = getattr(self, "weights", None) or model(self)
        for tensor in self.weights.values():
            tensor.fill_(fill)
        return await channel.publish(self.weights, readers=1)

    async def pull(self, seen):
        self.weights = getattr(self, "weights", None) or model(self)
        await channel.pull(self.weights, newer_than=seen)
        return {value for tensor in self.weights.values() for value in tensor.unique().tolist()}

    def model(self):
        return {f"w{n}": self.tensor(0, 16_384 + 100 * (n % 7 == 0)) for n in range(100)}

    def free(self):
        del self.weights
        __import__("torch").cuda.empty_cache()

    (producer, reader), channel, counts = await workers(2, gpus=0.5), al.WeightChannel(), []
    for fill in range(1, 6):
        sent = al.call(producer, send, fill)
        assert await al.call(reader, pull, fill - 1) == {fill} and await sent == fill
        counts.append((await al.stats(reader)).nixl_registrations)
        if fill == 3:
            await al.call(reader, free)
            await registered(reader, 0)
    assert 0 < counts[0] == counts[2] < counts[3] == counts[4]
    await channel.close()


@pytest.mark.parametrize("runtime", [{"transports": ["nixl", "tcp"]}], indirect=True)
async def test_a_read_that_ucx_would_emulate_goes_by_tcp_unless_it_is_forced(runtime, capsys):
    producer, reader = await workers(2, env={"UCX_TLS": "tcp"})
    assert [await reader.total(producer.array(n)) for n in (1, 2, 3)] == [
        LARGE,
        2 * LARGE,
        3 * LARGE,
    ]
    assert (await al.stats(reader)).received == {"tcp": 12 * LARGE}
    forced = al.call(reader, lambda _: al.get(producer.array(), transport="nixl").result().sum())
    assert await forced == LARGE and (await al.stats(reader)).received["nixl"] == 4 * LARGE
    await al.stop(reader)
    said = "".join(capsys.readouterr())
    assert said.count("UCX has no direct way") == said.count("No zero-copy protocol") == 1


@pytest.mark.parametrize("runtime", [{"transports": ["nixl", "tcp"]}], indirect=True)
@pytest.mark.parametrize(
    ("side", "name"),
    [(0, "registerMem"), (0, "getLocalPartialMD"), (1, "createXferReq"), (1, "loadRemoteMD")],
)
async def test_a_nixl_whose_bindings_have_changed_gives_way_with_a_warning(
    runtime, side, name, capsys
):
    def change(_):
        setattr(nixl_setup.bindings().nixlAgent, name, lambda self: None)

    producer, reader = actors = await workers(2)
    await al.call(actors[side], change)
    assert [await reader.total(producer.array(n)) for n in (1, 2)] == [LARGE, 2 * LARGE]
    assert (await al.stats(reader)).received == {"tcp": 8 * LARGE}
    await al.stop(reader)
    assert capsys.readouterr().err.count("bindings are not those of 1.5") == 1


@pytest.mark.parametrize(("drivers", "has_rdma"), [(["efa"], False), (["efa", "mlx5_core"], True)])
def test_efa_is_not_taken_for_a_network_that_ucx_can_read_by(
    tmp_path, monkeypatch, drivers, has_rdma
):
    for number, driver in enumerate(drivers):
        (tmp_path / f"uverbs{number}/device").mkdir(parents=True)
        (tmp_path / f"uverbs{number}/device/driver").symlink_to(f"../../drivers/{driver}")
    for name in ("_DEVICES", "_CARDS"):
        monkeypatch.setattr(nixl_setup, name, str(tmp_path))
    assert nixl_setup.has_rdma() == has_rdma


@only_nixl
async def test_a_slab_is_registered_once_and_leaves_with_its_registration(runtime):
    producer, reader = await workers(2)
    kept = producer.array(size=2 * LARGE + 9999)  # and the slab has room for one more
    for n in range(20):
        assert await reader.total(producer.array(n, 9999)) == n * 9999
    await registered(producer, 1, so_far=1)
    del kept
    await eventually(
        lambda: al.trim(producer).result() or not al.stats(producer).result().nixl_regions
    )


@only_nixl
async def test_an_agent_keeps_to_loopback_leaves_no_setting_and_does_not_spin(runtime, capsys):
    producer, reader = await workers(2)
    assert await reader.total(producer.array()) == LARGE
    process = psutil.Process(await reader.pid())
    listening = [c for c in process.net_connections() if c.status == psutil.CONN_LISTEN]
    assert len(listening) > 1 and {c.laddr.ip for c in listening} == {"127.0.0.1"}
    assert await al.call(reader, lambda _: [n for n in os.environ if n.startswith("UCX_")]) == []
    before = await al.call(reader, lambda _: time.process_time())
    await asyncio.sleep(1)
    assert await al.call(reader, lambda _: time.process_time()) - before < 0.2  # spinning is 1
    await asyncio.gather(al.stop(producer), al.stop(reader))
    # NIXL remarks on GPUs that the host has and this actor has not.
    assert [line for line in "".join(capsys.readouterr()).splitlines() if "GPU" not in line] == []


@only_nixl
@pytest.mark.parametrize(("env", "patched"), [({}, False), ({"UCX_MEM_EVENTS": "y"}, True)])
async def test_an_agent_does_not_patch_libc_under_other_threads(runtime, env, patched):
    def code(_):
        libc = ctypes.CDLL(None)
        return [ctypes.string_at(function, 16) for function in (libc.brk, libc.mmap, libc.munmap)]

    producer, reader = await workers(2, env=env)
    before = await al.call(reader, code)
    assert await reader.total(producer.array()) == LARGE
    assert (await al.call(reader, code) != before) == patched


@pytest.mark.parametrize("runtime", [{"transports": ["nixl", "tcp"]}], indirect=True)
@pytest.mark.parametrize("broken", ["producer", "reader"])
async def test_a_users_ucx_setting_stands_and_if_nixl_fails_tcp_serves(runtime, broken, capsys):
    failing = await al.options(env={"UCX_NET_DEVICES": "none0", "UCX_TLS": "tcp"}).spawn(Worker)
    sound = await al.spawn(Worker)
    producer, reader = (failing, sound) if broken == "producer" else (sound, failing)
    assert [await reader.total(producer.array(n)) for n in (1, 2)] == [LARGE, 2 * LARGE]
    assert (await al.stats(reader)).received == {"tcp": 8 * LARGE}
    with pytest.raises(al.TransferError, match="NIXL cannot start"):
        await al.call(reader, lambda _: al.get(producer.array(), transport="nixl").result())
    with pytest.raises(al.TransferError, match="allows only nixl, tcp"):
        al.get(producer.array(), transport="shm")
    await al.stop(reader)
    assert capsys.readouterr().err.count("take a slower route") == 1


def test_a_driver_reads_by_nixl_without_torch_and_keeps_its_log_handlers(tmp_path):
    source = """
        import logging, sys, numpy, actorlite as al

        logging.basicConfig(filename="log", filemode="w")

        class Actor:
            def make(self):
                return numpy.ones(100_000)

        for _ in range(2):
            with al.start(transports=["nixl"]):
                print(al.spawn(Actor).result().make().result().sum(), "torch" in sys.modules)
        logging.error("still logging")
        import nixl
        print(nixl.nixl_agent_config().backends)
    """
    assert run_script(tmp_path, source) == "100000.0 False\n" * 2 + "['UCX']\n"
    assert "still logging" in (tmp_path / "log").read_text()


def read(reader, producer, name, region, size=None):
    target = np.zeros(size or region.size, np.uint8)
    offer = Export(region.id, region.size, producer.export(region))
    reader.submit(name, offer, [Range(0, target.ctypes.data, target.nbytes)], 0)
    return set(np.unique(target))


@pytest.mark.parametrize("tls", ["all", "tcp"])
async def test_many_threads_share_the_caches(runtime, tls):
    """Regions come and go at the same addresses, under other threads' reads, past every bound."""

    def stress(_):
        nixl_agent.MOST_PEERS, nixl_agent.MOST_REGIONS_A_PEER = 2, 6
        reader, *producers = (Nixl(Context(60, lambda: "lo", None, None)) for _ in range(4))
        shared = np.full(1 << 20, 255, np.uint8)

        def churn(seed):
            choose, memory = random.Random(seed), np.zeros(1 << 20, np.uint8)
            for turn in range(60):
                number, mine = choose.randrange(3), choose.random() < 0.7
                memory[:] = turn
                start = choose.choice([0, 4096])
                region = Region(memory.ctypes.data + start, choose.choice([1000, 500_000]))
                region = region if mine else Region(shared.ctypes.data, shared.nbytes)
                assert read(reader, producers[number], str(number), region) == {
                    turn if mine else 255
                }
                producers[number].release(region)
                if choose.random() < 0.05:
                    reader.agent.forget(str(number))

        with concurrent.futures.ThreadPoolExecutor(16) as pool:
            list(pool.map(churn, range(16)))
        for _ in range(2):  # an idle agent has caught up with its bounds
            read(reader, producers[0], "0", region := Region(shared.ctypes.data, 10))
            producers[0].release(region)
        peers = reader.agent._peers
        sizes = [len(peers), max(len(peer.tags) for peer in peers.values())]
        sizes.append(psutil.Process().num_fds())
        return [transport.counters()["nixl_regions"] for transport in (reader, *producers)], sizes

    actor = await al.options(env={"UCX_TLS": tls}).spawn(Worker)
    regions, (peers, regions_a_peer, descriptors) = await al.call(actor, stress)
    assert regions == [0] * 4 and peers <= 2 and regions_a_peer <= 6
    # Each of the 50 or so live peers that we forgot leaves sockets too, as a dead one would not.
    assert descriptors < 400


@only_nixl
async def test_a_read_completes_while_another_region_is_deregistered_and_refreshed(runtime):
    async def overlap(_, producer):
        def publish(self, fill, size):
            self.memory = getattr(self, "memory", np.empty(LARGE, np.float32))
            self.memory[:] = fill
            return al.put(np.frombuffer(self.memory.data, np.float32, size), copy=False)

        large = await al.call(producer, lambda self: al.put(self.array(7, 256 * LARGE), copy=False))
        buffer, sums = np.zeros(256 * LARGE, np.float32), []
        other = await al.call(producer, publish, 1, 1000)
        sums.append((await other).sum())
        reading = al.get(large, into=buffer)
        while not buffer[0]:
            await asyncio.sleep(0)
        in_flight = not reading._future.done
        del other
        nixl_agent.MOST_REGIONS_A_PEER = 2  # so the next region means loading the peer afresh
        sums.append((await (await al.call(producer, publish, 2, 5000))).sum())  # the same address
        return in_flight, sums, bool(((await reading) == 7).all())

    producer, reader = await workers(2, env={"UCX_TLS": "tcp"})
    assert await al.call(reader, overlap, producer) == (True, [1000, 10_000], True)
