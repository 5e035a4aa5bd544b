"""The native step."""

import os
import platform
from pathlib import Path

import pytest
import torch

from tepals.model.native.bindings import library
from tepals.model.runners.select import select
from tests.families import save_tiny
from tests.models import assert_close, llama_config, local_blocks, save_random, states
from tests.spans import load, step


@pytest.mark.parametrize("flags", ["", " -mno-avx"] if platform.machine() == "x86_64" else [""])
def test_the_native_step_is_exact_and_gives_the_same_bits_however_a_text_is_cut(tmp_path, restart, flags):
    restart(CC=os.environ.get("CC", "cc") + flags)
    config = llama_config(attention_bias=True, mlp_bias=True, head_dim=24, num_attention_heads=8, intermediate_size=112)
    source, hidden = save_random(tmp_path, config), states(2, 70)
    span = load(source)
    assert span.path.endswith("with a native step")
    assert_close(whole := step(span, hidden, 0), local_blocks(source, hidden, 2, 6))
    try:
        torch.set_num_threads(3)
        parts = [
            step(span, hidden[:1, start:end], start, 100) for start, end in [(0, 15), (15, 16), (16, 19), (19, 70)]
        ]
    finally:
        torch.set_num_threads(1)
    assert torch.equal(torch.cat(parts, 1), whole[:1])

    mask, ids = torch.ones(2, 70, dtype=torch.uint8), torch.arange(70).expand(2, -1) * 3
    mask[0, :20] = mask[1, 30] = 0
    expected = local_blocks(source, hidden, 2, 6, attention_mask=mask, position_ids=ids)
    assert_close(step(span, hidden, 0, mask=mask, position_ids=ids)[mask.bool()], expected[mask.bool()])


@pytest.mark.parametrize("command", ["no-such-compiler", "false"])
def test_without_a_compiler_torch_does_the_work(llama, restart, command):
    restart(CC=command)
    span = load(llama)
    assert "native" not in span.path
    assert_close(step(span, states(1, 9), 0), local_blocks(llama, states(1, 9), 2, 6))


def test_the_native_step_ignores_the_default_dtype(llama, restart):
    span, hidden = load(llama), states(1, 40)
    torch.set_default_dtype(torch.bfloat16)
    try:
        span.resize_cache(span.settings.cache_tokens)
        output = step(span, hidden, 0)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_close(output, local_blocks(llama, hidden, 2, 6))


def test_a_compiler_that_is_installed_after_the_first_start_is_used_at_the_next(llama, restart):
    compiler = os.environ.get("CC", "cc")
    restart(CC="no-such-compiler")
    assert "no working C compiler" in select(load(llama).setup).passed_over["a native step"]
    restart(CC=compiler)
    assert load(llama).path == "fused layers on native kernels, with a native step"


@pytest.mark.slow
def test_a_compiler_without_openmp_gives_threads_all_the_same(tmp_path, restart):
    """As Apple's clang, it refuses the flag."""
    (compiler := tmp_path / "cc").write_text('#!/bin/sh\ncase " $* " in *" -fopenmp "*) exit 1;; esac\nexec cc "$@"\n')
    compiler.chmod(0o755)
    restart(CC=compiler, TEPALS_CACHE=tmp_path / "cache")
    source, _ = save_tiny(tmp_path / "model", "glm4_moe")
    span, hidden = load(source, quant_type="nf4"), states(2, 300)
    assert span.path.endswith("with a native step")
    symbols = Path(library()._name).read_bytes()
    assert b"pthread_create" in symbols
    assert b"GOMP_" not in symbols
    alone = step(span, hidden, 0)
    try:
        torch.set_num_threads(3)
        assert torch.equal(step(span, hidden, 0), alone)
    finally:
        torch.set_num_threads(1)
