"""Implements `actorlite doctor`, which checks this machine and times each route."""

import argparse
import importlib.metadata
import logging
import os
import platform
import resource
import shutil
import socket
import sys
from collections.abc import Callable, Iterator
from typing import Any

import msgspec

from actorlite._api import runtime
from actorlite._cli import hosts, probes
from actorlite._cli.text import size, table
from actorlite._cluster.control import endpoint
from actorlite._cluster.node import gpus
from actorlite._core.text import printable
from actorlite._errors import PlacementError
from actorlite._rpc.messages import RELEASE
from actorlite_transports import registry
from actorlite_transports.memory.limits import available_memory, usable_cpus

SLOWEST = 1 / 50  # of a plain copy; a route that has fallen back to a slow path is far below it
SLOWEST_BETWEEN_GPUS = 1e9  # bytes a second; PCIe is well above it, and an emulated read below

log = logging.getLogger("actorlite")


class Finding(msgspec.Struct):
    """Reports one trial. Its verdict is in capitals if it is a fault."""

    route: str
    memory: str
    verdict: str
    remark: str
    bytes_per_second: float | None = None
    source: str | None = None  # for a pair of GPUs or of hosts
    target: str | None = None


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "doctor",
        help="check this machine, and time each route for tensors",
        description="List this machine's GPUs, memory and limits. Try each route between two "
        "processes, each pair of GPUs, and under a launcher each pair of hosts. The exit code is 1 "
        "if a read fails or is far too slow. A route that lacks its hardware or its package is no "
        "failure.",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--alone", action="store_true", help="ignore the launcher's other hosts")
    hosts.add_launcher_options(parser)
    parser.set_defaults(command=_doctor)


def _doctor(options: argparse.Namespace) -> int:
    if options.alone or endpoint.is_handed_down():
        return examine(options.json)
    try:
        task = hosts.find_task(options)
    except ValueError as error:
        if options.hosts or options.address:
            raise
        log.warning("Only this host is checked. %s", error)
        task = None
    if task is None:
        return examine(options.json)
    log.info("Checking %d hosts, so run this on each of them, or else pass --alone.", task.size)
    host, port = task.first  # which a job that is running may have
    task = task._replace(first=(host, port + 1 if port < 65535 else port - 2))
    command = [sys.executable, "-m", "actorlite", "doctor", *["--json"] * options.json]
    return hosts.take_part(task, command, options)


def examine(as_json: bool) -> int:
    """Print the report, and return the exit code."""
    say: Callable[[str], None] = (lambda _: None) if as_json else lambda s: print(s, flush=True)
    if endpoint.is_handed_down():
        with runtime.start():  # so that a missing host is waited for once, and not in each trial
            pass
    machine, faults = _machine(), 0
    say("This machine\n" + "".join(f"  {name:14} {fact}\n" for name, fact in machine.items()))
    try:
        topology = gpus.discover()
        say(_gpus(topology))
    except PlacementError as error:
        topology, faults = gpus.Topology([], {}, None, f" ({error})"), 1
        say(f"GPUs\n  {error}\n")
    say("Routes, between two processes")
    routes, pairs = [], list[Finding]()
    for route, memory in _trials():
        routes.append(found := _try(route, memory, len(topology.gpus)))
        say(f"  {route:9} {memory:5} {found.verdict:12} {found.remark}")
    for found in _try_pairs() if topology.gpus[1:] or endpoint.is_handed_down() else ():
        say("\nPairs, by the route that each takes\n" * (not pairs) + _pair_line(found))
        pairs.append(found)
    faults += sum(found.verdict.isupper() for found in (*routes, *pairs))
    say(f"\n{faults} problem{'s' * (faults != 1)} found." if faults else "\nNo problem found.")
    if as_json:
        report = {"machine": machine, "gpus": topology.gpus, "gpu_remark": topology.remark[2:-1]}
        report |= {"routes": routes, "pairs": pairs}
        print(msgspec.json.format(msgspec.json.encode({**report, "problems": faults})).decode())
    return int(bool(faults))


def _trials() -> list[tuple[str, str]]:
    """Return each (route, memory) to time. The routes that every machine has come first."""
    kinds = sorted(registry.TRANSPORTS.values(), key=lambda kind: kind.extra)
    return [(k.name, memory) for memory in ("host", "GPU") for k in kinds if memory in k.trials]


def _machine() -> dict[str, str]:
    rdma = registry.here().rdma
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    locked = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    shm = size(shutil.disk_usage("/dev/shm").free) if os.path.isdir("/dev/shm") else "nothing"
    installed = {d.name.lower(): d.version for d in importlib.metadata.distributions() if d.name}
    wanted = ("torch", "numpy", "cupy", "cupy-cuda12x", "cupy-cuda13x", "nixl")
    facts = {
        "host": f"{socket.gethostname()}, Linux {platform.release()}, {platform.machine()}",
        "versions": f"actorlite {RELEASE}, Python {platform.python_version()}"
        + "".join(f", {name} {installed[name]}" for name in wanted if name in installed),
        "CPUs": f"{usable_cpus()} allowed, of {os.cpu_count()}",
        "shared memory": f"{size(available_memory())} available; it comes out of ordinary memory",
        "/dev/shm": f"{shm} free; NCCL and torch's DataLoader use it, and actorlite does not",
        "open files": f"{files:,} (ulimit -n), of which the driver takes 5 for each actor",
        "locked memory": "unlimited" if locked < 0 else f"{size(locked)} (ulimit -l)",
        "RDMA": "found" if rdma else "none, so tensors go between hosts by tcp",
    }
    if locked >= 0 and rdma:
        facts["locked memory"] += "; RDMA needs it to be unlimited"
    if not rdma and "efa" in registry.rdma_drivers():
        facts["RDMA"] = "only EFA, where NIXL is skipped, so tensors go between hosts by tcp"
    return facts


def _gpus(topology: gpus.Topology) -> str:
    rows = (
        [
            topology.gpus.index(gpu) if gpu in topology.gpus else "hidden",
            *(gpu.index, gpu.uuid, "unknown" if gpu.numa_node is None else gpu.numa_node),
            *(size(gpu.memory), gpu.name),
        ]
        for gpu in dict.fromkeys([*topology.gpus, *topology.cpus_near])
    )
    head = [">logical", ">physical", "uuid", ">numa node", ">memory", "name"]
    return table(f"GPUs{topology.remark}", head, rows) or f"GPUs\n  none{topology.remark}\n"


def _try(route: str, memory: str, gpu_count: int) -> Finding:
    kind, lack = registry.TRANSPORTS[route], None
    if memory == "GPU" and not gpu_count:
        lack = "there is no GPU"
    elif memory == "GPU" and not probes.library_for(memory):
        lack = "it needs torch or CuPy"
    elif not kind.is_installed():
        lack = f"it needs the {kind.extra} extra: pip install {kind.extra}"
    if lack is not None:
        return Finding(route, memory, "unavailable", lack)
    try:
        speeds = probes.probe(route, memory)
    except Exception as error:
        return _failed(route, memory, error)
    remark = f"{speeds.route / 1e9:.3g} GB/s, where a plain copy makes {speeds.copy / 1e9:,.1f}"
    if speeds.route >= speeds.copy * SLOWEST:
        return Finding(route, memory, "ok", remark, speeds.route)
    return _too_slow(route, memory, remark, speeds)


def _try_pairs() -> Iterator[Finding]:
    try:
        for trial in probes.probe_pairs():
            found = _judge_pair(trial)
            found.source, found.target = trial.source, trial.target
            yield found
    except Exception as error:  # as when a host has left
        yield _failed("", "", error)


def _judge_pair(trial: probes.Trial) -> Finding:
    memory, speeds = trial.memory, trial.outcome
    if isinstance(speeds, Exception):
        return _failed("", memory, speeds)
    route, remark = speeds.taken, f"{speeds.route / 1e9:.3g} GB/s"
    kind = registry.TRANSPORTS.get(route)
    if memory == "GPU" and kind is not None and memory not in kind.trials:
        lack = "peer access" if trial.same_host else "RDMA, or no NIXL"
        remark += f", through host memory, as these have no {lack}"
        return Finding(route, memory, "indirect", remark, speeds.route)
    if memory == "GPU" and speeds.route < SLOWEST_BETWEEN_GPUS:
        return _too_slow(route, memory, remark, speeds)
    return Finding(route, memory, "ok", remark, speeds.route)


def _too_slow(route: str, memory: str, remark: str, speeds: probes.Speeds) -> Finding:
    advice = getattr(registry.TRANSPORTS.get(route), "trials", {}).get(memory)
    remark += f". {advice or 'Check that nothing else is loading this machine.'}"
    return Finding(route, memory, "TOO SLOW", remark, speeds.route)


def _failed(route: str, memory: str, error: Exception) -> Finding:
    reason = str(error).partition("\n")[0].partition(" Allow another route")[0]
    return Finding(route, memory, "FAILED", printable(reason))


def _pair_line(found: Finding) -> str:
    ends = printable(f"{found.source} to {found.target}" if found.source else "all")
    return f"  {ends:32} {found.route:9} {found.verdict:12} {found.remark}"
