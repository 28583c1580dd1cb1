"""Watches a worker from outside for its `memory_limit` and `call_timeout`.

The worker cannot do that for itself, as code that loops in C may never give up the GIL.
"""

import asyncio
import contextlib
import os
import time
from collections.abc import Iterator

from actorlite._cluster.node.processes import Child
from actorlite._core.threads import ThreadPool
from actorlite._rpc.call_clock import CallClock
from actorlite._rpc.messages import Cause, ProcessSpec

GRACE = 1.0  # seconds for a call that has timed out to end, before its process is killed
_TICK = 0.05
_SEARCH_SECONDS = 2.0  # between looks through all of /proc, for subprocesses that have left home


async def until_broken(
    child: Child, spec: ProcessSpec, clock: CallClock | None, helpers: ThreadPool
) -> Cause:
    """Return why the worker has to be killed, once it has."""
    strays, search_at = set[int](), time.monotonic() + _SEARCH_SECONDS
    while True:
        await asyncio.sleep(_TICK)
        if (
            clock is not None
            and (call := clock.oldest())
            and time.monotonic() > call.deadline + GRACE
        ):
            event = (
                f"was killed (as {call.name}() ran past its call_timeout of "
                f"{spec.call_timeout:g} s and could not be cancelled)"
            )
            return Cause(event, limit="call_timeout", overdue=call.id)
        if spec.memory_limit is None:
            continue
        if time.monotonic() > search_at:
            await (found := helpers.run(child.family))
            strays, search_at = set(found.result()), time.monotonic() + _SEARCH_SECONDS
        await (used := helpers.run(_memory, child.pid, strays, spec.memory_limit))
        if (nbytes := used.result()) > spec.memory_limit:
            event = (
                f"was killed (as it and its subprocesses took {nbytes >> 20:,} MiB, and its "
                f"memory_limit is {spec.memory_limit / (1 << 20):,.0f} MiB)"
            )
            return Cause(event, limit="memory_limit")


def _memory(pid: int, strays: set[int], limit: int) -> int:
    """Count private and shared memory, and no file's pages, which the kernel can take back.

    Resident sizes are quick to read, but count a page once for each process that shares it.
    """
    pids = {*_descendants(pid), *strays}
    resident = {each: _figures(f"/proc/{each}/status", b"RssAnon:", b"RssShmem:") for each in pids}
    if sum(resident.values()) <= limit:
        return sum(resident.values())
    shares = (_figures(f"/proc/{n}/smaps_rollup", b"Pss_Anon:", b"Pss_Shmem:") for n in resident)
    return sum(shares) or sum(resident.values())


def _descendants(pid: int) -> Iterator[int]:
    left = [pid]
    while left:
        yield (pid := left.pop())
        with contextlib.suppress(OSError):
            for thread in os.listdir(f"/proc/{pid}/task"):
                left += map(int, _read(f"/proc/{pid}/task/{thread}/children").split())


def _figures(path: str, *names: bytes) -> int:
    lines = map(bytes.split, _read(path).splitlines())
    return sum(int(line[1]) << 10 for line in lines if line and line[0] in names)


def _read(path: str) -> bytes:
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        return file.read()
    return b""
