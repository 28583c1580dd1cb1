"""Defines the verbs for actors: `call`, `cancel`, `stop`, `kill`, `watch` and `lookup`."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import msgspec

from actorlite._api import checks, groups, pools
from actorlite._api.groups import Group
from actorlite._calls.group_calls import GroupCall
from actorlite._calls.handles import Handle, Method, signature_for
from actorlite._calls.process import Process, current
from actorlite._calls.results import GroupResults
from actorlite._calls.streams import Stream
from actorlite._core.future import has_failed, settled, until
from actorlite._core.operation import Operation, nothing
from actorlite._refs.ref import Ref, check_ref
from actorlite._rpc.dispatch import SHUT_DOWN
from actorlite._rpc.link import BestEffortRequest, Link
from actorlite._rpc.messages import Cause, LastCall, Lookup, Stop, Target

if TYPE_CHECKING:
    from actorlite._api import typed

Actors = Handle[Any] | Group[Any]


def _typed(function: Any) -> "typed.Call":
    return function  # type: ignore[no-any-return]


class ActorExit(msgspec.Struct, frozen=True):
    reason: str
    exit_code: int | None  # negative for a signal; None if its host was lost
    handle: Handle[Any]


@_typed
def call(actor: Actors, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `Cls.method` by name, or run any other function as `fn(instance, ...)` in the actor.

    With a group, do that on every rank.
    """
    actors = pools.actors_behind(actor, "call")
    if (
        not callable(fn)
        or isinstance(fn, Method | Handle)
        or getattr(fn, "__module__", "") in (groups.__name__, pools.__name__)
    ):
        raise TypeError(f"al.call() takes Cls.method or a function of the instance, not {fn!r}.")
    signatures = [signature_for(each, fn) for each in actors]
    by_name = {signature.target is Target.METHOD for signature in signatures}
    if len(by_name) > 1:
        raise TypeError(f"{fn.__qualname__} is a method of only some of these ranks.")
    args = args if True in by_name else (fn, *args)
    if isinstance(actor, pools.Balanced):
        return pools.call_any(actor, None, lambda each: signature_for(each, fn), args, kwargs)
    if isinstance(actor, Group):
        return groups.call_all(GroupCall(actors, signatures), args, kwargs)
    return Method(actors[0], signatures[0])(*args, **kwargs)


def cancel(
    ref: Ref[Any] | Stream[Any] | GroupResults[Any] | Sequence[Ref[Any] | Stream[Any]],
) -> Operation[None]:
    """Cancel a call, queued or running, unless it has ended. Its readers get CallCancelledError.

    It need not be awaited. The wait ends when the call has stopped in its actor.
    """
    ends = []
    calls: list[Any] = list(ref) if isinstance(ref, GroupResults | list | tuple) else [ref]
    for each in calls:
        if isinstance(each, Stream):
            each._close(cut="by al.cancel()")
            ends.append(each.aclose()._future)
        else:
            check_ref("al.cancel()", each)
            ends.append(each._resolver.cancel(each))
    return Operation("al.cancel()", until(ends, has_failed), nothing)


def stop(actor: Actors, grace: float = 10) -> Operation[None]:
    """Finish the calls sent so far, leave the actor's context manager, and end its process.

    It is killed after `grace` seconds. The wait ends when it and its subprocesses are gone.
    """
    return _end("stop", actor, checks.duration("grace", grace))


def kill(actor: Actors) -> Operation[None]:
    """End the actor at once, for good. The wait ends when it and its subprocesses are gone."""
    return _end("kill", actor, None)


def watch(actor: Actors) -> Operation[ActorExit]:
    """Wait until the actor has ended for good; or, of a group, until the first has."""
    if not (actors := pools.actors_behind(actor, "watch")):
        raise ValueError("al.watch() would wait for ever, as the pool is empty.")
    if Process.current is None:
        return Operation("al.watch()", settled(_exit(SHUT_DOWN, Handle(actors[0]))))
    ends = {Process.current.router.end_of(each.peer): Handle[Any](each) for each in actors}
    return _Watch(
        "al.watch()",
        until(ends, lambda _: True),
        lambda first: _exit(first.value.cause, ends[first]),
    )


def lookup(name: str) -> Operation[Handle[Any]]:
    """Find the actor that was spawned with this `name=`, or raise LookupError."""
    if (checked := checks.label("name", name)) is None:
        raise TypeError("al.lookup() takes an actor's name, not None.")
    links = current().links
    request = links.to(links.driver).ask(Lookup(links.next_id(), checked))
    return Operation(f"al.lookup({checked!r})", request, lambda found: Handle(found.actor))


class _Watch(Operation[ActorExit]):
    def __del__(self) -> None:
        if not self._future.done:
            self._future.settle(None)  # calls off the race


def _exit(cause: Cause, handle: Handle[Any]) -> ActorExit:
    return ActorExit(f"{cause.event}.{cause.details}", cause.exit_code, handle)


def _end(verb: str, target: Actors, grace: float | None) -> Operation[None]:
    actors, process = pools.actors_behind(target, verb), Process.current
    if process is None:
        return Operation(f"al.{verb}()", settled(None))
    links, ends = process.links, []
    if grace is not None and isinstance(target, pools.Balanced):
        target._actorlite_pool._balancer.dispatch(limited=False)  # the calls that wait for room
    for actor in actors:
        if grace is not None:
            process.router.with_link(actor, _last_call)
        request = links.to(links.driver).ask(
            Stop(links.next_id(), actor.peer, grace), BestEffortRequest()
        )
        if grace is None or actor.peer != process.actor:  # that stop waits for this very call
            ends.append(request)
    return Operation(f"al.{verb}()", until(ends, has_failed), nothing)


def _last_call(link: Link) -> None:
    link.stopped = True
    link.send(LastCall())
