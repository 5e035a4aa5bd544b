"""Continuous batching: which steps share the next forward pass, and who gets pages when they run out."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from tepals.core.blocks import Blocks
from tepals.core.errors import ForgottenError, InvalidRequestError
from tepals.core.fairness import Claim, Fairness, Rank
from tepals.core.limits import MAX_STEPS_AHEAD, PAGE_TOKENS
from tepals.core.pages import PageLedger, PageTable, pages_for

Payload = TypeVar("Payload")

IDLE_SECONDS = 10.0  # a session that has asked for nothing this long gives way to anyone, whatever its age
MAX_DECODE_ROWS = 256  # in one pass
REWIND_TOKENS = 64  # kept behind a sliding window, so that a short rewind needs no replay


@dataclass(eq=False)
class Job(Generic[Payload]):
    """A step that waits at a server."""

    position: int
    rows: int
    length: int
    order: tuple[int, ...] | None
    payload: Payload
    rewound: bool = False
    copies: list[tuple[int, int]] | None = None  # None until the job has its pages
    sliding_copies: list[tuple[int, int]] = field(default_factory=list)
    done: int = 0  # positions computed so far

    @property
    def end(self) -> int:
        return self.position + self.length


@dataclass(eq=False)
class Session(Generic[Payload]):
    key: bytes
    born: float
    blocks: Blocks
    active_at: float
    peer: str = ""
    table: PageTable = field(default_factory=list)
    sliding_table: PageTable = field(default_factory=list)  # in sliding blocks, from position `sliding_start` on
    sliding_start: int = 0
    length: int = 0
    jobs: dict[int, Job[Payload]] = field(default_factory=dict)  # by number; they may arrive in any order
    next_number: int = 0
    wanted_from: int = 0  # earlier steps were cancelled
    queued_since: float | None = None
    parked: bool = False

    def is_idle(self, now: float) -> bool:
        return self.next_number not in self.jobs and (self.parked or now - self.active_at > IDLE_SECONDS)

    def claim(self, now: float) -> Claim:
        job = self.jobs.get(self.next_number)
        pages = job.rows * pages_for(job.end) if job else sum(map(len, self.table)) * (not self.is_idle(now))
        return Claim(self.born, self.key, self.peer, pages, 0 if self.queued_since is None else now - self.queued_since)

    def has_seen(self, number: int) -> bool:
        return number < max(self.next_number, self.wanted_from) or number in self.jobs


class Share(NamedTuple, Generic[Payload]):
    """The positions `start:end` of a job, counted from its first, that one pass computes."""

    session: Session[Payload]
    job: Job[Payload]
    start: int
    end: int


@dataclass
class Turn(Generic[Payload]):
    shares: list[Share[Payload]] = field(default_factory=list)  # all on the same blocks
    queued: list[Session[Payload]] = field(default_factory=list)  # have just begun to wait for pages
    evicted: list[Session[Payload]] = field(default_factory=list)
    invalid: list[tuple[Session[Payload], str]] = field(default_factory=list)


class Window(NamedTuple):
    """Blocks that see only the latest `tokens` have pages of their own, which a session gives back as it goes."""

    tokens: int
    ledger: PageLedger


class Scheduler(Generic[Payload]):
    def __init__(self, ledger: PageLedger, prefill_tokens: int, pass_tokens: int) -> None:
        self.ledger = ledger
        self.window: Window | None = None
        # Where caches are not paged, pages only count: rows share none, and each has a state worth this many tokens.
        self.state_tokens: int | None = None
        self.sessions: dict[bytes, Session[Payload]] = {}
        self._prefill_tokens, self._pass_tokens = prefill_tokens, pass_tokens
        self._fairness, self._served_at = Fairness(), dict[str, float]()

    @property
    def running(self) -> int:
        return sum(not session.parked for session in self.sessions.values())

    @property
    def free_pages(self) -> int:
        """Those of parked sessions count, as anyone may take them."""
        return self.ledger.free + self.ledger.freed(each.table for each in self.sessions.values() if each.parked)

    def open(self, key: bytes, born: float, blocks: Blocks, now: float, peer: str = "") -> Session[Payload]:
        self.sessions[key] = Session(key, born, blocks, now, peer)
        return self.sessions[key]

    def inherit(self, session: Session[Payload], source: Session[Payload]) -> None:
        """Starts a new session with the cache of a parked one."""
        for (ledger, table, _), (_, theirs, _) in zip(self._holdings(session), self._holdings(source), strict=True):
            table[:] = ledger.share(theirs)
        session.length, session.sliding_start, source.active_at = source.length, source.sliding_start, session.active_at

    def cancel(self, session: Session[Payload], number: int) -> list[Job[Payload]]:
        """Drops the steps before `number`, and returns them. One that has begun runs on."""
        session.wanted_from = max(session.wanted_from, number)
        stale = [each for each, job in session.jobs.items() if each < number and job.copies is None]
        dropped = [session.jobs.pop(each) for each in stale]
        if session.next_number not in session.jobs:
            session.next_number, session.queued_since = max(session.next_number, session.wanted_from), None
        return dropped

    def close(self, session: Session[Payload]) -> None:
        if self.sessions.get(session.key) is session:
            del self.sessions[session.key]
            for ledger, table, _ in self._holdings(session):
                ledger.truncate(table, 0)

    def submit(self, session: Session[Payload], number: int, job: Job[Payload]) -> None:
        if number >= (due := max(session.next_number, session.wanted_from)) + MAX_STEPS_AHEAD:
            raise InvalidRequestError(f"step {number} is {MAX_STEPS_AHEAD} or more ahead of step {due}")
        if job.rows * pages_for(job.end + (self.state_tokens or 0)) > self.ledger.total:
            raise InvalidRequestError(
                f"{job.rows} rows of {job.end} tokens do not fit a cache of {self.ledger.total * PAGE_TOKENS} tokens"
            )
        if window := self.window:
            held = min(job.end, window.tokens + REWIND_TOKENS + PAGE_TOKENS + job.length)
            if job.rows * pages_for(held) > window.ledger.total:
                raise InvalidRequestError(f"{job.rows} rows of {held} tokens do not fit the cache of sliding blocks")
        session.jobs[number] = job

    def plan(self, now: float) -> Turn[Payload]:
        """Hands out pages, best claim first, then fills a pass. Evicted and invalid sessions are closed."""
        turn = Turn[Payload]()
        crowded, waiting = False, [each for each in self._with_work() if each.jobs[each.next_number].copies is None]
        ranks: Mapping[bytes, Rank] = {}
        if not self._has_plenty_for([session.jobs[session.next_number] for session in waiting]):
            ranks = self._fairness.rank((each.claim(now) for each in self.sessions.values()), self.ledger.total, now)
            waiting.sort(key=lambda session: ranks[session.key])
        for session in waiting:
            job = session.jobs[session.next_number]
            if session.key not in self.sessions:
                continue
            try:
                self._rewind(session, job)
            except ForgottenError:
                self.close(session)
                turn.evicted.append(session)
                continue
            except InvalidRequestError as error:
                self.close(session)
                turn.invalid.append((session, str(error)))
                continue
            # A newcomer does not overtake an older session that waits, which would only evict it again.
            if (session.length or not crowded) and (not ranks or self._make_room(session, job, ranks, now, turn)):
                job.copies, *sliding = (
                    ledger.extend(table, job.position - start, job.end - start)
                    for ledger, table, start in self._holdings(session)
                )
                job.sliding_copies = sliding[0] if sliding else []
                session.queued_since = None
                continue
            crowded = True
            if session.queued_since is None:
                session.queued_since = now
                turn.queued.append(session)
        turn.shares = self._fill_pass()
        return turn

    def record(self, share: Share[Payload], now: float) -> bool:
        """Notes that a share has been computed. Returns whether that completes its job."""
        session, job = share.session, share.job
        job.done, job.copies, job.sliding_copies, session.active_at = share.end, [], [], now
        self._served_at[session.peer] = now
        if job.done < job.length:
            return False
        del session.jobs[session.next_number]
        session.next_number = max(session.next_number + 1, session.wanted_from)
        session.length = job.end
        if window := self.window:
            pages = max(0, job.end - window.tokens - REWIND_TOKENS - session.sliding_start) // PAGE_TOKENS
            window.ledger.forget(session.sliding_table, pages)
            session.sliding_start += pages * PAGE_TOKENS
        return True

    def _holdings(self, session: Session[Payload]) -> list[tuple[PageLedger, PageTable, int]]:
        """Each ledger, the session's pages in it, and the position at which they start."""
        sliding = [(self.window.ledger, session.sliding_table, session.sliding_start)] if self.window else []
        return [(self.ledger, session.table, -(self.state_tokens or 0)), *sliding]

    def _has_plenty_for(self, jobs: list[Job[Payload]]) -> bool:
        """A quick test, which spares most turns from weighing claims."""
        if self.state_tokens is not None or self.window:
            return not jobs
        return sum(job.rows * (pages_for(job.length) + 1) for job in jobs) <= self.ledger.free

    def _with_work(self) -> list[Session[Payload]]:
        return [session for session in self.sessions.values() if session.next_number in session.jobs]

    def _rewind(self, session: Session[Payload], job: Job[Payload]) -> None:
        if job.rewound:
            return
        if job.position > session.length:
            raise InvalidRequestError(f"a step at position {job.position} leaves a gap after {session.length} tokens")
        if job.position == 0:
            session.sliding_start = 0
        elif self.window and session.sliding_start and job.position - self.window.tokens + 1 < session.sliding_start:
            raise ForgottenError
        elif any(row >= len(session.table) for row in job.order or ()):
            raise InvalidRequestError(f"the order {job.order} names a row outside a batch of {len(session.table)}")
        session.length = job.position
        for ledger, table, start in self._holdings(session):
            if job.position == 0 or (job.order is not None and self.state_tokens is not None):
                ledger.truncate(table, 0)
                table[:] = [[] for _ in (job.order if job.position and job.order else range(job.rows))]
                continue
            ledger.truncate(table, job.position - start)
            if job.position % PAGE_TOKENS and ledger.ends_in_a_shared_page(table):
                raise ForgottenError  # sessions share only whole pages, so that none waits for another's copy
            if job.order is not None:
                ledger.select(table, job.order)
        if len(session.table) != job.rows:
            raise InvalidRequestError(f"a step has {job.rows} rows, but its session has {len(session.table)}")
        job.rewound = True

    def _make_room(
        self, session: Session[Payload], job: Job[Payload], ranks: Mapping[bytes, Rank], now: float, turn: Turn[Payload]
    ) -> bool:
        def fits(victims: list[Session[Payload]]) -> bool:
            return all(
                ledger.needed(table, job.position - start, job.end - start)
                <= ledger.free + ledger.freed(self._holdings(victim)[nth][1] for victim in victims)
                for nth, (ledger, table, start) in enumerate(self._holdings(session))
            )

        if fits([]):
            return True
        holders = [other for other in self.sessions.values() if any(other.table)]
        idle = sorted(
            (each for each in holders if each.is_idle(now)), key=lambda each: (not each.parked, each.active_at)
        )
        outranked = [each for each in holders if ranks[each.key] > ranks[session.key] and not each.is_idle(now)]
        weaker = idle + sorted(outranked, key=lambda each: ranks[each.key], reverse=True)
        if not fits(weaker):
            return False
        victims = weaker[: bisect_left(range(len(weaker)), True, key=lambda count: fits(weaker[:count]))]
        for victim in victims:
            self.close(victim)
        turn.evicted += victims
        return True

    def _in_turn(self) -> list[Session[Payload]]:
        """Each peer's session that was served longest ago, then each peer's next."""
        sessions, count, places = sorted(self._with_work(), key=lambda each: each.active_at), Counter[str](), {}
        for session in sessions:
            places[session.key] = count[session.peer], self._served_at.get(session.peer, 0.0)
            count[session.peer] += 1
        self._served_at = {peer: self._served_at.get(peer, 0.0) for peer in count}
        return sorted(sessions, key=lambda session: places[session.key])

    def _fill_pass(self) -> list[Share[Payload]]:
        """Every waiting decode step, plus a bounded amount of prefill. Peers take turns, and so do their sessions."""
        shares: list[Share[Payload]] = []
        decode_rows, prefill_tokens, tokens = MAX_DECODE_ROWS, self._prefill_tokens, self._pass_tokens
        for session in self._in_turn():
            job = session.jobs[session.next_number]
            if job.copies is None or (shares and session.blocks != shares[0].session.blocks):
                continue
            budget = min(tokens, decode_rows if job.length == 1 else prefill_tokens)
            # The first in line always advances, even if one position of all its rows is over the budget.
            length = min(job.length - job.done, max(budget // job.rows, 0 if shares else 1))
            tokens -= length * job.rows
            if job.length == 1:
                decode_rows -= length * job.rows
            else:
                prefill_tokens -= length * job.rows
            if length:
                shares.append(Share(session, job, job.done, job.done + length))
        return shares
