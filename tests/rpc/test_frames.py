import contextlib
import struct
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from actorlite._rpc import messages as m
from actorlite._rpc.frames import MAX_FRAME, FrameDecoder, ProtocolError, frame

numbers = st.integers(0, 2**63 - 1)
ref_ids = st.tuples(st.text(), numbers)
payloads = st.builds(m.Payload, st.binary(), st.lists(ref_ids).map(tuple), st.none() | ref_ids)
failures = st.builds(m.Failure, st.text(), st.text(), st.text())
messages = st.one_of(
    st.builds(m.Call, numbers, st.text(), payloads, st.sampled_from(m.Target)),
    st.builds(m.Result, numbers, st.none() | payloads, st.none() | failures),
    st.builds(m.Release, ref_ids, numbers),
    st.builds(m.Drain, st.booleans()),
)


def decode(*chunks):
    decoder = FrameDecoder()
    return [message for chunk in chunks for message in decoder.feed(chunk)]


@given(st.lists(messages, max_size=5), st.data())
def test_messages_survive_any_split_of_the_stream(sent, data):
    stream = b"".join(map(frame, sent))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(stream)))))
    chunks = [stream[a:b] for a, b in zip([0, *cuts], [*cuts, len(stream)], strict=True)]
    assert decode(*chunks) == sent


@given(messages)
def test_no_prefix_of_a_frame_gives_a_message(message):
    decoder, data = FrameDecoder(), frame(message)
    for byte in data[:-1]:
        assert list(decoder.feed(bytes([byte]))) == []
    assert list(decoder.feed(data[-1:])) == [message]


@settings(max_examples=1000)
@given(st.binary(), st.booleans())
def test_garbage_gives_messages_or_a_protocol_error(garbage, with_true_length):
    with contextlib.suppress(ProtocolError):
        header = struct.pack("<I", len(garbage)) if with_true_length else b""
        assert all(isinstance(message, m.Message) for message in decode(header + garbage))


@settings(max_examples=1000)
@given(messages, st.lists(st.tuples(st.integers(0), st.integers(0, 255)), min_size=1, max_size=4))
def test_a_corrupted_frame_gives_messages_or_a_protocol_error(message, damage):
    data = bytearray(frame(message))
    for position, byte in damage:
        data[position % len(data)] = byte
    with contextlib.suppress(ProtocolError):
        assert all(isinstance(message, m.Message) for message in decode(data))


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"\x91" * 100_000,  # nested without end
        b"\x93\xa2Ok\x01" + b"\x91" * 100_000,  # the same, in a field that is skipped
        b"\x93\xa5Grant\x01\xdd\x7f\xff\xff\xff",  # claims two billion pieces
        b"\x92\xa5Watch\xa2\xff\xfe",  # not UTF-8
    ],
    ids=range(5),
)
def test_a_hostile_frame_is_a_protocol_error(body):
    with pytest.raises(ProtocolError, match="no valid message"):
        decode(struct.pack("<I", len(body)) + body)


def test_messages_before_a_bad_frame_are_delivered():
    received = []
    with pytest.raises(ProtocolError):
        for message in FrameDecoder().feed(frame(m.Ok(1)) + b"\x01\0\0\0\xc1"):
            received.append(message)
    assert received == [m.Ok(1)]


def test_a_frame_over_the_limit_is_refused_from_its_header_alone():
    with pytest.raises(ProtocolError, match="67,108,865 bytes is over the limit of 67,108,864"):
        decode(struct.pack("<I", MAX_FRAME + 1))
    with pytest.raises(ValueError, match="over the limit"):
        frame(m.Result(1, m.Payload(bytes(MAX_FRAME))))


def test_a_claimed_length_takes_no_memory():
    tracemalloc.start()
    try:
        assert decode(struct.pack("<I", MAX_FRAME) + b"x") == []
        assert tracemalloc.get_traced_memory()[1] < 100_000
    finally:
        tracemalloc.stop()
