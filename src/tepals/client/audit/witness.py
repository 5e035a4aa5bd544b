"""Other answers to what a hop was asked: from other servers, or from blocks loaded here."""

import asyncio
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from tepals.client.config import ClientConfig
from tepals.client.session.pipeline import Errand, Ring
from tepals.client.session.replay_log import Chunk, History
from tepals.client.swarm.pinned_adapter import PinnedAdapter
from tepals.client.swarm.servers import SwarmView
from tepals.core.audit import tolerance
from tepals.core.blocks import Blocks
from tepals.core.limits import PAGE_TOKENS
from tepals.core.pages import pages_for
from tepals.core.records import ServerRecord
from tepals.model.attention.batch import Segment
from tepals.model.checkpoint.checkpoint import Checkpoint
from tepals.model.loading import load_span
from tepals.model.lora.lora import Lora
from tepals.model.span import SpanSettings
from tepals.model.states.inputs import Inputs

_RETRIES = 3


@dataclass(frozen=True)
class Subject:
    """What an audit needs to know of the session."""

    view: SwarmView
    adapter: PinnedAdapter
    checkpoint: Checkpoint
    has_experts: bool
    born: float = field(default_factory=time.time)  # a witness is as old, lest it wait for its own session's pages


@dataclass(frozen=True)
class Opinion:
    peers: frozenset[str]  # empty for the client's own
    precisions: frozenset[str]
    outputs: Sequence[torch.Tensor]


def _copy(chunk: Chunk) -> Chunk:
    return replace(chunk, states=dict(chunk.states))


def finest_holders(records: Collection[ServerRecord], blocks: Blocks, enough: float = 0.0) -> list[ServerRecord]:
    """As precise a set of `records` as covers `blocks`, or one within the tolerance `enough`. Empty if none does."""
    holders = [record for record in records if blocks.overlaps(record.blocks)]
    for limit in sorted({max(enough, tolerance(record.precisions)) for record in holders}):
        chosen = [record for record in holders if tolerance(record.precisions) <= limit]
        if not blocks.gaps(record.blocks for record in chosen):
            return chosen
    return []


class Witness:
    """A session of its own, on some of `servers`. To them it looks like any other."""

    def __init__(
        self, subject: Subject, servers: Collection[ServerRecord], blocks: Blocks, settings: ClientConfig
    ) -> None:
        self._servers = {record.peer: record for record in servers}
        # It is carried from hop to hop, so that no server can spoil what another is asked.
        self._settings = replace(
            settings,
            allowed_servers=list(self._servers),
            use_server_to_server=False,
            show_route=False,
            route_timeout=0.0,
            max_retries=_RETRIES,
        )
        self._ring, self._peers = Ring(subject.view, History(), blocks, subject.adapter, subject.born), set[str]()

    async def ask(self, chunks: Sequence[Chunk]) -> Opinion:
        """The chunks continue those that it has been asked before."""
        errands = [Errand([_copy(chunk)], self._settings) for chunk in chunks]
        for errand in errands:
            self._ring.submit(errand)
        await asyncio.wrap_future(errands[-1].outputs)
        self._peers |= {span.peer_id for errand in errands for span in errand.route}
        precisions = frozenset(name for peer in self._peers for name in self._servers[peer].precisions)
        return Opinion(frozenset(self._peers), precisions, [errand.outputs.result()[0] for errand in errands])

    def close(self) -> None:
        self._ring.close()


def compute_here(
    checkpoint: Checkpoint, blocks: Blocks, lora: Lora | None, log: Sequence[Chunk], count: int
) -> Opinion:
    """The outputs for the last `count` chunks of `log`. One block is loaded at a time, in float32 on the CPU."""
    history, cases = History(), list[list[Chunk]]()
    for nth, chunk in enumerate(log):
        history.rewind(chunk.position)
        history.append([_copy(chunk)])
        if nth >= len(log) - count:
            cases.append(list(map(_copy, history.compact([blocks.start]))))
    tokens = max(case[-1].inputs.rows * pages_for(case[-1].end) * PAGE_TOKENS for case in cases)
    for block in blocks.split(len(blocks)):
        settings = SpanSettings(
            blocks=block, devices=(torch.device("cpu"),), dtype=torch.float32, cache_tokens=tokens, tuned=False
        )
        span = load_span(checkpoint, settings)
        for case in cases:
            width, memory, padded = pages_for(case[-1].end), dict[str, Any](), False
            table = [list(range(row * width, (row + 1) * width)) for row in range(case[-1].inputs.rows)]
            for chunk in case:
                inputs: Inputs = chunk.inputs.for_part(block, blocks, chunk.states.pop(block.start).float())
                padded |= inputs.mask is not None
                segment = Segment(inputs, chunk.position, table, padded=padded, memory=memory, lora=lora)
                (chunk.states[block.end],) = span.run([segment], block)
    wholes = (torch.cat([chunk.states[blocks.end] for chunk in case], 1) for case in cases)
    outputs = [whole[:, chunk.position :] for whole, chunk in zip(wholes, log[-count:], strict=True)]
    return Opinion(frozenset(), frozenset({"float32"}), outputs)
