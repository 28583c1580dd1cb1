"""Plans the publishing of a mapping: which tensors are read in place, and how the rest pack."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from actorlite._core.future import Future, settled
from actorlite._data import live
from actorlite._data.allocations import Key
from actorlite._data.descriptors import Chunk
from actorlite._data.objects import Objects
from actorlite._data.pool import UNMAP_TIMEOUT
from actorlite._refs.ref import Ref
from actorlite._weights.buckets import ORIGIN, Bucket, UserMemory
from actorlite._weights.casts import FloatType
from actorlite._weights.manifest import ManifestWriter
from actorlite._weights.named import Named, describe, laid_out, pinned_address
from actorlite_transports.arrays import libraries, tensors
from actorlite_transports.arrays.libraries import Buffer
from actorlite_transports.arrays.streams import Streams
from actorlite_transports.memory import cuda, device, layout
from actorlite_transports.memory.batch import Batch, Move


def can_export(buffer: Buffer) -> bool:
    """Return whether CUDA might export it. Plain host memory cannot be mapped by a reader."""
    return buffer.layout.gpu is not None


def is_exportable(key: Key) -> bool:
    return bool(key.pieces)


class Load:
    """Lists what goes in one bucket."""

    def __init__(self, like: layout.Layout) -> None:
        self.like = like  # all of it is of this library, on this device
        self.size = 0
        self.positions = (0, 0)  # the range of the source that its tensors are in
        self.chunks: list[Chunk] = []
        self.moves: list[Move] = []
        # To be laid out or cast, each with its position and the layout that it travels in.
        self.awkward: list[tuple[int, layout.Layout, Chunk]] = []
        self._batches: dict[str | None, Batch] = {}

    def fill(self, bucket: Bucket, named: Named, streams: Streams) -> int:
        """Queue the copies on the caller's stream, and return that."""
        gpu, stream = self.like.gpu, tensors.stream_handle(self.like, streams)
        if bucket.gpu not in self._batches:
            self._batches[bucket.gpu] = Batch(self.moves, gpu, within=bucket.gpu == gpu)
        self._batches[bucket.gpu].run(bucket.address, 0, stream, (bucket, named))
        if self.awkward and bucket.gpu == gpu:
            library = libraries.BY_NAME[self.like.library]
            with cuda.on_if_any(gpu), tensors.on_stream(self.like, streams):  # `_pairs` may copy
                library.assign(self._pairs(bucket, named), tensors.stream_for(self.like, streams))
            return stream
        for position, travels, (_, start, nbytes, _, offset) in self.awkward:
            with tensors.on_stream(self.like, streams):
                copy = laid_out(Buffer(travels, 0, named.tensors[position]))
            Batch([(offset, start, nbytes)], gpu, False).run(
                bucket.address, copy.address, stream, (bucket, copy)
            )
        return stream

    def _pairs(self, bucket: Bucket, named: Named) -> Iterator[tuple[Any, Any]]:
        """Yield each awkward chunk's place in the bucket, and its elements."""
        rows: dict[str, Any] = {}  # the whole bucket, by dtype
        for position, travels, (_, start, nbytes, _, offset) in self.awkward:
            size, tensor = travels.itemsize, named.tensors[position]
            if travels.dtype not in rows:
                row = travels.resized((bucket.size // size,))
                rows[travels.dtype] = tensors.over(row, bucket.address, bucket).tensor
            place = rows[travels.dtype][offset // size : (offset + nbytes) // size]
            if nbytes == travels.nbytes:
                yield place.reshape(travels.shape), tensor
            else:
                yield place, tensor.reshape(-1)[start // size : (start + nbytes) // size]


class SourcePlan:
    """Serves for as long as the source's fingerprint stays the same and its memory is not freed.

    Readers keep what they read in place mapped, as mapping costs more than copying. So that this
    pins no memory, the plan ends, and waits for them to unmap, when any such tensor is freed.
    """

    def __init__(
        self, objects: Objects, named: Named, bucket_bytes: int | None, dtype: FloatType | None
    ) -> None:
        """With no `bucket_bytes` it is for snapshots: one load for each device."""
        self.key = objects.links.next_id()
        self.fingerprint = named.fingerprint()
        self.bucket_bytes = bucket_bytes
        self.dtype = dtype
        self.loads: list[Load] = []
        self.in_place: Ref[Any] | None = None
        self.queues: dict[tuple[str, str | None], layout.Layout] = {}  # one of each kind
        self.pinned = pinned_address(named)
        self._objects = objects
        self._ended = False
        self._allocations: dict[Key, int] = {}  # and the span of each
        self._watches: list[weakref.ref[Any]] = []
        whole, in_place, packed = self._sort(named)
        self._serials = [
            device.Serials(
                gpu, (p for key in self._allocations if key.gpu == gpu for p in key.pieces)
            )
            for gpu in {key.gpu for key in self._allocations if key.gpu is not None}
        ]
        for group in packed.values():
            self._pack(group)
        if in_place:
            store, keys = objects.store, list(self._allocations)
            self.in_place, _ = store.add(
                UserMemory(objects.pool.arenas, store.allocations, keys), 0, ORIGIN
            )
        whole.parts = [in_place] * bool(in_place) + [load.chunks for load in self.loads] or [[]]
        whole.extras = list(named.extras)
        self.manifest = whole.take()

    def serves(self, named: Named, bucket_bytes: int | None, dtype: FloatType | None) -> bool:
        if self._ended or (self.bucket_bytes, self.dtype) != (bucket_bytes, dtype):
            return False
        if not named.fits(self.fingerprint) or named.first_short(self.fingerprint) is not None:
            return False
        # resize_() frees memory under a storage that lives on, and the address may come back.
        return all(serials.unchanged() for serials in self._serials)

    def end(self) -> Future[None]:
        """End the plan. The future is settled once no reader has the source mapped."""
        ref, self.in_place, self._watches, self._ended = self.in_place, None, [], True
        if ref is None or self._objects.table.forked:
            return settled(None)
        ended = self._objects.withdraw(ref._id[1], "The weights", None)
        ended.subscribe(lambda: ref)  # the store knows it by this ref
        return ended

    def _sort(
        self, named: Named
    ) -> tuple[ManifestWriter, list[Chunk], dict[Any, list[tuple[int, int, Buffer]]]]:
        whole, in_place = ManifestWriter(), list[Chunk]()
        packed: dict[Any, list[tuple[int, int, Buffer]]] = {}
        key = Key(0, 0)
        on_freed = _weakly(self._on_freed)
        for number, position, buffer in self._list(named, whole):
            kind, nbytes = (buffer.layout.library, buffer.layout.gpu), buffer.layout.nbytes
            self.queues.setdefault(kind, buffer.layout)
            if self.bucket_bytes is not None and buffer.address and nbytes and can_export(buffer):
                if not key.address <= buffer.address <= key.address + key.size - nbytes:
                    key = live.locate(buffer)
                if is_exportable(key):
                    span = self._allocations.setdefault(key, len(self._allocations))
                    in_place.append((number, 0, nbytes, span, buffer.address - key.address))
                    self._watches.append(weakref.ref(_owner(buffer), on_freed))
                    continue
            if nbytes:
                packed.setdefault(kind, []).append((number, position, buffer))
        return whole, in_place, packed

    def _list(self, named: Named, writer: ManifestWriter) -> Iterator[tuple[int, int, Buffer]]:
        """Add the names to a manifest, and yield each shard that is not tied to an earlier one."""
        seen: dict[object, int] = {}
        locations = named.all_locations()
        for name, positions in named.by_name():
            buffers, shards, views = [], [], []
            for position in positions:
                buffer, itemsize = describe(name, named.tensors[position], self.dtype)
                buffers.append((position, buffer))
                shards.append((buffer.layout, itemsize, locations[position]))
                views.append(
                    (buffer.address or _identity(buffer), buffer.layout, locations[position])
                )
            tied = seen.get(key := tuple(views))
            seen[key] = first = writer.add(name, shards, tied)
            for number, (position, buffer) in enumerate(buffers if tied is None else (), first):
                yield number, position, buffer

    def _pack(self, group: list[tuple[int, int, Buffer]]) -> None:
        limit, load, first = self.bucket_bytes or 1 << 62, None, 0
        for number, position, buffer in group:
            start = 0
            while left := buffer.layout.nbytes - start:
                if load is None or load.size == limit:
                    self.loads.append(load := Load(buffer.layout))
                    first = position
                load.positions = first, position + 1
                nbytes = min(left, limit - load.size)
                load.chunks.append((number, start, nbytes, 0, load.size))
                if buffer.address:
                    load.moves.append((load.size, buffer.address + start, nbytes))
                else:
                    load.awkward.append((position, buffer.layout, load.chunks[-1]))
                start += nbytes
                load.size += layout.round_up(nbytes)

    def _on_freed(self) -> None:
        with contextlib.suppress(RuntimeError):  # on the I/O thread, which may not wait
            self.end().block(UNMAP_TIMEOUT)


def _weakly(method: Callable[[], None]) -> Callable[[object], None]:
    target = weakref.WeakMethod(method)

    def callback(_: object) -> None:
        if (alive := target()) is not None:
            alive()

    return callback


def _identity(buffer: Buffer) -> object:
    """Return what is equal for two tensors only if they are the same view of the same memory."""
    library, tensor = libraries.BY_NAME[buffer.layout.library], buffer.tensor
    return library.describe(tensor)[:2], library.byte_strides(tensor), library.has_lazy_sign(tensor)


def _owner(buffer: Buffer) -> Any:
    """Return the object that lives exactly as long as the tensor's memory."""
    if buffer.layout.library == "torch":
        return buffer.tensor.untyped_storage()
    return buffer.tensor if buffer.tensor.base is None else buffer.tensor.base
