"""Holds this process's part in a runtime, whether it is the driver, an actor or a client."""

import os
import socket
from functools import partial
from typing import Any

from actorlite._calls import streams
from actorlite._calls.routing import Router
from actorlite._core.threads import IoThread
from actorlite._data.objects import Objects
from actorlite._rpc import watchdog
from actorlite._rpc.dispatch import LinkTable
from actorlite._rpc.messages import Item, Settings


class Process:
    current: "Process | None" = None

    def __init__(
        self,
        io: IoThread,
        me: str,
        driver: str,
        secret: bytes,
        listener: socket.socket,
        name: str,
        gpus: tuple[str, ...],
        settings: Settings,
    ) -> None:
        self.io = io
        self.actor: str | None = None  # the one that it is, if any
        self.task_pools: Any = None  # once it has submitted a task
        self.links = LinkTable(
            io, me, driver, secret, listener, settings.host_timeout * watchdog.SHARE
        )
        self.objects = Objects(self.links, name, gpus, settings)
        self.router = Router(self.links)
        self.links.handlers[Item] = lambda link, item: streams.on_item(self.objects, link, item)
        self.links.poller.takers[Item] = partial(streams.take_item, self.links.poller.settled)

    def open(self) -> None:
        """Start accepting connections. Call this once every message has its handler."""
        Process.current = self
        self.io.call(self.links.listener.open)


def current() -> Process:
    if Process.current is None:
        raise RuntimeError(
            "No runtime is running in this process. Put this code inside `async with al.start():`."
        )
    return Process.current


_inherited: list[Process] = []  # finalizing these would close what the parent still uses


def _leave_in_fork() -> None:
    process, Process.current = Process.current, None
    if process is not None:
        process.io.closed = process.objects.table.forked = True
        _inherited.append(process)


os.register_at_fork(after_in_child=_leave_in_fork)
