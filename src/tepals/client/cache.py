"""What transformers takes for a model's KV cache. The real one is on the servers."""

from typing import Any, NoReturn

import torch
from transformers import Cache

from tepals.client.session import InferenceSession
from tepals.core.errors import InvalidRequestError


class RemoteCache(Cache):
    def __init__(self, session: InferenceSession, *, fans_out: bool = False) -> None:
        """With `fans_out`, the next step may have a multiple of the session's rows, as beams and samples do."""
        super().__init__(layers=[])
        self.session, self._fans_out = session, fans_out
        self.reordered = False

    def __deepcopy__(self, memo: dict[int, Any]) -> NoReturn:
        raise InvalidRequestError("A remote cache cannot be copied. To reuse a prefix, rewind with cache.crop(-tokens)")

    def fit_rows(self, rows: int) -> None:
        held = self.session.rows
        if self._fans_out and self.session.position and rows > held and rows % held == 0:
            self.batch_repeat_interleave(rows // held)
        self._fans_out = False

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.session.position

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
        self.session.reorder(torch.arange(self.session.rows).repeat_interleave(repeats))

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        self.session.reorder(torch.arange(self.session.rows)[indices.cpu()])
