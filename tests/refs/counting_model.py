"""RefCounters joined by simulated links, with an oracle that knows who really has each ref."""

import pickle

from actorlite._refs.counting import Deliver, RefCounter, Send


class Violation(AssertionError):
    pass


class World:
    """Steps are tuples, such as ("send", "a", "b", refs), and `do` applies one."""

    def __init__(self, names, counter=RefCounter):
        self.names = names
        self.counters = {name: counter(name) for name in names}  # the living only
        self.queues = {(a, b): [] for a in names for b in names}  # a cut link has none
        self.handles = {name: [] for name in names}  # what the user's code holds
        self.undelivered = {}  # letter: (sender, receiver, refs), from sending until delivery
        self.created, self.freed = [], []
        self.letters = 0

    def copy(self):
        return pickle.loads(pickle.dumps(self))

    def key(self):
        def entry(e):
            arrivals = [(a.sender, a.handoff, a.message, a.missing) for a in e.arrivals or ()]
            return e.handles, e.holds, e.holders and sorted(e.holders.items()), arrivals

        counters = [
            (name, [entry(e) for e in c.entries.values()], sorted(c.pins.items()))
            for name, c in self.counters.items()
        ]
        return repr(
            (counters, self.queues, self.handles, self.undelivered, self.freed, self.letters)
        )

    def do(self, step):
        getattr(self, step[0])(*step[1:])

    def duties(self):
        """The steps that happen sooner or later by themselves."""
        for (sender, receiver), queue in self.queues.items():
            if receiver in self.counters:
                if queue:
                    yield "carry", sender, receiver
                if sender not in self.counters:
                    yield "notice", sender, receiver  # and the rest of the queue is cut off

    def drops(self):
        return [
            ("drop", name, ref) for name, refs in self.handles.items() for ref in sorted({*refs})
        ]

    def create(self, name):
        ref = (name, len(self.created))
        self.created.append(ref)
        self.counters[name].create(ref)
        self.handles[name].append(ref)

    def send(self, sender, receiver, refs):
        handoff = self.counters[sender].send(receiver, refs)
        self.letters += 1
        if receiver in self.counters:
            self.undelivered[self.letters] = (sender, receiver, refs)
            self.queues[sender, receiver].append((self.letters, refs, handoff))

    def drop(self, name, ref):
        self.handles[name].remove(ref)
        self.act(name, self.counters[name].drop(ref))

    def carry(self, sender, receiver):
        message, counter = self.queues[sender, receiver].pop(0), self.counters[receiver]
        if isinstance(message, tuple):
            letter, refs, handoff = message
            self.act(receiver, counter.receive(sender, refs, handoff, letter))
        else:
            self.act(receiver, counter.handle(sender, message))

    def kill(self, name):
        del self.counters[name]
        self.handles[name] = []
        for other in self.names:
            self.queues.pop((other, name), None)
        self.undelivered = {n: sent for n, sent in self.undelivered.items() if sent[1] != name}

    def notice(self, dead, name):
        for message in self.queues.pop((dead, name)):
            if isinstance(message, tuple):
                del self.undelivered[message[0]]
        self.act(name, self.counters[name].lose(dead))

    def act(self, name, actions):
        for action in actions:
            if isinstance(action, Send):
                self.queues.get((name, action.peer), []).append(action.message)
            elif isinstance(action, Deliver):
                self.handles[name] += self.undelivered.pop(action.message)[2]
            elif action.free:
                self.check_free(action.ref)
                self.freed.append(action.ref)

    def check_free(self, ref):
        if ref in self.freed:
            raise Violation("double free")
        if any(ref in refs for refs in self.handles.values()):
            raise Violation("early free: a process holds it")
        if any(ref in refs and s in self.counters for s, _, refs in self.undelivered.values()):
            raise Violation("early free: a living process has sent it")

    def check_at_rest(self):
        """With no duty left."""
        if self.undelivered:
            raise Violation("hang")
        for ref in self.created:
            held = any(ref in refs for refs in self.handles.values())
            if ref[0] in self.counters and not held and ref not in self.freed:
                raise Violation("leak: an object")
        for name, counter in self.counters.items():
            if counter.pins or (not self.drops() and counter.entries):
                raise Violation(f"leak: bookkeeping in {name}")


def search(counter, sends, kills, to_self=False):
    """Every history of one ref among three processes. Returns how many states there are."""
    start = World("abc", counter)
    start.create("a")
    stack, seen = [start], {start.key()}
    while stack:
        world = stack.pop()
        steps = list(world.duties())
        if not steps:
            world.check_at_rest()
        steps += world.drops()
        if world.letters < sends:
            for _, sender, ref in world.drops():
                receivers = [name for name in world.names if to_self or name != sender]
                if not world.letters:
                    receivers.remove("c")  # b and c are still alike
                steps += [("send", sender, receiver, (ref,)) for receiver in receivers]
        if len(world.names) - len(world.counters) < kills:
            steps += [("kill", name) for name in world.counters]
        for step in steps:
            after = world.copy()
            after.do(step)
            if (key := after.key()) not in seen:
                seen.add(key)
                stack.append(after)
    return len(seen)
