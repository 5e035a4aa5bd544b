"""Pages under random use: every row must read back what it wrote."""

from contextlib import suppress
from random import Random

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from tepals.core.blocks import Blocks
from tepals.core.errors import InvalidRequestError
from tepals.core.limits import PAGE_TOKENS
from tepals.core.pages import PageAllocator
from tepals.core.prefill_budget import PrefillBudget
from tepals.core.scheduler import Job, Scheduler


@pytest.mark.parametrize("seed", range(30))
def test_rows_that_share_pages_read_back_what_they_wrote(seed):
    """Random rewinds and reorderings, against plain lists."""
    rng, allocator = Random(seed), PageAllocator(400)
    memory, table, rows = {}, [[]], [[]]
    for step in range(40):
        position = rng.randint(max(0, len(rows[0]) - 20), len(rows[0]))
        order = rng.choices(range(len(rows)), k=rng.randint(1, 4))
        end = position + rng.randint(1, 25)
        allocator.truncate(table, position)
        allocator.select(table, order)
        expected_free = allocator.free - allocator.needed(table, position, end)
        for source, target in allocator.extend(table, position, end):
            memory |= {(target, offset): memory.get((source, offset)) for offset in range(PAGE_TOKENS)}
        rows = [rows[old][:position] + [(step, new)] * (end - position) for new, old in enumerate(order)]
        for pages, row in zip(table, rows, strict=True):
            memory |= {(pages[at // PAGE_TOKENS], at % PAGE_TOKENS): row[at] for at in range(position, end)}
        assert [[memory[pages[at // PAGE_TOKENS], at % PAGE_TOKENS] for at in range(end)] for pages in table] == rows
        assert (
            allocator.free
            == expected_free
            == 400 - len({page for row in table for page in row})
            == 400 - allocator.freed([table])
        )


class Pages(RuleBasedStateMachine):
    """Sessions step, rewind, reorder, cancel, park and fork. Each must read back just what it was fed."""

    def __init__(self):
        super().__init__()
        self.scheduler = Scheduler(PageAllocator(24), PrefillBudget(20, 20), 40)
        self.now = self.count = 0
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
            self.scheduler.fork(session, source)

    @precondition(lambda self: self.scheduler.running)
    @rule(data=st.data(), back=st.sampled_from([0, 0, 1, 16, 20]), length=st.integers(1, 40), rows=st.integers(1, 3))
    def step(self, data, back, length, rows):
        session = self.pick(data)
        position, order = max(0, session.length - back), None
        if position:
            order = tuple(data.draw(st.integers(0, len(session.table) - 1)) for _ in range(rows))
        with suppress(InvalidRequestError):
            if not session.jobs:
                self.scheduler.submit(Job(session, self.asked[session], position, rows, length, order))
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
        output = self.scheduler.schedule(self.now)
        assert not output.invalid
        for job in output.jobs:
            session, start = job.session, job.position + job.computed
            self.memory |= {
                (target, at): self.memory.get((source, at))
                for source, target in job.copies
                for at in range(PAGE_TOKENS)
            }
            if job.computed == 0:
                order = job.order or range(job.rows)
                self.rows[session] = [self.rows[session][old][: job.position] if job.position else [] for old in order]
            for nth, (pages, row) in enumerate(zip(session.table, self.rows[session], strict=True)):
                for at in range(start, start + job.scheduled):
                    row.append(value := (session.key, job.number, nth, at))
                    self.memory[pages[at // PAGE_TOKENS], at % PAGE_TOKENS] = value
                assert row == [self.memory[pages[at // PAGE_TOKENS], at % PAGE_TOKENS] for at in range(len(row))]
            self.scheduler.record(job, self.now)

    @invariant()
    def no_page_is_lost(self):
        held = {page for session in self.scheduler.sessions.values() for row in session.table for page in row}
        assert self.scheduler.allocator.free == 24 - len(held)


TestPages = Pages.TestCase
