"""The stand-in that transformers takes for a model's KV cache. The real one is on the servers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch

from tepals.client.hf.window_head import WindowHead
from tepals.client.session.session import InferenceSession
from tepals.client.speculation.lookahead import Drafting, Lookahead, speculator_of
from tepals.client.speculation.proposers import Proposer, SamplerState
from tepals.core.errors import InvalidRequestError
from tepals.model.families.introspect import CountingCache


class RemoteCache(CountingCache):
    def __init__(self, session: InferenceSession, *, resuming: bool = False) -> None:
        """With `resuming`, `generate` is about to continue the session's conversation."""
        super().__init__(lambda: session.position)
        self.session = session
        self._resuming = resuming
        self.reordered = False
        self.lookahead: Lookahead | None = None
        self.head: WindowHead | None = None  # while there may be drafts

    def __deepcopy__(self, memo: dict[int, Any]) -> NoReturn:
        raise InvalidRequestError("A remote cache cannot be copied. To reuse a prefix, rewind with cache.crop(-tokens)")

    def before_step(self, rows: int) -> None:
        """Repeats the session's rows, if a conversation that resumes fans out into several beams or samples a row."""
        held = self.session.cursor.rows
        if self._resuming and self.session.position and rows > held and rows % held == 0:
            self.batch_repeat_interleave(rows // held)
        self._resuming = False

    def get_max_length(self, layer_idx: int | None = None) -> int:
        return self.session.max_length or -1

    def reset(self) -> None:
        self.session.position = 0

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise InvalidRequestError(f"crop takes minus the number of tokens to remove, not {tokens_to_remove}")
        self.session.rewind(max(0, self.session.position + int(tokens_to_remove)))

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.session.reorder(beam_idx)
        self.reordered = True

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.session.reorder(torch.arange(self.session.cursor.rows).repeat_interleave(repeats))

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self.session.reorder(torch.arange(self.session.cursor.rows)[indices.cpu()])


@contextmanager
def looking_ahead(
    model: Any, cache: Any, drafting: Drafting, text: Sequence[int], sampler: SamplerState | None, end: int
) -> Iterator[None]:
    """Turns on speculative decoding for calls with this cache. `text` is the prompt; feeding stops at `end`."""
    # A cache that is not paged would have to be replayed after each rejected draft.
    if (sampler and not drafting.most) or not isinstance(cache, RemoteCache) or not model.config.paged:
        yield
        return
    pace = speculator_of(cache.session.sequence_manager).pace
    proposer = Proposer(text if drafting.most else (), pace, drafting.drafter, sampler, model.config.vocab_size)
    cache.lookahead = Lookahead(cache.session, model.embed_tokens_at, proposer, pace, end, drafting.most)
    if drafting.most and hasattr(model, "lm_head"):
        cache.head = WindowHead(model.lm_head, model.ln_f, cache.lookahead)
    try:
        yield
    finally:
        cache.lookahead.close()
        cache.lookahead = cache.head = None
