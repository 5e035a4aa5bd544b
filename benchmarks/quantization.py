"""What each --quant_type costs and saves: memory, decoding speed and perplexity. Run it on an idle machine."""

import argparse
import math
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pydoc_data.topics import topics

import psutil
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tepals.cli.demo import DEFAULT_MODEL
from tepals.core.blocks import Blocks
from tepals.core.pages import pages_for
from tepals.model.attention.batch import Segment
from tepals.model.checkpoint.checkpoint import Checkpoint
from tepals.model.linear.quantized import bitsandbytes
from tepals.model.loading import load_span
from tepals.model.settings import SpanSettings, resolve_device
from tepals.model.states.inputs import Inputs

TOKENS = 512
TEXTS = ["exceptions", "execmodel", "objects"]  # chapters of Python's reference, which comes with the interpreter


@torch.no_grad()
def measure(model, device, quant_type):
    checkpoint, process = Checkpoint(model), psutil.Process()
    blocks = Blocks(0, checkpoint.config().num_hidden_layers)
    settings = SpanSettings(
        blocks=blocks,
        devices=(resolve_device(device),),
        dtype=torch.float32,
        cache_tokens=TOKENS,
        quant_type=quant_type,
    )
    local, tokenizer = (
        AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32),
        AutoTokenizer.from_pretrained(model),
    )
    bitsandbytes()
    before = process.memory_full_info().uss
    span = load_span(checkpoint, settings)
    memory = process.memory_full_info().uss - before

    table, losses, seconds = [list(range(pages_for(TOKENS)))], [], []
    for name in TEXTS:
        ids = tokenizer(topics[name], return_tensors="pt").input_ids[:, :TOKENS]
        hidden = local.get_input_embeddings()(ids)
        (outputs,) = span.run([Segment(Inputs(hidden), 0, table)], blocks)
        logits = local.lm_head(local.model.norm(outputs))
        losses.append(float(torch.nn.functional.cross_entropy(logits[0, :-1], ids[0, 1:])))
    for position in range(32):
        began = time.perf_counter()
        span.run([Segment(Inputs(hidden[:, position : position + 1]), position, table)], blocks)
        seconds.append(time.perf_counter() - began)
    perplexity = math.exp(statistics.mean(losses))
    speed = 1 / statistics.median(seconds)
    return f"{memory >> 20:6} MiB {speed:6.1f} tokens/s   perplexity {perplexity:.2f}   {span.path}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL, help="of the Llama family")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    for mode in ("none", "int8", "nf4"):
        with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
            print(f"{mode:6}{fresh.submit(measure, args.model, args.device, mode).result()}")
