import pytest
import torch

from tepals.core.blocks import Blocks
from tepals.model.attention.batch import Segment
from tepals.model.checkpoint.checkpoint import Checkpoint
from tepals.model.linear import autotune
from tepals.model.loading import load_span
from tepals.model.settings import SpanSettings
from tepals.model.sizing import BlockSize
from tepals.model.states.inputs import Inputs
from tests.models import assert_close, assert_same, exactly, llama_config, local_blocks, save_random, states, tokens

pytestmark = pytest.mark.slow


def test_two_cpu_shards_serve_exactly(swarm, llama, local):
    (server,) = swarm.serve(llama, "0:8", flags=["--tensor_parallel_devices", "cpu", "cpu", "--throughput", "eval"])
    remote, options = swarm.client(llama), exactly(12, num_beams=2, attention_mask=torch.tensor([[0, 1, 1], [1, 1, 1]]))
    assert_close(remote(tokens(2, 70)).logits, local(tokens(2, 70)).logits)
    assert_same(remote.generate(tokens(2, 3), **options), local.generate(tokens(2, 3), **options))
    assert "as parallel layers" in server.log and "Warning" not in server.log and "WARNING" not in server.log


def test_each_shard_caches_only_its_own_heads_and_one_that_fails_hangs_no_other(tmp_path, monkeypatch):
    monkeypatch.setattr(BlockSize, "loaded_together", 2)
    monkeypatch.setattr(autotune, "remembered", lambda *_: "transposed")
    source = save_random(tmp_path, llama_config(attention_bias=True, mlp_bias=True, intermediate_size=97))
    blocks, hidden = Blocks(2, 6), states(1, 9)
    settings = SpanSettings(blocks=blocks, devices=(torch.device("cpu"),) * 2, dtype=torch.float32, cache_tokens=16)
    span = load_span(Checkpoint(source), settings)
    with monkeypatch.context() as fault, pytest.raises(RuntimeError):
        fault.setattr(span.pools[1], "of_block", lambda *_: torch.ones(1).view(2))
        span.run([Segment(Inputs(hidden), 0, [[0]])], blocks)
    assert_close(span.run([Segment(Inputs(hidden), 0, [[0]])], blocks)[0], local_blocks(source, hidden, 2, 6))
    first, second = (pool.blocks[5][0][:9] for pool in span.pools)
    assert first.shape == second.shape == (9, 1, 16) and not torch.equal(first, second)


@pytest.mark.parametrize(
    ("family", "cause"), [("llama", "2 key heads cannot be split over 3"), ("gpt2", "cannot split")]
)
def test_a_split_that_cannot_work_is_refused(request, swarm, family, cause):
    server = swarm.launch(request.getfixturevalue(family), "0:8", "--tensor_parallel_devices", "cpu", "cpu", "cpu")
    assert server.exit_code() == 1 and cause in server.log and len(server.log.splitlines()) == 1
