"""Exports and maps expandable segments, which are runs of small allocations side by side.

They have no IPC handle. Each piece is exported as a file descriptor instead.
"""

import contextlib
import ctypes
from collections.abc import Iterator, Sequence

from actorlite_transports.memory import cuda, device
from actorlite_transports.memory.driver import CudaError, check, library, value_of
from actorlite_transports.memory.region import Piece, Region

_DESCRIPTOR = 1  # CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
_DEVICE, _READ_WRITE = 1, 3  # CU_MEM_LOCATION_TYPE_DEVICE, CU_MEM_ACCESS_FLAGS_PROT_READWRITE
_Properties = ctypes.c_int * 16  # CUmemAllocationProp, whose second field has the handle types


def pieces_under(gpu: str, address: int, nbytes: int) -> tuple[Piece, ...]:
    """Return the pieces that some bytes lie in, or none if those cannot be exported."""
    with contextlib.suppress(CudaError), cuda.on(gpu) as cu:
        with _retained(address) as handle:
            check(cu.cuMemGetAllocationPropertiesFromHandle(properties := _Properties(), handle))
        if properties[1] & _DESCRIPTOR:
            return tuple(_walk(address, address + nbytes))
    return ()


def export(gpu: str, piece: Piece) -> int:
    """Return a new file descriptor for a piece, or raise LookupError if that has been freed."""
    with cuda.on(gpu) as cu, _retained(piece.address) as handle:
        if device.piece_at(piece.address) != piece:
            raise LookupError("its memory has been freed")
        check(cu.cuMemExportToShareableHandle(fd := ctypes.c_int(), handle, _DESCRIPTOR, 0))
    return fd.value


def _walk(address: int, stop: int) -> Iterator[Piece]:
    while address < stop:
        yield (piece := device.piece_at(address))
        address = piece.address + piece.size


@contextlib.contextmanager
def _retained(address: int) -> Iterator[int]:
    handle = value_of(library().cuMemRetainAllocationHandle, address)
    try:
        yield handle
    finally:
        library().cuMemRelease(handle)


class PeerSegment(Region):
    """Maps another process's pieces side by side, for `gpu` to read. It keeps them taken."""

    gpu: str
    size = 0

    def __init__(self, gpu: str, size: int) -> None:
        self._mapped: list[tuple[int, int]] = []
        self.filled = 0
        with cuda.on(gpu) as cu:
            super().__init__(value_of(cu.cuMemAddressReserve, size, 0, 0, 0), size, gpu)

    def add(self, sizes: Sequence[int], descriptors: Sequence[int]) -> None:
        """Map the next pieces. The caller closes the descriptors."""
        with cuda.on(self.gpu) as cu:
            for size, fd in zip(sizes, descriptors, strict=True):
                handle = value_of(cu.cuMemImportFromShareableHandle, fd, _DESCRIPTOR)
                try:
                    check(cu.cuMemMap(self.address + self.filled, size, 0, handle, 0))
                finally:
                    cu.cuMemRelease(handle)
                self._mapped.append((self.address + self.filled, size))
                self.filled += size
            if self.filled == self.size:
                access = (ctypes.c_int * 3)(_DEVICE, cuda.index_of(self.gpu), _READ_WRITE)
                check(cu.cuMemSetAccess(self.address, self.size, access, 1))

    def __del__(self) -> None:
        if self.size:
            with contextlib.suppress(Exception), cuda.on(self.gpu) as cu:  # as for a peer's slab
                for address, size in self._mapped:
                    cu.cuMemUnmap(address, size)
                cu.cuMemAddressFree(self.address, self.size)
