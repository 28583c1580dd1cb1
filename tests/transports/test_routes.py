"""The choice of route, for machines that the tests do not have too."""

import pytest

from actorlite._data.destinations import Devices
from actorlite_transports.errors import Unavailable
from actorlite_transports.interface import Pair, Place
from actorlite_transports.memory.layout import Layout
from actorlite_transports.registry import OPTIONAL as ROUTES
from actorlite_transports.registry import choose


def pair(source, mappable, target, host, theirs=False, ours=False):
    return Pair(Place("here", ours), Place(host, theirs), False, source, target, mappable, False)


@pytest.mark.parametrize(
    ("source", "mappable", "target", "host", "allowed", "expected"),
    [
        (None, True, None, "here", ROUTES, ("shm", None, False)),
        (None, False, None, "here", ROUTES, ("shm", None, True)),
        (None, True, "A", "here", ROUTES, ("shm", None, False)),
        ("A", True, "A", "here", ROUTES, ("cuda_ipc", "A", False)),
        ("A", False, "A", "here", ROUTES, ("cuda_ipc", "A", True)),
        ("A", True, None, "here", ROUTES, ("shm", None, True)),
        ("A", True, "B", "here", ROUTES, ("cuda_ipc", "B", False)),
        ("A", True, "B", "here", ("nixl", "shm"), ("nixl", "B", False)),
        ("A", False, "B", "here", ROUTES, ("cuda_ipc", "B", True)),
        ("A", True, "B", "here", ("shm", "tcp"), ("shm", None, True)),
        (None, True, None, "there", ROUTES, ("tcp", None, False)),
        (None, True, None, "there", ("shm", "nixl"), ("nixl", None, False)),
        (None, True, None, "here/container", ROUTES, ("tcp", None, False)),
        ("A", True, "A", "here/container", ROUTES, ("cuda_ipc", "A", False)),
        ("A", True, "B", "here/container", ROUTES, ("cuda_ipc", "B", False)),
        ("A", True, "B", "there", ("cuda_ipc", "shm", "tcp"), ("tcp", None, True)),
    ],
)
def test_the_best_allowed_route_is_chosen(source, mappable, target, host, allowed, expected):
    assert choose(pair(source, mappable, target, host), allowed) == expected


@pytest.mark.parametrize(("theirs", "ours"), [(True, True), (True, False), (False, True)])
def test_between_hosts_nixl_comes_first_only_if_both_have_rdma(theirs, ours):
    route = choose(pair("A", True, "B", "there", theirs, ours), ROUTES).name
    assert route == ("nixl" if theirs and ours else "tcp")


def test_with_no_route_each_refusal_is_given():
    with pytest.raises(Unavailable, match=r"cuda_ipc needs both .*; shm needs both"):
        choose(pair(None, True, None, "there"), ("cuda_ipc", "shm"))


@pytest.mark.parametrize(
    ("origin", "own", "device", "expected"),
    [
        ("B", ("A", "B"), None, "B"),
        ("C", ("A", "B"), None, "A"),
        ("C", (), None, None),
        (None, ("A",), None, None),
        (None, ("A",), "A", "A"),
        ("A", ("A",), "cpu", None),
    ],
)
def test_where_a_tensor_arrives(origin, own, device, expected):
    layout = Layout("torch", "float32", (1,), (1,), 4, origin)
    assert Devices(own, device).gpu_for(layout, False) == expected
