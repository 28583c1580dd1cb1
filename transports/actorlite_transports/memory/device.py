"""Defines the regions that CUDA manages: GPU slabs, peers' slabs and pinned host slabs."""

import contextlib
import itertools
from collections.abc import Iterable
from ctypes import c_uint64

from actorlite_transports.errors import Unavailable
from actorlite_transports.memory import cuda, driver
from actorlite_transports.memory.driver import CudaError, IpcHandle, check, value_of
from actorlite_transports.memory.host import SharedSlab
from actorlite_transports.memory.region import Piece, Region

_SERIAL, _HAS_IPC_HANDLE = 7, 10  # CU_POINTER_ATTRIBUTE_: BUFFER_ID, IS_LEGACY_CUDA_IPC_CAPABLE
_WITH_PEER_ACCESS = 1  # CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
_PINNED_FOR_EVERY_GPU = 1  # CU_MEMHOSTREGISTER_PORTABLE
# An address is already mapped if we have yet to unmap what was there before.
_PASSING = {driver.OUT_OF_MEMORY: MemoryError, driver.ALREADY_MAPPED: OSError}


def ipc_handle(gpu: str, address: int) -> bytes | None:
    with cuda.on(gpu) as cu:
        failed = cu.cuIpcGetMemHandle(handle := IpcHandle(), address)
    return None if failed else bytes(handle)  # some platforms have no IPC


def allocation_at(gpu: str, address: int) -> Piece | None:
    """Return the cudaMalloc around `address`.

    The result is None for expandable segments, managed memory and stream-ordered pools, which have
    no IPC handle.
    """
    with cuda.on(gpu) as cu:
        failed = cu.cuPointerGetAttribute(has_handle := c_uint64(), _HAS_IPC_HANDLE, address)
        return None if failed or not has_handle else piece_at(address)


def piece_at(address: int) -> Piece:
    """Return the allocation around an address of the current GPU."""
    cu = driver.library()
    check(cu.cuMemGetAddressRange_v2(start := c_uint64(), size := c_uint64(), address))
    return Piece(start.value, size.value, value_of(cu.cuPointerGetAttribute, _SERIAL, address))


class Serials:
    """Asks whether some allocations are still there."""

    def __init__(self, gpu: str, pieces: Iterable[Piece]) -> None:
        serials = {piece.address: piece.serial for piece in pieces}
        self._gpu = gpu
        self._expected = list(serials.values())
        self._found = (c_uint64 * len(serials))()
        self._addresses = list(map(c_uint64, serials))
        self._slots = [c_uint64.from_buffer(self._found, 8 * n) for n in range(len(serials))]

    def unchanged(self) -> bool:
        with cuda.on(self._gpu) as cu:
            ask = cu.cuPointerGetAttribute
            failed = any(map(ask, self._slots, itertools.repeat(_SERIAL), self._addresses))
        return not failed and self._found[:] == self._expected


def refusal_to_map(error: CudaError) -> Exception:
    kind = _PASSING.get(error.code, Unavailable)
    return kind(f"the producer's GPU memory cannot be mapped: {error}")


class DeviceSlab(Region):
    """Holds plain cudaMalloc memory, since torch's allocator may give some that has no handle.

    It has no finalizer. Freeing it under a reader's mapping is undefined, so it is closed once
    every reader has let go, or left to the end of the process.
    """

    gpu: str

    def __init__(self, gpu: str, size: int) -> None:
        try:
            with cuda.on(gpu) as cu:
                super().__init__(value_of(cu.cuMemAlloc_v2, size), size, gpu)
        except CudaError as error:
            raise MemoryError(f"{gpu} refused {size:,} bytes: {error}") from None
        self.handle = ipc_handle(gpu, self.address)

    def close(self) -> None:
        with cuda.on(self.gpu) as cu:
            check(cu.cuMemFree_v2(self.address))


class PeerDeviceSlab(Region):
    """Maps another process's GPU memory, and keeps it taken even if that process dies.

    `gpu` is ours. The memory may be on another, even one that this process cannot see.
    """

    gpu: str
    size = 0

    def __init__(self, gpu: str, handle: bytes, size: int) -> None:
        try:
            with cuda.on(gpu) as cu:
                known = IpcHandle.from_buffer_copy(handle)
                address = value_of(cu.cuIpcOpenMemHandle_v2, known, _WITH_PEER_ACCESS)
        except CudaError as error:
            raise refusal_to_map(error) from None
        super().__init__(address, size, gpu)

    def __del__(self) -> None:
        if self.size:
            # After a fatal CUDA error, in a fork or at exit, there is nothing left to close.
            with contextlib.suppress(Exception), cuda.on(self.gpu) as cu:
                cu.cuIpcCloseMemHandle(self.address)


class PinnedSlab(SharedSlab):
    """Holds pinned shared memory, which a GPU writes to four times as fast as pageable."""

    sparse = False  # the GPU would go on writing to pages that we had given back

    def __init__(self, gpu: str, size: int) -> None:
        super().__init__(size)
        self.commit(0, size)
        with cuda.on(gpu) as cu:
            refused = cu.cuMemHostRegister_v2(self.address, size, _PINNED_FOR_EVERY_GPU)
        self._pinned_by = None if refused else gpu  # it serves either way, though more slowly

    def close(self) -> None:
        if self._pinned_by is not None:
            with cuda.on(self._pinned_by) as cu:
                check(cu.cuMemHostUnregister(self.address))
