"""The buckets that CUDA graphs replay. On a GPU the graphs are real."""

import torch

from tepals.model.attention.sdpa import SdpaAttention
from tepals.model.runners.cuda_graph import CudaGraphs
from tests.models import assert_close, local_blocks, states
from tests.spans import load, step

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def graphed(llama, capture=None):
    """Without a GPU, or if it is given, `capture` stands in for CUDA's."""
    span = load(llama, devices=(DEVICE,), triton="never")
    if DEVICE.type == "cpu" or capture:
        graphs = CudaGraphs(span.setup, span.stack, span.pools, capture or (lambda compute: compute))
        span.runners = [graphs, span.runners[-1]]
        for runner in span.runners:
            runner._backend = SdpaAttention  # as on a GPU. The C backend lays out pages in its own way
    return span


def test_steps_at_the_edges_of_buckets_are_exact_whether_captured_or_not(llama):
    span, hidden = graphed(llama), states(3, 530)
    expected = local_blocks(llama, hidden, 2, 6)
    step(span, hidden, 0)
    for position in (14, 15, 16, 254, 255, 256, 510, 511, 512):
        for rows, length in (1, 1), (3, 1), (2, 2), (1, 9):
            part = slice(rows), slice(position, position + length)
            assert_close(step(span, hidden[part], position), expected[part])
    assert {shape for shape, _ in span.runners[0]._graphs.by_shape} >= {
        (rows, pages) for rows in (1, 4) for pages in (16, 32, 64)
    }


def test_a_graph_that_is_wrong_is_never_used(llama, caplog):
    span, hidden = graphed(llama, lambda compute: lambda: compute() * 1.1), states(1, 1)
    assert_close(step(span, hidden, 0), local_blocks(llama, hidden, 2, 6))
    assert "will run uncaptured" in caplog.text


def test_a_pass_that_proves_nothing_is_not_held_against_graphs(llama):
    span, hidden = graphed(llama), states(1, 1)
    step(span, hidden * 0, 0)
    assert_close(step(span, hidden, 0), local_blocks(llama, hidden, 2, 6))
    assert span.runners[0]._graphs.by_shape


def test_a_pass_too_large_for_any_bucket_runs_uncaptured(llama):
    span, hidden = load(llama, devices=(DEVICE,), triton="never", cache_tokens=40 * 33 * 16), states(33, 1)
    span.runners = [CudaGraphs(span.setup, span.stack, span.pools, lambda compute: lambda: compute() * 2)]
    assert_close(step(span, hidden, 0), local_blocks(llama, hidden, 2, 6))
    assert not span.runners[0]._graphs.have_failed
