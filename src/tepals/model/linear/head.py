"""Puts a client's LM head on a tuned kernel. With tied embeddings, the two take no more than one float32 table."""

import torch
from torch import nn
from torch.nn.functional import embedding
from transformers import PreTrainedModel

from tepals.model.linear.autotune import HEAD_WORKLOAD, tune
from tepals.model.linear.kernels import KERNELS, Kernel, KernelLinear, Native, Packed16


class NarrowEmbedding(nn.Module):
    """An embedding table stored in 16 bits, for values that lose nothing there. It outputs the model's dtype."""

    like: torch.Tensor  # empty; follows the model's dtype
    bits: torch.Tensor  # as integers, so that a change of the model's dtype leaves it alone

    def __init__(self, table: torch.Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim = table.shape
        self.stored_as = table.dtype
        self.register_buffer("bits", table.view(torch.int16), persistent=False)
        self.register_buffer("like", torch.empty(0, dtype=dtype), persistent=False)

    @property
    def weight(self) -> torch.Tensor:
        """A copy of the table, in the model's dtype."""
        return self.bits.view(self.stored_as).to(self.like.dtype)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return embedding(ids, self.bits.view(self.stored_as)).to(self.like.dtype)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, stored as {self.stored_as}"


def tune_head(model: PreTrainedModel, fingerprint: str) -> None:
    """Moves the model's LM head to the quickest kernel, and stores tied embeddings in 16 bits to make room."""
    head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
    tied = head.weight is embeddings.weight
    # Repacking a tied head makes a second copy of the table, so both copies must fit in 16 bits.
    narrow = _narrowed(head.weight) if tied and type(embeddings) is nn.Embedding else None
    if tied and narrow is None:
        return
    holder = nn.ModuleDict({"head": head})
    tune(holder, fingerprint, HEAD_WORKLOAD, [Kernel, Packed16, Native] if tied else KERNELS)
    if isinstance(holder["head"], KernelLinear):
        model.set_output_embeddings(holder["head"])
        if narrow is not None:
            model.set_input_embeddings(NarrowEmbedding(narrow, head.weight.dtype))


def _narrowed(table: torch.Tensor) -> torch.Tensor | None:
    """The float32 `table` in 16 bits, if that changes no value."""
    if table.dtype == torch.float32:
        for dtype in (torch.bfloat16, torch.float16):
            narrow = table.detach().to(dtype)
            if all(map(torch.equal, map(torch.Tensor.float, narrow.split(4096)), table.split(4096))):
                return narrow
    return None
