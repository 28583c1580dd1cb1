"""Builds and takes apart the name of a process: "<runtime>-<number>@<host>:<port>"."""

from actorlite._rpc import addresses


def peer_name(runtime: str, number: int, address: tuple[str, int]) -> str:
    return f"{runtime}-{number}@{addresses.join(*address[:2])}"


def id_of(peer: str) -> str:
    return peer.partition("@")[0]


def number_of(peer: str) -> int:
    return int(id_of(peer).partition("-")[2])


def endpoint_of(peer: str) -> str:
    return peer.partition("@")[2]


def address_of(peer: str) -> tuple[str, int]:
    host, _, port = endpoint_of(peer).rpartition(":")
    return host.strip("[]"), int(port)


def runtime_of(peer: str) -> str:
    return peer.partition("-")[0]


class PeerSet:
    """Holds processes of one runtime, at one bit for each that it has ever started."""

    def __init__(self, runtime: str) -> None:
        self._runtime, self._bits = runtime, 0

    def add(self, peer: str) -> None:
        if runtime_of(peer) == self._runtime:
            self._bits |= 1 << number_of(peer)

    def __contains__(self, peer: str) -> bool:
        bits = self._bits
        return bool(bits and runtime_of(peer) == self._runtime and bits >> number_of(peer) & 1)
