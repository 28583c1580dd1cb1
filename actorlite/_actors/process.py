"""This process's part in a runtime, be it the driver or an actor."""

import os
import socket

from actorlite._objects.objects import Objects
from actorlite._wire.links import Links
from actorlite._wire.messages import StoreSettings
from actorlite._wire.threads import IoThread


class Process:
    current: "Process | None" = None

    def __init__(
        self,
        me: str,
        driver: str,
        secret: bytes,
        listener: socket.socket,
        name: str,
        gpus: tuple[str, ...],
        settings: StoreSettings,
    ) -> None:
        self.io = IoThread()
        self.links = Links(self.io, me, driver, secret, listener)
        self.objects = Objects(self.links, name, gpus, settings)

    def open(self) -> None:
        """Once every message has its handler."""
        Process.current = self
        self.io.call(self.links.doors.open)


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
        process.io.closed = process.objects.forked = True
        _inherited.append(process)


os.register_at_fork(after_in_child=_leave_in_fork)
