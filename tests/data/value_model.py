"""A state machine over real processes, in which every live tensor must hold what a model says.

Each tensor is one number throughout, apart from the elements that its holder has written. So the
model of one is that number, and a dict of those elements.
"""

import contextlib
import itertools
import os
import pickle
import warnings

import numpy as np
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

import actorlite as al

SIZES = st.sampled_from([70_001, 150_000, 20_000])  # float32: mapped at two sizes, and copied
ACTORS = st.integers(0, 2)
ANY = st.integers(0, 50)


def summary(array):
    """Return a tensor as its model would be. Its second element is never written."""
    array = np.asarray(array)
    return float(array[1]), {int(n): float(array[n]) for n in np.flatnonzero(array != array[1])[:9]}


class Holder:
    """Makes tensors and keeps them. A child that it forks keeps what it had then."""

    def __init__(self, fault=None):
        self.kept, self.children = {}, []
        if fault is not None:
            fault()

    def make(self, fills, size, how, alias):
        arrays = [np.empty(size, "f4") if how == "plain" else al.empty(size, "f4") for _ in fills]
        for array, fill in zip(arrays, fills, strict=True):
            array[:] = fill
        if alias is not None:
            self.kept[alias] = arrays[0][:]
        return al.put(arrays) if how == "put" else arrays

    def revoke(self, ref):
        al.revoke(ref, 20).result()

    def keep(self, names, value):
        self.kept.update(zip(names, value if isinstance(value, list) else [value], strict=True))

    def write(self, name, position, number):
        self.kept[name][position] = number

    def drop(self, name):
        del self.kept[name]

    def fork(self):
        (questions, ask), (answers, answer) = os.pipe(), os.pipe()
        with warnings.catch_warnings(action="ignore"):
            pid = os.fork()
        if not pid:
            while os.read(questions, 1) == b"?":
                os.write(answer, pickle.dumps(self.look(children=False)))
            os._exit(0)
        os.close(questions), os.close(answer)
        self.children.append((pid, ask, answers))

    def end_child(self):
        pid, ask, answers = self.children.pop(0)
        os.write(ask, b".")
        os.waitpid(pid, 0), os.close(ask), os.close(answers)

    def look(self, children=True):
        mine = {name: summary(array) for name, array in self.kept.items()}
        if not children:
            return mine
        for _, ask, _ in self.children:
            os.write(ask, b"?")
        return [mine, *(pickle.loads(os.read(answers, 1 << 16)) for _, _, answers in self.children)]

    def clear(self):
        self.kept.clear()
        while self.children:
            self.end_child()


class Values(RuleBasedStateMachine):
    """The actors outlive each run, so that a later one meets the memory that earlier ones left."""

    actors = None
    fault = None
    has_differed = has_killed = False
    numbers = itertools.count(1)

    def __init__(self):
        super().__init__()
        self.refs = []  # (ref, producer, fills, is a put)
        self.models = [[{}] for _ in self.actors]  # for each actor: its own, and each child's

    @classmethod
    def spawn(cls):
        return al.spawn(Holder, cls.fault).result()

    def check(self):
        found = [ref.result(30) for ref in [actor.look() for actor in self.actors]]
        type(self).has_differed |= found != self.models
        assert found == self.models

    def teardown(self):
        self.refs.clear()
        for actor in self.actors:
            actor.clear().result(30)

    @initialize()
    def give_each_actor_a_tensor(self):
        for at in range(len(self.actors)):
            self.produce(at, 1, 70_001, "plain", False, reader=at - 1, keeps_ref=False)

    @rule(
        at=ACTORS,
        count=st.integers(1, 3),
        size=SIZES,
        how=st.sampled_from(["empty", "plain", "put"]),
        keeps_alias=st.booleans(),
        reader=ACTORS,
        keeps_ref=st.booleans(),
    )
    def produce(self, at, count, size, how, keeps_alias, reader, keeps_ref):
        fills = [next(self.numbers) for _ in range(count)]
        alias = next(self.numbers) if keeps_alias else None
        ref = self.actors[at].make(fills, size, how, alias)
        self.refs.append((ref.result(30) if how == "put" else ref, at, fills, how == "put"))
        if keeps_alias:
            self.models[at][0][alias] = fills[0], {}
        self.read(len(self.refs) - 1, reader, None)
        self.write(at, -1, 0)
        if not keeps_ref:
            del self.refs[-1], ref
        self.settle(at)

    @precondition(lambda self: self.refs)
    @rule(which=ANY, at=ACTORS, item=st.none() | ANY)
    def read(self, which, at, item):
        ref, _, fills, _ = self.refs[which % len(self.refs)]
        if item is not None:
            ref, fills = ref[item % len(fills)], [fills[item % len(fills)]]
        names = [next(self.numbers) for _ in fills]
        self.actors[at].keep(names, ref).result(30)
        self.models[at][0] |= {name: (fill, {}) for name, fill in zip(names, fills, strict=True)}
        self.check()

    @rule(at=ACTORS, which=ANY, position=st.sampled_from([0, 1024, 19_999]))
    def write(self, at, which, position):
        if model := self.models[at][0]:
            name, number = list(model)[which % len(model)], -next(self.numbers)
            self.actors[at].write(name, position, number).result(30)
            model[name] = model[name][0], {**model[name][1], position: number}
            self.check()

    @rule(at=ACTORS, step=st.integers(1, 3), then_churn=st.booleans())
    def drop(self, at, step, then_churn):
        for name in list(model := self.models[at][0])[::step]:
            del model[name]
            self.actors[at].drop(name).result(30)
        if then_churn:
            al.trim(self.actors[at]).result(30)
            made = [actor.make([0], 70_001, "plain", None) for actor in self.actors * 4]
            al.wait(made, count=len(made)).result(30)
        self.check()

    @precondition(lambda self: self.refs)
    @rule(which=ANY)
    def drop_or_revoke(self, which):
        ref, at, _, is_put = self.refs.pop(which % len(self.refs))
        if is_put:
            self.actors[at].revoke(al.by_ref(ref)).result(30)
        del ref
        self.settle(at)

    @rule(at=ACTORS, then_drop=st.booleans())
    def fork(self, at, then_drop):
        if len(self.models[at]) > 1:
            self.actors[at].end_child().result(30)
            del self.models[at][1]
        self.actors[at].fork().result(30)
        self.models[at].append(dict(self.models[at][0]))
        if then_drop:
            self.drop(at, step=1, then_churn=True)
        self.check()

    @rule(at=ACTORS)
    def trim(self, at):
        al.trim(self.actors[at]).result(30)
        self.check()

    @precondition(lambda self: any(models[0] for models in self.models))
    @rule(at=ACTORS)
    def kill(self, at):
        if not self.has_killed:  # once a run, as it is by far the slowest step
            self.has_killed = True
            al.kill(self.actors[at]).result(30)
            self.refs = [entry for entry in self.refs if entry[1] != at]
            self.actors[at], self.models[at] = self.spawn(), [{}]
            for actor in self.actors:
                al.trim(actor).result(30)
            self.check()

    def settle(self, at):
        """Let the producer hear of dropped refs, so that its next tensors can take their memory."""
        al.stats(self.actors[at]).result(30)
        self.check()


@contextlib.contextmanager
def machine(fault=None):
    kind = type("Values", (Values,), {"fault": fault})
    with al.start():
        kind.actors = [kind.spawn() for _ in range(3)]
        yield kind
