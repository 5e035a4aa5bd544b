"""Input embeddings that hold no table, and read each token's row from the checkpoint."""

import torch
from torch import nn

from tepals.model.linear.table import HoldsUnread, UnreadParameter


class StoredEmbedding(HoldsUnread, nn.Embedding):
    """Stands in for a family's embedding module while its weight is unread, and then becomes that module."""

    def __init__(self, stock: nn.Embedding, weight: UnreadParameter) -> None:
        vars(self).update(vars(stock))
        self.weight = weight
        self._stock_class = type(stock)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        if not isinstance(weight := self.weight, UnreadParameter):
            self.__class__ = self._stock_class  # type: ignore[assignment]
            return self.forward(ids)
        rows = weight.table[ids.cpu().flatten().tolist()].to(weight.device, weight.dtype)
        if self._stock_class is nn.Embedding:
            return rows.view(*ids.shape, self.embedding_dim)
        # The family's own class scales or normalises the rows. A shallow copy of it has them as its whole table.
        stock = object.__new__(self._stock_class)
        vars(stock).update(vars(self), weight=rows, padding_idx=None)
        return stock.forward(torch.arange(len(rows), device=rows.device).view(ids.shape))

    def extra_repr(self) -> str:
        return super().extra_repr() + (", read from disk" if isinstance(self.weight, UnreadParameter) else "")
