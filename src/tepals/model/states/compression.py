"""Hidden states in fewer bytes. All three forms lose precision, and are used only where a client asks for one."""

from collections.abc import Mapping

import torch

from tepals.core.errors import InvalidRequestError
from tepals.core.frames import RawTensor
from tepals.model.states.codec import decode, encode

_OUTLIER_SHARE = 64  # one value in this many travels exactly
_INT8_PARTS = {"hidden": torch.int8, "scales": torch.float32, "outliers": torch.float32, "places": torch.int16}


def compress(hidden: torch.Tensor, compression: str | None) -> dict[str, RawTensor]:
    """In int8, each token has a scale of its own. Its largest values would swamp the rest, and so are set apart."""
    if compression != "int8":
        return {"hidden": encode(hidden.to(getattr(torch, compression)) if compression else hidden)}
    places = hidden.abs().topk(-(-hidden.shape[-1] // _OUTLIER_SHARE)).indices
    rest = hidden.float().scatter(-1, places, 0.0)
    scales = (rest.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-30)
    parts = (rest / scales).round(), scales, hidden.gather(-1, places), places
    return {name: encode(part.to(dtype)) for (name, dtype), part in zip(_INT8_PARTS.items(), parts, strict=True)}


def is_int8(tensors: Mapping[str, RawTensor]) -> bool:
    return tensors["hidden"].dtype == "int8"


def expand(tensors: Mapping[str, RawTensor]) -> torch.Tensor:
    if "hidden" not in tensors:
        raise InvalidRequestError("A step has no hidden states")
    if not is_int8(tensors):
        return decode(tensors["hidden"])
    parts = {name: decode(tensors[name]) for name in _INT8_PARTS if name in tensors}
    if {name: part.dtype for name, part in parts.items() if part.ndim == 3} == _INT8_PARTS:
        levels, scales, outliers, places = parts.values()
        fit = scales.shape == (*levels.shape[:2], 1) == (*places.shape[:2], 1) and outliers.shape == places.shape
        if fit and ((places >= 0) & (places.long() < levels.shape[2])).all():
            return (levels * scales).scatter_(-1, places.long(), outliers)
    raise InvalidRequestError("The parts of a step's int8 states do not fit together")
