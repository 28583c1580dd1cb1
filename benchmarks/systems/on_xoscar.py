"""xoscar, with a process for each actor, and its default uvloop and Unix sockets between them.

It has no refs, so a consumer calls its producer. In the variant "buffers" the producer copies
straight into the consumer's own tensors.
"""

import asyncio
import contextlib

import xoscar as xo

import actors
from systems import Base


def as_bytes(tensors):
    return [memoryview(tensor.numpy()).cast("B") for tensor in tensors]


class Echo(actors.Echo, xo.StatelessActor):  # which takes no lock for each call
    pass


class Env(actors.Env, xo.StatelessActor):
    pass


class ArrayProducer(actors.ArrayProducer, xo.StatelessActor):
    pass


class ArrayConsumer(actors.ArrayConsumer, xo.StatelessActor):
    def __init__(self, producer):
        self.producer = producer

    async def pull(self, stamp):
        return self.total(await self.producer.make(stamp))


class Producer(actors.Producer, xo.StatelessActor):
    async def meet(self, consumer):
        self.consumer, self.targets = consumer, await consumer.buffers()
        self.sources = as_bytes(self.tensors)

    async def push(self, stamp):
        self.make(stamp)
        await xo.copy_to(self.sources, self.targets)
        return await self.consumer.own_total()


class Consumer(actors.Consumer, xo.StatelessActor):
    def meet(self, producer):
        self.producer = producer

    async def pull(self, stamp):
        return self.total(await self.producer.make(stamp))

    def buffers(self):
        self.views = as_bytes(self.targets)
        return [xo.buffer_ref(self.address, view) for view in self.views]

    def own_total(self):
        return self.total(self.targets)


class System(Base):
    @contextlib.asynccontextmanager
    async def running(self):
        async with await xo.create_actor_pool("127.0.0.1", n_process=0) as self.pool:
            yield

    async def spawn(self, cls, *args, gpus=0):
        address = await self.pool.append_sub_pool(use_uvloop=True)
        return await xo.create_actor(globals()[cls.__name__], *args, address=address)

    def method(self, actor, name):
        return getattr(actor, name)

    async def get_all(self, calls):
        return await asyncio.gather(*calls)  # a call is sent only when it is awaited

    async def array_pair(self, nbytes):
        return (await self.spawn(ArrayConsumer, await self.spawn(ArrayProducer, nbytes))).pull

    async def pair(self, shape, live):
        producer, consumer, rest = await self.spawn_pair(Producer, Consumer, shape)
        if self.variant == "buffers":
            await producer.meet(consumer)
            return producer.push, rest
        await consumer.meet(producer)
        return consumer.pull, rest
