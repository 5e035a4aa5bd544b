"""Our own parsers and state, under random input. `make fuzz` runs these for much longer."""

from contextlib import suppress

import msgspec
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from tepals.client.session.replay_log import Chunk, History
from tepals.core.blocks import Blocks
from tepals.core.errors import InvalidRequestError, ProtocolError
from tepals.core.frames import ITEM_BYTES, PREFIX, FrameReader, RawTensor
from tepals.core.limits import PAGE_TOKENS
from tepals.core.messages import KINDS
from tepals.core.pages import PageLedger
from tepals.core.scheduler import Job, Scheduler
from tepals.model.states.compression import compress
from tepals.model.states.inputs import Inputs, is_finite
from tepals.net import directory
from tepals.net.identity import Identity
from tests.models import HIDDEN, llama_config, states
from tests.records import record_for

CONFIG, IDENTITY = llama_config(), Identity.generate()
RECORD = record_for(IDENTITY.peer)
SEALED = msgspec.msgpack.encode(directory.seal(RECORD, IDENTITY))

SCALARS = st.none() | st.booleans() | st.integers(-(2**63), 2**64 - 1) | st.floats() | st.text() | st.binary()
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=3), max_leaves=5)


@given(st.sampled_from(sorted(KINDS)), st.data())
def test_any_header_is_refused_or_well_typed(kind, data):
    fields = data.draw(st.dictionaries(st.sampled_from([*KINDS[kind].__struct_fields__, "other"]), VALUES))
    header = msgspec.msgpack.encode([{"session": bytes(16)} | fields, data.draw(st.just([]) | VALUES)])
    with suppress(ProtocolError):
        ((message, _),) = FrameReader().feed(PREFIX.pack(b"TP", 1, kind, len(header), 0) + header)
        assert msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=KINDS[kind]) == message


@given(st.lists(st.tuples(st.integers(0, len(SEALED) - 1), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_damaged_record_is_ignored_or_unchanged(damage):
    value = bytearray(SEALED)
    for at, byte in damage:
        value[at] = byte
    assert directory._unseal(bytes(value)) in (None, RECORD)


@given(st.sampled_from(RECORD.__struct_fields__), VALUES)
def test_a_signed_record_with_any_value_is_ignored_or_safe_to_use(field, value):
    sealed = directory.seal(msgspec.structs.replace(RECORD, **{field: value}), IDENTITY)
    if record := directory._unseal(msgspec.msgpack.encode(sealed)):
        assert record.peer == IDENTITY.peer and Blocks(0, record.model_blocks).holds(record.blocks)
        assert 0 <= record.span_speed(record.throughput) <= 1e12


@st.composite
def raw_tensors(draw):
    dtype, shape = (
        draw(st.sampled_from(sorted(ITEM_BYTES))),
        draw(st.lists(st.sampled_from([0, 1, 2, HIDDEN]), max_size=3)),
    )
    size = torch.Size(shape).numel() * ITEM_BYTES[dtype]
    return RawTensor(dtype, tuple(shape), bytearray(draw(st.binary(min_size=8, max_size=8)) * size)[:size])


NAMES = st.sampled_from(["hidden", "scales", "outliers", "places", "mask", "position_ids", "prompts", "far"])


@given(st.sampled_from([None, "int8"]), st.dictionaries(NAMES, raw_tensors(), max_size=2))
def test_any_tensors_in_a_step_are_refused_or_fit_to_run(compression, others):
    with suppress(InvalidRequestError):
        inputs = Inputs.decode(compress(states(1, 2), compression) | others)
        inputs.check(CONFIG, Blocks(0, 1), 0)
        assert inputs.hidden.isfinite().all() and inputs.positions(0).shape == inputs.attended().shape


@given(st.lists(st.floats(width=32), max_size=9))
def test_the_quick_test_for_finite_values_agrees_with_torch(values):
    assert is_finite(torch.tensor(values)) == bool(torch.tensor(values).isfinite().all())


class Pages(RuleBasedStateMachine):
    """Sessions step, rewind, reorder, cancel, park and fork. Each must read back just what it was fed."""

    def __init__(self):
        super().__init__()
        self.scheduler, self.now, self.count = Scheduler(PageLedger(24), 20, 40), 0, 0
        self.memory, self.rows, self.asked = {}, {}, {}

    def pick(self, data, parked=False):
        fitting = [each for each in self.scheduler.sessions.values() if each.parked == parked]
        return data.draw(st.sampled_from(fitting)) if fitting else None

    @rule(data=st.data(), born=st.integers(0, 3), peer=st.sampled_from("ab"), forks=st.booleans())
    def open(self, data, born, peer, forks):
        source, self.count = forks and self.pick(data, parked=True), self.count + 1
        session = self.scheduler.open(str(self.count).encode(), born, Blocks(0, 1), self.now, peer)
        self.rows[session], self.asked[session] = [list(row) for row in self.rows.get(source, [])], 0
        if source:
            self.scheduler.inherit(session, source)

    @precondition(lambda self: self.scheduler.running)
    @rule(data=st.data(), back=st.sampled_from([0, 0, 1, 16, 20]), length=st.integers(1, 40), rows=st.integers(1, 3))
    def step(self, data, back, length, rows):
        session, self.count = self.pick(data), self.count + 1
        position, order = max(0, session.length - back), None
        if position:
            order = tuple(data.draw(st.integers(0, len(session.table) - 1)) for _ in range(rows))
        with suppress(InvalidRequestError):
            if not session.jobs:
                self.scheduler.submit(session, self.asked[session], Job(position, rows, length, order, self.count))
                self.asked[session] += 1

    @precondition(lambda self: self.scheduler.running)
    @rule(data=st.data(), how=st.sampled_from(["close", "park", "cancel"]))
    def end(self, data, how):
        session = self.pick(data)
        if how == "close":
            self.scheduler.close(session)
        elif not any(job.rewound for job in session.jobs.values()):
            self.scheduler.cancel(session, self.asked[session])
            session.parked = how == "park"

    @rule(seconds=st.sampled_from([0, 1, 11]))
    def run(self, seconds):
        self.now += seconds
        turn = self.scheduler.plan(self.now)
        assert not turn.invalid
        for share in turn.shares:
            session, job = share.session, share.job
            self.memory |= {
                (target, at): self.memory.get((source, at))
                for source, target in job.copies
                for at in range(PAGE_TOKENS)
            }
            if share.start == 0:
                order = job.order or range(job.rows)
                self.rows[session] = [self.rows[session][old][: job.position] if job.position else [] for old in order]
            for nth, (pages, row) in enumerate(zip(session.table, self.rows[session], strict=True)):
                for at in range(job.position + share.start, job.position + share.end):
                    row.append(value := (job.payload, nth, at))
                    self.memory[pages[at // PAGE_TOKENS], at % PAGE_TOKENS] = value
                assert row == [self.memory[pages[at // PAGE_TOKENS], at % PAGE_TOKENS] for at in range(len(row))]
            self.scheduler.record(share, self.now)

    @invariant()
    def no_page_is_lost(self):
        held = {page for session in self.scheduler.sessions.values() for row in session.table for page in row}
        assert self.scheduler.ledger.free == 24 - len(held)


class ReplayLog(RuleBasedStateMachine):
    """Whatever was done to the log, a replay feeds what a plain copy of the session holds."""

    def __init__(self):
        super().__init__()
        self.history, self.plain, self.count = History(), torch.zeros(1, 0, 1), 0

    @rule(data=st.data(), back=st.sampled_from([0, 0, 1, 30, 999]), length=st.integers(1, 90), rows=st.integers(0, 3))
    def step(self, data, back, length, rows):
        position, order = max(0, self.plain.shape[1] - back), None
        if rows and position:
            order = tuple(data.draw(st.integers(0, len(self.plain) - 1)) for _ in range(rows))
        kept = (
            self.plain[list(order or range(len(self.plain))), :position] if position else torch.zeros(rows or 1, 0, 1)
        )
        hidden = torch.arange(self.count, self.count + len(kept) * length).float().view(len(kept), length, 1)
        self.history.rewind(position)
        self.history.append(Chunk(position, Inputs(hidden), {0: hidden, 4: -hidden}, order).split())
        self.plain, self.count = torch.cat([kept, hidden], 1), self.count + hidden.numel()

    @precondition(lambda self: self.count)
    @rule(back=st.integers(0, 40))
    def replay(self, back):
        self.plain = self.plain[:, : max(1, self.plain.shape[1] - back)]
        self.history.rewind(self.plain.shape[1])
        chunks = self.history.compact([0, 4])
        assert [chunk.position for chunk in chunks] == [0, *(chunk.end for chunk in chunks[:-1])]
        assert torch.equal(torch.cat([chunk.states[4] for chunk in chunks], 1), -self.plain)
        assert all(chunk.order is None for chunk in chunks)


TestPages, TestReplayLog = Pages.TestCase, ReplayLog.TestCase
