"""Starts one worker process, notices its exit, and reaps it with all that it started."""

import asyncio
import contextlib
import io
import marshal
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping

import msgspec

import actorlite_transports
from actorlite._cluster import sweep
from actorlite._cluster.output import Output, Printer
from actorlite._wire import forks
from actorlite._wire.messages import Boot, Spawn
from actorlite._wire.pending import Pending
from actorlite._wire.threads import Helpers
from actorlite_transports.host import memory_file

# The worker takes the spawner's sys.path before it imports anything, and never runs the script.
_BOOTSTRAP = (
    "import marshal, sys; sys.path[:], boot = marshal.load(sys.stdin.buffer); "
    "from actorlite._actors.worker import main; main(globals().pop('boot'))"
)
_PACKAGE_ROOTS = [
    os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__)))),
    os.path.dirname(os.path.dirname(os.path.abspath(actorlite_transports.__file__))),
]


def _pipe() -> tuple[io.FileIO, io.FileIO]:
    reading, writing = os.pipe()
    return forks.private(io.FileIO(reading, "r")), forks.private(io.FileIO(writing, "w"))


class Child:
    """A worker, in a session of its own. Belongs to the I/O thread."""

    def __init__(
        self, spawn: Spawn, boot: Boot, env: Mapping[bytes, bytes], printer: Printer
    ) -> None:
        with contextlib.ExitStack() as theirs, contextlib.ExitStack() as ours:

            def pipe(worker_reads: bool) -> tuple[io.FileIO, io.FileIO]:
                ends = _pipe()
                mine, its = ends[::-1] if worker_reads else ends
                return ours.enter_context(mine), theirs.enter_context(its)

            # We never write to the lifeline. The worker has the kernel kill it when it closes.
            self._lifeline, lifeline = pipe(worker_reads=True)
            stdout, its_stdout = pipe(worker_reads=False)
            stderr, its_stderr = pipe(worker_reads=False)
            boot.lifeline = lifeline.fileno()
            stdin = theirs.enter_context(memory_file("actorlite-boot"))
            path = [*map(os.fsdecode, spawn.path), *_PACKAGE_ROOTS]
            marshal.dump((list(dict.fromkeys(path)), msgspec.msgpack.encode(boot)), stdin)
            stdin.seek(0)
            self._process = subprocess.Popen(
                [sys.executable, "-Pu", "-Xfaulthandler", "-c", _BOOTSTRAP, spawn.name],
                stdin=stdin,
                stdout=its_stdout,
                stderr=its_stderr,
                cwd=spawn.cwd,
                env={**env, sweep.MARKER: boot.peer.encode()},
                pass_fds=[boot.listener, boot.lifeline],
                start_new_session=True,  # so the terminal's Ctrl-C reaches the driver alone
            )
            ours.pop_all()
        self.pid = self._process.pid
        self._marker = boot.peer.encode() + b"\0"
        self._started = sweep.start_time(self.pid)
        for output in (stdout, stderr):
            os.set_blocking(output.fileno(), False)
        prefix = f"({spawn.name} pid={self.pid}) "
        self.output = Output(printer, prefix, {"stdout": stdout, "stderr": stderr})

    async def exited(self) -> int:
        """Its exit code, negative for a signal. It stays a zombie, so its pid is still ours."""
        loop, ended = asyncio.get_running_loop(), Pending[None]()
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

    async def kill(self, helpers: Helpers) -> None:
        """Kill it and its subprocesses. They are stopped first, while we can see whose they are."""
        if self._process.returncode is None:
            self._signal(signal.SIGSTOP)
            await helpers.run(sweep.sweep, self._marker, self.pid, self._started)
            self._signal(signal.SIGKILL)  # in case /proc hides them

    def reap(self) -> None:
        self._process.wait()
        self._lifeline.close()
        self.output.close()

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


class Janitor:
    """A sleeping shell that sweeps up if the driver dies.

    Lifelines kill the workers' process groups; this finds the subprocesses that have left those.
    """

    def __init__(self, runtime: str) -> None:
        script = [sys.executable, "-IS", sweep.__file__]
        script += [f"{runtime}-", str(sweep.start_time(os.getpid()))]
        reading, self._lifeline = _pipe()
        self._process = None
        with reading, contextlib.suppress(OSError):  # an image may have no shell
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", 'read _ || exec "$@"', "actorlite-janitor", *script],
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
