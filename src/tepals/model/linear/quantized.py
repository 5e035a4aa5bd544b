"""Kernels that keep a matrix in 8 or 4 bits. They are lossy, and run only where --quant_type asks for them.

torch's dynamic int8 product would be quicker on a CPU. It is left out because it gives all the rows of a pass one
scale, so that one session's outliers would spoil the others.
"""

import copy
import logging
from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch

from tepals.core.extras import hidden, import_extra
from tepals.model.linear.kernels import Kernel, Native

_GROUP = 64  # weights that share a scale, in 4 bits
_CPU_TILE_WEIGHTS, _ACCELERATOR_TILE_WEIGHTS = 1 << 20, 32 << 20  # an accelerator pays more for each call
_FUSED_ROWS = 4  # on CUDA, bitsandbytes multiplies this many without dequantising the matrix


@cache
def bitsandbytes() -> Any:
    """Imports bitsandbytes with the `kernels` package hidden: on some CPUs it would fetch code from the Hub by it."""
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    with hidden("kernels"):
        return import_extra("bitsandbytes", "quantization")


def tile_bytes(device: torch.device) -> int:
    """The most that dequantising takes, as it is done a tile at a time. On a CPU it makes several wide temporaries."""
    return 32 * _CPU_TILE_WEIGHTS if device.type == "cpu" else 4 * _ACCELERATOR_TILE_WEIGHTS


def tile_slices(count: int, width: int, device: torch.device) -> list[slice]:
    """Cuts `count` rows or columns, each of `width` weights, into tiles."""
    weights = _CPU_TILE_WEIGHTS if device.type == "cpu" else _ACCELERATOR_TILE_WEIGHTS
    step = max(1, weights // width // _GROUP) * _GROUP
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


class _Quantized(Kernel):
    """The base of the quantised kernels. It pads the input dimension to whole groups, and adds the bias."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        # A row must hold whole groups. Some products refuse one that does not, and bitsandbytes' can misread it.
        self._outputs, self._inputs = weight.shape
        self._padding = (0, -weight.shape[1] % _GROUP)
        super().__init__(self._padded(weight), bias)

    def _padded(self, rows: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.pad(rows, self._padding) if any(self._padding) else rows

    def _product(self, rows: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def _dequantized(self, outputs: slice) -> torch.Tensor:
        """Some rows of the matrix, with their padding, in its dtype."""
        raise NotImplementedError

    def _tiles(self, count: int, width: int) -> list[slice]:
        return tile_slices(count, width, self.device)

    def _by_tiles(
        self, weight: torch.Tensor, quantize: Callable[[torch.Tensor], Sequence[torch.Tensor]]
    ) -> list[torch.Tensor]:
        """Each of `quantize`'s results for the whole matrix, with no more than a tile of it ever widened."""
        tiles = [quantize(weight[outputs]) for outputs in self._tiles(*weight.shape)]
        return [torch.cat(parts) for parts in zip(*tiles, strict=True)]

    def unpack(self) -> torch.Tensor:
        return self._dequantized(slice(0, self._outputs))[:, : self._inputs]

    def back(self, gradient: torch.Tensor) -> torch.Tensor:
        total = gradient.new_zeros(*gradient.shape[:-1], self._inputs, dtype=torch.float32)
        for outputs in self._tiles(self._outputs, self._inputs):
            total += gradient[..., outputs] @ self._dequantized(outputs)[:, : self._inputs]
        return total.to(gradient.dtype)

    def __call__(self, states: torch.Tensor) -> torch.Tensor:
        product = self._product(self._padded(states.flatten(0, -2))).to(self.dtype).view(*states.shape[:-1], -1)
        return product if self.bias is None else product + self.bias


class _Bnb(_Quantized):
    @classmethod
    def is_available(cls, device: torch.device) -> bool:
        """On a Mac, bitsandbytes would fetch a kernel from the Hub at its first use, and run it."""
        return device.type != "mps" and find_spec("bitsandbytes") is not None


class BnbInt8(_Bnb):
    """LLM.int8(): a scale for each output, with the input's outliers kept in 16 bits."""

    name = "bitsandbytes-int8"
    tolerance = 0.1

    def _pack(self, weight: torch.Tensor) -> Any:
        state = bitsandbytes().MatmulLtState()
        state.threshold = 6.0
        state.has_fp16_weights = False
        state.is_training = False
        quantize = bitsandbytes().functional.int8_vectorwise_quant
        state.CB, state.SCB = self._by_tiles(weight, lambda rows: quantize(rows.half().contiguous())[:2])
        return state

    def _product(self, rows: torch.Tensor) -> torch.Tensor:
        return torch.as_tensor(bitsandbytes().matmul(rows.half(), self.stored.CB, state=self.stored))

    def _dequantized(self, outputs: slice) -> torch.Tensor:
        levels: torch.Tensor = self.stored.CB[outputs]
        return levels.to(self.dtype).mul_(self.stored.SCB[outputs, None] / 127)


class BnbNf4(_Bnb):
    """bitsandbytes' NF4: sixteen levels at a normal distribution's quantiles, with a scale for each group."""

    name = "bitsandbytes-nf4"
    tolerance = 0.3

    def _pack(self, weight: torch.Tensor) -> Any:
        return bitsandbytes().functional.quantize_4bit(weight.contiguous(), blocksize=_GROUP, quant_type="nf4")

    def _product(self, rows: torch.Tensor) -> torch.Tensor:
        tiles = self._tiles(self._outputs, self._inputs)
        is_whole = len(tiles) == 1 or (rows.is_cuda and len(rows) <= _FUSED_ROWS)
        parts = [self.stored] if is_whole else map(self._part, tiles)
        products: list[torch.Tensor] = [bitsandbytes().matmul_4bit(rows, levels.t(), state) for levels, state in parts]
        return products[0] if is_whole else torch.cat(products, 1)

    def _dequantized(self, outputs: slice) -> torch.Tensor:
        return torch.as_tensor(bitsandbytes().functional.dequantize_4bit(*self._part(outputs)))

    def _part(self, outputs: slice) -> tuple[torch.Tensor, Any]:
        """Some rows as a matrix of their own, with no copy: levels and scales both lie row by row."""
        levels, whole = self.stored
        state = copy.copy(whole)
        state.shape = torch.Size([outputs.stop - outputs.start, whole.shape[1]])
        state.absmax = whole.absmax.view(self._outputs, -1)[outputs].flatten()
        return levels.view(self._outputs, -1)[outputs].view(-1, 1), state


class PackedInt8(_Quantized):
    """torch's weight-only int8 product, with a scale for each output. A CPU's is vectorised only for bfloat16."""

    name = "packed8"
    tolerance = 0.1

    def _pack(self, weight: torch.Tensor) -> Any:
        return self._by_tiles(weight, self._quantized)

    @staticmethod
    def _quantized(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        scales = (rows.abs().amax(1).float() / 127).clamp(min=1e-30).bfloat16()
        return (rows / scales.float()[:, None]).round_().clamp_(-127, 127).to(torch.int8).contiguous(), scales

    def _product(self, rows: torch.Tensor) -> torch.Tensor:
        return torch._weight_int8pack_mm(rows.bfloat16().contiguous(), *self.stored)

    def _dequantized(self, outputs: slice) -> torch.Tensor:
        levels, scales = self.stored
        return torch.mul(levels[outputs], scales[outputs, None].float()).to(self.dtype)


class PackedInt4(_Quantized):
    """torch's weight-only int4 product. Each group has sixteen evenly spaced levels, in place of NF4's quantiles."""

    name = "packed4"
    tolerance = 0.3

    def _pack(self, weight: torch.Tensor) -> Any:
        pairs, steps_and_middles = self._by_tiles(weight, self._quantized)
        if weight.is_cpu:
            levels = torch.stack([pairs >> 4, pairs & 15], 2).flatten(1).int()
            packed = torch._convert_weight_to_int4pack_for_cpu(levels, 1)
        else:
            packed = torch._convert_weight_to_int4pack(pairs, _GROUP // 16)
        return packed, _GROUP, steps_and_middles.transpose(0, 1).contiguous()

    @staticmethod
    def _quantized(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Two levels a byte, with the first in its upper half, and each group's step and middle."""
        groups = rows.float().reshape(len(rows), -1, _GROUP)
        low, high = groups.aminmax(dim=2, keepdim=True)
        step = ((high - low) / 15).clamp(min=1e-30)
        levels = (groups - low).div_(step).round_().to(torch.uint8).reshape(len(rows), -1, 2)
        return levels[..., 0] * 16 + levels[..., 1], torch.cat([step, low + 8 * step], 2).bfloat16()

    def _product(self, rows: torch.Tensor) -> torch.Tensor:
        multiply = torch._weight_int4pack_mm_for_cpu if rows.is_cpu else torch._weight_int4pack_mm
        return multiply(rows.bfloat16().contiguous(), *self.stored)

    def _columns(self, inputs: slice) -> torch.Tensor:
        """Some columns of the matrix. Its layout is private to torch, so rows of the identity pick them out."""
        identity = torch.zeros(inputs.stop - inputs.start, self._inputs, dtype=torch.bfloat16, device=self.device)
        identity.diagonal(inputs.start).fill_(1)
        return self._product(self._padded(identity)).t().to(self.dtype)

    def unpack(self) -> torch.Tensor:
        return self._columns(slice(0, self._inputs))

    def back(self, gradient: torch.Tensor) -> torch.Tensor:
        tiles = self._tiles(self._inputs, max(self._inputs, self._outputs))
        return torch.cat([gradient @ self._columns(inputs) for inputs in tiles], -1)


class Native8(Native):
    """Our own 8.5 bits a weight, with a scale for each 32. native/packed.h has the format and the integer product."""

    name, bits, tolerance = "native8", 8, 0.03


class Native4(Native):
    """Our own 5 bits a weight: each 32 have sixteen evenly spaced levels, whose ends are searched for."""

    name, bits, tolerance = "native4", 4, 0.2


NATIVE_QUANTIZED: dict[str, type[Native]] = {"int8": Native8, "nf4": Native4}  # wherever they can run
QUANTIZED: dict[str, list[type[Kernel]]] = {"int8": [PackedInt8, BnbInt8], "nf4": [PackedInt4, BnbNf4]}
