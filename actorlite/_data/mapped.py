"""Finds a stored object in memory that this process has mapped already, and pins it there."""

import contextlib
import os
import time
from typing import NamedTuple

from actorlite._core import timeline
from actorlite._data.descriptors import Descriptor
from actorlite._data.engine import TransferEngine
from actorlite._data.pins import PeerPins
from actorlite._data.producer import Producer
from actorlite._data.transfer_state import NoRouteLeft
from actorlite._rpc.messages import RefId
from actorlite_transports.interface import Pair
from actorlite_transports.memory import cuda
from actorlite_transports.memory.driver import CudaError
from actorlite_transports.memory.region import Region


class MappedObject(NamedTuple):
    """Describes an object that a thread can read by itself, once it has pinned it."""

    engine: TransferEngine
    producer: Producer
    pins: PeerPins
    number: int
    route: str
    buffers: list[tuple[Region, int]]  # each one's mapping, and its offset there

    def pin(self, position: int, nbytes: int, is_idle: bool) -> bool:
        """Try to pin it. A thread that `is_idle` gives the producer's GPU a moment to finish it."""
        pins, number, credit = self.pins, self.number, self.engine.spin_credit
        if pins.pin(number, position):
            return True
        if not is_idle or self.buffers[0][0].gpu is None or not credit.allows():
            return False
        deadline = cuda.deadline_for(nbytes)
        while not pins.is_listed(number) and time.monotonic() < deadline:
            os.sched_yield()
        credit.record(is_pinned := pins.pin(number, position))
        return is_pinned

    def trace(self, began: int, nbytes: int) -> None:
        """Put a read of it on the timeline."""
        timeline.add("transfer", self.route, began, bytes=nbytes, source=self.producer.link.peer)


def outlast_copies(gpu: str, stream: int) -> None:
    """Wait until a read that has been given up can no longer use its pin or its targets."""
    with contextlib.suppress(CudaError):
        cuda.Fence(gpu, stream).wait()


def can_pin(engine: TransferEngine, stored: RefId) -> bool:
    """Return whether a transfer has opened the pin table of the object's producer."""
    producer = engine.producers.get(stored[0])
    return producer is not None and producer.opened_pins is not None and not producer.link.lost


def find(
    engine: TransferEngine,
    stored: RefId,
    descriptor: Descriptor,
    gpu: str | None,
    forced: str | None = None,
) -> MappedObject | None:
    """Return the object if all of its buffers are on one device, and are mapped for `gpu`."""
    producer, source = engine.producers.get(stored[0]), descriptor.buffers[0].gpu
    if producer is None or (pins := producer.opened_pins) is None:
        return None
    pair = Pair(descriptor.place, engine.reader.place, False, source, gpu, True, True)
    try:
        route = producer.route(pair, forced)
    except NoRouteLeft:
        return None
    if route.staged or route.lands_on != gpu:
        return None
    mappings, buffers = engine.transports[route.name].mappings(stored[0], gpu), []
    for buffer in descriptor.buffers:
        if buffer.gpu != source or (region := mappings.get(buffer.region)) is None:
            return None
        buffers.append((region, buffer.offset))
    return MappedObject(engine, producer, pins, stored[1], route.name, buffers)
