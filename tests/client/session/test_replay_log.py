"""The replay log, under random steps, rewinds and reorderings."""

import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule

from tepals.client.session.replay_log import CHUNK_TOKENS, Chunk, ReplayLog
from tepals.model.states.inputs import Inputs


class AnyEdits(RuleBasedStateMachine):
    """Whatever was done to the log, a replay feeds what a plain copy of the session holds."""

    def __init__(self):
        super().__init__()
        self.log, self.plain, self.count = ReplayLog(), torch.zeros(1, 0, 1), 0

    @rule(data=st.data(), back=st.sampled_from([0, 0, 1, 30, 999]), length=st.integers(1, 90), rows=st.integers(0, 3))
    def step(self, data, back, length, rows):
        position, order = max(0, self.plain.shape[1] - back), None
        if rows and position:
            order = tuple(data.draw(st.integers(0, len(self.plain) - 1)) for _ in range(rows))
        kept = (
            self.plain[list(order or range(len(self.plain))), :position] if position else torch.zeros(rows or 1, 0, 1)
        )
        hidden = torch.arange(self.count, self.count + len(kept) * length).float().view(len(kept), length, 1)
        self.log.rewind(position)
        self.log.append(Chunk(position, Inputs(hidden), {0: hidden, 4: -hidden}, order).split())
        self.plain, self.count = torch.cat([kept, hidden], 1), self.count + hidden.numel()

    @precondition(lambda self: self.count)
    @rule(back=st.integers(0, 40))
    def replay(self, back):
        self.plain = self.plain[:, : max(1, self.plain.shape[1] - back)]
        self.log.rewind(self.plain.shape[1])
        self.log.replace(chunks := self.log.compacted([0, 4]))
        assert [chunk.position for chunk in chunks] == [0, *(chunk.end for chunk in chunks[:-1])]
        assert torch.equal(torch.cat([chunk.states[4] for chunk in chunks], 1), -self.plain)
        assert all(chunk.order is None for chunk in chunks)


TestAnyEdits = AnyEdits.TestCase


def test_compacting_copies_only_the_chunks_that_are_views_or_not_yet_full():
    log, prompt, whole = ReplayLog(), torch.ones(1, CHUNK_TOKENS + 5, 1), torch.ones(1, CHUNK_TOKENS, 1)
    log.append([Chunk(0, Inputs(whole), {0: whole})])
    log.append(Chunk(log.end, Inputs(prompt), {0: prompt}).split())
    storages = [chunk.states[0].untyped_storage().data_ptr() for chunk in log.compacted([0])]
    assert storages[0] == whole.data_ptr()
    assert prompt.data_ptr() not in storages
