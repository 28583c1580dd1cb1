"""Defines `al.prometheus_collector`."""

from collections.abc import Iterator
from typing import Any

from actorlite._api import checks
from actorlite._errors import ActorliteError
from actorlite._observing.status import ask_status
from actorlite._rpc.records import StatusSnapshot

_PROCESS = ("role", "name", "host", "pid")
_OF_LOAD = {  # by the field of `Load`
    "calls_queued": ("gauge", "Calls that have reached the actor, and not started"),
    "calls_running": ("gauge", "Calls that have started, and not ended"),
    "calls_outgoing": ("gauge", "Calls that the process has made, and that have no answer yet"),
    "calls_ended": ("counter", "Calls that have ended, in any way"),
    "calls_failed": ("counter", "Calls that have raised an exception"),
    "objects": ("gauge", "Objects in the process's store"),
    "stored_bytes": ("gauge", "Tensor data in the process's store"),
    "reserved_bytes": ("gauge", "Memory in the store's arenas, used or not"),
    "held_bytes": ("gauge", "Memory held by tensors that the process has received"),
    "memory_bytes": ("gauge", "The process's resident memory"),
    "oldest_call_seconds": ("gauge", "The age of the actor's oldest unfinished call"),
}
_FAMILIES: dict[str, tuple[str, str, tuple[str, ...]]] = {
    "up": ("gauge", "Whether there is a runtime, and its driver has answered", ()),
    "host_cpus": ("gauge", "The host's CPUs", ("host",)),
    "host_free_cpus": ("gauge", "Those that no actor or bundle has", ("host",)),
    "host_gpus": ("gauge", "The host's GPUs", ("host",)),
    "host_free_gpus": ("gauge", "Those that no actor or bundle has", ("host",)),
    "placements_waiting": ("gauge", "Spawns and placement groups that wait for room", ()),
    "process_up": ("gauge", "Whether the process has answered", _PROCESS),
    "restarts": ("gauge", "How often the actor has been restarted", _PROCESS),
    **{name: (*about, _PROCESS) for name, about in _OF_LOAD.items()},
    "received_bytes": ("counter", "Tensor data that the process has read", (*_PROCESS, "route")),
}


class Collector:
    """Gives a Prometheus registry the runtime's figures at each scrape."""

    def __init__(self, timeout: float) -> None:
        try:
            from prometheus_client import core
        except ImportError:
            raise ImportError(
                "al.prometheus_collector() needs actorlite's metrics extra: "
                "pip install prometheus-client"
            ) from None
        self._kinds = {"gauge": core.GaugeMetricFamily, "counter": core.CounterMetricFamily}
        self._timeout = timeout

    def describe(self) -> list[Any]:
        return list(self._families().values())

    def collect(self) -> list[Any]:
        families = self._families()
        try:
            samples = list(_samples(ask_status(0, self._timeout)))
        except (RuntimeError, TimeoutError, ActorliteError):  # the server's own metrics still count
            samples = [("up", (), 0)]
        for name, labels, value in samples:
            families[name].add_metric(labels, value)
        return list(families.values())

    def _families(self) -> dict[str, Any]:
        return {
            name: self._kinds[kind](f"actorlite_{name}", text, labels=labels)
            for name, (kind, text, labels) in _FAMILIES.items()
        }


def prometheus_collector(*, timeout: float = 1) -> Collector:
    """Return a collector for a Prometheus registry. Each scrape asks every process.

    A process that has not answered in `timeout` seconds is reported as down. It can be registered
    before the runtime starts.
    """
    return Collector(checks.duration("timeout", timeout, least=0.001))


def _samples(snapshot: StatusSnapshot) -> Iterator[tuple[str, tuple[str, ...], float]]:
    yield "up", (), 1
    yield "placements_waiting", (), len(snapshot.waiting)
    for host in snapshot.hosts:
        yield "host_cpus", (host.name,), host.cpus
        yield "host_free_cpus", (host.name,), host.free_cpus
        yield "host_gpus", (host.name,), len(host.gpus)
        yield "host_free_gpus", (host.name,), host.free_gpus
    # Those that have no pid yet may be alike, and a series must not be listed twice.
    by_labels = {(p.role, p.name, p.host, str(p.pid or "")): p for p in snapshot.processes}
    for labels, process in by_labels.items():
        yield "process_up", labels, process.load is not None
        if process.role == "actor":
            yield "restarts", labels, process.restarts
        if (load := process.load) is not None:
            for name in _OF_LOAD:
                yield name, labels, getattr(load, name)
            for route, nbytes in load.received_bytes.items():
                yield "received_bytes", (*labels, route), nbytes
