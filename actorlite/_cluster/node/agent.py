"""Starts, kills and reaps one host's processes, as the driver says.

It runs in the driver for the driver's own host, and in the node process on every other.
"""

import asyncio
import math
import os
import socket
from collections.abc import Callable

import msgspec

from actorlite._cluster import exit_report
from actorlite._cluster.node import environment, gpus, numa
from actorlite._cluster.node.output import Sink
from actorlite._cluster.node.processes import Child, OrphanReaper
from actorlite._core import forks
from actorlite._core.future import Future
from actorlite._core.threads import ThreadPool
from actorlite._errors import ActorDiedError
from actorlite._rpc import addresses, connections, messages
from actorlite._rpc.dispatch import LinkTable
from actorlite._rpc.link import Link
from actorlite._rpc.messages import Boot, Cause, Launch, Launched, Settings
from actorlite._rpc.peers import address_of, id_of, peer_name, runtime_of
from actorlite_transports.memory.limits import usable_cpus

_NO_GPUS = gpus.Topology([], {}, None, "")
_CPUS_FOR_EACH = 2  # GPU actor, on a host that is full of actors like this one


class NodeAgent:
    """Answers the driver's requests for one host. It belongs to the I/O thread."""

    def __init__(
        self, links: LinkTable, secret: bytes, settings: Settings, sink: Sink, interface: str | None
    ) -> None:
        self._links = links
        self._secret = secret
        self._settings = settings
        self._sink = sink
        self._address = address_of(links.me)[0]
        self._interface = interface and addresses.interface_of(self._address)
        self._marker = id_of(links.me) + "/"
        self._topology = _NO_GPUS
        self._children: dict[str, tuple[Child, Future[Cause]]] = {}
        self._ports: dict[int, socket.socket] = {}
        self._helpers = ThreadPool("cluster", most=4)
        self._launcher = ThreadPool("launch", most=1)
        self._launches: set[asyncio.Task[None]] = set()
        self._orphan_reaper: OrphanReaper | None = None  # made on the launcher's thread
        self._closing = False
        handlers: dict[type, Callable[..., None]] = {
            messages.Survey: self._on_survey,
            messages.HoldPort: self._on_hold_port,
            messages.FreePort: lambda _, message: self._ports.pop(message.hold).close(),
            messages.Launch: self._on_launch,
            messages.AwaitExit: self._on_await_exit,
            messages.Kill: lambda _, message: self._kill(message.peer),
            messages.Reap: self._on_reap,
        }
        links.handlers.update(handlers)

    async def end_all(self) -> None:
        """Kill what the driver has not had ended."""
        self._closing = True
        if self._launches:
            await asyncio.wait(self._launches)
        for reaping in [self._links.io.start(self._reap(peer)) for peer in self._children]:
            await reaping
        while self._ports:
            self._ports.popitem()[1].close()
        if self._orphan_reaper is not None:
            self._orphan_reaper.dismiss()

    def close(self) -> None:
        self._launcher.close()
        self._helpers.close()

    def _on_survey(self, link: Link, survey: messages.Survey) -> None:
        def look() -> None:  # NVML can take seconds to start
            try:
                found = self._topology = gpus.discover()
                link.send(messages.Surveyed(survey.id, found.gpus, found.remark))
            except Exception as error:
                link.refuse(survey.id, error)

        self._helpers.submit(look)

    def _on_hold_port(self, link: Link, hold: messages.HoldPort) -> None:
        """Bind a port without listening on it, so that it is given to nobody else.

        Rank 0 can still listen on it, since both sockets allow their address to be reused.
        """
        try:
            sock = forks.private(socket.socket(addresses.family(self._address)))
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.bind(("", 0))
        except OSError as error:
            link.refuse(hold.id, ActorDiedError(f"No port can be had for a group: {error}."))
        else:
            self._ports[hold.id] = sock
            link.send(messages.PortHeld(hold.id, (self._address, sock.getsockname()[1])))

    def _on_launch(self, link: Link, launch: Launch) -> None:
        task = self._links.io.start(self._launch(link, launch))
        self._launches.add(task)
        task.add_done_callback(self._launches.discard)

    async def _launch(self, link: Link, launch: Launch) -> None:
        started = self._launcher.run(self._start_process, launch)
        await started
        if (error := started.error) is None:
            child, launched = started.value
            child.forward_output(self._sink)
            exit = self._links.io.run(_await_exit, child, bool(launch.assignment.gpus))
            self._children[launched.peer] = child, exit
            link.send(launched)
        else:
            path = getattr(error, "filename", None)
            why = f"{os.fsdecode(path)!r}: {getattr(error, 'strerror', '')}" if path else error
            name, host = launch.assignment.name, launch.assignment.host
            text = f"{name}'s process cannot be started on {host}: {why}."
            if path:
                text += (
                    " Check prefix= (one word an item), python=, and the folder for logs='file'."
                )
            link.refuse(launch.id, ActorDiedError(text))

    def _start_process(self, launch: Launch) -> tuple[Child, Launched]:
        """Start a worker on the launcher's thread, as a fork or a slow disk can take seconds."""
        if self._closing:
            raise OSError("its host is shutting down")
        links, settings = self._links, self._settings
        spec, assignment = launch.spec, launch.assignment
        if spec.store_limit is not None:
            settings = msgspec.structs.replace(settings, store_limit=spec.store_limit)
        visible = assignment.gpus if spec.mask_gpus else self._topology.gpus
        visible = (assignment.rank and assignment.rank.gpus) or visible
        device = f"cuda:{visible.index(assignment.gpus[0])}" if assignment.gpus else "cpu"
        binding = numa.Binding(self._topology, assignment.gpus, spec.numa)
        threads = math.ceil(assignment.cpus) or (
            assignment.gpu_share and assignment.gpu_share * binding.cpus_per_gpu
        )
        has_spare_cpus = bool(assignment.gpus) and usable_cpus() >= _CPUS_FOR_EACH * (
            len(self._topology.gpus) / assignment.gpu_share
        )
        mask = self._topology.mask_for(visible)
        at_home = links.me == links.driver
        inherited = (at_home and spec.inherited_env) or os.environb
        env = environment.for_worker(inherited, mask, threads, assignment.rank, self._interface)
        if not os.path.isdir(spec.cwd):
            spec = msgspec.structs.replace(spec, cwd=os.getcwdb())
        self._orphan_reaper = self._orphan_reaper or OrphanReaper(self._marker)
        # We listen for it, so that its address is known, and can be dialed, before it is up.
        with connections.listen(self._address) as listener:
            peer = peer_name(runtime_of(links.me), launch.number, listener.getsockname())

            def start() -> Child:
                boot = Boot(
                    peer,
                    links.driver,
                    self._secret,
                    settings,
                    assignment,
                    device,
                    binding.node,
                    has_spare_cpus,
                    spec.max_concurrency,
                    spec.max_pending,
                    spec.threads,
                    spec.stream_ahead,
                    spec.script,
                )
                marker = f"{self._marker}{launch.number}"
                return Child(spec, boot, env | spec.env, listener, marker)

            child = binding.run(start)
        return child, Launched(
            launch.id, peer, child.pid, binding.describe() if assignment.gpus else ""
        )

    def _on_await_exit(self, link: Link, ask: messages.AwaitExit) -> None:
        if ask.peer in self._children:  # or else this host is leaving, which answers it too
            exit = self._children[ask.peer][1]
            exit.subscribe(lambda: link.send(messages.Ended(ask.id, exit.result())))

    def _kill(self, peer: str) -> None:
        if peer in self._children:
            self._links.io.start(self._children[peer][0].kill(self._helpers))

    def _on_reap(self, link: Link, reap: messages.Reap) -> None:
        link.confirm(reap.id, self._links.io.run(self._reap, reap.peer))

    async def _reap(self, peer: str) -> None:
        if peer in self._children:
            child, exit = self._children[peer]
            await child.kill(self._helpers)
            await exit
            await child.exited()
            child.reap()
            self._children.pop(peer, None)
            await self._sink.flush()


async def _await_exit(child: Child, has_gpu: bool) -> Cause:
    code = await (child.dying() if has_gpu else child.exited())
    return exit_report.of_exit(code, child.last_output())
