"""Passes with no Python between their blocks: the native step, and the buckets that CUDA graphs replay."""

import os
import platform
from dataclasses import replace

import pytest
import torch

from tepals.core.blocks import Blocks
from tepals.core.pages import pages_for
from tepals.model import native
from tepals.model.attention.batch import Segment
from tepals.model.checkpoint.checkpoint import Checkpoint
from tepals.model.linear import autotune
from tepals.model.loading import load_span
from tepals.model.runners.cuda_graph import GraphedStep
from tepals.model.span import SpanSettings
from tepals.model.states.inputs import Inputs
from tests.models import assert_close, llama_config, local_blocks, save_random, states
from tests.needs import need_program

BLOCKS = Blocks(2, 6)
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SETTINGS = SpanSettings(blocks=BLOCKS, devices=(torch.device("cpu"),), dtype=torch.float32, cache_tokens=4096)


@pytest.fixture
def native_wins(monkeypatch):
    need_program("cc", "gcc")
    monkeypatch.setattr(autotune, "remembered", lambda *_: "native")


@pytest.fixture
def compiler(monkeypatch):
    def use(command):
        monkeypatch.setenv("CC", command)
        native.library.cache_clear()

    yield use
    native.library.cache_clear()


def step(span, hidden, position, first_page=0, **marks):
    width = pages_for(position + hidden.shape[1])
    table = [[first_page + 40 * row + page for page in range(width)] for row in range(len(hidden))]
    return span.run([Segment(Inputs(hidden, **marks), position, table, padded="mask" in marks)], BLOCKS)[0]


@pytest.mark.parametrize("flags", ["", " -mno-avx"] if platform.machine() == "x86_64" else [""])
def test_the_native_step_is_exact_and_gives_the_same_bits_however_a_text_is_cut(tmp_path, native_wins, compiler, flags):
    compiler(os.environ.get("CC", "cc") + flags)
    config = llama_config(attention_bias=True, mlp_bias=True, head_dim=24, num_attention_heads=8, intermediate_size=112)
    source, hidden = save_random(tmp_path, config), states(2, 70)
    span = load_span(Checkpoint(source), SETTINGS)
    assert span.path.endswith("with a native step")
    assert_close(whole := step(span, hidden, 0), local_blocks(source, hidden, 2, 6))
    try:
        torch.set_num_threads(3)
        parts = [
            step(span, hidden[:1, start:end], start, 100) for start, end in [(0, 15), (15, 16), (16, 19), (19, 70)]
        ]
    finally:
        torch.set_num_threads(1)
    assert torch.equal(torch.cat(parts, 1), whole[:1])

    mask, ids = torch.ones(2, 70, dtype=torch.uint8), torch.arange(70).expand(2, -1) * 3
    mask[0, :20] = mask[1, 30] = 0
    expected = local_blocks(source, hidden, 2, 6, attention_mask=mask, position_ids=ids)
    assert_close(step(span, hidden, 0, mask=mask, position_ids=ids)[mask.bool()], expected[mask.bool()])


@pytest.mark.parametrize("command", ["no-such-compiler", "false"])
def test_without_a_compiler_torch_does_the_work(llama, native_wins, compiler, command):
    compiler(command)
    span = load_span(Checkpoint(llama), SETTINGS)
    assert "native" not in span.path
    assert_close(step(span, states(1, 9), 0), local_blocks(llama, states(1, 9), 2, 6))


def graphed(llama, capture):
    """On a GPU it has real graphs. Elsewhere, `capture` stands in for CUDA's."""
    span = load_span(Checkpoint(llama), replace(SETTINGS, devices=(DEVICE,)))
    if DEVICE.type == "cpu" or capture:
        span._captured = GraphedStep(span.stack, span.pools[0], torch.float32, capture or (lambda compute: compute))
    return span


def test_steps_at_the_edges_of_buckets_are_exact_whether_captured_or_not(llama):
    span, hidden = graphed(llama, None), states(3, 530)
    expected = local_blocks(llama, hidden, 2, 6)
    step(span, hidden, 0)
    for position in (14, 15, 16, 254, 255, 256, 510, 511, 512):
        for rows, length in (1, 1), (3, 1), (2, 2), (1, 9):
            part = slice(rows), slice(position, position + length)
            assert_close(step(span, hidden[part], position), expected[part])
    assert {key[:2] for key in span._captured._buckets} >= {(rows, pages) for rows in (1, 4) for pages in (16, 32, 64)}


def test_a_graph_that_is_wrong_is_never_used(llama, caplog):
    span, hidden = graphed(llama, lambda compute: lambda: compute() * 1.1), states(1, 1)
    assert_close(step(span, hidden, 0), local_blocks(llama, hidden, 2, 6))
    assert "will run uncaptured" in caplog.text


def test_a_pass_that_proves_nothing_is_not_held_against_graphs(llama):
    span, hidden = graphed(llama, None), states(1, 1)
    step(span, hidden * 0, 0)
    assert_close(step(span, hidden, 0), local_blocks(llama, hidden, 2, 6))
    assert span._captured._buckets


def test_the_native_step_ignores_the_default_dtype(llama, native_wins):
    span, hidden = load_span(Checkpoint(llama), SETTINGS), states(1, 40)
    torch.set_default_dtype(torch.bfloat16)
    try:
        span.capture()
        output = step(span, hidden, 0)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_close(output, local_blocks(llama, hidden, 2, 6))
