"""An actor's state machine, with no process."""

import math

from hypothesis import given, settings
from hypothesis import strategies as st

from actorlite._cluster.control.actor_state import LONGEST_PAUSE, ActorState, Phase
from actorlite._rpc.messages import Cause

CRASH = Cause("exited with code 3", exit_code=3)


def live_once(actor, lifetime=1, ready=True):
    """Take it from its launch to its reaping, and return the pause before the next launch."""
    actor.launched()
    if ready:
        actor.ready()
    actor.exited("Worker", CRASH, lifetime)
    return actor.reaped()


@settings(max_examples=1000)
@given(st.randoms(use_true_random=True), st.sampled_from([0, 1, 3, math.inf]))
def test_an_actor_is_restarted_only_if_it_was_ready_and_nobody_has_stopped_it(random, most):
    actor, launches, was_ready, reasons = ActorState("Worker", most), 0, False, []
    while actor.phase is not Phase.GONE:
        if random.random() < 0.05:
            reasons.append(f"was stopped by {len(reasons)}")
            actor.stop(reasons[-1])
        ending, phase = actor.is_ending, actor.phase
        if phase is Phase.LAUNCHING and random.random() < 0.1:
            actor.no_process(OSError("no room"))
        elif phase is Phase.LAUNCHING:
            launches += 1
            assert actor.launched() == bool(reasons)
        elif phase is Phase.STARTING and random.random() < 0.7:
            actor.ready()
            was_ready = True
        elif actor.has_process and random.random() < 0.2:
            assert actor.fault(Cause("is cut off")) == (not reasons)
        elif actor.has_process:
            actor.exited("Worker", CRASH, random.choice([1, 100]))
        elif phase is Phase.REAPING:
            actor.reaped()
        elif actor.waited():
            assert was_ready and not reasons and not ending
        assert actor.is_ending or not ending
        assert actor.has_process or not actor.takes_calls
        assert actor.stop_reason == next(iter(reasons), None)
    assert launches - 1 <= actor.restarts <= most


def test_the_pause_doubles_while_crashes_come_quickly_and_ends_after_a_long_life():
    actor, pauses = ActorState("Worker", math.inf), []
    for lifetime in [1] * 10 + [60, 1]:
        pauses.append(live_once(actor, lifetime))
        assert actor.waited()
    assert pauses == [0, 0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, LONGEST_PAUSE, LONGEST_PAUSE, 0, 0.1]


def test_an_actor_whose_first_init_fails_is_gone():
    actor = ActorState("Worker", 5)
    assert live_once(actor, ready=False) is None and actor.phase is Phase.GONE


def test_callers_wait_for_the_init_of_a_restarted_actor():
    actor = ActorState("Worker", 1)
    live_once(actor)
    actor.waited()
    actor.launched()
    assert not actor.takes_calls
    actor.ready()
    assert actor.takes_calls


def test_a_stop_between_two_processes_is_the_cause_of_its_end():
    actor = ActorState("Worker", 1)
    live_once(actor)
    actor.stop("was killed")
    assert not actor.waited()
    assert actor.cause.event == "Worker was killed while it was being restarted"
