"""Checkpoints in the published formats, against transformers' own loading of the same files."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, GptOssConfig, Mxfp4Config

from tepals.core.errors import CheckpointError
from tepals.model import loading
from tepals.model.checkpoint.checkpoint import Checkpoint
from tepals.model.checkpoint.prequantized import expand_float8
from tepals.model.linear.quantized import bitsandbytes
from tepals.model.settings import Setup
from tepals.model.sizing import BlockSize
from tests.models import assert_close, llama_config, save_random, states, tokens
from tests.spans import load, step
from tests.training import assert_near, gradients

pytestmark = pytest.mark.slow


def rewrite(folder, change, settings):
    weights, config = Path(folder, "model.safetensors"), Path(folder, "config.json")
    save_file(
        {key: part for name, tensor in load_file(weights).items() for key, part in change(name, tensor).items()},
        weights,
    )
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": settings}))
    return folder


def fp8(folder):
    def change(name, weight):
        if not name.endswith("proj.weight"):
            return {name: weight}
        scales = torch.rand(weight.shape[0] // 32, weight.shape[1] // 32) / 100 + 0.01
        return {name: (weight * 64).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}

    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}
    return rewrite(save_random(folder, llama_config()), change, settings)


def mxfp4(folder):
    def change(name, weight):
        if not name.endswith(("gate_up_proj", "down_proj")):
            return {name: weight}
        groups = (len(weight), weight.shape[2], weight.shape[1] // 32)
        blocks, scales = torch.randint(256, (*groups, 16)).byte(), torch.randint(120, 122, groups).byte()
        return {f"{name}_blocks": blocks, f"{name}_scales": scales}

    sizes = {
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
    }
    config = GptOssConfig(**sizes, num_hidden_layers=8, num_local_experts=4, num_experts_per_tok=2, vocab_size=512)
    return rewrite(save_random(folder, config), change, {"quant_method": "mxfp4"})


def with_bitsandbytes(folder, **options):
    bitsandbytes()
    source = save_random(folder / "plain", llama_config(intermediate_size=128), dtype=torch.float32)
    model = AutoModelForCausalLM.from_pretrained(source, quantization_config=BitsAndBytesConfig(**options))
    model.save_pretrained(folder / "quantised")
    return str(folder / "quantised")


def nf4(folder):
    return with_bitsandbytes(folder, load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float32)


def int8(folder):
    return with_bitsandbytes(folder, load_in_8bit=True)


@pytest.mark.parametrize("make", [nf4, int8])
def test_a_bitsandbytes_checkpoint_is_sized_as_it_is_kept(tmp_path, make):
    checkpoint = Checkpoint(make(tmp_path))
    files = sum(tensor.nbytes for tensor in checkpoint.tensors(lambda name: ".layers.0." in name).values())
    assert 0.9 < BlockSize.of(Setup.nominal(checkpoint.config(), torch.float32)).stored / files < 1.1


@pytest.mark.parametrize("make", [fp8, mxfp4, nf4, int8])
def test_a_quantised_checkpoint_gives_what_transformers_makes_of_it(swarm, tmp_path, make):
    torch.manual_seed(0)
    source = make(tmp_path / "model")
    servers = swarm.serve(source, "0:3", "3:8")
    unfetched = {"quantization_config": Mxfp4Config(dequantize=True)} if make is mxfp4 else {}  # no kernel from the Hub
    local = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, **unfetched).requires_grad_(False)
    remote, local = swarm.client(source), local if make in (nf4, int8) else local.float()
    expected = gradients(local, tokens(1, 20))["inputs"]  # first, as bitsandbytes' are wrong after inference
    for part in local.modules():
        part.support_avx512bf16_for_cpu = False
    assert_close(remote(tokens(1, 20)).logits, local(tokens(1, 20)).logits)
    assert_near(gradients(remote, tokens(1, 20))["inputs"], expected)
    assert not any("WARNING" in server.log for server in servers)


@pytest.mark.parametrize("make", [fp8, mxfp4])
def test_published_matrices_are_packed_one_at_a_time_into_the_same_blocks(tmp_path, monkeypatch, make):
    source, hidden = make(tmp_path), states(1, 20)
    with monkeypatch.context() as patched:
        patched.setattr(loading, "packs_as_it_reads", lambda _: False)
        expected = step(load(source, quant_type="int8"), hidden, 0)
    read = Checkpoint.tensors

    def without_matrices(checkpoint, wanted):
        tensors = read(checkpoint, wanted)
        assert all(each.itemsize > 1 for each in tensors.values())
        return tensors

    monkeypatch.setattr(Checkpoint, "tensors", without_matrices)
    span = load(source, quant_type="int8")
    assert span.path == "fused layers on native8 kernels, with a native step"
    assert torch.equal(step(span, hidden, 0), expected)


@pytest.mark.parametrize(
    ("name", "grid", "steps"), [("_scale_inv", (2, 2), (8, 8)), ("_scale", (), (10, 12)), ("_scale", (10, 1), (1, 12))]
)
def test_fp8_scales_go_by_tiles_that_need_not_divide_the_matrix(name, grid, steps):
    config, scales = llama_config(quantization_config={"weight_block_size": [8, 8]}), torch.rand(grid)
    tensors = {"w": torch.ones(10, 12).to(torch.float8_e4m3fn), f"w{name}": scales}
    expand_float8(config, tensors, torch.float32)
    expected = [[float(torch.atleast_2d(scales)[i // steps[0], j // steps[1]]) for j in range(12)] for i in range(10)]
    assert {name: tensor.tolist() for name, tensor in tensors.items()} == {"w": expected}
    with pytest.raises(CheckpointError, match="no scales"):
        expand_float8(config, {"w": torch.ones(2, 2).to(torch.float8_e4m3fn)}, torch.float32)
