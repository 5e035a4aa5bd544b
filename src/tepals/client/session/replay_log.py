"""The replay log: the client's record of what each hop was fed, from which any hop's KV cache can be rebuilt."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from tepals.core.errors import InvalidRequestError
from tepals.core.limits import MAX_PAYLOAD_BYTES
from tepals.model.states.inputs import Inputs

# A long step travels in chunks, so that all servers on the route work on it at once.
CHUNK_TOKENS = 64


@dataclass(eq=False)
class Chunk:
    """Consecutive positions of a session: the unit that the client sends to a hop, and logs."""

    position: int
    inputs: Inputs  # to the session's first block
    states: dict[int, torch.Tensor]  # the hidden states known so far, by the block that they enter
    order: tuple[int, ...] | None = None  # first, row i of the cache becomes a copy of row order[i], as beams need
    keep: int | None = None  # if the session's output is wanted only at this many positions, the last ones

    @property
    def end(self) -> int:
        return self.position + self.inputs.length

    @property
    def max_length(self) -> int:
        """The most positions like this one's that are sent together: few enough to pipeline, and to fit a frame."""
        hidden, prompts = self.inputs.hidden, self.inputs.prompts
        position_bytes = hidden[:, 0].nbytes + 10 * len(hidden) + (0 if prompts is None else prompts[:, :, 0].nbytes)
        if position_bytes > MAX_PAYLOAD_BYTES:
            raise InvalidRequestError(
                f"One position of this step takes {position_bytes} bytes, and the limit is {MAX_PAYLOAD_BYTES}. "
                "Use fewer rows"
            )
        return max(1, min(CHUNK_TOKENS // len(hidden), MAX_PAYLOAD_BYTES // position_bytes))

    def between(self, start: int, end: int) -> "Chunk":
        """A view of positions `start:end`, counted from the chunk's first."""
        states = {block: hidden[:, start:end] for block, hidden in self.states.items()}
        inputs = self.inputs.between(start, end)
        later = self.inputs.length - start - inputs.length
        keep = None if self.keep is None else max(0, min(inputs.length, self.keep - later))
        return Chunk(self.position + start, inputs, states, None if start else self.order, keep)

    def split(self) -> list["Chunk"]:
        size = self.max_length
        return self.cut(range(size, self.inputs.length, size))

    def cut(self, edges: Sequence[int]) -> list["Chunk"]:
        """The pieces between `edges`, which are counted from the chunk's first position."""
        pairs = itertools.pairwise([0, *edges, self.inputs.length])
        return [self.between(start, end) for start, end in pairs] if edges else [self]

    def forget_after(self, block: int) -> None:
        self.states = {edge: hidden for edge, hidden in self.states.items() if edge <= block}


def compose(first: Sequence[int] | None, then: Sequence[int] | None) -> tuple[int, ...] | None:
    """The one reordering of rows that equals two in a row. None leaves rows as they are."""
    if first is None or then is None:
        only = then if first is None else first
        return None if only is None else tuple(only)
    return tuple(first[row] for row in then)


class ReplayLog:
    """Reorderings are noted, and carried out only for a replay: beam search would otherwise copy the log each step."""

    def __init__(self) -> None:
        self._chunks: list[Chunk] = []
        self._last_order: tuple[int, ...] | None = None  # applies to all chunks; left by ones that were rewound away

    def __iter__(self) -> Iterator[Chunk]:
        return iter(self._chunks)

    @property
    def end(self) -> int:
        return self._chunks[-1].end if self._chunks else 0

    def append(self, chunks: Sequence[Chunk]) -> None:
        chunks[0].order = compose(self._last_order, chunks[0].order)
        self._last_order = None
        self._chunks += chunks

    def replace(self, chunks: Iterable[Chunk]) -> None:
        self._chunks = list(chunks)
        self._last_order = None

    def rewind(self, position: int) -> None:
        while self._chunks and self._chunks[-1].position >= position:
            self._last_order = compose(self._chunks.pop().order, self._last_order)
        if not self._chunks:
            self._last_order = None
        elif (last := self._chunks[-1]).end > position:
            self._chunks[-1] = last.between(0, position - last.position)

    def compacted(self, edges: Collection[int]) -> list[Chunk]:
        """The log as full-sized chunks with no reorderings, which have only the states that enter the blocks `edges`.

        A chunk that is already so is not copied again.
        """
        known = [edge for edge in edges if all(edge in chunk.states for chunk in self._chunks)]
        compacted = []
        for has_prompts, run in itertools.groupby(self._reordered(known), lambda each: each.inputs.prompts is not None):
            chunks = list(run)
            compacted += [piece for chunk in chunks for piece in chunk.split()] if has_prompts else _regrouped(chunks)
        return compacted

    def _reordered(self, edges: Collection[int]) -> Iterator[Chunk]:
        """New chunks, with their rows as they are after all later reorderings."""
        reordered = []
        order = self._last_order
        for chunk in reversed(self._chunks):
            inputs = chunk.inputs
            states = {edge: chunk.states[edge] for edge in edges}
            if order is not None:
                rows = torch.tensor(order)
                inputs = inputs.select(rows)
                states = {edge: hidden[rows] for edge, hidden in states.items()}
            reordered.append(Chunk(chunk.position, inputs, states, keep=0))
            order = compose(chunk.order, order)
        return reversed(reordered)


def _regrouped(chunks: Sequence[Chunk]) -> list[Chunk]:
    """Consecutive chunks, cut and joined so that each ends where the position is a multiple of their full size."""
    size = chunks[0].max_length
    pieces = (
        piece for chunk in chunks for piece in chunk.cut(range(size - chunk.position % size, chunk.inputs.length, size))
    )
    return [_joined(list(group)) for _, group in itertools.groupby(pieces, lambda piece: piece.position // size)]


def _joined(chunks: Sequence[Chunk]) -> Chunk:
    """A chunk that owns its memory. A view would keep all of a long prompt alive, uncounted, in the prefix cache."""
    tensors = chunks[0].inputs.hidden, *chunks[0].states.values()
    if len(chunks) == 1 and all(each.untyped_storage().nbytes() == each.nbytes for each in tensors):
        return chunks[0]
    states = {edge: torch.cat([chunk.states[edge] for chunk in chunks], 1) for edge in chunks[0].states}
    position_ids = torch.cat([chunk.inputs.positions(chunk.position) for chunk in chunks], 1)
    inputs = Inputs(states[min(states)], position_ids=position_ids)
    if any(chunk.inputs.mask is not None for chunk in chunks):
        inputs = replace(inputs, mask=torch.cat([chunk.inputs.attended() for chunk in chunks], 1).byte())
    if any(chunk.inputs.long_rope is not None for chunk in chunks):
        inputs = replace(inputs, long_rope=torch.cat([chunk.inputs.is_long_rope() for chunk in chunks], 1).byte())
    return Chunk(chunks[0].position, inputs, states, keep=0)
