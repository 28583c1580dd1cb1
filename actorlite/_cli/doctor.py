"""Implements `actorlite doctor`, which checks this machine and times each route."""

import argparse
import importlib.metadata
import importlib.util
import os
import platform
import resource
import shutil
import socket
from typing import Any

from actorlite._cli import probes
from actorlite._cli.text import size, table
from actorlite._cluster.node import gpus
from actorlite._errors import PlacementError
from actorlite._rpc.messages import RELEASE
from actorlite_transports import registry
from actorlite_transports.memory.limits import available_memory, usable_cpus

SLOWEST = 1 / 50  # of a plain copy; a route that has fallen back to a slow path is far below it

_ON_HOST, _ON_GPU = 64 << 20, 512 << 20
_TIMEOUT = 90.0


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "doctor",
        help="check this machine, and time each route for tensors",
        description="List this machine's GPUs, memory and limits, and try each route between two "
        "processes. The exit code is 1 if a route fails or is far too slow. A route that lacks its "
        "hardware or its package is no failure.",
    )
    parser.set_defaults(command=_doctor)


def _doctor(_: argparse.Namespace) -> int:
    print(_machine(), flush=True)
    faults = 0
    try:
        topology = gpus.discover()
        listing, count = _gpus(topology), len(topology.gpus)
    except PlacementError as error:
        listing, count, faults = f"GPUs\n  {error}\n", 0, 1
    print(f"{listing}\nRoutes, between two processes", flush=True)
    for route, memory in _trials():
        if lack := _lack(route, memory, count):
            verdict, remark = "unavailable", lack
        else:
            verdict, remark = _try(route, memory)
        faults += verdict.isupper()
        print(f"  {route:9} {memory:5} {verdict:12} {remark}", flush=True)
    print(f"\n{faults} problem{'s' * (faults != 1)} found." if faults else "\nNo problem found.")
    return int(bool(faults))


def _trials() -> list[tuple[str, str]]:
    """Return each (route, memory) to time. The routes that every machine has come first."""
    kinds = sorted(registry.TRANSPORTS.values(), key=lambda kind: kind.extra)
    return [(k.name, memory) for memory in ("host", "GPU") for k in kinds if memory in k.trials]


def _machine() -> str:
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
    return "This machine\n" + "".join(f"  {name:14} {fact}\n" for name, fact in facts.items())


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


def _lack(route: str, memory: str, gpu_count: int) -> str | None:
    if memory == "GPU" and not gpu_count:
        return "there is no GPU"
    if memory == "GPU" and not _has("cupy"):
        return "it needs the cuda12 or cuda13 extra: pip install cupy-cuda12x, or cupy-cuda13x"
    if not (kind := registry.TRANSPORTS[route]).is_installed():
        return f"it needs the {kind.extra} extra: pip install {kind.extra}"
    return None


def _has(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def _try(route: str, memory: str) -> tuple[str, str]:
    """Time a route, and return a verdict, in capitals if it is a fault, with a remark."""
    on_host = "numpy" if _has("numpy") else None, _ON_HOST
    try:
        speeds = probes.probe(route, *(("cupy", _ON_GPU) if memory == "GPU" else on_host), _TIMEOUT)
    except TimeoutError:
        return "FAILED", f"it did not finish in {_TIMEOUT:g} s"
    except Exception as error:
        return "FAILED", str(error).partition("\n")[0].partition(" Allow another route")[0]
    return judge(route, memory, speeds)


def judge(route: str, memory: str, speeds: probes.Speeds) -> tuple[str, str]:
    figures = f"{speeds.route / 1e9:.3g} GB/s, where a plain copy makes {speeds.copy / 1e9:,.1f}"
    if speeds.route >= speeds.copy * SLOWEST:
        return "ok", figures
    advice = registry.TRANSPORTS[route].trials[memory]
    return "TOO SLOW", f"{figures}. {advice or 'Check that nothing else is loading this machine.'}"
