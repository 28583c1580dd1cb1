"""Defines the two ways to be in a runtime without being an actor: as its driver or a client."""

import os
import socket
from collections.abc import Callable
from functools import partial

from actorlite._calls import submit
from actorlite._calls.process import Process
from actorlite._cluster import discovery, joining
from actorlite._cluster.control.endpoint import Endpoint
from actorlite._cluster.control.members import Members
from actorlite._cluster.control.status import StatusCollector
from actorlite._cluster.control.supervisor import Supervisor
from actorlite._cluster.control.trace_relay import TraceRelay
from actorlite._cluster.node.agent import NodeAgent
from actorlite._cluster.node.printing import Printer
from actorlite._core.future import Future, settled
from actorlite._core.threads import IoThread
from actorlite._rpc import addresses
from actorlite._rpc.link import BestEffortRequest
from actorlite._rpc.messages import AskStatus, Cause, Depart, Dismiss, Settings
from actorlite._rpc.peers import peer_name
from actorlite._worker.introspection import Inspector
from actorlite_transports.memory.limits import usable_cpus

_LINGER = 1.0  # seconds for nodes and clients to read their dismissal and hang up


class Role:
    """Runs this process's side of a runtime. `end` and then `close` run on the I/O thread."""

    address: str
    ready: Future[None]
    process: Process | None = None
    orphaned = False  # a client whose runtime has gone

    def __init__(self) -> None:
        self.io = IoThread()

    async def end(self) -> None:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError


class Driver(Role):
    process: Process

    def __init__(self, settings: Settings, endpoint: Endpoint, timeout: float) -> None:
        super().__init__()
        me = peer_name(os.urandom(4).hex(), 0, endpoint.address)
        self.address = addresses.join(*endpoint.address)
        self.process = Process(
            self.io, me, me, endpoint.secret, endpoint.listener, "The driver", (), settings
        )
        links, keep = self.process.links, partial(submit.keep_init, self.process.objects)
        Inspector(self.process.objects)
        self.supervisor = Supervisor(links, settings.host_timeout, keep)
        self._printer = Printer()
        self._agent = NodeAgent(links, endpoint.secret, settings, self._printer, endpoint.interface)
        self._members = Members(self.supervisor, settings, self._printer)
        links.handlers[AskStatus] = self.supervisor.tasks.answering(
            StatusCollector(self.supervisor, self._members).take
        )
        self._relay = TraceRelay(self.supervisor)
        self._discovery_file = discovery.publish(endpoint.address, endpoint.secret)
        self.supervisor.scheduler.add_host(socket.gethostname(), links.to(me), usable_cpus())
        self.process.open()
        self.ready = settled(None)
        if endpoint.hosts > 1:
            self.ready = self.io.run(self._members.gather, endpoint.hosts, timeout)

    async def end(self) -> None:
        await self.supervisor.workloads.stop_all()
        await self._agent.end_all()
        await self._relay.end()
        await self.process.links.close(_LINGER if self._members.dismiss() else 0)

    def close(self) -> None:
        self._discovery_file.close()
        self.supervisor.scheduler.close()
        self._agent.close()
        self._printer.close()
        self.process.objects.close(readers_gone=True)


class Client(Role):
    def __init__(
        self,
        address: tuple[str, int],
        own_address: str | None,
        timeout: float,
        may_open: Callable[["Client"], bool],
    ) -> None:
        super().__init__()
        self.address = addresses.join(*address)
        self._may_open = may_open
        self.ready = self.io.run(self._join, address, own_address, timeout)

    async def end(self) -> None:
        if self.process is not None:
            links = self.process.links
            self._inspector.recorder.stop()
            await links.to(links.driver).ask(Depart(links.next_id()), BestEffortRequest())
            await links.take_leave(Cause("A client has disconnected"), timeout=_LINGER)
            await links.close(_LINGER)

    def close(self) -> None:
        if self.process is not None:
            self.process.objects.close(readers_gone=False)

    async def _join(self, address: tuple[str, int], own: str | None, timeout: float) -> None:
        admission = await joining.join(address, joining.introduction(None), own, timeout)
        if isinstance(admission, Dismiss):
            raise ConnectionError(f"The script that ran the runtime at {self.address} has ended.")
        welcome, secret, sock, listener = admission
        me, driver = welcome.peer, welcome.driver
        process = Process(self.io, me, driver, secret, listener, "A client", (), welcome.settings)
        self._inspector = Inspector(process.objects)
        links, self.process = process.links, process
        links.handlers[Dismiss] = lambda link, _: self._on_lost(driver)
        links.on_lost.append(self._on_lost)
        links.adopt(driver, sock)
        if not self._may_open(self):
            raise ConnectionError("The connection was given up before it was made.")

    def _on_lost(self, peer: str) -> None:
        """Close every link once the driver is lost, as nobody would report any process's end."""
        assert self.process is not None
        if peer == self.process.links.driver and not self.orphaned:
            self.orphaned = True
            self.io.start(self.process.links.close())
