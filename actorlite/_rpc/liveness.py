"""Gives up on a peer that is alive but silent, such as a stopped process, during a read.

A wait may be long for a good reason, as when the producer's GPU is still busy. So the limit is
not on the wait, but on the answer to a ping.
"""

from collections.abc import Callable
from typing import Any

from actorlite._core.future import Future
from actorlite._core.threads import Ticker
from actorlite._errors import (
    TransferError,
)
from actorlite._rpc.dispatch import LinkTable
from actorlite._rpc.link import Link, Request
from actorlite._rpc.messages import Ok, Ping

_TICKS = 30  # counted, and not timed, so that our own stall is not blamed on the peer


def silence(peer: str, seconds: float) -> BaseException:
    return TransferError(
        f"Process {peer} has not answered a read for {seconds:.3g} s. It may be stopped, or "
        "holding its GIL. The ref is still good: read it again, or raise "
        "al.start(read_timeout=...).",
    )


class LivenessCheck:
    """Pings each peer that a read is waiting for.

    Any thread may call `watch`. The rest runs on the I/O thread, and only while there is a wait.
    """

    def __init__(self, links: LinkTable, seconds: float) -> None:
        self.seconds = seconds
        self._links = links
        self._waits: dict[Callable[[BaseException], None], Link] = {}  # whoever pops one ends it
        self._pings: dict[Link, tuple[Request[Ok], int]] = {}  # and the ticks since each
        self._ticker = Ticker(links.io, seconds / _TICKS, self._tick)

    def watch(
        self, link: Link, future: Future[Any], give_up: Callable[[BaseException], None]
    ) -> None:
        """Call `give_up` if the peer falls silent before `future` is settled."""
        future.subscribe(lambda: self._waits.pop(give_up, None), repeatable=True)
        self._waits[give_up] = link
        if future.done:
            self._waits.pop(give_up, None)
        self._ticker.start()

    def _tick(self) -> bool:
        earlier, self._pings = self._pings, {}
        waits = self._waits.copy()
        for link in set(waits.values()):
            ping, ticks = earlier.get(link, (None, 0))
            if ping is None or ping.done:
                ping, ticks = link.ask(Ping(self._links.next_id())), 0
            self._pings[link] = ping, ticks + 1
        for give_up, link in waits.items():
            if self._pings[link][1] > _TICKS and self._waits.pop(give_up, None) is not None:
                give_up(silence(link.peer, self.seconds))
        if not self._waits:
            self._pings = {}
        return bool(self._waits)
