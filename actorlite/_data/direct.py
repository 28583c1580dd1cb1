"""Reads a stored object on the thread that waits for it, when that is quick and needs no answer.

A transfer costs two wake-ups, which is far more than a small copy, a queued one or a view. So a
waiter serves itself from a complete snapshot whose memory it has mapped already. Anything else is
left to a transfer, which also maps the memory for the next read, and explains any failure.
"""

import functools
from collections.abc import Sequence
from typing import Any

from actorlite import _errors
from actorlite._core import timeline
from actorlite._data import descriptors
from actorlite._data.descriptors import Descriptor
from actorlite._data.destinations import LARGEST_COPIED, Devices
from actorlite._data.engine import TransferEngine
from actorlite._data.pins import PeerPins
from actorlite._data.producer import Producer
from actorlite._data.transfer_state import NoRouteLeft
from actorlite._refs.ref import Packed
from actorlite._rpc.messages import Lease
from actorlite_transports.arrays import tensors
from actorlite_transports.arrays.streams import Streams
from actorlite_transports.interface import Pair
from actorlite_transports.memory import cuda
from actorlite_transports.memory.batch import FEWEST_FOR_A_KERNEL
from actorlite_transports.memory.layout import Layout
from actorlite_transports.memory.region import Region, copy_on_host

# The waiter may be an event loop. A GPU's copy is only queued, but its allocation can take a while.
LARGEST_ON_HOST = LARGEST_COPIED
LARGEST_ON_GPU = 2 << 30

_LONGEST_DESCRIPTOR = 4 << 10

_Parts = tuple[tuple[int, Layout, int, int], ...]  # each tensor's index, layout, buffer and offset
_Sources = list[tuple[int, Layout, int]]  # each tensor's index, layout and address here


def read(
    engine: TransferEngine, packed: Packed, devices: Devices, streams: Streams, view: bool
) -> dict[int, Any] | None:
    """Return a value's stored tensors by index, or None if that takes a transfer.

    Only a thread that Ctrl-C cannot interrupt may ask for views.
    """
    assert packed.stored is not None
    peer, number = packed.stored
    producer = engine.producers.get(peer)
    if producer is None or (pins := producer.opened_pins) is None or producer.link.lost:
        return None
    if not packed.pickle or not 0 < len(packed.descriptor) <= _LONGEST_DESCRIPTOR:
        return None
    descriptor = descriptors.decode(packed.descriptor)
    if descriptor.live or not descriptor.buffers:
        return None
    gpu = descriptor.buffers[0].gpu
    if (parts := _parts_of(descriptor.tensors, gpu, devices, view)) is None:
        return None
    if (mapped := _mapped(engine, producer, descriptor, gpu)) is None:
        return None

    (route, regions), began = mapped, timeline.on and timeline.now()
    sources, total = [], 0
    for index, layout, n, offset in parts:
        sources.append((index, layout, regions[n].address + descriptor.buffers[n].offset + offset))
        total += layout.nbytes
    if view:
        found = _view(engine, producer, pins, number, regions, sources)
    else:
        found = _copy(engine, pins, number, regions, sources, streams)
    if found is not None:
        engine.count(((route, total),))
        if began:
            timeline.add("transfer", route, began, bytes=total, source=peer)
    return found


@functools.lru_cache(64)
def _parts_of(table: bytes, gpu: str | None, devices: Devices, view: bool) -> _Parts | None:
    """List the tensors, if they are few and small enough, and all are on `gpu` and stay there."""
    layouts, chunks = descriptors.decode_table(table)
    sizes = [layout.nbytes for layout in layouts]
    most = LARGEST_ON_HOST if gpu is None else LARGEST_ON_GPU
    if not (all(sizes) if view else 0 < sum(sizes) <= most):
        return None
    if len(chunks) >= FEWEST_FOR_A_KERNEL or any(
        layout.lane != (layouts[0].library if gpu else layout.library, gpu)
        or devices.gpu_for(layout, False) != gpu
        for layout in layouts
    ):
        return None
    return tuple((index, layouts[index], buffer, offset) for index, _, _, buffer, offset in chunks)


def _mapped(
    engine: TransferEngine, producer: Producer, descriptor: Descriptor, gpu: str | None
) -> tuple[str, list[Region]] | None:
    """Return the route and each buffer's mapping, if all are mapped and on `gpu`."""
    pair = Pair(descriptor.place, engine.reader.place, False, gpu, gpu, True, True)
    try:
        route = producer.route(pair, None)
    except NoRouteLeft:
        return None
    mappings, regions = engine.transports[route.name].mappings(producer.link.peer), []
    for buffer in descriptor.buffers:
        if buffer.gpu != gpu or (region := mappings.get(buffer.region)) is None:
            return None
        regions.append(region)
    return None if route.staged or route.lands_on != gpu else (route.name, regions)


def _view(
    engine: TransferEngine,
    producer: Producer,
    pins: PeerPins,
    number: int,
    regions: Sequence[Region],
    sources: _Sources,
) -> dict[int, Any] | None:
    """Make views under a pin, which a lease replaces as soon as the producer has granted it."""
    link, position = producer.link, pins.choose(number)
    if not pins.pin(number, position):
        return None
    lease, unpin = link.next_id(), functools.partial(pins.unpin, position)
    views = engine.views.under(link, lease, then=unpin)
    views.regions.update((region.id, region) for region in regions)
    views.nbytes = sum(layout.nbytes for _, layout, _ in sources)
    name = engine.reader.name
    request = link.ask(Lease(link.next_id(), lease, number, name, True, False, [], pinned=True))
    request.subscribe(lambda: request.error or unpin())
    return {n: tensors.over(layout, at, views, writable=False).tensor for n, layout, at in sources}


def _copy(
    engine: TransferEngine,
    pins: PeerPins,
    number: int,
    regions: Sequence[Region],
    sources: _Sources,
    streams: Streams,
) -> dict[int, Any] | None:
    """Copy under a pin, which outlasts a GPU's copies."""
    targets: dict[int, Any] = {}
    moves = []
    try:
        for index, layout, source in sources:
            _, address, targets[index] = tensors.allocate(layout, streams, engine.arena)
            moves.append((address, source, layout.nbytes))
    except Exception as error:
        if not (isinstance(error, ImportError) or _errors.is_out_of_memory(error)):
            raise
        return None
    position, gpu, keep = pins.choose(number), regions[0].gpu, (regions, targets)
    stream = 0 if gpu is None else tensors.stream_handle(sources[0][1], streams)
    try:
        if not pins.pin(number, position):
            return None
        if gpu is None:
            copy_on_host(moves)
            pins.unpin(position)
            return targets
        cuda.enqueue_copies(gpu, stream, moves)
        engine.in_background(_unpin_after, cuda.Fence(gpu, stream), pins, position, keep)
        return targets
    except BaseException:  # as after Ctrl-C, at any step; to unpin twice is harmless
        engine.io.call(engine.background.submit, _give_up, pins, position, gpu, stream, keep)
        raise


def _unpin_after(fence: cuda.Fence, pins: PeerPins, position: int, keep: object) -> None:
    try:
        fence.wait()
    finally:
        pins.unpin(position)


def _give_up(pins: PeerPins, position: int, gpu: str | None, stream: int, keep: object) -> None:
    try:
        if gpu is not None:
            cuda.Fence(gpu, stream).wait()
    finally:
        pins.unpin(position)
