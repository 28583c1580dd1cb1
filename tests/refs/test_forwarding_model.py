"""The very classes that forward values in the runtime, with kills at every point."""

import gc

import pytest
from forwarding_model import Plan, search, wander


@pytest.fixture(autouse=True)
def only_reference_counting_drops_refs():
    """A collection would hide a ref that a cycle keeps, and would make a history unrepeatable."""
    gc.disable()
    yield
    gc.enable()


def make(**how):
    return Plan("make", "producer", **how)


def use(actor="consumer", **how):
    return Plan("use", actor, ("make",), **how)


SMALL = {
    "it is its own consumer": [make(stored=True), use("producer")],
    "the producer raises": [make(fate="raises"), use()],
    "the producer refuses the call": [make(fate="refused"), use()],
    "the producer's call is cancelled": [make(stored=True, fate="cancelled"), use()],
    "the producer forgets the value": [make(stored=True, evicted=True), use()],
    "the consumer refuses the call": [make(stored=True), use(fate="refused")],
    "the consumer's call is cancelled": [make(stored=True), use(fate="cancelled")],
}

LARGE = {
    **SMALL,
    "the value has a third process's ref": [make(stored=True, nests="third"), use()],
    "the value has its owner's ref": [make(nests="owner"), use()],
    "the value has its producer's ref": [make(stored=True, nests="producer"), use()],
    "the value has its consumer's ref": [make(nests="consumer"), use()],
    "a ref is nested for its own producer": [make(nests="third"), use("producer")],
    "both calls are cancelled": [
        make(stored=True, nests="third", fate="cancelled"),
        use(fate="cancelled"),
    ],
    "there are several consumers": [
        make(stored=True, nests="third"),
        use(),
        Plan("use too", "other", ("make",), fate="cancelled"),
        Plan("use at home", "owner", ("make",)),
    ],
    "one consumer takes a ref several times": [
        make(stored=True, evicted=True),
        Plan("use twice", "consumer", ("make", "make")),
        use(),
    ],
    "one call takes several refs": [
        make(stored=True),
        Plan("make more", "producer", stored=True),
        Plan("make too", "other", nests="third", fate="cancelled"),
        Plan("use", "consumer", ("make more", "make too", "make")),
    ],
    "calls form a chain": [
        make(stored=True),
        use(stored=True, nests="third"),
        Plan("use again", "producer", ("use", "make")),
    ],
    "two owners use the same numbers": [
        make(stored=True),
        use(),
        Plan("make too", "producer", owner="other", stored=True),
        Plan("use too", "consumer", ("make too",), owner="other"),
    ],
}


def test_no_history_of_a_stored_value_frees_early_or_hangs_or_leaks_whoever_dies():
    used = search([make(stored=True), use()], kills=2)
    assert used >= {"Forward", "Forwarded", "Handover", "Fetch", "Release", "loans", "early"}


def test_no_history_of_a_nested_ref_frees_early_or_hangs_or_leaks_whoever_dies():
    used = search([make(nests="third"), use()], kills=1)
    assert used >= {"Forwarded", "Unforwarded", "Register", "Acknowledge", "pins", "early"}


@pytest.mark.parametrize("case", SMALL)
def test_no_history_of_one_loan_goes_wrong_when(case):
    kills = 0 if "cancelled" in case else 1  # both together take too long, except at random
    assert search(SMALL[case], kills) >= {"Forward", "Handover"}


@pytest.mark.parametrize("case", LARGE)
def test_random_histories_with_lagging_threads_and_kills_end_well_when(case):
    for seed in range(60):
        wander(LARGE[case], seed)
