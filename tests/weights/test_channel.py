"""Weight channels, with NumPy where that serves, so that actors start quickly."""

import asyncio
import gc
import os
import signal
import threading

import numpy as np
import pytest

import actorlite as al
from actorlite._weights import sources
from cast import Worker, workers
from support import eventually, freeze, stores

BUCKET = 64 << 10
SIZES = {"large": 3 * BUCKET + 5, "empty": 0, "odd": 3, **{f"w{n}": 1000 + n for n in range(50)}}
TOTAL = sum(SIZES.values())

pytestmark = pytest.mark.usefixtures("runtime")


def weights(fill):
    return {name: (np.arange(size) * 7 + fill).astype(np.uint8) for name, size in SIZES.items()}


def holds(target, fill):
    return target.keys() == SIZES.keys() and all(
        (target[n] == w).all() for n, w in weights(fill).items()
    )


def reusing_one_buffer(mapping):
    buffer = np.empty(max(SIZES.values()), np.uint8)
    for name, array in mapping.items():
        buffer[: array.size] = array
        yield name, buffer[: array.size]


class Side(Worker):
    def __init__(self, channel, in_place=False):
        super().__init__()
        self.channel, self.weights = channel, weights(0)
        if in_place:  # as on a GPU
            sources.can_export = sources.is_exportable = lambda _: True

    async def publish(self, fill, lazy=False, **options):
        for name, array in weights(fill).items():
            self.weights[name][:] = array
        return await self.channel.publish(
            reusing_one_buffer(self.weights) if lazy else self.weights, **options
        )

    async def pull(self, **options):
        version = await self.channel.pull(self.weights, **options)
        return version, holds(self.weights, self.weights["odd"][0]) and self.weights["odd"][0]

    def stream(self, **options):
        stream = self.channel.stream(**options)
        kept = dict(stream)  # as a loader might
        return stream.version, holds(kept, kept["odd"][0]) and kept["odd"][0]

    def take_one(self):
        self.open_stream = self.channel.stream()
        self.got = dict([next(self.open_stream)])

    def take_the_rest(self):
        self.got.update(self.open_stream)
        return self.open_stream.version, holds(self.got, self.got["odd"][0])


@pytest.fixture
async def channel(runtime):
    channel = al.WeightChannel(bucket_bytes=BUCKET)
    yield channel
    await channel.close()
    await al.shutdown()  # its actors hold it


async def sides(channel, count, **kwargs):
    return await asyncio.gather(*(al.spawn(Side, channel, **kwargs) for _ in range(count)))


@pytest.mark.parametrize(
    "runtime",
    [{}, {"transports": ["tcp"]}, {"transports": ["nixl"]}],
    indirect=True,
    ids=["shm", "tcp", "nixl"],
)
@pytest.mark.parametrize("in_place", [False, True])
async def test_every_source_reaches_every_kind_of_reader_in_both_modes(channel, in_place):
    trainer, puller, streamer = await sides(channel, 3, in_place=in_place)
    version = 0
    for lazy in (False, False, True, False):
        for readers in (None, None, 2, 2):
            reads = puller.pull(newer_than=version), streamer.stream(newer_than=version)
            version += 1
            assert await trainer.publish(version, lazy, readers=readers) == version
            assert await asyncio.gather(*reads) == [(version, version)] * 2
    assert list((await al.stats(puller)).received.values()) == [version * TOTAL]
    await channel.close()
    assert (await al.stats(trainer)).objects == 0


async def test_a_snapshot_does_not_change_and_the_trainer_never_waits(channel):
    mine, (reader,) = weights(1), await sides(channel, 1)
    publishing = channel.publish(mine)
    mine["large"][:] = 0
    assert await publishing == 1 and await reader.pull() == await reader.stream() == (1, 1)
    for fill in range(2, 30):
        assert channel.publish(weights(fill)).result() == fill
    await stores(None, 1)
    assert await reader.pull(newer_than=3) == (29, 29)
    assert await channel.pull(mine) == 29 and holds(mine, 29)
    stream = channel.stream()
    assert holds({name: array async for name, array in stream}, 29) and stream.version == 29


async def test_a_slow_reader_keeps_its_version_and_a_killed_one_is_replaced(channel):
    trainer, slow, doomed = await sides(channel, 3)
    await trainer.publish(1)
    await slow.take_one()
    await trainer.publish(2)
    await doomed.take_one()
    await trainer.publish(3), await trainer.publish(4)
    await stores(trainer, 3)
    await al.kill(doomed)
    await stores(trainer, 2)
    assert await slow.take_the_rest() == (1, True)
    await stores(trainer, 1)
    assert await (await al.spawn(Side, channel)).pull() == (4, 4)


async def test_readers_racing_a_fast_trainer_each_get_one_whole_version(channel):
    async def keep_pulling(self):
        version = 0
        while version < 150:
            version, fill = await self.pull(newer_than=version)
            assert fill == version

    trainer, *readers = await sides(channel, 3)
    pulling = al.call(al.Group(readers), keep_pulling)
    for fill in range(1, 151):
        await trainer.publish(fill, lazy=fill % 5 == 0)
    await pulling


@pytest.mark.parametrize("lazy", [False, True])
async def test_with_readers_it_takes_two_buckets_and_waits_for_them_all(channel, lazy):
    trainer, first, second, third = await sides(channel, 4)
    publishing, pulled = trainer.publish(1, lazy, readers=2), first.pull()
    await stores(trainer, 2)
    assert not (await al.wait([publishing, pulled], timeout=0.1))[0]
    await second.take_one()
    late = third.pull()
    assert await second.take_the_rest() == (1, True) and await pulled == (1, 1)
    assert await publishing == 1 and (await al.stats(trainer)).bytes == 2 * BUCKET
    assert await trainer.publish(2, lazy, readers=1) == 2 and await late == (2, 2)


@pytest.mark.parametrize("how", ["killed", "closes its stream", "drops its stream"])
async def test_publishing_fails_if_a_reader_that_has_joined_is_gone(channel, how):
    trainer, leaver, other = await sides(channel, 3)
    publishing, pulling = trainer.publish(1, readers=2), other.pull()
    await leaver.take_one()
    await eventually(lambda: al.stats(other).result().received)
    if how == "killed":
        await al.kill(leaver)
    else:
        await al.call(
            leaver,
            lambda s: s.open_stream.close() and 0 if "closes" in how else delattr(s, "open_stream"),
        )
    with pytest.raises(al.ActorDiedError if how == "killed" else al.TransferError):
        await publishing
    with pytest.raises(al.TransferError, match="Version 1 was withdrawn"):
        await pulling
    assert await asyncio.gather(trainer.publish(2, readers=1), other.pull()) == [2, (2, 2)]


async def test_a_dead_publisher_gives_an_error_and_its_successor_goes_on_counting(channel):
    trainer, successor, reader = await sides(channel, 3)
    await trainer.publish(1)
    await reader.take_one()
    await al.kill(trainer)
    for read in (reader.take_the_rest(), reader.pull()):
        with pytest.raises(al.ObjectLostError):
            await read
    with pytest.raises(TimeoutError, match="Version 1 is over"):
        await channel.latest(timeout=0.05)
    waiting = channel.latest()
    assert await successor.publish(2) == 2 and await reader.pull() == (2, 2)
    assert (await waiting).number == 2
    del waiting
    await channel.publish(weights(3))
    await stores(successor, 0)


@pytest.mark.parametrize("runtime", [{"read_timeout": 0.5}], indirect=True)
async def test_a_stopped_publisher_gives_an_error(channel):
    trainer, reader = await sides(channel, 2)
    await trainer.publish(1)
    await freeze(pid := await trainer.pid())
    with pytest.raises(al.TransferError, match="has not answered"):
        await reader.pull()
    os.kill(pid, signal.SIGCONT)
    assert await reader.pull() == (1, 1)


async def test_every_wait_can_time_out_or_be_cancelled_and_leaves_no_reader_behind(channel):
    target = weights(0)
    for read in (channel.pull(target, timeout=0.01), anext(channel.stream(timeout=0))):
        with pytest.raises(TimeoutError, match="No version newer than 0"):
            await read
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(channel.pull(target), 0.01)
    with pytest.raises(TimeoutError, match="was stopped"):
        channel.pull(target).result(timeout=0.01)
    for source in (weights(1), iter(weights(1).items())):
        with pytest.raises(TimeoutError, match="0 of 1 readers had joined"):
            await channel.publish(source, readers=1, timeout=0.05)
    waiting = channel.publish(weights(1), readers=1)
    with pytest.raises(ValueError, match="still publishing"):
        channel.publish(weights(1))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(waiting, 0.01)
    assert holds(target, 0)
    assert await asyncio.gather(channel.publish(weights(5), readers=1), channel.pull(target)) == [
        4,
        4,
    ]


async def test_a_mismatch_is_named_before_anything_is_written(channel):
    target = {
        **weights(0),
        "surplus": np.zeros(1),
        "w1": np.zeros(1001, np.int8),
        "w2": np.zeros(2, np.uint8),
    }
    del target["w3"]
    text = (
        r"it is missing 'w3'; it has extra 'surplus'; 'w1' is int8 \(1001,\), not uint8 \(1001,\); "
        r"'w2' is uint8 \(2,\), not uint8 \(1002,\)\. Nothing has been written"
    )
    await channel.publish(iter(weights(1).items()))
    with pytest.raises(ValueError, match=text):
        await channel.pull(target)
    publishing = channel.publish(weights(1), readers=1)
    with pytest.raises(ValueError, match=text):
        await channel.pull(target, newer_than=1)
    with pytest.raises(al.TransferError, match=text):
        await publishing
    assert (target["large"] == weights(0)["large"]).all()
    pulling = channel.pull({**weights(0), "surplus": np.zeros(1)}, newer_than=2)
    with pytest.raises(al.TransferError):
        await channel.publish(iter(weights(1).items()), readers=1)
    with pytest.raises(ValueError, match=r"extra 'surplus'\. It is now partly written"):
        await pulling


@pytest.mark.parametrize("readers", [None, 1])
async def test_plans_follow_tensors_that_move_change_shape_or_swap_names(channel, readers):
    source, target = weights(1), weights(0)

    async def sync():
        publishing = asyncio.ensure_future(channel.publish(source, readers=readers))
        await channel.pull(target, newer_than=sync.version)
        sync.version = await publishing
        assert all(np.array_equal(target[name], array) for name, array in source.items())

    sync.version = 0
    await sync()
    source["w1"] = source["w1"] + 1
    await sync()
    old, target["w2"] = target["w2"], np.zeros(1002, np.uint8)
    old[:] = 9
    await sync()
    assert set(old) == {9}
    source["w0"], target["w0"] = (
        source["w0"].reshape(10, 100).T,
        np.zeros((100, 10), np.uint8, order="F"),
    )
    source["large"], target["large"] = (
        source["large"][::-1],
        np.zeros(2 * SIZES["large"], np.uint8)[::2],
    )
    await sync(), await sync()
    source["a"], source["b"] = np.ones(5), np.zeros(5)
    target["a"], target["b"] = np.empty(5), np.empty(5)
    await sync()
    source["a"], source["b"] = source["b"], source["a"]
    await sync()


async def test_freeing_a_tensor_that_was_read_in_place_ends_the_plan(channel):
    def free(self):
        before = al.stats().result().objects
        del self.weights["large"]
        return before, al.stats().result().objects

    trainer, reader = await sides(channel, 2, in_place=True)
    await asyncio.gather(trainer.publish(1, readers=1), reader.pull())
    assert await al.call(trainer, free) == (1, 0)


async def test_a_lazy_source_runs_on_the_waiting_thread_and_always_to_its_end(channel):
    def source():
        for item in weights(1).items():
            threads.append(threading.get_ident())
            yield item

    (reader,), threads = await sides(channel, 1), []
    publishing, pulled = channel.publish(source(), readers=1), reader.pull()
    assert not threads
    waiter = await asyncio.to_thread(lambda: publishing.result() and threading.get_ident())
    assert threads == [waiter] * len(SIZES) and await pulled == (1, 1)
    threads.clear()
    assert await channel.publish(source(), send=False) is None
    with pytest.raises(TimeoutError):
        await channel.publish(source(), readers=1, timeout=0.01)
    assert threads == [threading.get_ident()] * 2 * len(SIZES)


async def test_a_failing_source_loses_no_earlier_snapshot(channel):
    def source():
        yield "odd", np.zeros(3, np.uint8)
        raise KeyError("mine")

    await channel.publish(weights(1))
    for bad, error, text in [
        (source(), KeyError, "mine"),
        ([("a", np.ones(1))] * 2, ValueError, "'a' twice"),
        ([np.ones(3)], TypeError, r"yields \(name, tensor\)"),
        (iter(()), ValueError, "no tensor"),
        ({}, ValueError, "no tensor"),
        ({0: np.ones(1)}, TypeError, "is a string, not 0"),
        ({"a": 1}, TypeError, "'a' is a int"),
        (np.ones(3), TypeError, "takes a module"),
    ]:
        with pytest.raises(error, match=text):
            await channel.publish(bad)
    target = weights(0)
    assert await channel.pull(target) == 1 and holds(target, 1)
    target["odd"].flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        channel.pull(target)
    await stores(None, 1)


@pytest.mark.parametrize("runtime", [{"store_limit": TOTAL * 3 // 2}], indirect=True)
async def test_a_full_store_refuses_a_snapshot_and_keeps_the_last(channel):
    await channel.publish(weights(1))
    with pytest.raises(al.StoreFullError):
        await channel.publish(weights(2))
    target = weights(0)
    assert await channel.pull(target) == 1 and holds(target, 1)


async def test_closing_fails_what_waits_and_whatever_follows(channel):
    trainer, reader = await sides(channel, 2)
    waiting = [trainer.publish(1, readers=2), reader.pull(newer_than=5)]
    await stores(trainer, 2)
    await channel.close(), await channel.close()
    for call in (*waiting, trainer.publish(2), reader.stream()):
        with pytest.raises(ValueError, match="has been closed"):
            await call
    await stores(trainer, 0)


async def test_a_channel_that_nobody_has_any_more_frees_its_snapshots():
    (trainer,), channel = await workers(1), al.WeightChannel()
    gc.disable()
    try:
        await al.call(trainer, lambda _, c: c.publish(weights(1)).result(), channel)
        assert await channel.pull(weights(0)) == 1
        await stores(trainer, 1)
        del channel
        await stores(trainer, 0)
    finally:
        gc.enable()


async def test_targets_that_overlap_are_each_written_whole(channel):
    source, target = np.arange(1.0, 9), np.zeros(8)
    await channel.publish({"qkv": source, "q": source[:2]})
    await channel.pull({"qkv": target, "q": target[:2]})
    assert (target == source).all()
    with pytest.raises(ValueError, match="of numbers"):
        channel.publish({"w": np.zeros(2, "f4,i4")}, readers=1)
    assert await channel.pull({"qkv": target, "q": target[:2]}) == 1


async def test_a_publish_with_a_timeout_leaves_nothing_for_the_cycle_collector(channel):
    def publish(self, channel):
        gc.disable()
        for _ in range(5):
            channel.publish({"w": np.ones(3)}, timeout=60).result()

    def versions(self):
        return sum(type(each).__name__ == "Version" for each in gc.get_objects())

    async def only_the_newest_is_left():
        return await al.call(trainer, versions) == 1

    await al.call(trainer := await al.spawn(Worker), publish, channel)
    await eventually(only_the_newest_is_left)


async def test_numpy_strings_travel_too(channel):
    await channel.publish({"labels": np.array(["cat", "horse"])})
    await channel.pull(target := {"labels": np.zeros(2, "U5")})
    assert target["labels"].tolist() == ["cat", "horse"]


async def test_versions_are_numbered_in_the_order_of_the_calls(channel):
    target = weights(0)
    for first in range(1, 21, 2):
        older, newer = channel.publish(weights(1)), channel.publish(weights(2), readers=1)
        pulled = channel.pull(target, newer_than=first)
        assert await asyncio.gather(older, newer, pulled) == [first, first + 1, first + 1]
        assert holds(target, 2)


async def test_a_stream_that_was_cut_short_does_not_pass_for_a_whole_one(channel):
    await channel.publish(weights(1))
    stream = channel.stream()
    next(stream), stream.close()
    with pytest.raises(al.TransferError, match="before its end"):
        list(stream)


async def test_a_publish_that_is_overtaken_or_given_up_ends_and_readers_wait_for_the_next(channel):
    trainer, reader = await sides(channel, 2)
    overtaken = trainer.publish(1, readers=1)
    await stores(trainer, 2)
    with pytest.raises(TimeoutError):
        channel.publish(weights(2), readers=1).result(timeout=0.05)
    with pytest.raises(al.TransferError, match="published version 2 before"):
        await overtaken
    assert await asyncio.gather(trainer.publish(3, readers=1), reader.pull()) == [3, (3, 3)]
    await al.kill(trainer)
    waiting = reader.pull()
    await al.stats(reader)
    gc.collect()  # pytest.raises keeps the operation that was given up
    assert await asyncio.gather(channel.publish(weights(4), readers=1), waiting) == [4, (4, 4)]
