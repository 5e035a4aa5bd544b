from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch

from tepals.core.blocks import Blocks
from tepals.core.errors import InvalidRequestError
from tepals.model import sizing
from tepals.model.checkpoint.checkpoint import Checkpoint
from tepals.model.loading import load_span
from tepals.model.settings import SpanSettings
from tepals.model.sizing import BlockSize, fit
from tepals.model.span import Span
from tepals.server.config import ServerConfig
from tepals.server.plan import load_first_span, make_plan
from tests.models import SMOL, llama_config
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


def test_blocks_give_way_before_the_cache_does_unless_they_were_asked_for():
    size = BlockSize(weights=400 * MIB, stored=400 * MIB, cache_token=4096, working=0)  # 64 MiB of cache, 1056 to load
    assert fit(size, 3000 * MIB, 32, None, None) == (4, 16384)
    assert fit(size, 3000 * MIB, 2, None, None) == (2, 16384)
    assert fit(size, 3200 * MIB, 32, 5, None) == (5, 4096)
    with pytest.raises(InvalidRequestError, match="need 3376 MiB, but there is room for 3200"):
        fit(size, 3200 * MIB, 32, 5, 16384)
    assert fit(size, 3200 * MIB, 5, None, None) == (5, 4096), "the whole model is worth a smaller cache"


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
    (server,) = swarm.serve(SMOL, None, flags=["--max_memory", "1200MiB", "--throughput", "eval"])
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
    assert 1 < end - start < 30 and peak_mib <= 1200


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
    plan = replace(make_plan(checkpoint, config), room=640 * MIB)
    assert load_first_span(checkpoint, config, plan, Blocks(0, 8)).settings.cache_tokens == 16384

    def greedy(span, segments, blocks, run=Span.run):
        ballast = torch.ones(300 * MIB * (segments[0].inputs.length == plan.pass_tokens), dtype=torch.uint8)
        return run(span, segments, blocks)[: 1 + len(ballast)]

    monkeypatch.setattr(Span, "run", greedy)
    assert load_first_span(checkpoint, config, plan, Blocks(0, 8)).settings.cache_tokens < 16384
