"""The wait for a call's reply, which keeps a vigil if the reply is about to come."""

from collections.abc import Generator
from functools import partial
from time import monotonic
from typing import Any

from actorlite._objects.refs import Cell, Packed, Ref
from actorlite._wire import timeline
from actorlite._wire.link import Link
from actorlite._wire.messages import Message, Result
from actorlite._wire.vigil import Vigil


class Replies:
    """A vigil is only for a process's one wait: it would make concurrent callers take turns."""

    def __init__(self) -> None:
        self._waits = 0

    def wait(self, ref: Ref[Any]) -> Generator[Any, None, None]:
        cell, link = ref._cell, self._sole_link(ref._cell)
        traced = timeline.on and timeline.now()
        self._waits += 1
        try:
            if link is None:
                yield from cell.__await__()
            elif link.pace.quick and _watch(link, ref):
                yield  # the loop still gets its turn
            else:
                began = monotonic()
                yield from cell.__await__()
                link.pace.waited(monotonic() - began)
        finally:
            self._waits -= 1
            if traced:
                timeline.add("wait", cell.call or "a ref", traced)

    def block(self, ref: Ref[Any]) -> None:
        cell, link = ref._cell, self._sole_link(ref._cell)
        traced = timeline.on and timeline.now()
        self._waits += 1
        try:
            if link is None or not (link.pace.quick and _watch(link, ref)):
                began = monotonic()
                ref._objects.self_waits.block(cell, [ref], 0, None)
                if link is not None:
                    link.pace.waited(monotonic() - began)
        finally:
            self._waits -= 1
            if traced:
                timeline.add("wait", cell.call or "a ref", traced)

    def _sole_link(self, cell: Cell) -> Link | None:
        """Not if others watch the cell: Ctrl-C could come while this thread was telling them."""
        link = cell.carrier
        if self._waits or type(link) is not Link or len(link.requests) != 1 or cell.watchers:
            return None
        return link


def _watch(link: Link, ref: Ref[Any]) -> bool:
    cell = ref._cell
    return link.watch(link.pace, partial(_take, link, ref), lambda: cell.done or cell.watchers)


def _take(link: Link, ref: Ref[Any], vigil: Vigil, message: Message) -> bool:
    """Only a plain value, since then it does no harm if the I/O thread sees it again."""
    if type(message) is not Result or message.id != ref._id[1] or message.failure is not None:
        return False
    if message.value is None or message.value.refs or message.value.stored:
        return False
    cell, packed = ref._cell, Packed(message.value.pickle)
    try:
        del link.requests[message.id]
    except KeyError:  # another thread has cancelled it
        return False
    cell.value, cell.done = packed, True  # with no call since the `del`, where Ctrl-C could come
    cell.settle(packed)
    vigil.consume()
    return True
