"""Loads part of a stock transformers model, and runs its decoder with other layers in place of its own."""

import copy
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils import logging as transformers_logging

from tepals.core.errors import CheckpointError, InvalidRequestError
from tepals.model.checkpoint import Checkpoint
from tepals.model.families import family_of

Model = TypeVar("Model", bound=PreTrainedModel)
Layer = Callable[..., torch.Tensor]

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_LOADING = threading.Lock()  # transformers changes global settings while it builds a model


def resolve_dtype(wanted: torch.dtype | str | None, config: PreTrainedConfig) -> torch.dtype:
    """`auto` is the dtype that the checkpoint was saved in."""
    if wanted is None or wanted == "auto":
        wanted = config.dtype or torch.float32
    if (name := str(wanted).removeprefix("torch.")) not in DTYPES:
        raise InvalidRequestError(f"torch_dtype is {name!r}, but must be auto or one of {', '.join(DTYPES)}")
    return DTYPES[name]


def load_pruned(
    pruned_class: type[Model],
    checkpoint: Checkpoint,
    config: PreTrainedConfig,
    dtype: torch.dtype,
    keeps: Callable[[int | None], bool],
) -> Model:
    """Fills a class that has dropped some parts. `keeps` is asked about each block, and about None for the rest."""
    tensors = checkpoint.tensors(checkpoint.of_blocks(keeps))
    with _LOADING, _quietly():
        loaded: Any = pruned_class.from_pretrained(
            None,
            config=config,
            state_dict=tensors,
            dtype=dtype,
            use_kernels=False,  # they would be fetched from the Hub, and run
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    model: Model = loaded[0]
    # transformers would fill these with random numbers, and carry on.
    if wrong := sorted({*loaded[1]["missing_keys"], *(key for key, *_ in loaded[1]["mismatched_keys"])}):
        raise CheckpointError(
            f"{checkpoint.source} does not match its config: {len(wrong)} tensors are missing or misshapen, "
            f"such as {wrong[0]}"
        )
    model.config.name_or_path = model.name_or_path = checkpoint.source
    model.requires_grad_(False)
    return model


@contextmanager
def _quietly() -> Iterator[None]:
    """A pruned model leaves tensors unused on purpose, so the stock report would only alarm."""
    verbosity = transformers_logging.get_verbosity()
    hook = transformers_logging.set_tqdm_hook(lambda make, args, kwargs: make(*args, **kwargs | {"disable": True}))
    transformers_logging.set_verbosity_error()
    try:
        yield
    finally:
        transformers_logging.set_verbosity(verbosity)
        transformers_logging.set_tqdm_hook(hook)


def with_layers(decoder: nn.Module, layers: Sequence[Layer]) -> Any:
    """A shallow twin of `decoder` whose forward calls `layers`. The original is untouched, so threads can share it."""
    twin: Any = copy.copy(decoder)
    vars(twin)[family_of(twin.config.model_type).layers] = layers
    return twin
