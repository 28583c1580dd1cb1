"""Lists what one rank has of a version, in a form that is quick to compare between ranks."""

import array
import itertools
import struct
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec

from actorlite._data.descriptors import Chunk
from actorlite._weights.boxes import Box
from actorlite._weights.shards import Location
from actorlite_transports.memory.layout import Layout

_CHUNK = struct.Struct("5q")

ShardLayout = tuple[Layout, int, Location | None]  # with its itemsize


class Holding(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """Describes a whole tensor, and the shards of it that a rank has. Each is C-contiguous."""

    whole: Layout
    shards: tuple[Box, ...]


class Index(NamedTuple):
    """Lists a rank's names. Ranks that each have a slice of one model all have the same index."""

    names: list[str]
    holdings: list[int]  # for each name, a position in the manifest's
    firsts: list[int]  # for each name, the number of its first shard; tied names have the same


class Manifest(msgspec.Struct, array_like=True, eq=False, gc=False):
    """Lists a rank's tensors, and the chunks of their shards that are in each of its parts."""

    index: bytes  # encoded, so that a reader decodes it once for all the ranks that share it
    holdings: list[Holding]  # each distinct one
    parts: list[bytes]  # see `chunks_in`
    extras: list[str]  # the names of its extra state


encode = msgspec.msgpack.Encoder().encode
decode = msgspec.msgpack.Decoder(Manifest).decode
decode_index = msgspec.msgpack.Decoder(Index).decode


def chunks_in(part: bytes, wanted: Container[int] | None = None) -> Iterator[Chunk]:
    """Yield a part's chunks, or only those of some shards. It is five integers for each."""
    starts: Iterable[int] = range(0, len(part), _CHUNK.size)
    if wanted is not None:
        shards = memoryview(part).cast("q")[::5]
        starts = itertools.compress(starts, map(wanted.__contains__, shards))
    return map(_CHUNK.unpack_from, itertools.repeat(part), starts)


class ManifestWriter:
    """Writes a manifest, or several that each go on from the one before."""

    def __init__(self) -> None:
        self.shards = 0  # that have a number
        self.parts: list[list[Chunk]] = []
        self.extras: list[str] = []
        self._index = Index([], [], [])
        self._holdings: dict[Holding, int] = {}

    def add(self, name: str, shards: Sequence[ShardLayout], tied: int | None = None) -> int:
        """List a tensor, and return the number of its first shard. That of a tied one is given."""
        holding = _holding(name, shards)
        first = self.shards if tied is None else tied
        self.shards += len(shards) if tied is None else 0
        self._index.names.append(name)
        self._index.holdings.append(self._holdings.setdefault(holding, len(self._holdings)))
        self._index.firsts.append(first)
        return first

    def take(self) -> bytes:
        """Return the encoded manifest of all that has been added since the last one."""
        parts = list(map(_encode_chunks, self.parts))
        manifest = Manifest(encode(self._index), list(self._holdings), parts, self.extras)
        self._index, self._holdings, self.parts, self.extras = Index([], [], []), {}, [], []
        return encode(manifest)


def _encode_chunks(chunks: Iterable[Chunk]) -> bytes:
    return array.array("q", itertools.chain.from_iterable(chunks)).tobytes()


def _holding(name: str, shards: Sequence[ShardLayout]) -> Holding:
    boxes, wholes = [], []
    if len(shards) > 1 and any(location is None for _, _, location in shards):
        raise TypeError(f"{name!r} is a list of tensors. Say where each lies, with al.Shard.")
    for layout, itemsize, location in shards:
        shape, offset = location or (layout.shape, (0,) * len(layout.shape))
        boxes.append(Box(offset, layout.shape))
        wholes.append(layout if shape == layout.shape else layout.resized(shape, itemsize))
        if (wholes[0].dtype, wholes[0].shape) != (layout.dtype, shape):
            raise ValueError(
                f"The shards of {name!r} disagree about it: one has {wholes[0].dtype} "
                f"{wholes[0].shape}, and another {layout.dtype} {shape}."
            )
    return Holding(wholes[0], tuple(boxes))
