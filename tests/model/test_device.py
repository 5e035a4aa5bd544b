"""What differs on an accelerator. Without one, these run on the CPU."""

import pytest
import torch

from tepals.core.blocks import Blocks
from tepals.model.attention.batch import Segment
from tepals.model.checkpoint.checkpoint import Checkpoint
from tepals.model.loading import load_span
from tepals.model.runners.backward import TrainingPass
from tepals.model.settings import SpanSettings, resolve_device
from tepals.model.states.inputs import Inputs
from tests.models import local_blocks, states

BLOCKS = Blocks(2, 6)


def finished(work):
    try:
        while True:
            next(work)
    except StopIteration as end:
        return end.value


@pytest.mark.parametrize(
    ("dtype", "quant_type", "error"),
    [
        (torch.float32, "none", 1e-4),
        (torch.float16, "none", 1e-2),
        (torch.bfloat16, "none", 1e-1),
        (torch.float16, "int8", 1e-1),
        (torch.float32, "nf4", 0.7),
    ],
    ids=str,
)
def test_steps_and_gradients_are_right_and_the_cache_is_on_the_device(llama, dtype, quant_type, error):
    device, hidden = resolve_device("auto"), states(1, 12).requires_grad_()
    settings = SpanSettings(blocks=BLOCKS, devices=(device,), dtype=dtype, cache_tokens=512, quant_type=quant_type)
    span, expected, given = load_span(Checkpoint(llama), settings), local_blocks(llama, hidden, 2, 6), hidden.detach()
    steps = [Segment(Inputs(given[:, start:end]), start, [[3]]) for start, end in [(0, 10), (10, 11), (11, 12)]]
    output = torch.cat([span.run([step], BLOCKS)[0] for step in steps], 1)
    assert (output - expected).norm() < error * expected.norm()
    assert {keys.device.type for keys, _ in span.pools[0].blocks.values()} == {device.type}
    expected.backward(upstream := states(1, 12, seed=1))
    gradient = finished(
        TrainingPass(span.run_uncached, Inputs(given), None, BLOCKS, learns=False).backward(upstream, 2)
    )["hidden"]
    assert (gradient - hidden.grad).norm() < error * hidden.grad.norm()
