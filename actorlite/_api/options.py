"""Defines `al.options`, `al.spawn` and `al.spawn_group`."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar, Unpack

from actorlite._api import checks, spawning, tasks
from actorlite._api.groups import Group
from actorlite._calls.handles import Handle
from actorlite._calls.placement_group import PlacementGroup
from actorlite._core.operation import Operation
from actorlite._core.text import suggest
from actorlite._rpc.messages import Bundle

if TYPE_CHECKING:
    from actorlite._api import typed

A = TypeVar("A")

LARGEST_GROUP = 100_000
SMALLEST_MEMORY_LIMIT = 1 << 20  # a smaller number was surely meant in another unit


class Settings(TypedDict, total=False):
    gpus: float
    cpus: float
    env: Mapping[str, str]
    max_concurrency: int | None
    max_pending: int
    threads: int | None
    stream_ahead: int
    lockstep: bool | None
    store_limit: float | str | None
    memory_limit: float | str | None
    call_timeout: float | None
    preload: Sequence[str] | None
    placement: PlacementGroup | Bundle | Sequence[Bundle] | None
    placement_timeout: float | None
    host: str | None
    mask_gpus: bool | Literal["group"]
    numa: bool
    prefix: Sequence[str | PathLike[str]]
    python: str | PathLike[str] | None
    name: str | None
    logs: str
    max_restarts: float
    retries: int


def _placement(name: str, value: object) -> PlacementGroup | tuple[Bundle, ...] | None:
    if value is None or isinstance(value, PlacementGroup):
        return value
    bundles = tuple(value) if isinstance(value, Iterable) else (value,)
    if not bundles or not all(isinstance(bundle, Bundle) for bundle in bundles):
        hint = " Await al.placement_group() to get one." * isinstance(value, Operation)
        raise TypeError(
            f"{name} must be a placement group, one of its bundles, or a list of them, "
            f"not {value!r}.{hint}"
        )
    if len({bundle.group for bundle in bundles}) > 1:
        raise ValueError(f"{name} has bundles of more than one placement group. Use those of one.")
    return bundles


def _mask(name: str, value: object) -> bool | str:
    if isinstance(value, str) and value.strip().lower() == "group":
        return "group"
    if value not in (True, False):
        raise TypeError(f"{name} must be True, False or 'group', not {value!r}.")
    return bool(value)


def _lockstep(name: str, value: object) -> bool | None:
    if value not in (None, True, False):
        raise TypeError(f"{name} must be True, False or None, not {value!r}.")
    return None if value is None else bool(value)


def _call_timeout(name: str, value: object) -> float | None:
    return None if value is None else checks.duration(name, value, least=0.001)


_CHECKS: dict[str, Callable[[str, object], object]] = {
    "gpus": checks.gpus,
    "cpus": checks.amount,
    "env": checks.env,
    "max_concurrency": functools.partial(checks.limit, least=1),
    "max_pending": functools.partial(checks.whole, least=1),
    "threads": functools.partial(checks.limit, least=1),
    "stream_ahead": functools.partial(checks.whole, least=1),
    "lockstep": _lockstep,
    "store_limit": checks.size,
    "memory_limit": functools.partial(checks.size, least=SMALLEST_MEMORY_LIMIT),
    "call_timeout": _call_timeout,
    "preload": checks.modules,
    "placement": _placement,
    "placement_timeout": checks.seconds,
    "host": checks.label,
    "mask_gpus": _mask,
    "numa": checks.flag,
    "prefix": checks.command,
    "python": checks.program,
    "name": checks.label,
    "logs": functools.partial(checks.choice, known=("forward", "file", "off")),
    "max_restarts": checks.restarts,
    "retries": checks.whole,
}


def _typed(function: Any) -> "typed.Spawn":
    return function  # type: ignore[no-any-return]


def _typed_for_groups(function: Any) -> "typed.SpawnGroup":
    return function  # type: ignore[no-any-return]


def _typed_for_tasks(function: Any) -> "typed.Submit":
    return function  # type: ignore[no-any-return]


class Options:
    """Holds an immutable set of options for actors and tasks."""

    __slots__ = ("_given",)

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._given = given

    def options(self, **changes: Unpack[Settings]) -> "Options":
        """Return these options with further ones. `env` is merged; the others are replaced."""
        given = dict(self._given)
        for name, value in changes.items():
            if name not in _CHECKS:
                hint = suggest(name.removeprefix("num_"), _CHECKS)
                raise TypeError(f"There is no option {name!r}. {hint}")
            given[name] = _CHECKS[name](name, value)
        if "env" in changes:
            given["env"] = {**self._given.get("env", {}), **given["env"]}
        ours = given.get("gpus") or not given.get("mask_gpus", True)
        if ours and {"CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"} & {*given.get("env", ())}:
            raise ValueError(
                "gpus= and mask_gpus= set CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER, so env= "
                "cannot. To choose among the GPUs, set CUDA_VISIBLE_DEVICES for the driver."
            )
        if given.get("prefix") and given.get("preload") is not None:
            raise ValueError(
                "prefix= starts a new interpreter, and preload= forks one. Choose one."
            )
        return Options(given)

    @_typed
    def spawn(self, cls: type[A], /, *args: Any, **kwargs: Any) -> Operation[Handle[A]]:
        """Start `cls(*args, **kwargs)` in a new process. Gives a handle once __init__ has ended."""
        return spawning.spawn(self._given, cls, args, kwargs)

    @_typed_for_groups
    def spawn_group(
        self, cls: type[A], size: int, /, *args: Any, **kwargs: Any
    ) -> Operation[Group[A]]:
        """Start `size` ranks, all or none, with the variables that torch.distributed reads."""
        if (size := checks.whole("size", size, least=1)) > LARGEST_GROUP:
            raise ValueError(f"A group has at most {LARGEST_GROUP:,} ranks, not {size:,}.")
        return spawning.spawn(self._given, cls, args, kwargs, size=size)

    @_typed
    def get_or_spawn(self, cls: type[A], /, *args: Any, **kwargs: Any) -> Operation[Handle[A]]:
        """Give the actor that has this `name`, or else a new one that belongs to the runtime."""
        if self._given.get("name") is None:
            raise ValueError("get_or_spawn() needs a name: al.options(name=...).get_or_spawn(Cls).")
        return spawning.spawn(self._given, cls, args, kwargs, shared=True)

    @_typed_for_tasks
    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run `fn(*args, **kwargs)` in a pooled worker. Gives a Ref, or a generator's Stream."""
        return tasks.submit(self._given, self, fn, args, kwargs)

    def __eq__(self, other: object) -> bool:
        return self._given == other._given if isinstance(other, Options) else NotImplemented

    def __hash__(self) -> int:
        return hash(frozenset(self._given))

    def __repr__(self) -> str:
        return f"al.options({', '.join(f'{k}={v!r}' for k, v in self._given.items())})"


def options(**given: Unpack[Settings]) -> Options:
    """Return options for actors and tasks, as in `await al.options(gpus=0.5).spawn(Cls, ...)`.

    gpus: a fraction of one GPU, or a whole number. 0, the default, hides every GPU.
    cpus: a share of the host's CPUs, for scheduling and for OMP_NUM_THREADS.
    env: variables to set before the actor's interpreter starts.
    max_concurrency: how many calls may be running at once.
    max_pending: how many may be waiting or running; a further one gets QueueFullError.
    threads: run plain methods on this many threads, which have no running event loop.
    stream_ahead: how many items a generator may run ahead of its reader.
    lockstep: whether a group's ranks run its calls in one order. None: once they have a
        torch.distributed process group.
    store_limit: the most bytes that the actor stores, as a number or as in "2GiB".
    memory_limit: it is killed if it and its subprocesses take more host memory than this.
    call_timeout: seconds after which a running call fails, and is cancelled or else killed.
    preload: modules to import once on each host, in a process that it is then forked from.
    placement: a placement group, a bundle or a list of bundles. None leaves the spawner's group.
    placement_timeout: seconds to wait for room.
    host: the name of the host to run on.
    mask_gpus: False leaves all of the host's GPUs visible, and "group" those of its group.
    numa: False leaves an actor that has a GPU unbound.
    prefix: a command to run the interpreter under, such as a profiler.
    python: another interpreter, of the same minor version.
    name: for `al.lookup`, `get_or_spawn`, logs and errors.
    logs: "forward" to the driver, "file" or "off".
    max_restarts: how often to start it again after a crash; -1 is always.
    retries: how often to run a task again after its worker's death, or a call_timeout.
    """
    return Options({}).options(**given)


@_typed
def spawn(cls: type[A], /, *args: Any, **kwargs: Any) -> Operation[Handle[A]]:
    """Start `cls(*args, **kwargs)` in a new process. Gives a handle once __init__ has ended."""
    return Options({}).spawn(cls, *args, **kwargs)


@_typed_for_groups
def spawn_group(cls: type[A], size: int, /, *args: Any, **kwargs: Any) -> Operation[Group[A]]:
    """Start `size` ranks, all or none, with the variables that torch.distributed reads."""
    return Options({}).spawn_group(cls, size, *args, **kwargs)


@_typed_for_tasks
def submit(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run `fn(*args, **kwargs)` in a pooled worker. Gives a Ref, or a generator's Stream."""
    return tasks.submit({}, None, fn, args, kwargs)
