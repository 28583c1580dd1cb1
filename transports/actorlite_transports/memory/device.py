"""Defines the regions that CUDA manages: GPU slabs, peers' slabs and pinned host slabs."""

import contextlib
import ctypes
import itertools
from collections.abc import Mapping

from actorlite_transports.errors import Unavailable
from actorlite_transports.memory import cuda
from actorlite_transports.memory.host import SharedSlab
from actorlite_transports.memory.region import Region

# CUpointer_attribute: BUFFER_ID, IS_LEGACY_CUDA_IPC_CAPABLE, RANGE_START_ADDR, RANGE_SIZE
_ATTRIBUTES = (ctypes.c_int * 4)(7, 10, 11, 12)
_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation
_ALREADY_MAPPED = 208  # cudaErrorAlreadyMapped: we have yet to unmap what was at its address
_PINNED_FOR_EVERY_GPU = 1  # cudaHostRegisterPortable


def ipc_handle(gpu: str, address: int) -> bytes | None:
    with cuda.on(gpu) as runtime:
        try:
            return bytes(runtime.ipcGetMemHandle(address))
        except runtime.CUDARuntimeError:
            return None  # some platforms have no IPC


def allocation_at(gpu: str, address: int) -> tuple[int, int, int] | None:
    """Return the (address, size, serial) of the cudaMalloc around `address`.

    The result is None for expandable segments, managed memory and stream-ordered pools, which have
    no IPC handle.
    """
    values = [ctypes.c_uint64() for _ in _ATTRIBUTES]
    pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
    with cuda.on(gpu):
        failed = cuda.driver().cuPointerGetAttributes(
            len(values), _ATTRIBUTES, pointers, ctypes.c_uint64(address)
        )
    serial, exportable, start, size = (value.value for value in values)
    return (start, size, serial) if exportable and not failed else None


class Serials:
    """Asks whether the allocations at some addresses are still the same ones."""

    def __init__(self, gpu: str, serials: Mapping[int, int]) -> None:
        self._gpu = gpu
        self._expected = list(serials.values())
        self._found = (ctypes.c_uint64 * len(serials))()
        self._addresses = list(map(ctypes.c_uint64, serials))
        self._slots = [ctypes.byref(self._found, 8 * n) for n in range(len(serials))]

    def unchanged(self) -> bool:
        ask, serial = cuda.driver().cuPointerGetAttribute, itertools.repeat(_ATTRIBUTES[0])
        with cuda.on(self._gpu):
            failed = any(map(ask, self._slots, serial, self._addresses))
        return not failed and self._found[:] == self._expected


class DeviceSlab(Region):
    """Holds plain cudaMalloc memory, since torch's allocator may give some that has no handle.

    It has no finalizer. Freeing it under a reader's mapping is undefined, so it is closed once
    every reader has let go, or left to the end of the process.
    """

    gpu: str

    def __init__(self, gpu: str, size: int) -> None:
        with cuda.on(gpu) as runtime:
            try:
                super().__init__(runtime.malloc(size), size, gpu)
            except runtime.CUDARuntimeError as error:
                raise MemoryError(f"{gpu} refused {size:,} bytes: {error}") from None
        self.handle = ipc_handle(gpu, self.address)

    def close(self) -> None:
        with cuda.on(self.gpu) as runtime:
            runtime.free(self.address)


class PeerDeviceSlab(Region):
    """Maps another process's GPU memory, and keeps it taken even if that process dies."""

    gpu: str
    size = 0

    def __init__(self, gpu: str, handle: bytes, size: int) -> None:
        with cuda.on(gpu) as runtime:
            try:
                super().__init__(runtime.ipcOpenMemHandle(handle), size, gpu)
            except runtime.CUDARuntimeError as error:
                passing = {_OUT_OF_MEMORY: MemoryError, _ALREADY_MAPPED: OSError}
                kind = passing.get(error.status, Unavailable)
                raise kind(f"the producer's GPU memory cannot be mapped: {error}") from None

    def __del__(self) -> None:
        if self.size:
            # After a fatal CUDA error, in a fork or at exit, there is nothing left to close.
            with contextlib.suppress(Exception), cuda.on(self.gpu) as runtime:
                runtime.ipcCloseMemHandle(self.address)


class PinnedSlab(SharedSlab):
    """Holds pinned shared memory, which a GPU writes to four times as fast as pageable."""

    sparse = False  # the GPU would go on writing to pages that we had given back

    def __init__(self, gpu: str, size: int) -> None:
        super().__init__(size)
        self.commit(0, size)
        self._pinned_by: str | None = None
        # Where pinning is refused it still serves, at the speed of pageable memory.
        with cuda.on(gpu) as runtime, contextlib.suppress(runtime.CUDARuntimeError):
            runtime.hostRegister(self.address, size, _PINNED_FOR_EVERY_GPU)
            self._pinned_by = gpu

    def close(self) -> None:
        if self._pinned_by is not None:
            with cuda.on(self._pinned_by) as runtime:
                runtime.hostUnregister(self.address)
