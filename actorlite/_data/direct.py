"""Reads a small stored object on the thread that waits for it, when that needs no message.

A transfer costs two wake-ups, which is far more than a small copy. So a waiter copies for itself
from a complete snapshot whose memory it has mapped already. Anything else is left to a transfer,
which also maps the memory for the next read, and explains any failure.
"""

import functools
from typing import Any

from actorlite import _errors
from actorlite._core import timeline
from actorlite._data import descriptors
from actorlite._data.destinations import Devices
from actorlite._data.engine import TransferEngine
from actorlite._data.pins import PeerPins
from actorlite._data.transfer_state import NoRouteLeft
from actorlite._refs.ref import Packed
from actorlite_transports.arrays import tensors
from actorlite_transports.arrays.streams import Streams
from actorlite_transports.interface import Pair
from actorlite_transports.memory import cuda
from actorlite_transports.memory.batch import FEWEST_FOR_A_KERNEL
from actorlite_transports.memory.layout import Layout
from actorlite_transports.memory.region import Region, copy_on_host

# The waiter may be an event loop. A GPU's copy is only queued, but its allocation can take a while.
LARGEST_ON_HOST = 256 << 10
LARGEST_ON_GPU = 64 << 20

_LONGEST_DESCRIPTOR = 4 << 10

_Parts = tuple[tuple[int, Layout, int], ...]  # each tensor's index, layout and offset in the buffer


def read(
    engine: TransferEngine, packed: Packed, devices: Devices, streams: Streams
) -> dict[int, Any] | None:
    """Return a value's stored tensors by index, or None if that takes a transfer."""
    assert packed.stored is not None
    peer, number = packed.stored
    producer = engine.producers.get(peer)
    if producer is None or (pins := producer.opened_pins) is None or producer.link.lost:
        return None
    if not packed.pickle or not 0 < len(packed.descriptor) <= _LONGEST_DESCRIPTOR:
        return None
    descriptor = descriptors.decode(packed.descriptor)
    if descriptor.live or len(descriptor.buffers) != 1:
        return None
    [buffer] = descriptor.buffers
    gpu = buffer.gpu
    if (parts := _parts_of(descriptor.tensors, gpu, devices)) is None:
        return None
    pair = Pair(descriptor.place, engine.reader.place, False, gpu, gpu, buffer.mappable, True)
    try:
        route = producer.route(pair, None)
    except NoRouteLeft:
        return None
    region = engine.transports[route.name].mappings(peer).get(buffer.region)
    if region is None or route.staged or route.lands_on != gpu:
        return None

    began, start = timeline.on and timeline.now(), region.address + buffer.offset
    found: dict[int, Any] = {}
    moves, total = [], 0
    try:
        for index, layout, offset in parts:
            _, address, found[index] = tensors.allocate(layout, streams, engine.arena)
            moves.append((address, start + offset, layout.nbytes))
            total += layout.nbytes
    except Exception as error:
        if not (isinstance(error, ImportError) or _errors.is_out_of_memory(error)):
            raise
        return None
    stream = 0 if gpu is None else tensors.stream_handle(parts[0][1], streams)
    if not _copy(engine, pins, number, region, stream, moves, found):
        return None
    engine.count(((route.name, total),))
    if began:
        timeline.add("transfer", route.name, began, bytes=total, source=peer)
    return found


@functools.lru_cache(64)
def _parts_of(table: bytes, gpu: str | None, devices: Devices) -> _Parts | None:
    """List a buffer's tensors, if they are few and small, and stay on the device that it is on."""
    layouts, chunks = descriptors.decode_table(table)
    nbytes = sum(layout.nbytes for layout in layouts)
    if not 0 < nbytes <= (LARGEST_ON_HOST if gpu is None else LARGEST_ON_GPU):
        return None
    if len(chunks) >= FEWEST_FOR_A_KERNEL or any(
        layout.gpu != gpu or devices.gpu_for(layout, False) != gpu for layout in layouts
    ):
        return None
    return tuple((index, layouts[index], offset) for index, _, _, _, offset in chunks)


def _copy(
    engine: TransferEngine,
    pins: PeerPins,
    number: int,
    region: Region,
    stream: int,
    moves: list[tuple[int, int, int]],
    targets: dict[int, Any],
) -> bool:
    """Copy under a pin, which outlasts a GPU's copies. Return False if there is none to have."""
    position, gpu = pins.choose(number), region.gpu
    try:
        if not pins.pin(number, position):
            return False
        if gpu is None:
            copy_on_host(moves)
            pins.unpin(position)
            return True
        cuda.enqueue_copies(gpu, stream, moves)
        fence = cuda.Fence(gpu, stream)
        engine.in_background(_unpin_after, fence, pins, position, (region, targets))
        return True
    except BaseException:  # as after Ctrl-C, at any step; to unpin twice is harmless
        engine.io.call(engine.background.submit, _give_up, pins, position, region, stream, targets)
        raise


def _unpin_after(fence: cuda.Fence, pins: PeerPins, position: int, keep: object) -> None:
    try:
        fence.wait()
    finally:
        pins.unpin(position)


def _give_up(pins: PeerPins, position: int, region: Region, stream: int, keep: object) -> None:
    try:
        if region.gpu is not None:
            cuda.Fence(region.gpu, stream).wait()
    finally:
        pins.unpin(position)
