"""The very class that the runtime uses, over simulated links."""

from random import Random

import pytest
from counting_model import Violation, World, search
from hypothesis import given, settings
from hypothesis import strategies as st

from actorlite._refs.counting import Deliver, RefCounter, Send
from actorlite._rpc.messages import Acknowledge, Release


class NoPin(RefCounter):
    def send(self, peer, refs):
        self._unpin(peer, super().send(peer, refs))
        return 0


class EarlyAcknowledge(RefCounter):
    def receive(self, peer, refs, handoff, message):
        early = [Send(peer, Acknowledge(handoff))] if handoff else []
        return early + super().receive(peer, refs, 0, message)


class NoCleanUpOnDeath(RefCounter):
    def lose(self, peer):
        return []


class NoWakingOnTheOwnersDeath(RefCounter):
    def lose(self, peer):
        return [action for action in super().lose(peer) if not isinstance(action, Deliver)]


class ListsHoldersWithoutCounting(RefCounter):
    def handle(self, peer, message):
        if isinstance(message, Release) and (entry := self.entries.get(message.ref)):
            message = Release(message.ref, entry.holders[peer])
        return super().handle(peer, message)


class FreesWhatComesBackLate(RefCounter):
    def receive(self, peer, refs, handoff, message):
        for ref in refs:
            if ref[0] == self.me and ref not in self.entries:
                self.create(ref)
                self.entries[ref].handles = 0
        return super().receive(peer, refs, handoff, message)


BROKEN = [
    (NoPin, "early free"),
    (EarlyAcknowledge, "early free"),
    (ListsHoldersWithoutCounting, "early free"),
    (NoCleanUpOnDeath, "leak|hang"),
    (NoWakingOnTheOwnersDeath, "hang"),
    (FreesWhatComesBackLate, "double free"),
]


@pytest.mark.parametrize(
    ("sends", "kills", "to_self"), [(4, 0, False), (3, 2, False), (3, 1, True)]
)
def test_no_small_history_frees_early_or_twice_or_hangs_or_leaks(sends, kills, to_self):
    assert search(RefCounter, sends, kills, to_self) > 1000


@pytest.mark.parametrize(("counter", "fault"), BROKEN)
def test_the_search_catches_a_broken_counter(counter, fault):
    with pytest.raises(Violation, match=fault):
        search(counter, sends=3, kills=1)


def live_a_long_history(counter, random):
    world = World("abcde", counter)
    for _ in range(300):
        living = list(world.counters)
        name = random.choice(living)
        roll = random.random()
        if roll < 0.05:
            world.create(name)
        elif roll < 0.06 and len(living) > 1:
            world.kill(name)
        elif roll < 0.25 and world.handles[name]:
            refs = random.choices(world.handles[name], k=random.randint(1, 3))
            world.send(name, random.choice(world.names), tuple(refs))
        elif steps := (world.drops() if roll < 0.6 else list(world.duties())):
            world.do(random.choice(steps))
    while steps := list(world.duties()) or world.drops():
        world.do(random.choice(steps))
        if not list(world.duties()):
            world.check_at_rest()
    return world


@settings(max_examples=500)
@given(st.randoms(use_true_random=True))
def test_long_histories_end_with_every_living_owners_object_freed_once(random):
    world = live_a_long_history(RefCounter, random)
    kept = {ref for ref in world.created if ref[0] in world.counters}
    assert kept <= set(world.freed)


@pytest.mark.parametrize(("counter", "fault"), BROKEN[:4])
def test_long_histories_catch_a_broken_counter(counter, fault):
    with pytest.raises(Violation, match=fault):
        for seed in range(10_000):
            live_a_long_history(counter, Random(seed))


def test_a_ref_from_its_owner_costs_one_message_in_all():
    owner, reader, ref = RefCounter("a"), RefCounter("b"), ("a", 1)
    owner.create(ref)
    assert owner.send("b", [ref]) == 0
    assert reader.receive("a", [ref], 0, "call") == [Deliver("call")]
    assert reader.drop(ref)[0] == Send("a", Release(ref, 1))
