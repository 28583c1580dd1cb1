"""Shows a node agent which of a worker's calls has been running longest, through shared memory."""

import mmap
import struct
from typing import NamedTuple

from actorlite._rpc.messages import RefId

_PAGE = struct.Struct("dq128p128p")  # a deadline or 0, the call's number, its sender and its name
SIZE = _PAGE.size


class RunningCall(NamedTuple):
    deadline: float  # by the monotonic clock
    id: RefId
    name: str


class CallClock:
    """The worker writes it, and its agent reads it."""

    def __init__(self, fd: int) -> None:
        self._page = mmap.mmap(fd, SIZE)

    def show(self, call: RunningCall | None) -> None:
        deadline, (sender, number), name = call or (0, ("", 0), "")
        self._page[:] = _PAGE.pack(deadline, number, sender.encode(), name.encode())

    def oldest(self) -> RunningCall | None:
        page = self._page[:]
        deadline, number, sender, name = _PAGE.unpack(page)
        if not deadline or page != self._page[:]:  # it is being written, so the worker is awake
            return None
        return RunningCall(deadline, (sender.decode(), number), name.decode(errors="ignore"))
