"""The planner alone, with as many hosts as we like."""

import itertools
from collections import Counter
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

import actorlite as al
from actorlite._cluster.placement import packing
from actorlite._cluster.placement.planner import Claim, Planner
from actorlite._cluster.placement.resources import Need


def planner(*gpus, cpus=4):
    made = Planner()
    for host, count in enumerate(gpus):
        made.add_host(f"h{host}", cpus)
        made.set_gpus(f"h{host}", [al.Gpu(f"GPU-{host}-{n}", n, "", 0) for n in range(count)])
    return made


def submit(to, gpus, strategy="pack", cpus=0, **more):
    needs = [Need.of(cpus, float(amount)) for amount in gpus]
    to.submit(claim := Claim("It", needs, getattr(packing, strategy), **more))
    return claim


def places(claim):
    return [f"{s.pool.host}:{','.join(str(g.index) for g in s.gpus)}" for s in claim.shares]


@pytest.mark.parametrize("parts", [2, 3, 7, 10, 49, 100])
def test_equal_shares_fill_one_gpu_exactly_before_the_next(parts):
    host = planner(2)
    found = [places(submit(host, [1 / parts], "actors"))[0] for _ in range(2 * parts)]
    assert found == ["h0:0"] * parts + ["h0:1"] * parts
    assert submit(host, [1 / parts], "actors") in host.waiting


@given(st.integers(1, 98), st.integers(1, 98))
def test_decimal_shares_add_up_exactly_inside_a_bundle(a, b):
    host, total = planner(1), min(a + b, 100)
    bundle = [submit(host, [total / 100]).shares[0].as_pool()]
    for amount in (a, total - a):
        assert submit(host, [amount / 100], "actors", bundles=bundle).shares
    assert bundle[0].free == [0]


@pytest.mark.parametrize(
    ("strategy", "gpus", "expected"),
    [
        ("pack", [1, 2], ["h1:0", "h1:1,2"]),
        ("pack", [1] * 5, ["h1:0", "h1:1", "h1:2", "h1:3", "h0:0"]),
        ("strict_pack", [1, 1], ["h0:0", "h0:1"]),
        ("spread", [1] * 5, ["h0:0", "h1:0", "h2:0", "h0:1", "h1:1"]),
        ("strict_spread", [1, 1, 1], ["h0:0", "h1:0", "h2:0"]),
        ("strict_spread", [1, 1, 2], ["h2:0", "h1:0", "h0:0,1"]),
        (
            "strict_pack",
            [0.4, 0.4, 0.3, 0.3, 0.3, 0.3],
            ["h0:0", "h0:1", *["h0:0"] * 2, *["h0:1"] * 2],
        ),
        ("actors", [0.5] * 3, ["h1:0", "h1:1", "h1:2"]),
        ("actors", [0] * 6, ["h0:", "h0:", "h1:", "h1:", "h2:", "h2:"]),
    ],
)
def test_each_strategy(strategy, gpus, expected):
    assert places(submit(planner(2, 4, 1), gpus, strategy)) == expected


def test_ranks_share_a_gpu_only_when_there_are_too_few_and_two_groups_line_up():
    host = planner(2)
    assert places(submit(host, [0.25] * 3, "actors")) == ["h0:0", "h0:1", "h0:0"]
    host = planner(4)
    first, second = (places(submit(host, [0.5] * 2, "actors")) for _ in range(2))
    assert first == second == ["h0:0", "h0:1"]


@pytest.mark.parametrize(
    ("strategy", "gpus", "cpus", "text"),
    [
        ("pack", [4, 4], 0, "asks for gpus=8, and the cluster has 7."),
        ("pack", [0] * 4, 4, "asks for cpus=16, and the cluster has 12."),
        ("spread", [5], 0, "gpus=5 on one host, and no host has that"),
        ("strict_pack", [1] * 5, 0, "in 5 parts with strategy 'strict_pack'"),
        ("strict_spread", [1] * 4, 0, "4 hosts with 'strict_spread', and there are 3"),
    ],
)
def test_what_can_never_fit_is_refused_with_what_is_short(strategy, gpus, cpus, text):
    hosts = planner(2, 4, 1)
    assert text in submit(hosts, gpus, strategy, cpus).refusal
    assert not hosts.waiting and len(submit(hosts, [1] * 7).shares) == 7


def test_a_large_claim_is_not_starved_and_holds_back_only_what_it_wants():
    hosts = planner(2, 1)
    holder = submit(hosts, [1], host="h0")
    large, elsewhere, small = submit(hosts, [2]), submit(hosts, [1]), submit(hosts, [1])
    assert places(elsewhere) == ["h1:0"] and hosts.waiting == [large, small]
    assert submit(hosts, [0], cpus=1).shares
    assert "behind It" in hosts.describe_wait(small)
    assert hosts.release(holder.shares) == [large]
    assert hosts.release(large.shares) == [small]


def test_withdrawing_a_claim_lets_those_behind_it_through():
    hosts = planner(2)
    submit(hosts, [1])
    large, small = submit(hosts, [2]), submit(hosts, [1])
    assert hosts.withdraw(large) == [small]


def test_a_child_that_needs_what_its_parent_holds_is_refused():
    hosts = planner(1)
    parent = submit(hosts, [0.5])
    assert "actors above it" in submit(hosts, [1], permanent=parent.shares).refusal


AMOUNTS = st.sampled_from(
    [0, Fraction(1, 10), Fraction(1, 3), Fraction(2, 5), Fraction(4, 5), 1, 2]
)


@settings(max_examples=300)
@given(
    st.lists(st.integers(0, 2), min_size=1, max_size=3),
    st.lists(AMOUNTS.filter(lambda amount: 0 < amount <= 1), min_size=1, max_size=5),
    st.sampled_from(list(packing.BY_NAME)),
)
def test_a_claim_is_refused_only_if_no_arrangement_exists(sizes, gpus, strategy):
    def works(choice):
        use = Counter()
        for gpu, amount in zip(choice, gpus, strict=True):
            use[gpu] += amount
        hosts = {"strict_pack": 1, "strict_spread": len(gpus)}.get(strategy)
        return max(use.values()) <= 1 and hosts in (None, len({host for host, _ in choice}))

    every_gpu = [(host, n) for host, size in enumerate(sizes) for n in range(size)]
    possible = any(map(works, itertools.product(every_gpu, repeat=len(gpus))))
    assert (submit(planner(*sizes), gpus, strategy).refusal is None) == possible


class Histories(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.planner, self.claims = planner(2, 4, 0, 1), {}

    def held(self):
        return [claim for claim in self.claims if claim.shares]

    @rule(
        gpus=st.lists(AMOUNTS, min_size=1, max_size=4),
        cpus=st.sampled_from([0, Fraction(1, 3), 1, 3]),
        strategy=st.sampled_from([*packing.BY_NAME, "actors"]),
    )
    def ask(self, gpus, cpus, strategy):
        gpus = [gpus[0]] * len(gpus) if strategy == "actors" else gpus
        claim = submit(self.planner, gpus, strategy, float(cpus))
        self.claims[claim] = gpus, cpus
        assert [bool(claim.shares), bool(claim.refusal), claim in self.planner.waiting].count(
            True
        ) == 1

    @precondition(held)
    @rule(data=st.data())
    def die(self, data):
        claim = data.draw(st.sampled_from(self.held()))
        del self.claims[claim]
        self.planner.release(claim.shares)

    @precondition(lambda self: self.planner.waiting)
    @rule(data=st.data())
    def give_up(self, data):
        self.planner.withdraw(data.draw(st.sampled_from(self.planner.waiting)))

    @precondition(lambda self: len(self.planner.hosts) > 2)
    @rule(data=st.data())
    def lose_a_host(self, data):
        self.planner.remove_host(data.draw(st.sampled_from(list(self.planner.hosts))))

    @invariant()
    def nothing_is_over_committed_and_strategies_hold(self):
        use = Counter()
        for claim in self.held():
            gpus, cpus = self.claims[claim]
            for share, amount in zip(claim.shares, gpus, strict=True):
                assert len(share.gpus) == (amount if amount >= 1 else bool(amount))
                for gpu in share.gpus:
                    use[gpu] += min(amount, 1)
                use[share.pool.host] += Fraction(cpus, 4)
            hosts = len({share.pool.host for share in claim.shares})
            required = {packing.strict_pack: 1, packing.strict_spread: len(gpus)}
            assert hosts == required.get(claim.strategy, hosts)
        assert max(use.values(), default=0) <= 1

    def teardown(self):
        """Every waiter is served in the end, and then everything is free."""
        while held := self.held():
            del self.claims[held[0]]
            self.planner.release(held[0].shares)
        assert not self.planner.waiting
        for pool in self.planner.hosts.values():
            assert vars(pool) == {**vars(pool.emptied()), "root": pool}


TestHistories = Histories.TestCase
TestHistories.settings = settings(max_examples=150, stateful_step_count=30)


def test_a_child_passes_a_claim_that_waits_for_its_parent_to_end():
    hosts = planner(2)
    parent = submit(hosts, [1])
    assert submit(hosts, [2]) in hosts.waiting
    assert submit(hosts, [1], permanent=parent.shares).shares


def test_a_host_that_rejoins_does_not_bring_its_old_bundles_back():
    hosts = planner(1)
    bundles = [submit(hosts, [1]).shares[0].as_pool()]
    gpus = hosts.hosts["h0"].gpus
    hosts.remove_host("h0"), hosts.add_host("h0", 4), hosts.set_gpus("h0", gpus)
    assert "its host has left" in submit(hosts, [1], "actors", bundles=bundles).refusal
