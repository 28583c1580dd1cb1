"""Real forwarders, tables and counters, joined by simulated links, in processes that can be killed.

A `Process` runs the product's code. A `State` records what one looked like after some steps, and a
`World` is a state for each living process, with the messages between them. The world checks that:

1. No object is freed while a consumer may still read it, and a consumer gets only the right value.
2. Every wait ends, and in an error only for a reason. It needs a timer only if something was lost.
3. Once every handle has been dropped, nothing is left in any table.
"""

import gc
import weakref
from collections import defaultdict, deque
from dataclasses import dataclass
from functools import partial
from random import Random
from types import FunctionType, SimpleNamespace
from typing import NamedTuple

import msgspec
from counting_model import Violation

from actorlite._calls.submit import Arguments, Signature, transmit
from actorlite._errors import ActorliteError, MethodRaised, QueueFullError
from actorlite._refs.counting import RefCounter
from actorlite._refs.forwarding import _KEPT, Forwarder
from actorlite._refs.ref import Packed, Ref, ResultSlot
from actorlite._refs.table import RefTable
from actorlite._rpc import messages
from actorlite._rpc.link import Link
from actorlite._rpc.messages import Cause, Failure, Payload, Target

decode = msgspec.msgpack.Decoder(messages.Message).decode
ATOMS = {type(None), bool, int, float, str, bytes, type, type(Packed)}
NESTED = -1000  # the number of the put that is nested in a value


class Plan(NamedTuple):
    """Describes a call. Its value is its name, so a consumer can tell whose value it has got."""

    name: str
    actor: str
    takes: tuple[str, ...] = ()  # earlier calls of the same owner, whose refs are its arguments
    owner: str = "owner"
    stored: bool = False  # its value has tensors
    nests: str | None = None  # its value has a ref in it, which this process owns
    fate: str | None = None  # "raises", "refused", or "cancelled" at any time
    evicted: bool = False  # other calls push its value out of the recent ones, at any time


class Links:
    """Stands in for a `LinkTable`, its I/O thread and that thread's loop."""

    class ToSelf(Link):
        pass

    def __init__(self, me):
        self.me, self.closed, self.last_id = me, False, 0
        self.io = self.loop = self.waiter = self
        self.handlers, self.by_peer, self.on_lost, self.before_close = {}, {}, [], []
        self.soon, self.timers, self.sent = deque(), [], []

    def next_id(self):
        self.last_id += 1
        return self.last_id

    def to(self, peer):
        if peer not in self.by_peer:
            link = (self.ToSelf if peer == self.me else Link)(peer, self, self.next_id)
            link.send, self.by_peer[peer] = partial(self.send, peer), link
        return self.by_peer[peer]

    def send(self, peer, message, in_flight=None, unsent=None):
        self.sent.append((peer, msgspec.msgpack.encode(message)))
        if unsent:
            unsent.clear()

    def call(self, callback, *args):
        self.soon.append(partial(callback, *args))

    def call_later(self, seconds, callback):
        self.timers.append(callback)

    def waker(self, callback):
        return partial(self.call, callback)

    def read_now(self):
        pass


@dataclass
class Job:
    link: Link
    call: messages.Call
    packed: Packed | None  # until it has read its arguments
    nested: tuple = ()  # the refs that it found in them, each with the call that returned it
    error: BaseException | None = None
    cancel: int | None = None  # the id of the `Cancel`


class Process:
    """Makes the calls that it owns, and serves its own as the mailbox and the runner would.

    With `lags`, each callback of the I/O thread, each part of an answer and the failing of a lost
    link's requests are steps by themselves. Without, each follows its cause at once.
    """

    def __init__(self, me, plans, lags):
        self.me, self.plans, self.lags = me, {plan.name: plan for plan in plans}, lags
        self.links = links = Links(me)
        self.table = RefTable(None, links)
        self.table._counter = RefCounter(me)  # whose peers may have any names
        self.forwarder = Forwarder(links, self.table)
        self.self_waits = self.table.self_waits
        self.unmade = [plan for plan in plans if plan.owner == me]
        self.handles, self.to_nest, self.jobs, self.answering = {}, {}, {}, deque()
        self.freed, self.cancelled, self.evictable = [], [], False
        self.secured = ()  # the nested refs that their owners have ever counted for this process
        self.has_timed_out = self.has_seen_error = False
        self.table.on_free = self.freed.append
        links.handlers[messages.Call] = self.on_call
        links.handlers[messages.Cancel] = self.on_cancel
        links.handlers[messages.Handover] = self.on_handover
        links.handlers[messages.Ok] = links.handlers[messages.Refused] = self.on_answer
        for index, plan in enumerate(plans):
            self.share_nested_ref(plan, (plan.nests, NESTED - index))
        self.do(("catch_up",))

    def share_nested_ref(self, plan, id):
        """Begin as if its owner had sent it to the producer, which alone holds it now."""
        if self.me == plan.nests:
            packed = Packed(b"", (Ref(None, id, ResultSlot()),))
            if self.me == plan.actor:
                self.to_nest[plan.name] = packed.refs
            else:
                self.table.export(packed, self.links.to(plan.actor).peer)
        elif self.me == plan.actor and plan.nests:
            packed, _ = self.table.accept(self.links.to(plan.nests).peer, Payload(b"", (id,)))
            self.to_nest[plan.name] = packed.refs

    def do(self, step):
        """Take a step, and return the messages that it sends."""
        getattr(self, step[0])(*step[1:])
        if not self.lags:
            self.catch_up()
        sent, self.links.sent = self.links.sent, []
        return sent

    def duties(self):
        """Yield the steps that happen sooner or later by themselves, timers aside."""
        if self.unmade:
            yield ("submit",)
        if self.links.soon:
            yield ("run_callback",)
        if self.answering:
            yield ("go_on_answering",)
            return
        for name, job in self.jobs.items():
            if job.cancel or job.packed is None:
                yield "finish", name
            else:
                slots = [slot for _, slot in self.arguments(job)]
                if all(slot.done for slot in slots) or any(slot.error for slot in slots):
                    yield "read", name

    def choices(self):
        """Yield the steps that nobody may count on."""
        for name, ref in self.handles.items():
            matters = self.lags or any(name in plan.takes for plan in self.plans.values())
            if matters and not any(name in plan.takes for plan in self.unmade):
                yield "drop", name
            if self.plans[name].fate == "cancelled" and not ref._slot.done:
                yield "cancel", name
        if self.evictable:
            yield ("evict",)

    def leftovers(self):
        counter, forwarder = self.table._counter, self.forwarder
        tables = {
            "entries": counter.entries or self.table._slots,
            "pins": counter.pins,
            "requests": any(link.requests for link in self.links.by_peer.values()),
            "loans": forwarder.loans,
            "early": forwarder._early,
            "made": forwarder._made,
        }
        return [name for name, table in tables.items() if table]

    # The links

    def receive(self, peer, data):
        message = decode(data)
        self.links.handlers[type(message)](self.links.to(peer), message)
        if type(message) is messages.Registered and message.alive:
            self.secured += (message.ref,)

    def notice(self, peer):
        """Lose a link. As in `LinkTable.lose`, its requests fail afterwards."""
        link = self.links.to(peer)
        link.lost = True
        for callback in self.links.on_lost:
            callback(peer)
        later = self.links.timers if self.lags else self.links.soon
        later.append(partial(link.fail_requests, Cause(f"{peer} was killed")))

    def on_answer(self, link, message):
        if (request := link.requests.pop(message.id, None)) is not None:
            is_ok = type(message) is messages.Ok
            request.settle(message) if is_ok else request.fail(message.failure.error())

    def fire_timer(self, index):
        self.has_timed_out = True
        self.links.timers.pop(index)()

    def run_callback(self):
        self.links.soon.popleft()()

    def catch_up(self):
        while queue := self.answering or self.links.soon:
            queue.popleft()()

    # The caller

    def submit(self):
        plan, number = self.unmade.pop(0), self.links.next_id()
        slot = ResultSlot(plan.name)
        slot.mark_seen()
        self.handles[plan.name] = Ref(None, (self.me, number), slot)
        refs = tuple(self.handles[name] for name in plan.takes)
        arguments = Arguments(Packed(b"", refs), tuple(enumerate(range(len(refs)))))
        signature = Signature(Target.METHOD, plan.name, plan.name, ())
        transmit(self, number, slot, signature, arguments, None, self.links.to(plan.actor))

    def drop(self, name):
        slot = self.handles.pop(name)._slot
        if slot.done and slot.lent:
            raise Violation(f"leak: {name} has ended, and refs are still lent to it")

    def drop_the_rest(self):
        self.to_nest.clear()
        for name in list(self.handles):
            self.drop(name)

    def cancel(self, name):
        self.cancelled.append(name)
        self.table.cancel(self.handles[name]._id, self.handles[name]._slot)

    # The mailbox

    def on_call(self, link, call):
        packed, admitted = self.table.accept(link.peer, call.arguments)
        assert admitted is None, "each argument comes from its owner"
        if call.loans:
            self.forwarder.borrow(link, call, packed)
        for index in call.promised:
            self.table.expect_promise(packed.refs[index], link)
        if self.plans[call.name].fate == "refused":
            self.forwarder.give_back(link, call)
            link.refuse(call.id, QueueFullError("full"))
            return
        self.jobs[call.name] = Job(link, call, packed if packed.refs else None)
        self.self_waits.calls[link.peer, call.id] = False
        for ref in packed.refs:
            self.table.request(ref)

    def job_of(self, link, number):
        return next((j for j in self.jobs.values() if (j.link, j.call.id) == (link, number)), None)

    def on_handover(self, link, handover):
        counted = self.forwarder.take_over(link, handover)
        if (job := self.job_of(link, handover.loan.call)) and job.packed:
            job.packed.refs += counted

    def on_cancel(self, link, cancel):
        if job := self.job_of(link, cancel.call):
            job.cancel = cancel.id
        else:
            link.send(messages.Ok(cancel.id))

    # The runner

    def arguments(self, job):
        """Return the name and the slot of each argument that a job has yet to read."""
        takes = self.plans[job.call.name].takes if job.packed else ()
        return [(name, job.packed.refs[index]._slot) for index, name in enumerate(takes)]

    def read(self, name):
        job = self.jobs[name]
        for source, slot in self.arguments(job):
            if slot.error is not None:
                if not isinstance(slot.error, ActorliteError | MethodRaised):
                    raise Violation(f"untyped error: {slot.error!r}")
                job.error, self.has_seen_error = slot.error, True
            elif slot.done:
                plan, value = self.plans[source], slot.value
                got = value.pickle.decode(), bool(value.stored), bool(value.refs)
                if got != (source, plan.stored, bool(plan.nests)):
                    raise Violation(f"wrong value: {name} got {value} for {source}")
                job.nested += tuple((source, ref) for ref in value.refs)
        job.packed = None

    def needs(self):
        """Yield (call, source, object, whether it is nested) for all that a job may yet read."""
        for name, job in self.jobs.items():
            yield from ((name, source, ref._id, True) for source, ref in job.nested)
            for source, slot in self.arguments(job):
                if slot.done and slot.error is None:
                    yield from ((name, source, ref._id, True) for ref in slot.value.refs)
                    if slot.value.stored:
                        yield name, source, slot.value.stored, False

    def finish(self, name):
        job, plan = self.jobs.pop(name), self.plans[name]
        link, id = job.link, (job.link.peer, job.call.id)
        del self.self_waits.calls[id]
        self.forwarder.give_back(link, job.call)
        value = failure = None
        if job.cancel:
            self.forwarder.forward(id, None)
            link.send(messages.Ok(job.cancel))
            return
        if job.error or plan.fate == "raises":
            failure = Failure.of(job.error) if job.error else Failure("KeyError", "", "traceback")
        else:
            value = Packed(name.encode(), self.to_nest.pop(name, ()))
            if plan.stored:
                value.storage = self.table.create(ResultSlot())
                value.stored = value.storage._id
        self.answering.append(partial(self.forwarder.forward, id, value))
        self.answering.append(partial(self.table.answer, link, id[1], value, failure))
        if value is not None:
            self.answering.append(partial(self.forwarder.remember, id, value))
        self.evictable |= plan.evicted

    def go_on_answering(self):
        self.answering.popleft()()

    def evict(self):
        self.evictable = False
        for number in range(_KEPT):
            self.forwarder.remember(("stranger", number), Packed(b"a stranger's value"))


def shape(thing, seen):
    """Describe all that can be reached from a thing, so that equal shapes behave alike."""
    if (kind := type(thing)) is tuple:
        parts = thing
    elif isinstance(thing, messages._Part):
        return repr(thing)
    elif id(thing) in seen:
        return "seen", seen[id(thing)]
    else:
        seen[id(thing)] = len(seen)
        if kind is dict:
            parts = [part for key in sorted(thing, key=order) for part in (key, thing[key])]
        elif kind is FunctionType:
            parts = thing.__qualname__, thing.__closure__
        else:
            parts = (thing(),) if isinstance(thing, weakref.ref) else gc.get_referents(thing)
    return kind, *[part if type(part) in ATOMS else shape(part, seen) for part in parts]


def order(key):
    """Sort by name, so that it makes no difference which peer was heard from first."""
    return key if type(key) is str else ""


class State:
    """Records a process after some steps. As one cannot be copied, a branch repeats those steps.

    `known` holds the states so far by shape, if histories that end alike are to be merged.
    """

    def __init__(self, make, known, process=None, history=()):
        self.make, self.known, self.history, self.next = make, known, history, {}
        self.process = process = process or make()
        self.duties, self.choices = list(process.duties()), list(process.choices())
        self.timers = [("fire_timer", index) for index in range(len(process.links.timers))]
        self.lost = {peer: link.lost for peer, link in process.links.by_peer.items()}
        self.facts = SimpleNamespace(
            jobs=list(process.jobs),
            needs=list(process.needs()),
            leftovers=process.leftovers(),
            has_handles=bool(process.handles or process.to_nest),
            freed=tuple(process.freed),
            cancelled=tuple(process.cancelled),
            secured=process.secured,
            has_timed_out=process.has_timed_out,
            has_seen_error=process.has_seen_error,
        )

    def after(self, step):
        """Return the next state, and the messages that are sent on the way."""
        if step not in self.next:
            process, self.process = self.process, None
            if process is None:
                process = self.make()
                for earlier in self.history:
                    process.do(earlier)
            sent = process.do(step)
            state = State(self.make, self.known, process, (*self.history, step))
            if self.known is not None:
                fixed = [process.plans, process.links.handlers]
                fixed += [link.send_buffer for link in process.links.by_peer.values()]
                state = self.known.setdefault(shape(process, dict.fromkeys(map(id, fixed))), state)
            self.next[step] = state, sent
        return self.next[step]


class World(NamedTuple):
    """A move is a process and its step, such as ("consumer", ("notice", "owner"))."""

    plans: dict[str, Plan]
    states: dict[str, State]  # of the living
    queues: dict[tuple[str, str], tuple[bytes, ...]]  # by sender and receiver, unless empty
    dead: tuple[str, ...] = ()
    past: tuple = ()  # the last move, and the past before it

    @classmethod
    def of(cls, plans, lags):
        names = sorted({name for p in plans for name in (p.owner, p.actor, p.nests) if name})
        known = None if lags else {}
        states = {name: State(partial(Process, name, plans, lags), known) for name in names}
        return cls({plan.name: plan for plan in plans}, states, {})

    def moves(self):
        """Check this world, and return all that can happen in it next, except for kills."""
        duties = [(to, ("receive", by, queue[0])) for (by, to), queue in self.queues.items()]
        timers, choices = [], []
        for name, state in self.states.items():
            duties += [(name, step) for step in state.duties]
            timers += [(name, step) for step in state.timers]
            choices += [(name, step) for step in state.choices]
            for peer in self.dead:  # only a link tells of a death, and its queue is then cut off
                if not state.lost.get(peer, (peer, name) not in self.queues):
                    duties.append((name, ("notice", peer)))
            if state.facts.needs or state.facts.has_seen_error:
                self.check_safety(state.facts)
        if not duties:
            self.check_waits(timers)
        if moves := duties + timers + choices:
            return moves
        for name, state in self.states.items():
            if state.facts.has_handles:
                return [(name, ("drop_the_rest",))]
        for name, state in self.states.items():
            if state.facts.leftovers:
                self.fail(f"leak: {state.facts.leftovers} in {name}")
        return []

    def after(self, move):
        (name, step), states, queues = move, dict(self.states), dict(self.queues)
        if step[0] == "die":
            del states[name]
            queues = {ends: queue for ends, queue in queues.items() if ends[1] != name}
            return World(self.plans, states, queues, (*self.dead, name), (move, self.past))
        if step[0] == "notice":
            queues.pop((step[1], name), None)
        elif step[0] == "receive" and (rest := queues.pop((step[1], name))[1:]):
            queues[step[1], name] = rest
        try:
            states[name], sent = states[name].after(step)
        except Exception as error:
            error.add_note(tell((move, self.past)))
            raise
        for peer, data in sent:
            if peer in states:
                queues[name, peer] = (*queues.get((name, peer), ()), data)
        return World(self.plans, states, queues, self.dead, (move, self.past))

    def check_safety(self, facts):
        if facts.has_seen_error and not (self.dead or any(p.fate for p in self.plans.values())):
            self.fail("needless error")
        for name, source, (home, number), is_nested in facts.needs:
            owner = self.states.get(self.plans[name].owner)
            if owner and home in self.states and number in self.states[home].facts.freed:
                # The `FREED` error tells users of two cases: a call was cancelled as it returned,
                # or a producer died while passing on a ref that no loan was keeping.
                is_excused = name in owner.facts.cancelled or source in owner.facts.cancelled
                if is_nested:
                    is_unkept = is_excused or (home, number) not in owner.facts.secured
                    is_excused = is_unkept and self.plans[source].actor in self.dead
                if not is_excused:
                    self.fail(f"early free: {name} may still read {home}'s object {number}")

    def check_waits(self, timers):
        """With no duty left."""
        facts = [state.facts for state in self.states.values()]
        if waiting := [name for each in facts for name in each.jobs]:
            if not timers:
                self.fail(f"hang: {waiting}")
            if not self.dead and not any(each.has_timed_out for each in facts):
                self.fail(f"needless wait for a timer: {waiting}")

    def fail(self, fault):
        raise Violation(f"{fault}, after:\n{tell(self.past)}")


def tell(past):
    lines = []
    while past:
        (name, step), past = past
        words = (decode(word) if isinstance(word, bytes) else word for word in step)
        lines.append(f"  {name}: {' '.join(map(str, words))}")
    return "\n".join(reversed(lines))


def search(plans, kills):
    """Try every history. Return the names of the messages and tables that any of them used."""
    queue, seen, sent, used = deque([World.of(plans, lags=False)]), set(), set(), set()
    while queue:
        world = queue.popleft()  # so a fault is told by its shortest history
        moves = world.moves()
        if len(world.dead) < kills:
            moves += [(name, ("die",)) for name in world.states]
        for move in moves:
            after = world.after(move)
            if (key := (*after.states.values(), frozenset(after.queues.items()))) not in seen:
                seen.add(key)
                queue.append(after)
        sent.update(*world.queues.values())
        used.update(*(state.facts.leftovers for state in world.states.values()))
    return used | {type(decode(data)).__name__ for data in sent}


def wander(plans, seed):
    """Try one history, in which some links and kinds of step are far slower than others."""
    random, world = Random(seed), World.of(plans, lags=True)
    speeds = defaultdict(lambda: 30 ** random.random())
    victims = random.sample(list(world.states), seed % 3)
    while moves := world.moves():
        if victims and random.random() < 0.4 / len(plans) ** 2:
            move = victims.pop(), ("die",)
        else:
            (move,) = random.choices(moves, [speeds[name, step[:2]] for name, step in moves])
        world = world.after(move)
