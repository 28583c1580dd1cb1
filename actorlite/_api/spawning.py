"""Has the driver start actors' processes, and then calls their __init__."""

import math
import os
import site
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from actorlite._api import groups
from actorlite._calls import methods, script_settings, submit
from actorlite._calls.handles import Handle
from actorlite._calls.placement_group import undo
from actorlite._calls.process import Process, current
from actorlite._calls.results import name_rank
from actorlite._calls.submit import Arguments, Signature
from actorlite._core.future import until, wait_first
from actorlite._core.operation import Undoable
from actorlite._core.text import clean_text
from actorlite._data.reader import Read
from actorlite._refs.ref import Ref, ResultSlot
from actorlite._rpc.link import Request
from actorlite._rpc.messages import Actor, Found, ProcessSpec, Spawn, Target, Where
from actorlite._worker.context import own_placement_group

MAX_PENDING = 500_000
STREAM_AHEAD = 64

_Outcome = Actor | dict[int, Read[Handle[Any]]]  # by rank: all of them, or the first to fail


def spawn(
    given: Mapping[str, Any],
    cls: type,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    size: int | None = None,
    shared: bool = False,
) -> Undoable[Any]:
    if not isinstance(cls, type):
        raise TypeError(f"spawn() takes a class and then its arguments, not {cls!r}.")
    if "retries" in given:
        raise ValueError("retries= is for tasks. An actor has max_restarts=, and a Pool retries=.")
    if given.get("mask_gpus") == "group" and (size is None or not given.get("gpus")):
        raise ValueError(
            "mask_gpus='group' is for spawn_group() with gpus=, as it shows each rank its group's "
            "GPUs. Otherwise give True or False."
        )
    process, title, where = current(), clean_text(cls.__name__), _where(given, size, shared)
    links, objects = process.links, process.objects
    parameters = (title, *methods.describe(cls.__init__, skip=1).parameters)  # type: ignore[misc]
    signature = Signature(Target.INIT, "__init__", f"{title}.__init__", parameters)
    if size is None:
        arguments = [submit.pack_arguments(objects, signature, (cls, *args), kwargs)]
    else:
        arguments = groups.pack_for_ranks(objects, signature, size, (cls, *args), kwargs)
    restarts, spec = given.get("max_restarts", 0), _process_spec(given, links.me == links.driver)
    distinct = arguments[:1] if arguments[0] is arguments[-1] else arguments
    request = Spawn(
        id=links.next_id(),
        title=title,
        size=size,
        cpus=given.get("cpus", 0),
        gpus=given.get("gpus", 0),
        where=where,
        spec=spec,
        name=given.get("name"),
        shared=shared,
        max_restarts=math.inf if restarts < 0 else restarts,
        lockstep=given.get("lockstep") if (size or 1) > 1 else False,
        inits=[
            submit.to_message(objects, 0, signature, each, links.driver)
            for each in (distinct if restarts else ())
        ],
    )
    started, order = links.to(links.driver).ask(request), (links.me, request.id)
    outcome = process.io.run(_construct, process, started, signature, arguments, order)
    objects.self_waits.lend_cpus_until(started)
    return Undoable(
        f"Spawning {title}",
        outcome,
        _finisher(cls, size),
        process.io,
        lambda: undo(order),
    )


def describe_task_worker(process: Process, given: Mapping[str, Any], cls: type) -> Spawn:
    """Return the request that would start one, for the driver to make as often as it needs to."""
    links, objects = process.links, process.objects
    signature = Signature(Target.INIT, "__init__", f"{cls.__name__}.__init__", ())
    arguments = submit.pack_arguments(objects, signature, (cls,), {})
    spec = _process_spec(given, links.me == links.driver)
    spec.runs_tasks = True
    return Spawn(
        id=0,
        title=cls.__name__,
        size=None,
        cpus=given["cpus"],
        gpus=given.get("gpus", 0),
        where=_where(given, None, shared=False),
        spec=spec,
        name=None,
        shared=False,
        max_restarts=0,
        lockstep=False,
        inits=[submit.to_message(objects, 0, signature, arguments, links.driver)],
    )


def _where(given: Mapping[str, Any], size: int | None, shared: bool) -> Where:
    where = Where(host=given.get("host"), timeout=given.get("placement_timeout"))
    placement = given.get("placement")
    if "placement" not in given and not shared:  # a shared actor must outlive its spawner's group
        placement = own_placement_group()
        where.inherited = placement is not None
    if placement is not None:
        where.group = placement[0].group
    if isinstance(placement, tuple):
        where.bundles = [bundle.index for bundle in placement]
        if size is not None and 1 < len(placement) < size:
            raise ValueError(
                f"placement= has {len(placement)} bundles for {size} ranks. Give one for each "
                "rank, or a single bundle or the whole group for them to share."
            )
        if size == 1:
            del where.bundles[1:]
    return where


def _process_spec(given: Mapping[str, Any], in_driver: bool) -> ProcessSpec:
    env, path = given.get("env", {}), [entry for entry in sys.path if isinstance(entry, str)]
    if given.get("python") is not None:  # it has a library and packages of its own
        homes = {sys.prefix, sys.base_prefix}
        ours = (*(os.path.join(home, "lib") for home in homes), site.getusersitepackages())
        path = [entry for entry in path if not entry.startswith(ours)]
    path = [*filter(None, env.get("PYTHONPATH", "").split(os.pathsep)), *path]
    return ProcessSpec(
        env={os.fsencode(key): os.fsencode(value) for key, value in env.items()},
        inherited_env=dict(os.environb) if in_driver else None,
        path=list(map(os.fsencode, path)),
        cwd=os.getcwdb(),
        python=given.get("python"),
        prefix=given.get("prefix", []),
        mask_gpus=given.get("mask_gpus", True),
        numa=given.get("numa", True),
        logs=given.get("logs", "forward"),
        max_concurrency=given.get("max_concurrency"),
        max_pending=given.get("max_pending", MAX_PENDING),
        threads=given.get("threads"),
        stream_ahead=given.get("stream_ahead", STREAM_AHEAD),
        script=script_settings.capture(),
        store_limit=given.get("store_limit"),
        memory_limit=given.get("memory_limit"),
        call_timeout=given.get("call_timeout"),
        preload=given.get("preload"),
        runs_tasks=False,
    )


async def _construct(
    process: Process,
    started: Request[Any],
    signature: Signature,
    arguments: list[Arguments | bytes],
    order: tuple[str, int],
) -> _Outcome:
    await started
    answer, objects = started.result(), process.objects
    if isinstance(answer, Found):
        return answer.actor
    pairs = zip(answer.peers, arguments, strict=True)
    reads = [objects.reader.read(submit.send_init(objects, p, signature, a)) for p, a in pairs]
    if (failure := await _first_failure(process, answer.peers, reads)) is None:
        return dict(enumerate(reads))
    await undo(order)  # so its processes and shares are free when the error is raised
    return failure


async def _first_failure(
    process: Process, peers: list[str], reads: list[Read[Any]]
) -> dict[int, Read[Any]] | None:
    """Wait for every __init__, or return the first rank to fail or die, even after its own."""
    links, objects, number = process.links, process.objects, process.links.next_id()
    deaths = (
        {ResultSlot("spawn_group"): rank for rank in range(len(peers))} if len(peers) > 1 else {}
    )
    for slot, rank in deaths.items():
        slot.mark_seen()
        links.to(peers[rank]).expect(number, slot)  # it is never answered, so only lost
    ranks = {read.landed: rank for rank, read in enumerate(reads)}
    inits = until(ranks, lambda landed: reads[ranks[landed]].failed)
    await wait_first(inits, *deaths)
    for peer in peers:
        links.to(peer).requests.pop(number, None)
    if inits.done and inits.value is not None:
        return {ranks[inits.value]: reads[ranks[inits.value]]}
    for slot, rank in deaths.items():
        if slot.done:
            return {rank: objects.reader.read(Ref(objects.reader, (links.me, number), slot))}
    return None


def _finisher(cls: type, size: int | None) -> Callable[[_Outcome], Any]:
    def finish(outcome: _Outcome) -> Any:
        if isinstance(outcome, Actor):
            if cls.__qualname__ not in outcome.classes:
                raise TypeError(
                    f"The actor named {outcome.name!r} is a {outcome.classes[0]}, not a "
                    f"{cls.__qualname__}. Choose another name."
                )
            return Handle(outcome)
        if size is None:
            return outcome[0].result()
        handles = []
        for rank, read in outcome.items():
            try:
                handles.append(read.result())
            except Exception as error:
                name_rank(error, rank, size, f"{cls.__name__}.__init__")
                raise
        return groups.Group(handles)

    return finish
