"""The caller's side of a call: snapshot the arguments, send them, and return a ref."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import msgspec

from actorlite._actors.process import Process
from actorlite._actors.routing import check_room
from actorlite._actors.streams import Feed, Stream
from actorlite._objects.objects import Objects, pack_scalars
from actorlite._objects.refs import Cell, Packed, Ref
from actorlite._wire import timeline
from actorlite._wire.link import Link
from actorlite._wire.messages import Actor, Call, Payload, Target
from actorlite._wire.outbox import BUSY_FROM


class Arguments(msgspec.Struct, frozen=True):
    packed: Packed
    awaited: tuple[tuple[int | str, int], ...]  # see `Call.awaited`
    in_order: bool = False  # no later call may overtake it while it waits for those


class Signature(msgspec.Struct, frozen=True):
    """What is being called."""

    target: Target
    name: str
    label: str  # "Learner.train", for messages
    parameters: Sequence[str]  # of the positional arguments, for messages
    streams: bool = False
    urgent: bool = False


def pack_arguments(
    objects: Objects, signature: Signature, args: Sequence[Any], kwargs: dict[str, Any]
) -> Arguments:
    """Refs among the arguments are set aside, for the actor to replace by their values."""
    if not kwargs and (packed := pack_scalars(args, (args, kwargs))):
        return Arguments(packed, ())
    return _pack_any(objects, signature, args, kwargs)


def _pack_any(
    objects: Objects, signature: Signature, args: Sequence[Any], kwargs: dict[str, Any]
) -> Arguments:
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

    def describe() -> tuple[str, Iterator[tuple[str, object]]]:
        return f"call {signature.label}()", named()

    if packed := pack_scalars((*args, *kwargs.values()), (args, kwargs)):
        objects.check_parts(refs, 0, describe)
        packed.refs = tuple(refs)
    else:
        packed = objects.pack((args, kwargs), describe, refs)
    return Arguments(packed, tuple(awaited))


_NO_ARGUMENTS = Payload(b"")


def send(process: Process, actor: Actor, signature: Signature, arguments: Arguments | None) -> Any:
    """Returns a Ref, or a Stream for a generator."""
    links, objects = process.links, process.objects
    number = links.next_id()
    cell = Feed(signature.label) if signature.streams else Cell(signature.label)
    if actor.restartable:
        job = partial(transmit, objects, number, cell, signature, arguments)
        packed = None if arguments is None else arguments.packed
        process.router.route(actor.peer).submit(number, cell, job, packed)
    else:
        transmit(objects, number, cell, signature, arguments, links.to(actor.peer))
    ref: Ref[Any] = Ref(objects, (links.me, number), cell)
    return Stream(ref) if signature.streams else ref


def transmit(
    objects: Objects,
    number: int,
    cell: Cell,
    signature: Signature,
    arguments: Arguments | None,
    link: Link,
) -> None:
    cell.carrier = link
    if timeline.on:
        timeline.add("call", signature.label, timeline.now(), (objects.links.me, number))
    if not signature.urgent and (refusal := check_room(len(link.requests), link.outbox.backlog)):
        cell.fail(refusal)
        return
    if link.peer == objects.links.me:
        objects.self_waits.calls[link.peer, number] = signature.urgent
    if arguments is not None and arguments.awaited and len(link.requests) < BUSY_FROM:
        _ask_with_promises(objects, number, cell, signature, arguments, link)
    else:
        link.ask(to_message(objects, number, signature, arguments, link.peer), cell)


def _ask_with_promises(
    objects: Objects,
    number: int,
    cell: Cell,
    signature: Signature,
    arguments: Arguments,
    link: Link,
) -> None:
    """Saves the actor a round trip. Not behind a queue, where the values would only pile up."""
    table, refs = objects.table, arguments.packed.refs
    indices = [i for _, i in arguments.awaited if table.should_promise(refs[i], link.peer)]
    call = to_message(objects, number, signature, arguments, link.peer)
    call.promised = tuple((index, -link.next_id()) for index in indices)

    def keep_promises() -> None:
        for index, answer in call.promised:
            table.answer_once_settled(link, answer, refs[index]._cell)

    try:
        link.ask(call, cell)
        keep_promises()
    except BaseException:
        keep_promises()  # after Ctrl-C: an answer too many is ignored, and one too few is a hang
        raise


def to_message(
    objects: Objects, number: int, signature: Signature, arguments: Arguments | None, peer: str
) -> Call:
    """Keep the arguments until it has been sent."""
    target, name = signature.target, signature.name
    urgent, streams = signature.urgent, signature.streams
    if arguments is None:
        return Call(number, name, _NO_ARGUMENTS, target, (), False, urgent, streams)
    packed, awaited, unfinished = arguments.packed, arguments.awaited, False
    if awaited and not arguments.in_order:
        unfinished = not all(packed.refs[index]._cell.done for _, index in awaited)
    payload = objects.table.export(packed, peer)
    return Call(number, name, payload, target, awaited, unfinished, urgent, streams)


def send_init(objects: Objects, peer: str, signature: Signature, arguments: Arguments) -> Ref[Any]:
    links, cell = objects.links, Cell(signature.label)
    cell.mark_seen()  # its failure is the spawn's, and is not logged
    number = links.next_id()
    transmit(objects, number, cell, signature, arguments, links.to(peer))
    return Ref(objects, (links.me, number), cell)


def keep_init(objects: Objects, link: Link, call: Call) -> Callable[[str], Cell]:
    """In the driver: holds an actor's first arguments, and gives a way to send them again."""
    arguments = Arguments(objects.table.accept(link.peer, call.arguments)[0], call.awaited)
    signature = Signature(Target.INIT, call.name, call.name, ())
    return lambda peer: send_init(objects, peer, signature, arguments)._cell
