"""actorlite with default settings, awaited on the stock asyncio loop.

The variant "result" blocks with `.result()` instead, and "empty" has the job use `al.empty`.
"""

import actorlite as al
from actors import Aggregator, Consumer, Echo, Producer
from systems import Base


class Publisher(Producer):
    ref = None

    async def publish(self, stamp):
        if self.ref is not None:
            await al.revoke(self.ref)
        self.ref = al.put(self.make(stamp), copy=False)
        return self.ref


class EmptyProducer(Producer):
    def make(self, stamp):
        [like] = self.tensors
        return [al.empty(like.shape, like.dtype, device=like.device).fill_(stamp)]


class EmptyAggregator(Aggregator):
    def merge(self, *batches):
        import torch

        frames = [batch.pop("frames") for batch in batches]
        shape = sum(map(len, frames)), *frames[0].shape[1:]
        out = al.empty(shape, frames[0].dtype, device=frames[0].device)
        return {"frames": torch.cat(frames, out=out), **super().merge(*batches)}


class Filler(Consumer):
    async def fill(self, ref):
        return self.total(await al.get(ref, into=self.targets))


class Caller:
    def __init__(self, server):
        self.server = server

    async def run(self, calls):
        return sum([await self.server.echo(n) for n in range(calls)])


class BlockingCaller(Caller):
    def run(self, calls):
        return sum(self.server.echo(n).result() for n in range(calls))


class System(Base):
    closes_streams = True
    put = staticmethod(al.put)

    @property
    def aggregator(self):
        return EmptyAggregator if self.variant == "empty" else Aggregator

    async def get(self, ref):
        return ref.result() if self.variant == "result" else await ref

    async def get_all(self, refs):
        if self.variant == "result":
            return [ref.result() for ref in refs]
        return [await ref for ref in refs]

    async def group(self, cls, count, name):
        method = getattr(await al.spawn_group(cls, count), name)
        return lambda values: self.get(method(al.scatter(values)))

    async def callers(self, count):
        caller = BlockingCaller if self.variant == "result" else Caller
        group = await al.spawn_group(caller, count, await al.spawn(Echo))
        return lambda calls: self.get(group.run(calls))

    def running(self):
        return al.start()

    async def spawn(self, cls, *args, gpus=0):
        return await al.options(gpus=gpus).spawn(cls, *args)

    def method(self, actor, name, returns_tensor=False):
        return getattr(actor, name)

    async def pair(self, shape, live):
        if live:
            return await self.pair_of(Publisher, Filler, shape, "publish", "fill")
        if shape[3] != "empty":
            return await super().pair(shape, live)
        producer, consumer, rest = await self.spawn_pair(EmptyProducer, Consumer, shape)
        passed = al.view if shape[1] == "cuda" else lambda ref: ref
        return lambda stamp: self.get(consumer.total(passed(producer.make(stamp)))), rest

    async def first_replies(self, cls, values):
        group = await al.spawn_group(cls, len(values))
        return await group.echo(al.scatter(values))

    async def read(self, actor, items, stop=None):
        got = []
        async with actor.count(items) as stream:
            async for item in stream:
                got.append(item)
                if len(got) == stop != items:
                    break
        return got
