"""Starts one worker process, notices its exit, and reaps it with all that it started."""

import asyncio
import contextlib
import io
import marshal
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Mapping

import msgspec

import actorlite_transports
from actorlite._cluster.node import sweep
from actorlite._cluster.node.output import LogFile, Output, Sink
from actorlite._core import forks
from actorlite._core.future import Future
from actorlite._core.text import printable
from actorlite._core.threads import ThreadPool
from actorlite._rpc.messages import Boot, ProcessSpec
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
with open(fds.pop(), "rb") as file: first, last, boot = marshal.load(file)
sys.path[:] = dict.fromkeys(first + sys.path + last)
gc.disable()
from actorlite._worker.boot import main
gc.freeze(), gc.enable()
del gc, sys, marshal, _socket, stdin, file, first, last
globals().pop("main")(globals().pop("boot"), *globals().pop("fds"))"""
_WAIT_AND_RUN = 'trap "" TERM; read _ || exec "$@"'  # a launcher's SIGTERM reaches the shell too
_PACKAGE_ROOTS = [
    os.path.abspath(os.path.join(__file__, "../../../..")),
    os.path.abspath(os.path.join(actorlite_transports.__file__, "../..")),
]


def _pipe() -> tuple[io.FileIO, io.FileIO]:
    reading, writing = os.pipe()
    return forks.private(io.FileIO(reading, "r")), forks.private(io.FileIO(writing, "w"))


def _hand_over(
    spec: ProcessSpec, boot: Boot, listener: socket.socket, lifeline: io.FileIO
) -> socket.socket:
    """Return a worker's standard input, with what `_BOOTSTRAP` expects waiting in it."""
    ours, theirs = socket.socketpair()
    with ours, memory_file("actorlite-boot") as file:
        path = list(map(os.fsdecode, spec.path))
        marshal.dump((path, _PACKAGE_ROOTS, msgspec.msgpack.encode(boot)), file)
        file.seek(0)
        socket.send_fds(ours, [b"."], [listener.fileno(), lifeline.fileno(), file.fileno()])
    return theirs


class Child:
    """Starts a worker in a session of its own. From then on it belongs to the I/O thread."""

    def __init__(
        self,
        spec: ProcessSpec,
        boot: Boot,
        env: Mapping[bytes, bytes],
        listener: socket.socket,
        marker: str,
    ) -> None:
        self._name, self._logs = printable(boot.assignment.name), spec.logs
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
            command: list[str | bytes] = [*spec.prefix, spec.python or sys.executable]
            self._process = subprocess.Popen(
                [*command, "-Pu", "-Xfaulthandler", "-c", _BOOTSTRAP, self._name],
                stdin=theirs.enter_context(_hand_over(spec, boot, listener, lifeline)).fileno(),
                stdout=streams["stdout"],
                stderr=streams["stderr"],
                cwd=spec.cwd,
                env={**env, sweep.MARKER: marker.encode()},
                start_new_session=True,  # so the terminal's Ctrl-C reaches the driver alone
            )
            ours.pop_all()
        self.pid = self._process.pid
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
        try:
            pidfd = os.pidfd_open(self.pid)
        except (OSError, AttributeError):  # before Linux 5.3, and in some sandboxes

            def wait() -> None:
                self._status()
                ended.settle(None)

            threading.Thread(target=wait, name="actorlite-reaper", daemon=True).start()
            await ended
        else:
            loop.add_reader(pidfd, ended.settle, None)
            try:
                await ended
            finally:
                loop.remove_reader(pidfd)
                os.close(pidfd)
        return self._status()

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
            return 255
        assert status is not None
        return status.si_status if status.si_code == os.CLD_EXITED else -status.si_status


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
