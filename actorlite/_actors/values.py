"""The verbs for values: `put`, `get`, `wait`, `by_ref` and `stats`."""

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from actorlite._actors import settings
from actorlite._actors.handles import Handle, actor_of
from actorlite._actors.process import current
from actorlite._objects.refs import ByRef, Ref, check_ref
from actorlite._objects.waiting import Split, Wait
from actorlite._wire.messages import AskStats, StatsReport
from actorlite._wire.operation import Operation, check_seconds
from actorlite._wire.pending import settled

if TYPE_CHECKING:
    import torch

T = TypeVar("T")


class Stats(msgspec.Struct, frozen=True):
    objects: int  # stored here now
    bytes: int  # of their tensor data
    reserved_bytes: int  # in the store's arenas, used or not
    received: dict[str, int]  # tensor bytes read so far, by route; 0 for a route not yet used


def put(value: T) -> Ref[T]:
    """Store a snapshot of `value` in this process, for as long as any process has the ref."""
    return current().objects.put(value)


def get(ref: Ref[T], *, device: "str | int | torch.device | None" = None) -> Operation[T]:
    """`await ref`, with choices. `device` is where torch tensors arrive."""
    check_ref("al.get()", ref)
    return ref._objects.reader.read(ref, None if device is None else settings.device(device))


def wait(
    refs: Iterable[Ref[T]], *, count: int = 1, timeout: float | None = None
) -> Operation[Split[T]]:
    """Wait until `count` of the refs have finished, well or badly, or for `timeout` seconds.

    Gives `(done, pending)`, each in the order given. Moves no tensor, and does not raise.
    """
    if not isinstance(refs, Iterable):
        raise TypeError(f"al.wait() takes a list of refs, not {type(refs).__name__}.")
    refs = list(refs)
    for ref in refs:
        check_ref("al.wait()", ref)
    count = settings.whole("count", count)
    check_seconds("timeout", timeout)
    if not refs and count <= 1:
        return Operation("al.wait()", settled(([], [])))
    if count > len(refs):
        raise ValueError(f"al.wait() cannot wait for count={count} of {len(refs)} refs.")
    return Wait(refs, count, timeout)


def by_ref(ref: Ref[T]) -> ByRef[T]:
    """As an argument: the method receives the ref itself, and not its value."""
    check_ref("al.by_ref()", ref)
    return ByRef(ref)


def stats(actor: Handle[Any] | None = None) -> Operation[Stats]:
    """What an actor, or this process, stores and has received. A busy actor answers too."""
    peer = None if actor is None else actor_of("stats", actor).peer
    process = current()
    links = process.links
    process.objects.table.collect()  # so the figures allow for refs that we have just dropped
    request = links.to(peer or links.me).ask(AskStats(links.next_id()))
    return Operation("al.stats()", request, _to_stats)


def _to_stats(report: StatsReport) -> Stats:
    return Stats(report.objects, report.nbytes, report.reserved, Counter(report.received))
