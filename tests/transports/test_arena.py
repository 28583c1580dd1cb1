import concurrent.futures
import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from actorlite_transports.memory.allocator import FreeList
from actorlite_transports.memory.arena import SMALLEST_SLAB, Arena
from actorlite_transports.memory.host import PeerSlab, PrivateSlab, SharedSlab
from actorlite_transports.memory.region import window


@given(st.lists(st.tuples(st.integers(1, 40), st.none() | st.integers(0))))
def test_blocks_never_overlap_and_a_request_fails_only_if_no_hole_fits(steps):
    holes, taken = FreeList(100), []
    for size, release in steps:
        offset = holes.take(size)
        if offset is not None:
            taken.append((offset, size))
        edges = [(0, 0), *sorted(taken), (100, 0)]
        gaps = [b[0] - (a[0] + a[1]) for a, b in itertools.pairwise(edges)]
        assert min(gaps) >= 0 and (offset is not None or max(gaps) < size)
        assert holes.used == sum(size for _, size in taken)
        if release is not None and taken:
            holes.give(*taken.pop(release % len(taken)))
    for block in taken:
        holes.give(*block)
    assert holes.take(100) == 0


def test_a_dropped_block_is_reused_and_only_empty_slabs_retire():
    arena = Arena(PrivateSlab)
    address = arena.allocate(1000).address
    block = arena.allocate(1000)
    assert block.address == address and arena.retire(0) == []
    del block
    assert arena.retire(60) == []
    assert [region.size for region in arena.retire(0)] == [SMALLEST_SLAB]
    assert arena.reserved == 0


def test_many_threads_get_blocks_of_their_own():
    arena = Arena(SharedSlab)

    def churn(seed):
        choose = random.Random(seed).randint
        for _ in range(200):
            size = choose(1, 300_000)
            block = arena.allocate(size)
            window(block.address, size)[:] = bytes([seed]) * size
            assert block.address % 256 == 0
            assert window(block.address, size) == bytes([seed]) * size
            arena.retire(0)

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(churn, range(8)))


def test_a_slab_too_large_for_the_host_is_a_memory_error():
    with pytest.raises(MemoryError, match="refused"):
        Arena(PrivateSlab).allocate(1 << 60)


def test_a_handle_does_not_map_whatever_has_taken_its_descriptor():
    slab = SharedSlab(4096)
    window(slab.address, 2)[:] = b"hi"
    handle, mapped = slab.handle, PeerSlab(slab.handle, 4096)
    del slab
    assert window(mapped.address, 2) == b"hi"
    successor = SharedSlab(4096)
    assert successor.handle[:8] == handle[:8]
    with pytest.raises(FileNotFoundError):
        PeerSlab(handle, 4096)
