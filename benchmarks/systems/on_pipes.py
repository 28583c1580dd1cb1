"""`multiprocessing` Pipes, as vectorised environments use them: a (method, argument) each way."""

import contextlib
import multiprocessing
import selectors

from actors import Echo
from systems import Base

fork = multiprocessing.get_context("fork")


def serve(pipe, cls, *args):
    actor = cls(*args)
    while True:
        name, argument = pipe.recv()
        pipe.send(getattr(actor, name)(argument))


def serve_many(pipes):
    actor, selector = Echo(), selectors.DefaultSelector()
    for pipe in pipes:
        selector.register(pipe, selectors.EVENT_READ)
    while True:
        for key, _ in selector.select():
            name, argument = key.fileobj.recv()
            key.fileobj.send(getattr(actor, name)(argument))


class Caller:
    def __init__(self, server):
        self.server = server

    def run(self, calls):
        return sum(self.server.send(("echo", n)) or self.server.recv() for n in range(calls))


class System(Base):
    @contextlib.asynccontextmanager
    async def running(self):
        try:
            yield
        finally:
            for child in multiprocessing.active_children():
                child.kill()

    async def spawn(self, cls, *args):
        ours, theirs = fork.Pipe()
        fork.Process(target=serve, args=(theirs, cls, *args)).start()
        return ours

    def method(self, pipe, name):
        return lambda argument: pipe.send((name, argument)) or pipe

    async def get(self, pipe):
        return pipe.recv()

    async def get_all(self, pipes):
        return [pipe.recv() for pipe in pipes]

    async def callers(self, count):
        theirs, servers = zip(*(fork.Pipe() for _ in range(count)), strict=True)
        fork.Process(target=serve_many, args=[servers]).start()
        runs = [self.method(await self.spawn(Caller, pipe), "run") for pipe in theirs]
        return lambda calls: self.get_all([run(calls) for run in runs])
