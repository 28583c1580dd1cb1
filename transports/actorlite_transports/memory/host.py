"""Defines host slabs: shared ones that hold snapshots, and private ones that reads land in."""

import contextlib
import ctypes
import errno
import io
import itertools
import mmap
import os
import struct
from collections.abc import Iterator

from actorlite_transports.memory import locks
from actorlite_transports.memory.limits import available_memory
from actorlite_transports.memory.locks import Span
from actorlite_transports.memory.region import Region

# The mmap module keeps a descriptor open for each mapping, so libc is called directly.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.mprotect.argtypes = _libc.madvise.argtypes
_libc.munlock.argtypes = _libc.munmap.argtypes
_libc.mremap.restype = ctypes.c_ssize_t
_libc.mremap.argtypes = [ctypes.c_void_p, *[ctypes.c_size_t] * 2, ctypes.c_int, ctypes.c_void_p]
_libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_long, ctypes.c_long]

NO_ACCESS, NO_RESERVE = 0, 0x4000  # PROT_NONE, MAP_NORESERVE

_READ_WRITE = mmap.PROT_READ | mmap.PROT_WRITE
_HANDLE = struct.Struct("<IIQQ")  # pid, descriptor, device, inode
# A Python that was built for an old glibc, as conda's is, lacks these and os.memfd_create.
_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC
_HUGE_PAGES, _NO_HUGE_PAGES = 14, 15  # MADV_HUGEPAGE, MADV_NOHUGEPAGE
_POPULATE = 23  # MADV_POPULATE_WRITE, which does nothing before Linux 5.14
_PUNCH_HOLE = 3  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE
_PATH_ONLY = 0o10000000  # O_PATH
_MOVE_TO = 3  # MREMAP_MAYMOVE | MREMAP_FIXED


_admitted: dict[object, int] = {}  # bytes that have passed the check, and are not resident yet


def memory_file(name: str) -> io.FileIO:
    fd = _libc.memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return io.FileIO(fd, "r+")


def handle_of(file: io.FileIO) -> bytes:
    """Return what another process on this host needs to open a memory file of ours."""
    status = os.fstat(file.fileno())
    return _HANDLE.pack(os.getpid(), file.fileno(), status.st_dev, status.st_ino)


def open_by_handle(handle: bytes, mode: str = "r") -> io.FileIO:
    """Open another process's memory file."""
    pid, fd, device, inode = _HANDLE.unpack(handle)
    path = f"/proc/{pid}/fd/{fd}"
    # In another pid namespace the path can name anything, so look before opening it.
    found = os.open(path, _PATH_ONLY)
    try:
        status = os.fstat(found)
        if (status.st_dev, status.st_ino) != (device, inode):
            raise FileNotFoundError(f"{path} is not the producer's shared memory")
        return io.FileIO(f"/proc/self/fd/{found}", mode)
    finally:
        os.close(found)


def punch_hole(file: io.FileIO, offset: int, nbytes: int) -> bool:
    """Give pages of a memory file back to the system, and return whether that worked."""
    return not _libc.fallocate(file.fileno(), _PUNCH_HOLE, offset, nbytes)


def forbid_access(address: int, nbytes: int) -> None:
    _libc.mprotect(address, nbytes, NO_ACCESS)


def open_memory_files(name: str) -> Iterator[tuple[int, str]]:
    """Yield the pid and a path for each of this user's processes that has such a file open."""
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            ours = os.stat(f"/proc/{pid}").st_uid == os.getuid()
            for fd in os.listdir(f"/proc/{pid}/fd") if ours else ():
                with contextlib.suppress(FileNotFoundError):
                    if os.readlink(path := f"/proc/{pid}/fd/{fd}").startswith(f"/memfd:{name} "):
                        yield int(pid), path
                        break


class Mapping(Region):
    """Unmaps its memory with its last reference, so that no tensor or copy ever dangles."""

    size = 0

    def __init__(self, size: int, protection: int, flags: int, fd: int = -1) -> None:
        address = _libc.mmap(None, size, protection, flags, fd, 0)
        if address == -1:
            raise _failure(ctypes.get_errno(), size)
        super().__init__(address, size)
        self._unmap = _libc.munmap  # module globals may be gone at interpreter exit

    def discard(self, start: int, stop: int) -> None:
        """Drop the pages that this process has written in a private mapping."""
        _libc.munlock(self.address + start, stop - start)
        if _libc.madvise(self.address + start, stop - start, mmap.MADV_DONTNEED):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def move_to(self, address: int) -> None:
        """Replace what is mapped at an address. Whoever unmaps that then unmaps this."""
        if _libc.mremap(self.address, self.size, self.size, _MOVE_TO, address) == -1:
            raise _failure(ctypes.get_errno(), self.size)
        self.size = 0

    def __del__(self) -> None:
        if self.size:
            self._unmap(self.address, self.size)


class PrivateSlab(Mapping):
    """Holds memory that only this process sees."""

    sparse = True

    def __init__(self, size: int) -> None:
        super().__init__(size, _READ_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        _libc.madvise(self.address, size, _HUGE_PAGES)

    def commit(self, offset: int, nbytes: int) -> None:
        with _admitting(nbytes):
            _libc.madvise(self.address + offset, nbytes, _POPULATE)

    def decommit(self, offset: int, nbytes: int) -> bool:
        _libc.madvise(self.address, self.size, _NO_HUGE_PAGES)  # or the kernel refills the holes
        return not _libc.madvise(self.address + offset, nbytes, mmap.MADV_DONTNEED)


class SharedSlab(Mapping):
    """Holds a memfd, which has no name that could outlive us, and no limit from /dev/shm."""

    sparse = True

    def __init__(self, size: int) -> None:
        try:
            self._file = memory_file("actorlite")
            self._file.truncate(size)
            locks.lock(self._file, *locks.MAPPED_WHOLE)
        except OSError as error:
            raise _failure(error.errno or errno.ENOMEM, size) from None
        super().__init__(size, _READ_WRITE, mmap.MAP_SHARED, self._file.fileno())
        self.handle = handle_of(self._file)

    def commit(self, offset: int, nbytes: int) -> None:
        with _admitting(nbytes):
            try:
                # Taking the pages now makes a shortage an error here, not SIGBUS at first touch.
                os.posix_fallocate(self._file.fileno(), offset, nbytes)
            except OSError as error:
                if error.errno is None:  # it is a signal handler's
                    raise
                raise _failure(error.errno, nbytes) from None
            _libc.madvise(self.address + offset, nbytes, _POPULATE)

    def decommit(self, offset: int, nbytes: int) -> bool:
        return punch_hole(self._file, offset, nbytes)

    def held(self, offset: int, nbytes: int) -> list[Span]:
        return locks.locked(self._file, offset, offset + nbytes)

    def __del__(self) -> None:
        super().__del__()
        if hasattr(self, "_file"):
            self._file.close()


class PeerSlab(Mapping):
    """Maps another process's shared slab, read-only."""

    def __init__(self, handle: bytes, size: int) -> None:
        with open_by_handle(handle) as file:
            locks.lock(file, *locks.MAPPED_WHOLE)
            open_by_handle(handle).close()  # so it was not orphaned before we had the lock
            super().__init__(size, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno())
        self.handle = handle


def host_id() -> str:
    """Identify the kernel and the pid namespace, as opening shared memory needs both to match."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return f"{file.read().strip()}/{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return os.uname().nodename


@contextlib.contextmanager
def _admitting(nbytes: int) -> Iterator[None]:
    """Check that there is room, and count the bytes as taken while the block makes them resident.

    Linux grants memory that it does not have, and kills someone later. So we ask first.
    """
    token = object()
    try:
        _admitted[token] = nbytes
        ahead = itertools.takewhile(lambda entry: entry[0] is not token, _admitted.copy().items())
        free = -sum(taken for _, taken in ahead) + available_memory()
        if nbytes > free:
            text = f"only {max(free, 0):,} are available"
            raise MemoryError(f"the host refused {nbytes:,} bytes: {text}")
        yield
    finally:
        del _admitted[token]


def _failure(code: int, size: int) -> MemoryError:
    return MemoryError(f"the host refused {size:,} bytes: {os.strerror(code)}")
