"""Decides where a driver listens, and which address it gives out."""

import os
import socket
from typing import NamedTuple

import msgspec

from actorlite._cluster import joining, secret
from actorlite._core import forks
from actorlite._rpc import addresses, connections

HANDED_DOWN = "ACTORLITE_RUN"  # from `actorlite run` to its script


class Endpoint(NamedTuple):
    listener: socket.socket
    address: tuple[str, int]  # numeric; this host's actors listen on it too
    secret: bytes
    interface: str | None  # the address of one that the user has chosen
    hosts: int
    join_timeout: float | None = None  # that `actorlite run` was given


def open_endpoint(
    listen: tuple[str, int] | None, hosts: int | None, interface: str | None
) -> Endpoint:
    if listen is None and (endpoint := _from_launcher(hosts)):
        return endpoint
    if listen is None:
        if (hosts or 1) > 1 or interface is not None:
            raise ValueError(
                "hosts= and interface= need listen=, such as listen='0.0.0.0:7000', or a launcher "
                "and `actorlite run`."
            )
        key, listener = secret.given() or os.urandom(32), connections.listen()
        return Endpoint(listener, listener.getsockname(), key, None, 1)
    chosen, (host, port) = joining.chosen_interface(interface), listen
    key = secret.given() or secret.make_at_home()
    try:
        bound = _to_bind(host)
        if chosen is not None and bound not in ("", chosen):
            raise ValueError(f"listen= is on {bound}, and the chosen interface has {chosen}.")
        listener = connections.listen(bound, port)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise OSError(
            f"Cannot listen on {addresses.join(host, port)}: {reason}. Give an address of this "
            "host, or 0.0.0.0, and a port that is free."
        ) from None
    address = (chosen or bound or addresses.likeliest(), listener.getsockname()[1])
    return Endpoint(listener, address, key, chosen, hosts or 1)


def hand_down(endpoint: Endpoint, fd: int, timeout: float) -> dict[str, str]:
    """Return the environment in which a child's plain `al.start()` uses this endpoint."""
    fields = os.getpid(), fd, *endpoint.address, endpoint.interface, endpoint.hosts, timeout
    return {HANDED_DOWN: msgspec.json.encode(fields).decode()}


def is_handed_down() -> bool:
    """Return whether `actorlite run` started this process. A subprocess has the variable too."""
    fields = os.environ.get(HANDED_DOWN)
    return fields is not None and bool(msgspec.json.decode(fields)[0] == os.getppid())


def _from_launcher(hosts: int | None) -> Endpoint | None:
    if not is_handed_down():
        return None
    _, fd, host, port, interface, size, timeout = msgspec.json.decode(os.environ[HANDED_DOWN])
    os.set_inheritable(fd, False)
    listener = forks.private(socket.socket(fileno=os.dup(fd)))
    key = secret.given() or secret.make_at_home()
    return Endpoint(listener, (host, port), key, interface, hosts or size, timeout)


def _to_bind(host: str) -> str:
    """Return the numeric address to bind, or an empty string for every interface."""
    if host in ("", "0.0.0.0", "::", "*"):
        return ""
    found = addresses.resolve(host)
    if host in found or host == "localhost":
        return found[0]
    # Many systems resolve their own name to loopback, where no other host could reach us.
    ours = (a for a in found if not addresses.is_loopback(a) and addresses.interface_of(a))
    return next(ours, "" if any(map(addresses.is_loopback, found)) else found[0])
