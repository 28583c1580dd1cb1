"""Host slabs: shared ones that hold snapshots, and private ones that reads land in."""

import contextlib
import ctypes
import errno
import io
import math
import mmap
import os
import struct
from collections.abc import Iterator

from actorlite_transports.memory.region import Region

# The mmap module keeps a descriptor open for each mapping, so libc is called directly.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]

_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_HANDLE = struct.Struct("<IIQQ")  # pid, descriptor, device, inode
# A Python that was built for an old glibc, as conda's is, lacks these and os.memfd_create.
_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC
_HUGE_PAGES = 14  # MADV_HUGEPAGE
_PATH_ONLY = 0o10000000  # O_PATH


def memory_file(name: str) -> io.FileIO:
    fd = _libc.memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return io.FileIO(fd, "r+")


def open_memory_files(name: str) -> Iterator[tuple[int, str]]:
    """Each of this user's processes that has one of this name open, and a path to open it by."""
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            ours = os.stat(f"/proc/{pid}").st_uid == os.getuid()
            for fd in os.listdir(f"/proc/{pid}/fd") if ours else ():
                with contextlib.suppress(FileNotFoundError):
                    if os.readlink(path := f"/proc/{pid}/fd/{fd}").startswith(f"/memfd:{name} "):
                        yield int(pid), path
                        break


class _Mapping(Region):
    """Unmapped with its last reference, so a tensor or a copy in progress never dangles."""

    size = 0

    def __init__(self, size: int, protection: int, flags: int, fd: int = -1) -> None:
        address = _libc.mmap(None, size, protection, flags, fd, 0)
        if address == -1:
            raise _failure(ctypes.get_errno(), size)
        super().__init__(address, size)
        self._unmap = _libc.munmap  # module globals may be gone at interpreter exit

    def __del__(self) -> None:
        if self.size:
            self._unmap(self.address, self.size)


class PrivateSlab(_Mapping):
    def __init__(self, size: int) -> None:
        _check_room(size)
        super().__init__(size, _READ_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        _libc.madvise(self.address, size, _HUGE_PAGES)


class SharedSlab(_Mapping):
    """A memfd: it has no name that could outlive us, and /dev/shm's size does not limit it."""

    def __init__(self, size: int) -> None:
        _check_room(size)
        try:
            self._file = memory_file("actorlite")
            fd = self._file.fileno()
            # Taking the pages now turns a shortage into an error here, not SIGBUS at first touch.
            os.posix_fallocate(fd, 0, size)
        except OSError as error:
            raise _failure(error.errno or errno.ENOMEM, size) from None
        super().__init__(size, _READ_WRITE, mmap.MAP_SHARED | mmap.MAP_POPULATE, fd)
        status = os.fstat(fd)
        self.handle = _HANDLE.pack(os.getpid(), fd, status.st_dev, status.st_ino)

    def __del__(self) -> None:
        super().__del__()
        if hasattr(self, "_file"):
            self._file.close()


class PeerSlab(_Mapping):
    """Another process's shared slab, read-only."""

    def __init__(self, handle: bytes, size: int) -> None:
        pid, fd, device, inode = _HANDLE.unpack(handle)
        path = f"/proc/{pid}/fd/{fd}"
        # In another pid namespace the path can name anything, so look before opening it.
        found = os.open(path, _PATH_ONLY)
        try:
            status = os.fstat(found)
            if (status.st_dev, status.st_ino) != (device, inode):
                raise FileNotFoundError(f"{path} is not the producer's shared memory")
            with open(f"/proc/self/fd/{found}", "rb", buffering=0) as file:
                super().__init__(size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno())
        finally:
            os.close(found)


def host_id() -> str:
    """The kernel, and the pid namespace: shared memory is opened through /proc, and needs both."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return f"{file.read().strip()}/{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return os.uname().nodename


def same_kernel(host: str, other: str) -> bool:
    return host.partition("/")[0] == other.partition("/")[0]


def _check_room(size: int) -> None:
    """Linux grants memory that it does not have, and kills someone later. So ask first."""
    free = available_memory()
    if size > free:
        raise MemoryError(f"the host refused {size:,} bytes: only {max(free, 0):,} are available")


def available_memory(cgroup: str = "/sys/fs/cgroup") -> float:
    free = math.inf
    with contextlib.suppress(OSError, KeyError, ValueError):
        free = _figures("/proc/meminfo")["MemAvailable:"] * 1024
    with contextlib.suppress(OSError, KeyError, ValueError):  # no container, or "max"
        with open(f"{cgroup}/memory.max") as limit, open(f"{cgroup}/memory.current") as used:
            room = int(limit.read()) - int(used.read())
        cache = _figures(f"{cgroup}/memory.stat")
        free = min(free, room + cache["active_file"] + cache["inactive_file"])
    return free


def _figures(path: str) -> dict[str, int]:
    with open(path) as file:
        return {name: int(value) for name, value, *_ in map(str.split, file)}


def _failure(code: int, size: int) -> MemoryError:
    return MemoryError(f"the host refused {size:,} bytes: {os.strerror(code)}")
