"""Runs the script on the first host of `actorlite run`, and tells the others how it ended."""

import asyncio
import contextlib
import ctypes
import os
import signal
import socket
import subprocess

from actorlite._cluster import joining
from actorlite._cluster.control.endpoint import Endpoint, hand_down, open_endpoint
from actorlite._cluster.node import launchers
from actorlite._core.threads import IoThread
from actorlite._rpc import handshake
from actorlite._rpc.connections import Listener
from actorlite._rpc.frames import ProtocolError, frame
from actorlite._rpc.handshake import Purpose
from actorlite._rpc.messages import Dismiss

ENDINGS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)

_FAREWELL = 20.0  # seconds that it waits for each of the others to hear the exit code
_ON_PARENTS_DEATH = 1  # PR_SET_PDEATHSIG


def listen_for_hosts(task: launchers.Task, interface: str | None) -> Endpoint:
    """Open an endpoint that outlasts the script's runtimes, for other hosts to wait at."""
    host, port = task.first
    if joining.chosen_interface(interface) is None:
        with contextlib.suppress(OSError):  # the name may be a service's, or not in DNS yet
            return open_endpoint((host, port), task.size, None)
    return open_endpoint(("", port), task.size, interface)


def run_script(command: list[str], endpoint: Endpoint, timeout: float) -> tuple[int, bool]:
    """Run the script, and return its exit code as a shell would, and whether we were signalled."""
    received: list[int] = []
    prctl = ctypes.CDLL(None).prctl
    fd = os.dup(endpoint.listener.fileno())  # the listener itself is closed in any fork
    try:
        script = subprocess.Popen(
            command,
            env={**os.environ, **hand_down(endpoint, fd, timeout)},
            pass_fds=[fd],
            preexec_fn=lambda: prctl(_ON_PARENTS_DEATH, ctypes.c_ulong(signal.SIGKILL)),
        )
    finally:
        os.close(fd)

    def pass_on(number: int, _: object) -> None:
        received.append(number)
        if number != signal.SIGINT or not os.isatty(0):  # a terminal has sent it to both of us
            script.send_signal(number)

    for number in (*ENDINGS, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, pass_on)
    code = script.wait()
    for number in ENDINGS:
        signal.signal(number, signal.SIG_DFL)
    return 128 - code if code < 0 else code, any(number in ENDINGS for number in received)


async def dismiss_all(io: IoThread, endpoint: Endpoint, code: int) -> None:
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

    listener = Listener(io, "", endpoint.secret, endpoint.listener, on_accepted)
    listener.open()
    with contextlib.suppress(TimeoutError):
        for _ in range(endpoint.hosts - 1):
            await asyncio.wait_for(told.acquire(), _FAREWELL)
    listener.close()
