"""Copies tensors into this process's arenas, and stages stored bytes for routes that need it."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from actorlite_transports import cuda, layout, memory, tensors
from actorlite_transports.arena import Arena, Block
from actorlite_transports.host import PrivateSlab, SharedSlab
from actorlite_transports.interface import Unavailable
from actorlite_transports.layout import Layout
from actorlite_transports.tensors import Flat

_GIL_SLICE = 8 << 20  # a copy between Python buffers holds the GIL, so it goes in slices

log = logging.getLogger("actorlite")


class Arenas:
    """All of one process's pooled memory. Safe on any thread."""

    def __init__(self, on_growth: Callable[[], None]) -> None:
        self._on_growth = on_growth
        self.shared = Arena(SharedSlab, on_growth)
        self.landing = Arena(PrivateSlab, on_growth)
        self._devices: dict[str, Arena] = {}

    def device(self, gpu: str) -> Arena:
        if gpu not in self._devices:
            arena = Arena(functools.partial(cuda.DeviceSlab, gpu), self._on_growth)
            self._devices.setdefault(gpu, arena)
        return self._devices[gpu]

    def of_store(self) -> list[Arena]:
        return [self.shared, *self._devices.values()]

    def all(self) -> list[Arena]:
        return [self.landing, *self.of_store()]


class Span(NamedTuple):
    """Where one stored tensor lies."""

    layout: Layout
    region: memory.Region
    offset: int


class Snapshot:
    """A copy of some tensors, one block for each device. Not to be read before `fences` pass."""

    def __init__(self, arenas: Arenas, flats: Sequence[Flat]) -> None:
        self.fences: list[cuda.Fence] = []
        self._arenas = arenas
        self._blocks: list[Block] = []
        by_device: dict[str | None, dict[int, Flat]] = {}
        for index, flat in enumerate(flats):
            by_device.setdefault(flat.layout.gpu, {})[index] = flat
        # Everything is allocated before anything is queued: a shortage then leaves no copy
        # running into a block that has gone back to its arena.
        places = [self._allocate(gpu, list(group.values())) for gpu, group in by_device.items()]
        spans: dict[int, Span] = {}
        for group, (block, offsets) in zip(by_device.values(), places, strict=True):
            self._fill(block, offsets, list(group.values()))
            for (index, flat), offset in zip(group.items(), offsets, strict=True):
                spans[index] = Span(flat.layout, block.region, block.offset + offset)
        self.spans = [spans[index] for index in range(len(flats))]

    def _allocate(self, gpu: str | None, flats: list[Flat]) -> tuple[Block, list[int]]:
        offsets, size = layout.pack(flat.layout.nbytes for flat in flats)
        block = None
        if gpu is not None:
            try:
                block = self._arenas.device(gpu).allocate(size)
            except Unavailable as error:
                _note_detour(str(error))
            except MemoryError:
                _note_detour(f"{gpu} is full")
        self._blocks.append(block or self._arenas.shared.allocate(size))
        return self._blocks[-1], offsets

    def _fill(self, block: Block, offsets: list[int], flats: list[Flat]) -> None:
        targets = [block.address + offset for offset in offsets]
        gpu = block.region.gpu
        if gpu is None:
            for target, flat in zip(targets, flats, strict=True):
                _copy_to_host(target, flat)
            return
        import torch

        stream = torch.cuda.current_stream(cuda.index_of(gpu))
        for flat in flats:
            # Freed on another stream, its memory could be reused before our copy has run.
            flat.tensor.record_stream(stream)
        copies = ((t, f.address, f.layout.nbytes) for t, f in zip(targets, flats, strict=True))
        cuda.enqueue_copies(gpu, stream.cuda_stream, copies)
        self.fences.append(cuda.Fence(gpu, stream.cuda_stream))

    def stage(self, ranges: Sequence[tuple[int, int, int]]) -> Block:
        """Pack (tensor, start, nbytes) ranges of one GPU into shared memory. Blocks meanwhile."""
        offsets, size = layout.pack(nbytes for _, _, nbytes in ranges)
        block = self._arenas.shared.allocate(size)
        copies = []
        for (index, start, nbytes), offset in zip(ranges, offsets, strict=True):
            span = self.spans[index]
            copies.append(
                (block.address + offset, span.region.address + span.offset + start, nbytes)
            )
        gpu = self.spans[ranges[0][0]].region.gpu
        assert gpu is not None
        cuda.enqueue_copies(gpu, cuda.side_stream(gpu), copies)
        cuda.Fence(gpu, cuda.side_stream(gpu)).wait()
        return block


def flatten_bytes(chunks: Sequence[Any]) -> Flat:
    """Buffers that are stored, and later read, as one run of bytes."""
    nbytes = sum(map(len, chunks))
    return Flat(Layout("bytes", "", (nbytes,), (1,), nbytes), 0, chunks)


def _copy_to_host(target: int, flat: Flat) -> None:
    nbytes = flat.layout.nbytes
    if not nbytes:
        return
    if flat.layout.library == "bytes":
        for chunk in flat.tensor:
            for start in range(0, len(chunk), _GIL_SLICE):
                piece = memoryview(chunk)[start : start + _GIL_SLICE]
                memory.window(target, len(piece))[:] = piece
                target += len(piece)
    elif flat.layout.gpu is not None:
        tensors.wrap(flat.layout, memory.window(target, nbytes)).copy_(flat.tensor.detach())
    else:
        memory.copy(target, flat.address, nbytes)


@functools.cache
def _note_detour(reason: str) -> None:
    log.warning("GPU tensors are being stored in host memory, which is slower: %s", reason)
