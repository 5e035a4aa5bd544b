import tracemalloc
from contextlib import suppress

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tepals.core.errors import ProtocolError
from tepals.core.frames import PREFIX, Frame, FrameReader, encode_frame
from tepals.core.limits import MAX_HEADER_BYTES, MAX_PAYLOAD_BYTES
from tepals.core.messages import KINDS, Heartbeat, Ping, Step, Target
from tepals.core.tensors import RawTensor
from tests.strategies import MSGPACK_VALUES

KEY = bytes(range(16))
STEP = Frame(
    Step(KEY, 3, 70, (1, 0), (Target("12D3KooW", KEY, 9),)),
    {"hidden": RawTensor("bfloat16", (2, 1, 3), bytearray(range(12))), "mask": RawTensor("uint8", (2, 0), bytearray())},
)


def wire(frame):
    return b"".join(encode_frame(frame))


def crafted(kind, header, payload=b""):
    header = msgspec.msgpack.encode(header)
    return PREFIX.pack(b"TP", 1, kind, len(header), len(payload)) + header + payload


def read(data):
    return list(FrameReader().feed(data))


@given(st.integers(1, 200))
def test_frames_survive_any_cut_of_the_stream(size):
    frames, reader = [STEP, Frame(Heartbeat(), {}), STEP], FrameReader()
    data = b"".join(map(wire, frames))
    assert [frame for at in range(0, len(data), size) for frame in reader.feed(data[at : at + size])] == frames


def test_a_large_frame_is_counted_as_it_arrives_and_is_never_held_twice():
    frame, reader = Frame(Ping(0), {"ballast": RawTensor("uint8", (32 << 20,), bytearray(32 << 20))}), FrameReader()
    prefix, header, _ = encode_frame(frame)
    piece = bytes(1 << 20)
    tracemalloc.start()
    try:
        assert not list(reader.feed(prefix + header))
        for arrived in range(1, 32):
            assert not list(reader.feed(piece))
            assert len(reader) == arrived << 20
        frames = list(reader.feed(piece))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert frames == [frame]
    assert len(reader) == 0
    assert peak < 48 << 20


def test_the_bytes_are_those_that_the_protocol_document_gives():
    assert wire(Frame(Ping(7))).hex() == "5450" "01" "03" "0000000a" "00000000" "9281a56e6f6e63650790"  # fmt: skip


def test_fields_and_kinds_from_a_later_release_are_ignored():
    data = crafted(200, ["anything"], b"xyz") + crafted(3, [{"nonce": 7, "colour": "red"}, []])
    assert read(data) == [Frame(Heartbeat()), Frame(Ping(7), {})]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"GET / HTTP/1.1\r\n", "does not carry"),
        (PREFIX.pack(b"TP", 2, 1, 0, 0), "version 2"),
        (PREFIX.pack(b"TP", 1, 1, MAX_HEADER_BYTES + 1, 0), "limits"),
        (PREFIX.pack(b"TP", 1, 1, 2, MAX_PAYLOAD_BYTES + 1), "limits"),
        (crafted(3, [{"nonce": -1}, []]), "malformed Ping"),
        (crafted(1, [{}, [["x", "object", [1]]]], b"1"), "unknown dtype"),
        (crafted(1, [{}, [["x", "float32", [1000, 1000]]]], b"1234"), "does not fit"),
        (crafted(1, [{}, [["x", "float32", [0, 1 << 26, 1 << 26]]]]), "does not fit"),
        (crafted(1, [{}, [["x", "uint8", [0]]] * 17]), "length <= 16"),
        (crafted(1, [{}, []], b"1234"), "no tensor"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_frame_is_refused_by_cause(data, cause):
    with pytest.raises(ProtocolError, match=cause):
        read(data)


@given(st.lists(st.tuples(st.integers(0, len(wire(STEP)) - 1), st.integers(0, 255)), min_size=1, max_size=4))
def test_a_damaged_frame_is_refused_or_consistent(damage):
    data = bytearray(wire(STEP))
    for at, value in damage:
        data[at] = value
    try:
        frames = read(bytes(data))
    except ProtocolError:
        return
    assert all(read(wire(frame)) == [frame] for frame in frames)


@given(st.sampled_from(sorted(KINDS)), st.data())
def test_any_header_is_refused_or_well_typed(kind, data):
    fields = data.draw(st.dictionaries(st.sampled_from([*KINDS[kind].__struct_fields__, "other"]), MSGPACK_VALUES))
    header = msgspec.msgpack.encode([{"session": bytes(16)} | fields, data.draw(st.just([]) | MSGPACK_VALUES)])
    with suppress(ProtocolError):
        ((message, _),) = FrameReader().feed(PREFIX.pack(b"TP", 1, kind, len(header), 0) + header)
        assert msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=KINDS[kind]) == message
