"""Plans the publishing of a mapping: which tensors are read in place, and how the rest pack."""

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

from actorlite._core.future import Future, settled
from actorlite._data import live
from actorlite._data.allocations import Key
from actorlite._data.descriptors import Chunk
from actorlite._data.objects import Objects
from actorlite._data.pool import UNMAP_TIMEOUT
from actorlite._refs.ref import Ref
from actorlite._weights import manifest
from actorlite._weights.buckets import ORIGIN, Bucket, UserMemory
from actorlite._weights.manifest import Manifest, Named
from actorlite_transports.arrays import tensors
from actorlite_transports.arrays.libraries import Buffer
from actorlite_transports.arrays.streams import Streams
from actorlite_transports.memory import device, layout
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
        self.awkward: list[tuple[int, Chunk]] = []  # to be laid out first, with their positions
        self._batches: dict[str | None, Batch] = {}

    def fill(self, bucket: Bucket, named: Named, streams: Streams) -> int:
        """Queue the copies on the caller's stream, and return that."""
        gpu, stream = self.like.gpu, tensors.stream_handle(self.like, streams)
        if bucket.gpu not in self._batches:
            self._batches[bucket.gpu] = Batch(self.moves, gpu, within=bucket.gpu == gpu)
        self._batches[bucket.gpu].run(bucket.address, 0, stream, (bucket, named))
        for position, (_, start, nbytes, _, offset) in self.awkward:
            with tensors.on_stream(self.like, streams):
                copy = manifest.laid_out(manifest.describe("", named.tensors[position]))
            Batch([(offset, start, nbytes)], gpu, False).run(
                bucket.address, copy.address, stream, (bucket, copy)
            )
        return stream


class SourcePlan:
    """Serves for as long as the source's fingerprint stays the same and its memory is not freed.

    Readers keep what they read in place mapped, as mapping costs more than copying. So that this
    pins no memory, the plan ends, and waits for them to unmap, when any such tensor is freed.
    """

    def __init__(self, objects: Objects, named: Named, bucket_bytes: int | None) -> None:
        """With no `bucket_bytes` it is for snapshots: one load for each device."""
        self.key = objects.links.next_id()
        self.fingerprint = named.fingerprint()
        self.bucket_bytes = bucket_bytes
        self.loads: list[Load] = []
        self.in_place: Ref[Any] | None = None
        self.queues: dict[tuple[str, str | None], layout.Layout] = {}  # one of each kind
        self.pinned = manifest.pinned_address(named)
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
        self.manifest = manifest.encode(whole)

    def serves(self, named: Named, bucket_bytes: int | None) -> bool:
        if self._ended or self.bucket_bytes != bucket_bytes or not named.fits(self.fingerprint):
            return False
        if named.first_short(self.fingerprint) is not None:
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
    ) -> tuple[Manifest, list[Chunk], dict[Any, list[tuple[int, int, Buffer]]]]:
        whole, in_place, seen = Manifest(), list[Chunk](), dict[object, int]()
        packed: dict[Any, list[tuple[int, int, Buffer]]] = {}
        key = Key(0, 0)
        on_freed = _weakly(self._on_freed)
        for position, (name, tensor) in enumerate(zip(named.names, named.tensors, strict=True)):
            buffer = manifest.describe(name, tensor)
            view, nbytes = (buffer.address or -position, buffer.layout), buffer.layout.nbytes
            number = seen.setdefault(view, len(whole.layouts))
            whole.names.append((name, number))
            if number < len(whole.layouts):
                continue
            whole.layouts.append(buffer.layout)
            kind = buffer.layout.library, buffer.layout.gpu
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
                    load.awkward.append((position, load.chunks[-1]))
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


def _owner(buffer: Buffer) -> Any:
    """Return the object that lives exactly as long as the tensor's memory."""
    if buffer.layout.library == "torch":
        return buffer.tensor.untyped_storage()
    return buffer.tensor if buffer.tensor.base is None else buffer.tensor.base
