"""Joins a runtime as a node or a client, on the I/O thread."""

import asyncio
import contextlib
import logging
import os
import platform
import socket
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from actorlite._cluster import discovery, secret
from actorlite._core.threads import ThreadPool
from actorlite._rpc import addresses, connections, handshake
from actorlite._rpc.frames import ProtocolError, frame
from actorlite._rpc.handshake import Purpose, Rejected
from actorlite._rpc.messages import RELEASE, Dismiss, Join, Refused, Welcome

_RETRY = 0.25
_DIAL_SECONDS = 5.0
_MOST_REJECTIONS = 3  # one may be a slow handshake, or a runtime that was just ending

log = logging.getLogger("actorlite")


class Admission(NamedTuple):
    welcome: Welcome
    secret: bytes
    to_driver: socket.socket
    listener: socket.socket


def chosen_interface(given: str | None) -> str | None:
    """Return the address of the interface that the user has chosen, if any."""
    choice = (given or os.environ.get("ACTORLITE_INTERFACE", "")).strip()
    return addresses.of_interface(choice) if choice else None


def check_versions(join: Join) -> None:
    """Refuse another release, or another minor version of Python, as code travels as bytecode."""
    ours = RELEASE, "{}.{}".format(*sys.version_info)
    if (join.release, ".".join(join.python.split(".")[:2])) != ours:
        raise ValueError(
            f"{join.host} has actorlite {join.release} on Python {join.python}, and the driver has "
            f"actorlite {RELEASE} on Python {platform.python_version()}. Install the same on both."
        )


async def join(
    address: tuple[str, int],
    introduce: Callable[[tuple[str, int]], Join],
    own_address: str | None,
    timeout: float,
    patient: bool = False,
) -> Admission | Dismiss:
    """Keep trying for `timeout` seconds, since the driver may not have started yet.

    If `patient`, time spent connected does not count, as `actorlite run` keeps its endpoint open.
    """
    where, obstacle, rejections = addresses.join(*address), "it did not answer", 0
    helpers = ThreadPool("lookup", most=1)
    try:
        async with asyncio.timeout(timeout) as limit:

            def on_connected(connected: bool) -> None:
                if patient and not limit.expired():
                    now = asyncio.get_running_loop().time()
                    limit.reschedule(None if connected else limit.when() or now + timeout)

            while True:
                try:
                    hosts = helpers.run(_resolve, address[0])
                    await hosts
                    attempt = partial(_try, introduce, own_address, on_connected)
                    return await _try_each([(host, address[1]) for host in hosts.result()], attempt)
                except Rejected:
                    if (rejections := rejections + 1) >= _MOST_REJECTIONS:
                        text = f"The runtime at {where} has another secret. {secret.ADVICE}"
                        raise ConnectionError(text) from None
                except ProtocolError as error:
                    raise ConnectionError(f"Cannot join {where}: {error}.") from None
                except OSError as error:
                    if obstacle != (obstacle := str(error).rstrip(".")):
                        log.info("Waiting for a runtime at %s: %s.", where, obstacle)
                on_connected(False)
                await asyncio.sleep(_RETRY)
    except TimeoutError:
        raise TimeoutError(
            f"No runtime could be joined at {where} in {timeout:g} s: {obstacle}. Check that the "
            "driver has called al.start(listen=...) with that address."
        ) from None
    finally:
        helpers.close(timeout=0.1)


def introduction(cpus: int | None, name: str | None = None) -> Callable[[tuple[str, int]], Join]:
    python, host = platform.python_version(), socket.gethostname()
    return lambda address: Join(RELEASE, python, address, host, cpus, name)


def _resolve(host: str) -> list[str]:
    try:
        return addresses.resolve(host or "localhost")
    except OSError as error:
        raise ConnectionError(str(error)) from None


async def _try_each(
    candidates: list[tuple[str, int]],
    attempt: Callable[[tuple[str, int]], Awaitable[Admission | Dismiss]],
) -> Admission | Dismiss:
    for address in candidates[:-1]:
        try:
            return await attempt(address)
        except Rejected:
            raise
        except OSError:
            continue
    return await attempt(candidates[-1])


async def _try(
    introduce: Callable[[tuple[str, int]], Join],
    own_address: str | None,
    on_connected: Callable[[bool], None],
    address: tuple[str, int],
) -> Admission | Dismiss:
    # Looked for each time: a driver that starts later may be the one to make it.
    key = secret.given() or discovery.secret_for(address) or secret.at_home()
    if key is None:
        text = "none of yours on this machine has that address, and there is no secret here"
        raise ConnectionError(f"{text} for any other. {secret.ADVICE}")
    with contextlib.ExitStack() as stack:
        sock = stack.enter_context(connections.connect(address, _DIAL_SECONDS))
        await connections.connected(sock)
        on_connected(True)
        await handshake.dial(sock, key, "", "", Purpose.JOIN)
        mine = own_address or sock.getsockname()[0]
        if addresses.is_loopback(mine):  # we share the driver's network, so its address is ours too
            mine = discovery.advertised_for(address) or mine
        listener = stack.enter_context(connections.listen(mine))
        sock.send(frame(introduce(listener.getsockname()[:2])))
        answer = await handshake.receive_message(sock)
        if isinstance(answer, Refused):
            raise ProtocolError(answer.failure.message.rstrip("."))
        if isinstance(answer, Dismiss):
            return answer
        if not isinstance(answer, Welcome):
            raise ProtocolError("it gave no welcome")
        stack.pop_all()
        return Admission(answer, key, sock, listener)
