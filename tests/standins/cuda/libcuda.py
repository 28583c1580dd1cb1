"""Stands in for CUDA's driver on a host with eight GPUs. Their memory is shared host memory.

GPUs 0 to 3 have peer access, as do 4 to 7. It records contexts, peer access and copies, and
refuses a kernel any memory that the current GPU cannot reach. All work is done at once.
"""

import ctypes
import itertools
import mmap
import os
import struct
import threading
from types import SimpleNamespace

PIECE = 2 << 20  # of an expandable segment
INVALID_VALUE, NOT_STARTED, NO_PEER_ACCESS = 1, 3, 217

contexts = set()  # GPUs, by physical index, as all of these are
peer_access = set()  # (from, to)
copies = []  # (how, the source's GPU, the target's GPU)
refusals = []  # the GPUs whose memory could not be mapped

_mask = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7")
visible = [int(entry) for entry in _mask.split(",") if entry]
_started, _thread, _serials = [], threading.local(), itertools.count(1)
_memory = {}  # by address
_libc = ctypes.CDLL(None)
_libc.mmap.restype = ctypes.c_uint64
_libc.mmap.argtypes = [ctypes.c_uint64, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_uint64, ctypes.c_size_t]


def current():
    """As in CUDA's runtime, a thread that has selected nothing uses the first GPU."""
    return getattr(_thread, "gpu", visible[0])


def allocate(size, expandable=False):
    contexts.add(gpu := current())
    step = PIECE if expandable else size
    start = _reserve(-(-size // step) * step)
    for address in range(start, start + size, step):
        os.ftruncate(fd := _libc.memfd_create(b"gpu-%d" % gpu, 1), step)
        _map(address, step, fd, expandable)
    return start


def _reserve(size):
    return _libc.mmap(0, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)


def _gpu_of(fd):
    return int(os.readlink(f"/proc/self/fd/{fd}").removeprefix("/memfd:gpu-")[0])


def _map(address, size, fd, expandable):
    _libc.mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | 0x10, fd, 0)
    found = {"gpu": _gpu_of(fd), "mapped_for": current(), "serial": next(_serials)}
    _memory[address] = SimpleNamespace(at=address, size=size, fd=fd, expandable=expandable, **found)


def _around(address):
    return next((m for m in list(_memory.values()) if m.at <= address < m.at + m.size), None)


def _reach(gpu):
    if gpu // 4 != current() // 4:
        refusals.append(gpu)
        return NO_PEER_ACCESS
    if gpu != current():
        peer_access.add((current(), gpu))
    return 0


def _copy(how, target, source, nbytes):
    ends = [_around(source), _around(target)]
    assert how != "kernel" or all(end.mapped_for == current() for end in ends)
    copies.append((how, *(end and end.gpu for end in ends)))
    ctypes.memmove(target, source, nbytes)
    if "{1}>{2}".format(*copies[-1]) == os.environ.get("STAND_IN_FAULTY"):
        ctypes.memset(target + nbytes // 2, 0xA5, 1)


def _answer(out, value):
    out.value = value
    return 0


def _succeed(*_):
    return 0


def _make_handle(out, *_):
    return _answer(out, 1000 + next(_serials))


cuCtxSynchronize = cuThreadExchangeStreamCaptureMode = cuStreamQuery = _succeed
cuEventRecord = cuEventQuery = cuEventSynchronize = cuEventDestroy_v2 = _succeed
cuMemHostRegister_v2 = cuMemHostUnregister = cuGetErrorName = cuDriverGetVersion = _succeed
cuStreamCreate = cuEventCreate = cuModuleLoadData = cuModuleGetFunction = _make_handle


def cuInit(_):
    _started.append(True)
    return 0


def cuDeviceGetCount(out):
    return _answer(out, len(visible)) if _started else NOT_STARTED


def cuDeviceGetUuid_v2(out, index):
    out.raw = bytes([visible[index]] * 16)
    return 0


def cuDeviceCanAccessPeer(out, index, peer):
    return _answer(out, visible[index] // 4 == visible[peer] // 4)


def cuDevicePrimaryCtxGetState(index, _, active):
    return _answer(active, visible[index] in contexts)


def cuDevicePrimaryCtxRetain(out, index):
    contexts.add(visible[index])
    return _answer(out, 1 + visible[index])


def cuCtxGetCurrent(out):
    return _answer(out, 1 + getattr(_thread, "gpu", -1))


def cuCtxSetCurrent(context):
    _thread.gpu = context - 1
    return 0


def cuCtxEnablePeerAccess(context, _):
    return _reach(context - 1)


def cuMemcpyAsync(target, source, nbytes, _):
    _copy("memcpy", target, source, nbytes)
    return 0


def cuLaunchKernel(_, rows, *rest):
    table, target, source = (ctypes.c_uint64.from_address(at).value for at in rest[-2])
    for to, of, nbytes in struct.iter_unpack("3Q", ctypes.string_at(table, 24 * rows)):
        _copy("kernel", (target + to) % 2**64, (source + of) % 2**64, nbytes)
    return 0


def cuMemAlloc_v2(out, size):
    return _answer(out, allocate(size))


def cuMemFree_v2(address, *_):
    os.close((found := _memory.pop(address)).fd)
    return 0 if found.expandable else _libc.munmap(address, found.size)


cuIpcCloseMemHandle = cuMemUnmap = cuMemFree_v2


def cuMemGetAddressRange_v2(start, size, address):
    found = _around(address)
    return _answer(start, found.at) or _answer(size, found.size)


def cuPointerGetAttribute(out, attribute, address):
    if (found := _around(getattr(address, "value", address))) is None:
        return INVALID_VALUE
    return _answer(out, {2: 2, 7: found.serial, 10: not found.expandable}[attribute])


def cuIpcGetMemHandle(out, address):
    struct.pack_into("3Q", out, 0, os.getpid(), _memory[address].fd, _memory[address].size)
    return 0


def cuIpcOpenMemHandle_v2(out, handle, _):
    pid, theirs, size = struct.unpack_from("3Q", handle)
    fd = os.open(f"/proc/{pid}/fd/{theirs}", os.O_RDWR)
    if code := _reach(_gpu_of(fd)):
        os.close(fd)
        return code
    _map(address := _reserve(size), size, fd, False)
    return _answer(out, address)


# A piece's handle is a descriptor of its file.


def cuMemRetainAllocationHandle(out, address):
    found = _around(address)
    return _answer(out, os.dup(found.fd)) if found and found.expandable else INVALID_VALUE


def cuMemGetAllocationPropertiesFromHandle(out, _):
    out[1] = 1
    return 0


def cuMemExportToShareableHandle(out, handle, *_):
    return _answer(out, os.dup(handle))


def cuMemImportFromShareableHandle(out, fd, _):
    return _answer(out, os.dup(fd))


def cuMemRelease(handle):
    os.close(handle)
    return 0


def cuMemAddressReserve(out, size, *_):
    return _answer(out, _reserve(size))


def cuMemAddressFree(address, size):
    return _libc.munmap(address, size)


def cuMemMap(address, size, _, handle, __):
    _map(address, size, os.dup(handle), True)
    return 0


def cuMemSetAccess(address, *_):
    return _reach(_memory[address].gpu)
