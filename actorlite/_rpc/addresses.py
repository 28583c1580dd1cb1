"""Parses addresses as people write them, and lists the interfaces of this host."""

import contextlib
import fcntl
import re
import socket
import struct

LOOPBACK = "127.0.0.1"

_GET_ADDRESS = 0x8915  # SIOCGIFADDR
_LINK_LOCAL = "20"  # a scope in /proc/net/if_inet6


def family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


def is_loopback(host: str) -> bool:
    """Return whether a numeric address is a loopback one."""
    return host == "::1" or host.removeprefix("::ffff:").startswith("127.")


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split(name: str, text: object) -> tuple[str, int]:
    """Return the host and port of "node1:7000", "10.0.0.1:7000" or "[fd00::1]:7000"."""
    if not isinstance(text, str):
        raise TypeError(f"{name} must be a string such as 'node1:7000', not {text!r}.")
    pattern = r"(?:tcp://)?(?:\[([^\s\[\]]+)\]|([^\s:/\[\]]{0,255}))\s*:\s*([0-9]{1,5})/?"
    match = re.fullmatch(pattern, text.strip(), re.IGNORECASE) if len(text) < 1000 else None
    if match is None or int(match[3]) > 65535:
        raise ValueError(
            f"{name} must be host:port, with a port up to 65535 and an IPv6 address in brackets, "
            f"such as 'node1:7000' or '[fd00::1]:7000', not {text[:300]!r}."
        )
    return (match[1] or match[2]).lower(), int(match[3])


def resolve(host: str) -> list[str]:
    """Look up a host's numeric addresses, IPv4 first. This may block, and raises OSError."""
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError) as error:
        raise OSError(f"the name {host!r} cannot be resolved ({error})") from None
    return sorted(dict.fromkeys(str(entry[4][0]) for entry in found), key=family)


def interfaces() -> dict[str, list[str]]:
    """Return the addresses of each interface that has any, IPv4 first."""
    found: dict[str, list[str]] = {}
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                answer = fcntl.ioctl(sock, _GET_ADDRESS, struct.pack("256s", name.encode()))
                found[name] = [socket.inet_ntoa(answer[20:24])]
    with contextlib.suppress(OSError), open("/proc/net/if_inet6") as file:
        for digits, _, _, scope, _, name in map(str.split, file):
            if scope != _LINK_LOCAL:
                address = socket.inet_ntop(socket.AF_INET6, bytes.fromhex(digits))
                found.setdefault(name, []).append(address)
    return found


def interface_of(host: str) -> str | None:
    if is_loopback(host):
        return "lo"
    return next((name for name, hosts in interfaces().items() if host in hosts), None)


def of_interface(choice: str) -> str:
    """Return the address of an interface that the user has chosen by name or by address."""
    known, wanted = interfaces(), choice.strip().strip("[]").lower()
    for name, hosts in known.items():
        if wanted in hosts or wanted == name.lower():
            return wanted if wanted in hosts else hosts[0]
    listed = ", ".join(f"{name} ({hosts[0]})" for name, hosts in known.items())
    raise ValueError(f"This host has no interface {choice!r} with an address. It has {listed}.")


def likeliest() -> str:
    """Guess where other hosts reach this one, by the interface of the default route."""
    known = {name: hosts for name, hosts in interfaces().items() if not is_loopback(hosts[0])}
    with contextlib.suppress(OSError), open("/proc/net/route") as file:
        for name, destination, *_ in map(str.split, file):
            if destination == "00000000" and name in known:
                return known[name][0]
    return next(iter(known.values()), [LOOPBACK])[0]
