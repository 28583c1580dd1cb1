"""Defines `al.start`, `al.connect` and `al.shutdown`, and counts the users of the runtime."""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Generator, Iterable
from typing import TYPE_CHECKING, Any, Self

import msgspec

from actorlite._api import checks
from actorlite._calls.process import Process
from actorlite._core.future import settled
from actorlite._core.operation import (
    ABANDONED,
    Operation,
    Steps,
    awaiting,
    blocking,
)
from actorlite._rpc import addresses
from actorlite._rpc.messages import Settings
from actorlite._rpc.peers import endpoint_of
from actorlite_transports import registry

if TYPE_CHECKING:
    from actorlite._api.roles import Role

_DEFAULTS = Settings(registry.OPTIONAL, store_limit=None, read_timeout=30.0, host_timeout=10.0)
_SHORTEST_HOST_TIMEOUT = 3  # the kernel's keep-alive probes are a second apart at least


class _SharedRuntime:
    """Counts the users of a role. `lock` guards the count and the class's attributes."""

    lock = threading.RLock()
    running: _SharedRuntime | None = None
    ending: _SharedRuntime | None = None  # the last one that was told to end

    def __init__(self, role: Role, given: dict[str, Any]) -> None:
        self.role = role
        self.given = given  # what a further `start` or `connect` must agree with
        self.users = 0
        self.pid = os.getpid()
        self._earlier = _SharedRuntime.ending
        _SharedRuntime.running = self
        atexit.unregister(_end_at_exit)
        atexit.register(_end_at_exit)

    def end(self) -> Operation[None]:
        io = self.role.io
        with _SharedRuntime.lock:
            if _SharedRuntime.running is self:
                _SharedRuntime.running, _SharedRuntime.ending, Process.current = None, self, None
                io.call(lambda: io.start(self._end()))
        return Operation("al.shutdown()", io.ended, lambda _: io.join())

    async def _end(self) -> None:
        try:
            await self.role.end()
            if self._earlier is not None:  # so that waiting for the last one waits for all
                await self._earlier.role.io.ended
        finally:
            self._earlier = None
            self.role.io.stop(self._close)

    def _close(self) -> None:
        self.role.close()
        with _SharedRuntime.lock:
            if _SharedRuntime.ending is self:
                _SharedRuntime.ending = None


class Runtime:
    """Keeps the runtime going for one user, until its `with` or `async with` block ends."""

    def __init__(self, shared: _SharedRuntime | None) -> None:
        self._shared = shared  # None in an actor, and once it has left
        if shared is None:
            assert Process.current is not None
            self.address = endpoint_of(Process.current.links.driver)
            self._ready = settled(None)
        else:
            shared.users += 1
            self.address, self._ready = shared.role.address, shared.role.ready

    def __await__(self) -> Generator[Any, None, Self]:
        return awaiting(self._steps())

    def result(self, timeout: float | None = None) -> Self:
        return blocking(self._steps(), timeout, "Starting the runtime")

    def __enter__(self) -> Self:
        try:
            return self.result()
        except BaseException:
            self._leave()
            raise

    def __exit__(self, *error: object) -> None:
        self._leave().result()

    async def __aenter__(self) -> Self:
        return await self

    async def __aexit__(self, *error: object) -> None:
        await self._leave()

    def __repr__(self) -> str:
        return f"<actorlite runtime at {self.address}>"

    def _steps(self) -> Steps[Self]:
        try:
            yield self._ready
        except ABANDONED:
            self._leave()
            raise
        if self._ready.error is not None:
            yield from self._leave()._steps()
        self._ready.result()
        return self

    def _leave(self) -> Operation[None]:
        with _SharedRuntime.lock:
            shared, self._shared = self._shared, None
            if shared is not None and shared.pid == os.getpid():
                shared.users -= 1
                if not shared.users or shared is not _SharedRuntime.running:
                    return shared.end()
        return Operation("al.shutdown()", settled(None))


def start(
    *,
    transports: Iterable[str] | None = None,
    store_limit: float | str | None = None,
    read_timeout: float | None = None,
    listen: str | None = None,
    hosts: int | None = None,
    interface: str | None = None,
    join_timeout: float = checks.JOIN_TIMEOUT,
    host_timeout: float | None = None,
) -> Runtime:
    """Start this process's runtime, or join the one that is running.

    Use it as `async with`, as `with`, or as `await al.start()`. It ends when its last user leaves.

    transports: the routes that tensors may take between processes.
    store_limit: the most bytes that each process stores, as a number or as in "2GiB".
    read_timeout: a read fails when its producer has been silent this long; 30 s by default.
    listen: the "host:port" at which `actorlite node` and `al.connect` can join.
    hosts: wait until there are this many, this one included, for at most `join_timeout` seconds.
    interface: the name or address of the network interface that other hosts are to use.
    host_timeout: calls to a host that has fallen silent fail within this; 10 s by default.
    """
    given: dict[str, Any] = {}
    if transports is not None:
        given["transports"] = checks.transports(transports)
    if store_limit is not None:
        given["store_limit"] = checks.size("store_limit", store_limit)
    if read_timeout is not None:
        given["read_timeout"] = checks.duration("read_timeout", read_timeout, least=0.1)
    if host_timeout is not None:
        given["host_timeout"] = checks.duration(
            "host_timeout", host_timeout, _SHORTEST_HOST_TIMEOUT
        )
    where: dict[str, Any] = {
        "listen": None if listen is None else addresses.split("listen", listen),
        "hosts": checks.limit("hosts", hosts, least=1),
        "interface": checks.label("interface", interface),
    }
    join_timeout = checks.duration("join_timeout", join_timeout)
    named = {name: value for name, value in where.items() if value is not None}
    with _SharedRuntime.lock:
        shared, process = _usable_runtime(), Process.current
        if shared is None and process is None:
            # Imported here, so that an actor's process does without them.
            from actorlite._api.roles import Driver
            from actorlite._cluster.control.endpoint import open_endpoint

            endpoint, chosen = open_endpoint(**where), msgspec.structs.replace(_DEFAULTS, **given)
            if join_timeout == checks.JOIN_TIMEOUT:
                join_timeout = endpoint.join_timeout or join_timeout
            return Runtime(
                _SharedRuntime(
                    Driver(chosen, endpoint, join_timeout), {**where, "hosts": endpoint.hosts}
                )
            )
        for name, value in given.items() if process is not None else ():
            _check_same(name, value, getattr(process and process.objects.settings, name))
        if shared is not None:
            for name, value in named.items():
                _check_same(name, value, shared.given.get(name))
        return Runtime(shared)


def connect(address: str, *, interface: str | None = None, timeout: float = 30) -> Runtime:
    """Join the runtime at "host:port" as a further client. Use the result as that of `start`.

    It keeps trying for `timeout` seconds. Leaving ends only what this process has spawned.
    """
    where = addresses.split("address", address)
    interface = checks.label("interface", interface)
    timeout = checks.duration("timeout", timeout)
    with _SharedRuntime.lock:
        shared = _usable_runtime()
        if shared is None and Process.current is None:
            from actorlite._api.roles import Client
            from actorlite._cluster.joining import chosen_interface

            role = Client(where, chosen_interface(interface), timeout, _open_if_wanted)
            return Runtime(_SharedRuntime(role, {"address": where}))
        runtime = Runtime(shared)
        if where not in (
            addresses.split("address", runtime.address),
            shared and shared.given.get("listen"),
        ):
            runtime._leave()
            _check_same("address", addresses.join(*where), runtime.address)
        return runtime


def shutdown() -> Operation[None]:
    """End the runtime now. The wait ends when every process that it started is gone.

    In a client, this ends only the connection, and what the client has spawned.
    """
    with _SharedRuntime.lock:
        shared = _SharedRuntime.running or _SharedRuntime.ending
        if shared is not None:
            return shared.end()
        if Process.current is not None:
            raise RuntimeError(
                "al.shutdown() is for the driver. To end this actor, use "
                "al.stop(al.context().handle)."
            )
    return Operation("al.shutdown()", settled(None))


def _usable_runtime() -> _SharedRuntime | None:
    if _SharedRuntime.running is not None and _SharedRuntime.running.role.orphaned:
        _SharedRuntime.running.end()
    return _SharedRuntime.running


def _open_if_wanted(role: Role) -> bool:
    with _SharedRuntime.lock:
        wanted = _SharedRuntime.running is not None and _SharedRuntime.running.role is role
        if wanted and role.process is not None:
            role.process.open()
        return wanted


def _check_same(name: str, asked: object, running: object) -> None:
    if asked != running:
        raise ValueError(
            f"The runtime is already running with {name}={running!r}, not {asked!r}. "
            f"Leave out {name} to join it, or call al.shutdown() first."
        )


def _end_at_exit() -> None:
    if _SharedRuntime.running or _SharedRuntime.ending:
        shutdown().result()


def _forget_in_fork() -> None:
    _SharedRuntime.lock, _SharedRuntime.running, _SharedRuntime.ending = (
        threading.RLock(),
        None,
        None,
    )


os.register_at_fork(after_in_child=_forget_in_fork)
