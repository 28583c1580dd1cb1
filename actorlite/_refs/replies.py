"""Waits for a call's reply, by a busy poll if the reply is about to come."""

from functools import partial
from time import monotonic
from typing import Any

from actorlite._core import timeline
from actorlite._core.operation import (
    Steps,
)
from actorlite._refs.ref import Packed, Ref, ResultSlot
from actorlite._refs.self_waits import SelfWaits
from actorlite._rpc.busy_poll import BusyPoll
from actorlite._rpc.link import Link
from actorlite._rpc.messages import Message, Result


class Replies:
    """Waits for replies. Only a process's sole wait may poll, or callers would take turns."""

    def __init__(self, self_waits: SelfWaits) -> None:
        self._self_waits = self_waits
        self._waits = 0

    def wait(self, ref: Ref[Any], may_poll: bool) -> Steps[None]:
        """Wait until the call has its outcome. A wait with a time limit may not poll."""
        slot, link = ref._slot, self._sole_link(ref._slot) if may_poll else None
        traced = timeline.on and timeline.now()
        self._waits += 1
        try:
            if link is not None and link.pace.quick and _watch(link, ref):
                yield None  # the loop still gets its turn
            else:
                began = monotonic()
                yield self._self_waits.guard(slot, (ref,))
                if link is not None:
                    link.pace.waited(monotonic() - began)
        finally:
            self._waits -= 1
            if traced:
                timeline.add("wait", slot.call or "a ref", traced)

    def _sole_link(self, slot: ResultSlot) -> Link | None:
        """Return the link to poll, if this call is alone on it and nobody else waits for it.

        With other waiters, Ctrl-C could come while this thread was waking them.
        """
        link = slot.carrier
        if self._waits or type(link) is not Link or len(link.requests) != 1 or slot.watchers:
            return None
        return link


def _watch(link: Link, ref: Ref[Any]) -> bool:
    slot = ref._slot
    return link.watch(link.pace, partial(_take, link, ref), lambda: slot.done or slot.watchers)


def _take(link: Link, ref: Ref[Any], poll: BusyPoll, message: Message) -> bool:
    """Take the reply if it is a plain value, which the I/O thread could safely see again."""
    if type(message) is not Result or message.id != ref._id[1] or message.failure is not None:
        return False
    if message.value is None or message.value.refs or message.value.stored:
        return False
    slot, packed = ref._slot, Packed(message.value.pickle)
    try:
        del link.requests[message.id]
    except KeyError:  # another thread has cancelled it
        return False
    slot.value, slot.done = packed, True  # with no call since the `del`, where Ctrl-C could come
    slot.settle(packed)
    poll.consume()
    return True
