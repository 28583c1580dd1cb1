"""Defines where a transfer puts what it reads: in new tensors, or in the user's own."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from actorlite._data.descriptors import Chunk, Descriptor
from actorlite._data.plans import Copy, CopyPlan, Overlaps, Role, Target
from actorlite_transports.arrays import libraries, tensors
from actorlite_transports.arrays.libraries import Buffer
from actorlite_transports.arrays.streams import Streams
from actorlite_transports.memory.arena import Arena
from actorlite_transports.memory.layout import Lane, Layout
from actorlite_transports.memory.locks import Span

CPU = "cpu"
_CUPY_KINDS = ("bool", "int", "uint", "float16", "float32", "float64", "complex64", "complex128")

Wanted = Mapping[Lane, Collection[int]]  # the buffers that each lane reads
# Given a lane, a buffer and some (start, stop) in it: the address here of each, and what keeps it.
# Those that it leaves out, or gives None for, have to be copied.
Viewer = Callable[[Lane, int, list[Span]], Sequence[tuple[int, object] | None]]
# A target, the index in it at which a piece begins, the target's role, and a tensor of the piece.
Write = tuple[Target, tuple[int, ...], Role, Any]

LARGEST_COPIED = 256 << 10  # of an object's large host tensors. More are mapped copy-on-write.


class Devices(NamedTuple):
    """Decides which device a reader gets each tensor on."""

    gpus: tuple[str, ...]  # those assigned to the reader, its own device first
    asked: str | None = None  # CPU or a GPU's UUID, when the user named one

    def gpu_for(self, layout: Layout, same_process: bool) -> str | None:
        """Return the GPU that this tensor goes to, or None for the host."""
        if self.asked is not None:
            fits_gpu = layout.library == "torch" or layout.dtype.startswith(_CUPY_KINDS)
            return self.asked if self.asked != CPU and fits_gpu else None
        if layout.gpu is None or layout.gpu in self.gpus or same_process:
            return layout.gpu
        return self.gpus[0] if self.gpus else None


class Destination:
    """Receives a transfer's bytes. Its methods run one at a time on the transfer's threads."""

    streams: Streams  # those that were current when the read was asked for
    views = False  # it would rather have the producer's memory itself
    is_counted = True  # its bytes count as received

    def prepare(self, descriptor: Descriptor) -> Wanted:
        """Check the source, before anything is written, and say what is wanted of it."""
        raise NotImplementedError

    def only_queues(self, may_allocate: bool) -> bool:
        """Return whether its plan for a GPU is quick to make, and leaves nothing to `finish`."""
        return False

    def plan(self, view: Viewer) -> CopyPlan:
        """Allocate what is to be filled, and return the copies that fill it."""
        raise NotImplementedError

    def write(self, lane: Lane, writes: Iterable[Write]) -> None:
        """Have the lane's library make some detours, or on a GPU queue them."""
        raise NotImplementedError

    def finish(self) -> None:
        """Note that every copy has been made, or is queued."""

    def chunks(self) -> Sequence[Chunk]:
        """Return the chunks that it wants, once it is prepared."""
        raise NotImplementedError

    def whole_tensors(self) -> Mapping[int, Buffer]:
        """Return the tensors that it now has in their stored layout, for another read to copy."""
        return {}

    def can_clone(self, whole: Mapping[int, Buffer]) -> bool:
        """Return whether it can copy all that it wants from another read's tensors."""
        return False


class NewTensors(Destination):
    """Gives the reader tensors of its own, or views. A subclass chooses them by calling `want`."""

    copy_on_write = False  # its source is never written again, so large host tensors can be mapped

    def __init__(
        self, devices: Devices, same_process: bool, streams: Streams, arena: Arena
    ) -> None:
        self.streams = streams
        self.tensors: dict[int, Buffer] = {}  # by their index in the source
        self._devices = devices
        self._same_process = same_process
        self._arena = arena
        self._wanted: list[tuple[Chunk, Layout, Lane]] = []

    def want(self, layouts: Sequence[Layout], chunks: Sequence[Chunk]) -> Wanted:
        wanted: dict[Lane, set[int]] = {}
        self._wanted, last = [], None
        for chunk in chunks:
            if (layout := layouts[chunk[0]]) != last:
                last, here = layout, self.arrives_as(layout)
                lane = here.lane
                buffers = wanted.setdefault(lane, set())

            self._wanted.append((chunk, here, lane))
            if chunk[2]:
                buffers.add(chunk[3])
        return wanted

    def only_queues(self, may_allocate: bool) -> bool:
        return may_allocate

    def arrives_as(self, layout: Layout) -> Layout:
        return tensors.moved(layout, self._devices.gpu_for(layout, self._same_process))

    def plan(self, view: Viewer) -> CopyPlan:
        plan = CopyPlan()
        mapped = self._map(view) if self.views or self.copy_on_write else {}
        self.tensors |= mapped
        for (index, start, nbytes, buffer, offset), layout, lane in self._wanted:
            if index in mapped:
                continue
            if index not in self.tensors:
                self.tensors[index] = tensors.allocate(layout, self.streams, self._arena)
            if nbytes:
                copy = Copy(offset, self.tensors[index].address + start, nbytes)
                plan.add(lane, buffer, nbytes, (copy,))
        return plan

    def chunks(self) -> Sequence[Chunk]:
        return [chunk for chunk, _, _ in self._wanted]

    def whole_tensors(self) -> Mapping[int, Buffer]:
        return self.tensors

    def can_clone(self, whole: Mapping[int, Buffer]) -> bool:
        return all(serves(whole.get(chunk[0]), layout) for chunk, layout, _ in self._wanted)

    def _map(self, view: Viewer) -> dict[int, Buffer]:
        """Make the tensors that need no copy."""
        groups: dict[tuple[Lane, int], list[tuple[int, Layout, Span]]] = {}
        least, total = 1 if self.views else tensors.POOLED_FROM, 0
        for (index, _, nbytes, buffer, offset), layout, lane in self._wanted:
            if nbytes >= least and lane.library != "bytes" and (self.views or lane.gpu is None):
                span, total = (offset, offset + nbytes), total + nbytes
                groups.setdefault((lane, buffer), []).append((index, layout, span))
        mapped = {}
        for (lane, buffer), group in groups.items() if self.views or total > LARGEST_COPIED else ():
            places = view(lane, buffer, [span for _, _, span in group])
            for (index, layout, _), place in zip(group, places, strict=False):
                if place is not None:
                    mapped[index] = tensors.over(layout, *place, writable=not self.views)
        return mapped


class InPlace(Destination):
    """Fills the user's tensors. A subclass matches them with the source's, and has them planned."""

    overlaps: Overlaps
    names: Sequence[str]  # of the targets, by position
    tensors: Sequence[Any] | Mapping[int, Any]  # likewise

    def __init__(self, streams: Streams) -> None:
        self.streams = streams
        self._to_check: list[tuple[Target, Any, Any]] = []  # with a view of it, and what it must be

    def write(self, lane: Lane, writes: Iterable[Write]) -> None:
        library = libraries.BY_NAME[lane.library]
        library.assign(self._pairs(writes), tensors.stream_for(lane, self.streams))

    def check_shared_memory(self) -> None:
        """Once all is written, raise ValueError if targets that share memory got unequal values."""
        to_check, self._to_check = self._to_check, []
        for target, view, expected in to_check:
            library = libraries.BY_NAME[target.layout.library]
            if not library.same_bits(
                view, expected, tensors.stream_for(target.layout, self.streams)
            ):
                rival = self.names[self.overlaps.rivals[target.position]]
                raise ValueError(
                    f"{self.names[target.position]} and {rival} share memory in the target, and "
                    "the source has different values for them. Untie them in the target. It is now "
                    "partly written."
                )

    def _pairs(self, writes: Iterable[Write]) -> Iterator[tuple[Any, Any]]:
        for target, corner, role, source in writes:
            view, shape = self.tensors[target.position], tuple(source.shape)
            if shape != target.layout.shape:
                view = view[tuple(slice(at, at + n) for at, n in zip(corner, shape, strict=True))]
            if role in (Role.WRITE, Role.WRITE_AND_CHECK):
                yield view, source
            if role in (Role.CHECK, Role.WRITE_AND_CHECK):  # the source may not last until then
                expected = tensors.allocate(target.layout.resized(shape), self.streams).tensor
                self._to_check.append((target, view, expected))
                yield expected, source


def target_of(position: int, name: str, tensor: Any) -> Target:
    """Describe one of the user's tensors, or raise ValueError if it cannot be filled."""
    kind = libraries.name_of(tensor)
    assert kind is not None
    library = libraries.BY_NAME[kind]
    if reason := _why_unwritable(kind, tensor) or library.why_unreadable(tensor):
        raise ValueError(f"{name} cannot be filled: {reason}.")
    layout, address, _ = library.describe(tensor)
    return Target(
        position, address, layout, library.byte_strides(tensor), library.has_lazy_sign(tensor)
    )


def serves(source: Buffer | None, wanted: Layout) -> bool:
    """Return whether a tensor of this process can be copied straight to one of this layout."""
    return not wanted.nbytes or (source is not None and source.layout.gpu in (None, wanted.gpu))


def _why_unwritable(library: str, tensor: Any) -> str | None:
    if library == "torch":
        if not libraries.is_plain_torch(tensor):
            return "it is not a dense tensor on the CPU or a GPU"
    elif tensor.dtype.hasobject:
        return "it holds objects"
    elif library == "numpy" and not tensor.flags.writeable:
        return "it is read-only"
    strides = tensor.stride() if library == "torch" else tensor.strides
    if 0 not in strides or 0 in tensor.shape:
        return None
    expanded = any(n > 1 and not step for n, step in zip(tensor.shape, strides, strict=True))
    return "its elements overlap" if expanded else None
