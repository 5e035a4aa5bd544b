"""The Triton step and its graphs, in Triton's interpreter, against transformers."""

from dataclasses import replace

import pytest
import torch

from tepals.core.blocks import Blocks
from tepals.core.errors import InvalidRequestError
from tepals.model.attention.batch import Segment
from tepals.model.families.traits import Family
from tepals.model.loading import tuned_span
from tepals.model.lora.lora import Lora
from tepals.model.lora.peft_format import layers_of
from tepals.model.runners import triton_block, triton_support
from tepals.model.runners.hf_paged import StockBlocks
from tepals.model.runners.select import select
from tepals.model.runners.triton_graph import TritonGraphs
from tepals.model.settings import Setup
from tepals.model.states.inputs import Inputs
from tests.fused_families import FEATURES, tiny_model
from tests.models import assert_close, local_blocks, states
from tests.recording import capture, recording
from tests.spans import SETTINGS, load, step
from tests.training import lora_config

pytestmark = [pytest.mark.slow, pytest.mark.skipif(torch.cuda.is_available(), reason="`make gpu` checks a real one")]

PAIR = Blocks(2, 4)  # of most families, one of each kind of block


def on_triton(source, **changes):
    return load(str(source), **{"blocks": PAIR, "triton": "always"} | changes)


def unprobed(model, **changes):
    """The probe takes several seconds in the interpreter."""
    settings = replace(SETTINGS, **{"blocks": PAIR, "triton": "always"} | changes)
    setup = Setup.of(model.config, Family(cache="paged", pads=True, results=0), settings)
    stock = StockBlocks(model.to(settings.dtype), "model.layers", settings.blocks, setup.family)
    return tuned_span(setup, select(setup).quickest.arrange(stock, setup), "tiny")


def graphed(span):
    span.runners.insert(0, TritonGraphs(span.setup, span.stack, span.pools, capture))
    return span


def in_steps(span, hidden, *edges):
    parts = zip([0, *edges], hidden.tensor_split(edges, 1), strict=True)
    return torch.cat([step(span, part, start) for start, part in parts], 1)


def median_error(found, expected):
    return ((found - expected).norm(dim=2) / expected.norm(dim=2)).median()


@pytest.fixture
def as_a_gpu(monkeypatch):
    """Lets `auto` choose Triton on the CPU, and so fall back from it."""
    refusal = triton_support.why_no_triton

    def why_not(setup):
        return refusal(replace(setup, settings=replace(setup.settings, triton="always")) if is_auto(setup) else setup)

    def is_auto(setup):
        return setup.settings.triton == "auto" and setup.config.name_or_path

    for module in ("runners.triton_support", "runners.triton_step", "loading"):
        monkeypatch.setattr(f"tepals.model.{module}.why_no_triton", why_not)
    monkeypatch.setattr("tepals.model.runners.fused.why_unavailable", lambda: "no compiler")
    monkeypatch.setattr("tepals.model.runners.native.why_unavailable", lambda: "no compiler")


@pytest.mark.parametrize("family", FEATURES)
def test_prefill_decode_and_drafts_are_exact(family, tmp_path):
    span, hidden = unprobed(tiny_model(family, tmp_path)), states(1, 11)
    assert span.path.endswith("with a triton step")
    assert_close(in_steps(span, hidden, 8, 9), local_blocks(str(tmp_path), hidden, 2, 4))


@pytest.mark.parametrize(("family", "mode", "most"), [("glm4_moe", "int8", 0.03), ("gpt_oss", "nf4", 0.25)])
def test_packed_weights_stay_close_and_pass_gradients(family, mode, most, tmp_path):
    tiny_model(family, tmp_path)
    span, hidden = on_triton(tmp_path, quant_type=mode, blocks=Blocks(3, 4)), states(1, 12).requires_grad_()
    expected = local_blocks(str(tmp_path), hidden, 3, 4)
    assert set(span.kernels) == {"triton8" if mode == "int8" else "triton4"}
    assert 1e-4 < median_error(in_steps(span, hidden.detach(), 11), expected) < most
    outputs = span.run_uncached(Inputs(hidden), None, Blocks(3, 4)), expected
    assert median_error(*(torch.autograd.grad(each, hidden, states(1, 12, seed=1))[0] for each in outputs)) < 2 * most


def test_float16_is_close(tmp_path):
    span, hidden = unprobed(tiny_model("gpt_oss", tmp_path), dtype=torch.float16), states(1, 9)
    assert median_error(in_steps(span, hidden, 8), local_blocks(str(tmp_path), hidden, 2, 4)) < 5e-3


@pytest.mark.parametrize(("family", "attention"), [("olmo2", "TritonAttention"), ("deepseek_v3", "SdpaAttention")])
def test_a_family_with_no_block_of_ours_gets_the_same_kernels(family, attention, tmp_path):
    span, hidden = unprobed(tiny_model(family, tmp_path)), states(1, 7)
    assert span.runners[0]._backend.__name__ == attention
    assert ("triton" in span.kernels) == (family == "deepseek_v3"), "only its experts"
    assert_close(in_steps(span, hidden, 6), local_blocks(str(tmp_path), hidden, 2, 4))


@pytest.mark.parametrize(
    ("family", "mode", "rows", "most"),
    [
        ("gemma3_text", "none", 1, 12),
        ("llama", "nf4", 3, 12),
        ("qwen3_moe", "nf4", 1, 16),
        ("glm4_moe", "none", 3, 16),
    ],
)
def test_a_decode_step_has_few_launches_copies_no_cache_and_never_waits(family, mode, rows, most, tmp_path):
    def launches(blocks):
        segment = Segment(Inputs(states(rows, 1)), 0, [[row] for row in range(rows)])
        batches = runner._pack([segment], runner._backend)
        with torch.inference_mode(), recording() as recorded:
            runner._forward(batches, blocks)
        return recorded

    model = tiny_model(family, tmp_path, layer_types=["full_attention"] * 6)
    span = unprobed(model, quant_type=mode, blocks=Blocks(4, 6))
    runner = span.runners[0]
    one, two = launches(Blocks(4, 5)), launches(Blocks(4, 6))
    assert 8 <= len(two) - len(one) <= most
    assert len(one) - (len(two) - len(one)) <= 4, "a pass itself takes the tables of RoPE, and a last sum"
    caches = {tensor.untyped_storage().data_ptr() for pair in span.pools[0].blocks.values() for tensor in pair}
    touching = {name for name, tensors, _ in two if caches & {each.untyped_storage().data_ptr() for each in tensors}}
    assert touching == {"_rotate_and_store", "_attend"}


def test_the_recording_notices_a_wait():
    for wait in (int, lambda tensor: tensor.tolist(), torch.nonzero):
        with pytest.raises(AssertionError, match="wait"), recording():
            wait(torch.ones(1))


def test_one_graph_serves_every_context_and_its_spare_tokens_change_nothing(tmp_path):
    span, hidden = graphed(unprobed(tiny_model("gpt_oss", tmp_path))), states(1, 64)
    assert_close(in_steps(span, hidden, 3, 7, 57, 61), local_blocks(str(tmp_path), hidden, 2, 4))
    assert list(span.runners[0]._graphs.by_shape) == [(4, PAIR)]


def test_decode_and_drafts_replay_while_prefill_adapters_and_prompts_run_beside_them(llama):
    span, hidden, prompts = graphed(on_triton(llama)), states(1, 52), states(2, 1, 2)
    layers = layers_of(lora_config(), span.config)
    lora = Lora(layers, 0.1 * states(sum(layer.size for layer in layers) // 64).flatten()).within(PAIR)
    mask = torch.tensor([[0, 1, 1]], dtype=torch.uint8)
    span.run([Segment(Inputs(hidden[:, :4]), 0, [[0]])], PAIR)
    segments = [
        Segment(Inputs(hidden[:, 4:5]), 4, [[1]], copies=[(0, 1)]),
        Segment(Inputs(hidden[:, :3], mask), 0, [[2]], padded=True),
        Segment(Inputs(hidden), 0, [[6, 5, 4, 3]]),
        Segment(Inputs(hidden[:, :2]), 0, [[7]], lora=lora),
        Segment(Inputs(hidden[:, :2], prompts=prompts), 0, [[8]]),
    ]
    replayed, beside = span.start(segments, PAIR)
    assert (replayed.segments, beside.segments) == (segments[:2], segments[2:])
    decoded, padded, prefilled, adapted, prompted = *replayed.outputs(), *beside.outputs()
    assert_close(prefilled, expected := local_blocks(llama, hidden, 2, 4))
    assert_close(decoded, expected[:, 4:5])
    assert_close(padded[:, 1:], local_blocks(llama, hidden[:, :3], 2, 4, attention_mask=mask)[:, 1:])
    assert_close(prompted, local_blocks(llama, hidden[:, :2], 2, 4, prompts))
    assert_close(adapted, load(llama, tuned=False).run(segments[3:4], PAIR)[0])
    assert (adapted - expected[:, :2]).abs().max() > 0.05, "the adapter does something"


def test_more_tokens_than_a_graph_holds_take_several_replays(tmp_path, monkeypatch):
    monkeypatch.setattr("tepals.model.runners.triton_graph.MAX_TOKENS", 2)
    span, hidden = graphed(unprobed(tiny_model("llama", tmp_path))), states(3, 1)
    (launch,) = span.start([Segment(Inputs(row[None]), 0, [[nth]]) for nth, row in enumerate(hidden)], PAIR)
    assert_close(torch.cat(launch.outputs()), local_blocks(str(tmp_path), hidden, 2, 4))
    assert list(span.runners[0]._graphs.by_shape) == [(2, PAIR), (1, PAIR)]


def test_a_graph_that_cannot_be_captured_leaves_the_step_uncaptured(llama, caplog):
    def refuse(_):
        raise RuntimeError("operation not permitted when stream is capturing")

    span = on_triton(llama)
    span.runners.insert(0, TritonGraphs(span.setup, span.stack, span.pools, refuse))
    assert_close(in_steps(span, states(1, 2), 1), local_blocks(llama, states(1, 2), 2, 4))
    assert caplog.text.count("will run uncaptured") == 1


def test_a_page_outside_the_pool_never_reaches_a_kernel(llama):
    with pytest.raises(IndexError, match="pages"):
        step(on_triton(llama), states(1, 1), 0, first_page=256)


def test_a_step_that_fails_the_probe_falls_back_to_torch_unless_it_was_demanded(llama, as_a_gpu, monkeypatch, caplog):
    assert "triton" in on_triton(llama, triton="auto").path
    monkeypatch.setattr(triton_block, "activate", lambda _, both: both.chunk(2, 1)[0])
    span = on_triton(llama, triton="auto")
    assert span.path.startswith("fused layers")
    assert "triton" not in span.path
    assert "with a triton step differs from transformers" in caplog.text
    assert_close(step(span, states(1, 3), 0), local_blocks(llama, states(1, 3), 2, 4))
    with pytest.raises(InvalidRequestError, match=r"differs from transformers.*Drop --kernels triton"):
        on_triton(llama)


def test_if_only_the_experts_kernels_fail_their_check_the_rest_stay(tmp_path, as_a_gpu, monkeypatch):
    monkeypatch.setattr(triton_support, "kernel_fault", lambda *_, heads=None, **__: None if heads else "it is wrong")
    tiny_model("mixtral", tmp_path)
    span = on_triton(tmp_path, triton="auto")
    assert span.path.endswith("with a triton step")
    assert "triton" not in span.kernels
    assert_close(step(span, states(1, 3), 0), local_blocks(str(tmp_path), states(1, 3), 2, 4))
