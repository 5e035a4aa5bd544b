import pytest
import torch

from tepals.core.blocks import Blocks
from tepals.core.errors import InvalidRequestError
from tepals.model import sizing
from tepals.model.checkpoint import Checkpoint
from tepals.model.span import SpanSettings, load_span
from tests.models import llama_config

CPU = torch.device("cpu")


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_the_estimate_is_what_a_loaded_block_holds(request, family):
    checkpoint = Checkpoint(request.getfixturevalue(family))
    settings = SpanSettings(blocks=Blocks(1, 2), device=CPU, dtype=torch.bfloat16, cache_tokens=64, tuned=False)
    span = load_span(checkpoint, settings)
    held = (
        sum(tensor.nbytes for tensor in span.stack.parameters()),
        sum(tensor.nbytes for tensor in span.pool.blocks[1]),
    )
    assert sizing.block_bytes(checkpoint.config(), torch.bfloat16, 64) == held


def test_a_containers_limit_decides_how_many_blocks_fit(tmp_path, monkeypatch):
    """A block of 338 MiB, with 128 MiB of cache."""
    config = llama_config(
        hidden_size=4096, intermediate_size=11008, num_attention_heads=32, num_key_value_heads=8, num_hidden_layers=80
    )
    monkeypatch.setattr(sizing, "_CONTAINER", tmp_path)

    def fit(spare_mib):
        (tmp_path / "memory.max").write_text(f"{sizing.psutil.Process().memory_info().rss + (spare_mib << 20)}\n")
        return sizing.blocks_that_fit(config, CPU, torch.bfloat16, 32768)

    assert fit(2900) == 3
    with pytest.raises(InvalidRequestError, match="too little for a block of 338 MiB and its cache of 128 MiB"):
        fit(1000)
