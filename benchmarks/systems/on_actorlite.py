"""actorlite with default settings, awaited on the stock asyncio loop.

The variant "result" blocks with `.result()` instead.
"""

import actorlite as al
from actors import Consumer, Echo, Producer
from systems import Base


class Publisher(Producer):
    ref = None

    async def publish(self, stamp):
        if self.ref is not None:
            await al.revoke(self.ref)
        self.ref = al.put(self.make(stamp), copy=False)
        return self.ref


class KeepingPublisher(Publisher):
    """A second ref, which nobody reads, keeps the memory mapped in the reader through a revoke."""

    def __init__(self, *shape):
        super().__init__(*shape)
        self.kept = al.put(self.tensors, copy=False)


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
            publisher = KeepingPublisher if self.variant == "kept" else Publisher
            return await self.pair_of(publisher, Filler, shape, "publish", "fill")
        return await super().pair(shape, live)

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
