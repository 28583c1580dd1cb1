"""Encodes and decodes frames, each a four-byte length and one MessagePack message, with no I/O."""

import struct
from collections.abc import Callable, Iterator

import msgspec

from actorlite._rpc.messages import Message

MAX_FRAME = 64 << 20  # large values travel through the store, never in a frame

_LENGTH = struct.Struct("<I")
_pack_length = _LENGTH.pack
_encode = msgspec.msgpack.Encoder().encode
length_of = _LENGTH.unpack_from
decode: Callable[[bytes | bytearray], Message] = msgspec.msgpack.Decoder(Message).decode
BAD_FRAME = msgspec.DecodeError, UnicodeDecodeError, RecursionError, struct.error


class ProtocolError(Exception):
    """The other end broke the protocol. Its connection is closed with this reason."""


def frame(message: Message) -> bytes:
    body = _encode(message)
    if len(body) > MAX_FRAME:
        raise ValueError(_too_long(len(body)))
    return _pack_length(len(body)) + body


class FrameDecoder:
    """Turns bytes into messages. It never allocates by a frame's claimed length."""

    def __init__(self) -> None:
        self.data = bytearray()

    @property
    def has_frame(self) -> bool:
        data = self.data
        return len(data) >= 4 and len(data) >= 4 + int(length_of(data)[0])

    def feed(self, more: bytes = b"") -> Iterator[Message]:
        """Yield the messages that `more` completes. Raise ProtocolError at the first bad one."""
        data = self.data
        data += more
        while len(data) >= 4:
            (length,) = length_of(data)
            if length > MAX_FRAME:
                raise ProtocolError(_too_long(length))
            end = 4 + length
            if len(data) < end:
                return
            try:
                message = decode(data[4:end])
            except BAD_FRAME as error:
                raise ProtocolError(f"a frame holds no valid message: {error}") from None
            del data[:end]
            yield message


def _too_long(length: int) -> str:
    return f"a frame of {length:,} bytes is over the limit of {MAX_FRAME:,}"
