"""`al.start` and `al.shutdown`: the driver's runtime, and who is using it."""

import atexit
import os
import threading
from collections.abc import Generator, Iterable
from typing import Any, Self

import msgspec

from actorlite._actors import settings
from actorlite._actors.process import Process
from actorlite._cluster.supervisor import Supervisor
from actorlite._wire import doors
from actorlite._wire.messages import StoreSettings
from actorlite._wire.operation import Operation, check_seconds
from actorlite._wire.pending import settled
from actorlite_transports.routes import ROUTES

_DEFAULTS = StoreSettings(ROUTES, store_limit=None, read_timeout=30.0)


class _Driver:
    """`lock` guards the class's attributes, and the count of users."""

    lock = threading.RLock()
    running: "_Driver | None" = None
    ending: "_Driver | None" = None  # the last one that was told to end

    def __init__(self, settings: StoreSettings) -> None:
        listener, secret = doors.listen(), os.urandom(32)
        me = doors.peer_name(os.urandom(4).hex(), 0, listener)
        self.users = 0
        self.process = Process(me, me, secret, listener, "The driver", (), settings)
        self._supervisor = Supervisor(self.process.links, secret, settings)
        self._earlier = _Driver.ending
        self.process.open()

    def end(self) -> Operation[None]:
        io = self.process.io
        with _Driver.lock:
            if _Driver.running is self:
                _Driver.running, _Driver.ending, Process.current = None, self, None
                io.call(lambda: io.start(self._end()))
        return Operation("al.shutdown()", io.ended, lambda _: io.join())

    async def _end(self) -> None:
        try:
            await self._supervisor.end_all()
            await self.process.links.close()
            if self._earlier is not None:  # so that waiting for the last one waits for all
                await self._earlier.process.io.ended
        finally:
            self._earlier = None
            self.process.io.stop(self._close)

    def _close(self) -> None:
        self._supervisor.close()
        self.process.objects.close(readers_gone=True)
        with _Driver.lock:
            if _Driver.ending is self:
                _Driver.ending = None


class Runtime:
    """One user's hold on the runtime. Leaving its `with` or `async with` block gives it up."""

    def __init__(self, driver: _Driver | None) -> None:
        self._driver = driver  # None in an actor, and once it has left

    def __await__(self) -> Generator[Any, None, Self]:
        yield from ()
        return self

    def result(self, timeout: float | None = None) -> Self:
        check_seconds("timeout", timeout)
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._leave().result()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self._leave()

    def _leave(self) -> Operation[None]:
        with _Driver.lock:
            driver, self._driver = self._driver, None
            if driver is not None and not driver.process.objects.forked:
                driver.users -= 1
                if not driver.users or driver is not _Driver.running:
                    return driver.end()
        return Operation("al.shutdown()", settled(None))


def start(
    *,
    transports: Iterable[str] | None = None,
    store_limit: int | None = None,
    read_timeout: float | None = None,
) -> Runtime:
    """Start this process's runtime, or join the one that is running.

    Use it as `async with`, as `with`, or as `await al.start()`. It ends when its last user leaves.

    `transports` limits the routes that tensors take between processes. `store_limit` bounds the
    bytes that each process stores. A read fails when its producer has been silent for
    `read_timeout` seconds, 30 by default.
    """
    given: dict[str, Any] = {}
    if transports is not None:
        given["transports"] = settings.transports(transports)
    if store_limit is not None:
        given["store_limit"] = settings.whole("store_limit", store_limit)
    if read_timeout is not None:
        given["read_timeout"] = settings.duration("read_timeout", read_timeout, least=0.1)
    with _Driver.lock:
        process = Process.current
        if process is None:
            _Driver.running = _Driver(msgspec.structs.replace(_DEFAULTS, **given))
            atexit.unregister(_end_at_exit)
            atexit.register(_end_at_exit)
        else:
            for name, value in given.items():
                _check_same(name, value, getattr(process.objects.settings, name))
        if _Driver.running is not None:
            _Driver.running.users += 1
        return Runtime(_Driver.running)


def shutdown() -> Operation[None]:
    """End the runtime now. The wait ends when every process that it started is gone."""
    with _Driver.lock:
        driver = _Driver.running or _Driver.ending
        if driver is not None:
            return driver.end()
        if Process.current is not None:
            raise RuntimeError(
                "al.shutdown() is for the driver. To end this actor, use "
                "al.stop(al.context().handle)."
            )
    return Operation("al.shutdown()", settled(None))


def _check_same(name: str, asked: object, running: object) -> None:
    if asked != running:
        raise ValueError(
            f"The runtime is already running with {name}={running!r}, not {asked!r}. "
            f"Leave out {name} to join it, or call al.shutdown() first."
        )


def _end_at_exit() -> None:
    if _Driver.running or _Driver.ending:
        shutdown().result()


def _forget_in_fork() -> None:
    _Driver.lock, _Driver.running, _Driver.ending = threading.RLock(), None, None


os.register_at_fork(after_in_child=_forget_in_fork)
