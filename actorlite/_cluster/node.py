"""A node: the one small process that serves a further host to a driver."""

import asyncio
import contextlib
import logging
import os
from typing import NamedTuple

from actorlite._cluster import joining
from actorlite._cluster.keeper import Keeper
from actorlite._cluster.printing import Forwarder
from actorlite._wire import races, silence
from actorlite._wire.links import Links
from actorlite._wire.messages import Dismiss
from actorlite._wire.pending import Pending
from actorlite._wire.threads import IoThread

log = logging.getLogger("actorlite")


class Lost(ConnectionError):
    """The driver has gone, or cannot be reached, and did not say goodbye."""


class Node(NamedTuple):
    """Its methods run on the I/O thread."""

    io: IoThread
    driver: tuple[str, int]
    name: str | None
    own_address: str | None  # of the interface that the user has chosen
    stop: Pending[int]  # settled with the number of a signal

    async def serve(self, timeout: float, patient: bool = False) -> int | None:
        """Serve one runtime. Returns the script's exit code instead, if there will be no more."""
        introduce = joining.introduction(len(os.sched_getaffinity(0)), self.name)
        joined = self.io.start(
            joining.join(self.driver, introduce, self.own_address, timeout, patient)
        )
        self.stop.subscribe(interrupt := lambda: self.io.call(joined.cancel))
        try:
            admission = await joined
        except asyncio.CancelledError:
            if not self.stop.done:
                raise
            return None
        finally:
            self.stop.unsubscribe(interrupt)
        if isinstance(admission, Dismiss):
            return admission.exit_code or 0
        await self._keep(admission)
        return None

    async def serve_script(self, timeout: float) -> int:
        """Serve each runtime that a script starts, and return its exit code."""
        code, wait = None, timeout
        while code is None and not self.stop.done:
            try:
                code, wait = await self.serve(wait, patient=True), timeout
            except Lost as lost:  # if the script has crashed, `actorlite run` can still say how
                log.warning("%s", lost)
                wait = min(timeout, 10)
        return code or 0

    async def _keep(self, admission: joining.Admission) -> None:
        welcome, secret, sock, listener = admission
        patience = welcome.settings.host_timeout * silence.NODE_SHARE
        links = Links(self.io, welcome.peer, welcome.driver, secret, listener, patience)
        keeper = Keeper(links, secret, welcome.settings, Forwarder(links), self.own_address)
        dismissed, lost = Pending[None](), Pending[None]()
        links.handlers[Dismiss] = lambda link, message: dismissed.settle(None)
        links.on_lost.append(lambda _: lost.settle(None))
        link = links.adopt(welcome.driver, sock)
        log.info("Joined as %r. Serving.", welcome.name)
        try:
            await races.first(dismissed, lost, self.stop)
            cut_off = lost.done and not dismissed.done
        finally:
            with contextlib.suppress(Exception):
                await links.close()  # first, so that the driver starts nothing more here
            await keeper.end_all()
            keeper.close()
        if cut_off:
            raise Lost(f"The driver has been lost: {link.reason}. This host's actors were ended.")
