"""Reads a stored object on the thread that waits for it, when that is quick and needs no answer.

A transfer costs two wake-ups, which is far more than a small copy, a queued one or a mapping. So a
waiter serves itself from a complete snapshot whose memory it has mapped already. Anything else is
left to a transfer, which also maps the memory for the next read, and explains any failure.
"""

import enum
import functools
import os
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from actorlite import _errors
from actorlite._core import timeline
from actorlite._data import descriptors
from actorlite._data.descriptors import Descriptor
from actorlite._data.destinations import LARGEST_COPIED, Devices
from actorlite._data.engine import TransferEngine
from actorlite._data.pins import PeerPins
from actorlite._data.producer import Producer
from actorlite._data.queued_reads import end_after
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
MOST_TENSORS = 512

# An idle waiter gives a producer's GPU this long to finish a snapshot, and more for each byte.
_GPU_SECONDS, _GPU_BYTES_A_SECOND, _LONGEST_WAIT = 500e-6, 1e12, 3e-3

_Part = tuple[int, Layout, int]  # a tensor's index, its layout, and its offset in its buffer


class How(enum.Enum):
    """Says what a waiter may do. A thread that Ctrl-C can interrupt may only copy."""

    COPY = enum.auto()
    COPY_OR_MAP = enum.auto()
    VIEW = enum.auto()


class _Parts(NamedTuple):
    """Lists a value's tensors, by buffer."""

    copied: dict[int, list[_Part]]
    mapped: dict[int, list[_Part]]
    nbytes: int
    gpu: str | None  # that they arrive on


class DirectRead(NamedTuple):
    engine: TransferEngine
    producer: Producer
    pins: PeerPins
    number: int
    route: str
    buffers: list[tuple[Region, int]]  # each one's mapping, and its offset there
    parts: _Parts
    how: How


def plan(engine: TransferEngine, packed: Packed, devices: Devices, how: How) -> DirectRead | None:
    """Return a way to read a value's stored tensors, or None if that takes a transfer."""
    assert packed.stored is not None
    peer, number = packed.stored
    producer = engine.producers.get(peer)
    if producer is None or (pins := producer.opened_pins) is None or producer.link.lost:
        return None
    if not (packed.pickle and packed.descriptor):
        return None
    descriptor = descriptors.decode(packed.descriptor)
    if descriptor.live or not descriptor.buffers:
        return None
    gpu = descriptor.buffers[0].gpu
    if (parts := _parts_of(descriptor.tensors, gpu, devices, how)) is None:
        return None
    if parts.mapped and how is How.COPY_OR_MAP and engine.holds.prefers_copies:
        return None
    if (mapped := _mapped(engine, producer, descriptor, parts.gpu)) is None:
        return None
    return DirectRead(engine, producer, pins, number, *mapped, parts, how)


def run(read: DirectRead, streams: Streams, is_idle: bool) -> dict[int, Any] | None:
    """Return the tensors by index, or None if it takes a transfer after all.

    A thread that `is_idle` prepares the read while the producer's GPU finishes, and waits for that.
    """
    began = timeline.on and timeline.now()
    found = _view(read, is_idle) if read.how is How.VIEW else _copy_and_map(read, streams, is_idle)
    if found is not None:
        read.engine.count(((read.route, read.parts.nbytes),))
        if began:
            peer = read.producer.link.peer
            timeline.add("transfer", read.route, began, bytes=read.parts.nbytes, source=peer)
    return found


@functools.lru_cache(64)
def _parts_of(table: bytes, gpu: str | None, devices: Devices, how: How) -> _Parts | None:
    """List the tensors, if all go from `gpu` to one device, and few bytes have to be copied."""
    layouts, chunks = descriptors.decode_table(table)
    if not 0 < len(layouts) <= MOST_TENSORS:
        return None
    target = devices.gpu_for(layouts[0], False)
    if target != gpu and (how is How.VIEW or None in (gpu, target)):
        return None
    if any(
        layout.lane != (layouts[0].library if gpu else layout.library, gpu)
        or devices.gpu_for(layout, False) != target
        for layout in layouts
    ):
        return None
    sizes = [layout.nbytes for layout in layouts]
    large = [size for size in sizes if size >= tensors.POOLED_FROM]
    maps = how is How.COPY_OR_MAP and gpu is None and sum(large) > LARGEST_COPIED
    mapped_from = 1 if how is How.VIEW else tensors.POOLED_FROM if maps else sum(sizes) + 1
    copied = [size for size in sizes if size < mapped_from]
    most = LARGEST_ON_HOST if gpu is None else LARGEST_ON_GPU
    if len(copied) >= (1 if how is How.VIEW else FEWEST_FOR_A_KERNEL) or sum(copied) > most:
        return None
    parts = _Parts({}, {}, sum(sizes), target)
    for index, _, nbytes, buffer, offset in chunks:
        group = parts.copied if nbytes < mapped_from else parts.mapped
        group.setdefault(buffer, []).append((index, tensors.moved(layouts[index], target), offset))
    return parts if parts.nbytes else None


def _mapped(
    engine: TransferEngine, producer: Producer, descriptor: Descriptor, gpu: str | None
) -> tuple[str, list[tuple[Region, int]]] | None:
    """Return the route and each buffer's mapping, if all are on one device and mapped for `gpu`."""
    source = descriptor.buffers[0].gpu
    pair = Pair(descriptor.place, engine.reader.place, False, source, gpu, True, True)
    try:
        route = producer.route(pair, None)
    except NoRouteLeft:
        return None
    mappings, buffers = engine.transports[route.name].mappings(producer.link.peer, gpu), []
    for buffer in descriptor.buffers:
        if buffer.gpu != source or (region := mappings.get(buffer.region)) is None:
            return None
        buffers.append((region, buffer.offset))
    return None if route.staged or route.lands_on != gpu else (route.name, buffers)


def _pin(read: DirectRead, position: int, is_idle: bool) -> bool:
    pins, number, credit = read.pins, read.number, read.engine.spin_credit
    if pins.pin(number, position):
        return True
    if not is_idle or read.buffers[0][0].gpu is None or not credit.allows():
        return False
    seconds = min(_GPU_SECONDS + read.parts.nbytes / _GPU_BYTES_A_SECOND, _LONGEST_WAIT)
    deadline = time.monotonic() + seconds
    while not pins.is_listed(number) and time.monotonic() < deadline:
        os.sched_yield()
    credit.record(is_pinned := pins.pin(number, position))
    return is_pinned


def _view(read: DirectRead, is_idle: bool) -> dict[int, Any] | None:
    """Make views under a pin, which a lease replaces as soon as the producer has granted it."""
    engine, link, pins = read.engine, read.producer.link, read.pins
    lease, position = link.next_id(), pins.choose(read.number)
    unpin = functools.partial(pins.unpin, position)
    views, found = engine.views.under(link, lease, then=unpin), {}
    for buffer, parts in read.parts.mapped.items():
        region, start = read.buffers[buffer]
        for index, layout, offset in parts:
            views.keep(region, layout.nbytes)
            address = region.address + start + offset
            found[index] = tensors.over(layout, address, views, writable=False).tensor
    if not _pin(read, position, is_idle):
        return None
    message = Lease(link.next_id(), lease, read.number, engine.reader.name, True, False, [], True)
    request = link.ask(message)
    request.subscribe(lambda: request.error or unpin())
    return found


def _copy_and_map(read: DirectRead, streams: Streams, is_idle: bool) -> dict[int, Any] | None:
    """Read under a pin, which outlasts a GPU's copies."""
    engine, pins, gpu = read.engine, read.pins, read.buffers[0][0].gpu
    found: dict[int, Any] = {}
    moves = []
    try:
        for buffer, parts in read.parts.copied.items():
            region, start = read.buffers[buffer]
            for index, layout, offset in parts:
                _, address, found[index] = tensors.allocate(layout, streams, engine.arena)
                moves.append((address, region.address + start + offset, layout.nbytes))
    except Exception as error:
        if not (isinstance(error, ImportError) or _errors.is_out_of_memory(error)):
            raise
        return None
    position, keep = pins.choose(read.number), (read.buffers, found)
    stream = 0 if gpu is None else tensors.stream_handle(layout, streams)
    try:
        if not _pin(read, position, is_idle):
            return None
        if gpu is None:
            is_whole = all(_map(read, *entry, found) for entry in read.parts.mapped.items())
            copy_on_host(moves)
            pins.unpin(position)
            return found if is_whole else None
        cuda.enqueue_copies(gpu, stream, moves)
        fence, unpin = cuda.Fence(gpu, stream), functools.partial(pins.unpin, position)
        if read.how is How.COPY:
            engine.in_background(end_after, fence, unpin, keep)
        else:
            engine.queued.add(fence, unpin, keep)
        return found
    except BaseException:  # as after Ctrl-C, at any step; to unpin twice is harmless
        engine.io.call(engine.background.submit, _give_up, pins, position, gpu, stream, keep)
        raise


def _map(read: DirectRead, buffer: int, parts: Sequence[_Part], found: dict[int, Any]) -> bool:
    """Add a buffer's tensors to `found`, copy-on-write. Return whether all of them could be."""
    region, start = read.buffers[buffer]
    ranges = [(start + offset, start + offset + layout.nbytes) for _, layout, offset in parts]
    places = read.engine.holds.take(region, ranges)
    for (index, layout, _), place in zip(parts, places, strict=False):
        if place is None:
            return False
        found[index] = tensors.over(layout, *place).tensor
    return bool(places)


def _give_up(pins: PeerPins, position: int, gpu: str | None, stream: int, keep: object) -> None:
    try:
        if gpu is not None:
            cuda.Fence(gpu, stream).wait()
    finally:
        pins.unpin(position)
