"""Reads a stored object on the thread that waits for it, when that is quick and needs no answer.

A transfer costs two wake-ups, which is far more than a small copy, a queued one or a mapping. So a
waiter serves itself from a complete snapshot whose memory it has mapped already. Anything else is
left to a transfer, which also maps the memory for the next read, and explains any failure.
"""

import enum
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from actorlite import _errors
from actorlite._core import timeline
from actorlite._data import descriptors, mapped
from actorlite._data.destinations import LARGEST_COPIED, Devices
from actorlite._data.engine import TransferEngine
from actorlite._data.mapped import MappedObject
from actorlite._data.pins import PeerPins
from actorlite._data.queued_reads import LARGEST_QUEUED, end_after
from actorlite._refs.ref import Packed
from actorlite._rpc.messages import Lease
from actorlite_transports.arrays import tensors
from actorlite_transports.arrays.streams import Streams
from actorlite_transports.memory import cuda
from actorlite_transports.memory.batch import FEWEST_FOR_A_KERNEL
from actorlite_transports.memory.layout import Layout
from actorlite_transports.memory.region import copy_on_host

MOST_TENSORS = 512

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
    stored: MappedObject
    parts: _Parts
    how: How


def plan(engine: TransferEngine, packed: Packed, devices: Devices, how: How) -> DirectRead | None:
    """Return a way to read a value's stored tensors, or None if that takes a transfer."""
    assert packed.stored is not None
    if not (packed.pickle and packed.descriptor and mapped.can_pin(engine, packed.stored)):
        return None
    descriptor = descriptors.decode(packed.descriptor)
    if descriptor.live or not descriptor.buffers:
        return None
    gpu = descriptor.buffers[0].gpu
    if (parts := _parts_of(descriptor.tensors, gpu, devices, how)) is None:
        return None
    if parts.mapped and how is How.COPY_OR_MAP and engine.holds.prefers_copies:
        return None
    stored = mapped.find(engine, packed.stored, descriptor, parts.gpu)
    return None if stored is None else DirectRead(stored, parts, how)


def run(read: DirectRead, streams: Streams, is_idle: bool) -> dict[int, Any] | None:
    """Return the tensors by index, or None if it takes a transfer after all.

    A thread that `is_idle` prepares the read while the producer's GPU finishes, and waits for that.
    """
    began = timeline.on and timeline.now()
    found = _view(read, is_idle) if read.how is How.VIEW else _copy_and_map(read, streams, is_idle)
    if found is not None:
        stored, nbytes = read.stored, read.parts.nbytes
        stored.engine.count(((stored.route, nbytes),))
        if began:
            stored.trace(began, nbytes)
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
    most = LARGEST_COPIED if gpu is None else LARGEST_QUEUED  # the waiter may be an event loop
    if len(copied) >= (1 if how is How.VIEW else FEWEST_FOR_A_KERNEL) or sum(copied) > most:
        return None
    parts = _Parts({}, {}, sum(sizes), target)
    for index, _, nbytes, buffer, offset in chunks:
        group = parts.copied if nbytes < mapped_from else parts.mapped
        group.setdefault(buffer, []).append((index, tensors.moved(layouts[index], target), offset))
    return parts if parts.nbytes else None


def _view(read: DirectRead, is_idle: bool) -> dict[int, Any] | None:
    """Make views under a pin, which a lease replaces once the producer has granted it.

    Only a lease names its holder, and covers a forked child, which can see no GPU's memory.
    """

    def ask() -> None:
        message = Lease(link.next_id(), lease, number, engine.reader.name, True, False, [], True)
        request = link.ask(message)
        request.subscribe(lambda: request.error or unpin())

    engine, producer, pins, number, _, buffers = read.stored
    link = producer.link
    lease, position = link.next_id(), pins.choose(number)
    unpin = functools.partial(pins.unpin, position)
    views, found = engine.views.under(link, lease, unpin), {}
    for buffer, parts in read.parts.mapped.items():
        region, start = buffers[buffer]
        for index, layout, offset in parts:
            views.keep(region, layout.nbytes)
            address = region.address + start + offset
            found[index] = tensors.over(layout, address, views, writable=False).tensor
    if not read.stored.pin(position, read.parts.nbytes, is_idle):
        return None
    if read.parts.gpu is None:
        views.ask_now(ask)
    else:
        engine.views.ask_if_kept(lease, ask)
    return found


def _copy_and_map(read: DirectRead, streams: Streams, is_idle: bool) -> dict[int, Any] | None:
    """Read under a pin, which outlasts a GPU's copies."""
    engine, _, pins, number, _, buffers = read.stored
    gpu = buffers[0][0].gpu
    found: dict[int, Any] = {}
    moves = []
    try:
        for buffer, parts in read.parts.copied.items():
            region, start = buffers[buffer]
            for index, layout, offset in parts:
                _, address, found[index] = tensors.allocate(layout, streams, engine.arena)
                moves.append((address, region.address + start + offset, layout.nbytes))
    except Exception as error:
        if not (isinstance(error, ImportError) or _errors.is_out_of_memory(error)):
            raise
        return None
    position, keep = pins.choose(number), (buffers, found)
    stream = 0 if gpu is None else tensors.stream_handle(layout, streams)
    try:
        if not read.stored.pin(position, read.parts.nbytes, is_idle):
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
    region, start = read.stored.buffers[buffer]
    ranges = [(start + offset, start + offset + layout.nbytes) for _, layout, offset in parts]
    places = read.stored.engine.holds.take(region, ranges)
    for (index, layout, _), place in zip(parts, places, strict=False):
        if place is None:
            return False
        found[index] = tensors.over(layout, *place).tensor
    return bool(places)


def _give_up(pins: PeerPins, position: int, gpu: str | None, stream: int, keep: object) -> None:
    try:
        if gpu is not None:
            mapped.outlast_copies(gpu, stream)
    finally:
        pins.unpin(position)
