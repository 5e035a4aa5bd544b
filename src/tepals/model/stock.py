"""A span as transformers' own layers, run by the decoder's own forward. This is how every family works."""

from functools import partial
from typing import Any

import torch
from torch import nn
from transformers import MODEL_MAPPING, PreTrainedConfig

from tepals.core.blocks import Blocks
from tepals.model.checkpoint import Checkpoint
from tepals.model.families import family_of
from tepals.model.packing import PACKED_ATTENTION, PackedBatch
from tepals.model.pruning import load_pruned, with_layers


class _Absent(nn.Module):
    """Stands in for a part that someone else holds. What it returns broadcasts with anything, and is never used."""

    def forward(self, given: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return given if given.is_floating_point() else given.new_zeros((*given.shape, 1), dtype=torch.float32)


class StockBlocks(nn.Module):
    def __init__(self, decoder: Any, span: Blocks) -> None:
        super().__init__()
        name = family_of(decoder.config.model_type).layers
        self.held = nn.ModuleDict({str(block): getattr(decoder, name)[block] for block in span.indices})
        setattr(decoder, name, nn.ModuleList())
        self.decoder = decoder

    @classmethod
    def load(cls, checkpoint: Checkpoint, config: PreTrainedConfig, span: Blocks, dtype: torch.dtype) -> "StockBlocks":
        stock: Any = MODEL_MAPPING[type(config)]
        family = family_of(config.model_type)

        def prune(decoder: Any, config: PreTrainedConfig) -> None:
            stock.__init__(decoder, config)
            for name, part in decoder.named_children():
                if name != family.layers and any(True for _ in part.parameters()):
                    setattr(decoder, name, _Absent())
            layers = getattr(decoder, family.layers)
            for block in set(range(len(layers))) - set(span.indices):
                layers[block] = _Absent()

        pruned: Any = type(stock.__name__, (stock,), {"__init__": prune, "__module__": stock.__module__})
        return cls(load_pruned(pruned, checkpoint, config, dtype, lambda block: block in span.indices), span)

    def reference(self, hidden: torch.Tensor, blocks: Blocks) -> torch.Tensor:
        """Whole sequences through transformers' own attention, with no cache: what faster paths are checked against."""
        self.decoder.set_attn_implementation("sdpa")
        mask = torch.ones(hidden.shape[:2], dtype=torch.long, device=hidden.device)
        try:
            return self._run(hidden, blocks, None, attention_mask=mask, use_cache=False)
        finally:
            self.decoder.set_attn_implementation(PACKED_ATTENTION)

    def forward(self, batch: PackedBatch, blocks: Blocks) -> torch.Tensor:
        arguments = {"position_ids": batch.position_ids, "cache": batch, "use_cache": True, "packed_batch": batch}
        return self._run(batch.hidden[None], blocks, batch, **arguments)[0]

    def _run(self, hidden: torch.Tensor, blocks: Blocks, batch: PackedBatch | None, **arguments: Any) -> torch.Tensor:
        """The decoder prepares each layer's arguments, but the states pass from layer to layer behind its back.

        So whatever it does to embeddings before the first layer, or to the result after the last, needs no undoing.
        """

        def run_layer(block: int, passed: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
            nonlocal hidden
            if blocks.start <= block < blocks.end:
                hidden = self.held[str(block)](
                    batch.prompted(hidden, block - blocks.start) if batch else hidden, *args, **kwargs
                )
            return passed

        twin = with_layers(
            self.decoder, [partial(run_layer, block) for block in range(self.decoder.config.num_hidden_layers)]
        )
        twin.forward(inputs_embeds=hidden, **arguments)
        return hidden
