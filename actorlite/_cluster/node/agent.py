"""Starts, kills and reaps one host's processes, as the driver says.

It runs in the driver for the driver's own host, and in the node process on every other.
"""

import asyncio
import contextlib
import math
import os
import signal
import socket
from collections.abc import Callable
from typing import NamedTuple

import msgspec

from actorlite._cluster import exit_report
from actorlite._cluster.node import environment, gpus, limits, numa
from actorlite._cluster.node.output import Sink
from actorlite._cluster.node.processes import Child, OrphanReaper, Program
from actorlite._cluster.node.templates import Template, Templates
from actorlite._core import forks
from actorlite._core.future import Future, wait_first
from actorlite._core.threads import ThreadPool
from actorlite._errors import ActorDiedError
from actorlite._rpc import addresses, call_clock, connections, messages
from actorlite._rpc.call_clock import CallClock
from actorlite._rpc.dispatch import LinkTable
from actorlite._rpc.link import Link
from actorlite._rpc.messages import Boot, Cause, Launch, Launched, ProcessSpec, Settings
from actorlite._rpc.peers import address_of, id_of, peer_name, runtime_of
from actorlite_transports.memory.host import memory_file
from actorlite_transports.memory.limits import usable_cpus

_NO_GPUS = gpus.Topology([], {}, None, "")
_CPUS_FOR_EACH = 2  # GPU actor, on a host that is full of actors like this one


class _Setting(NamedTuple):
    """Holds all that a worker is started with, but for its name as a peer."""

    spec: ProcessSpec
    env: dict[bytes, bytes]
    binding: numa.Binding
    device: str
    has_spare_cpus: bool


class _Worker(NamedTuple):
    child: Child
    exit: Future[Cause]
    template: Template | None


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
        self._children: dict[str, _Worker] = {}
        self._ports: dict[int, socket.socket] = {}
        self._helpers = ThreadPool("cluster", most=4)
        self._launcher = ThreadPool("launch", most=1)
        self._launches: set[asyncio.Task[None]] = set()
        self._cancels: dict[int, Future[None]] = {}  # of those
        self._templates = Templates(links.io, self._launcher, self._helpers, sink, self._marker)
        self._orphan_reaper: OrphanReaper | None = None  # made on the launcher's thread
        self._closing = False
        handlers: dict[type, Callable[..., None]] = {
            messages.Survey: self._on_survey,
            messages.HoldPort: self._on_hold_port,
            messages.FreePort: lambda _, message: self._ports.pop(message.hold).close(),
            messages.Launch: self._on_launch,
            messages.CancelLaunch: self._on_cancel_launch,
            messages.AwaitExit: self._on_await_exit,
            messages.Kill: lambda _, message: self._kill(message.peer),
            messages.Reap: self._on_reap,
        }
        links.handlers.update(handlers)

    async def end_all(self) -> None:
        """Kill what the driver has not had ended."""
        self._closing = True
        for cancel in list(self._cancels.values()):
            cancel.offer(None)
        if self._launches:
            await asyncio.wait(self._launches)
        for reaping in [self._links.io.start(self._reap(peer)) for peer in self._children]:
            await reaping
        await self._templates.end_all()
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
        self._cancels[launch.id] = Future()
        task = self._links.io.start(self._launch(link, launch))
        self._launches.add(task)
        task.add_done_callback(self._launches.discard)

    def _on_cancel_launch(self, link: Link, cancel: messages.CancelLaunch) -> None:
        if cancel.launch in self._cancels:
            self._cancels[cancel.launch].offer(None)

    async def _launch(self, link: Link, launch: Launch) -> None:
        template, spec = None, launch.spec
        try:
            await (prepared := self._launcher.run(self._prepare, launch))
            setting = prepared.result()
            if spec.preload is not None:
                template = self._templates.acquire(setting.spec, setting.env, setting.binding)
                await wait_first(template.ready, self._cancels[launch.id])
                if not template.ready.done:
                    raise OSError("it was stopped while its preload= was being imported")
                template.ready.result()
            await (started := self._launcher.run(self._start_process, launch, setting, template))
            child, clock, launched = started.result()
        except Exception as error:
            if template is not None:
                self._templates.release(template)
            link.refuse(launch.id, _cannot_start(launch, error))
        else:
            child.forward_output(self._sink)
            exit = self._links.io.run(self._await_exit, child, launch, clock)
            self._children[launched.peer] = _Worker(child, exit, template)
            link.send(launched)
        finally:
            del self._cancels[launch.id]

    def _prepare(self, launch: Launch) -> _Setting:
        """Run on the launcher's thread, as a fork or a slow disk can take seconds."""
        if self._closing:
            raise OSError("its host is shutting down")
        links, spec, assignment = self._links, launch.spec, launch.assignment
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
        if at_home and has_spare_cpus:
            links.waiter.be_patient()
        inherited = (at_home and spec.inherited_env) or os.environb
        env = environment.for_worker(inherited, mask, threads, assignment.rank, self._interface)
        if not os.path.isdir(spec.cwd):
            spec = msgspec.structs.replace(spec, cwd=os.getcwdb())
        self._orphan_reaper = self._orphan_reaper or OrphanReaper(self._marker)
        return _Setting(spec, env | spec.env, binding, device, has_spare_cpus)

    def _start_process(
        self, launch: Launch, setting: _Setting, template: Template | None
    ) -> tuple[Child, CallClock | None, Launched]:
        """Start a worker, on the launcher's thread."""
        links, settings, assignment = self._links, self._settings, launch.assignment
        spec, binding, clock = setting.spec, setting.binding, None
        if spec.store_limit is not None:
            settings = msgspec.structs.replace(settings, store_limit=spec.store_limit)
        with contextlib.ExitStack() as stack:
            # We listen for it, so that its address is known, and can be dialed, before it is up.
            listener = stack.enter_context(connections.listen(self._address))
            peer = peer_name(runtime_of(links.me), launch.number, listener.getsockname())
            fds = [listener.fileno()]
            if spec.call_timeout is not None or spec.runs_tasks:
                fds.append(stack.enter_context(memory_file("actorlite-clock")).fileno())
                os.ftruncate(fds[-1], call_clock.SIZE)
                clock = CallClock(fds[-1])

            def start() -> Child:
                boot = Boot(
                    peer,
                    links.driver,
                    self._secret,
                    settings,
                    assignment,
                    setting.device,
                    binding.node,
                    setting.has_spare_cpus,
                    spec.max_concurrency,
                    spec.max_pending,
                    spec.threads,
                    spec.stream_ahead,
                    spec.script,
                    spec.call_timeout,
                    spec.runs_tasks,
                )
                program = Program("boot", assignment.name, msgspec.msgpack.encode(boot))
                marker, fork = f"{self._marker}{launch.number}", template.fork if template else None
                return Child(spec, program, setting.env, fds, marker, fork)

            child = binding.run(start)
        described = binding.describe() if assignment.gpus else ""
        return child, clock, Launched(launch.id, peer, child.pid, described)

    async def _await_exit(self, child: Child, launch: Launch, clock: CallClock | None) -> Cause:
        async def enforce() -> None:
            broken.append(await limits.until_broken(child, launch.spec, clock, self._helpers))
            await child.kill(self._helpers)

        broken, has_limit = list[Cause](), launch.spec.call_timeout or launch.spec.memory_limit
        watch = self._links.io.start(enforce()) if has_limit else None
        try:
            code = await (child.dying() if launch.assignment.gpus else child.exited())
        finally:
            if watch is not None:
                watch.cancel()
        facts = exit_report.of_exit(code, child.last_output())
        if broken and code == -signal.SIGKILL:
            facts = msgspec.structs.replace(broken[0], details=facts.details, exit_code=code)
        facts.last_begun = clock.last_begun() if clock and launch.spec.runs_tasks else None
        return facts

    def _on_await_exit(self, link: Link, ask: messages.AwaitExit) -> None:
        if ask.peer in self._children:  # or else this host is leaving, which answers it too
            exit = self._children[ask.peer].exit
            exit.subscribe(lambda: link.send(messages.Ended(ask.id, exit.result())))

    def _kill(self, peer: str) -> None:
        if peer in self._children:
            self._links.io.start(self._children[peer].child.kill(self._helpers))

    def _on_reap(self, link: Link, reap: messages.Reap) -> None:
        link.confirm(reap.id, self._links.io.run(self._reap, reap.peer))

    async def _reap(self, peer: str) -> None:
        if peer in self._children:
            child, exit, template = self._children[peer]
            await child.kill(self._helpers)
            await exit
            await child.exited()
            child.reap()
            if self._children.pop(peer, None) and template is not None:
                self._templates.release(template)
            await self._sink.flush()


def _cannot_start(launch: Launch, error: Exception) -> ActorDiedError:
    path = getattr(error, "filename", None)
    why = f"{os.fsdecode(path)!r}: {getattr(error, 'strerror', '')}" if path else str(error)
    name, host = launch.assignment.name, launch.assignment.host
    text = f"{name}'s process cannot be started on {host}: {why.removesuffix('.')}."
    if path:
        text += " Check prefix= (one word an item), python=, and the folder for logs='file'."
    return ActorDiedError(text)
