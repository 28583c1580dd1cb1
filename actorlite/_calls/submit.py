"""Makes a call: it snapshots the arguments, sends them, and returns a ref."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import msgspec

from actorlite._calls import routing
from actorlite._calls.process import Process
from actorlite._calls.streams import Stream, StreamBuffer
from actorlite._core import timeline
from actorlite._core.future import rely_on_io_thread
from actorlite._data.objects import Objects, pickle_scalars
from actorlite._errors import SerializationError
from actorlite._refs.counting import Journal
from actorlite._refs.ref import ByView, ItemRef, Packed, Race, Ref, ResultSlot
from actorlite._rpc.link import Link
from actorlite._rpc.messages import Abandon, Actor, Call, Choice, Loan, Target, Ticket

AWAITED = frozenset({Ref, ItemRef, ByView})  # the arguments that an actor replaces by their values


class Arguments(msgspec.Struct, frozen=True):
    packed: Packed
    awaited: tuple[tuple[int | str, int], ...]  # see `Call.awaited`
    in_order: bool = False  # no later call may overtake it while it waits for those
    choices: dict[int | str, Choice] | None = None

    def unfinished(self, objects: Objects) -> list[ResultSlot]:
        """Return the slots of the calls among them that have not ended yet."""
        refs = (self.packed.refs[index] for _, index in self.awaited)
        running = [ref for ref in refs if not ref._slot.done and ref._id[1] > 0]
        for ref in running:
            objects.table.request(ref)
        return [ref._slot for ref in running]


class Signature(msgspec.Struct, frozen=True):
    """Describes what is being called."""

    target: Target
    name: str
    label: str  # "Learner.train", for messages
    parameters: Sequence[str]  # of the positional arguments, for messages
    streams: bool = False
    urgent: bool = False
    is_ordinary: bool = False  # a method that is neither of those
    is_late: bool = False  # see `Call`

    def late(self) -> "Signature":
        return msgspec.structs.replace(self, is_ordinary=False, is_late=True)


def pack_arguments(
    objects: Objects, signature: Signature, args: Sequence[Any], kwargs: dict[str, Any]
) -> Arguments | bytes:
    """Pickle the arguments, setting refs aside for the actor to replace by their values.

    Arguments that hold no refs and no stored tensors are only their pickle.
    """
    refs: list[Ref[Any]] = []
    awaited: list[tuple[int | str, int]] = []
    choices: dict[int | str, Choice] = {}
    rest: Any
    args, kwargs = list(args), dict(kwargs)
    for rest, items in (args, enumerate(args)), (kwargs, kwargs.items()):
        for place, value in items:
            if type(value) in AWAITED:
                awaited.append((place, len(refs)))
                refs.append(value if type(value) is Ref else choose(objects, value, place, choices))
                rest[place] = None
    describe = partial(_describe, signature, args, kwargs)
    if data := pickle_scalars((*args, *kwargs.values()), (args, kwargs)):
        objects.check_parts(refs, 0, describe)
        packed = Packed(data, tuple(refs))
    else:
        packed = objects.pack((args, kwargs), describe, refs)
    if not (packed.refs or packed.stored):
        return packed.pickle
    return Arguments(packed, tuple(awaited), False, choices or None)


def choose(
    objects: Objects,
    argument: Ref[Any] | ByView[Any],
    place: int | str,
    choices: dict[int | str, Choice],
) -> Ref[Any]:
    """Note in `choices` how an argument is to be read, and return the ref to its whole value."""
    ref, keys = argument.ref if isinstance(argument, ByView) else argument, b""
    if ref._keys:
        packed = objects.pack(ref._keys, lambda: (f"pass {ref!r}", [("keys", ref._keys)]))
        if packed.refs or packed.stored:
            text = "its keys hold a ref, a tensor or over 1 MiB. Use small, plain keys."
            raise SerializationError(f"Cannot pass a ref to an item: {text}")
        keys = packed.pickle
    if keys or ref is not argument:
        choices[place] = Choice(ref is not argument, keys)
    return ref._whole


def _describe(
    signature: Signature, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[str, Iterable[tuple[str, object]]]:
    unnamed = (f"args[{index}]" for index in range(len(signature.parameters), len(args)))
    names = itertools.chain(signature.parameters, unnamed)
    return f"call {signature.label}()", itertools.chain(
        zip(names, args, strict=False), kwargs.items()
    )


def send(
    process: Process,
    actor: Actor,
    signature: Signature,
    arguments: Arguments | bytes,
    race: Race | None = None,
    ticket: Ticket | None = None,
) -> Any:
    """Send a call, and return a Ref, or a Stream for a generator."""
    links = process.links
    number, link = links.next_id(), links.by_peer.get(actor.peer)
    if (
        type(arguments) is bytes
        and signature.is_ordinary
        and link is not None
        and not (link.send_buffer.blocked or actor.restartable or timeline.on)
        and len(link.requests) < routing.MOST_CALLS
    ):  # as most calls are: nothing to count, hold back, record or refuse
        slot = ResultSlot(signature.label, True, link, race)
        call = Call(number, signature.name, arguments)
        call.ticket = ticket
        link.call(call, slot, [None])
        return Ref(process.objects.reader, (links.me, number), slot)
    return _send_any(process, actor, number, signature, arguments, race, ticket)


def _send_any(
    process: Process,
    actor: Actor,
    number: int,
    signature: Signature,
    arguments: Arguments | bytes,
    race: Race | None,
    ticket: Ticket | None,
) -> Any:
    links, objects = process.links, process.objects
    label = signature.label
    slot = StreamBuffer(label, actor.stream_ahead) if signature.streams else ResultSlot(label)
    slot.race = race
    ref: Ref[Any] = Ref(objects.reader, (links.me, number), slot)
    # A stream exists before its call does, so that an interrupt drops it and closes the generator.
    outcome: object = Stream(objects, ref) if signature.streams else ref
    if actor.restartable:
        job = partial(transmit, objects, number, slot, signature, arguments, ticket)
        instead = None if ticket is None else partial(abandon, ticket)
        nbytes = len(arguments if isinstance(arguments, bytes) else arguments.packed.pickle)
        process.router.route(actor.peer).submit(number, slot, job, nbytes, instead)
    else:
        transmit(objects, number, slot, signature, arguments, ticket, links.to(actor.peer))
    return outcome


def abandon(ticket: Ticket, link: Link) -> None:
    """Tell a rank that it may never get a call, which the other ranks would wait for it to run."""
    link.send(Abandon(ticket))


def transmit(
    objects: Objects,
    number: int,
    slot: ResultSlot,
    signature: Signature,
    arguments: Arguments | bytes,
    ticket: Ticket | None,
    link: Link,
) -> None:
    slot.carrier = link
    if timeline.on:
        timeline.add("call", signature.label, timeline.now(), (objects.links.me, number))
    if not signature.urgent and (
        refusal := routing.check_room(len(link.requests), link.send_buffer.backlog)
    ):
        slot.fail(refusal)
        if ticket is not None:
            abandon(ticket, link)
        return
    if link.peer == objects.links.me:
        objects.self_waits.calls[link.peer, number] = signature.urgent
    unsent: Journal = [None]
    try:
        if isinstance(arguments, Arguments) and arguments.awaited:
            _call_with_refs(objects, number, slot, signature, arguments, ticket, link, unsent)
        else:
            call = to_message(objects, number, signature, arguments, link.peer, unsent)
            call.ticket, call.is_late = ticket, signature.is_late
            link.call(call, slot, unsent)
    except BaseException:
        objects.table.take_back(link.peer, unsent)
        raise
    if isinstance(arguments, Arguments) and arguments.packed.stored is not None:
        rely_on_io_thread()  # the actor may ask for the tensors


def _call_with_refs(
    objects: Objects,
    number: int,
    slot: ResultSlot,
    signature: Signature,
    arguments: Arguments,
    ticket: Ticket | None,
    link: Link,
    unsent: Journal,
) -> None:
    """Send a call, and have its ref arguments' outcomes sent too, to save the actor asking."""
    forwarder, table, packed = objects.forwarder, objects.table, arguments.packed
    refs = packed.refs
    loans: dict[int, Loan] = {}
    promised: list[int] = []
    for _, index in arguments.awaited:
        ref = refs[index]
        if not table.is_held_by(ref, link.peer) and (
            loan := forwarder.lend(ref, link, number, slot)
        ):
            loans[index] = loan
            continue
        if is_promised := table.may_promise(ref, link):
            promised.append(index)
        if not (is_promised and ref._slot.plain):
            rely_on_io_thread()  # to relay it, or to answer the actor
    call = to_message(objects, number, signature, arguments, link.peer, unsent, loans)
    call.promised, call.ticket = tuple(promised), ticket
    call.is_late = signature.is_late

    def follow_up() -> None:
        for index, loan in loans.items():
            forwarder.follow_up(refs[index], loan)
        for index in promised:
            table.keep_promise(refs[index], link)

    try:
        link.call(call, slot, unsent)
        follow_up()
    except BaseException:
        if not unsent:  # after Ctrl-C: an answer too many is ignored, and one too few is a hang
            objects.links.io.call(follow_up)
        raise


def to_message(
    objects: Objects,
    number: int,
    signature: Signature,
    arguments: Arguments | bytes,
    peer: str,
    unsent: Journal | None = None,
    loans: dict[int, Loan] | None = None,
) -> Call:
    """Build the `Call`. The caller must keep the arguments until it has been sent."""
    target, name = signature.target, signature.name
    urgent, streams = signature.urgent, signature.streams
    if isinstance(arguments, bytes):
        return Call(number, name, arguments, target, (), False, urgent, streams)
    packed, awaited = arguments.packed, arguments.awaited
    unfinished = not arguments.in_order and (
        bool(loans) or not all(packed.refs[index]._slot.done for _, index in awaited)
    )
    if loans:
        counted = [ref for index, ref in enumerate(packed.refs) if index not in loans]
        packed = msgspec.structs.replace(packed, refs=tuple(counted))
    payload = objects.table.export(packed, peer, unsent)
    lent = tuple(sorted(loans.items())) if loans else ()
    how = unfinished, urgent, streams
    return Call(number, name, payload, target, awaited, *how, (), lent, arguments.choices)


def send_init(
    objects: Objects, peer: str, signature: Signature, arguments: Arguments | bytes
) -> Ref[Any]:
    links, slot = objects.links, ResultSlot(signature.label)
    slot.mark_seen()  # its failure is the spawn's, and is not logged
    number = links.next_id()
    transmit(objects, number, slot, signature, arguments, None, links.to(peer))
    return Ref(objects.reader, (links.me, number), slot)


def keep_init(objects: Objects, link: Link, call: Call) -> Callable[[str], ResultSlot]:
    """Hold an actor's first arguments in the driver, and return a way to send them again."""
    packed = objects.table.accept(link.peer, call.arguments)[0]
    arguments = Arguments(packed, call.awaited, choices=call.choices)
    signature = Signature(Target.INIT, call.name, call.name, ())
    return lambda peer: send_init(objects, peer, signature, arguments)._slot
