"""The client's log of what each hop was fed, from which any hop can be rebuilt."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from tepals.core.errors import InvalidRequestError
from tepals.core.limits import MAX_PAYLOAD_BYTES
from tepals.model.states.inputs import Inputs

# A long step travels in chunks, so that all servers on the route work on it at once.
CHUNK_TOKENS = 64


@dataclass(eq=False)
class Chunk:
    """Consecutive positions of a session."""

    position: int
    inputs: Inputs  # to the session's first block
    states: dict[int, torch.Tensor]  # the hidden states known so far, by the block that they enter
    order: tuple[int, ...] | None = None  # how the rows of everything earlier are reordered first
    keep: int | None = None  # if the session's output is wanted only at this many positions, the last ones

    @property
    def end(self) -> int:
        return self.position + self.inputs.length

    def between(self, start: int, end: int) -> "Chunk":
        states = {block: hidden[:, start:end] for block, hidden in self.states.items()}
        inputs = self.inputs.between(start, end)
        later = self.inputs.length - start - inputs.length
        keep = None if self.keep is None else max(0, min(inputs.length, self.keep - later))
        return Chunk(self.position + start, inputs, states, None if start else self.order, keep)

    def forget_after(self, block: int) -> None:
        self.states = {edge: hidden for edge, hidden in self.states.items() if edge <= block}

    def split(self) -> list["Chunk"]:
        """Pieces that are small enough to pipeline, and to fit a frame."""
        hidden, prompts = self.inputs.hidden, self.inputs.prompts
        position_bytes = hidden[:, 0].nbytes + 10 * len(hidden) + (0 if prompts is None else prompts[:, :, 0].nbytes)
        if position_bytes > MAX_PAYLOAD_BYTES:
            raise InvalidRequestError(
                f"One position of this step takes {position_bytes} bytes, and the limit is {MAX_PAYLOAD_BYTES}. "
                "Use fewer rows"
            )
        size = max(1, min(CHUNK_TOKENS // len(hidden), MAX_PAYLOAD_BYTES // position_bytes))
        if self.inputs.length <= size:
            return [self]
        return [self.between(start, start + size) for start in range(0, self.inputs.length, size)]


def compose(first: Sequence[int] | None, then: Sequence[int] | None) -> tuple[int, ...] | None:
    """The one reordering that equals two in a row. None leaves rows as they are."""
    if first is None or then is None:
        only = then if first is None else first
        return None if only is None else tuple(only)
    return tuple(first[row] for row in then)


class History:
    """Reorderings are noted, and carried out only for a replay: beam search would otherwise copy the log each step."""

    def __init__(self) -> None:
        self._chunks: list[Chunk] = []
        self._last_order: tuple[int, ...] | None = None  # applies to all chunks; left by ones that were rewound away

    @property
    def end(self) -> int:
        return self._chunks[-1].end if self._chunks else 0

    def forget_after(self, block: int) -> None:
        for chunk in self._chunks:
            chunk.forget_after(block)

    def append(self, chunks: Sequence[Chunk]) -> None:
        chunks[0].order, self._last_order = compose(self._last_order, chunks[0].order), None
        self._chunks += chunks

    def rewind(self, position: int) -> None:
        while self._chunks and self._chunks[-1].position >= position:
            self._last_order = compose(self._chunks.pop().order, self._last_order)
        if not self._chunks:
            self._last_order = None
        elif (last := self._chunks[-1]).end > position:
            self._chunks[-1] = last.between(0, position - last.position)

    def compact(self, blocks: Collection[int]) -> list[Chunk]:
        """Rewrites the log as few chunks with no reorderings, which keep only the states that enter `blocks`."""
        known = [block for block in blocks if all(block in chunk.states for chunk in self._chunks)]
        compacted = []
        for plain, run in itertools.groupby(self._settled(known), lambda chunk: chunk.inputs.prompts is None):
            for chunk in [_joined(list(run))] if plain else run:
                compacted += chunk.split()
        self._chunks, self._last_order = compacted, None
        return list(compacted)

    def _settled(self, blocks: Collection[int]) -> Iterator[Chunk]:
        """The chunks, with their rows as they are now."""
        settled, order = [], self._last_order
        for chunk in reversed(self._chunks):
            inputs, states = chunk.inputs, {block: chunk.states[block] for block in blocks}
            if order is not None:
                rows = torch.tensor(order)
                inputs, states = inputs.select(rows), {block: hidden[rows] for block, hidden in states.items()}
            settled.append(Chunk(chunk.position, inputs, states, keep=0))
            order = compose(chunk.order, order)
        return reversed(settled)


def _joined(chunks: Sequence[Chunk]) -> Chunk:
    states = {block: torch.cat([chunk.states[block] for chunk in chunks], 1) for block in chunks[0].states}
    inputs = Inputs(
        states[min(states)], position_ids=torch.cat([chunk.inputs.positions(chunk.position) for chunk in chunks], 1)
    )
    if any(chunk.inputs.mask is not None for chunk in chunks):
        inputs = replace(inputs, mask=torch.cat([chunk.inputs.attended() for chunk in chunks], 1).to(torch.uint8))
    if any(chunk.inputs.long_rope is not None for chunk in chunks):
        inputs = replace(
            inputs, long_rope=torch.cat([chunk.inputs.is_long_rope() for chunk in chunks], 1).to(torch.uint8)
        )
    return Chunk(chunks[0].position, inputs, states, keep=0)
