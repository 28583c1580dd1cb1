"""`actorlite run` and `actorlite node`."""

import argparse
import asyncio
import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Coroutine
from typing import Any

from actorlite._actors import settings
from actorlite._cluster import joining, launchers, listening, secret
from actorlite._cluster.listening import Door
from actorlite._cluster.node import Node
from actorlite._wire import addresses, handshake
from actorlite._wire.doors import Doors
from actorlite._wire.frames import ProtocolError, frame
from actorlite._wire.handshake import Purpose
from actorlite._wire.messages import Dismiss
from actorlite._wire.pending import Pending
from actorlite._wire.threads import IoThread

_FAREWELL = 20.0  # seconds that the first host waits for each of the others to hear the exit code
_ON_PARENTS_DEATH = 1  # PR_SET_PDEATHSIG
_ENDINGS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def add_commands(commands: Any) -> None:
    run = commands.add_parser(
        "run",
        help="run a script on the hosts of a Slurm, torchrun or Kubernetes job",
        description="Start this once on each host. The first runs the script, whose al.start() "
        "sees all the hosts, and the others serve it. Each returns the script's exit code. With no "
        "launcher, it just runs the script.",
    )
    run.add_argument("--hosts", type=int, help="how many there are, if the launcher does not say")
    run.add_argument("--address", help="the first host, as HOST or HOST:PORT, likewise")
    node = commands.add_parser(
        "node",
        help="serve this host to a driver that has called al.start(listen=...)",
        description="Offer this host's CPUs and GPUs to a driver, until its runtime ends. It may "
        f"be started before the driver. {secret.ADVICE}",
    )
    node.add_argument("--join", required=True, metavar="HOST:PORT", help="the driver's address")
    node.add_argument("--name", help="for this host; by default its host name")
    for parser in (run, node):
        parser.add_argument("--interface", help="the name or address of the network to use")
        parser.add_argument(
            "--timeout",
            type=float,
            default=settings.JOIN_TIMEOUT,
            metavar="SECONDS",
            help="how long to wait for the driver (default %(default)g)",
        )
    run.add_argument("script")
    run.add_argument("args", nargs="*", default=[], help="for the script")
    run.set_defaults(command=_run)
    node.set_defaults(command=_node)


def split_at_script(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Ours and the script's. argparse would drop a "--" from those, and look for options there."""
    at = 1
    while arguments[:1] == ["run"] and at < len(arguments):
        if not arguments[at].startswith("-"):
            return arguments[: at + 1], arguments[at + 1 :]
        at += 1 if "=" in arguments[at] or arguments[at] == "--" else 2
    return arguments, []


def _node(options: argparse.Namespace) -> int:
    driver, name = addresses.split("--join", options.join), settings.label("--name", options.name)
    return _serve(Node.serve, driver, name, options)


def _run(options: argparse.Namespace) -> int:
    hosts = settings.limit("--hosts", options.hosts, least=1)
    name = socket.getfqdn() if "JOB_COMPLETION_INDEX" in os.environ else ""
    task = launchers.find(os.environ, name, hosts, options.address)
    if task is not None and task.rank:
        return _serve(Node.serve_script, task.first, None, options)
    command = [sys.executable, "--", options.script, *options.args]
    if task is None:
        if not os.path.exists(options.script):
            raise ValueError(f"There is no script {options.script!r}. Give a Python file's path.")
        os.execv(sys.executable, command)
    door = _open_door(task, options.interface)
    with door.listener:
        code, signalled = _run_script(command, door)
        if not signalled:  # or else the launcher is ending the others too
            _on_io_thread(lambda io: io.run(_dismiss_all, io, door, code))
    return code


def _open_door(task: launchers.Task, interface: str | None) -> Door:
    """It stays open between the script's runtimes, so that the other hosts wait at it."""
    host, port = task.first
    if joining.chosen_interface(interface) is None:
        with contextlib.suppress(OSError):  # the name may be a service's, or not in DNS yet
            return listening.open_door((host, port), task.size, None)
    return listening.open_door(("", port), task.size, interface)


def _run_script(command: list[str], door: Door) -> tuple[int, bool]:
    """Its exit code, as a shell would give it, and whether we were told to end."""
    received: list[int] = []
    prctl = ctypes.CDLL(None).prctl
    fd = os.dup(door.listener.fileno())  # the listener itself is closed in any fork
    try:
        script = subprocess.Popen(
            command,
            env={**os.environ, **listening.hand_down(door, fd)},
            pass_fds=[fd],
            preexec_fn=lambda: prctl(_ON_PARENTS_DEATH, ctypes.c_ulong(signal.SIGKILL)),
        )
    finally:
        os.close(fd)

    def pass_on(number: int, _: object) -> None:
        received.append(number)
        if number != signal.SIGINT or not os.isatty(0):  # a terminal has sent it to both of us
            script.send_signal(number)

    for number in (*_ENDINGS, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, pass_on)
    code = script.wait()
    for number in _ENDINGS:
        signal.signal(number, signal.SIG_DFL)
    return 128 - code if code < 0 else code, any(number in _ENDINGS for number in received)


async def _dismiss_all(io: IoThread, door: Door, code: int) -> None:
    told = asyncio.Semaphore(0)

    async def dismiss(sock: socket.socket, purpose: Purpose) -> None:
        with sock, contextlib.suppress(OSError, ProtocolError):
            if purpose is Purpose.JOIN:
                join = await handshake.receive_message(sock)
                sock.send(frame(Dismiss(code)))
                if getattr(join, "cpus", None) is not None:
                    told.release()

    def on_accepted(sock: socket.socket, _: str, purpose: Purpose) -> None:
        io.start(dismiss(sock, purpose))

    doors = Doors(io, "", door.secret, door.listener, _FAREWELL, on_accepted)
    doors.open()
    with contextlib.suppress(TimeoutError):
        for _ in range(door.hosts - 1):
            await asyncio.wait_for(told.acquire(), _FAREWELL)
    doors.close()


def _serve(
    serve: Callable[[Node, float], Coroutine[Any, Any, int | None]],
    driver: tuple[str, int],
    name: str | None,
    options: argparse.Namespace,
) -> int:
    stop, own = Pending[int](), joining.chosen_interface(options.interface)
    timeout = settings.duration("--timeout", options.timeout)

    def begin(io: IoThread) -> Pending[int | None]:
        for number in _ENDINGS:
            signal.signal(number, lambda got, _: io.call(stop.settle, got))
        return io.run(serve, Node(io, driver, name, own, stop), timeout)

    code = _on_io_thread(begin)
    return 128 + stop.value if stop.done else code or 0


def _on_io_thread(begin: Callable[[IoThread], Pending[Any]]) -> Any:
    io = IoThread()
    try:
        outcome = begin(io)
        while not outcome.block(1):  # a signal that another thread takes does not wake this one
            pass
        return outcome.take()
    finally:
        io.stop(lambda: None)
        io.join()
