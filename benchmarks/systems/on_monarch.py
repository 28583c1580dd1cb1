"""Monarch, with a process for each actor. It has no refs, so a consumer calls its producer.

The variant "buffers" reads registered RDMABuffers into the consumer's own tensors. They go by TCP
where there is no RDMA.
"""

import contextlib

from monarch.actor import Actor, endpoint, shutdown_context, this_host

import actors
from systems import Base


class Echo(actors.Echo, Actor):
    echo = endpoint(actors.Echo.echo)


class Producer(actors.Producer, Actor):
    reply = endpoint(actors.Producer.make)
    sum_of_rest = endpoint(actors.Producer.sum_of_rest)

    @endpoint
    def stamp(self, stamp):
        self.make(stamp)

    @endpoint
    def buffers(self):
        from monarch.rdma import RDMABuffer

        self.registered = [RDMABuffer(tensor) for tensor in self.tensors]
        return self.registered


class Consumer(actors.Consumer, Actor):
    @endpoint
    async def meet(self, producer, by_buffers):
        self.producer = producer
        self.buffers = by_buffers and await producer.buffers.call_one()

    @endpoint
    async def pull(self, stamp):
        if not self.buffers:
            return self.total(await self.producer.reply.call_one(stamp))
        from monarch.rdma import RDMAAction

        await self.producer.stamp.call_one(stamp)
        reads = RDMAAction()
        for target, buffer in zip(self.targets, self.buffers, strict=True):
            reads.read_remote(target, buffer)
        await reads.submit()
        return self.total(self.targets)


class System(Base):
    @contextlib.asynccontextmanager
    async def running(self):
        try:
            yield
        finally:
            await shutdown_context()

    async def spawn(self, cls, *args, gpus=0):
        return this_host().spawn_procs().spawn(cls.__name__, globals()[cls.__name__], *args)

    def method(self, actor, name):
        return getattr(actor, name).call_one

    async def pair(self, shape, live):
        producer, consumer, rest = await self.spawn_pair(Producer, Consumer, shape)
        await consumer.meet.call_one(producer, self.variant == "buffers")
        return consumer.pull.call_one, rest
