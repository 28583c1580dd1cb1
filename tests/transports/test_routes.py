"""The choice of route, for machines that the tests do not have too."""

import pytest

from actorlite_transports.errors import Unavailable
from actorlite_transports.memory.layout import Layout
from actorlite_transports.memory.region import Region
from actorlite_transports.routes import ROUTES, ReaderCapabilities, choose, destination


def region(gpu, mappable):
    made = Region(0, 1, gpu)
    made.handle, made.pooled = (b"h" if mappable else None), False
    return made


@pytest.mark.parametrize(
    ("source", "mappable", "target", "host", "allowed", "expected"),
    [
        (None, True, None, "here", ROUTES, ("shm", None, False)),
        (None, False, None, "here", ROUTES, ("shm", None, True)),
        (None, True, "A", "here", ROUTES, ("shm", None, False)),
        ("A", True, "A", "here", ROUTES, ("cuda_ipc", "A", False)),
        ("A", False, "A", "here", ROUTES, ("cuda_ipc", "A", True)),
        ("A", True, None, "here", ROUTES, ("shm", None, True)),
        ("A", True, "B", "here", ROUTES, ("nixl", "B", False)),
        ("A", False, "B", "here", ROUTES, ("nixl", "B", True)),
        ("A", True, "B", "here", ("shm", "tcp"), ("shm", None, True)),
        (None, True, None, "there", ROUTES, ("tcp", None, False)),
        (None, True, None, "there", ("shm", "nixl"), ("nixl", None, False)),
        (None, True, None, "here/container", ROUTES, ("tcp", None, False)),
        ("A", True, "A", "here/container", ROUTES, ("cuda_ipc", "A", False)),
        ("A", True, "B", "here/container", ROUTES, ("nixl", "B", False)),
        ("A", True, "B", "there", ("cuda_ipc", "shm", "tcp"), ("tcp", None, True)),
    ],
)
def test_the_best_allowed_route_is_chosen(source, mappable, target, host, allowed, expected):
    capabilities = ReaderCapabilities("reader", host, (), allowed)
    assert choose(region(source, mappable), target, capabilities, "here", False) == expected


@pytest.mark.parametrize(("theirs", "ours"), [(True, True), (True, False), (False, True)])
def test_between_hosts_nixl_comes_first_only_if_both_have_rdma(theirs, ours):
    capabilities = ReaderCapabilities("reader", "there", (), ROUTES, rdma=theirs)
    route = choose(region("A", True), "B", capabilities, "here", False, ours).route
    assert route == ("nixl" if theirs and ours else "tcp")


def test_with_no_route_each_refusal_is_given():
    capabilities = ReaderCapabilities("reader", "there", (), ("cuda_ipc", "shm"))
    with pytest.raises(Unavailable, match=r"cuda_ipc needs both .*; shm needs both"):
        choose(region(None, True), None, capabilities, "here", False)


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
    assert (
        destination(layout, ReaderCapabilities("reader", "here", own, ROUTES, device), False)
        == expected
    )
