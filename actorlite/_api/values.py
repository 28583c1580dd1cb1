"""Defines the verbs for values, such as `put`, `get`, `wait`, `revoke` and `stats`."""

import sys
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from actorlite._api import checks
from actorlite._api.completion import AsCompleted
from actorlite._api.wait import Split, Wait
from actorlite._calls.handles import Handle, actor_of
from actorlite._calls.process import Process, current
from actorlite._calls.results import Gathered
from actorlite._core.future import Future, settled, this_thread
from actorlite._core.operation import Operation, check_seconds, nothing
from actorlite._data.reader import Reader
from actorlite._data.value_destinations import ReadOptions
from actorlite._errors import (
    TransferError,
)
from actorlite._refs.ref import ByRef, ByView, Ref, check_ref
from actorlite._rpc.messages import AskStats, StatsReport, Trim
from actorlite_transports import registry
from actorlite_transports.arrays.streams import current_streams

if TYPE_CHECKING:
    import torch

T = TypeVar("T")

_FLUSH_TIMEOUT = 1.0  # seconds


class Stats(msgspec.Struct, frozen=True):
    objects: int  # stored here now
    bytes: int  # of their tensor data
    reserved_bytes: int  # in the store's arenas, used or not
    received: dict[str, int]  # tensor bytes read so far, by route; 0 for a route not yet used
    nixl_regions: int  # registered now
    nixl_registrations: int  # so far
    held_bytes: int  # by the views and large host tensors that it has received, and still has


def put(value: T, *, copy: bool = True) -> Ref[T]:
    """Store a snapshot of `value` in this process, for as long as any process has the ref.

    With `copy=False` its tensors are published where they lie. Leave them unchanged until you have
    awaited `al.revoke(ref)`.
    """
    return current().objects.put(value, checks.flag("copy", copy), f"al.put(){called_from(1)}")


def called_from(depth: int) -> str:
    """Say where the user's code is, which is that many calls above the caller."""
    try:
        frame = sys._getframe(depth + 1)
    except ValueError:  # our function is a thread's own target
        return ""
    return f" at {frame.f_code.co_filename}:{frame.f_lineno}"


def get(
    ref: Ref[T],
    *,
    device: "str | int | torch.device | None" = None,
    into: Any = None,
    view: bool = False,
    select: Iterable[Any] | None = None,
    transport: str | None = None,
) -> Operation[T]:
    """Read a ref's value as `await ref` does, with choices.

    device: where the tensors arrive.
    into: a structure like the value's, to be filled in place and returned.
    view: give views of the stored memory where the route allows. Do not write to them.
    select: keys of a stored mapping. Only their tensors move.
    transport: the one route to take.
    """
    check_ref("al.get()", ref)
    reader, view = Reader.of(ref), checks.flag("view", view)
    if into is not None and (view or device is not None):
        raise ValueError("into= says where the tensors go, so it takes neither view= nor device=.")
    if select is not None:
        if isinstance(select, str | bytes) or not isinstance(select, Iterable):
            raise TypeError(f"select= takes a list of keys, such as [{select!r}].")
        select = list(dict.fromkeys(select))
    devices, allowed = reader.devices, reader.engine.reader.routes
    if device is not None:
        devices = devices._replace(asked=checks.device(device))
    forced = None if transport is None else checks.transport(transport)
    if forced is not None and forced not in allowed:
        raise TransferError(
            f"This read cannot go by {forced}: al.start(transports=...) allows only "
            f"{', '.join(name for name in allowed if name in registry.OPTIONAL)}."
        )
    return reader.read(ref, ReadOptions(current_streams(), devices, forced, view, select, into))


def revoke(ref: Ref[Any], timeout: float | None = None) -> Operation[None]:
    """Withdraw a value that this process has put, whoever still holds a ref to it.

    New reads fail at once. The wait ends when reads and views in progress have, and the value is
    freed. On timeout, the error names their holders.
    """
    check_ref("al.revoke()", ref)
    check_seconds("timeout", timeout)
    process = Process.current
    if process is None or ref._resolver is not process.objects.reader:
        return Operation("al.revoke()", settled(None))  # it has gone with its runtime
    return Operation("al.revoke()", process.objects.revoke(ref, timeout))


def wait(
    refs: Iterable[Ref[T]], *, count: int = 1, timeout: float | None = None
) -> Operation[Split[T]]:
    """Wait until `count` of the refs have finished, well or badly, or for `timeout` seconds.

    Gives `(done, pending)`, each in the order given. Moves no tensor, and does not raise.
    """
    refs = _listed("al.wait()", refs)
    count = checks.whole("count", count)
    check_seconds("timeout", timeout)
    if not refs and count <= 1:
        return Operation("al.wait()", settled(([], [])))
    if count > len(refs):
        raise ValueError(f"al.wait() cannot wait for count={count} of {len(refs)} refs.")
    return Wait(refs, count, timeout)


def gather(refs: Iterable[Ref[T]]) -> Operation[list[T]]:
    """Give the refs' values as a list, or raise the first error. The other calls run on."""
    listed = _listed("al.gather()", refs)
    return Gathered(listed) if listed else Operation("al.gather()", settled([]))


def as_completed(refs: Iterable[Ref[T]], *, timeout: float | None = None) -> AsCompleted[T]:
    """Give each ref as it finishes, well or badly, to `for` or to `async for`.

    It raises TimeoutError in place of a ref that has not finished `timeout` seconds from now.
    """
    check_seconds("timeout", timeout)
    return AsCompleted(_listed("al.as_completed()", refs), timeout)


def _listed(where: str, refs: Iterable[Ref[T]]) -> list[Ref[T]]:
    if not isinstance(refs, Iterable):
        raise TypeError(f"{where} takes a list of refs, not {type(refs).__name__}.")
    listed = list(refs)
    for ref in listed:
        check_ref(where, ref)
    return listed


def by_ref(ref: Ref[T]) -> ByRef[T]:
    """Mark an argument, so that the method receives the ref itself and not its value."""
    check_ref("al.by_ref()", ref)
    return ByRef(ref)


def view(ref: Ref[T]) -> ByView[T]:
    """Mark an argument, so that the method gets `al.get(ref, view=True)`. Do not write to it."""
    check_ref("al.view()", ref)
    return ByView(ref)


def stats(actor: Handle[Any] | None = None) -> Operation[Stats]:
    """Report what an actor, or this process, stores and has received. A busy actor answers too."""
    return Operation("al.stats()", _ask("stats", actor, AskStats), _to_stats)


def trim(actor: Handle[Any] | None = None) -> Operation[None]:
    """Give an actor's unused pooled memory, or this process's, back to the system now."""
    return Operation("al.trim()", _ask("trim", actor, Trim), nothing)


def _ask(verb: str, actor: Handle[Any] | None, kind: type[AskStats | Trim]) -> Future[Any]:
    known = None if actor is None else actor_of(verb, actor)
    process = current()
    links = process.links
    process.objects.table.flush(_FLUSH_TIMEOUT)  # to allow for refs that we have just dropped
    if kind is Trim and this_thread.may_block:
        process.objects.engine.holds.flush().block(_FLUSH_TIMEOUT)  # and likewise for tensors
    message = kind(links.next_id())
    if known is None:
        return links.to(links.me).ask(message)
    return process.router.ask(known, message)


def _to_stats(report: StatsReport) -> Stats:
    stored, received = (report.objects, report.nbytes, report.reserved), Counter(report.received)
    return Stats(*stored, received, **report.counters, held_bytes=report.held)
