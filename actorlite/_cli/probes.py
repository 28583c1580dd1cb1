"""Tries routes between real processes, and checks the bytes that arrive."""

import importlib
import importlib.util
import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from actorlite._api import options, placement, runtime, values, verbs
from actorlite._calls.handles import Handle
from actorlite._refs.ref import Ref
from actorlite._worker.context import context

ON_HOST, ON_GPU = 64 << 20, 512 << 20
TIMEOUT = 90.0

_READS, _ENOUGH_SECONDS = 3, 1.0


class Speeds(NamedTuple):
    """Holds two warm speeds, in bytes a second."""

    route: float
    copy: float  # within the reader
    taken: str = ""  # the route


class Trial(NamedTuple):
    """Holds the outcome of one read between two places, such as "node1" or "node1 GPU 3"."""

    memory: str
    source: str
    target: str
    same_host: bool
    outcome: Speeds | Exception


def library_for(memory: str) -> str | None:
    names = ("cupy", "torch") if memory == "GPU" else ("numpy",)
    return next(filter(importlib.util.find_spec, names), None)


class End:
    """Acts as producer or reader. With no array library it uses bytes, which go the same ways."""

    def __init__(self, memory: str, nbytes: int) -> None:
        name = library_for(memory)
        if name is None and memory == "GPU":
            raise ImportError("it needs torch or CuPy")
        self._library: Any = name and importlib.import_module(name)
        self._nbytes = nbytes
        self._target = self._make(0)

    def put(self, seed: int) -> Ref[Any]:
        return values.put(self._make(seed))

    def time(self, ref: Ref[Any], seed: int, route: str | None) -> Speeds:
        expected, into = self._make(seed), self._target if self._library else None
        before, reads, copies = values.stats().result().received, [], []
        for _ in range(1 + _READS):
            if into is not None:
                into[:] = 0
                int(into[-1])  # waits for a GPU
            began = time.perf_counter()
            got = values.get(ref, into=into, transport=route).result()
            int(got[-1])
            reads.append(time.perf_counter() - began)
            if not ((got == expected).all() if self._library else got == expected):
                raise ValueError("the bytes that arrived are not those that were sent")
            began = time.perf_counter()
            if into is not None:
                into[:] = expected
            int((bytearray(got) if into is None else into)[-1])
            copies.append(time.perf_counter() - began)
            if sum(reads[1:]) > _ENOUGH_SECONDS:
                break
        after = values.stats().result().received
        taken = "+".join(name for name in after if after[name] > before[name])
        return Speeds(self._nbytes / min(reads), self._nbytes / min(copies), taken)

    def _make(self, seed: int) -> Any:
        if not self._library:
            return (bytes(range(251)) * (self._nbytes // 251 + 2))[seed % 251 :][: self._nbytes]
        where = {"device": "cuda"} if self._library.__name__ == "torch" else {}
        count = self._nbytes // 4
        return self._library.arange(seed, seed + count, dtype=self._library.int32, **where)


def probe(route: str, memory: str) -> Speeds:
    """Time one route on the first host, in a runtime that allows no other, or raise its error."""
    with runtime.start(transports=[route]):
        host = placement.cluster().result().hosts[0].name
        starting = [_spawn(host, memory, 0.5) for _ in range(2)]
        producer, reader = (each.result(TIMEOUT) for each in starting)
        return _time(producer, reader, 1, route)


def probe_pairs() -> Iterator[Trial]:
    """Read between each pair of GPUs on each host, and each pair of hosts, by the usual routes."""
    with runtime.start():
        hosts = placement.cluster().result().hosts
        for host in hosts:
            if len(host.gpus) > 1:
                yield from _among([(host.name, "GPU")] * len(host.gpus))
        yield from _among([(host.name, "host") for host in hosts])
        yield from _among([(host.name, "GPU") for host in hosts if host.gpus])


def _among(places: Sequence[tuple[str, str]]) -> Iterator[Trial]:
    """Try each ordered pair of (host, memory). A GPU is the next one that is free there."""
    if len(places) < 2:
        return
    starting = [_spawn(host, memory, 1) for host, memory in places]
    ends: list[tuple[str, Handle[Any] | Exception]] = []
    for (host, memory), spawn in zip(places, starting, strict=True):
        try:
            end = spawn.result(TIMEOUT)
            ends.append((host + verbs.call(end, _own_gpu).result(TIMEOUT), end))
        except Exception as error:
            ends.append((f"{host} {memory}", error))
    pairs = itertools.permutations(ends, 2)
    for seed, ((source, producer), (target, reader)) in enumerate(pairs, 1):
        outcome: Speeds | Exception
        if isinstance(producer, Exception) or isinstance(reader, Exception):
            outcome = next(each for each in (producer, reader) if isinstance(each, Exception))
        else:
            try:
                outcome = _time(producer, reader, seed, None)
            except Exception as error:
                outcome = error
        yield Trial(places[0][1], source, target, places[0] == places[1], outcome)
    for killing in [verbs.kill(end) for _, end in ends if not isinstance(end, Exception)]:
        killing.result()


def _spawn(host: str, memory: str, share: float) -> Any:
    on_gpu = memory == "GPU"
    chosen = options.options(host=host, gpus=share * on_gpu, logs="off", placement_timeout=TIMEOUT)
    return chosen.spawn(End, memory, ON_GPU if on_gpu else ON_HOST)


def _time(producer: Handle[Any], reader: Handle[Any], seed: int, route: str | None) -> Speeds:
    speeds: Speeds = reader.time(producer.put(seed), seed, route).result(TIMEOUT)
    return speeds


def _own_gpu(_: object) -> str:
    return "".join(f" GPU {gpu.index}" for gpu in context().gpus)
