"""Implements `actorlite run` and `actorlite node`."""

import argparse
import logging
import os
import signal
import socket
import sys
from collections.abc import Callable, Coroutine
from typing import Any

from actorlite._api import checks
from actorlite._cli import first_host
from actorlite._cluster import joining, secret
from actorlite._cluster.node import launchers
from actorlite._cluster.node.service import Node
from actorlite._cluster.termination import Repeats
from actorlite._core.future import Future
from actorlite._core.threads import IoThread
from actorlite._rpc import addresses

log = logging.getLogger("actorlite")


def add_commands(commands: Any) -> None:
    run = commands.add_parser(
        "run",
        help="run a script on the hosts of a Slurm, torchrun, mpirun, SkyPilot or Kubernetes job",
        description="Start this once on each host. The first runs the script, whose al.start() "
        "sees all the hosts, and the others serve it. Each returns the script's exit code. With no "
        "launcher, it just runs the script.",
    )
    add_launcher_options(run)
    node = commands.add_parser(
        "node",
        help="serve this host to a driver that has called al.start(listen=...)",
        description="Offer this host's CPUs and GPUs to a driver, until its runtime ends. It may "
        f"be started before the driver. {secret.ADVICE}",
    )
    node.add_argument("--join", required=True, metavar="HOST:PORT", help="the driver's address")
    node.add_argument("--name", help="for this host; by default its host name")
    _add_joining_options(node)
    run.add_argument("script")
    run.add_argument("args", nargs="*", default=[], help="for the script")
    run.set_defaults(command=_run)
    node.set_defaults(command=_node)


def add_launcher_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--hosts", type=int, help="how many there are, if the launcher does not say"
    )
    parser.add_argument("--address", help="the first host, as HOST or HOST:PORT, likewise")
    _add_joining_options(parser)


def _add_joining_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--interface", help="the name or address of the network to use")
    parser.add_argument(
        "--timeout",
        type=float,
        default=checks.JOIN_TIMEOUT,
        metavar="SECONDS",
        help="how long the hosts wait for each other (default %(default)g)",
    )


def split_at_script(arguments: list[str]) -> tuple[list[str], list[str]]:
    """Split our arguments from the script's, where argparse would drop "--" and take options."""
    at = 1
    while arguments[:1] == ["run"] and at < len(arguments):
        if not arguments[at].startswith("-"):
            return arguments[: at + 1], arguments[at + 1 :]
        at += 1 if "=" in arguments[at] or arguments[at] == "--" else 2
    return arguments, []


def _node(options: argparse.Namespace) -> int:
    driver, name = addresses.split("--join", options.join), checks.label("--name", options.name)
    return _serve(Node.serve, driver, name, options)


def _run(options: argparse.Namespace) -> int:
    command = [sys.executable, "--", options.script, *options.args]
    if (task := find_task(options)) is not None:
        return take_part(task, command, options)
    main = os.path.join(options.script, "__main__.py")
    if not os.path.exists(main if os.path.isdir(options.script) else options.script):
        raise ValueError(f"There is no script {options.script!r}. Give a Python file's path.")
    os.execv(sys.executable, command)


def find_task(options: argparse.Namespace) -> launchers.Task | None:
    """Return this task's place among the launcher's, or None if it is alone. A spare one exits."""
    hosts = checks.limit("--hosts", options.hosts, least=1)
    if launchers.is_spare(os.environ):
        sys.exit(0)
    for warning in launchers.warnings(os.environ):
        log.warning("%s", warning)
    name = socket.getfqdn() if "JOB_COMPLETION_INDEX" in os.environ else ""
    return launchers.find(os.environ, name, hosts, options.address)


def take_part(task: launchers.Task, command: list[str], options: argparse.Namespace) -> int:
    """Run the command if this is the first host, or else serve it. Return its exit code."""
    if task.rank:
        return _serve(Node.serve_script, task.first, None, options)
    timeout = checks.duration("--timeout", options.timeout)
    endpoint = first_host.listen_for_hosts(task, options.interface)
    with endpoint.listener:
        code, signalled = first_host.run_script(command, endpoint, timeout)
        if not signalled:  # or else the launcher is ending the others too
            _on_io_thread(lambda io: io.run(first_host.dismiss_all, io, endpoint, code))
    return code


def _serve(
    serve: Callable[[Node, float], Coroutine[Any, Any, int | None]],
    driver: tuple[str, int],
    name: str | None,
    options: argparse.Namespace,
) -> int:
    stop, own = Future[int](), joining.chosen_interface(options.interface)
    timeout = checks.duration("--timeout", options.timeout)

    insist, repeats = Future[None](), Repeats()

    def on_signal(number: int) -> None:
        if number != signal.SIGTERM or repeats.note():
            insist.offer(None)
        stop.offer(number)

    def begin(io: IoThread) -> Future[int | None]:
        for number in first_host.ENDINGS:
            signal.signal(number, lambda got, _: io.call(on_signal, got))
        return io.run(serve, Node(io, driver, name, own, stop, insist), timeout)

    code = _on_io_thread(begin)
    return 128 + stop.value if stop.done else code or 0


def _on_io_thread(begin: Callable[[IoThread], Future[Any]]) -> Any:
    io = IoThread()
    try:
        outcome = begin(io)
        while not outcome.block(1):  # a signal that another thread takes does not wake this one
            pass
        return outcome.result()
    finally:
        io.stop(lambda: None)
        io.join()
