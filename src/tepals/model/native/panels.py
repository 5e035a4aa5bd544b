"""A matrix in 16, 8 or 4 bits a weight, in the panels that matrix.h describes."""

from collections.abc import Iterator
from ctypes import byref
from dataclasses import dataclass, replace
from typing import Self

import torch

from tepals.model.native.bindings import Matrix, address, library
from tepals.model.native.huge_pages import huge_bytes

_TILE_WEIGHTS = 1 << 20  # packing and training convert this many at a time, so no matrix is ever held twice


def fits_bfloat16(weight: torch.Tensor) -> bool:
    """Whether a matrix on the CPU loses nothing in bfloat16."""
    if weight.dtype == torch.bfloat16:
        return True
    weight = weight.float().contiguous()
    return bool(library().tepals_fits_bfloat16(address(weight), weight.numel()))


def _panel_outputs() -> int:
    return int(2 * library().tepals_lanes())


@dataclass(frozen=True)
class Panels:
    outputs: int
    inputs: int
    bits: int
    memory: torch.Tensor  # [panels, bytes]
    bias: torch.Tensor | None = None

    @classmethod
    def of(cls, weight: torch.Tensor, bias: torch.Tensor | None, bits: int) -> Self:
        """In 16 bits it takes only weights that lose nothing."""
        outputs, inputs = weight.shape
        count, nbytes = _memory_shape(outputs, inputs, bits)
        bias = None if bias is None else bias.detach().float().clone()  # an expert's is a view of all the others'
        panels = cls(outputs, inputs, bits, huge_bytes(count * nbytes).view(count, nbytes), bias)
        for rows, tile in panels._tiles():
            floats = weight[rows].float().contiguous()
            if bits == 16 and not fits_bfloat16(floats):
                raise OverflowError("a weight has more digits than bfloat16")
            library().tepals_pack(byref(tile.matrix), address(floats), torch.get_num_threads())
        return panels

    @property
    def matrix(self) -> Matrix:
        """The matrix for C. It is made anew each time, as a copy of this object has other addresses."""
        return Matrix(self.memory.data_ptr(), address(self.bias), self.outputs, self.inputs, self.bits)

    def dense(self) -> torch.Tensor:
        """The weights, as [outputs, inputs]."""
        if self.bits == 16:
            pairs = self.memory.view(torch.bfloat16).view(len(self.memory), self.inputs, -1, 2)
            return pairs.permute(0, 3, 2, 1).flatten(0, 2)[: self.outputs]
        turned = self.memory.new_empty(self.inputs, len(self.memory) * _panel_outputs(), dtype=torch.float32)
        library().tepals_unpack(byref(self.matrix), address(turned), torch.get_num_threads())
        return turned[:, : self.outputs].t()

    def multiply(self, states: torch.Tensor) -> torch.Tensor:
        if states.shape[-1] != self.inputs or not states.is_cpu:
            given = f"{states.shape} on {states.device}"
            raise RuntimeError(f"a matrix on the CPU with {self.inputs} inputs was given {given}")
        rows = states.float().contiguous()
        product = rows.new_empty(*rows.shape[:-1], self.outputs)
        work = rows.data_ptr(), rows.numel() // self.inputs, product.data_ptr(), torch.get_num_threads()
        if not library().tepals_multiply(byref(self.matrix), *work):
            raise MemoryError("there is no room to quantise a product's inputs")
        return product.to(states.dtype)

    def back(self, gradient: torch.Tensor) -> torch.Tensor:
        """The gradient of the states, from that of the product. It is not rounded to 8 bits, as the states were."""
        parts = (tile._tile_back(gradient[..., rows].float()) for rows, tile in self._tiles())
        return sum(parts, next(parts)).to(gradient.dtype)

    def _tile_back(self, gradient: torch.Tensor) -> torch.Tensor:
        if self.bits < 16:
            return gradient @ self.dense()
        memory = self.memory.new_empty(_memory_shape(self.inputs, self.outputs, 16))
        turned = Panels(self.inputs, self.outputs, 16, memory)
        library().tepals_transpose(byref(self.matrix), byref(turned.matrix))
        return turned.multiply(gradient)

    def _tiles(self) -> Iterator[tuple[slice, Self]]:
        """Runs of outputs, each as a matrix of its own that shares this one's memory, and has no bias."""
        each = max(1, _TILE_WEIGHTS // (self.inputs * _panel_outputs()))
        for nth, memory in enumerate(self.memory.split(each)):
            first = nth * each * _panel_outputs()
            end = min(first + each * _panel_outputs(), self.outputs)
            yield slice(first, end), replace(self, outputs=end - first, memory=memory, bias=None)


def _memory_shape(outputs: int, inputs: int, bits: int) -> tuple[int, int]:
    return -(-outputs // _panel_outputs()), library().tepals_panel_bytes(inputs, bits)
