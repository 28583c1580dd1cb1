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
