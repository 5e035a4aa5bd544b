import sys

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.nn.functional import linear

import tepals
from tepals.core.errors import InvalidRequestError
from tepals.core.extras import import_extra
from tepals.model.linear import quantized
from tepals.model.linear.autotune import tune
from tepals.model.linear.kernels import KERNELS, KernelLinear
from tepals.model.linear.quantized import NATIVE_QUANTIZED, QUANTIZED
from tepals.model.native import panels
from tests.models import assert_close, tokens
from tests.spans import load
from tests.swarm import record_of
from tests.training import assert_near, gradients

ERRORS = {"int8": 0.02, "nf4": 0.12}  # what rounding normal weights to that many levels gives
LOSSY = [(mode, kernel) for mode in QUANTIZED for kernel in [*QUANTIZED[mode], NATIVE_QUANTIZED[mode]]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("mode", "kernel"), LOSSY)
def test_each_kernel_is_as_close_as_its_width_allows(mode, kernel, dtype):
    torch.manual_seed(0)
    weight, bias = torch.randn(160, 96, dtype=dtype).t(), torch.randn(96, dtype=dtype)
    weight[3] = 0
    for shape in [(1, 160), (1, 9, 160)]:
        states = torch.randn(shape, dtype=dtype)
        actual, expected = kernel(weight, bias)(states), linear(states, weight, bias)
        assert (actual.dtype, actual.shape) == (dtype, expected.shape)
        assert ERRORS[mode] / 20 < (actual - expected).norm() / expected.norm() < ERRORS[mode]


@pytest.mark.parametrize(("mode", "error"), [("int8", 0.1), ("nf4", 0.8)])
def test_a_quantised_server_says_so_and_a_client_can_refuse_it(swarm, llama, local, mode, error):
    (server,) = swarm.serve(llama, "0:8", flags=["--quant_type", mode, "--throughput", "1e9"])
    remote, expected = swarm.client(llama, route_timeout=0), local(tokens(1, 20)).logits
    assert 1e-3 < (remote(tokens(1, 20)).logits - expected).norm() / expected.norm() < error
    assert record_of(remote, server).quant_type == mode and "plain" not in server.log
    ours, theirs = (gradients(model, tokens(1, 20))["inputs"].flatten() for model in (remote, local))
    assert torch.cosine_similarity(ours, theirs, 0) > 1 - error

    remote.config.allow_quantized_servers = False
    with pytest.raises(tepals.NoRouteError, match="allow_quantized_servers"):
        remote(tokens(1, 20))
    swarm.serve(llama, "0:8", flags=["--throughput", "1"])
    assert_close(remote(tokens(1, 20)).logits, expected)


def test_a_missing_extra_gives_the_command_that_installs_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensor_parallel", None)
    with pytest.raises(tepals.InvalidRequestError, match=r"pip install '.\[parallel\]'"):
        import_extra("tensor_parallel", "parallel")


@pytest.mark.parametrize("kernel", [*KERNELS, *(kernel for _, kernel in LOSSY)], ids=lambda kernel: kernel.name)
def test_each_kernel_gives_the_gradient_of_its_own_product_even_after_inference(kernel):
    torch.manual_seed(0)
    layer = KernelLinear(kernel(torch.randn(96, 160).bfloat16().float(), None), 96, 160)
    with torch.inference_mode():
        matrix = layer(torch.eye(160))
    states, gradient = torch.randn(2, 3, 160, requires_grad=True), torch.randn(2, 3, 96)
    layer(states).backward(gradient)
    assert_near(states.grad, gradient @ matrix.t(), 4e-3 if kernel.tolerance else 1e-5)  # a product's 16-bit result


@pytest.mark.parametrize("kernel", [kernel for _, kernel in LOSSY], ids=lambda kernel: kernel.name)
def test_tiles_give_the_product_and_the_gradient_of_the_whole_matrix(kernel, monkeypatch):
    torch.manual_seed(0)
    packed, states, gradient = kernel(torch.randn(208, 150), None), torch.randn(2, 3, 150), torch.randn(2, 3, 208)
    product, matrix = packed(states), packed.unpack()
    monkeypatch.setattr(quantized, "_CPU_TILE_WEIGHTS", 1)  # so 64 rows or columns each, and fewer in the last
    monkeypatch.setattr(panels, "_TILE_WEIGHTS", 1)
    monkeypatch.setattr(kernel, "unpack", None)
    assert_near(packed(states), product, 1e-5)
    assert_near(packed.back(gradient), gradient @ matrix, 1e-5)


@pytest.mark.parametrize(("mode", "bits"), [("int8", 8.5), ("nf4", 5)])
def test_a_packed_matrix_is_as_small_as_stated_and_the_same_however_it_is_packed(mode, bits, monkeypatch):
    weight = torch.randn(256, 128, generator=torch.Generator().manual_seed(0))
    whole = NATIVE_QUANTIZED[mode](weight, None).stored.memory
    assert 8 * whole.nbytes == bits * weight.numel()
    monkeypatch.setattr(panels, "_TILE_WEIGHTS", 1)
    assert torch.equal(NATIVE_QUANTIZED[mode](weight, None).stored.memory, whole)


def test_searching_for_4_bit_levels_beats_taking_the_extremes():
    weight = torch.randn(256, 32, generator=torch.Generator().manual_seed(0))
    low, high = weight.aminmax(dim=1, keepdim=True)
    plain = ((weight - low) / (high - low) * 15).round() * (high - low) / 15 + low
    assert (NATIVE_QUANTIZED["nf4"](weight, None).unpack() - weight).norm() < 0.96 * (plain - weight).norm()


@pytest.mark.parametrize("mode", NATIVE_QUANTIZED)
def test_an_outlier_spoils_only_its_own_group_and_nan_only_its_own_row(mode):
    torch.manual_seed(0)
    weight, states = torch.randn(40, 96), torch.randn(3, 96)
    weight[:, :32] = 0
    kernel = NATIVE_QUANTIZED[mode](weight, None)
    clean = kernel(states)
    states[0, 5], states[1, 40] = 1e6, torch.nan
    spoiled = kernel(states)
    assert torch.equal(spoiled[::2], clean[::2]) and spoiled[1].isnan().all()


def test_running_out_of_memory_while_quantising_is_an_error_and_not_a_matrix_left_whole(llama, monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(quantized._Quantized, "_by_tiles", full)
    with pytest.raises(InvalidRequestError, match=r"ran out of memory while loading blocks 2:6.*--num_blocks"):
        load(llama, quant_type="int8", tuned=False)


def test_a_matrix_that_no_quantised_kernel_takes_is_named(caplog):
    layers = torch.nn.ModuleList([torch.nn.Linear(64, 3)]).requires_grad_(False)
    assert tune(layers, "odd", {1: 1.0}, [quantized.PackedInt4]) == {"plain": 1}
    assert "A matrix of [3, 64] stays in torch.float32" in caplog.text


@pytest.mark.parametrize("kernel", [quantized.PackedInt8, quantized.PackedInt4])
def test_torchs_own_packed_products_are_called_as_an_accelerator_wants(kernel):
    """Fake tensors have no values, but check shapes and dtypes as CUDA's and MPS's operators do."""
    with FakeTensorMode():
        weight, states = (torch.empty(rows, 200, dtype=torch.float16, device="meta") for rows in (48, 3))
        assert kernel(weight, None)(states).shape == (3, 48)
