"""Runs a node, the one small process that serves a further host to a driver."""

import asyncio
import contextlib
import logging
import signal
from typing import NamedTuple

from actorlite._cluster import joining
from actorlite._cluster.node.agent import NodeAgent
from actorlite._cluster.node.printing import Forwarder
from actorlite._core.future import Future, wait_first
from actorlite._core.threads import IoThread
from actorlite._rpc import watchdog
from actorlite._rpc.dispatch import LinkTable
from actorlite._rpc.messages import Dismiss, Terminated
from actorlite_transports.memory.limits import usable_cpus

log = logging.getLogger("actorlite")


class Lost(ConnectionError):
    """The driver has gone, or cannot be reached, and did not say goodbye."""


class Node(NamedTuple):
    """Joins a driver and runs a node agent for it, on the I/O thread."""

    io: IoThread
    driver: tuple[str, int]
    name: str | None
    own_address: str | None  # of the interface that the user has chosen
    stop: Future[int]  # settled with the number of a signal
    insist: Future[None]  # by any signal but a first SIGTERM

    async def serve(self, timeout: float, patient: bool = False) -> int | None:
        """Serve one runtime. Returns the script's exit code instead, if there will be no more."""
        introduce = joining.introduction(usable_cpus(), self.name)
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
        timeout = welcome.settings.host_timeout * watchdog.NODE_SHARE
        links = LinkTable(self.io, welcome.peer, welcome.driver, secret, listener, timeout)
        agent = NodeAgent(links, secret, welcome.settings, Forwarder(links), self.own_address)
        dismissed, lost = Future[None](), Future[None]()
        links.handlers[Dismiss] = lambda link, message: dismissed.settle(None)
        links.on_lost.append(lambda _: lost.settle(None))
        link = links.adopt(welcome.driver, sock)
        log.info("Joined as %r. Serving.", welcome.name)
        try:
            await wait_first(dismissed, lost, self.stop)
            if self.stop.done and self.stop.value == signal.SIGTERM:
                stay = link.ask(Terminated(links.next_id(), again=False))
                await wait_first(dismissed, lost, self.insist, stay)
                if stay.done and stay.error is None:
                    log.info(
                        "The script handles SIGTERM. Serving until its end, or another signal."
                    )
                    await wait_first(dismissed, lost, self.insist)
            cut_off = lost.done and not dismissed.done and not self.stop.done
        finally:
            with contextlib.suppress(Exception):
                await links.close()  # first, so that the driver starts nothing more here
            await agent.end_all()
            agent.close()
        if cut_off:
            raise Lost(f"The driver has been lost: {link.reason}. This host's actors were ended.")
