"""One small interface over every system, so that all run the same workloads."""

import asyncio
import importlib

from actors import Aggregator, ArrayConsumer, ArrayProducer, Consumer, Producer


def make(name, workload=None):
    """`name` is "floor", or a system with any variant after a colon, such as "ray:nixl"."""
    name, _, variant = name.partition(":")
    if name == "floor":
        from systems import floors

        in_one_process = workload in ("tensors", "job") and variant in ("", "threads")
        return (floors.Copies if in_one_process else floors.Messages)(variant)
    return importlib.import_module(f"systems.on_{name}").System(variant)


class Base:
    """A system has `running`, `spawn` and `method`, and replaces what else does not suit it."""

    closes_streams = False  # whether that is checked
    aggregator = Aggregator

    def __init__(self, variant=""):
        self.variant = variant

    async def get(self, ref):
        return await ref

    async def get_all(self, refs):
        return [await ref for ref in refs]

    async def group(self, cls, count, name):
        """A function that calls a method on several actors, with an argument for each."""
        methods = [self.method(await self.spawn(cls), name) for _ in range(count)]
        return lambda values: self.get_all([m(v) for m, v in zip(methods, values, strict=True)])

    async def array_pair(self, nbytes):
        make = self.method(await self.spawn(ArrayProducer, nbytes), "make")
        total = self.method(await self.spawn(ArrayConsumer), "total")
        return lambda stamp: self.get(total(make(stamp)))

    async def pair(self, shape, live):
        """A function that hands one version of the tensors over, and their sum with no stamp."""
        return await self.pair_of(Producer, Consumer, shape, "make", "total")

    async def pair_of(self, makes, takes, shape, make, take, returns_tensor=True):
        producer, consumer, rest = await self.spawn_pair(makes, takes, shape)
        make, take = self.method(producer, make, returns_tensor), self.method(consumer, take)
        return lambda stamp: self.get(take(make(stamp))), rest

    async def spawn_pair(self, makes, takes, shape):
        gpus = 0.5 * (shape[1] == "cuda")
        spawns = (self.spawn(cls, *shape, gpus=gpus) for cls in (makes, takes))
        producer, self.consumer = await asyncio.gather(*spawns)
        return producer, self.consumer, await self.get(self.method(producer, "sum_of_rest")())
