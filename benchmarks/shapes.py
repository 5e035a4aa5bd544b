"""The configs of large models, and checkpoints of their shapes with random weights.

shapes.json is from third parties' copies of the configs. gpt-oss-120b's is derived from the 20b's.
"""

import json
import tempfile
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors.torch import save_file

from tepals.model.checkpoint.checkpoint import Checkpoint
from tepals.model.families.introspect import empty_layers

SHAPES = json.loads(Path(__file__).with_name("shapes.json").read_text())


@contextmanager
def checkpoint_of(shape):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(shape))
        yield Checkpoint(folder)


def few_blocks(shape, count=1):
    """The shape's language model, cut down to some blocks of its largest kind, with nothing quantised."""
    text = shape.get("text_config", shape) | {"num_hidden_layers": count, "torch_dtype": "bfloat16", "vocab_size": 256}
    text |= {"layer_types": ["full_attention"] * count} if "layer_types" in text else {}
    text |= {"first_k_dense_replace": 0} if "first_k_dense_replace" in text else {}
    return {key: value for key, value in text.items() if key != "quantization_config"}


def write_weights(checkpoint):
    """A file for each block. Gains are near one, so that routers spread their tokens as real ones do."""
    noise = (0.02 * torch.randn(1_000_003, generator=torch.Generator().manual_seed(0))).bfloat16()
    files = {}
    for block, layer in enumerate(empty_layers(checkpoint.config())):
        tensors = {}
        for name, like in layer.named_parameters():
            values = noise.roll(len(files) + len(tensors)).repeat(like.numel() // len(noise) + 1)[: like.numel()]
            tensors[f"model.layers.{block}.{name}"] = values.view(like.shape).add_("norm" in name)
        save_file(tensors, Path(checkpoint.source, file := f"block{block}.safetensors"))
        files |= dict.fromkeys(tensors, file)
    Path(checkpoint.source, "model.safetensors.index.json").write_text(
        json.dumps({"metadata": {}, "weight_map": files})
    )
