"""Tells type checkers how to see `al.call`, tasks and spawns. Nothing imports it at run time.

ParamSpec checks arguments against the user's own signature, but cannot say "or a ref to one". So
each form is repeated for up to three leading arguments that may be refs.
"""

# mypy: disable-error-code="overload-overlap"

from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any, ParamSpec, Protocol, TypeAlias, TypeVar, overload
from typing import Concatenate as With

from actorlite._api.groups import Group, Scatter
from actorlite._calls.handles import Handle
from actorlite._calls.results import GroupResults
from actorlite._calls.streams import Stream
from actorlite._core.operation import Operation
from actorlite._refs.ref import Ref

A = TypeVar("A")
T = TypeVar("T")
X = TypeVar("X")
Y = TypeVar("Y")
Z = TypeVar("Z")
P = ParamSpec("P")
X_co = TypeVar("X_co", covariant=True)


class Becomes(Protocol[X_co]):
    """Matches an argument that is replaced on its way: a `Ref`, or what `al.by_ref` returns."""

    def _arrives_as(self) -> X_co: ...


Given: TypeAlias = X | Becomes[X] | Scatter[X | Becomes[X]]
Async = Coroutine[Any, Any, T]
Items = AsyncIterator[T] | Iterator[T]


# fmt: off
class Spawn(Protocol):
    """Types `al.spawn`, and an option set's `spawn` and `get_or_spawn`."""

    @overload
    def __call__(self, cls: Callable[P, A], /,
                 *args: P.args, **kwargs: P.kwargs) -> Operation[Handle[A]]: ...
    @overload
    def __call__(self, cls: Callable[With[X, P], A],
                 x: Given[X], /, *args: P.args, **kwargs: P.kwargs) -> Operation[Handle[A]]: ...
    @overload
    def __call__(self, cls: Callable[With[X, Y, P], A],
                 x: Given[X], y: Given[Y], /,
                 *args: P.args, **kwargs: P.kwargs) -> Operation[Handle[A]]: ...
    @overload
    def __call__(self, cls: Callable[With[X, Y, Z, P], A],
                 x: Given[X], y: Given[Y], z: Given[Z], /,
                 *args: P.args, **kwargs: P.kwargs) -> Operation[Handle[A]]: ...


class SpawnGroup(Protocol):
    """Types `al.spawn_group`, and an option set's `spawn_group`."""

    @overload
    def __call__(self, cls: Callable[P, A], size: int, /,
                 *args: P.args, **kwargs: P.kwargs) -> Operation[Group[A]]: ...
    @overload
    def __call__(self, cls: Callable[With[X, P], A], size: int,
                 x: Given[X], /, *args: P.args, **kwargs: P.kwargs) -> Operation[Group[A]]: ...
    @overload
    def __call__(self, cls: Callable[With[X, Y, P], A], size: int,
                 x: Given[X], y: Given[Y], /,
                 *args: P.args, **kwargs: P.kwargs) -> Operation[Group[A]]: ...
    @overload
    def __call__(self, cls: Callable[With[X, Y, Z, P], A], size: int,
                 x: Given[X], y: Given[Y], z: Given[Z], /,
                 *args: P.args, **kwargs: P.kwargs) -> Operation[Group[A]]: ...


class Submit(Protocol):
    """Types `al.submit`, and an option set's `submit`."""

    @overload
    def __call__(self, fn: Callable[P, Async[T]], /,
                 *args: P.args, **kwargs: P.kwargs) -> Ref[T]: ...
    @overload
    def __call__(self, fn: Callable[With[X, P], Async[T]],
                 x: Given[X], /,
                 *args: P.args, **kwargs: P.kwargs) -> Ref[T]: ...
    @overload
    def __call__(self, fn: Callable[With[X, Y, P], Async[T]],
                 x: Given[X], y: Given[Y], /,
                 *args: P.args, **kwargs: P.kwargs) -> Ref[T]: ...
    @overload
    def __call__(self, fn: Callable[With[X, Y, Z, P], Async[T]],
                 x: Given[X], y: Given[Y], z: Given[Z], /,
                 *args: P.args, **kwargs: P.kwargs) -> Ref[T]: ...
    @overload
    def __call__(self, fn: Callable[P, Items[T]], /,
                 *args: P.args, **kwargs: P.kwargs) -> Stream[T]: ...
    @overload
    def __call__(self, fn: Callable[With[X, P], Items[T]],
                 x: Given[X], /,
                 *args: P.args, **kwargs: P.kwargs) -> Stream[T]: ...
    @overload
    def __call__(self, fn: Callable[With[X, Y, P], Items[T]],
                 x: Given[X], y: Given[Y], /,
                 *args: P.args, **kwargs: P.kwargs) -> Stream[T]: ...
    @overload
    def __call__(self, fn: Callable[With[X, Y, Z, P], Items[T]],
                 x: Given[X], y: Given[Y], z: Given[Z], /,
                 *args: P.args, **kwargs: P.kwargs) -> Stream[T]: ...
    @overload
    def __call__(self, fn: Callable[P, T], /,
                 *args: P.args, **kwargs: P.kwargs) -> Ref[T]: ...
    @overload
    def __call__(self, fn: Callable[With[X, P], T],
                 x: Given[X], /,
                 *args: P.args, **kwargs: P.kwargs) -> Ref[T]: ...
    @overload
    def __call__(self, fn: Callable[With[X, Y, P], T],
                 x: Given[X], y: Given[Y], /,
                 *args: P.args, **kwargs: P.kwargs) -> Ref[T]: ...
    @overload
    def __call__(self, fn: Callable[With[X, Y, Z, P], T],
                 x: Given[X], y: Given[Y], z: Given[Z], /,
                 *args: P.args, **kwargs: P.kwargs) -> Ref[T]: ...


class Call(Protocol):
    """Types `al.call` on a handle or a group, for async methods, generators and plain ones."""

    @overload
    def __call__(self, actor: Handle[A], fn: Callable[With[A, P], Async[T]], /,
                 *args: P.args, **kwargs: P.kwargs) -> Ref[T]: ...
    @overload
    def __call__(self, actor: Handle[A], fn: Callable[With[A, X, P], Async[T]],
                 x: Given[X], /, *args: P.args, **kwargs: P.kwargs) -> Ref[T]: ...
    @overload
    def __call__(self, actor: Handle[A], fn: Callable[With[A, X, Y, P], Async[T]],
                 x: Given[X], y: Given[Y], /, *args: P.args, **kwargs: P.kwargs) -> Ref[T]: ...
    @overload
    def __call__(self, actor: Handle[A], fn: Callable[With[A, X, Y, Z, P], Async[T]],
                 x: Given[X], y: Given[Y], z: Given[Z], /,
                 *args: P.args, **kwargs: P.kwargs) -> Ref[T]: ...
    @overload
    def __call__(self, actor: Handle[A], fn: Callable[With[A, P], Items[T]], /,
                 *args: P.args, **kwargs: P.kwargs) -> Stream[T]: ...
    @overload
    def __call__(self, actor: Handle[A], fn: Callable[With[A, X, P], Items[T]],
                 x: Given[X], /, *args: P.args, **kwargs: P.kwargs) -> Stream[T]: ...
    @overload
    def __call__(self, actor: Handle[A], fn: Callable[With[A, X, Y, P], Items[T]],
                 x: Given[X], y: Given[Y], /, *args: P.args, **kwargs: P.kwargs) -> Stream[T]: ...
    @overload
    def __call__(self, actor: Handle[A], fn: Callable[With[A, X, Y, Z, P], Items[T]],
                 x: Given[X], y: Given[Y], z: Given[Z], /,
                 *args: P.args, **kwargs: P.kwargs) -> Stream[T]: ...
    @overload
    def __call__(self, actor: Handle[A], fn: Callable[With[A, P], T], /,
                 *args: P.args, **kwargs: P.kwargs) -> Ref[T]: ...
    @overload
    def __call__(self, actor: Handle[A], fn: Callable[With[A, X, P], T],
                 x: Given[X], /, *args: P.args, **kwargs: P.kwargs) -> Ref[T]: ...
    @overload
    def __call__(self, actor: Handle[A], fn: Callable[With[A, X, Y, P], T],
                 x: Given[X], y: Given[Y], /, *args: P.args, **kwargs: P.kwargs) -> Ref[T]: ...
    @overload
    def __call__(self, actor: Handle[A], fn: Callable[With[A, X, Y, Z, P], T],
                 x: Given[X], y: Given[Y], z: Given[Z], /,
                 *args: P.args, **kwargs: P.kwargs) -> Ref[T]: ...
    @overload
    def __call__(self, actor: Group[A], fn: Callable[With[A, P], Async[T]], /,
                 *args: P.args, **kwargs: P.kwargs) -> GroupResults[T]: ...
    @overload
    def __call__(self, actor: Group[A], fn: Callable[With[A, X, P], Async[T]],
                 x: Given[X], /, *args: P.args, **kwargs: P.kwargs) -> GroupResults[T]: ...
    @overload
    def __call__(self, actor: Group[A], fn: Callable[With[A, X, Y, P], Async[T]],
                 x: Given[X], y: Given[Y], /,
                 *args: P.args, **kwargs: P.kwargs) -> GroupResults[T]: ...
    @overload
    def __call__(self, actor: Group[A], fn: Callable[With[A, X, Y, Z, P], Async[T]],
                 x: Given[X], y: Given[Y], z: Given[Z], /,
                 *args: P.args, **kwargs: P.kwargs) -> GroupResults[T]: ...
    @overload
    def __call__(self, actor: Group[A], fn: Callable[With[A, P], Items[T]], /,
                 *args: P.args, **kwargs: P.kwargs) -> list[Stream[T]]: ...
    @overload
    def __call__(self, actor: Group[A], fn: Callable[With[A, X, P], Items[T]],
                 x: Given[X], /, *args: P.args, **kwargs: P.kwargs) -> list[Stream[T]]: ...
    @overload
    def __call__(self, actor: Group[A], fn: Callable[With[A, X, Y, P], Items[T]],
                 x: Given[X], y: Given[Y], /,
                 *args: P.args, **kwargs: P.kwargs) -> list[Stream[T]]: ...
    @overload
    def __call__(self, actor: Group[A], fn: Callable[With[A, X, Y, Z, P], Items[T]],
                 x: Given[X], y: Given[Y], z: Given[Z], /,
                 *args: P.args, **kwargs: P.kwargs) -> list[Stream[T]]: ...
    @overload
    def __call__(self, actor: Group[A], fn: Callable[With[A, P], T], /,
                 *args: P.args, **kwargs: P.kwargs) -> GroupResults[T]: ...
    @overload
    def __call__(self, actor: Group[A], fn: Callable[With[A, X, P], T],
                 x: Given[X], /, *args: P.args, **kwargs: P.kwargs) -> GroupResults[T]: ...
    @overload
    def __call__(self, actor: Group[A], fn: Callable[With[A, X, Y, P], T],
                 x: Given[X], y: Given[Y], /,
                 *args: P.args, **kwargs: P.kwargs) -> GroupResults[T]: ...
    @overload
    def __call__(self, actor: Group[A], fn: Callable[With[A, X, Y, Z, P], T],
                 x: Given[X], y: Given[Y], z: Given[Z], /,
                 *args: P.args, **kwargs: P.kwargs) -> GroupResults[T]: ...
