"""Kernels that keep a matrix in 8 or 4 bits. They are lossy, and run only where --quant_type asks for them.

torch's dynamic int8 product would be quicker on a CPU. It is left out because it gives all the rows of a pass one
scale, so that one session's outliers would spoil the others.
"""

import logging
import sys
from functools import cache
from typing import Any

import torch

from tepals.core.extras import import_extra
from tepals.model.linear.kernels import Kernel

_GROUP = 64  # weights that share a scale, in 4 bits


@cache
def bitsandbytes() -> Any:
    """Imports bitsandbytes with the `kernels` package hidden: on some CPUs it would fetch code from the Hub by it."""
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    hidden = sys.modules.get("kernels")
    sys.modules["kernels"] = None  # type: ignore[assignment]
    try:
        return import_extra("bitsandbytes", "quantization")
    finally:
        del sys.modules["kernels"]
        if hidden is not None:
            sys.modules["kernels"] = hidden


class _Quantized(Kernel):
    """The base of the quantised kernels. It pads the input dimension to whole groups, and adds the bias."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        # A row must hold whole groups. Some products refuse one that does not, and bitsandbytes' can misread it.
        self._inputs = weight.shape[1]
        self._padding = (0, -weight.shape[1] % _GROUP)
        super().__init__(self._padded(weight), bias)

    def _padded(self, rows: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.pad(rows, self._padding) if any(self._padding) else rows

    def _product(self, rows: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def _dequantized(self) -> torch.Tensor:
        """The dequantised matrix. Multiplying by the identity recovers it even from a layout private to torch."""
        return self._product(self._padded(torch.eye(self._inputs, dtype=self.dtype, device=self.device))).t()

    def unpack(self) -> torch.Tensor:
        return self._dequantized()[:, : self._inputs].to(self.dtype)

    def __call__(self, states: torch.Tensor) -> torch.Tensor:
        product = self._product(self._padded(states.flatten(0, -2))).to(self.dtype).view(*states.shape[:-1], -1)
        return product if self.bias is None else product + self.bias


class BnbInt8(_Quantized):
    """LLM.int8(): a scale for each output, with the input's outliers kept in 16 bits."""

    name = "bitsandbytes-int8"
    tolerance = 0.1

    def _pack(self, weight: torch.Tensor) -> Any:
        state = bitsandbytes().MatmulLtState()
        state.threshold = 6.0
        state.has_fp16_weights = False
        state.is_training = False
        state.CB, state.SCB, _ = bitsandbytes().functional.int8_vectorwise_quant(weight.half().contiguous())
        return state

    def _product(self, rows: torch.Tensor) -> torch.Tensor:
        return torch.as_tensor(bitsandbytes().matmul(rows.half(), self.stored.CB, state=self.stored))

    def _dequantized(self) -> torch.Tensor:
        return torch.mul(self.stored.CB, self.stored.SCB[:, None] / 127)


class BnbNf4(_Quantized):
    """bitsandbytes' NF4: sixteen levels at a normal distribution's quantiles, with a scale for each group."""

    name = "bitsandbytes-nf4"
    tolerance = 0.3

    def _pack(self, weight: torch.Tensor) -> Any:
        return bitsandbytes().functional.quantize_4bit(weight.contiguous(), blocksize=_GROUP, quant_type="nf4")

    def _product(self, rows: torch.Tensor) -> torch.Tensor:
        return torch.as_tensor(bitsandbytes().matmul_4bit(rows, self.stored[0].t(), self.stored[1]))

    def _dequantized(self) -> torch.Tensor:
        return torch.as_tensor(bitsandbytes().functional.dequantize_4bit(*self.stored))


class PackedInt8(_Quantized):
    """torch's weight-only int8 product, with a scale for each output. It is vectorised only for bfloat16 inputs."""

    name = "packed8"
    tolerance = 0.1
    cpu_only = True

    def _pack(self, weight: torch.Tensor) -> Any:
        scales = (weight.abs().amax(1).float() / 127).clamp(min=1e-30).bfloat16()
        return (weight / scales.float()[:, None]).round_().clamp_(-127, 127).to(torch.int8).contiguous(), scales

    def _product(self, rows: torch.Tensor) -> torch.Tensor:
        return torch._weight_int8pack_mm(rows.bfloat16().contiguous(), *self.stored)

    def _dequantized(self) -> torch.Tensor:
        return torch.mul(self.stored[0], self.stored[1].float()[:, None])


class PackedInt4(_Quantized):
    """torch's weight-only int4 product. Each group has sixteen evenly spaced levels, in place of NF4's quantiles."""

    name = "packed4"
    tolerance = 0.3
    cpu_only = True

    def _pack(self, weight: torch.Tensor) -> Any:
        groups = weight.float().reshape(len(weight), -1, _GROUP)
        low, high = groups.aminmax(dim=2, keepdim=True)
        step = ((high - low) / 15).clamp(min=1e-30)
        levels = ((groups - low) / step).round_().int().reshape(weight.shape).contiguous()
        steps_and_middles = torch.cat([step, low + 8 * step], 2).transpose(0, 1).contiguous().bfloat16()
        return torch._convert_weight_to_int4pack_for_cpu(levels, 1), _GROUP, steps_and_middles

    def _product(self, rows: torch.Tensor) -> torch.Tensor:
        return torch._weight_int4pack_mm_for_cpu(rows.bfloat16().contiguous(), *self.stored)


QUANTIZED: dict[str, list[type[Kernel]]] = {"int8": [PackedInt8, BnbInt8], "nf4": [PackedInt4, BnbNf4]}
