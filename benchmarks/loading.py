"""The peak memory of a server and of a client that load parts of a synthetic checkpoint of several GB. Linux only."""

import json
import re
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from safetensors.torch import save_file
from transformers import LlamaConfig

from tepals.cli.local_swarm import LocalSwarm
from tepals.core.blocks import Blocks
from tepals.model.families.introspect import skeleton

SPAN, SHARD_BYTES = Blocks(6, 14), 1 << 30
CLIENT = """
import sys, tepals
model = tepals.AutoDistributedModelForCausalLM.from_pretrained(sys.argv[1], initial_peers=sys.argv[2:], dtype="auto")
print(open("/proc/self/status").read())
"""


def write_checkpoint(folder, width):
    """Returns each tensor's size."""
    config = LlamaConfig(hidden_size=width, intermediate_size=4 * width, num_attention_heads=16, dtype="bfloat16")
    config.save_pretrained(folder)
    shapes = {name: tensor.shape for name, tensor in skeleton(config).state_dict().items()}
    places, total = {}, 0
    for name, shape in shapes.items():
        total += 2 * shape.numel()
        places[name] = f"model-{total // SHARD_BYTES}.safetensors"
    noise = (torch.randn(max(shape.numel() for shape in shapes.values())) / 50).bfloat16()
    for shard in set(places.values()):
        own = {
            name: noise[: shape.numel()].view(shape).clone() for name, shape in shapes.items() if places[name] == shard
        }
        save_file(own, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return {name: 2 * shape.numel() for name, shape in shapes.items()}


def peak_mib(status):
    return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) >> 10


def peaks(swarm, folder):
    server = swarm.start_server(str(folder), SPAN, "--torch_dtype", "bfloat16", "--device", "cpu")
    server.wait_for("(Started)")
    client = subprocess.run(
        [sys.executable, "-c", CLIENT, folder, swarm.address], capture_output=True, text=True, check=True
    )
    return peak_mib(Path(f"/proc/{server.pid}/status").read_text()), peak_mib(client.stdout)


if __name__ == "__main__":
    with TemporaryDirectory() as small, TemporaryDirectory() as large, LocalSwarm() as swarm:
        swarm.start_bootstrap()
        write_checkpoint(Path(small), 64)
        sizes = write_checkpoint(Path(large), 2048)
        own = sum(size for name, size in sizes.items() if any(f".{block}." in name for block in SPAN.indices))
        rest = sum(size for name, size in sizes.items() if ".layers." not in name)
        print(f"{sum(sizes.values()) >> 20} MiB in shards of {SHARD_BYTES >> 20}")
        for role, weights, floor, peak in zip(
            ("server", "client"), (own, rest), peaks(swarm, small), peaks(swarm, large), strict=True
        ):
            print(
                f"{role}: {weights >> 20} MiB of weights; peak {peak} MiB, which is {peak - floor} over a tiny model's"
            )
