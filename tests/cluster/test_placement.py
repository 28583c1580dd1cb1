import collections
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

import actorlite as al
from actorlite._cluster.placement import Ledger


def ledger(gpus, cpus=4):
    made = Ledger(cpus)
    made.set_gpus([al.Gpu(f"GPU-{n}", n, "", 0) for n in range(gpus)])
    return made


@pytest.mark.parametrize("parts", [2, 3, 7, 10, 49, 100])
def test_equal_shares_fill_one_gpu_exactly_before_the_next(parts):
    host = ledger(2)
    indices = [host.take(0, 1 / parts).gpus[0].index for _ in range(2 * parts)]
    assert indices == [0] * parts + [1] * parts
    assert host.take(0, 1 / parts) is None


@given(st.lists(st.tuples(st.sampled_from(["0", "1/10", "1/3", "4/5", "1", "2"]), st.booleans())))
def test_nothing_is_over_committed_and_all_comes_back(requests):
    host, held = ledger(3), collections.deque()
    for amount, release_one in requests:
        if share := host.take(0.5, float(Fraction(amount))):
            held.append((share, min(Fraction(amount), 1)))
        use = collections.Counter()
        for share, fraction in held:
            use.update(dict.fromkeys(share.gpus, fraction))
        assert len(held) <= 8 and all(total <= 1 for total in use.values())
        if release_one and held:
            host.give_back(held.popleft()[0])
    for share, _ in held:
        host.give_back(share)
    assert len(host.take(4, 3).gpus) == 3
