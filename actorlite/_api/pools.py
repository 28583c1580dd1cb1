"""Defines `al.Pool`, and `al.balance`, which is a pool that cannot be changed."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Generic, TypeVar

from actorlite._api import checks, groups
from actorlite._api.groups import Group, Scatter
from actorlite._calls import balancer, pool_calls, submit
from actorlite._calls.balancer import Balancer, Describe, Member
from actorlite._calls.handles import Handle, calling_process, signature_of
from actorlite._calls.process import Process
from actorlite._calls.submit import Signature
from actorlite._core.lock import state_lock
from actorlite._core.operation import Operation
from actorlite._data.objects import pickle_scalars
from actorlite._rpc.messages import Actor

A = TypeVar("A")
A_co = TypeVar("A_co", covariant=True)


class Pool(Generic[A]):
    """Spreads calls over its members, which are actors or whole groups.

    `max_in_flight` is how many of its calls a member may have. `retries` is how often a call is
    sent to another member after its own has died. Sending a pool sends a copy.
    """

    def __init__(
        self,
        members: Iterable[Handle[A] | Group[A]],
        *,
        max_in_flight: int | None = None,
        retries: int = 0,
    ) -> None:
        if isinstance(members, Handle) or not isinstance(members, Iterable):
            hint = " Await the spawn first." * isinstance(members, Operation)
            kind = type(members).__name__
            raise TypeError(f"al.Pool() takes a group, or a list of members, not {kind}.{hint}")
        self._balancer = Balancer(checks.limit("max_in_flight", max_in_flight, least=1))
        self._retries = checks.whole("retries", retries)
        self._members: dict[Handle[A] | Group[A], Member] = {}  # `state_lock` guards it
        self._any = Balanced[A](self)
        for member in members:
            self.add(member)

    @property
    def any(self) -> Handle[A]:
        """A handle that sends each call to the live member that is least busy."""
        return self._any

    @property
    def members(self) -> list[Any]:
        """The handles and groups that it has now, in the order in which they were added."""
        return list(self._members)

    def add(self, member: Handle[A] | Group[A]) -> None:
        """Have an actor, or a group as one member, take calls from now on."""
        added = Member(groups.members(member, "Pool"), isinstance(member, Group))
        with state_lock:
            if member in self._members:
                raise ValueError(f"{member!r} is in the pool already.")
            self._members[member] = added
            self._balancer.members.append(added)
        if Process.current is not None:
            added.load(Process.current)  # from here on we hear of its end
        self._balancer.dispatch()

    def remove(self, member: Handle[A] | Group[A]) -> Operation[None]:
        """Send a member no further call. The wait ends when those in flight have. It lives on."""
        with state_lock:
            removed = self._find(member)
            del self._members[member]
            self._balancer.members.remove(removed)
        self._balancer.dispatch()
        return Operation(f"Removing {member!r}", removed.idle())

    def paused(self, member: Handle[A] | Group[A]) -> "Pause":
        """For `async with` or `with`: a block in which a member has none of the pool's calls."""
        return Pause(self._balancer, self._find(member))

    def __repr__(self) -> str:
        return f"<Pool of {len(self._members)}>"

    def __reduce__(self) -> tuple[Any, ...]:
        process, members = Process.current, dict(self._members)
        ended = [
            member.has_ended or (process and any(map(process.router.has_ended, member.actors)))
            for member in members.values()
        ]
        return _copy, (list(members), self._balancer.max_in_flight, self._retries, ended)

    def _find(self, member: Handle[A] | Group[A]) -> Member:
        if not isinstance(member, Handle | Group):
            raise TypeError(f"A pool's member is a handle or a group, not {member!r}.")
        if (found := self._members.get(member)) is None:
            raise ValueError(f"{member!r} is not in the pool. See pool.members.")
        return found


def _copy(members: list[Any], max_in_flight: int, retries: int, ended: list[bool]) -> Pool[Any]:
    pool = Pool[Any](members, max_in_flight=max_in_flight, retries=retries)
    for member, has_ended in zip(pool._members.values(), ended, strict=True):
        member.has_ended = bool(has_ended)
    return pool


class Pause:
    """Keeps a pool's calls from one member while it is entered."""

    def __init__(self, pool: Balancer, member: Member) -> None:
        self._pool = pool
        self._member = member

    def __enter__(self) -> None:
        try:
            self._begin().result()
        except BaseException:
            self.__exit__()
            raise

    async def __aenter__(self) -> None:
        try:
            await self._begin()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *error: object) -> None:
        with state_lock:
            self._member.pauses -= 1
        self._pool.dispatch()

    async def __aexit__(self, *error: object) -> None:
        self.__exit__()

    def _begin(self) -> Operation[None]:
        with state_lock:
            self._member.pauses += 1
            return Operation("Pausing a pool's member", self._member.idle())


class Balanced(Handle[A_co]):
    """Acts as one handle, and sends each call to one member of a pool."""

    __slots__ = ("_actorlite_pool",)

    def __init__(self, pool: Pool[Any]) -> None:
        self._actorlite_pool = pool

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith(("__", "_actorlite")):
            raise AttributeError(name)
        describe = partial(signature_of, name=name)
        if not [describe(actor) for actor in actors_behind(self, "call")] and name[:1] == "_":
            raise AttributeError(name)

        def method(*args: Any, **kwargs: Any) -> Any:
            return call_any(self, name, describe, args, kwargs)

        self.__dict__[name] = method
        return method

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return call_any(self, "__call__", partial(signature_of, name="__call__"), args, kwargs)

    def __dir__(self) -> list[str]:
        return [name for member in self._actorlite_pool.members[:1] for name in dir(member)]

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        return f"<Handle to any member of a {repr(self._actorlite_pool)[1:]}"

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._actorlite_pool, "any")


def balance(group: Group[A_co]) -> Handle[A_co]:
    """Return a handle that sends each call to the live rank with the fewest of our calls."""
    return Pool[A_co](dict.fromkeys(group if isinstance(group, Group) else Group(group))).any


def actors_behind(target: object, verb: str) -> list[Actor]:
    """Return the actors of a handle, a group, or the pool that a handle balances."""
    if isinstance(target, Pool):
        raise TypeError(f"al.{verb}() does not take a pool. Give it pool.any, or one member.")
    if isinstance(target, Balanced):
        members = list(target._actorlite_pool._balancer.members)
        return [actor for member in members for actor in member.actors]
    return groups.members(target, verb)


def call_any(
    handle: Balanced[Any],
    name: str | None,
    describe: Describe,
    args: Sequence[Any],
    kwargs: dict[str, Any],
) -> Any:
    """Call one member's method, or a function if there is no `name`."""
    pool = handle._actorlite_pool
    if not (members := list(pool._balancer.members)):
        raise balancer.empty()
    method_of = partial(balancer.method_of, name=name, describe=describe)
    method = method_of(members[0])
    signature = method if isinstance(method, Signature) else method.signature
    objects = (process := calling_process(signature)).objects
    is_scattered = Scatter in map(type, (*args, *kwargs.values()))
    if is_scattered:
        sizes = {len(member.actors) * member.is_group for member in members}
        if len(sizes) > 1 or 0 in sizes:
            raise TypeError("al.scatter() is only for a pool whose members are groups of one size.")
        arguments = groups.pack_for_ranks(objects, signature, sizes.pop(), args, kwargs)
    else:
        quick = not kwargs and pickle_scalars(args, (args, kwargs))
        arguments = [quick or submit.pack_arguments(objects, signature, args, kwargs)]
    plan = pool_calls.Plan(signature, method_of, arguments, is_scattered)
    return pool_calls.call(process, pool._balancer, plan, pool._retries)
