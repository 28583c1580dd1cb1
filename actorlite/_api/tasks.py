"""Submits tasks, and defines the two kinds of actor that serve them."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from actorlite._api import spawning
from actorlite._calls import submit as calls
from actorlite._calls import task_functions
from actorlite._calls.handles import Handle
from actorlite._calls.process import Process, current
from actorlite._calls.submit import Arguments
from actorlite._calls.task_pool import TaskPool, pools_of
from actorlite._data import adoption, descriptors
from actorlite._data.objects import pickle_scalars
from actorlite._errors import ActorDiedError
from actorlite._refs.ref import Packed, Ref
from actorlite._rpc.messages import LeaseWorker, RefId
from actorlite._rpc.peers import address_of
from actorlite._worker.context import context

_ONLY_FOR_ACTORS = ("name", "max_restarts", "max_concurrency", "max_pending", "threads", "lockstep")
_LARGE = 1 << 20  # bytes of arguments, from which a task would rather run on their host


class ResultStore:
    """Keeps the tensors of one host's finished tasks, as their workers may be killed."""

    def adopt(self, stored: RefId, descriptor: bytes) -> tuple[Ref[Any], bytes]:
        return adoption.adopt(current().objects, stored, descriptor, "keep a task's result")


class Task:
    """Is the actor in a task worker. Its runner calls the tasks' functions, and not its methods."""

    def __init__(self) -> None:
        self._store: Handle[ResultStore] | None = None
        current().objects.hand_on = self._hand_on

    def _hand_on(self, packed: Packed) -> Packed:
        try:
            storage, descriptor = self._adopt(packed)
        except ActorDiedError:
            self._store = None
            storage, descriptor = self._adopt(packed)
        descriptor = descriptor if packed.descriptor else b""  # as it is too large for a message
        refs = (*packed.refs, storage)
        return Packed(packed.pickle, refs, storage._id, None, descriptor, packed.nbytes)

    def _adopt(self, packed: Packed) -> Any:
        if self._store is None:
            host = context().host
            given = {"name": f"Task results on {host}", "host": host, "threads": 4}
            self._store = spawning.spawn(given, ResultStore, (), {}, shared=True).result()
        assert self._store is not None
        return self._store.adopt(packed.stored, packed.descriptor).result()


def check(given: Mapping[str, Any]) -> None:
    for name in _ONLY_FOR_ACTORS:
        if name in given:
            hint = " For tasks there is retries=." * (name == "max_restarts")
            raise ValueError(f"{name}= is an option of actors, and not of tasks.{hint}")
    if given.get("mask_gpus") == "group":
        raise ValueError("mask_gpus='group' is for spawn_group(). For a task give True or False.")


def new_pool(
    process: Process, given: Mapping[str, Any], near: str, most_workers: float = math.inf
) -> TaskPool:
    return TaskPool(pools_of(process), _request(process, given, near), most_workers)


def submit(
    given: Mapping[str, Any],
    key: object,
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    pool: TaskPool | None = None,
    may_start: Callable[[], bool] | None = None,
) -> Any:
    """`key` is equal for equal options."""
    if not callable(fn):
        raise TypeError(f"submit() takes a function and then its arguments, not {fn!r}.")
    process = current()
    function, leading = task_functions.prepare(process.objects, fn)
    args = (*leading, *args) if leading else args
    arguments = (not kwargs and pickle_scalars(args, (args, kwargs))) or calls.pack_arguments(
        process.objects, function.signature, args, kwargs
    )
    if pool is None:
        pools = pools_of(process)
        near = "" if isinstance(arguments, bytes) else _host_of(process, arguments)
        if (pool := pools.by_key.get(key := (key, near, pools.epoch()))) is None:
            check(given)
            pool = pools.by_key.setdefault(key, new_pool(process, given, near))
    ahead = given.get("stream_ahead", spawning.STREAM_AHEAD)
    return pool.submit(function, arguments, given.get("retries", 0), ahead, may_start)


def _host_of(process: Process, arguments: Arguments) -> str:
    """Return the address of the other host that has most of these bytes, if many are on one."""
    nbytes: dict[str, int] = {}
    for _, index in arguments.awaited:
        ref = arguments.packed.refs[index]
        if (packed := ref._slot.value) is not None and packed.stored is not None:
            place, size = packed.stored[0], _size_of(packed)
        else:  # it is unknown here, and large if it was worth a put
            place, size = ref._id[0], _LARGE * (packed is None and ref._id[1] < 0)
        host = address_of(place)[0]
        nbytes[host] = nbytes.get(host, 0) + size
    host = max(nbytes, key=nbytes.__getitem__, default="")
    return host if nbytes.get(host, 0) >= _LARGE and host != address_of(process.links.me)[0] else ""


def _size_of(packed: Packed) -> int:
    if not packed.descriptor:
        return _LARGE
    table = descriptors.decode_table(descriptors.decode(packed.descriptor).tensors)
    return sum(layout.nbytes for layout in table.layouts)


def _request(process: Process, given: Mapping[str, Any], near: str) -> LeaseWorker:
    given = {"cpus": 1, **given}
    if given["cpus"] > 1 and not os.environ.get("OMP_NUM_THREADS", "").strip():
        threads = {"OMP_NUM_THREADS": str(math.ceil(given["cpus"]))}
        given["env"] = {**threads, **given.get("env", {})}
    spawn = spawning.describe_task_worker(process, given, Task)
    return LeaseWorker(0, spawn, near or address_of(process.links.me)[0])
