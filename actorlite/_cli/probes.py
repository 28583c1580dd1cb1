"""Tries one route between two real processes."""

import importlib
import time
from typing import Any, NamedTuple

from actorlite._api import options, runtime, values
from actorlite._refs.ref import Ref

_READS = 3


class Speeds(NamedTuple):
    """Holds two warm speeds, in bytes a second."""

    route: float
    copy: float  # within the reader


class End:
    """Acts as producer or reader. With no array library it uses bytes, which take the
    same routes.
    """

    def __init__(self, library: str | None, nbytes: int) -> None:
        self._library: Any = library and importlib.import_module(library)
        self._nbytes = nbytes
        self._data = self._make()

    def put(self) -> Ref[Any]:
        return values.put(self._data)

    def time(self, ref: Ref[Any], route: str) -> Speeds:
        into, reads, copies = self._make() if self._library else None, [], []
        for _ in range(1 + _READS):
            if into is not None:
                into[:] = 0
                int(into[-1])  # waits for a GPU
            began = time.perf_counter()
            got = values.get(ref, into=into, transport=route).result()
            int(got[-1])
            reads.append(time.perf_counter() - began)
            if not ((got == self._data).all() if self._library else got == self._data):
                raise ValueError("the bytes that arrived are not those that were sent")
            began = time.perf_counter()
            if into is not None:
                into[:] = self._data
            int((bytearray(got) if into is None else into)[-1])
            copies.append(time.perf_counter() - began)
            if sum(reads) > 5:
                break
        return Speeds(self._nbytes / min(reads), self._nbytes / min(copies))

    def _make(self) -> Any:
        if self._library:
            return self._library.arange(self._nbytes // 4, dtype="int32")
        return (bytes(range(251)) * (self._nbytes // 251 + 1))[: self._nbytes]


def probe(route: str, library: str | None, nbytes: int, timeout: float) -> Speeds:
    """Time one route in a runtime that allows no other, or raise the route's error."""
    chosen = options.options(gpus=0.5 * (library == "cupy"), logs="off")
    with runtime.start(transports=[route]):
        starting = [chosen.spawn(End, library, nbytes) for _ in range(2)]
        producer, reader = (each.result(timeout) for each in starting)
        speeds: Speeds = reader.time(producer.put(), route).result(timeout)
        return speeds
