"""The peak memory of servers and clients that load parts of synthetic checkpoints of several GB. Linux only."""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save_file
from transformers import Gemma3TextConfig, LlamaConfig

from tepals.cli.local_swarm import LocalSwarm
from tepals.core.blocks import Blocks
from tepals.model.families.introspect import skeleton

SPAN, SHARD_BYTES = Blocks(6, 14), 1 << 30
CLIENT = """
import sys, tepals, torch
folder, address, dtype = sys.argv[1:]
model = tepals.AutoDistributedModelForCausalLM.from_pretrained(folder, initial_peers=[address], dtype=dtype)
model.lm_head(model.get_input_embeddings()(torch.randint(model.config.vocab_size, (1, 512)))[:, -1:])
print(open("/proc/self/status").read())
"""
# The class, vocabulary and width of each. Llama's tables are untied, and Gemma's are tied and scaled.
TABLES = {"Llama-70B": (LlamaConfig, 128_256, 8192), "Gemma-27B": (Gemma3TextConfig, 262_208, 5376)}


def llama(width):
    return LlamaConfig(hidden_size=width, intermediate_size=4 * width, num_attention_heads=16, dtype="bfloat16")


def with_tiny_blocks(kind, vocabulary, width):
    blocks = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "intermediate_size": 64}
    return kind(vocab_size=vocabulary, hidden_size=width, head_dim=32, dtype="bfloat16", **blocks)


def write_checkpoint(folder, config):
    """Returns each tensor's size."""
    config.save_pretrained(folder)
    shapes = {name: tensor.shape for name, tensor in skeleton(config).named_parameters()}
    places, total = {}, 0
    for name, shape in shapes.items():
        total += 2 * shape.numel()
        places[name] = f"model-{total // SHARD_BYTES}.safetensors"
    noise = (torch.randn(1 << 20) / 50).bfloat16().repeat(1 + (max(map(torch.Size.numel, shapes.values())) >> 20))
    for shard in set(places.values()):
        own = {
            name: noise[: shape.numel()].view(shape).clone() for name, shape in shapes.items() if places[name] == shard
        }
        save_file(own, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return {name: 2 * shape.numel() for name, shape in shapes.items()}


def peak_mib(status):
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) >> 10


def client_peak(swarm, folder, dtype):
    words = [sys.executable, "-c", CLIENT, folder, swarm.address, dtype]
    return peak_mib(subprocess.run(words, stdout=subprocess.PIPE, text=True, check=True).stdout)


def peaks(swarm, folder):
    server = swarm.start_server(str(folder), SPAN, "--torch_dtype", "bfloat16", "--device", "cpu")
    server.wait_for("(Started)")
    client = client_peak(swarm, folder, "auto")
    return peak_mib(Path(f"/proc/{server.pid}/status").read_text()), client


def report(role, weights, floor, peak):
    print(f"{role}: {weights >> 20} MiB of weights; peak {peak} MiB, which is {peak - floor} over a tiny model's")


def shards(swarm):
    """A server and a client of one model, of which each reads only its own part."""
    with TemporaryDirectory() as small, TemporaryDirectory() as large:
        write_checkpoint(Path(small), llama(64))
        sizes = write_checkpoint(Path(large), llama(2048))
        own = sum(size for name, size in sizes.items() if any(f".{block}." in name for block in SPAN.indices))
        rest = sum(size for name, size in sizes.items() if ".layers." not in name)
        print(f"{sum(sizes.values()) >> 20} MiB in shards of {SHARD_BYTES >> 20}")
        for row in zip(("server", "client"), (own, rest), peaks(swarm, small), peaks(swarm, large), strict=True):
            report(*row)


def tables(swarm):
    """Float32 clients with the tables of large models. Each embeds a prompt and runs its head."""
    for name, (kind, vocabulary, width) in TABLES.items():
        with TemporaryDirectory() as small, TemporaryDirectory() as large:
            write_checkpoint(Path(small), with_tiny_blocks(kind, 512, 64))
            write_checkpoint(Path(large), with_tiny_blocks(kind, vocabulary, width))
            floor, peak = (client_peak(swarm, folder, "float32") for folder in (small, large))
            report(f"{name}'s head", 2 * vocabulary * width, floor, peak)


if __name__ == "__main__":
    parts = {"shards": shards, "tables": tables}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts, help="default: both")
    chosen = parser.parse_args().part
    with LocalSwarm() as swarm:
        swarm.start_bootstrap()
        for name in [chosen] if chosen else parts:
            parts[name](swarm)
