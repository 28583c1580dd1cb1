"""`al.options` and `al.spawn`."""

import functools
import logging
import os
import sys
from collections.abc import Callable, Generator, Mapping
from typing import Any, TypedDict, TypeVar, Unpack

from actorlite._actors import calls, settings
from actorlite._actors.calls import Arguments, Signature
from actorlite._actors.handles import Handle
from actorlite._actors.process import Process, current
from actorlite._objects.reads import Read
from actorlite._wire.link import Request
from actorlite._wire.messages import Spawn, Spawned, Target, Unspawn
from actorlite._wire.operation import Operation

A = TypeVar("A")

log = logging.getLogger("actorlite")


class Settings(TypedDict, total=False):
    gpus: float
    cpus: float
    env: Mapping[str, str]
    max_concurrency: int | None
    store_limit: int | None


_CHECKS: dict[str, Callable[[str, object], object]] = {
    "gpus": settings.gpus,
    "cpus": settings.amount,
    "env": settings.env,
    "max_concurrency": functools.partial(settings.limit, least=1),
    "store_limit": settings.limit,
}


class Options:
    """An immutable set of options for actors."""

    __slots__ = ("_given",)

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._given = given

    def options(self, **changes: Unpack[Settings]) -> "Options":
        """These options with further ones. `env` is merged; the others are replaced."""
        given = dict(self._given)
        for name, value in changes.items():
            if name not in _CHECKS:
                raise TypeError(f"There is no option {name!r}. {settings.suggest(name, _CHECKS)}")
            given[name] = _CHECKS[name](name, value)
        if "env" in changes:
            given["env"] = {**self._given.get("env", {}), **given["env"]}
        if given.get("gpus") and {"CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"} & {
            *given.get("env", ())
        }:
            raise ValueError(
                "gpus= sets CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER, so env= cannot. "
                "To choose among the GPUs, set CUDA_VISIBLE_DEVICES for the driver."
            )
        return Options(given)

    def spawn(self, cls: type[A], /, *args: Any, **kwargs: Any) -> Operation[Handle[A]]:
        """Start `cls(*args, **kwargs)` in a new process. Gives a handle once __init__ has ended."""
        if not isinstance(cls, type):
            raise TypeError(f"spawn() takes a class and then its arguments, not {cls!r}.")
        process, name, given = current(), cls.__name__, self._given
        parameters = (name, *calls.parameter_names(cls.__init__, skip=1))
        signature = Signature(Target.INIT, "__init__", f"{name}.__init__", parameters)
        arguments = calls.pack_arguments(process.objects, signature, (cls, *args), kwargs)
        env = given.get("env", {})
        path = [*filter(None, env.get("PYTHONPATH", "").split(os.pathsep)), *sys.path]
        request = Spawn(
            id=process.links.next_id(),
            name=name,
            gpus=given.get("gpus", 0),
            cpus=given.get("cpus", 0),
            env={os.fsencode(key): os.fsencode(value) for key, value in env.items()},
            inherited_env=dict(os.environb) if process.links.me == process.links.driver else None,
            path=[os.fsencode(entry) for entry in path if isinstance(entry, str)],
            cwd=os.getcwdb(),
            max_concurrency=given.get("max_concurrency"),
            store_limit=given.get("store_limit"),
        )
        return _Spawning(process, request, signature, arguments)

    def __eq__(self, other: object) -> bool:
        return self._given == other._given if isinstance(other, Options) else NotImplemented

    def __hash__(self) -> int:
        return hash(frozenset(self._given))

    def __repr__(self) -> str:
        return f"al.options({', '.join(f'{k}={v!r}' for k, v in self._given.items())})"


def options(**given: Unpack[Settings]) -> Options:
    """Options for actors: `await al.options(gpus=0.5).spawn(Cls, ...)`.

    gpus: a fraction of one GPU, or a whole number. 0, the default, hides every GPU.
    cpus: a share of the host's CPUs, for scheduling only.
    env: variables to set before the actor's interpreter starts.
    max_concurrency: how many calls may be running at once.
    store_limit: the most bytes that the actor stores.
    """
    return Options({}).options(**given)


def spawn(cls: type[A], /, *args: Any, **kwargs: Any) -> Operation[Handle[A]]:
    """Start `cls(*args, **kwargs)` in a new process. Gives a handle once __init__ has ended."""
    return Options({}).spawn(cls, *args, **kwargs)


class _Spawning(Operation[Handle[Any]]):
    """Undone if its wait is cancelled, or if it is dropped with the handle never taken."""

    _open = False  # nobody has had the outcome, and it has not been undone
    _waited = False

    def __init__(
        self, process: Process, spawn: Spawn, signature: Signature, arguments: Arguments
    ) -> None:
        links = process.links
        self._io = process.io
        self._unspawn = lambda: links.to(links.driver).ask(Unspawn(links.next_id(), spawn.id))
        started = links.to(links.driver).ask(spawn)
        outcome = self._io.run(_construct, process, started, signature, arguments, self._unspawn)
        super().__init__(f"Spawning {spawn.name}", outcome, Read.result)
        self._open = True

    def __await__(self) -> Generator[Any, None, Handle[Any]]:
        self._waited = True
        try:
            return (yield from super().__await__())
        finally:
            self._undo()

    def __del__(self) -> None:
        if self._open and not self._waited and not self._io.closed:
            log.warning("%s was undone, because it was dropped and never awaited.", self._what)
        self._undo()

    def _block(self, timeout: float | None) -> bool:
        self._waited = True
        return super()._block(timeout)

    def _finish(self) -> Handle[Any]:
        self._open = False
        return super()._finish()

    def _undo(self) -> None:
        if self._open:
            self._open = False
            self._io.call(self._unspawn)


async def _construct(
    process: Process,
    started: Request[Spawned],
    signature: Signature,
    arguments: Arguments,
    unspawn: Callable[[], Request[Any]],
) -> Read[Handle[Any]]:
    await started
    ref = calls.send(process, started.take().peer, signature, arguments)
    ref._cell.mark_seen()  # its failure is the spawn's, and is not logged
    read = process.objects.reader.read(ref)
    await read.landed
    if read.failed:
        await unspawn()  # so its process and its share are free by the time the error is raised
    return read
