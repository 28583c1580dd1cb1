"""Makes a call: it snapshots the arguments, sends them, and returns a ref."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import msgspec

from actorlite._calls.process import Process
from actorlite._calls.routing import check_room
from actorlite._calls.streams import Stream, StreamBuffer
from actorlite._core import timeline
from actorlite._core.future import rely_on_io_thread
from actorlite._data.objects import Objects, pack_scalars
from actorlite._refs.counting import Journal
from actorlite._refs.ref import Packed, Ref, ResultSlot
from actorlite._rpc.link import Link
from actorlite._rpc.messages import Actor, Call, Payload, Target


class Arguments(msgspec.Struct, frozen=True):
    packed: Packed
    awaited: tuple[tuple[int | str, int], ...]  # see `Call.awaited`
    in_order: bool = False  # no later call may overtake it while it waits for those


class Signature(msgspec.Struct, frozen=True):
    """Describes what is being called."""

    target: Target
    name: str
    label: str  # "Learner.train", for messages
    parameters: Sequence[str]  # of the positional arguments, for messages
    streams: bool = False
    urgent: bool = False


def pack_arguments(
    objects: Objects, signature: Signature, args: Sequence[Any], kwargs: dict[str, Any]
) -> Arguments:
    """Pickle the arguments, setting refs aside for the actor to replace by their values."""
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
    """Send a call, and return a Ref, or a Stream for a generator."""
    links, objects = process.links, process.objects
    number = links.next_id()
    slot = StreamBuffer(signature.label) if signature.streams else ResultSlot(signature.label)
    ref: Ref[Any] = Ref(objects.reader, (links.me, number), slot)
    # A stream exists before its call does, so that an interrupt drops it and closes the generator.
    outcome: object = Stream(objects, ref) if signature.streams else ref
    if actor.restartable:
        job = partial(transmit, objects, number, slot, signature, arguments)
        packed = None if arguments is None else arguments.packed
        process.router.route(actor.peer).submit(number, slot, job, packed)
    else:
        transmit(objects, number, slot, signature, arguments, links.to(actor.peer))
    return outcome


def transmit(
    objects: Objects,
    number: int,
    slot: ResultSlot,
    signature: Signature,
    arguments: Arguments | None,
    link: Link,
) -> None:
    slot.carrier = link
    if timeline.on:
        timeline.add("call", signature.label, timeline.now(), (objects.links.me, number))
    if not signature.urgent and (
        refusal := check_room(len(link.requests), link.send_buffer.backlog)
    ):
        slot.fail(refusal)
        return
    if link.peer == objects.links.me:
        objects.self_waits.calls[link.peer, number] = signature.urgent
    unsent: Journal = [None]
    try:
        if arguments is not None and arguments.awaited:
            _ask_with_promises(objects, number, slot, signature, arguments, link, unsent)
        else:
            link.call(
                to_message(objects, number, signature, arguments, link.peer, unsent), slot, unsent
            )
    except BaseException:
        objects.table.take_back(link.peer, unsent)
        raise
    if arguments is not None and arguments.packed.stored is not None:
        rely_on_io_thread()  # the actor may ask for the tensors


def _ask_with_promises(
    objects: Objects,
    number: int,
    slot: ResultSlot,
    signature: Signature,
    arguments: Arguments,
    link: Link,
    unsent: Journal,
) -> None:
    """Send a call, and have its ref arguments' outcomes sent too, to save the actor asking."""
    forwarder, refs, promised = objects.forwarder, arguments.packed.refs, {}
    for _, index in arguments.awaited:
        if (forwarded := forwarder.promise(refs[index], link)) is not None:
            promised[index] = forwarded
        if forwarded is None or not (forwarded or refs[index]._slot.plain):
            rely_on_io_thread()  # to relay it, or to answer the actor
    call = to_message(objects, number, signature, arguments, link.peer, unsent)
    call.promised = tuple(promised)

    def keep_promises() -> None:
        for index, forwarded in promised.items():
            forwarder.keep(refs[index], link, forwarded)

    try:
        link.call(call, slot, unsent)
        keep_promises()
    except BaseException:
        if not unsent:  # after Ctrl-C: an answer too many is ignored, and one too few is a hang
            objects.links.io.call(keep_promises)
        raise


def to_message(
    objects: Objects,
    number: int,
    signature: Signature,
    arguments: Arguments | None,
    peer: str,
    unsent: Journal | None = None,
) -> Call:
    """Build the `Call`. The caller must keep the arguments until it has been sent."""
    target, name = signature.target, signature.name
    urgent, streams = signature.urgent, signature.streams
    if arguments is None:
        return Call(number, name, _NO_ARGUMENTS, target, (), False, urgent, streams)
    packed, awaited, unfinished = arguments.packed, arguments.awaited, False
    if awaited and not arguments.in_order:
        unfinished = not all(packed.refs[index]._slot.done for _, index in awaited)
    payload = objects.table.export(packed, peer, unsent)
    return Call(number, name, payload, target, awaited, unfinished, urgent, streams)


def send_init(objects: Objects, peer: str, signature: Signature, arguments: Arguments) -> Ref[Any]:
    links, slot = objects.links, ResultSlot(signature.label)
    slot.mark_seen()  # its failure is the spawn's, and is not logged
    number = links.next_id()
    transmit(objects, number, slot, signature, arguments, links.to(peer))
    return Ref(objects.reader, (links.me, number), slot)


def keep_init(objects: Objects, link: Link, call: Call) -> Callable[[str], ResultSlot]:
    """Hold an actor's first arguments in the driver, and return a way to send them again."""
    arguments = Arguments(objects.table.accept(link.peer, call.arguments)[0], call.awaited)
    signature = Signature(Target.INIT, call.name, call.name, ())
    return lambda peer: send_init(objects, peer, signature, arguments)._slot
