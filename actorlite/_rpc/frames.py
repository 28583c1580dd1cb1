"""Encodes and decodes frames, each a four-byte length and one MessagePack message, with no I/O."""

import struct
from collections.abc import Callable, Iterator

import msgspec

from actorlite._rpc.messages import Message

MAX_FRAME = 64 << 20  # large values travel through the store, never in a frame

_LENGTH = struct.Struct("<I")
_encode = msgspec.msgpack.Encoder().encode
_decode: Callable[[bytes | bytearray], Message] = msgspec.msgpack.Decoder(Message).decode
_BAD_BODY = msgspec.DecodeError, UnicodeDecodeError, RecursionError


class ProtocolError(Exception):
    """The other end broke the protocol. Its connection is closed with this reason."""


def frame(message: Message) -> bytes:
    body = _encode(message)
    if len(body) > MAX_FRAME:
        raise ValueError(_too_long(len(body)))
    return _LENGTH.pack(len(body)) + body


def sole_message(data: bytes) -> Message | None:
    """Return the message if `data` is exactly one good frame, and otherwise None."""
    try:
        return _decode(data[4:]) if _LENGTH.unpack_from(data)[0] == len(data) - 4 else None
    except (struct.error, *_BAD_BODY):
        return None


class FrameDecoder:
    """Turns bytes into messages. It never allocates by a frame's claimed length."""

    def __init__(self) -> None:
        self._partial = bytearray()

    @property
    def is_empty(self) -> bool:
        return not self._partial

    def feed(self, data: bytes | memoryview) -> Iterator[Message]:
        """Yield the messages that `data` completes. Raise ProtocolError at the first bad one."""
        buffer = self._partial
        buffer += data
        while len(buffer) >= 4:
            (length,) = _LENGTH.unpack_from(buffer)
            if length > MAX_FRAME:
                raise ProtocolError(_too_long(length))
            end = 4 + length
            if len(buffer) < end:
                return
            try:
                message = _decode(buffer[4:end])
            except _BAD_BODY as error:
                raise ProtocolError(f"a frame holds no valid message: {error}") from None
            del buffer[:end]
            yield message


def _too_long(length: int) -> str:
    return f"a frame of {length:,} bytes is over the limit of {MAX_FRAME:,}"
