"""Loads checkpoints that were published quantised: bitsandbytes, FP8 and MXFP4."""

import copy
from collections.abc import Mapping

import torch
from transformers import PreTrainedConfig

from tepals.core.errors import CheckpointError
from tepals.core.extras import import_extra
from tepals.core.sanitize import one_line
from tepals.model.linear.quantized import bitsandbytes

# These are dequantised as they load, since their kernels are code that transformers would fetch from the Hub.
_EXPANDED = ("fp8", "mxfp4")
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)


def method_of(config: PreTrainedConfig) -> str | None:
    """The checkpoint's quantisation method, or None if it is not quantised."""
    if (settings := getattr(config, "quantization_config", None)) is None:
        return None
    return str(settings.get("quant_method") or ("bitsandbytes" if "load_in_8bit" in settings else "an unnamed method"))


def stays_quantized(config: PreTrainedConfig) -> bool:
    return method_of(config) == "bitsandbytes"


def published_quant_type(config: PreTrainedConfig) -> str | None:
    """The `--quant_type` with as many bits as the checkpoint's matrices, or None if they do not stay quantised."""
    if not stays_quantized(config):
        return None
    return "int8" if config.quantization_config.get("load_in_8bit") else "nf4"


def check_method(config: PreTrainedConfig) -> None:
    if (method := method_of(config)) not in (None, "bitsandbytes", *_EXPANDED):
        raise CheckpointError(
            f"its weights were quantised with {one_line(method or '', 40)}, which Tepals cannot load. "
            "Serve the original with --quant_type, or a bitsandbytes, FP8 or MXFP4 checkpoint"
        )


def check_libraries(config: PreTrainedConfig) -> None:
    if method_of(config):
        import_extra("accelerate", "quantization")
    if stays_quantized(config):
        bitsandbytes()


def expand_float8(config: PreTrainedConfig, tensors: dict[str, torch.Tensor], dtype: torch.dtype) -> None:
    """Dequantises the FP8 matrices among `tensors` in place, and removes their scales.

    transformers knows only one name for the scales, and cannot handle tiles that do not divide the matrix.
    """
    tile = (getattr(config, "quantization_config", None) or {}).get("weight_block_size")
    for name in [name for name, tensor in tensors.items() if tensor.dtype in FLOAT8]:
        if (scales := tensors.pop(f"{name}_scale_inv", tensors.pop(f"{name}_scale", None))) is None:
            raise CheckpointError(f"{one_line(name, 100)} is stored in 8 bits, with no scales beside it")
        weight = tensors[name].float()
        scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
        scales = scales.reshape(scales.shape + (1,) * (weight.ndim - scales.ndim))
        for axis in (-2, -1):
            size = weight.shape[axis]
            count = scales.shape[axis]
            step = tile[axis] if tile and -(-size // tile[axis]) == count else size // count
            if step * count < size:
                raise CheckpointError(f"The scales of {one_line(name, 100)} do not fit its shape {list(weight.shape)}")
            if count > 1:
                scales = scales.repeat_interleave(step, axis).narrow(axis, 0, size)
        tensors[name] = weight.mul_(scales).to(dtype)


def for_loading(config: PreTrainedConfig, tensors: Mapping[str, torch.Tensor]) -> PreTrainedConfig:
    """The config with which transformers should load `tensors`.

    If none is quantised, as is usual on a client, it drops the quantisation settings, so that no extra is needed.
    """
    if method_of(config) is None:
        return config
    config = copy.deepcopy(config)
    if all(tensor.dtype in (torch.float32, torch.bfloat16, torch.float16) for tensor in tensors.values()):
        del config.quantization_config
        return config
    check_libraries(config)
    if method_of(config) in _EXPANDED:
        config.quantization_config = config.quantization_config | {"dequantize": True}
    return config
