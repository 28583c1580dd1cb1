"""Shows a node agent which calls a worker is running, through shared memory.

The agent can read that when the worker is stuck, and after it has died.
"""

import mmap
import struct
from typing import NamedTuple

from actorlite._rpc.messages import RefId

_PAGE = struct.Struct("dq128p128p")  # a deadline or 0, the call's number, its sender and its name
_BEGUN = struct.Struct("q128p")  # follows that
SIZE = _PAGE.size + _BEGUN.size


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
        self._page[: _PAGE.size] = _PAGE.pack(deadline, number, sender.encode(), name.encode())

    def begin(self, call: RefId) -> None:
        self._page[_PAGE.size :] = _BEGUN.pack(call[1], call[0].encode())

    def last_begun(self) -> RefId:
        number, sender = _BEGUN.unpack_from(self._page, _PAGE.size)
        return sender.decode(errors="ignore"), number

    def oldest(self) -> RunningCall | None:
        page = self._page[: _PAGE.size]
        deadline, number, sender, name = _PAGE.unpack(page)
        if not deadline or page != self._page[: _PAGE.size]:  # it is being written just now
            return None
        return RunningCall(deadline, (sender.decode(), number), name.decode(errors="ignore"))
