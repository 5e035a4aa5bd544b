"""What a client has seen of servers for itself: failures, load, real speeds and audits. Records are only claims."""

import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from random import SystemRandom

from msgspec.structs import replace

from tepals.client.config import ClientConfig
from tepals.core.audit import sessions_until_audit, sessions_until_first_audit
from tepals.core.blocks import Blocks
from tepals.core.records import ServerRecord
from tepals.core.retry import Ban
from tepals.core.routing import Candidate, RemoteSpan, prompt_seconds

_UNKNOWN_RTT = 0.25
_MEMORY_SECONDS = 120.0  # how long a measured time or a broken link is believed
_SPOILED_SECONDS = 3600.0
_BUSY_SECONDS = 5.0
_SMOOTHING = 0.2
_FAILED_FORWARDS = 2  # before a link is given up. The first may only have overtaken the opening of its session
_RANDOM = SystemRandom()

# Added to a step's time, so that a server is used only if no route avoids it.
_BUSY_PENALTY, _BAN_PENALTY = 1e2, 1e4


@dataclass
class _Seen:
    ban: Ban = field(default_factory=Ban)
    busy_until: float = 0.0
    rtt: float = _UNKNOWN_RTT
    block_seconds: float = 0.0
    timed_at: float = 0.0
    sessions_until_audit: float | None = None
    spoiled_at: float = 0.0  # when what another server forwarded to it was last found to be wrong
    unaudited_at: float = 0.0
    failed_forwards: dict[str, list[float]] = field(default_factory=dict)  # their times, by receiver


_NOTHING_SEEN = _Seen()


class Reputation:
    def __init__(self, records: Mapping[str, ServerRecord]) -> None:
        """`records` is the live mapping of the directory, by peer."""
        self._records = records
        self._seen: dict[str, _Seen] = {}
        # These outlast records, so that a server cannot clear its name by staying away for a while.
        self._wrong: set[str] = set()
        self._disputed: dict[str, Blocks] = {}

    def forget_departed(self) -> None:
        self._seen = {peer: seen for peer, seen in self._seen.items() if peer in self._records}

    def candidates(
        self, records: Iterable[ServerRecord], tokens: int, lost: Mapping[str, int], prompt_tokens: int = 0
    ) -> list[Candidate]:
        """Prices servers for a step that needs `tokens` of KV cache, and has `lost` some of them so many times."""
        found = []
        for record in records:
            seen = self._seen.get(record.peer, _NOTHING_SEEN)
            candidate = Candidate.announced(record, seen.rtt, prompt_tokens)
            if seen is not _NOTHING_SEEN or record.free_tokens < tokens or record.peer in lost:
                is_full, upload = record.free_tokens < tokens, prompt_seconds(record, prompt_tokens)
                candidate = self._as_seen(candidate, seen, lost.get(record.peer, 0), is_full, upload)
            found.append(candidate)
        return found

    def travel_seconds(self, route: Sequence[RemoteSpan], direct: bool) -> float:
        """What a step spends on links. A link that nobody has measured is taken to be like the slower of its ends'."""
        peers = [span.peer_id for span in route if span.peer_id in self._records]
        rtts = {peer: self._read(peer).rtt for peer in peers}
        if not peers or _UNKNOWN_RTT in rtts.values():
            return 0.0

        def between(a: str, b: str) -> float:
            by_client = rtts[a] + rtts[b]
            return min(self._records[a].next_rtts.get(b, max(rtts[a], rtts[b])), by_client) if direct else by_client

        return (rtts[peers[0]] + sum(between(a, b) for a, b in pairwise(peers)) + rtts[peers[-1]]) / 2

    def upload_seconds(self, route: Sequence[RemoteSpan]) -> float:
        return sum(record.upload_seconds for span in route if (record := self._records.get(span.peer_id)))

    def is_banned(self, peer: str) -> bool:
        return peer in self._records and self._read(peer).ban.holds(self._records[peer].issued, time.time())

    def banned(self) -> set[str]:
        return {peer for peer, seen in self._seen.items() if seen.ban.failures and self.is_banned(peer)}

    def is_busy(self, peer: str) -> bool:
        return time.time() < self._read(peer).busy_until

    def can_forward(self, sender: str, receiver: str) -> bool:
        if time.time() - self._read(receiver).spoiled_at < _SPOILED_SECONDS:
            return False
        failures = self._read(sender).failed_forwards.get(receiver, [])
        return len(failures) < _FAILED_FORWARDS or time.time() - failures[0] > _MEMORY_SECONDS

    def note_failure(self, peer: str, settings: ClientConfig) -> None:
        # Many sessions lose a server at the same moment, and that is one failure.
        if time.time() - (seen := self._edit(peer)).ban.since > settings.min_backoff:
            seen.ban = seen.ban.renewed(settings, time.time())

    def note_success(self, peer: str) -> None:
        if self._read(peer).ban.failures:
            self._edit(peer).ban = Ban()

    def note_busy(self, peer: str) -> None:
        self._edit(peer).busy_until = time.time() + _BUSY_SECONDS

    def note_failed_forward(self, sender: str, receiver: str) -> None:
        failures = self._edit(sender).failed_forwards
        failures[receiver] = [*failures.get(receiver, ()), time.time()][-_FAILED_FORWARDS:]

    def note_rtt(self, peer: str, seconds: float) -> None:
        self._edit(peer).rtt = seconds

    def note_step(self, span: RemoteSpan, previous: str | None, seconds: float) -> None:
        """Times a hop: its output came `seconds` after that of the server `previous`, or after the step began."""
        seen = self._edit(span.peer_id)
        travel = seen.rtt
        if previous is not None and previous in self._records:
            rtt = self._read(previous).rtt
            travel = (self._records[previous].next_rtts.get(span.peer_id, rtt) + seen.rtt - rtt) / 2
        # However the links were guessed, a hop is never free.
        observed = max(seconds - travel, 1e-4) / (span.end - span.start)
        is_fresh = time.time() - seen.timed_at < _MEMORY_SECONDS
        seen.block_seconds += (_SMOOTHING if is_fresh else 1.0) * (observed - seen.block_seconds)
        seen.timed_at = time.time()

    def is_wrong(self, peer: str) -> bool:
        """Whether an audit has shown that the server computes wrongly. It is then never used again."""
        return peer in self._wrong

    def is_disputed(self, peer: str, blocks: Blocks) -> bool:
        return peer in self._disputed and blocks.overlaps(self._disputed[peer])

    def count_towards_audit(self, peer: str, rate: float) -> bool:
        """Counts a new hop on the server, and returns whether it is the one to audit."""
        if not rate or peer not in self._records:
            return False
        seen = self._edit(peer)
        if seen.sessions_until_audit is None:
            seen.sessions_until_audit = sessions_until_first_audit(rate, _RANDOM)
        seen.sessions_until_audit = min(seen.sessions_until_audit, 2 / rate - 1) - 1
        if is_due := seen.sessions_until_audit <= 0:
            seen.sessions_until_audit += sessions_until_audit(rate, _RANDOM)
        return is_due

    def note_wrong(self, peers: Collection[str]) -> None:
        """Notes a wrong result. If several servers had a part in it, each is audited at its next hop instead."""
        if len(peers) == 1:
            self._wrong.update(peers)
        for peer in peers:
            self._edit(peer).sessions_until_audit = 0

    def note_spoiled(self, peer: str) -> None:
        """Notes that the server was forwarded wrong inputs. The client then feeds it, so its next audit is certain."""
        seen = self._edit(peer)
        seen.spoiled_at = time.time()
        seen.sessions_until_audit = 0

    def note_unaudited(self, peers: Collection[str]) -> None:
        """Notes that an audit never got its copies. Holding those back must be no way to escape one."""
        for peer in peers:
            seen = self._edit(peer)
            seen.unaudited_at = time.time()
            seen.sessions_until_audit = 0

    def may_defer(self, peer: str) -> bool:
        return time.time() - self._read(peer).unaudited_at > _SPOILED_SECONDS

    def note_dispute(self, peers: Collection[str], blocks: Blocks) -> None:
        self._disputed |= dict.fromkeys(peers, blocks)

    def note_agreement(self, peers: Collection[str], blocks: Blocks) -> None:
        for peer in peers:
            if self.is_disputed(peer, blocks):
                del self._disputed[peer]

    def _read(self, peer: str) -> _Seen:
        return self._seen.get(peer, _NOTHING_SEEN)

    def _edit(self, peer: str) -> _Seen:
        if peer not in self._seen:
            self._seen[peer] = _Seen()
        return self._seen[peer]

    def _as_seen(self, candidate: Candidate, seen: _Seen, lost: int, is_full: bool, upload: float) -> Candidate:
        peer = candidate.peer
        penalty = _BAN_PENALTY * seen.ban.failures * self.is_banned(peer)
        penalty += _BUSY_PENALTY * (lost + (self.is_busy(peer) or is_full))
        if time.time() - seen.timed_at < _MEMORY_SECONDS:
            candidate = replace(candidate, block_seconds=seen.block_seconds, wait_seconds=upload)
        links = {other: rtt for other, rtt in candidate.next_rtts.items() if self.can_forward(peer, other)}
        return replace(candidate, wait_seconds=candidate.wait_seconds + penalty, next_rtts=links)
