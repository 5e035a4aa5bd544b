from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from transformers import Qwen3MoeConfig

from benchmarks import cards, shapes
from tepals.core.blocks import Blocks
from tepals.core.errors import InvalidRequestError
from tepals.model import sizing
from tepals.model.checkpoint.checkpoint import Checkpoint
from tepals.model.checkpoint.partial_load import resolve_dtype
from tepals.model.loading import load_span
from tepals.model.settings import Setup, SpanSettings
from tepals.model.sizing import BlockSize, TrainingSize, fit
from tepals.model.span import Span, blocks_in
from tepals.server.config import ServerConfig
from tepals.server.first_load import load_first_span
from tepals.server.plan import make_plan
from tests import simulated_device
from tests.families import save_tiny
from tests.models import SMOL, VOCAB, llama_config, local_model, save_random, tokens
from tests.swarm import family

pytestmark = pytest.mark.slow

CPU, MIB = torch.device("cpu"), 1 << 20


@pytest.mark.parametrize("model", ["llama", "gpt2"])
def test_the_estimate_is_what_a_loaded_block_holds(request, model):
    checkpoint = Checkpoint(request.getfixturevalue(model))
    settings = SpanSettings(blocks=Blocks(1, 2), devices=(CPU,), dtype=torch.bfloat16, cache_tokens=64, tuned=False)
    size = BlockSize.of((span := load_span(checkpoint, settings)).setup)
    assert size.weights == sum(tensor.nbytes for tensor in span.stack.parameters())
    assert size.cache_token * 64 == sum(tensor.nbytes for tensor in span.pools[0].blocks[1])


def size_of(**changes):
    """400 MiB a block. For 16,384 tokens, each has 256 of cache, and attention takes 768. Buffers take 224."""
    training = TrainingSize(matrix=0, token=0, pair=0, state=0, queries=1, length=1)
    size = BlockSize(weights=400 * MIB, stored=400 * MIB, loading=0, cache_token=16384, working=0, training=training)
    return replace(size, **changes)


def test_blocks_give_way_before_the_cache_does_unless_they_were_asked_for():
    size = size_of()
    assert fit(size, 3000 * MIB, 32, None, None) == (3, 16384)
    assert fit(size, 3000 * MIB, 2, None, None) == (2, 16384)
    assert fit(size, 3200 * MIB, 32, 5, None) == (5, 7808)
    with pytest.raises(InvalidRequestError, match="need 4272 MiB, but there is room for 3200"):
        fit(size, 3200 * MIB, 32, 5, 16384)
    assert fit(size, 3200 * MIB, 5, None, None) == (5, 7808), "the whole model is worth a smaller cache"


def test_what_the_blocks_leave_goes_to_the_cache_to_the_page():
    assert fit(size_of(), 3000 * MIB, 32, None, None, most_tokens=40960) == (3, 16800)


def test_loading_bounds_the_blocks_and_leaves_its_room_to_the_cache():
    assert fit(size_of(loading=2000 * MIB), 3000 * MIB, 32, None, None, most_tokens=40960) == (2, 25280)
    with pytest.raises(InvalidRequestError, match=r"1 block.* need 3200 MiB"):
        fit(size_of(loading=2800 * MIB), 3000 * MIB, 32, None, None)


def test_without_training_the_cache_gives_way_to_four_fifths_of_the_blocks_whose_weights_fit():
    size = size_of(cache_token=8192, training=None)
    assert fit(size_of(cache_token=8192), 8000 * MIB, 32, None, None) == (14, 16384)
    assert fit(size, 8000 * MIB, 32, None, None) == (16, 9264)
    assert fit(size, 8000 * MIB, 32, None, 16384) == (14, 16384)
    assert fit(replace(size, cache_token=32768), 8000 * MIB, 32, None, None) == (6, 16384), "it would be too small"


def test_a_12_gb_card_holds_12_blocks_of_llama_70b_and_19_without_training():
    with shapes.checkpoint_of(shapes.SHAPES["Llama-3.3-70B"]) as checkpoint:
        training, declining = (cards.on_card(checkpoint, cards.FREE[12], no_training=flag) for flag in (False, True))
    assert len(training.blocks) >= 12
    assert len(declining.blocks) >= 19
    assert min(training.cache_tokens, declining.cache_tokens) >= 15000


def plan_in_4_bits_on_a_cpu(shape, room, monkeypatch):
    monkeypatch.setattr("tepals.server.room.room_on", lambda *_: room)
    with shapes.checkpoint_of(shape) as checkpoint:
        return make_plan(checkpoint, ServerConfig(device="cpu", quant_type="nf4")).settings


def test_granite_fits_a_cpu_server_of_2_gib_in_4_bits(monkeypatch):
    widths = {"hidden_size": 1024, "intermediate_size": 512, "num_attention_heads": 16, "num_key_value_heads": 8}
    counts = {"num_hidden_layers": 24, "num_local_experts": 32, "num_experts_per_tok": 8}
    granite = {"model_type": "granitemoe", "dtype": "bfloat16", "max_position_embeddings": 131072} | widths | counts
    room = (2048 - 480) * MIB  # the process and its daemon take the rest
    assert len(plan_in_4_bits_on_a_cpu(granite, room, monkeypatch).blocks) >= 20


@pytest.mark.parametrize(("name", "blocks"), [("Qwen3-235B-A22B", 4), ("gpt-oss-120b", 3)])
def test_a_cpu_holds_packed_blocks_that_would_not_fit_there_unpacked(monkeypatch, name, blocks):
    """In float32 a block is 9 or 12 GiB."""
    assert len(plan_in_4_bits_on_a_cpu(shapes.SHAPES[name], 8192 * MIB, monkeypatch).blocks) >= blocks


def test_experts_that_cannot_be_quantised_are_named(monkeypatch, caplog):
    plan_in_4_bits_on_a_cpu({"model_type": "jetmoe", "dtype": "bfloat16"}, 8192 * MIB, monkeypatch)
    assert "Only 2% of a block is quantised" in caplog.text


def test_a_quantised_checkpoint_that_names_no_dtype_is_served_in_16_bits():
    with shapes.checkpoint_of(shapes.SHAPES["gpt-oss-120b"]) as checkpoint:
        assert resolve_dtype("auto", checkpoint.config()) == torch.bfloat16
    assert resolve_dtype("auto", llama_config()) == torch.float32


def test_large_mixtures_of_experts_fit_a_12_gb_card_in_4_bits():
    with shapes.checkpoint_of(shapes.SHAPES["gpt-oss-120b"]) as checkpoint:
        settings = cards.on_card(checkpoint, cards.FREE[12], no_training=True)
        assert BlockSize.of(Setup.nominal(checkpoint.config(), settings.dtype, "nf4")).stored < 2048 * MIB
    assert settings.dtype == torch.bfloat16
    assert len(settings.blocks) >= 5


def test_experts_reach_an_accelerator_a_matrix_at_a_time(swarm, tmp_path):
    sizes = {"hidden_size": 64, "moe_intermediate_size": 64, "num_experts": 16, "num_experts_per_tok": 16}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 1, "vocab_size": VOCAB}
    source = save_random(tmp_path / "model", Qwen3MoeConfig(**sizes, initializer_range=0.12))
    flags = ["--device", "sim:0", "--quant_type", "int8", "--attn_cache_tokens", "64", "--throughput", "1"]
    small_device = partial(simulated_device.install_with_room_for, 16 * 64 * 64)
    (server,) = swarm.serve(source, "0:1", flags=flags, sabotage=small_device)
    actual, expected = (model(tokens(1, 9)).logits for model in (swarm.client(source), local_model(source)))
    assert 1e-3 < (actual - expected).norm() / expected.norm() < 0.1
    assert "WARNING" not in server.log


def test_experts_are_sized_as_tensor_parallelism_copies_them(tmp_path):
    checkpoint = Checkpoint(save_tiny(tmp_path, "qwen3_moe")[0])
    settings = SpanSettings(blocks=Blocks(1, 2), devices=(CPU, CPU), dtype=torch.float32, tuned=False)
    span = load_span(checkpoint, settings)
    held = sum(tensor.nbytes for blocks in blocks_in(span.stack) for tensor in blocks.parameters())
    assert BlockSize.of(span.setup).weights < BlockSize.of(span.setup).stored == held


@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="reads a process's peak memory from Linux")
@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_a_backward_pass_takes_no_more_than_is_reserved_for_it(family):
    shape = {"model_type": family, "hidden_size": 256, "intermediate_size": 512, "head_dim": 16}
    shape |= {"num_attention_heads": 16, "num_key_value_heads": 4, "num_hidden_layers": 1}
    shape |= {"num_local_experts": 8, "num_experts_per_tok": 2} if family == "gpt_oss" else {}
    with shapes.checkpoint_of(shapes.few_blocks(shape)) as checkpoint:
        shapes.write_weights(checkpoint)
        span = load_span(checkpoint, SpanSettings(blocks=Blocks(0, 1), devices=(CPU,), dtype=torch.float32))
    cards.training_peak(span, 200)  # torch allocates some buffers at first use
    reserve = TrainingSize.of(span.setup).reserve(1)
    assert cards.training_peak(span, 1024) < reserve < 200 * MIB


@pytest.mark.parametrize(
    "file", ["memory.max", "system.slice/memory.max", "memory/system.slice/t/memory.limit_in_bytes"]
)
def test_a_cgroups_limit_is_all_the_memory_there_is_whatever_the_cap(tmp_path, monkeypatch, file):
    assert sizing.room_on(CPU, 1 << 50) <= psutil.virtual_memory().total
    monkeypatch.setattr(sizing, "_GROUPS", tmp_path)
    monkeypatch.setattr(sizing, "_OWN_GROUPS", tmp_path / "own")
    (tmp_path / "own").write_text("0::/system.slice/t\n")
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_text(f"{psutil.Process().memory_info().rss + 164 * MIB}\n")
    assert 70 * MIB < sizing.room_on(CPU, None) < 90 * MIB < sizing.room_on(CPU, 1 << 50) < 110 * MIB


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="reads a process's peak memory from Linux")
def test_max_memory_holds_through_the_race_long_prompts_and_many_sessions(swarm):
    Checkpoint(SMOL).fetch()
    (server,) = swarm.serve(SMOL, None, flags=["--max_memory", "1150MiB", "--throughput", "eval"])
    start, end = map(int, server.wait_for(r"Started: blocks (\d+):(\d+)").groups())
    blocks = swarm.client(SMOL, "AutoDistributedModel").h[start:end]

    def converse(_):
        with blocks.inference_session() as session:
            for length in (1200, 1, 1, 1):
                session.step(torch.ones(1, length, blocks.config.hidden_size))

    with ThreadPoolExecutor(16) as pool:  # which ask for more than the whole cache
        list(pool.map(converse, range(16)))
    statuses = [Path(f"/proc/{member.pid}/status").read_text() for member in family(server.process.pid)]
    peak_mib = sum(int(status.partition("VmHWM:")[2].split()[0]) for status in statuses) / 1024
    print(f"{end - start} blocks peaked at {peak_mib:.0f} MiB")
    assert 1 < end - start < 30 and peak_mib <= 1150


def test_without_the_native_step_float32_is_taken_on_a_cpu_only_where_it_costs_no_blocks():
    def dtype(**settings):
        return make_plan(Checkpoint(SMOL), ServerConfig(device="cpu", kernels="plain", **settings)).settings.dtype

    tight = psutil.Process().memory_info().rss + 1000 * MIB
    assert dtype(max_memory=tight) == torch.bfloat16
    assert dtype(max_memory=tight, num_blocks=2) == dtype(max_memory=tight + 4096 * MIB) == torch.float32


def test_a_model_too_large_for_float32_weights_keeps_the_native_step_and_is_sized_by_what_that_stores(
    restart, tmp_path
):
    wide = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
    llama_config(num_hidden_layers=48, dtype="bfloat16", **wide).save_pretrained(tmp_path)  # 5,568 MiB in 16 bits

    def plan(room, **flags):
        config = ServerConfig(device="cpu", max_memory=psutil.Process().memory_info().rss + room * MIB, **flags)
        settings = make_plan(Checkpoint(str(tmp_path)), config).settings
        return settings.dtype, len(settings.blocks)

    assert plan(8400) == (torch.float32, 48)
    dtype, blocks = plan(4500)
    assert dtype == torch.float32
    assert blocks > 1.7 * plan(4500, kernels="plain", torch_dtype="float32")[1]
    assert plan(4500, kernels="plain")[0] == torch.bfloat16


def test_the_cache_gives_way_to_what_the_warm_up_measures(llama, monkeypatch):
    checkpoint, config = Checkpoint(llama), ServerConfig(device="cpu")
    plan = make_plan(checkpoint, config)
    plan = replace(plan, parts=[plan.parts[0]._replace(room=570 * MIB)])
    assert load_first_span(checkpoint, config, plan, Blocks(0, 8)).settings.cache_tokens == 16384

    def greedy(span, segments, *arguments, run=Span.run):
        ballast = torch.ones(300 * MIB * (segments[0].inputs.length == plan.pass_tokens), dtype=torch.uint8)
        return run(span, segments, *arguments)[: 1 + len(ballast)]

    monkeypatch.setattr(Span, "run", greedy)
    assert load_first_span(checkpoint, config, plan, Blocks(0, 8)).settings.cache_tokens < 16384
