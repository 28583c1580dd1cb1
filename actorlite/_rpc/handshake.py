"""Both ends prove the secret and compare versions, in fixed-size records, before any frame.

    acceptor: MAGIC, version, nonce, release
    dialer:   MAGIC, version, nonce, release, purpose, its name, proof
    acceptor: proof

Each proof is an HMAC over the prover's role, the acceptor's name and all that was sent. So it
cannot be replayed, reflected, or relayed to another process, and a stranger never gets one.
A process that is joining does not know the driver's name yet, and leaves it out.
"""

import asyncio
import enum
import hmac
import os
import socket
import struct

from actorlite._rpc.frames import FrameDecoder, ProtocolError
from actorlite._rpc.messages import RELEASE, VERSION, Message

MAGIC = b"actorlite\0"
TIME_LIMIT = 10.0  # seconds that an acceptor waits for a proof

_GREETING = struct.Struct(f"<{len(MAGIC)}sH32s16s")
_CLAIM = struct.Struct("<B320s")  # room for any host name
_PROOF_SIZE = 32


class Purpose(enum.IntEnum):
    MESSAGES = 1
    BULK = 2
    JOIN = 3


class Rejected(ConnectionResetError):
    """The acceptor hung up on our proof: the secrets differ, or we were too slow."""


async def accept(sock: socket.socket, secret: bytes, me: str) -> tuple[str, Purpose]:
    """Run the acceptor's side of the handshake, and return who dialed and what for."""
    loop = asyncio.get_running_loop()
    try:
        async with asyncio.timeout(TIME_LIMIT):
            mine = _greeting()
            await loop.sock_sendall(sock, mine)
            theirs = await _receive_greeting(sock)
            claim = await _receive(sock, _CLAIM.size)
            proof = await _receive(sock, _PROOF_SIZE)
    except TimeoutError:
        raise ProtocolError(f"it did not finish the handshake in {TIME_LIMIT:g} s") from None
    purpose, name = _CLAIM.unpack(claim)
    transcript = (b"" if purpose == Purpose.JOIN else me.encode()) + mine + theirs + claim
    _verify(proof, secret, b"dialer", transcript)
    await loop.sock_sendall(sock, hmac.digest(secret, b"acceptor" + transcript, "sha256"))
    return name.rstrip(b"\0").decode(), Purpose(purpose)


async def dial(sock: socket.socket, secret: bytes, me: str, peer: str, purpose: Purpose) -> None:
    """Run the dialer's side of the handshake.

    There is no time limit, as a peer whose GIL is held is not dead, and its exit closes the socket.
    """
    theirs = await _receive_greeting(sock)
    mine = _greeting() + _CLAIM.pack(purpose, me.encode())
    transcript = peer.encode() + theirs + mine
    proof = hmac.digest(secret, b"dialer" + transcript, "sha256")
    await asyncio.get_running_loop().sock_sendall(sock, mine + proof)
    try:
        answer = await _receive(sock, _PROOF_SIZE)
    except ConnectionResetError as error:
        raise Rejected(*error.args) from None
    _verify(answer, secret, b"acceptor", transcript)


async def receive_message(sock: socket.socket) -> Message:
    """Read exactly one message from a connection that is not yet part of a link."""
    decoder = FrameDecoder()
    while True:
        for message in decoder.feed(await _receive(sock, 1)):
            return message


def _greeting() -> bytes:
    return _GREETING.pack(MAGIC, VERSION, os.urandom(32), RELEASE.encode())


async def _receive_greeting(sock: socket.socket) -> bytes:
    data = await _receive(sock, _GREETING.size, starts_with=MAGIC)
    _, version, _, release = _GREETING.unpack(data)
    if version != VERSION:
        theirs = "".join(c for c in release.decode("ascii", "ignore") if c.isprintable())
        raise ProtocolError(
            f"it speaks protocol version {version} (actorlite {theirs}), and this process "
            f"{VERSION} (actorlite {RELEASE})"
        )
    return data


def _verify(proof: bytes, secret: bytes, role: bytes, transcript: bytes) -> None:
    if not hmac.compare_digest(proof, hmac.digest(secret, role + transcript, "sha256")):
        raise ProtocolError("it has the wrong secret, or meant to reach another process")


async def _receive(sock: socket.socket, size: int, starts_with: bytes = b"") -> bytes:
    data = b""
    while len(data) < size:
        more = await asyncio.get_running_loop().sock_recv(sock, size - len(data))
        if not more:
            raise ConnectionResetError("it hung up during the handshake")
        data += more
        if not starts_with.startswith(data[: len(starts_with)]):
            raise ProtocolError("it does not speak actorlite's protocol")
    return data
