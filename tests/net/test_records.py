"""Signed records under random damage."""

import msgspec
from hypothesis import given
from hypothesis import strategies as st

from tepals.core.blocks import Blocks
from tepals.net import directory
from tepals.net.identity import Identity
from tests.records import record_for
from tests.strategies import MSGPACK_VALUES

IDENTITY = Identity.generate()
RECORD = record_for(IDENTITY.peer)
SEALED = msgspec.msgpack.encode(directory.seal(RECORD, IDENTITY))


@given(st.lists(st.tuples(st.integers(0, len(SEALED) - 1), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_damaged_record_is_ignored_or_unchanged(damage):
    value = bytearray(SEALED)
    for at, byte in damage:
        value[at] = byte
    assert directory._unseal(bytes(value)) in (None, RECORD)


@given(st.sampled_from(RECORD.__struct_fields__), MSGPACK_VALUES)
def test_a_signed_record_with_any_value_is_ignored_or_safe_to_use(field, value):
    sealed = directory.seal(msgspec.structs.replace(RECORD, **{field: value}), IDENTITY)
    if record := directory._unseal(msgspec.msgpack.encode(sealed)):
        assert record.peer == IDENTITY.peer and Blocks(0, record.model_blocks).holds(record.blocks)
        assert 0 <= record.span_speed(record.throughput) <= 1e12
