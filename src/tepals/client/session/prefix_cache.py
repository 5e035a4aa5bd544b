"""Finished sessions whose caches the servers may still have. A new one that begins alike starts from there.

They are matched by the hidden states that they were fed, so images and tuned prompts need no rule of their own.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from tepals.client.session.hop import Hop
from tepals.client.session.replay_log import Chunk
from tepals.client.swarm.pinned_adapter import PinnedAdapter
from tepals.core.blocks import Blocks
from tepals.core.limits import PAGE_TOKENS
from tepals.core.routing import RemoteSpan

LEAST_TOKENS = 64  # a shorter prefix is not worth tying a session to a route
MAX_PARKED, MAX_PARKED_BYTES = 32, 512 << 20  # the bytes are those of their logs, on the client


class Kind(NamedTuple):
    """Only sessions of one kind share anything."""

    scope: str  # whose they are
    blocks: Blocks
    compression: str | None
    strict: bool  # every result was audited


@dataclass(eq=False)
class Parked:
    kind: Kind
    adapter: PinnedAdapter
    hops: Sequence[Hop]
    chunks: Sequence[Chunk]
    used: Collection[RemoteSpan]  # all that ever computed some of it

    @property
    def nbytes(self) -> int:
        return sum(hidden.nbytes for chunk in self.chunks for hidden in chunk.states.values())

    def shared_with(self, other: Sequence[Chunk]) -> int:
        """How many positions are alike, in whole pages. Both are cut at the same places."""
        shared = 0
        for ours, theirs in zip(self.chunks, other, strict=False):
            shared += (alike := _alike(ours, theirs))
            if alike < ours.inputs.length:
                break
        return shared - shared % PAGE_TOKENS


def is_plain(chunk: Chunk) -> bool:
    return chunk.inputs.rows == 1 and chunk.inputs.prompts is None and chunk.inputs.mask is None


def _alike(*chunks: Chunk) -> int:
    length = min(chunk.inputs.length for chunk in chunks)
    a, b = (chunk.inputs.between(0, length) for chunk in chunks)
    if a.hidden.dtype != b.hidden.dtype:
        return 0
    same = (a.hidden == b.hidden).all(2) & (a.is_long_rope() == b.is_long_rope())
    same &= a.positions(chunks[0].position) == b.positions(chunks[1].position)
    return int(torch.cumprod(same[0], 0).sum())


class Prefixes:
    """Lives on the client's event loop."""

    def __init__(self) -> None:
        self._parked: list[Parked] = []  # the least recently used first

    def add(self, new: Parked) -> None:
        for hop in new.hops:
            hop.park()
        for old in self._alive():
            if not old.adapter.is_same(new.adapter):
                if old.adapter.lora:  # a copy of weights that training has since changed
                    self._drop(old)
            elif old.kind == new.kind and old.shared_with(new.chunks) > old.chunks[-1].end - PAGE_TOKENS:
                self._drop(old)
        self._parked.append(new)
        while len(self._parked) > MAX_PARKED or sum(each.nbytes for each in self._parked) > MAX_PARKED_BYTES:
            self._drop(self._parked[0])

    def best(
        self, kind: Kind, adapter: PinnedAdapter, chunks: Sequence[Chunk], usable: Collection[str]
    ) -> tuple[Parked, int] | None:
        """The longest prefix of `chunks` that only `usable` servers have had a part in, and its length."""
        alike = (each for each in self._alive() if each.kind == kind and each.adapter.is_same(adapter))
        fit = (each for each in alike if all(span.peer_id in usable for span in each.used))
        found = max(((each, each.shared_with(chunks)) for each in fit), key=lambda pair: pair[1], default=None)
        if found is None or found[1] < LEAST_TOKENS:
            return None
        self._parked.sort(key=lambda each: each is found[0])
        return found

    def forget(self, peer: str) -> None:
        for spoiled in [each for each in self._parked if any(span.peer_id == peer for span in each.used)]:
            self._drop(spoiled)

    def _alive(self) -> list[Parked]:
        for lost in [each for each in self._parked if any(hop.fault or hop.leaving for hop in each.hops)]:
            self._drop(lost)
        return list(self._parked)

    def _drop(self, parked: Parked) -> None:
        self._parked.remove(parked)
        for hop in parked.hops:
            hop.close()
