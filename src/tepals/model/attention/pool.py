"""The memory of a span's paged KV cache. `core/pages.py` keeps track of who holds which page."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from tepals.core.errors import InvalidRequestError
from tepals.core.limits import PAGE_TOKENS
from tepals.model.faults import is_device_error
from tepals.model.transfers import upload


class SlidingPool(NamedTuple):
    """The blocks with a sliding window, and the smaller pool that they use."""

    pool: "PagePool"
    blocks: Collection[int]


class PagePool:
    """Keys and values for every session, by slot: page p holds the slots from `p * PAGE_TOKENS` on.

    A slot is always written before it is read, so the memory starts uninitialised. On a CPU, pages that no session has
    used therefore cost nothing.
    """

    def __init__(self, pages: int, device: torch.device, window: int = 0, sliding: SlidingPool | None = None) -> None:
        self.pages = pages
        self.device = device
        self.window = window  # how many tokens back its blocks see. 0 is all
        self.sliding = sliding
        self.attended = torch.ones(pages * PAGE_TOKENS, dtype=torch.bool, device=device)  # False for padding
        self.blocks: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # each [slots, heads, head size]

    def of_block(self, block: int, keys: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The block's keys and values. They are allocated like the first given, so no family needs a formula."""
        if block not in self.blocks:
            self.blocks[block] = self._allocate(keys), self._allocate(values)
        return self.blocks[block]

    def pool_of(self, block: int) -> "PagePool":
        """This pool, or the sliding one if the block uses that."""
        return self.sliding.pool if self.sliding and block in self.sliding.blocks else self

    def copy_pages(self, copies: Sequence[tuple[int, int]]) -> None:
        """Carries out copy-on-write, in every block. Each copy is (from, to)."""
        if copies:
            sources, targets = upload(torch.tensor(copies), self.device).unbind(1)
            for tensor in [self.attended, *(tensor for pair in self.blocks.values() for tensor in pair)]:
                paged = tensor.view(self.pages, -1)
                paged.index_copy_(0, targets, paged.index_select(0, sources))

    def _allocate(self, like: torch.Tensor) -> torch.Tensor:
        try:
            return torch.empty((self.pages * PAGE_TOKENS, *like.shape[1:]), dtype=like.dtype, device=self.device)
        except RuntimeError as error:
            if is_device_error(error):
                raise
            raise InvalidRequestError(
                f"A cache of {self.pages * PAGE_TOKENS} tokens does not fit on {self.device}. Lower --attn_cache_tokens"
            ) from None
