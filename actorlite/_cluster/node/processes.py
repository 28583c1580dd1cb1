"""Starts one worker process, notices its exit, and reaps it with all that it started."""

import asyncio
import contextlib
import io
import marshal
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from typing import NamedTuple

import actorlite_transports
from actorlite._cluster.node import sweep
from actorlite._cluster.node.output import LogFile, Output, Sink
from actorlite._core import forks
from actorlite._core.future import Future
from actorlite._core.text import printable
from actorlite._core.threads import ThreadPool
from actorlite._rpc.messages import ProcessSpec
from actorlite_transports.memory.host import memory_file

# The worker's descriptors come through its standard input, which a `prefix=` command passes on
# even if it closes all others. It has its sys.path before it imports anything of ours, and it never
# runs the user's script. Our imports make no garbage, and looking for it is a tenth of their time.
_BOOTSTRAP = f"""\
import gc, sys, marshal, _socket
if sys.version_info[:2] != {sys.version_info[:2]}: sys.exit(
  "actorlite needs Python {sys.version_info[0]}.{sys.version_info[1]} here, not " + sys.version)
stdin = _socket.socket(fileno=0)
fds = memoryview(stdin.recvmsg(1, 64)[1][0][2]).cast("i").tolist()
stdin.detach()
with open(fds.pop(), "rb") as file: first, last, boot, module = marshal.load(file)
sys.path[:] = dict.fromkeys(first + sys.path + last)
gc.disable()
main = __import__("actorlite._worker." + module, fromlist=["main"]).main
gc.freeze(), gc.enable()
del gc, sys, marshal, _socket, stdin, file, first, last, module
globals().pop("main")(globals().pop("boot"), *globals().pop("fds"))"""
_WAIT_AND_RUN = 'trap "" TERM; read _ || exec "$@"'  # a launcher's SIGTERM reaches the shell too
_PACKAGE_ROOTS = [
    os.path.abspath(os.path.join(__file__, "../../../..")),
    os.path.abspath(os.path.join(actorlite_transports.__file__, "../..")),
]

REPORT = struct.Struct("ii")  # from a template: one of these two, and a pid or an exit code
STARTED, EXITED = range(2)
_UNKNOWN = 255  # the exit code of a process that we could not wait for
_FORK_SECONDS = 30


class Program(NamedTuple):
    """Says what a new interpreter is to run."""

    module: str  # of `_worker`
    name: str
    boot: bytes  # for that module's `main`
    name_room: int = 0  # that the name takes on its command line


class Fork:
    """Stands for a worker that a template has forked, as a `Popen` does for any other."""

    def __init__(self, template: socket.socket, request: bytes, streams: list[int]) -> None:
        self.returncode: int | None = None
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.reports = forks.private(ours)
        try:
            with theirs:
                socket.send_fds(template, [request], [theirs.fileno(), *streams])
            ours.settimeout(_FORK_SECONDS)
            kind, self.pid = self.next_report()
            if kind != STARTED:
                raise OSError("its template could not fork it")
        except BaseException:
            ours.close()
            raise

    def next_report(self) -> tuple[int, int]:
        report = self.reports.recv(REPORT.size)
        return REPORT.unpack(report) if report else (-1, _UNKNOWN)

    def wait(self) -> None:
        self.returncode = _UNKNOWN
        self.reports.close()


def _pipe() -> tuple[io.FileIO, io.FileIO]:
    reading, writing = os.pipe()
    return forks.private(io.FileIO(reading, "r")), forks.private(io.FileIO(writing, "w"))


def _hand_over(spec: ProcessSpec, program: Program, fds: list[int]) -> socket.socket:
    """Return a worker's standard input, with what `_BOOTSTRAP` expects waiting in it."""
    ours, theirs = socket.socketpair()
    with ours, memory_file("actorlite-boot") as file:
        path = list(map(os.fsdecode, spec.path))
        marshal.dump((path, _PACKAGE_ROOTS, program.boot, program.module), file)
        file.seek(0)
        socket.send_fds(ours, [b"."], [*fds, file.fileno()])
    return theirs


class Child:
    """Starts a worker in a session of its own. From then on it belongs to the I/O thread."""

    def __init__(
        self,
        spec: ProcessSpec,
        program: Program,
        env: Mapping[bytes, bytes],
        fds: list[int],
        marker: str,
        fork: Callable[[str, Mapping[bytes, bytes], list[int]], Fork] | None = None,
    ) -> None:
        """Its `main` gets the first of `fds`, its lifeline, and then the rest."""
        self._name, self._logs = printable(program.name), spec.logs
        self._process: subprocess.Popen[bytes] | Fork
        self._pipes: dict[str, io.FileIO] = {}
        self._output: Output | LogFile | None = None
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:
            # We never write to the lifeline. The worker has the kernel kill it when it closes.
            lifeline, self._lifeline = _pipe()
            theirs.enter_context(lifeline), ours.enter_context(self._lifeline)
            streams = {}
            if spec.logs == "file":
                self._output = LogFile(spec.cwd, env, self._name, marker)
                ours.callback(self._output.close)
                streams = dict.fromkeys(("stdout", "stderr"), self._output.file)
            for name in () if streams else ("stdout", "stderr"):
                self._pipes[name], streams[name] = _pipe()
                ours.enter_context(self._pipes[name]), theirs.enter_context(streams[name])
            fds, env = [fds[0], lifeline.fileno(), *fds[1:]], {**env, sweep.MARKER: marker.encode()}
            stdin = theirs.enter_context(_hand_over(spec, program, fds)).fileno()
            stdout, stderr = streams["stdout"].fileno(), streams["stderr"].fileno()
            if fork is not None:
                self._process = fork(self._name, env, [stdin, stdout, stderr])
            else:
                command: list[str | bytes] = [*spec.prefix, spec.python or sys.executable]
                name = self._name.ljust(program.name_room)
                self._process = subprocess.Popen(
                    [*command, "-Pu", "-Xfaulthandler", "-c", _BOOTSTRAP, name],
                    stdin=stdin,
                    stdout=stdout,
                    stderr=stderr,
                    cwd=spec.cwd,
                    env=env,
                    start_new_session=True,  # so the terminal's Ctrl-C reaches the driver alone
                )
            ours.pop_all()
        self.pid = self._process.pid
        self._code: asyncio.Task[int] | None = None  # of a fork, whose report can be read once
        self._marker = marker.encode() + b"\0"
        self._started = sweep.start_time(self.pid)

    def forward_output(self, sink: Sink) -> None:
        if self._pipes:
            prefix = f"({self._name} pid={self.pid}) "
            self._output = Output(sink if self._logs == "forward" else None, prefix, self._pipes)

    def last_output(self) -> list[str]:
        assert self._output is not None
        return self._output.last_lines()

    async def dying(self) -> int:
        """Do as `exited` does, but return as soon as a crash has closed its files.

        CUDA then takes 100 ms or more to let go of the process, and its callers need not wait.
        """
        loop, ended = asyncio.get_running_loop(), Future[int]()

        def look() -> None:
            loop.remove_reader(watch)
            if status := sweep.exit_status(self.pid):
                ended.offer(os.waitstatus_to_exitcode(status))

        async def outlast() -> None:
            ended.offer(await self.exited())

        with select.epoll() as watch:  # the loop would take the pipe's end for an error
            watch.register(self._lifeline, 0)
            loop.add_reader(watch, look)
            exit = loop.create_task(outlast())
            try:
                await ended
            finally:
                loop.remove_reader(watch)
                exit.cancel()
                await asyncio.wait([exit])
        return ended.value

    async def exited(self) -> int:
        """Wait for its exit code, negative for a signal. It stays a zombie, so its pid is ours."""
        loop, ended = asyncio.get_running_loop(), Future[None]()
        if isinstance(self._process, Fork):
            if self._code is None:
                self._code = loop.create_task(self._fork_exited(self._process))
            return await asyncio.shield(self._code)
        try:
            pidfd = os.pidfd_open(self.pid)
        except (OSError, AttributeError):  # before Linux 5.3, and in some sandboxes

            def wait() -> None:
                self._status()
                ended.settle(None)

            threading.Thread(target=wait, name="actorlite-reaper", daemon=True).start()
            await ended
        else:
            try:
                await _readable(pidfd)
            finally:
                os.close(pidfd)
        return self._status()

    async def _fork_exited(self, fork: Fork) -> int:
        await _readable(fork.reports.fileno())
        kind, code = fork.next_report()
        if kind != EXITED:  # its template has died first, and nobody will tell us of its end
            with select.epoll() as watch:
                watch.register(self._lifeline, 0)
                await _readable(watch.fileno())
        return code

    def family(self) -> list[int]:
        """Find it and all its subprocesses. This reads all of /proc."""
        return sweep.find(self._marker, self.pid, self._started, set())

    async def kill(self, helpers: ThreadPool) -> None:
        """Kill it and its subprocesses. They are stopped first, while we can see whose they are."""
        if self._process.returncode is None:
            self._signal(signal.SIGSTOP)
            await helpers.run(sweep.sweep, self._marker, self.pid, self._started)
            self._signal(signal.SIGKILL)  # in case /proc hides them

    def reap(self) -> None:
        self._process.wait()
        self._lifeline.close()
        if self._output is not None:
            self._output.close()

    def _signal(self, number: int) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(self.pid, number)

    def _status(self) -> int:
        try:
            status = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        except ChildProcessError:  # the program ignores SIGCHLD, or has reaped it itself
            return _UNKNOWN
        assert status is not None
        return status.si_status if status.si_code == os.CLD_EXITED else -status.si_status


async def _readable(fd: int) -> None:
    loop, readable = asyncio.get_running_loop(), Future[None]()
    loop.add_reader(fd, readable.offer, None)
    try:
        await readable
    finally:
        loop.remove_reader(fd)


class OrphanReaper:
    """Keeps a sleeping shell that kills the workers' subprocesses if the driver dies.

    Lifelines kill the workers' process groups; this finds the subprocesses that have left those.
    """

    def __init__(self, marker: str) -> None:
        script = [sys.executable, "-IS", sweep.__file__]
        script += [marker, str(sweep.start_time(os.getpid()))]
        reading, self._lifeline = _pipe()
        self._process = None
        with reading, contextlib.suppress(OSError):  # an image may have no shell
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", _WAIT_AND_RUN, "actorlite-orphan-reaper", *script],
                stdin=reading,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,
            )

    def dismiss(self) -> None:
        if self._process is not None:
            self._process.kill()
            self._process.wait()
        self._lifeline.close()
