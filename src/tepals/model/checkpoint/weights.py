"""A checkpoint's matrices, each of which can be read alone, whether it is stored plainly, in FP8 or in MXFP4."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import torch
from transformers import PreTrainedConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tepals.model.checkpoint.partial_load import DTYPES
from tepals.model.checkpoint.prequantized import FLOAT8, expand_float8, method_of
from tepals.model.checkpoint.stored import StoredTensor
from tepals.model.linear.table import Table


class StoredWeight(NamedTuple):
    """A matrix, or a stack of experts' matrices."""

    shape: Sequence[int]
    tensors: Sequence[str]  # the names of those that it is stored in
    readers: Sequence[Callable[[], Table]]  # one for each matrix


def stored_weights(
    config: PreTrainedConfig, stored: Mapping[str, StoredTensor], dtype: torch.dtype
) -> dict[str, StoredWeight]:
    """The weights among `stored`, by the names that they would have unquantised. FP8 is expanded to `dtype`."""
    weights = {}
    for name, tensor in stored.items():
        stem, dimensions = name.removesuffix("_blocks"), len(tensor.shape)
        if tensor.dtype in DTYPES.values() and dimensions in (2, 3):
            matrices = tensor.unbind() if dimensions == 3 else [tensor]
            weights[name] = StoredWeight(tensor.shape, [name], [partial(_as_stored, each) for each in matrices])
        elif tensor.dtype in FLOAT8 and dimensions == 2:
            own = {key: stored[key] for key in (name, f"{name}_scale_inv", f"{name}_scale") if key in stored}
            weights[name] = StoredWeight(tensor.shape, list(own), [partial(_from_float8, config, own, dtype)])
        elif method_of(config) == "mxfp4" and dimensions == 4 and (scales := stored.get(f"{stem}_scales")):
            experts, outputs, groups, group_bytes = tensor.shape
            if scales.shape == (experts, outputs, groups):
                readers = [partial(_from_mxfp4, *pair) for pair in zip(tensor.unbind(), scales.unbind(), strict=True)]
                shape = experts, groups * group_bytes * 2, outputs
                weights[stem] = StoredWeight(shape, [name, f"{stem}_scales"], readers)
    return weights


def _as_stored(matrix: StoredTensor) -> Table:
    return matrix


def _from_float8(config: PreTrainedConfig, stored: Mapping[str, StoredTensor], dtype: torch.dtype) -> Table:
    expand_float8(config, tensors := {name: each.whole() for name, each in stored.items()}, dtype)
    (matrix,) = tensors.values()
    return matrix


def _from_mxfp4(blocks: StoredTensor, scales: StoredTensor) -> Table:
    """bfloat16 holds every value exactly."""
    matrix: torch.Tensor = convert_moe_packed_tensors(blocks.whole()[None], scales.whole()[None])[0]
    return matrix
