"""Defines descriptors, which travel with a value's pickle and say where its stored tensors are."""

import functools
from typing import NamedTuple

import msgspec

from actorlite_transports.interface import Place
from actorlite_transports.memory.layout import Layout

LARGEST_IN_A_MESSAGE = 64 << 10  # a larger descriptor would delay calls, so readers ask for it

# A run of one tensor's bytes: (tensor, start in the tensor, nbytes, buffer, offset in the buffer)
Chunk = tuple[int, int, int, int, int]


class BufferDescriptor(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """Describes one piece of the producer's memory: a block of a slab, or a user's allocation."""

    region: int  # the id of the region that it is in, which is what a reader maps
    size: int  # of the region
    offset: int  # of the buffer in the region
    gpu: str | None
    mappable: bool
    pooled: bool
    segmented: bool = False


class TensorTable(NamedTuple):
    """Lists a value's tensors, and the chunks that hold their bytes."""

    layouts: list[Layout]
    chunks: list[Chunk]


class Descriptor(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """Describes a stored object well enough for a reader to plan its copies and choose routes."""

    place: Place
    buffers: list[BufferDescriptor]
    # An encoded `TensorTable`. Values of one shape have the same, so plans are cached by it. A part
    # of some weights has none, because its version's manifest lists the tensors.
    tensors: bytes
    live: bool  # the buffers are the user's own tensors, so the producer must vouch for each read
    pins: bytes  # the handle of the producer's pin table


encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.Decoder(Descriptor).decode
_decode_table = msgspec.msgpack.Decoder(TensorTable).decode
_decode_small_table = functools.lru_cache(64)(_decode_table)


@functools.cache
def of_nothing(place: Place) -> bytes:
    """Return the encoded descriptor of an object that has no bytes."""
    return encode(Descriptor(place, [], b"", False, b""))


def decode_table(encoded: bytes) -> TensorTable:
    """Decode a descriptor's tensors. The result may be shared, and must not be changed."""
    if not encoded:
        return TensorTable([], [])
    return (_decode_small_table if len(encoded) <= LARGEST_IN_A_MESSAGE else _decode_table)(encoded)
