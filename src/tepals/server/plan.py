"""Turns a volunteer's flags into a span's settings, and finds what mistakes it can before anything is downloaded."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from transformers import PreTrainedConfig

from tepals.core.blocks import Blocks
from tepals.core.errors import InvalidRequestError
from tepals.core.scheduler import MAX_DECODE_ROWS
from tepals.model.checkpoint.checkpoint import Checkpoint
from tepals.model.checkpoint.partial_load import resolve_dtype
from tepals.model.checkpoint.prequantized import check_libraries, stays_quantized
from tepals.model.families.verify import family_of
from tepals.model.linear.quantized import bitsandbytes
from tepals.model.loading import load_span
from tepals.model.lora.lora import Lora
from tepals.model.runners.tensor_parallel import check_splittable
from tepals.model.sizing import USUAL_CACHE_TOKENS, BlockSize, fit, room_on, widest_output
from tepals.model.span import Span, SpanSettings, resolve_device
from tepals.model.warm_up import used_on, warm_up
from tepals.server.adapters import read_hosted
from tepals.server.config import ServerConfig

logger = logging.getLogger(__name__)

_NEARLY_ALL = 0.9
_MOST_CACHE_TOKENS = 1 << 17


@dataclass(frozen=True, kw_only=True)
class Plan:
    model: PreTrainedConfig
    settings: SpanSettings  # a server that chooses its span has only the length of `blocks` yet
    pass_tokens: int
    adapters: dict[str, Lora]
    room: int | None  # None if the volunteer's word is taken that the span fits


def make_plan(checkpoint: Checkpoint, config: ServerConfig) -> Plan:
    devices = tuple(map(resolve_device, config.tensor_parallel_devices or [config.device]))
    model, family = checkpoint.config(), family_of(checkpoint)
    if len(devices) > 1:
        check_splittable(model, family, len(devices))
    check_libraries(model)
    if stays_quantized(model) and (config.quant_type != "none" or len(devices) > 1):
        raise InvalidRequestError(
            f"{checkpoint.name} is quantised already. Drop --quant_type and --tensor_parallel_devices"
        )
    if config.quant_type != "none":
        bitsandbytes()
    count = _wanted_blocks(config, Blocks(0, model.num_hidden_layers), checkpoint.name)
    adapters = read_hosted(config.adapters, checkpoint)
    pass_tokens = min(MAX_DECODE_ROWS + config.prefill_tokens, config.max_batch_size or 1 << 30)
    if config.max_chunk_size_bytes:
        pass_tokens = min(pass_tokens, max(1, config.max_chunk_size_bytes // widest_output(model)))

    def measure_room() -> int:
        return len(set(devices)) * min(room_on(device, config.max_memory) for device in devices)

    def size_in(dtype: torch.dtype) -> BlockSize:
        return BlockSize.of(model, dtype, config.quant_type, pass_tokens)

    dtype, cache_tokens = resolve_dtype(config.torch_dtype, model), config.attn_cache_tokens or USUAL_CACHE_TOKENS
    if config.torch_dtype == "auto" and devices[0].type == "cpu":
        # float32 is exact, and no slower on a CPU, so it is taken where it costs neither blocks nor cache.
        with suppress(InvalidRequestError):
            fit(size_in(torch.float32), measure_room(), 0, count or model.num_hidden_layers, cache_tokens)
            dtype = torch.float32
    if config.quant_type != "none" and (share := size_in(dtype).quantizable) < _NEARLY_ALL:
        logger.warning(
            "Only %.0f%% of a block is quantised: fused experts stay in %s, and are counted so", 100 * share, dtype
        )
    room = None
    if count is None or config.max_memory is not None:
        room = measure_room()
        count, cache_tokens = fit(size_in(dtype), room, model.num_hidden_layers, count, config.attn_cache_tokens)
        logger.info("Taking %d blocks, with room for %d MiB", count, room >> 20)
    settings = SpanSettings(
        blocks=config.block_indices or Blocks(0, count),
        devices=devices,
        quant_type=config.quant_type,
        dtype=dtype,
        cache_tokens=cache_tokens,
        tuned=config.kernels == "auto",
    )
    return Plan(model=model, settings=settings, pass_tokens=pass_tokens, adapters=adapters, room=room)


def load_first_span(checkpoint: Checkpoint, config: ServerConfig, plan: Plan, blocks: Blocks) -> Span:
    """The number of blocks had to be estimated. The cache gets what they, and a full pass, are measured to leave."""
    settings = replace(plan.settings, blocks=blocks)
    if plan.room is None or config.attn_cache_tokens:
        return load_span(checkpoint, settings)
    before = used_on(settings.devices)
    span = load_span(checkpoint, replace(settings, cache_tokens=plan.pass_tokens))
    loaded = used_on(settings.devices)
    size = replace(
        BlockSize.of(plan.model, settings.dtype, settings.quant_type),
        stored=max(0, loaded - before) // len(blocks),
        working=warm_up(span, plan.pass_tokens) - loaded,
    )
    most = max(USUAL_CACHE_TOKENS, min(plan.model.max_position_embeddings, _MOST_CACHE_TOKENS))
    span.resize_cache(fit(size, plan.room, 0, len(blocks), None, most)[1])
    span.capture()
    warm_up(span, 1)  # allocates the cache now, so that a lack of room is not found by a session
    logger.info(
        "The blocks take %d MiB and a full pass %d more, which leaves a cache of %d tokens",
        *(size.stored * len(blocks) >> 20, size.working >> 20, span.settings.cache_tokens),
    )
    return span


def _wanted_blocks(config: ServerConfig, whole: Blocks, name: str) -> int | None:
    count = len(config.block_indices) if config.block_indices else config.num_blocks
    if config.num_blocks not in (None, count):
        raise InvalidRequestError(f"--block_indices has {count} blocks, and --num_blocks differs. Give only one")
    if not whole.holds(config.block_indices or Blocks(0, count or 1)):
        flag = f"--block_indices is {config.block_indices}" if config.block_indices else f"--num_blocks is {count}"
        raise InvalidRequestError(f"{flag}, but {name} has blocks {whole}")
    return count
