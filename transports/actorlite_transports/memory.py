"""Regions of memory, known by address, and Python's way into the host ones."""

import ctypes
import itertools

_ids = itertools.count(1)

# ctypes builds a class for each array length, so one oversized class serves every window.
_Unbounded = ctypes.c_char * (1 << 46)


class Region:
    """One allocation from the system: the unit that is exported to readers and mapped by them."""

    def __init__(self, address: int, size: int, gpu: str | None = None) -> None:
        self.id = next(_ids)  # addresses come back after a free; ids never do
        self.address = address
        self.size = size
        self.gpu = gpu
        self.handle: bytes | None = None  # what a process on this host needs to map it
        self.readers: set[str] = set()  # who may have mapped it; only ever added to

    def close(self) -> None:
        """Called once no reader has it mapped. Host regions wait for their last reference."""


def window(address: int, nbytes: int, keep: object = None) -> memoryview:
    """Writable bytes at a host address. `keep` lives as long as anything made from them."""
    anchor = _Unbounded.from_address(address)
    anchor.keep = keep  # type: ignore[attr-defined]
    return memoryview(anchor).cast("B")[:nbytes]


def copy(target: int, source: int, nbytes: int) -> None:
    """Copy between host addresses, without the GIL."""
    ctypes.memmove(target, source, nbytes)
