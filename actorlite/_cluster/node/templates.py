"""Keeps a host's templates, the processes that actors with `preload=` are forked from."""

import asyncio
import itertools
import marshal
import socket
from collections.abc import Callable, Hashable, Mapping

from actorlite._cluster import exit_report
from actorlite._cluster.node import environment, numa, sweep
from actorlite._cluster.node.output import Sink
from actorlite._cluster.node.processes import Child, Fork, Program
from actorlite._core import forks
from actorlite._core.future import Future, wait_first
from actorlite._core.threads import IoThread, ThreadPool
from actorlite._rpc.messages import ProcessSpec

IDLE_SECONDS = 60.0  # for which one outlives its last worker
_ROOM = 96  # for a worker's name and marker, which it writes over the template's


class Template:
    """Stands for one template. It belongs to the I/O thread, but for `fork`."""

    def __init__(self, key: Hashable) -> None:
        self.key = key
        self.ready = Future[None]()  # with an OSError if no worker can be forked from it
        self.dismissed = Future[None]()
        self.users = 0
        self.timer: asyncio.TimerHandle | None = None
        ours, self.its_socket = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.socket = forks.private(ours)

    def fork(self, name: str, env: Mapping[bytes, bytes], streams: list[int]) -> Fork:
        """Have it fork a worker with these three standard streams. This blocks."""
        own = {key: env.get(key) for key in (*environment.OF_ONE_WORKER, sweep.MARKER)}
        return Fork(self.socket, marshal.dumps((name, own)), streams)


class Templates:
    """Starts a template for each environment on demand, and ends it when it has been idle."""

    def __init__(
        self, io: IoThread, launcher: ThreadPool, helpers: ThreadPool, sink: Sink, marker: str
    ) -> None:
        self._io, self._launcher, self._helpers, self._sink = io, launcher, helpers, sink
        self._markers = (f"{marker}template{n}".ljust(_ROOM, ".") for n in itertools.count())
        self._by_key: dict[Hashable, Template] = {}
        self._tasks: dict[Template, asyncio.Task[None]] = {}

    def acquire(
        self, spec: ProcessSpec, env: Mapping[bytes, bytes], binding: numa.Binding
    ) -> Template:
        """Return the template for a worker with this environment, until `release`."""
        assert spec.preload is not None
        env = environment.for_template(env)
        how = tuple(spec.preload), spec.python, tuple(spec.path), spec.cwd, spec.logs, binding.key
        key = how, frozenset(environment.without_choice_of_gpus(env).items())
        if (template := self._by_key.get(key)) is None:
            template = self._by_key[key] = Template(key)
            name = f"Template of {', '.join(spec.preload) or 'actorlite'}"
            program = Program("template", name, marshal.dumps(spec.preload), _ROOM)
            sock, marker = template.its_socket, next(self._markers)

            def start() -> Child:
                with sock:
                    return binding.run(lambda: Child(spec, program, env, [sock.fileno()], marker))

            self._tasks[template] = self._io.start(self._keep(template, start))
        if template.timer is not None:
            template.timer.cancel()
        template.users += 1
        return template

    def release(self, template: Template) -> None:
        template.users -= 1
        if not template.users and template.ready.done:
            template.timer = self._io.loop.call_later(IDLE_SECONDS, self._dismiss, template)
        elif not template.users:
            self._dismiss(template)

    async def end_all(self) -> None:
        for template, task in list(self._tasks.items()):
            self._dismiss(template)
            await task

    def _dismiss(self, template: Template) -> None:
        if self._by_key.get(template.key) is template:
            del self._by_key[template.key]
        template.dismissed.offer(None)

    async def _keep(self, template: Template, start: Callable[[], Child]) -> None:
        try:
            await (started := self._launcher.run(start))
            if started.error is not None:
                template.ready.fail(started.error)
            else:
                await self._outlast(template, started.value)
        finally:
            self._dismiss(template)
            template.socket.close()
            del self._tasks[template]

    async def _outlast(self, template: Template, child: Child) -> None:
        def on_answer() -> None:
            self._io.loop.remove_reader(template.socket.fileno())
            answer = template.socket.recv(1 << 16)
            if problem := answer[1:].decode():
                template.ready.fail(OSError(problem))
            elif answer:
                template.ready.settle(None)

        child.forward_output(self._sink)
        exit = self._io.run(child.exited)
        self._io.loop.add_reader(template.socket.fileno(), on_answer)
        await wait_first(exit, template.dismissed)
        self._dismiss(template)
        await child.kill(self._helpers)
        await exit
        self._io.loop.remove_reader(template.socket.fileno())
        if not template.ready.done:
            cause = exit_report.of_exit(exit.result(), child.last_output())
            text = f"the process that imports its preload= {cause.event}.{cause.details}"
            template.ready.fail(OSError(text))
        child.reap()
