"""Weights that several ranks publish, in real processes, with NumPy so that they start quickly."""

import asyncio
import dataclasses
import os

import numpy as np
import pytest

import actorlite as al
from actorlite._data import copier
from actorlite._weights import sources
from cast import Worker
from support import eventually, stores

BUCKET = 64 << 10
SHAPES = {"q": (101, 96), "k": (34, 96), "o": (96, 202), "wide": (3, 20_000), "norm": (96,)}

pytestmark = pytest.mark.usefixtures("runtime")


def model(seed):
    random = np.random.default_rng(seed)
    return {name: random.random(shape, np.float32) for name, shape in SHAPES.items()}


def cut(whole, axis, rank, count):
    """One rank's slice, where the last ranks may have less, or nothing."""
    size = -(-whole.shape[axis] // count)
    start = min(rank * size, whole.shape[axis])
    offset = [start * (n == axis) for n in range(whole.ndim)]
    part = whole[(slice(None),) * axis + (slice(start, start + size),)]
    return al.Shard(part, shape=whole.shape, offset=offset)


def rows_of(seed, rank, count):
    return {n: w if n == "norm" else cut(w, 0, rank, count) for n, w in model(seed).items()}


def tensor_parallel(seed, rank, count):
    axes = {"q": 0, "k": 0, "o": 1, "wide": 1}
    return {n: cut(w, axes[n], rank, count) if n in axes else w for n, w in model(seed).items()}


def array_of(value):
    return getattr(value, "tensor", value)


class Trainer(Worker):
    def __init__(self, channel, rank=None, count=None, in_place=False):
        super().__init__()
        self.channel = channel
        self.rank = al.context().rank if rank is None else rank
        self.count = count or al.context().world_size
        self.weights = rows_of(0, self.rank, self.count)
        if in_place:  # as on a GPU
            sources.can_export = sources.is_exportable = lambda _: True

    async def publish(self, seed, lazy=False, after=None, **options):
        await (after[0] if after else asyncio.sleep(0))
        for name, value in rows_of(seed, self.rank, self.count).items():
            array_of(self.weights[name])[...] = array_of(value)
        source = iter(self.weights.items()) if lazy else self.weights
        return await self.channel.publish(source, **{"ranks": self.count, **options})


class Engine(Worker):
    """Has q and k fused, and o transposed."""

    def __init__(self, channel, dtype=np.float32):
        super().__init__()
        copier.SCRATCH = 10_000
        self.channel, self.place = channel, (al.context().rank, al.context().world_size)
        like = tensor_parallel(0, *self.place)
        rows = len(like["q"].tensor)
        fused = np.zeros((rows + len(like["k"].tensor), 96), dtype)
        mine = {"q": fused[:rows], "k": fused[rows:]}
        mine["o"] = np.zeros(like["o"].tensor.shape[::-1], dtype).T
        mine["wide"] = np.zeros(like["wide"].tensor.shape, dtype)
        self.target = {
            n: al.Shard(t, shape=like[n].shape, offset=like[n].offset) for n, t in mine.items()
        }
        self.target["norm"] = np.zeros(96, dtype)

    async def pull(self, **options):
        number = await self.channel.pull(self.target, **options)
        return number, self.holds(number)

    def holds(self, seed):
        pairs = zip(tensor_parallel(seed, *self.place).values(), self.target.values(), strict=True)
        pairs = [(array_of(theirs), array_of(ours)) for theirs, ours in pairs]
        return all(theirs.astype(ours.dtype).tobytes() == ours.tobytes() for theirs, ours in pairs)

    def nbytes(self):
        return sum(array_of(value).nbytes for value in self.target.values())

    def stream(self, **options):
        got = dict(stream := self.channel.stream(**options))
        return stream.version, is_model(got, stream.version)


def is_model(got, seed):
    return got.keys() == SHAPES.keys() and all(
        np.array_equal(got[n], w) for n, w in model(seed).items()
    )


@pytest.fixture
async def channel(runtime):
    channel = al.WeightChannel(bucket_bytes=BUCKET)
    yield channel
    await channel.close()
    await al.shutdown()  # its actors hold it


async def pulled(channel, **options):
    target = model(0)
    return (number := await channel.pull(target, **options)), is_model(target, number)


@pytest.mark.parametrize(
    ("runtime", "in_place"),
    [({}, False), ({}, True), ({"transports": ["tcp"]}, False), ({"transports": ["nixl"]}, True)],
    indirect=["runtime"],
    ids=["shm", "in place", "tcp", "nixl"],
)
async def test_row_shards_fill_fused_and_transposed_targets_with_only_their_own_bytes(
    channel, in_place
):
    trainers, engines, halves, streamer = await asyncio.gather(
        al.spawn_group(Trainer, 4, channel, in_place=in_place),
        al.spawn_group(Engine, 2, channel),
        al.spawn(Engine, channel, np.float16),
        al.spawn(Engine, channel),
    )
    modes = [(lazy, readers) for lazy in (False, False, True) for readers in (None, None, 4, 4)]
    for number, (lazy, readers) in enumerate(modes, 1):
        newer = {"newer_than": number - 1}
        reads = *engines.pull(**newer), halves.pull(cast=True, **newer), streamer.stream(**newer)
        assert await trainers.publish(number, lazy, readers=readers) == [number] * 4
        assert await asyncio.gather(*reads) == [(number, True)] * 4
    for engine in engines:
        assert (await al.stats(engine)).received.total() == len(modes) * await engine.nbytes()
    await channel.close()
    assert [(await al.stats(trainer)).objects for trainer in trainers] == [0] * 4


async def test_a_whole_lazy_source_fills_shards_as_it_comes(channel):
    engines = await al.spawn_group(Engine, 2, channel, np.float16)
    pulling = engines.pull(cast=True, strict=False)
    source = iter({"only here": np.ones(BUCKET), **model(1)}.items())
    assert await channel.publish(source, readers=2) == 1 and await pulling == [(1, True)] * 2


async def test_more_readers_than_places_are_admitted_alike_by_every_rank(channel):
    trainers, engines = (
        await al.spawn_group(Trainer, 3, channel),
        await al.spawn_group(Engine, 3, channel),
    )
    waiting = {engine.pull(): engine for engine in engines}
    for number in range(1, 20):
        await trainers.publish(number, readers=1)
        (done,), _ = await al.wait(list(waiting))
        assert await done == (number, True)
        engine = waiting.pop(done)
        waiting[engine.pull(newer_than=number)] = engine
    for ref in waiting:
        await al.cancel(ref)


async def test_a_groups_ranks_all_get_the_version_that_they_are_given(channel):
    async def keep_publishing(self):
        for number in range(1, 80):
            await self.publish(number, meta={"step": number} if self.rank else None)

    trainers, engines = (
        await al.spawn_group(Trainer, 2, channel),
        await al.spawn_group(Engine, 2, channel),
    )
    publishing, seen = al.call(trainers, keep_publishing), 0
    while seen < 79:
        version = await channel.latest(newer_than=seen)
        assert version.number > seen and version.meta == {"step": version.number}
        seen = version.number
        assert await engines.pull(version=version) == [(seen, True)] * 2
    await publishing
    assert version.tensors == {name: (shape, np.float32) for name, shape in SHAPES.items()}


async def test_a_version_keeps_its_snapshot_for_as_long_as_any_process_holds_it(channel):
    trainers, engine = await al.spawn_group(Trainer, 2, channel), await al.spawn(Engine, channel)
    await trainers.publish(1)
    await engine.keep(await channel.latest())
    await trainers.publish(2), await trainers.publish(3)
    await stores(trainers[1], 2)
    assert await al.call(engine, lambda self: self.stream(version=self.kept[0])) == (1, True)
    assert await pulled(channel, version=1) == (1, True)
    await engine.forget()
    await stores(trainers[0], 1), await stores(trainers[1], 1)
    for number in (1, 2):
        with pytest.raises(al.ObjectLostError, match=f"Version {number} is gone"):
            await pulled(channel, version=number)
    waiting = engine.pull(version=4)
    await trainers.publish(4)
    assert await waiting == (4, True)
    holder = await al.spawn(Worker)
    await al.call(holder, lambda self, c: self.keep(c.latest().result()), channel)
    await trainers.publish(5), await al.kill(holder)
    await stores(trainers[0], 1)


async def test_latest_tells_of_a_version_with_readers_and_is_not_one_of_them(channel):
    @dataclasses.dataclass
    class Step:
        number: int

    trainers, engines = (
        await al.spawn_group(Trainer, 2, channel),
        await al.spawn_group(Engine, 2, channel),
    )
    publishing = trainers.publish(1, readers=2, meta=Step(7))
    version = await channel.latest()
    assert version.meta == Step(7) and version.tensors["o"].shape == SHAPES["o"]
    assert await engines.pull(version=version) == [(1, True)] * 2 and await publishing == [1, 1]
    with pytest.raises(al.ObjectLostError, match="Version 1 is gone"):
        await pulled(channel, version=version)
    with pytest.raises(TimeoutError, match="Version 1 is over"):
        await channel.latest(timeout=0.05)
    publishing = asyncio.ensure_future(channel.publish(iter(model(2).items()), readers=2, meta=2))
    version = await channel.latest()
    with pytest.raises(ValueError, match="not known before they are read"):
        assert version.meta == 2 and version.tensors
    assert await engines.pull(version=version) == [(2, True)] * 2 and await publishing == 2


async def test_a_rank_that_never_comes_leaves_the_last_version_and_the_numbering(channel):
    trainers = await al.spawn_group(Trainer, 3, channel)
    await trainers.publish(1)
    for readers in (None, 1):
        for ref in [
            trainers[0].publish(9, readers=readers),
            trainers[2].publish(9, readers=readers, timeout=0.5),
        ]:
            with pytest.raises(TimeoutError, match=r"of 3 ranks had published: .*rank 2"):
                await ref
        assert await pulled(channel) == (1, True)
    await stores(trainers[0], 1)
    assert await trainers.publish(2) == [2] * 3 and await pulled(channel) == (2, True)


async def test_a_rank_that_comes_too_late_is_not_taken_for_a_part_of_the_next_version(channel):
    trainers, gate = await al.spawn_group(Trainer, 2, channel), al.Queue()
    opened = al.call(await al.spawn(Worker), lambda _, gate: gate.get().result(), gate)
    early, late = trainers.publish(9, after=al.scatter([None, [opened]]), timeout=0.05)
    with pytest.raises(TimeoutError):
        await early
    following = trainers[0].publish(1)
    await gate.put(None)
    with pytest.raises(TimeoutError, match="only 1 of 2"):
        await late
    assert await asyncio.gather(following, trainers[1].publish(1)) == [1, 1]
    assert await pulled(channel) == (1, True)


@pytest.mark.parametrize("runtime", [{"read_timeout": 1}], indirect=True)
@pytest.mark.parametrize(
    "when", ["having published", "before it publishes", "before the others do"]
)
async def test_a_rank_that_dies_fails_the_others_and_its_replacement_carries_on(channel, when):
    first, second, third = await al.spawn_group(Trainer, 3, channel)
    await asyncio.gather(*(each.publish(1) for each in (first, second, third)))
    if when == "before the others do":
        await al.kill(second)
    waiting = first.publish(9)
    if when == "having published":
        doomed = second.publish(9)
        await stores(second, 2)
    if when != "before the others do":
        await stores(first, 2), await al.kill(second)
    with pytest.raises(al.ActorDiedError, match=r"no new version, as rank 1 .* has died"):
        await waiting
    if when == "having published":
        await asyncio.gather(doomed, return_exceptions=True)
    with pytest.raises(al.ObjectLostError):
        await pulled(channel)
    second = await al.spawn(Trainer, channel, 1, 3)
    assert await asyncio.gather(*(each.publish(2) for each in (first, second, third))) == [2] * 3
    assert await pulled(channel) == (2, True)


async def test_a_rank_that_dies_while_they_wait_for_readers_fails_the_others(channel):
    trainers = await al.spawn_group(Trainer, 2, channel)
    survivor, doomed = trainers.publish(1, readers=1)
    await channel.latest(), await al.kill(trainers[1])
    with pytest.raises(al.TransferError, match=r"rank 1 .* died"):
        await survivor
    await asyncio.gather(doomed, return_exceptions=True)


async def test_ranks_that_disagree_or_fail_make_no_version(channel):
    async def outcomes(refs):
        errors = await asyncio.gather(*refs, return_exceptions=True)
        assert await pulled(channel) == (1, True)
        return [str(error) for error in errors]

    trainers = await al.spawn_group(Trainer, 2, channel)
    metas = [{"a": 1, "b": np.int64(2)}, {"b": np.int64(2), "a": 1}]
    assert await trainers.publish(1, meta=al.scatter(metas)) == [1, 1]
    for option, values in {"meta": [5, 6], "ranks": [2, 3], "readers": [None, 1]}.items():
        for text in await outcomes(trainers.publish(9, **{option: al.scatter(values)})):
            assert all(f"{option}={value}" in text for value in values) and "rank 1" in text
    await al.call(trainers[1], lambda self: self.weights.update(bad=np.zeros(2, "O")))
    for lazy, readers in [(False, None), (True, None), (False, 1)]:
        ours, theirs = await outcomes(trainers.publish(9, lazy, readers=readers))
        assert "the publish of rank 1" in ours and "'bad' is not a dense" in theirs


@pytest.mark.parametrize("how", ["raises", "is cancelled"])
async def test_a_group_call_in_which_a_rank_never_publishes_is_not_mixed_with_the_next(
    channel, how
):
    async def stumble(self):
        if self.rank and how == "raises":
            raise KeyError("before it could publish")
        return await (asyncio.Event().wait() if self.rank else self.publish(9))

    trainers = await al.spawn_group(Trainer, 2, channel)
    stumbled = list(al.call(trainers, stumble))
    await stores(trainers[0], 1)
    if how == "is cancelled":
        await asyncio.gather(*map(al.cancel, stumbled))
    for number in (1, 2):
        assert await trainers.publish(number) == [number] * 2
        assert await pulled(channel) == (number, True)
    error, _ = await asyncio.gather(*stumbled, return_exceptions=True)
    assert how == "is cancelled" or "gone on to a later call" in str(error)


@pytest.mark.parametrize("bad", [{"dtype": "half"}, {"source": {"w": 1}}])
async def test_ranks_that_come_after_one_has_failed_are_told_and_stay_in_step(channel, bad):
    def fail(self, bad):
        with pytest.raises((TypeError, ValueError)):
            self.channel.publish(**{"source": self.weights, "ranks": 3, **bad})

    first, *others = trainers = await al.spawn_group(Trainer, 3, channel)
    await al.call(first, fail, bad)
    following = first.publish(1)
    await stores(first, 1)
    for trainer in others:
        with pytest.raises(al.TransferError, match="the publish of rank 0"):
            await trainer.publish(9)
    assert await asyncio.gather(following, *(each.publish(1) for each in others)) == [1] * 3
    assert await trainers.publish(2) == [2] * 3 and await pulled(channel) == (2, True)


async def test_a_stream_ends_every_ranks_publish_alike(channel):
    def publish(self, channel):
        source = {f"w{(rank := al.context().rank)}": np.ones(1 + rank * BUCKET)}
        source[f"more{rank}"] = np.ones(1)
        return channel.publish(source, ranks=2, readers=1).result()

    publishing, stream = (
        al.call(await al.spawn_group(Worker, 2), publish, channel),
        channel.stream(),
    )
    await anext(stream), await stream.aclose()
    for ref in publishing:
        with pytest.raises(al.TransferError, match="gave up its read"):
            await ref


async def test_a_publisher_that_fails_while_its_reader_is_busy_gives_an_error(channel):
    def source():
        yield "first", np.ones(BUCKET, np.uint8)
        has_read.get().result()
        raise KeyError("mine")

    trainer, has_read = await al.spawn(Worker), al.Queue()
    publishing = al.call(trainer, lambda _, c: c.publish(source(), readers=1).result(), channel)
    await anext(stream := channel.stream()), await has_read.put(None)
    with pytest.raises(KeyError):
        await publishing
    with pytest.raises(al.TransferError, match="withdrawn"):
        await anext(stream)


async def test_a_held_version_is_found_by_number_and_a_finished_read_does_not_hold_it(channel):
    trainers = await al.spawn_group(Trainer, 2, channel)
    await trainers.publish(1)
    version = await channel.latest()
    assert version == await channel.latest() and await channel.publish(model(2)) == 2
    assert await pulled(channel, version=1) == (1, True)
    assert is_model(dict(stream := channel.stream(version=version)), 1)
    del version
    await stores(trainers[0], 0)
    assert stream.version == 1


async def test_a_rank_may_hold_nothing_or_other_names_and_a_reader_may_want_only_some(channel):
    def publish(self, channel):
        names = [[], ["q", "k"], ["o"]][al.context().rank]
        return channel.publish({name: model(1)[name] for name in names}, ranks=3).result()

    await al.call(await al.spawn_group(Worker, 3), publish, channel)
    target = {"k": model(0)["k"], "o": [], "ours": np.zeros(1)}
    with pytest.raises(ValueError, match="it is missing 'q'; it has extra 'ours'"):
        await channel.pull(target)
    assert await channel.pull(target, strict=False) == 1
    assert np.array_equal(target["k"], model(1)["k"])
    assert (await al.stats()).received == {"shm": target["k"].nbytes}
    with pytest.raises(ValueError, match="no name in common"):
        await channel.pull({"ours": np.zeros(1)}, strict=False)


@pytest.mark.parametrize("readers", [None, 1])
@pytest.mark.parametrize("lazy", [False, True])
async def test_dtype_casts_only_floats_as_they_are_published(channel, readers, lazy):
    source = {**model(1), "turned": model(2)["wide"].T, "count": np.arange(5), "one": np.ones(())}
    source["tied"] = source["wide"]
    expected = {n: w if n == "count" else w.astype(np.float16) for n, w in source.items()}
    for number in (1, 2):
        publishing = channel.publish(
            iter(source.items()) if lazy else source, readers=readers, dtype=np.float16
        )
        target = {name: np.zeros_like(array) for name, array in expected.items()}
        await asyncio.gather(publishing, channel.pull(target, newer_than=number - 1))
        assert all(target[name].tobytes() == array.tobytes() for name, array in expected.items())


async def test_a_dtype_is_converted_only_when_asked_and_only_between_floats(channel):
    await channel.publish({"w": np.full(3, 1.5), "n": np.arange(3)})
    with pytest.raises(ValueError, match=r"'w' is float32 \(3,\), not float64 .*cast=True"):
        await channel.pull({"w": np.zeros(3, "f4")}, strict=False)
    with pytest.raises(ValueError, match=r"'n' is float64 \(3,\), not int64 \(3,\)\. Nothing"):
        await channel.pull({"w": np.zeros(3), "n": np.zeros(3)}, cast=True)


async def test_tied_shards_are_read_once_or_checked(channel):
    def target():
        shard = al.Shard(mine, shape=(4, 6), offset=(0, 2))
        return {"embed": shard, "head": shard}

    whole, mine = np.arange(24.0).reshape(4, 6), np.zeros((4, 3), "f4")
    await channel.publish({"embed": whole, "head": whole})
    await channel.pull(target(), cast=True)
    assert np.array_equal(mine, whole[:, 2:5]) and (await al.stats()).received.total() == 96
    await channel.publish({"embed": whole, "head": whole.copy()})
    await channel.pull(target(), cast=True)
    await channel.publish({"embed": whole, "head": -whole})
    with pytest.raises(ValueError, match="share memory in the target"):
        await channel.pull(target(), cast=True)


async def test_a_cached_plan_follows_a_shard_that_moves_in_its_tensor(channel):
    whole, mine = np.arange(8.0), np.zeros(4)
    for number, (ours, theirs) in enumerate([(0, 0), (2, 0), (2, 2)], 1):
        await channel.publish({"w": al.Shard(whole[:6], shape=(8,), offset=(theirs,))})
        assert await channel.pull({"w": al.Shard(mine, shape=(8,), offset=(ours,))}) == number
        assert mine[0] == ours - theirs


async def test_misuse_is_refused_at_the_call(channel):
    array, other = np.zeros((2, 3)), al.WeightChannel()
    await other.publish({"w": array})
    version = await other.latest()
    for call, error, text in [
        (lambda: al.Shard([1], shape=(1,), offset=(0,)), TypeError, "not a list"),
        (lambda: al.Shard(array, shape=6, offset=(0, 0)), TypeError, "shape must be a tuple"),
        (lambda: al.Shard(array, shape=(4, 3), offset=(-1, 0)), ValueError, "negative"),
        (lambda: al.Shard(array, shape=(4, 3), offset=(3, 0)), ValueError, "reaches outside"),
        (lambda: al.Shard(array, shape=(1, 2, 3), offset=(0, 0, 0)), ValueError, "as many axes"),
        (
            lambda: channel.publish({"w": [cut(array, 0, 0, 2), cut(array.T, 0, 1, 2)]}),
            ValueError,
            "shards of 'w' disagree",
        ),
        (lambda: channel.publish({"w": [array, array]}), TypeError, "with al.Shard"),
        (lambda: channel.pull({"w": array}, version=other.latest()), TypeError, "Await it"),
        (lambda: channel.publish({"w": array}, ranks=0), ValueError, "ranks"),
        (lambda: channel.publish({"w": array}, ranks=2, send=False), ValueError, "every rank"),
        (lambda: channel.publish({"w": array}, dtype="bfloat16"), TypeError, "torch.bfloat16"),
        (lambda: channel.publish({"w": array}, dtype=np.int8), ValueError, "floating-point"),
        (lambda: channel.publish({"w": array}, meta=os.urandom(2 << 20)), ValueError, "limit"),
        (lambda: channel.publish({"w": array}, meta=al.put(1)), TypeError, "meta cannot be"),
        (lambda: channel.pull({"w": array}, version=version), ValueError, "another WeightChannel"),
        (lambda: other.pull({"w": array}, version=version, newer_than=1), ValueError, "exactly"),
        (lambda: other.stream(version="1"), TypeError, "version"),
        (lambda: other.pull({"w": array}, cast="yes"), TypeError, "cast"),
    ]:
        with pytest.raises(error, match=text):
            call()
    await other.close()


async def test_closing_fails_ranks_that_are_waiting(channel):
    (trainer,) = await al.spawn_group(Trainer, 1, channel, 0, 2)
    waiting, seeking = trainer.publish(1), channel.latest()
    await eventually(lambda: al.stats(trainer).result().objects)
    await channel.close()
    for operation in (waiting, seeking):
        with pytest.raises(ValueError, match="has been closed"):
            await operation
