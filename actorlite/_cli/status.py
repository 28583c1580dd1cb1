"""Implements `actorlite status`, which shows a runtime's hosts, actors and objects."""

import argparse
import json
import shutil
import sys
import time
from collections import Counter
from collections.abc import Iterable
from typing import Any

import msgspec

from actorlite._api import checks
from actorlite._cli import attaching
from actorlite._cli.text import age, clip, size, table
from actorlite._core.text import printable
from actorlite._errors import ActorDiedError
from actorlite._rpc.records import ProcessRecord, StatusSnapshot

MOST_OBJECTS = 1000

_MOST_NAMED = 4  # holders of one object
_LEAST_LINES = 4  # of a table: its title, its head, a row, and the count of the others


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "status",
        help="show a runtime's hosts, actors, queues and stored objects",
        description="Show a running program's hosts, bundles, actors, queues, stored bytes and "
        "traffic, and its largest objects with what made them and who holds them.",
    )
    parser.add_argument("--watch", action="store_true", help="repeat until Ctrl-C, or its end")
    parser.add_argument(
        "--every", type=float, metavar="SECONDS", help="--watch at this pace, and not each second"
    )
    parser.add_argument("--json", action="store_true", help="print JSON; with --watch, a line each")
    parser.add_argument(
        "--objects", type=int, default=10, metavar="N", help="how many to list (default 10)"
    )
    attaching.add_options(parser)
    parser.set_defaults(command=_status)


def _status(options: argparse.Namespace) -> int:
    pause = checks.duration("--every", 1 if options.every is None else options.every, least=0.05)
    options.watch |= options.every is not None
    if not 0 <= options.objects <= MOST_OBJECTS:
        raise ValueError(f"--objects must be from 0 to {MOST_OBJECTS:,}, not {options.objects:,}.")
    with attaching.attached(options) as timeout:
        _show(attaching.snapshot(options.objects, timeout), options)
        while options.watch:
            time.sleep(pause)
            try:
                _show(attaching.snapshot(options.objects, timeout), options)
            except TimeoutError as error:
                print(error, file=sys.stderr)
            except ActorDiedError:
                print("The runtime has ended.", file=sys.stderr)
                break
    return 0


def _show(snapshot: StatusSnapshot, options: argparse.Namespace) -> None:
    if options.json:
        print(json.dumps(msgspec.to_builtins(snapshot), indent=None if options.watch else 2))
    elif options.watch and sys.stdout.isatty():
        snapshot.processes.sort(key=_urgency)  # the screen may not have room for all
        print("\x1b[H\x1b[J" + "\n".join(fit(render(snapshot), *shutil.get_terminal_size())))
    else:
        print(render(snapshot), end="\n" * options.watch)
    sys.stdout.flush()


def _urgency(process: ProcessRecord) -> tuple[bool, int, int, int]:
    load = process.load
    work = (-load.calls_queued, -load.calls_running, -load.stored_bytes) if load else (0, 0, 0)
    return process.state == "up", *work


def fit(text: str, columns: int, lines: int) -> list[str]:
    """Cut the text to one screen. The longest tables lose rows first, so that each is
    still there.
    """
    parts = [part.splitlines() for part in text.split("\n\n")]
    shown = list(map(len, parts))
    while sum(shown) >= lines and max(shown) > _LEAST_LINES:
        shown[shown.index(max(shown))] -= 1
    screen: list[str] = []
    for part, count in zip(parts, shown, strict=True):
        if count < len(part):
            part[count - 1 :] = [
                f"  ... {len(part) - count + 1:,} more rows, if run without --watch"
            ]
        screen += part
    return [clip(line, columns) for line in screen[: max(lines - 1, 1)]]


def render(snapshot: StatusSnapshot) -> str:
    actors = sum(each.role == "actor" for each in snapshot.processes)
    parts = [
        f"Runtime at {snapshot.address}, with {actors:,} actor{'s' * (actors != 1)}\n",
        _hosts(snapshot),
        _bundles(snapshot),
        "".join(f"{printable(line)}\n" for line in snapshot.waiting),
        _calls(snapshot),
        _stores(snapshot),
        _objects(snapshot),
    ]
    return "\n".join(filter(None, parts))


def _hosts(snapshot: StatusSnapshot) -> str:
    rows = (
        [host.name, f"{host.free_cpus:g} of {host.cpus}", f"{host.free_gpus:g} of {len(host.gpus)}"]
        for host in snapshot.hosts
    )
    return table("Hosts", ["host", ">free cpus", ">free gpus"], rows)


def _bundles(snapshot: StatusSnapshot) -> str:
    rows = (
        [
            f"{each.group}.{each.index}",
            each.host,
            f"{each.free_cpus:g} of {each.cpus:g}" if each.cpus else "",
            f"{each.free_gpus:g} of {each.gpu_share:g}" if each.gpus else "",
            ",".join(map(str, each.gpus)),
        ]
        for each in snapshot.bundles
    )
    return table("Bundles", ["bundle", "host", ">free cpus", ">free gpus", "on gpu"], rows)


def _calls(snapshot: StatusSnapshot) -> str:
    def row(each: ProcessRecord) -> list[object]:
        load, share = each.load, f" ({each.gpu_share:g})" * (0 < each.gpu_share < 1)
        counts: list[int | None] = [None] * 4
        if load is not None and each.role == "actor":
            counts = [load.calls_queued, load.calls_running, load.calls_ended, load.calls_failed]
        return [
            *(each.name, each.pid, each.host if len(snapshot.hosts) > 1 else "", each.state),
            ",".join(map(str, each.gpus)) + share,
            "" if each.group is None else f"{each.group}.{each.bundle}",
            each.restarts or "",
            *(n if n is None else f"{n:,}" for n in (*counts, load and load.calls_outgoing)),
            size(load.memory_bytes) if load else "",
            f"{load.oldest_call}(), {age(load.oldest_call_seconds)}"
            if load and load.oldest_call
            else "",
        ]

    head = ["name", ">pid", "host", "state", "gpu", "bundle", ">restarts"]
    head += [">queued", ">running", ">ended", ">failed", ">outgoing", ">memory", "oldest call"]
    return table("Processes, and their calls", head, map(row, snapshot.processes))


def _stores(snapshot: StatusSnapshot) -> str:
    rows: list[list[object]] = []
    totals = Counter[str]()
    for each in snapshot.processes:
        if (load := each.load) and (load.objects or load.reserved_bytes or load.received_bytes):
            stored = f"{load.objects:,}", size(load.stored_bytes), size(load.reserved_bytes)
            read = size(load.held_bytes), _by_route(load.received_bytes)
            rows.append([each.name, each.pid, *stored, *read])
            totals.update(load.received_bytes)
    head = ["name", ">pid", ">objects", ">stored", ">reserved", ">held", "received"]
    return table("Stores", head, rows) + f"\nTraffic: {_by_route(totals)}\n" * bool(totals)


def _by_route(received: dict[str, int]) -> str:
    return ", ".join(f"{size(n)} by {route}" for route, n in Counter(received).most_common())


def _objects(snapshot: StatusSnapshot) -> str:
    titles = {each.peer: f"{each.name} ({each.pid})" for each in snapshot.processes}
    gpus = {gpu.uuid: f"gpu {gpu.index}" for host in snapshot.hosts for gpu in host.gpus}

    def names(peers: Iterable[str]) -> str:
        known = [titles.get(peer, peer) for peer in peers]
        more = len(known) - _MOST_NAMED
        return ", ".join(known[:_MOST_NAMED]) + f" and {more:,} more" * (more > 0)

    rows = (
        [
            size(each.bytes),
            ", ".join(gpus.get(device, device) for device in each.devices) or "cpu",
            names([each.stored_in]),
            age(each.age_seconds),
            names(each.holders),
            names(each.readers),
            each.origin + " (revoked)" * each.revoked,
        ]
        for each in snapshot.largest_objects
    )
    head = [">size", "on", "stored in", ">age", "held by", "read or viewed by", "made by"]
    return table("Largest objects", head, rows)
