"""Actor classes that many tests use. It imports little, so that they start quickly."""

import asyncio
import collections
import dataclasses
import os
import time

import actorlite as al

LARGE = 1 << 18  # float32 elements: too many to travel inline


@dataclasses.dataclass
class Box:
    item: object


class Worker:
    def __init__(self, *kept):
        self.kept = list(kept)
        self.log = []
        self.gates = collections.defaultdict(asyncio.Event)

    def echo(self, value):
        return value

    def arguments(self, /, *args, **kwargs):
        return args, kwargs

    def pid(self):
        return os.getpid()

    def fail(self, error):
        raise error

    def keep(self, value):
        self.kept.append(value)

    def forget(self):
        self.kept.clear()

    def note(self, entry, *_):
        self.log.append(entry)

    async def note_async(self, entry, *_):
        self.log.append(entry)

    def notes(self):
        return self.log

    async def after(self, gate, value=None):
        await self.gates[gate].wait()
        return value

    async def open(self, gate):
        self.gates[gate].set()

    def block(self, started, release=None):
        """Hold the loop: make the file `started`, then wait for `release`, or for 30 s."""
        started.touch()
        deadline = time.monotonic() + 30
        while time.monotonic() < deadline and not (release and release.exists()):
            time.sleep(0.005)

    async def hang(self, entry="hang", *_):
        """Until it is cancelled."""
        self.log.append(f"{entry} began")
        try:
            await asyncio.Event().wait()
        finally:
            self.log.append(f"{entry} ended")

    @al.urgent
    def urgent_notes(self):
        return self.log

    def about(self, *names):
        """Fields of its context, and environment variables."""
        return [os.environ.get(n) if n.isupper() else getattr(al.context(), n) for n in names]

    def crash(self):
        os._exit(3)

    def array(self, fill=1.0, size=LARGE):
        import numpy

        return numpy.full(size, fill, numpy.float32)

    def tensor(self, fill=1.0, size=LARGE):
        import torch

        return torch.full((size,), float(fill), device=al.context().device)

    def total(self, *tensors, **more):
        return sum(float(tensor.sum()) for tensor in (*tensors, *more.values()))


def read_array(_, ref, route):
    return set(al.get(ref, transport=route).result()[::1000].tolist())


async def workers(count, **options):
    return await asyncio.gather(*(al.options(**options).spawn(Worker) for _ in range(count)))
