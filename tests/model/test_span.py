from dataclasses import replace

import pytest
import torch

from tepals.core.blocks import Blocks
from tepals.core.pages import pages_for
from tepals.model.attention.batch import Segment
from tepals.model.checkpoint.checkpoint import Checkpoint
from tepals.model.linear import autotune
from tepals.model.loading import load_span
from tepals.model.runners import fused_block
from tepals.model.sizing import BlockSize
from tepals.model.states.inputs import Inputs
from tests.models import assert_close, gpt2_config, llama_config, local_blocks, save_random, states
from tests.spans import BLOCKS, load

ROPE = {"rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
CONFIGS = {
    "llama": llama_config(),
    "biases": llama_config(attention_bias=True, mlp_bias=True, head_dim=24, num_key_value_heads=1, hidden_act="gelu"),
    "llama3 rope": llama_config(
        rope_parameters=ROPE | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    ),
    "yarn rope": llama_config(rope_parameters=ROPE | {"rope_type": "yarn"}, max_position_embeddings=256),
    "dynamic rope": llama_config(rope_parameters={"rope_type": "dynamic", "rope_theta": 500.0, "factor": 4.0}),
    "linear rope": llama_config(rope_parameters={"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}),
    "gpt2": gpt2_config(),
}


@pytest.mark.parametrize("tuned", [True, False], ids=["tuned", "plain"])
@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_sessions_that_share_a_pass_match_their_own_runs(tmp_path, config, tuned):
    source = save_random(tmp_path, config)
    span = load(source, tuned=tuned)
    assert ("fused" in span.path) == (tuned and config.model_type == "llama")
    # Pages in no order, in a pool full of NaN: a read of a wrong slot cannot go unnoticed.
    for pair in span.pools[0].blocks.values():
        with torch.inference_mode():
            torch._foreach_add_(pair, torch.nan)
    pages = iter(torch.randperm(128, generator=torch.Generator().manual_seed(0)).tolist())
    shapes = [(1, 5, 1), (2, 40, 1), (1, 200, 1), (1, 0, 20), (3, 30, 7), (1, 9, 7)]  # rows, past, new
    hidden = [states(rows, past + new, seed=past) for rows, past, new in shapes]
    tables = [[[next(pages) for _ in range(pages_for(past + new))] for _ in range(rows)] for rows, past, new in shapes]
    sessions = list(zip(hidden, [past for _, past, _ in shapes], tables, strict=True))

    span.run([Segment(Inputs(full[:, :past]), 0, table) for full, past, table in sessions if past], BLOCKS)
    outputs = span.run([Segment(Inputs(full[:, past:]), past, table) for full, past, table in sessions], BLOCKS)
    for (full, past, _), output in zip(sessions, outputs, strict=True):
        assert_close(output, local_blocks(source, full, 2, 6)[:, past:])


@pytest.mark.parametrize(("dtype", "error"), [(torch.bfloat16, 0.05), (torch.float16, 0.005)], ids=str)
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_16_bit_spans_are_as_close_as_their_precision_allows(request, family, dtype, error):
    source, hidden = request.getfixturevalue(family), states(1, 12)
    span = load(source, dtype=dtype)
    (output,) = span.run([Segment(Inputs(hidden), 0, [[0]])], BLOCKS)
    expected = local_blocks(source, hidden, 2, 6)
    assert 1e-5 < (output - expected).norm() / expected.norm() < error
    assert {keys.dtype for keys, _ in span.pools[0].blocks.values()} == {dtype}


def test_a_span_holds_only_its_own_blocks(gpt2):
    names = [name for name, _ in load(gpt2, tuned=False).stack.named_parameters()]
    assert {name.split(".")[1] for name in names} == {"2", "3", "4", "5"}


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_span_loads_in_parts_and_a_move_keeps_the_blocks_that_overlap(request, family, monkeypatch):
    monkeypatch.setattr(BlockSize, "loaded_together", 1)
    source, hidden = request.getfixturevalue(family), states(1, 9)
    before = load(source)
    kept = before.stack.held["5"]
    after = load_span(Checkpoint(source), replace(before.settings, blocks=Blocks(4, 8)), before)
    assert after.stack.held["5"] is kept and sorted(after.stack.held) == ["4", "5", "6", "7"]
    assert_close(after.run([Segment(Inputs(hidden), 0, [[0]])], Blocks(4, 8))[0], local_blocks(source, hidden, 4, 8))


def test_an_ill_conditioned_family_keeps_transformers_arithmetic_in_float32(gpt2, monkeypatch):
    monkeypatch.setattr(autotune, "remembered", lambda *_: "transposed")
    assert load(gpt2).path == "stock layers on plain kernels"
    assert load(gpt2, dtype=torch.bfloat16).path == "stock layers on transposed kernels"


def test_a_fast_path_that_differs_from_transformers_is_not_used(llama, monkeypatch, caplog):
    stacked = fused_block._stacked
    monkeypatch.setattr(fused_block, "_stacked", lambda *parts: stacked(*parts[::-1]))
    assert load(llama).path == "stock layers on plain kernels"
    assert "differs from transformers" in caplog.text
