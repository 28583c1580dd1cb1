"""Admits nodes and clients to the driver's runtime, and deals with their loss."""

import itertools
import logging
import socket

import anyio

from actorlite._cluster import exit_report, joining
from actorlite._cluster.control.supervisor import Supervisor
from actorlite._cluster.node.output import Sink
from actorlite._core.future import has_failed, until
from actorlite._core.text import printable
from actorlite._rpc import handshake, messages
from actorlite._rpc.frames import ProtocolError, frame
from actorlite._rpc.link import Link
from actorlite._rpc.messages import Cause, Failure, Join, Settings
from actorlite._rpc.peers import endpoint_of, peer_name, runtime_of

_UNANSWERED_TICKS = 5  # each is half of `host_timeout`

log = logging.getLogger("actorlite")


class Members:
    """Tracks the nodes and clients that have joined. It belongs to the I/O thread."""

    def __init__(self, supervisor: Supervisor, settings: Settings, sink: Sink) -> None:
        self._supervisor = supervisor
        self._links = links = supervisor.links
        self._settings = settings
        self._sink = sink
        self._nodes: dict[str, str] = {}  # the name of each one's host
        self.clients: dict[str, str] = {}  # likewise
        self._dismissed = False
        links.on_join = self._on_join
        links.on_lost.append(self._on_lost)
        links.handlers.update({messages.Print: self._on_print, messages.Depart: self._on_depart})

    async def gather(self, count: int, timeout: float) -> None:
        """Wait until there are `count` hosts."""
        hosts = self._supervisor.scheduler.agents
        try:
            with anyio.fail_after(timeout):
                while len(hosts) < count:
                    await self._supervisor.scheduler.next_host
        except TimeoutError:
            address = endpoint_of(self._links.me)
            raise TimeoutError(
                f"After {timeout:g} s only {len(hosts)} of {count} hosts are there: "
                f"{', '.join(hosts)}. On each of the others, run `actorlite node --join {address}` "
                "with the same secret."
            ) from None

    def dismiss(self) -> bool:
        """Tell every member that the runtime has ended, and return whether there was any."""
        self._dismissed = True
        for peer in (*self._nodes, *self.clients):
            self._links.to(peer).send(messages.Dismiss())
        return bool(self._nodes or self.clients)

    def _on_join(self, sock: socket.socket) -> None:
        self._supervisor.tasks.start(self._admit, sock)

    async def _admit(self, sock: socket.socket) -> None:
        try:
            with anyio.fail_after(handshake.TIME_LIMIT):
                join = await handshake.receive_message(sock)
            if not isinstance(join, Join) or self._dismissed:
                raise ProtocolError("it did not ask to join a runtime that is running")
            try:
                joining.check_versions(join)
                name = "" if join.cpus is None else self._name(join)
            except ValueError as error:
                log.warning("%s was not let in. %s", printable(join.host), error)
                sock.send(frame(messages.Refused(0, Failure.of(error))))
                raise ProtocolError from None
            links, supervisor = self._links, self._supervisor
            runtime, number = runtime_of(links.me), supervisor.processes.next_number()
            peer = peer_name(runtime, number, join.address)
            sock.send(frame(messages.Welcome(peer, links.me, name, self._settings)))
        except BaseException as error:
            sock.close()
            if not isinstance(error, OSError | ProtocolError):
                raise
            return
        link = links.adopt(peer, sock)
        if join.cpus is None:
            self.clients[peer] = join.host
            supervisor.processes.add(peer)
        else:
            self._nodes[peer] = name
            supervisor.scheduler.add_host(name, link, join.cpus)
            supervisor.tasks.start(self._keep_pinging, link)

    async def _keep_pinging(self, link: Link) -> None:
        """Give up on a node that is stopped, as by Ctrl-Z, although its host is not silent.

        Ticks are counted, and not timed, so that our own stall is not blamed on it.
        """
        ping, ticks = link.ask(messages.Ping(self._links.next_id())), 0
        while not link.lost:
            await anyio.sleep(self._settings.host_timeout / 2)
            if ping.done:
                ping, ticks = link.ask(messages.Ping(self._links.next_id())), 0
            elif (ticks := ticks + 1) >= _UNANSWERED_TICKS:
                self._links.lose(link, "its node has stopped answering")

    def _name(self, join: Join) -> str:
        taken = {name.lower() for name in self._supervisor.scheduler.agents}
        if join.name is not None and join.name.lower() in taken:
            raise ValueError(f"A host named {join.name!r} is there already. Choose another --name.")
        numbered = (f"{join.host}-{number}" for number in itertools.count(2))
        names = itertools.chain([join.name or join.host], numbered)
        return next(name for name in names if name.lower() not in taken)

    def _on_lost(self, peer: str) -> None:
        if self._dismissed:
            return
        links, reason = self._links, self._links.to(peer).reason
        if (host := self._nodes.pop(peer, None)) is not None:
            log.warning("Host %s has been lost: %s.", printable(host), reason)
            self._supervisor.scheduler.remove_host(host)
            links.io.call(links.exited, peer, Cause(f"Host {host} has been lost: {reason}"))
        elif (host := self.clients.pop(peer, None)) is not None:
            cause = Cause(f"A client on {printable(host)} has disconnected")
            links.io.call(self._supervisor.processes.announce_exit, peer, cause, "the client")

    def _on_print(self, link: Link, message: messages.Print) -> None:
        self._sink.print(message.stream, message.text)
        link.send(messages.Ok(message.id))

    def _on_depart(self, link: Link, depart: messages.Depart) -> None:
        ends = self._supervisor.workloads.stop_those_of(link.peer, exit_report.DEPARTED)
        link.confirm(depart.id, until(ends, has_failed))
