"""Lets the same user's other processes on this machine find a runtime, and its secret.

The driver holds an open memfd. Only those who could read its memory anyway can open that, and
unlike a file it cannot outlive the driver.
"""

import contextlib
import io
import os
from collections.abc import Iterator

import msgspec

from actorlite._core import forks
from actorlite._rpc import addresses
from actorlite_transports.memory.host import memory_file, open_memory_files

_NAME = "actorlite-runtime"


class DiscoveryFile(msgspec.Struct):
    network: int  # the inode of its namespace
    address: tuple[str, int]
    secret: bytes
    pid: int = 0  # of the driver, as its finder sees it


def publish(address: tuple[str, int], secret: bytes) -> io.FileIO:
    file = forks.private(memory_file(_NAME))
    os.fchmod(file.fileno(), 0o600)
    file.write(msgspec.msgpack.encode(DiscoveryFile(_network(), address, secret)))
    return file


def find() -> Iterator[DiscoveryFile]:
    """Yield the runtimes of this user that can be reached from here."""
    for pid, path in open_memory_files(_NAME):
        found = None
        with contextlib.suppress(OSError, msgspec.DecodeError), open(path, "rb") as file:
            found = msgspec.msgpack.decode(file.read(1 << 16), type=DiscoveryFile)
        if found is not None and found.network == _network():
            yield msgspec.structs.replace(found, pid=pid)


def secret_for(address: tuple[str, int]) -> bytes | None:
    return next((found.secret for found in _at(address)), None)


def advertised_for(address: tuple[str, int]) -> str | None:
    return next((found.address[0] for found in _at(address)), None)


def _at(address: tuple[str, int]) -> Iterator[DiscoveryFile]:
    host, port = address
    if addresses.interface_of(host) is not None:
        for found in find():
            if found.address == address or (
                found.address[1] == port and addresses.is_loopback(host)
            ):
                yield found


def _network() -> int:
    try:
        return os.stat("/proc/self/ns/net").st_ino
    except OSError:
        return 0
