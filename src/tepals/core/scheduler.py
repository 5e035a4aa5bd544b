"""A server's scheduler: which steps run in the next forward pass, and which sessions get KV-cache pages.

Continuous batching. The batch is chosen afresh for every pass, from the next step of each session, so sessions join and
leave between tokens. A step that waits at a server is a `Job`. The caller loops: `schedule`, run the jobs, `record`.

Chunked prefill. A pass takes every waiting decode step, but only a bounded number of prompt tokens, so a long prompt
spreads over several passes and delays a decode step by one chunk at most. Peers are served round-robin, and so are the
sessions of each peer.

Admission. A job gets the pages for all its positions before its first chunk runs. If there are too few, its session is
queued, and no new session of lower priority is admitted ahead of it. A long prompt comes as many jobs, so a session
says how far it will reach, and begins only if that fits beside what others have yet to fill. Otherwise all would begin,
and most be evicted halfway. Nothing is reserved for later decoding.

Preemption. To find pages, a job may evict parked sessions, then idle ones, then those of lower priority, from the
lowest up; but only if that frees enough. Nothing is swapped out: the evicted session's client replays it from its log.

Deadlock. A session holds pages on every server of its route, and servers do not coordinate. If each served sessions in
their order of arrival, A could hold one server and wait at a second, while B held the second and waited at the first.
So priority is age, which the client states, and on which every server therefore agrees. An older session preempts a
younger one, and a younger one waits (the wound-wait rule of databases). Every wait is then for an older session, so
waits form no cycle. `fairness.py` limits what a false age can gain. That can make servers disagree, but a session that
is stuck at one server soon counts as idle at the others.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, Self, TypeVar

from tepals.core.blocks import Blocks
from tepals.core.errors import ForgottenError, InvalidRequestError
from tepals.core.fairness import Fairness, PageDemand, Priority
from tepals.core.limits import MAX_STEPS_AHEAD, PAGE_TOKENS
from tepals.core.pages import PageAllocator, PageTable, pages_for
from tepals.core.prefill_budget import PrefillBudget

IDLE_SECONDS = 10.0  # a session that has sent no step for this long can be preempted by any other, whatever its age
MAX_DECODE_ROWS = 256  # in one pass
REWIND_TOKENS = 64  # kept behind a sliding window, so that a short rewind needs no replay


@dataclass(eq=False)
class Job:
    """A step at a server, from its arrival until its last chunk is computed. The server's subclass adds the tensors."""

    session: "Session[Self]" = field(repr=False)
    number: int
    position: int
    rows: int
    length: int
    order: tuple[int, ...] | None = None  # as in beam search: row i continues row `order[i]`
    computed: int = 0  # positions that earlier passes have computed
    scheduled: int = 0  # positions after those, which its latest pass was given
    in_flight: bool = False  # that pass was given to a GPU, and its output has yet to come back
    rewound: bool = False  # the session's page tables have been cut back to `position`, and reordered
    copies: list[tuple[int, int]] | None = None  # copy-on-write pages, as (from, to); None until it is admitted
    sliding_copies: list[tuple[int, int]] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.position + self.length


JobT = TypeVar("JobT", bound=Job)


@dataclass(eq=False)
class Session(Generic[JobT]):
    """One session's page tables and waiting jobs."""

    key: bytes
    born: float
    blocks: Blocks
    active_at: float
    peer: str = ""
    reach: int = 0  # the positions that its client said it was about to fill
    has_begun: bool = False  # a job of it has been admitted
    table: PageTable = field(default_factory=list)
    sliding_table: PageTable = field(default_factory=list)  # for sliding-window blocks, from `sliding_start` on
    sliding_start: int = 0
    length: int = 0
    jobs: dict[int, JobT] = field(default_factory=dict)  # by number; they may arrive in any order
    next_number: int = 0
    wanted_from: int = 0  # steps with lower numbers were cancelled
    queued_since: float | None = None
    parked: bool = False  # finished, and kept only as a cached prefix for later sessions to fork

    def is_idle(self, now: float) -> bool:
        return self.next_number not in self.jobs and (self.parked or now - self.active_at > IDLE_SECONDS)

    def demand(self, now: float) -> PageDemand:
        job = self.jobs.get(self.next_number)
        held = sum(map(len, self.table)) + self.unfilled_pages(len(self.table))
        pages = job.rows * pages_for(max(job.end, self.reach)) if job else held * (not self.is_idle(now))
        waited = 0 if self.queued_since is None else now - self.queued_since
        return PageDemand(self.born, self.key, self.peer, pages, waited)

    def unfilled_pages(self, rows: int) -> int:
        """Those that it has yet to take, to get to its `reach`."""
        return max(0, rows * pages_for(self.reach) - sum(map(len, self.table)))

    def has_seen(self, number: int) -> bool:
        return number < max(self.next_number, self.wanted_from) or number in self.jobs


@dataclass
class SchedulerOutput(Generic[JobT]):
    """The jobs of the next pass, and the sessions whose clients must be told something."""

    jobs: list[JobT] = field(default_factory=list)  # all on the same blocks
    queued: list[Session[JobT]] = field(default_factory=list)  # have just begun to wait for pages
    evicted: list[Session[JobT]] = field(default_factory=list)
    invalid: list[tuple[Session[JobT], str]] = field(default_factory=list)


class SlidingWindow(NamedTuple):
    """The separate pages of blocks that attend to only the latest `tokens`. A session frees them as it advances."""

    tokens: int
    allocator: PageAllocator


class Scheduler(Generic[JobT]):
    def __init__(self, allocator: PageAllocator, prefill: PrefillBudget, pass_tokens: int) -> None:
        """A pass has at most `pass_tokens` tokens, of which `prefill` says how many may be prefill."""
        self.prefill = prefill
        self.allocator = allocator
        self.sliding_window: SlidingWindow | None = None
        # Set for a family whose cache is not paged. Pages then only account for memory: rows never share one, and each
        # row also has a fixed state, the size of this many tokens.
        self.state_tokens: int | None = None
        self.sessions: dict[bytes, Session[JobT]] = {}
        self._pass_tokens = pass_tokens
        self._fairness = Fairness()
        self._served_at: dict[str, float] = {}  # by peer

    @property
    def running(self) -> int:
        return sum(not session.parked for session in self.sessions.values())

    @property
    def free_pages(self) -> int:
        """Unused pages, plus those of parked sessions, which any job may take."""
        return self.allocator.free + self.allocator.freed(each.table for each in self.sessions.values() if each.parked)

    def open(
        self, key: bytes, born: float, blocks: Blocks, now: float, peer: str = "", reach: int = 0
    ) -> Session[JobT]:
        self.sessions[key] = Session(key, born, blocks, now, peer, reach)
        return self.sessions[key]

    def fork(self, session: Session[JobT], source: Session[JobT]) -> None:
        """Starts a new session on the pages of a parked one, as a prefix-cache hit."""
        for (allocator, table, _), (_, theirs, _) in zip(self._tables(session), self._tables(source), strict=True):
            table[:] = allocator.fork(theirs)
        session.length = source.length
        session.sliding_start = source.sliding_start
        source.active_at = session.active_at

    def cancel(self, session: Session[JobT], number: int) -> list[JobT]:
        """Drops the jobs before `number`, and returns them. One that has been admitted runs to its end."""
        session.wanted_from = max(session.wanted_from, number)
        session.reach = 0
        stale = [each for each, job in session.jobs.items() if each < number and job.copies is None]
        dropped = [session.jobs.pop(each) for each in stale]
        if session.next_number not in session.jobs:
            session.next_number = max(session.next_number, session.wanted_from)
            session.queued_since = None
        return dropped

    def close(self, session: Session[JobT]) -> None:
        if self.sessions.get(session.key) is session:
            del self.sessions[session.key]
            session.jobs.clear()  # they refer back to it, so their tensors would wait for the garbage collector
            for allocator, table, _ in self._tables(session):
                allocator.truncate(table, 0)

    def submit(self, job: JobT) -> None:
        """Adds a job to its session. Raises if it is too early, or would not fit even an empty cache."""
        session, total = job.session, self.allocator.total
        if job.number >= (due := max(session.next_number, session.wanted_from)) + MAX_STEPS_AHEAD:
            raise InvalidRequestError(f"step {job.number} is {MAX_STEPS_AHEAD} or more ahead of step {due}")
        if job.rows * pages_for(job.end + (self.state_tokens or 0)) > total:
            raise InvalidRequestError(
                f"{job.rows} rows of {job.end} tokens do not fit a cache of {total * PAGE_TOKENS} tokens"
            )
        if sliding := self.sliding_window:
            held = min(job.end, sliding.tokens + REWIND_TOKENS + PAGE_TOKENS + job.length)
            if job.rows * pages_for(held) > sliding.allocator.total:
                raise InvalidRequestError(f"{job.rows} rows of {held} tokens do not fit the cache of sliding blocks")
        session.jobs[job.number] = job

    def schedule(self, now: float) -> SchedulerOutput[JobT]:
        """Admits jobs in order of priority, then fills a pass. Evicted and invalid sessions are closed."""
        output = SchedulerOutput[JobT]()
        self._admit([job for job in self._next_jobs() if job.copies is None], now, output)
        output.jobs = self._fill_pass()
        return output

    def hold(self, job: JobT) -> None:
        """Keeps a scheduled job out of later passes until it is recorded."""
        job.in_flight = True

    def record(self, job: JobT, now: float) -> bool:
        """Notes that a job's scheduled positions have been computed. Returns whether that completes the job."""
        session = job.session
        job.in_flight = False
        job.computed += job.scheduled
        job.copies, job.sliding_copies = [], []
        session.active_at = self._served_at[session.peer] = now
        if job.computed < job.length:
            return False
        del session.jobs[job.number]
        session.next_number = max(job.number + 1, session.wanted_from)
        session.length = job.end
        if job.end >= session.reach or job.length == 1:  # its prompt is over
            session.reach = 0
        if sliding := self.sliding_window:
            pages = max(0, job.end - sliding.tokens - REWIND_TOKENS - session.sliding_start) // PAGE_TOKENS
            sliding.allocator.drop_first(session.sliding_table, pages)
            session.sliding_start += pages * PAGE_TOKENS
        return True

    def _next_jobs(self) -> list[JobT]:
        return [job for session in self.sessions.values() if (job := session.jobs.get(session.next_number))]

    def _tables(self, session: Session[JobT]) -> list[tuple[PageAllocator, PageTable, int]]:
        """Each allocator, the session's page table in it, and the position at which that table starts."""
        tables = [(self.allocator, session.table, -(self.state_tokens or 0))]
        if self.sliding_window:
            tables.append((self.sliding_window.allocator, session.sliding_table, session.sliding_start))
        return tables

    def _admit(self, waiting: list[JobT], now: float, output: SchedulerOutput[JobT]) -> None:
        """Gives each waiting job its pages, by preemption if need be, or else queues its session."""
        priorities: Mapping[bytes, Priority] = {}
        if not self._has_plenty_for(waiting):
            demands = (each.demand(now) for each in self.sessions.values())
            priorities = self._fairness.priorities(demands, self.allocator.total, now)
            waiting.sort(key=lambda job: priorities[job.session.key])
        is_full = False
        for job in waiting:
            if (session := job.session).key not in self.sessions:
                continue  # an earlier job has just evicted it
            try:
                self._rewind(job)
            except ForgottenError:
                self.close(session)
                output.evicted.append(session)
                continue
            except InvalidRequestError as error:
                self.close(session)
                output.invalid.append((session, str(error)))
                continue
            # A new session does not overtake an older one that is queued, which would only evict it again.
            if (session.length or not is_full) and (not priorities or self._preempt_for(job, priorities, now, output)):
                job.copies, *sliding = (
                    allocator.extend(table, job.position - start, job.end - start)
                    for allocator, table, start in self._tables(session)
                )
                job.sliding_copies = sliding[0] if sliding else []
                session.queued_since = None
                session.has_begun = True
                continue
            is_full = True
            if session.queued_since is None:
                session.queued_since = now
                output.queued.append(session)

    def _has_plenty_for(self, jobs: list[JobT]) -> bool:
        """Whether the jobs certainly fit. This cheap bound spares most passes from computing priorities."""
        is_reaching = any(not job.session.has_begun and job.session.reach > job.end for job in jobs)
        if self.state_tokens is not None or self.sliding_window or is_reaching:
            return not jobs
        return sum(job.rows * (pages_for(job.length) + 1) for job in jobs) <= self.allocator.free

    def _rewind(self, job: JobT) -> None:
        """Cuts the session's page tables back to the job's position, and reorders their rows."""
        if job.rewound:
            return
        session, sliding = job.session, self.sliding_window
        if job.position > session.length:
            raise InvalidRequestError(f"a step at position {job.position} leaves a gap after {session.length} tokens")
        if job.position == 0:
            session.sliding_start = 0
        elif sliding and session.sliding_start and job.position - sliding.tokens + 1 < session.sliding_start:
            raise ForgottenError
        elif any(row >= len(session.table) for row in job.order or ()):
            raise InvalidRequestError(f"the order {job.order} names a row outside a batch of {len(session.table)}")
        session.length = job.position
        for allocator, table, start in self._tables(session):
            if job.position == 0 or (job.order is not None and self.state_tokens is not None):
                allocator.truncate(table, 0)
                table[:] = [[] for _ in (job.order if job.position and job.order else range(job.rows))]
                continue
            allocator.truncate(table, job.position - start)
            if job.position % PAGE_TOKENS and allocator.ends_in_a_shared_page(table):
                raise ForgottenError  # sessions share only whole pages, so that none waits for another's copy-on-write
            if job.order is not None:
                allocator.select(table, job.order)
        if len(session.table) != job.rows:
            raise InvalidRequestError(f"a step has {job.rows} rows, but its session has {len(session.table)}")
        job.rewound = True

    def _preempt_for(
        self, job: JobT, priorities: Mapping[bytes, Priority], now: float, output: SchedulerOutput[JobT]
    ) -> bool:
        """Evicts just enough sessions for the job to fit. Returns False, and evicts none, if it cannot be made to."""

        def fits(victims: list[Session[JobT]]) -> bool:
            return self._can_begin(job, victims, now) and all(
                allocator.needed(table, job.position - start, job.end - start)
                <= allocator.free + allocator.freed(self._tables(victim)[nth][1] for victim in victims)
                for nth, (allocator, table, start) in enumerate(self._tables(job.session))
            )

        if fits([]):
            return True
        holders = [other for other in self.sessions.values() if any(other.table)]
        idle = [each for each in holders if each.is_idle(now)]
        idle.sort(key=lambda each: (not each.parked, each.active_at))
        own = priorities[job.session.key]
        outranked = [each for each in holders if priorities[each.key] > own and not each.is_idle(now)]
        candidates = idle + sorted(outranked, key=lambda each: priorities[each.key], reverse=True)
        if not fits(candidates):
            return False
        victims = candidates[: bisect_left(range(len(candidates)), True, key=lambda count: fits(candidates[:count]))]
        for victim in victims:
            self.close(victim)
        output.evicted += victims
        return True

    def _can_begin(self, job: JobT, victims: list[Session[JobT]], now: float) -> bool:
        """Whether a new session's whole prompt fits, beside those that are under way. Any other job may go on."""
        session = job.session
        wanted = session.unfilled_pages(job.rows)
        if session.has_begun or session.reach <= job.end or job.rows * pages_for(session.reach) > self.allocator.total:
            return True
        others = (each for each in self.sessions.values() if each.has_begun and each not in victims)
        promised = sum(each.unfilled_pages(len(each.table)) for each in others if not each.is_idle(now))
        return wanted + promised <= self.allocator.free + self.allocator.freed(victim.table for victim in victims)

    def _round_robin(self) -> list[JobT]:
        """The sessions' next jobs: first each peer's least recently served one, then each peer's second, and so on."""
        jobs = sorted(self._next_jobs(), key=lambda job: job.session.active_at)
        count = Counter[str]()
        places = {}
        for job in jobs:
            peer = job.session.peer
            places[job] = count[peer], self._served_at.get(peer, 0.0)
            count[peer] += 1
        self._served_at = {peer: self._served_at.get(peer, 0.0) for peer in count}
        return sorted(jobs, key=places.__getitem__)

    def _fill_pass(self) -> list[JobT]:
        """Schedules every admitted decode step, and prefill chunks up to their token budget."""
        jobs: list[JobT] = []
        decode_rows, prefill_tokens, tokens = MAX_DECODE_ROWS, self.prefill.tokens, self._pass_tokens
        for job in self._round_robin():
            if job.copies is None or job.in_flight or (jobs and job.session.blocks != jobs[0].session.blocks):
                continue
            budget = min(tokens, decode_rows if job.length == 1 else prefill_tokens)
            # The first job always advances, even if one position of all its rows is over the budget.
            job.scheduled = min(job.length - job.computed, max(budget // job.rows, 0 if jobs else 1))
            tokens -= job.scheduled * job.rows
            if job.length == 1:
                decode_rows -= job.scheduled * job.rows
            else:
                prefill_tokens -= job.scheduled * job.rows
            if job.scheduled:
                jobs.append(job)
        return jobs
