"""How many cards of 12 and 24 GB each large model needs in 4 bits, by the plan that a server would make.

This is arithmetic on shapes.json, with the device faked as CUDA, so it needs no GPU and downloads nothing. With
--measure it checks the estimates instead, against one random block of each shape on this machine's CPU (Linux only).
"""

import argparse
import math
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from multiprocessing import get_context
from pathlib import Path
from unittest.mock import patch

import psutil
import torch

from benchmarks.shapes import SHAPES, checkpoint_of, few_blocks, write_weights
from tepals.core.blocks import Blocks
from tepals.core.errors import InvalidRequestError
from tepals.core.messages import LoraLayer
from tepals.model.checkpoint.checkpoint import Checkpoint
from tepals.model.families.introspect import empty_layers
from tepals.model.families.verify import family_of
from tepals.model.linear.quantized import bitsandbytes
from tepals.model.loading import load_span
from tepals.model.lora.lora import Lora
from tepals.model.runners.backward import TrainingPass
from tepals.model.settings import CPU, Setup, SpanSettings
from tepals.model.sizing import BlockSize
from tepals.model.states.inputs import Inputs
from tepals.model.warm_up import held_on, warm_up
from tepals.server.config import ServerConfig
from tepals.server.plan import make_plan

FREE = {12: 23 << 29, 24: 47 << 29}  # the driver keeps half a GiB
PASS_TOKENS = 384


@contextmanager
def cards_with(*free):
    """Within this context there seem to be recent CUDA cards, with so many bytes free, on which every kernel works."""
    devices = [torch.device("cuda", index) for index in range(len(free))]
    with (
        patch("tepals.server.plan.resolve_devices", return_value=devices),
        patch("tepals.server.plan.responds", return_value=True),
        patch("torch.accelerator.get_memory_info", lambda device: (free[device.index],) * 2),
        patch("tepals.model.runners.triton_support.why_unsupported", return_value=None),
        patch("tepals.model.runners.triton_support.kernel_fault", return_value=None),
        patch("tepals.model.sizing.has_fused_sdpa", return_value=True),
    ):
        yield


def on_card(checkpoint, free, **flags):
    """The settings that `tepals serve --quant_type nf4 --max_memory FREE` plans, or None if it refuses."""
    with cards_with(free):
        try:
            return make_plan(checkpoint, ServerConfig(quant_type="nf4", max_memory=free, **flags)).settings
        except InvalidRequestError as error:
            if "there is room for" not in str(error):
                raise
            return None


def print_cards(names):
    print("| Model | A block, MiB | Card | Weights that fit | Required | Blocks | Cache | Cards ", end="")
    print("| With training: blocks | Cache | Cards |\n" + "|---" * 11 + "|")
    for name in names:
        with checkpoint_of(SHAPES[name]) as checkpoint:
            config = checkpoint.config()
            depth, roomy = config.num_hidden_layers, on_card(checkpoint, 1 << 40)
            with cards_with(1 << 40):
                stored = BlockSize.of(Setup.of(config, family_of(checkpoint), roomy)).stored
            for card, free in FREE.items():
                whole = min(depth, free // stored)
                cells = [name, f"{stored >> 20:,}", f"{card} GB", whole, max(1, min(whole - 1, math.ceil(0.8 * whole)))]
                for no_training in (True, False):
                    if (settings := on_card(checkpoint, free, no_training=no_training)) is None:
                        cells += ["refused", "", ""]
                    else:
                        blocks = len(settings.blocks)
                        cells += [blocks, f"{settings.cache_tokens:,}", math.ceil(depth / blocks)]
                print("|", " | ".join(map(str, cells)), "|", flush=True)


def peak_of(work):
    """The result of `work`, and the most that this process grew by meanwhile."""
    before = held_on([CPU])
    Path("/proc/self/clear_refs").write_text("5")
    result = work()
    return result, 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) - before


def training_peak(span, tokens):
    """The most that a backward pass takes, with LoRA and its dropout on every matrix of block 0."""
    parts = empty_layers(span.config)[0].named_modules()
    matrices = {name: part for name, part in parts if isinstance(part, torch.nn.Linear) and name != "mlp.gate"}
    layers = tuple(LoraLayer(0, name, 16, part.in_features, part.out_features, 1.0) for name, part in matrices.items())
    lora = Lora(layers, 0.01 * torch.randn(sum(layer.size for layer in layers)), dropout=0.1)
    hidden = torch.randn(1, tokens, span.config.hidden_size)
    backward = TrainingPass(span.run_uncached, Inputs(hidden), lora, span.settings.blocks, True).backward(hidden, 1)
    return peak_of(lambda: list(backward))[1]


def measure(folder, settings, training_tokens):
    """Measured and estimated bytes: of the block, at the peak of loading, of a full pass, and of a backward pass."""
    checkpoint = Checkpoint(folder)
    family_of(checkpoint)
    bitsandbytes()
    before = held_on([CPU])
    span, loading = peak_of(lambda: load_span(checkpoint, settings))
    stored, size = held_on([CPU]) - before, BlockSize.of(span.setup, PASS_TOKENS)
    return [
        (stored, size.stored + size.libraries),
        (loading, size.while_loading(1)),
        (peak_of(lambda: warm_up(span, PASS_TOKENS))[1], size.working + size.scores),
        (training_peak(span, training_tokens), size.training.least(1, training_tokens, 1)),
    ]


def print_measured(names, quant_type, training_tokens):
    settings = SpanSettings(blocks=Blocks(0, 1), devices=(CPU,), dtype=torch.float32, cache_tokens=PASS_TOKENS)
    settings = replace(settings, quant_type=quant_type)
    print(f"MiB measured / estimated, in {quant_type}\n")
    print(f"| Model | A block | Loading | A pass | Training on {training_tokens} tokens |\n" + "|---" * 5 + "|")
    for name in names:
        with checkpoint_of(few_blocks(SHAPES[name])) as checkpoint:
            size = BlockSize.of(Setup.of(checkpoint.config(), family_of(checkpoint), settings))
            if max(size.weights, size.while_loading(1)) > 0.8 * psutil.virtual_memory().available:  # to write it
                print(f"| {name} | too large for this machine | | | |")
                continue
            write_weights(checkpoint)
            with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
                pairs = fresh.submit(measure, checkpoint.source, settings, training_tokens).result()
            cells = [f"{real >> 20:,} / {estimate >> 20:,}" for real, estimate in pairs]
            print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--measure", nargs="?", const="nf4", choices=["none", "int8", "nf4"], metavar="QUANT_TYPE")
    parser.add_argument("--training_tokens", type=int, default=1024, help="for --measure (default: 1024)")
    args = parser.parse_args()
    if args.measure:
        print_measured(args.models, args.measure, args.training_tokens)
    else:
        print_cards(args.models)
