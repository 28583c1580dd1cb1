"""The caller's side of a call: snapshot the arguments, send them, and return a ref."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from actorlite._actors.process import Process
from actorlite._objects.objects import Objects, pack_scalars
from actorlite._objects.refs import Cell, Packed, Ref
from actorlite._wire.messages import Call, Payload, Target


class Arguments(NamedTuple):
    packed: Packed
    awaited: tuple[tuple[int | str, int], ...]  # see `Call.awaited`


class Signature(NamedTuple):
    """What is being called."""

    target: Target
    name: str
    label: str  # "Learner.train", for messages
    parameters: Sequence[str]  # of the positional arguments, for messages


def pack_arguments(
    objects: Objects, signature: Signature, args: Sequence[Any], kwargs: dict[str, Any]
) -> Arguments:
    """Refs among the arguments are set aside, for the actor to replace by their values."""
    if not kwargs and (packed := pack_scalars(args, (args, kwargs))):
        return Arguments(packed, ())
    refs: list[Ref[Any]] = []
    awaited: list[tuple[int | str, int]] = []

    def set_aside(place: int | str, value: Any) -> Any:
        if type(value) is not Ref:
            return value
        awaited.append((place, len(refs)))
        refs.append(value)
        return None

    def named() -> Iterator[tuple[str, object]]:
        for index, value in enumerate(args):
            known = index < len(signature.parameters)
            yield signature.parameters[index] if known else f"args[{index}]", value
        yield from kwargs.items()

    if Ref in map(type, args):
        args = [set_aside(index, value) for index, value in enumerate(args)]
    if kwargs:
        kwargs = {key: set_aside(key, value) for key, value in kwargs.items()}
    packed = objects.pack((args, kwargs), lambda: (f"call {signature.label}()", named()), refs)
    return Arguments(packed, tuple(awaited))


_NO_ARGUMENTS = Payload(b"")


def send(
    process: Process, peer: str, signature: Signature, arguments: Arguments | None
) -> Ref[Any]:
    links, objects = process.links, process.objects
    number, link, cell = links.next_id(), links.to(peer), Cell(signature.label)
    if arguments is None:
        call = Call(number, signature.name, _NO_ARGUMENTS, signature.target)
    else:
        payload = objects.table.export(arguments.packed, peer)
        call = Call(number, signature.name, payload, signature.target, arguments.awaited)
        if arguments.awaited:
            refs = arguments.packed.refs
            call.unfinished = not all(refs[index]._cell.done for _, index in arguments.awaited)
    ref_id = (links.me, number)
    if peer == links.me:
        objects.self_waits.calls.add(ref_id)
    link.ask(call, cell)
    return Ref(objects, ref_id, cell)


def parameter_names(function: Any, skip: int = 0) -> tuple[str, ...]:
    code = getattr(getattr(function, "__wrapped__", function), "__code__", None)
    return tuple(code.co_varnames[skip : code.co_argcount]) if code else ()
