"""Values never change, whatever is produced, read, written, dropped, forked, trimmed or killed."""

import pytest
from hypothesis import Phase, settings
from hypothesis.errors import Flaky
from hypothesis.stateful import run_state_machine_as_test
from value_model import machine


def run(kind):
    limits = settings(max_examples=30, stateful_step_count=30, phases=[Phase.generate])
    run_state_machine_as_test(kind, settings=settings(limits, report_multiple_bugs=False))


def test_every_live_tensor_holds_what_the_model_says():
    with machine() as kind:
        run(kind)


def reuse_what_readers_hold():
    from actorlite_transports.memory.host import SharedSlab

    SharedSlab.held = lambda *_: []


def unlock_what_a_child_holds():
    from actorlite._core import forks

    forks.since = lambda _: False


def keep_written_pages():
    from actorlite_transports.memory.host import Mapping

    Mapping.discard = lambda *_: None


def hand_over_what_has_an_alias():
    from actorlite._data import empty

    empty.hand_over = lambda store, buffers, drop: (empty.blocks_of(store, buffers), [])


@pytest.mark.parametrize(
    "fault",
    [
        reuse_what_readers_hold,
        unlock_what_a_child_holds,
        keep_written_pages,
        hand_over_what_has_an_alias,
    ],
)
def test_the_model_catches_a_deliberate_fault(fault):
    # A fault depends on what earlier runs have left, so Hypothesis may not see it a second time.
    with machine(fault) as kind, pytest.raises((AssertionError, Flaky)):
        run(kind)
    assert kind.has_differed
