import time

import pytest
import torch
from torch import nn
from torch.nn.functional import linear

from tepals.model.linear import autotune
from tepals.model.linear.kernels import KERNELS, Kernel, KernelLinear, Packed16, Transposed
from tepals.model.result_cache import remembered

needs_fbgemm = pytest.mark.skipif("fbgemm" not in torch.backends.quantized.supported_engines, reason="needs an x86 CPU")


@pytest.fixture(autouse=True)
def memo(tmp_path, monkeypatch):
    monkeypatch.setenv("TEPALS_CACHE", str(tmp_path))
    return tmp_path


@pytest.fixture
def slow_plain(monkeypatch):
    call = Kernel.__call__
    monkeypatch.setattr(Kernel, "__call__", lambda self, x: time.sleep(0.02 * (type(self) is Kernel)) or call(self, x))


def layers(stored_in=torch.bfloat16):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(48, 80), nn.Linear(80, 48, bias=False)).to(stored_in).float().requires_grad_(False)


class Wrong(Transposed):
    name = "wrong"

    def __call__(self, states):
        return super().__call__(states) * 1.001


class Unavailable(Kernel):
    name = "unavailable"

    def _pack(self, weight):
        return torch.ops.nonesuch.pack(weight)


@needs_fbgemm
@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_each_kernel_is_a_linear_layer_with_gradients(kernel):
    stock = layers()[0]
    layer = KernelLinear(kernel(stock.weight, stock.bias), 80, 48)
    for shape in [(48,), (1, 48), (2, 9, 48), (1, 0, 48)]:
        states = torch.randn(shape)
        torch.testing.assert_close(layer(states), stock(states))
    states = torch.randn(3, 48, requires_grad=True)
    torch.testing.assert_close(*(torch.autograd.grad(each(states).sum(), states) for each in (layer, stock)))
    states = states.detach().double()
    torch.testing.assert_close(
        layer.double()(states), linear(states, stock.weight.double(), stock.bias.double()), atol=1e-6, rtol=0
    )


@needs_fbgemm
def test_torch_still_has_the_shortcut_past_its_operator_wrapper():
    assert type(Packed16(torch.ones(4, 4), None)._multiply).__name__ == "builtin_function_or_method"


def test_the_fastest_kernel_that_is_right_wins_and_is_remembered(slow_plain, monkeypatch):
    rivals, model, states = [Kernel, Wrong, Unavailable, Transposed], layers(), torch.randn(2, 48)
    assert autotune.tune(model, "m", {1: 1.0}, rivals) == {"transposed": 2}
    torch.testing.assert_close(model(states), layers()(states))
    monkeypatch.setattr(autotune, "_race", lambda *_: "plain")
    assert autotune.tune(layers(), "m", {1: 1.0}, rivals) == {"transposed": 2}
    assert autotune.tune(layers(), "another model", {1: 1.0}, rivals) == {"plain": 2}


def test_a_kernel_that_has_become_available_is_raced_though_a_winner_is_remembered(slow_plain, monkeypatch):
    with monkeypatch.context() as before:
        before.setattr(Transposed, "is_available", lambda _: False)
        assert autotune.tune(layers(), "m", {1: 1.0}, [Kernel, Transposed]) == {"plain": 2}
    assert autotune.tune(layers(), "m", {1: 1.0}, [Kernel, Transposed]) == {"transposed": 2}


@needs_fbgemm
def test_16_bit_packing_is_used_only_where_it_loses_nothing(slow_plain):
    assert autotune.tune(layers(torch.float32), "float32", {1: 1.0}, [Kernel, Packed16]) == {"plain": 2}
    assert autotune.tune(layers(), "bfloat16", {1: 1.0}, [Kernel, Packed16]) == {"packed16": 2}
    outlier = layers()
    outlier[1].weight[0, 0] = 2.0**17
    assert autotune.tune(outlier, "bfloat16", {1: 1.0}, [Kernel, Packed16]) == {"packed16": 1, "plain": 1}


def test_a_damaged_or_unwritable_memo_costs_only_time(memo, monkeypatch):
    assert [remembered(["q"], lambda answer=answer: answer) for answer in "ab"] == ["a", "a"]
    (path,) = memo.glob("*/*.json")
    for damage in (b"", b"[1]", b'{"answer": 3}', b"\xff\xfe"):
        path.write_bytes(damage)
        assert remembered(["q"], lambda: "c") == "c"
    monkeypatch.setenv("TEPALS_CACHE", str(path))
    assert remembered(["q"], lambda: "d") == "d"
