"""Encodes and decodes frames, each a four-byte length and one MessagePack message, with no I/O."""

import struct
from collections.abc import Callable, Iterator

import msgspec

from actorlite._rpc.messages import Message

MAX_FRAME = 64 << 20  # large values travel through the store, never in a frame

_LENGTH = struct.Struct("<I")
_encode = msgspec.msgpack.Encoder().encode
_decode: Callable[[bytes | bytearray], Message] = msgspec.msgpack.Decoder(Message).decode
_BAD_BODY = msgspec.DecodeError, UnicodeDecodeError, RecursionError, struct.error


class ProtocolError(Exception):
    """The other end broke the protocol. Its connection is closed with this reason."""


def frame(message: Message) -> bytes:
    body = _encode(message)
    if len(body) > MAX_FRAME:
        raise ValueError(_too_long(len(body)))
    return _LENGTH.pack(len(body)) + body


class FrameDecoder:
    """Turns bytes into messages. It never allocates by a frame's claimed length."""

    def __init__(self) -> None:
        self.data = bytearray()
        self.end = 0  # of the frame that `peek` has last returned

    @property
    def has_frame(self) -> bool:
        data = self.data
        return len(data) >= 4 and len(data) >= 4 + int(_LENGTH.unpack_from(data)[0])

    def peek(self) -> Message | None:
        """Return the first message if all of it is there, or raise ProtocolError if it is bad."""
        data = self.data
        if len(data) < 4:
            return None
        try:
            end = 4 + _LENGTH.unpack_from(data)[0]
            if end > 4 + MAX_FRAME:
                raise ProtocolError(_too_long(end - 4))
            if len(data) < end:
                return None
            self.end = end
            return _decode(data[4:end])
        except _BAD_BODY as error:
            raise ProtocolError(f"a frame holds no valid message: {error}") from None

    def feed(self, data: bytes = b"") -> Iterator[Message]:
        """Yield the messages that `data` completes. Raise ProtocolError at the first bad one."""
        self.data += data
        while (message := self.peek()) is not None:
            del self.data[: self.end]
            yield message


def _too_long(length: int) -> str:
    return f"a frame of {length:,} bytes is over the limit of {MAX_FRAME:,}"
