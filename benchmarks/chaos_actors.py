"""The actors and tasks of the chaos run. Each checks every tensor that it is given."""

import asyncio
import gc
import importlib
import os
import signal
import time
import zlib

import numpy as np
import psutil

import actorlite as al

WEIGHTS = 240, 512  # the shape of each tensor


class WrongResult(Exception):
    pass


class GaveUp(Exception):
    """A wait has timed out that may rightly do so, as when its other side was killed."""


def on_host(data):
    return data if isinstance(data, np.ndarray) else data.cpu().numpy()


def make(seed, size):
    array = np.random.default_rng(seed).integers(0, 256, size, np.uint8)
    return {"seed": seed, "crc": zlib.crc32(array), "data": array}


def check(parcel, seed):
    if (parcel["seed"], parcel["crc"]) != (seed, zlib.crc32(on_host(parcel["data"]))):
        raise WrongResult(f"parcel {seed} of {len(parcel['data']):,} bytes")


def weights(seed):
    drawn = np.random.default_rng(seed).random((3, *WEIGHTS), np.float32)
    return dict(zip("qko", drawn, strict=True))


def task(parcel, seed, fault=None):
    check(parcel, seed)
    if fault == "crash":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "hang":
        time.sleep(3600)
    return parcel


def whereabouts(_=None):
    return al.context().host, os.getpid()


def census(_=None):
    """Count what a leak would add to this process."""
    gc.collect()
    me = psutil.Process()
    with open("/proc/self/maps") as maps:
        slabs = sum("memfd:actorlite" in line for line in maps)
    counts = {"descriptors": me.num_fds(), "threads": me.num_threads(), "mappings": slabs}
    return {**counts, "Python objects": len(gc.get_objects())}


class Node:
    def __init__(self):
        self.device, self.kept, self.held, self.alias = al.context().device, {}, {}, None
        self.order = 0  # a checksum of the calls that it has run as a rank, in their order
        self.targets = {}
        self.torch = self.device != "cpu" and importlib.import_module("torch")
        gc.disable()  # nothing may need the cycle collector

    def on_device(self, array):
        return self.torch.from_numpy(array).to(self.device) if self.torch else array

    def make(self, seed, size, how="plain"):
        parcel = make(seed, size)
        data = self.on_device(parcel["data"])
        if self.alias is not None:
            self.alias[:] = 0  # which must not change the result that it was in
        if how != "plain":
            values, data = data, al.empty(size, data.dtype, device=self.device)
            data[:] = values
        self.alias = data[1:] if how == "aliased" else None
        return {**parcel, "data": data}

    def publish(self, seed, size):
        return al.put(self.make(seed, size), copy=False)

    def relay(self, parcel, seed):
        check(parcel, seed)
        return parcel

    @al.batch(max_size=4)
    def relay_in_batches(self, parcels, seeds):
        return list(map(self.relay, parcels, seeds))

    async def read(self, ref, seed, size, how, route):
        into = {"seed": 0, "crc": 0, "data": self.on_device(np.zeros(size, np.uint8))}
        choices = {"copy": {}, "view": {"view": True}, "into": {"into": into}}[how]
        check(await al.get(ref, transport=route, **choices), seed)

    async def hand_on(self, box, others, seed):
        if others:
            with others[0].hand_on(box, others[1:], seed) as ref:
                return await ref
        check(await box["ref"], seed)

    def keep(self, slot, ref, seed):
        self.kept[slot] = ref, seed

    async def read_kept(self, slot):
        if slot in self.kept:
            ref, seed = self.kept.pop(slot)
            check(await ref, seed)

    def hold(self, slot, parcel, seed, stride=0):
        """Keep a tensor past its ref and its producer, and perhaps write to some of its pages."""
        check(parcel, seed)
        if stride:
            parcel["data"][::stride] += 1
            parcel["crc"] = zlib.crc32(on_host(parcel["data"]))
        if slot in self.held:
            check(*self.held[slot])
        self.held[slot] = parcel, seed

    async def parcels(self, seed, size):
        for n in range(6):
            yield self.make(seed + n, size)

    async def consume(self, source, seed, size, count):
        async with source.parcels(seed, size) as stream:
            for n in range(count):
                check(await anext(stream), seed + n)

    def ordered(self, seed, parcel=None):
        if parcel is not None:
            check(parcel, seed)
        self.order = zlib.crc32(str(seed).encode(), self.order)
        return self.order

    def ordered_steps(self, seed):
        try:
            for n in range(100):
                yield self.ordered(seed + n)
        finally:
            self.ordered(-seed)

    async def enqueue(self, queue, seed, size):
        try:
            await queue.put(self.make(seed, size), timeout=0.1)
        except TimeoutError:
            raise GaveUp from None

    async def dequeue(self, queue, ledger):
        try:
            parcel = await queue.get(timeout=0.1)
        except TimeoutError:
            raise GaveUp from None
        check(parcel, parcel["seed"])
        await ledger.note_delivery(parcel["seed"])

    async def publish_shards(self, channel, seed, readers=None):
        me, source = al.context(), {}
        for name, whole in weights(seed).items():
            rows = self.on_device(np.split(whole, me.world_size)[me.rank].copy())
            source[name] = al.Shard(rows, shape=WEIGHTS, offset=(me.rank * len(rows), 0))
        options = {"ranks": me.world_size, "readers": readers, "timeout": readers and 2}
        try:
            return await channel.publish(source, meta=seed, **options)
        except TimeoutError:
            raise GaveUp from None

    async def pull_half(self, channel, version, half, dtype):
        """Fill a target that is used again, so that its plan is too."""
        shape, key = (WEIGHTS[0], WEIGHTS[1] // 2), (half, dtype)
        mine = self.targets.pop(key, None) or {
            name: self.on_device(np.zeros(shape, dtype)) for name in "qko"
        }
        offset = 0, half * shape[1]
        target = {name: al.Shard(each, shape=WEIGHTS, offset=offset) for name, each in mine.items()}
        await channel.pull(target, version=version, cast=True)
        for name, whole in weights(version.meta).items():
            if not np.array_equal(on_host(mine[name]), np.hsplit(whole, 2)[half].astype(dtype)):
                raise WrongResult(f"{name} of version {version.number}")
        self.targets[key] = mine

    async def wait(self):
        await asyncio.Event().wait()

    whereabouts = al.urgent(whereabouts)

    def let_go(self):
        """Drop all that it has, and return how many other tasks it is still running."""
        for parcel, seed in self.held.values():
            check(parcel, seed)
        self.kept, self.held, self.alias = {}, {}, None
        return len(asyncio.all_tasks()) - 1


class Warden:
    """Is never killed, and acts for the driver on one host."""

    def __init__(self):
        self.delivered = set()

    def note_delivery(self, seed):
        if seed in self.delivered:
            raise WrongResult(f"item {seed} was delivered twice")
        self.delivered.add(seed)

    def send_signal(self, pid, number):
        os.kill(pid, number)

    def census_of_node(self):
        """Count what a leak would add to the process that starts this host's actors."""
        node = psutil.Process().parent()
        counts = {"descriptors": node.num_fds(), "threads": node.num_threads()}
        return {**counts, "processes": len(node.children(recursive=True))}
