"""Defines groups, and packs the arguments of a call for each rank."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Generic, NoReturn, TypeVar, overload

import msgspec

from actorlite._calls import submit
from actorlite._calls.group_calls import GroupCall
from actorlite._calls.handles import Handle, actor_of, calling_process, signature_of
from actorlite._calls.submit import Arguments, Signature
from actorlite._data.objects import Objects, pickle_scalars
from actorlite._errors import Unsendable
from actorlite._refs.ref import Packed, Ref
from actorlite._rpc.messages import Actor, Choice

A_co = TypeVar("A_co", covariant=True)
T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)

_NO_ITEMS = str, bytes, dict, set
_LARGEST_REPEATED = 16 << 10  # of a group's shared arguments, pickled with each rank's own


class Scatter(Generic[T_co]):
    """Marks an argument that has an item for each rank."""

    __slots__ = ("items",)

    def __init__(self, items: Sequence[T_co]) -> None:
        self.items = items

    def __reduce__(self) -> NoReturn:
        raise Unsendable(
            "al.scatter() is only for a direct argument of a group's call, or of spawn_group()."
        )


def scatter(items: Iterable[T]) -> Scatter[T]:
    """Mark an argument of a group's call, so that rank i receives only `items[i]`."""
    is_list = type(items) is list  # which spares it two slow checks
    if not is_list and (isinstance(items, _NO_ITEMS) or not isinstance(items, Iterable)):
        raise TypeError(f"al.scatter() takes an item for each rank, not a {type(items).__name__}.")
    return Scatter(list(items))


class Group(Generic[A_co]):
    """Holds actors that are called together. Each public attribute is a method of them all."""

    __slots__ = ("_actorlite", "__dict__", "__weakref__")

    def __init__(self, handles: Iterable[Handle[A_co]]) -> None:
        if isinstance(handles, Handle) or not isinstance(handles, Iterable):
            raise TypeError(f"al.Group() takes a list of handles, not {type(handles).__name__}.")
        self._actorlite = tuple(handles)
        if not [actor_of("Group", handle) for handle in self._actorlite]:
            raise ValueError("A group needs at least one actor, and this one would have none.")

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith(("__", "_actorlite")):
            raise AttributeError(name)
        method = self.__dict__[name] = _method_of_all(members(self), name)
        return method

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _method_of_all(members(self), "__call__")(*args, **kwargs)

    def __dir__(self) -> list[str]:
        return dir(self._actorlite[0])

    def __len__(self) -> int:
        return len(self._actorlite)

    def __iter__(self) -> Iterator[Handle[A_co]]:
        return iter(self._actorlite)

    @overload
    def __getitem__(self, index: int) -> Handle[A_co]: ...
    @overload
    def __getitem__(self, index: slice) -> "Group[A_co]": ...
    def __getitem__(self, index: int | slice) -> "Handle[A_co] | Group[A_co]":
        if isinstance(index, slice):
            return Group(self._actorlite[index])
        try:
            return self._actorlite[index]
        except IndexError:
            raise IndexError(f"There is no rank {index}: the group has {len(self)}.") from None
        except TypeError:
            text = (
                f"A group takes a rank or a slice, not {index!r}. For any others, use al.Group()."
            )
            raise TypeError(text) from None

    def __eq__(self, other: object) -> bool:
        return self._actorlite == other._actorlite if isinstance(other, Group) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._actorlite)

    def __repr__(self) -> str:
        return f"<Group of {len(self)}, from {self._actorlite[0]._actorlite.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return Group, (self._actorlite,)


def _method_of_all(actors: list[Actor], name: str) -> Callable[..., Any]:
    signatures = [signature_of(actor, name) for actor in actors]
    call = GroupCall(actors, signatures)

    def method(*args: Any, **kwargs: Any) -> Any:
        return call_all(call, args, kwargs)

    return method


def members(target: object, verb: str = "call") -> list[Actor]:
    """Return the actors behind a handle or a group."""
    return [actor_of(verb, each) for each in (target if isinstance(target, Group) else [target])]


def call_all(call: GroupCall, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call every rank, and return `GroupResults`, or for a generator a list of streams."""
    process = calling_process(call.signature)
    size = len(call.actors)
    return call.send(process, pack_for_ranks(process.objects, call.signature, size, args, kwargs))


def pack_for_ranks(
    objects: Objects, signature: Signature, size: int, args: Sequence[Any], kwargs: dict[str, Any]
) -> list[Arguments | bytes]:
    """Pack each rank's arguments. Those that the ranks share are stored only once."""
    if not kwargs and (quick := _scalars_for_ranks(size, args)):
        return quick
    places: Iterable[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
    scattered = {place: value.items for place, value in places if type(value) is Scatter}
    if not scattered:
        return [_in_order(objects, signature, args, kwargs)] * size
    args, kwargs = list(args), dict(kwargs)
    for place, items in scattered.items():
        if len(items) != size:
            raise ValueError(f"al.scatter() has {len(items):,} items for {size:,} ranks.")
        _put(args, kwargs, place, None)
    shared = _in_order(objects, signature, args, kwargs)
    packed = Packed(shared) if isinstance(shared, bytes) else shared.packed
    if packed.stored is None and len(packed.pickle) <= _LARGEST_REPEATED:
        each = []
        for rank in range(size):
            for place, items in scattered.items():
                _put(args, kwargs, place, items[rank])
            each.append(_in_order(objects, signature, args, kwargs))
        return each
    # The shared part is too large to pickle for each rank, so their own items go beside it as refs.
    awaited = () if isinstance(shared, bytes) else shared.awaited
    awaited += tuple((place, len(packed.refs) + n) for n, place in enumerate(scattered))

    def for_rank(rank: int) -> Arguments:
        choices = {} if isinstance(shared, bytes) else dict(shared.choices or {})
        own = [
            _ref_to(objects, signature, rank, items[rank], place, choices)
            for place, items in scattered.items()
        ]
        with_own = msgspec.structs.replace(packed, refs=(*packed.refs, *own))
        return Arguments(with_own, awaited, True, choices or None)

    return [for_rank(rank) for rank in range(size)]


def _scalars_for_ranks(size: int, args: Sequence[Any]) -> list[Arguments | bytes] | None:
    """Pickle each rank's arguments the quick way, if some are scattered and all are scalars."""
    if Scatter not in map(type, args):
        return None
    columns = [arg.items if type(arg) is Scatter else [arg] * size for arg in args]
    if set(map(len, columns)) != {size}:
        return None
    each: list[Any] = [pickle_scalars(row, (row, {})) for row in zip(*columns, strict=True)]
    return each if all(each) else None


def _put(args: list[Any], kwargs: dict[str, Any], place: int | str, value: object) -> None:
    if isinstance(place, int):
        args[place] = value
    else:
        kwargs[place] = value


def _in_order(
    objects: Objects, signature: Signature, args: Sequence[Any], kwargs: dict[str, Any]
) -> Arguments | bytes:
    if not kwargs and (data := pickle_scalars(args, (args, kwargs))):
        return data
    packed = submit.pack_arguments(objects, signature, args, kwargs)
    return packed if isinstance(packed, bytes) else msgspec.structs.replace(packed, in_order=True)


def _ref_to(
    objects: Objects,
    signature: Signature,
    rank: int,
    item: Any,
    place: int | str,
    choices: dict[int | str, Choice],
) -> Ref[Any]:
    def describe() -> tuple[str, list[tuple[str, object]]]:
        return f"call {signature.name}() on a group", [(f"items[{rank}]", item)]

    if type(item) in submit.AWAITED:
        ref = submit.choose(objects, item, place, choices)
        objects.check_parts([ref], 0, describe)
        return ref
    return objects.ref_to(objects.pack(item, describe))
