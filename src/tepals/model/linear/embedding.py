"""Input embeddings that hold no table, and read each token's row from the checkpoint."""

from collections.abc import Mapping
from typing import Any, Protocol, Self

import torch
from torch import nn

_CHUNK_WEIGHTS = 1 << 20


class Table(Protocol):
    """A matrix with a row for each token, in memory or on disk."""

    @property
    def shape(self) -> torch.Size: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def __getitem__(self, rows: slice | list[int], /) -> torch.Tensor: ...


def row_chunks(table: Table) -> list[slice]:
    """Slices that cover the table, each of a few megabytes."""
    step = max(1, _CHUNK_WEIGHTS // table.shape[1])
    return [slice(start, start + step) for start in range(0, table.shape[0], step)]


def read_whole(table: Table, like: torch.Tensor) -> torch.Tensor:
    """The table with the dtype and device of `like`, and no second copy on the way."""
    whole = like.new_empty(table.shape)
    for rows in row_chunks(table):
        whole[rows] = table[rows]
    return whole


class StoredEmbedding(nn.Embedding):
    """Stands in for a family's embedding module. Asking for its `weight` loads the table, and makes it that module.

    So code that trains or edits the table, or a family that looks at it in every step, meets an ordinary parameter.
    """

    like: torch.Tensor  # empty; follows the model's dtype and device

    def __init__(self, stock: nn.Embedding, table: Table) -> None:
        """Takes over the state of `stock`, except its weight."""
        vars(self).update(vars(stock))
        self._parameters = {name: each for name, each in stock._parameters.items() if name != "weight"}
        self._stock_class = type(stock)
        self._table = table
        self.register_buffer("like", stock.weight.new_empty(0), persistent=False)

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        rows = self._table[ids.cpu().flatten().tolist()].to(self._buffers["like"])
        if self._stock_class is nn.Embedding:
            return rows.view(*ids.shape, self.embedding_dim)
        # The family's own class scales or normalises the rows. A shallow copy of it has them as its whole table.
        stock = object.__new__(self._stock_class)
        vars(stock).update(vars(self), weight=rows, padding_idx=None)
        return stock.forward(torch.arange(len(rows), device=rows.device).view(ids.shape))

    def load(self) -> None:
        """Reads the whole table into a frozen parameter, and becomes the family's own module."""
        with torch.inference_mode(False):
            self._parameters["weight"] = nn.Parameter(read_whole(self._table, self.like), requires_grad=False)
        self.__class__ = self._stock_class  # type: ignore[assignment]

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            StoredEmbedding.load(self)  # another thread may just have changed the class
        return nn.Module.__getattr__(self, name)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        if requires_grad:
            self.load()
        return nn.Module.requires_grad_(self, requires_grad)

    def _load_from_state_dict(self, state_dict: Mapping[str, Any], prefix: str, *args: Any) -> None:
        if f"{prefix}weight" in state_dict:
            self.load()
        nn.Module._load_from_state_dict(self, state_dict, prefix, *args)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, read from disk"
