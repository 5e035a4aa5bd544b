"""Nudges: small changes to a session's inputs, which show how much of a disagreement MoE routing explains.

At a near tie, rounding can send a token to another expert. Its output then moves by many tolerances, and through
attention so may those of all later tokens. By distances alone that looks like a lie. But a tie that rounding can tip, a
nudge can tip too, and the witness then differs as much from itself as from the audited server.
"""

from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from tepals.client.audit.witness import AuditContext, Witness
from tepals.client.config import ClientConfig
from tepals.client.session.replay_log import Chunk
from tepals.core.audit import NUDGE_PAIRS, nudge_size
from tepals.core.blocks import Blocks
from tepals.core.records import ServerRecord


class Nudge(NamedTuple):
    """Scales each channel up or down by `size`. As with rounding, equal tokens are changed equally."""

    seed: int
    size: float

    def __call__(self, hidden: torch.Tensor) -> torch.Tensor:
        signs = torch.randn(hidden.shape[-1], generator=torch.Generator().manual_seed(self.seed)).sign()
        return (hidden * (1 + self.size * signs)).to(hidden.dtype)

    def apply(self, chunks: Sequence[Chunk], blocks: Blocks) -> list[Chunk]:
        """Nudged copies of the chunks of a session on `blocks`."""
        inputs = (replace(chunk.inputs, hidden=self(chunk.inputs.hidden)) for chunk in chunks)
        return [
            replace(chunk, inputs=own, states={blocks.start: own.hidden})
            for chunk, own in zip(chunks, inputs, strict=True)
        ]


def nudges(tolerance: float) -> list[Nudge]:
    """The nudges to try, in order. They come in opposite pairs, one of which pushes a tie the other way."""
    return [Nudge(seed, sign * nudge_size(tolerance)) for seed in range(NUDGE_PAIRS) for sign in (1, -1)]


class NudgedWitness(Witness):
    """A witness that is fed nudged inputs. It computes only when asked, and remembers its `latest` outputs."""

    def __init__(
        self,
        context: AuditContext,
        records: Collection[ServerRecord],
        blocks: Blocks,
        settings: ClientConfig,
        nudge: Nudge,
        latest: int,
    ) -> None:
        super().__init__(context, records, blocks, settings)
        self._blocks = blocks
        self._nudge = nudge
        self._outputs = deque[torch.Tensor](maxlen=latest)
        self._asked = 0

    async def catch_up(self, chunks: Sequence[Chunk]) -> list[torch.Tensor]:
        """The latest outputs, given all the session's chunks so far."""
        if new := chunks[self._asked :]:
            self._outputs += (await self.ask(self._nudge.apply(new, self._blocks))).outputs
            self._asked = len(chunks)
        return list(self._outputs)
