"""The floors: each workload with no framework, behind the systems' interface.

Calls are bare messages over TCP, with no event loop and no other thread. Each process sleeps on its
own sockets, or in the variant "spin" polls them. A small tensor goes from producer to consumer in
three such messages. So does a GPU's, with two copies, or one if it is live, or none for "empty".

Large host tensors are copied into warm memory, in one process and with no message at all: once, or
twice for a reader that writes, or not at all for "empty". The variant "threads" shares each copy
among the cores, as actorlite does. The whole job is its code in one process.
"""

import concurrent.futures
import contextlib
import itertools
import multiprocessing.reduction
import os
import pickle
import select
import socket
import subprocess
import sys

import msgspec

from actors import ArrayConsumer, ArrayProducer, Consumer, Echo, Env, Producer
from systems import Base

encode, decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder().decode
fork = multiprocessing.get_context("fork")


class End:
    """One end of a connection. It never has two messages under way, so it needs no framing."""

    def __init__(self, sock, spins):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.sock, self.send, self.spins = sock, sock.sendall, spins
        self.poller = select.epoll()
        self.poller.register(sock, select.EPOLLIN)

    def receive(self):
        while self.spins and not self.poller.poll(0, 1):
            os.sched_yield()
        return self.sock.recv(1 << 16)


def serve_echo(*ends):
    poller, by_number = select.epoll(), {end.sock.fileno(): end.sock for end in ends}
    for number in by_number:
        poller.register(number, select.EPOLLIN)
    echo, timeout = Echo().echo, 0 if ends[0].spins else -1
    while True:
        if not (ready := poller.poll(timeout, len(ends))):
            os.sched_yield()
        for number, _ in ready:
            sock = by_number[number]
            sock.sendall(encode(list(map(echo, decode(sock.recv(1 << 16))))))


def serve_env(end):
    env = Env()
    while True:
        state, reward, done = env.step(decode(end.receive()))
        end.send(encode((state.data, reward, done)))


def serve_caller(end, server):
    while True:
        total = 0
        for n in range(decode(end.receive())):
            server.send(encode([n]))
            total += decode(server.receive())[0]
        end.send(encode(total))


def make_arrays(driver, consumer, nbytes):
    producer = ArrayProducer(nbytes)
    while True:
        consumer.send(producer.make(decode(driver.receive())))


def sum_arrays(producer, driver):
    import numpy

    consumer = ArrayConsumer()
    while True:
        array = numpy.frombuffer(producer.receive(), numpy.int64).copy()
        driver.send(encode(consumer.total(array)))


def make_tensors(driver, consumer, shape):
    """A host tensor's bytes are the message. A GPU's go by a buffer that both have mapped."""
    import torch

    producer = Producer(*shape)
    [tensor] = producer.tensors
    slab = tensor if shape[3] in ("live", "empty") else tensor.clone()
    if tensor.is_cuda:
        consumer.send(multiprocessing.reduction.ForkingPickler.dumps(slab))
    driver.send(encode(producer.sum_of_rest()))
    while True:
        producer.make(decode(driver.receive()))
        if tensor.is_cuda:
            if slab is not tensor:
                slab.copy_(tensor)
            torch.cuda.synchronize()
        consumer.send(b"x" if tensor.is_cuda else tensor.numpy())


def sum_tensors(producer, driver, shape):
    import torch

    consumer = Consumer()
    slab = pickle.loads(producer.receive()) if shape[1] == "cuda" else None
    driver.send(b"x")
    while True:
        data = producer.receive()
        if slab is None:
            tensor = torch.frombuffer(bytearray(data), dtype=torch.int64)
        else:
            tensor = slab if shape[3] == "empty" else slab.clone()
        driver.send(encode(consumer.total([tensor])))


class Messages(Base):
    @contextlib.asynccontextmanager
    async def running(self):
        self.children = []
        try:
            yield
        finally:
            for child in self.children:
                child.kill()

    def connect(self):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            ends = socket.create_connection(listener.getsockname()), listener.accept()[0]
        return [End(sock, self.variant == "spin") for sock in ends]

    def start(self, serve, *args):
        self.children.append(fork.Process(target=serve, args=args))
        self.children[-1].start()

    def start_served(self, serve, *args):
        ours, theirs = self.connect()
        self.start(serve, theirs, *args)
        return ours

    async def spawn(self, cls):
        self.end = self.start_served(serve_echo)

    def method(self, actor, name):
        return int  # a call is its own argument, which `get` sends

    async def get(self, value):
        self.end.send(encode([value]))
        return decode(self.end.receive())[0]

    async def get_all(self, values):
        self.end.send(encode(values))
        return decode(self.end.receive())

    async def group(self, cls, count, name):
        import numpy

        async def step_all(actions):
            for end, action in zip(ends, actions, strict=True):
                end.send(encode(action))
            replies = [decode(end.receive()) for end in ends]
            return [(numpy.frombuffer(data, numpy.float32), *rest) for data, *rest in replies]

        ends = [self.start_served(serve_env) for _ in range(count)]
        return step_all

    async def callers(self, count):
        async def run_all(calls):
            for end in ends:
                end.send(encode(calls))
            return [decode(end.sock.recv(1 << 16)) for end in ends]

        theirs, servers = zip(*(self.connect() for _ in range(count)), strict=True)
        self.start(serve_echo, *servers)
        ends = [self.start_served(serve_caller, end) for end in theirs]
        return run_all

    def chain(self, make, make_args, take, take_args):
        async def hand_over(stamp):
            self.first.send(encode(stamp))
            return decode(self.last.receive())

        (sending, receiving), (answering, self.last) = self.connect(), self.connect()
        self.first = self.start_served(make, sending, *make_args)
        self.start(take, receiving, answering, *take_args)
        return hand_over

    async def array_pair(self, nbytes):
        return self.chain(make_arrays, [nbytes], sum_arrays, [])

    async def pair(self, shape, live):
        hand_over = self.chain(make_tensors, [shape], sum_tensors, [shape])
        self.last.receive()
        return hand_over, decode(self.first.receive())

    async def first_replies(self, cls, values):
        """Interpreters that import what such a worker needs, and exit."""
        command = [sys.executable, "-c", "import asyncio, cloudpickle, msgspec, uvloop"]
        for process in [subprocess.Popen(command) for _ in values]:
            process.wait()
        return values


def shares(sources, targets, count):
    """Divide the copying of some tensors into lists of (source, target)."""
    if len(sources) < count:
        sources, targets = (
            [p for t in side for p in t.chunk(count)] for side in (sources, targets)
        )
    pairs = list(zip(sources, targets, strict=True))
    return [pairs[n::count] for n in range(count)]


def copy(pairs):
    for source, target in pairs:
        target.copy_(source)


class Copies(Base):
    def running(self):
        return contextlib.nullcontext()

    async def spawn(self, cls, *args, gpus=0):
        return cls(*args)

    def method(self, actor, name, returns_tensor=False):
        return getattr(actor, name)

    async def pair(self, shape, live):
        producer, consumer, rest = await self.spawn_pair(Producer, Consumer, shape)
        stages = [[tensor.clone() for tensor in producer.tensors], consumer.targets]
        stages = [producer.tensors, *stages[: {"empty": 0, "writes": 2}.get(shape[3], 1)]]
        cores = len(os.sched_getaffinity(0)) if self.variant == "threads" else 1
        pool = concurrent.futures.ThreadPoolExecutor(cores)
        rounds = [shares(*pair, cores) for pair in itertools.pairwise(stages)]

        async def hand_over(stamp):
            producer.make(stamp)
            for mine, *others in rounds:
                running = [pool.submit(copy, share) for share in others]
                copy(mine)
                concurrent.futures.wait(running)
            return consumer.total(stages[-1])

        return hand_over, rest

    async def get(self, value):
        return value
