"""Every backend, against attention that is written out one row at a time."""

import pytest
import torch

from tepals.core.pages import pages_for
from tepals.model.attention import sdpa
from tepals.model.attention.backend import Row, Scoring
from tepals.model.attention.native import NarrowAttention, NativeAttention
from tepals.model.attention.pool import PagePool
from tepals.model.attention.sdpa import SdpaAttention, UncachedAttention
from tepals.model.settings import CPU

HEADS, KEY_HEADS, SIZE, SCALE = 6, 2, 24, 0.3
SHAPES = [(0, 20), (15, 1), (16, 1), (200, 1), (70, 1), (30, 7), (3, 40)]  # cached and new tokens


def sequence(length, seed):
    """Queries, keys, values, and which tokens are not padding."""
    generator = torch.Generator().manual_seed(seed)
    states = [torch.randn(length, heads, SIZE, generator=generator) for heads in (HEADS, KEY_HEADS, KEY_HEADS)]
    states[1:] = [each.bfloat16().float() for each in states[1:]]  # so that a 16-bit cache loses nothing
    return *states, torch.arange(length) % 11 != 5 if seed % 2 else torch.ones(length, dtype=torch.bool)


def written_out(queries, keys, values, attended, window=0, cap=None):
    keys, values = (each.repeat_interleave(HEADS // KEY_HEADS, 1) for each in (keys, values))
    behind = torch.arange(len(keys))[:, None] - torch.arange(len(keys))
    visible = (behind >= 0) & (behind < (window or len(keys))) & attended
    scores = torch.einsum("qhd,khd->hqk", queries, keys) * SCALE
    weights = (scores if cap is None else cap * (scores / cap).tanh()).masked_fill(~visible, -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", weights, values).flatten(1)


def run(backend, pool, rows, sequences, cap=None):
    parts = [[each[row.position : row.end] for each in whole] for row, whole in zip(rows, sequences, strict=True)]
    queries, keys, values, attended = map(torch.cat, zip(*parts, strict=True))
    attention = backend(rows, attended, pool, torch.float32)
    return attention.attend(queries, *attention.store(0, keys, values), Scoring(SCALE, cap))


@pytest.mark.parametrize(("window", "cap"), [(0, None), (18, 2.0)])
@pytest.mark.parametrize("backend", [SdpaAttention, NativeAttention, NarrowAttention])
def test_rows_on_scattered_pages_attend_only_to_their_own_past(restart, backend, window, cap):
    pool, like = PagePool(64, CPU, window), torch.empty(0, KEY_HEADS, SIZE)
    is_native = backend is not SdpaAttention
    for tensor in backend.cache_of(pool, 0, KEY_HEADS, SIZE) if is_native else pool.of_block(0, like, like):
        tensor.fill_(torch.nan)  # so that a read of a wrong slot cannot go unnoticed
    pages = iter(torch.randperm(64, generator=torch.Generator().manual_seed(0)).tolist())
    sequences = [sequence(past + new, seed) for seed, (past, new) in enumerate(SHAPES)]
    rows = [
        Row([next(pages) for _ in range(pages_for(past + new))], past, new, padded=seed % 2 == 1)
        for seed, (past, new) in enumerate(SHAPES)
    ]
    run(backend, pool, [row._replace(position=0, length=row.position) for row in rows[1:]], sequences[1:])
    expected = [written_out(*whole, window, cap)[row.position :] for row, whole in zip(rows, sequences, strict=True)]
    torch.testing.assert_close(run(backend, pool, rows, sequences, cap), torch.cat(expected))


def test_uncached_attention_leaves_the_pool_alone():
    pool, sequences = PagePool(1, CPU, window=18), [sequence(40, seed) for seed in range(2)]
    output = run(UncachedAttention, pool, [Row([], 0, 40, False)] * 2, sequences)
    torch.testing.assert_close(output, torch.cat([written_out(*whole, 18) for whole in sequences]))
    assert not pool.blocks


@pytest.mark.parametrize(("window", "cap"), [(0, None), (150, None), (0, 2.0)])
def test_a_long_training_row_has_exact_gradients_and_keeps_no_scores(monkeypatch, window, cap):
    monkeypatch.setattr(sdpa, "MOST_SCORES", 100_000)
    length = 2 * sdpa.TRAINING_QUERIES + 1
    sequences, kept = [sequence(length, seed) for seed in range(2)], []
    leaves = [each.requires_grad_() for whole in sequences for each in whole[:3]]
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each.nbytes) or each, lambda each: each):
        output = run(UncachedAttention, PagePool(1, CPU, window), [Row([], 0, length, True)] * 2, sequences, cap)
    assert sum(kept) == sum(leaf.nbytes for leaf in leaves)
    expected = torch.cat([written_out(*whole, window, cap) for whole in sequences])
    torch.testing.assert_close(output, expected)
    gradient = torch.randn(output.shape, generator=torch.Generator().manual_seed(9))
    torch.testing.assert_close(*(torch.autograd.grad(each, leaves, gradient) for each in (output, expected)))
