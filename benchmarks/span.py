"""Times a model's blocks in one process, on the accelerator if there is one. It needs no hivemind."""

import argparse
import statistics
import time

import torch

from tepals.core.blocks import Blocks
from tepals.core.pages import pages_for
from tepals.model.attention.batch import Segment
from tepals.model.checkpoint.checkpoint import Checkpoint
from tepals.model.checkpoint.partial_load import resolve_dtype
from tepals.model.families.introspect import empty_layers
from tepals.model.linear.experts import expert_weights
from tepals.model.loading import load_span
from tepals.model.settings import SpanSettings, resolve_device
from tepals.model.sizing import BlockSize
from tepals.model.states.inputs import Inputs

SHAPES = [(1, 1, 64), (16, 1, 64), (1, 1, 1000), (1, 128, 0)]  # sessions, new tokens, earlier tokens


def seconds(work, repeats=15):
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def bandwidth(device):
    """Bytes a second, of the quickest plain read that torch has. A GPU reads several times for each wait."""
    table, row = torch.ones(1 << 16, 2048, device=device), torch.ones(2048, device=device)
    reads, turns = (table.sum, table.max, lambda: (table @ row)[0]), 1 if device.type == "cpu" else 20
    return max(turns * table.nbytes / seconds(lambda r=r: float([r() for _ in range(turns)][-1]), 5) for r in reads)


def bytes_read(span, tokens=1):
    """The weights that a pass reads in a block. It leaves out the experts that none of its tokens chooses."""
    config, size = span.setup.text_config, BlockSize.of(span.setup)
    experts = max(map(expert_weights, empty_layers(span.config)))
    count = getattr(config, "num_local_experts", None) or getattr(config, "num_experts", None)
    unchosen = experts and experts * (1 - config.num_experts_per_tok / count) ** tokens
    stored = size.stored / 2 if "packed16" in span.kernels and span.settings.dtype == torch.float32 else size.stored
    return stored * (1 - unchosen * span.settings.dtype.itemsize / size.weights)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--torch_dtype", default="float32")
    parser.add_argument("--quant_type", choices=["none", "int8", "nf4"], default="none")
    parser.add_argument("--tuned_only", action="store_true", help="leave out the stock layers")
    args = parser.parse_args()
    checkpoint, device = Checkpoint(args.model), resolve_device(args.device)
    config = checkpoint.config()
    blocks, dtype = Blocks(0, config.num_hidden_layers), resolve_dtype(args.torch_dtype, config)
    print(f"{torch.get_num_threads()} thread(s); {device} reads {(peak := bandwidth(device)) / 1e9:.1f} GB/s")
    for tuned in [True] if args.tuned_only else [True, False]:
        how = {"devices": (device,), "dtype": dtype, "quant_type": args.quant_type, "tuned": tuned}
        span = load_span(checkpoint, SpanSettings(blocks=blocks, cache_tokens=2048, **how))
        weights = len(blocks) * bytes_read(span)
        print(span.path)
        for sessions, new, past in SHAPES:
            width = pages_for(past + new)
            tables = [[list(range(nth * width, (nth + 1) * width))] for nth in range(sessions)]
            if past:
                span.run(
                    [Segment(Inputs(torch.randn(1, past, config.hidden_size)), 0, each) for each in tables], blocks
                )
            steps = [Segment(Inputs(torch.randn(1, new, config.hidden_size)), past, each) for each in tables]
            taken = seconds(lambda steps=steps, span=span: span.run(steps, blocks), 15 if new == 1 else 3)
            print(
                f"  {sessions:2} x {new:3} after {past:4}: {1000 * taken:7.1f} ms, "
                f"weights at {weights / taken / peak:.0%} of that"
            )


if __name__ == "__main__":
    main()
