"""The two ways to be in a runtime without being an actor: as its driver, or as a client."""

import os
import socket
from collections.abc import Callable
from functools import partial

from actorlite._actors import calls
from actorlite._actors.process import Process
from actorlite._cluster import beacon, joining
from actorlite._cluster.census import CensusTaker
from actorlite._cluster.keeper import Keeper
from actorlite._cluster.listening import Door
from actorlite._cluster.members import Members
from actorlite._cluster.printing import Printer
from actorlite._cluster.supervisor import Supervisor
from actorlite._cluster.trace_relay import TraceRelay
from actorlite._wire import addresses, doors
from actorlite._wire.link import Errand
from actorlite._wire.messages import Cause, Depart, Dismiss, Settings, TakeCensus
from actorlite._wire.pending import Pending, settled
from actorlite._wire.threads import IoThread

_LINGER = 1.0  # seconds for nodes and clients to read their dismissal and hang up


class Role:
    """`end` runs on the I/O thread, and `close` there too, after its loop has stopped."""

    address: str
    ready: Pending[None]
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

    def __init__(self, settings: Settings, door: Door, timeout: float) -> None:
        super().__init__()
        me = doors.peer_name(os.urandom(4).hex(), 0, door.address)
        self.address = addresses.join(*door.address)
        self.process = Process(
            self.io, me, me, door.secret, door.listener, "The driver", (), settings
        )
        links, keep = self.process.links, partial(calls.keep_init, self.process.objects)
        self.supervisor = Supervisor(links, settings.host_timeout, keep)
        self._printer = Printer()
        self._keeper = Keeper(links, door.secret, settings, self._printer, door.interface)
        self._members = Members(self.supervisor, settings, self._printer)
        links.handlers[TakeCensus] = self.supervisor.answering(
            CensusTaker(self.supervisor, self._members).take
        )
        self._relay = TraceRelay(self.supervisor)
        self._beacon = beacon.light(door.address, door.secret)
        self.supervisor.scheduler.add_host(
            socket.gethostname(), links.to(me), len(os.sched_getaffinity(0))
        )
        self.process.open()
        self.ready = settled(None)
        if door.hosts > 1:
            self.ready = self.io.run(self._members.gather, door.hosts, timeout)

    async def end(self) -> None:
        await self.supervisor.end_all()
        await self._keeper.end_all()
        await self._relay.end()
        await self.process.links.close(_LINGER if self._members.dismiss() else 0)

    def close(self) -> None:
        self._beacon.close()
        self._keeper.close()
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
            self.process.recorder.stop()
            await links.to(links.driver).ask(Depart(links.next_id()), Errand())
            await links.take_leave(Cause("A client has disconnected"), patience=_LINGER)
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
        links, self.process = process.links, process
        links.handlers[Dismiss] = lambda link, _: self._on_lost(driver)
        links.on_lost.append(self._on_lost)
        links.adopt(driver, sock)
        if not self._may_open(self):
            raise ConnectionError("The connection was given up before it was made.")

    def _on_lost(self, peer: str) -> None:
        """Without the driver, nobody would tell us of any process's end."""
        assert self.process is not None
        if peer == self.process.links.driver and not self.orphaned:
            self.orphaned = True
            self.io.start(self.process.links.close())
