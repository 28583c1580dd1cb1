"""Finds the runtime that a command is about, and joins it as a client."""

import argparse
import contextlib
import logging
import os
from collections.abc import Iterator

from actorlite._api import checks, runtime
from actorlite._calls.process import current
from actorlite._cluster import discovery
from actorlite._cluster.node import sweep
from actorlite._core.text import printable, suggest
from actorlite._observing.status import ask_status
from actorlite._rpc import addresses
from actorlite._rpc.records import ProcessRecord, StatusSnapshot


def add_options(parser: argparse.ArgumentParser) -> None:
    which = parser.add_mutually_exclusive_group()
    which.add_argument(
        "--pid", type=int, help="choose the runtime by the pid of its driver, or of an actor"
    )
    which.add_argument(
        "--address",
        metavar="HOST:PORT",
        help="the driver's; by default the one runtime that you have on this machine",
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=2,
        metavar="SECONDS",
        help="how long to wait for each process (default %(default)g)",
    )


@contextlib.contextmanager
def attached(options: argparse.Namespace) -> Iterator[float]:
    """Join the runtime for the length of a block, and give the time to wait for each process."""
    timeout = checks.duration("--timeout", options.timeout, least=0.01)
    given, ours = options.address, list(discovery.find())
    if given is not None:
        address = addresses.split("--address", given)
    else:
        address = _the_only_one(ours) if options.pid is None else _of_process(options.pid, ours)
    local = any(found.address == address for found in ours)
    for name in ("ACTORLITE_TOKEN", "ACTORLITE_TOKEN_FILE") if local else ():
        os.environ.pop(name, None)  # it may be meant for another runtime
    logging.getLogger("actorlite").setLevel(logging.WARNING)
    where = addresses.join(*address)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(runtime.connect(where, timeout=timeout + 1))
        except TimeoutError:
            if not local:
                raise
            text = f"The driver at {where} does not answer. It may be stopped, or holding its GIL."
            raise TimeoutError(text) from None
        yield timeout


def snapshot(largest: int, timeout: float) -> StatusSnapshot:
    """Return the runtime's status, without this command's own process."""
    taken = ask_status(largest, timeout)
    taken.processes = [each for each in taken.processes if each.peer != current().links.me]
    return taken


def matching(processes: list[ProcessRecord], wanted: str) -> list[ProcessRecord]:
    """Return the processes that have this name, class, group's name or pid."""

    def spellings(each: ProcessRecord) -> list[str]:
        name = each.name
        return [name, printable(name), name.rpartition("[")[0], each.cls or "", str(each.pid)]

    found = [each for each in processes if wanted in spellings(each)] or [
        each for each in processes if wanted.lower() in map(str.lower, spellings(each))
    ]
    if not found:
        names = {printable(each.name) for each in processes}
        raise LookupError(f"There is no actor {wanted!r}. {suggest(wanted, names)}")
    return found


def _of_process(pid: int, found: list[discovery.DiscoveryFile]) -> tuple[str, int]:
    """Return the address of the runtime whose driver is this process, or an ancestor of it."""
    by_pid, ancestor = {one.pid: one.address for one in found}, pid
    with contextlib.suppress(OSError):
        while ancestor not in by_pid:
            ancestor = sweep.parent_of(ancestor)
        return by_pid[ancestor]
    others = f" Yours here are: {'; '.join(_who(one.pid) for one in found)}." * bool(found)
    raise LookupError(f"Process {pid} is not the driver or an actor of a runtime of yours.{others}")


def _the_only_one(found: list[discovery.DiscoveryFile]) -> tuple[str, int]:
    if not found:
        raise LookupError(
            "You have no runtime on this machine. For one elsewhere, give --address HOST:PORT."
        )
    if len(found) > 1:
        listed = "; ".join(f"{addresses.join(*one.address)} ({_who(one.pid)})" for one in found)
        raise ValueError(
            f"You have {len(found)} runtimes here. Choose with --address or --pid: {listed}."
        )
    return found[0].address


def _who(pid: int) -> str:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", errors="replace") as file:
        words = [os.path.basename(word) for word in file.read().split("\0")[:3]]
        return f"pid {pid}, {printable(' '.join(words).strip()[:60])}"
    return f"pid {pid}"
