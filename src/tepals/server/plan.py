"""Turns a volunteer's flags into a span's settings, and finds what mistakes it can before anything is downloaded."""

import logging
from dataclasses import dataclass, replace
from functools import partial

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
from tepals.model.runners.runner import packs_natively
from tepals.model.runners.select import select
from tepals.model.runners.tensor_parallel import check_splittable
from tepals.model.settings import Setup, SpanSettings, resolve_device
from tepals.model.sizing import LEAST_CACHE_TOKENS, USUAL_CACHE_TOKENS, BlockSize, fit, room_on, widest_output
from tepals.model.span import Span
from tepals.model.warm_up import held_on, warm_up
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
    _check_flags(checkpoint, config, len(devices))
    whole = Blocks(0, model.num_hidden_layers)
    count = _wanted_blocks(config, whole, checkpoint.name)
    adapters = read_hosted(config.adapters, checkpoint)
    pass_tokens = min(MAX_DECODE_ROWS + config.prefill_tokens, config.max_batch_size or 1 << 30)
    if config.max_chunk_size_bytes:
        pass_tokens = min(pass_tokens, max(1, config.max_chunk_size_bytes // widest_output(model)))
    settings = SpanSettings(
        blocks=config.block_indices or Blocks(0, count or len(whole)),
        devices=devices,
        quant_type=config.quant_type,
        dtype=resolve_dtype(config.torch_dtype, model),
        cache_tokens=config.attn_cache_tokens or USUAL_CACHE_TOKENS,
        tuned=config.kernels == "auto",
    )
    setup = Setup.of(model, family, settings)
    if config.quant_type != "none" and not packs_natively(setup):
        bitsandbytes()
    size_of = partial(BlockSize.of, pass_tokens=pass_tokens, trains=not config.no_training)

    def measure_room() -> int:
        return len(set(devices)) * min(room_on(device, config.max_memory) for device in devices)

    room = measure_room() if count is None or config.max_memory is not None else None
    if config.torch_dtype == "auto" and setup.device.type == "cpu":
        # float32 is exact, and no slower on a CPU. It is taken where it costs nothing, or gets a quicker runner.
        exact = replace(setup, settings=replace(settings, dtype=torch.float32))
        size, free = size_of(exact), measure_room()
        is_quicker = select(exact).quickest is not select(setup).quickest
        if size.peak(len(settings.blocks), settings.cache_tokens) <= free:
            setup = exact
        elif is_quicker and size.peak(count or 1, config.attn_cache_tokens or LEAST_CACHE_TOKENS) <= free:
            setup, room = exact, free
    settings, size = setup.settings, size_of(setup)
    if config.quant_type != "none" and size.quantizable < _NEARLY_ALL:
        logger.warning(
            "Only %.0f%% of a block is quantised: the rest is in layers that stay in %s, and is counted so",
            *(100 * size.quantizable, settings.dtype),
        )
    if room is not None:
        # Blocks give way only to the cache that one session can use. What they then leave goes to the cache too.
        usual = max(LEAST_CACHE_TOKENS, min(USUAL_CACHE_TOKENS, model.max_position_embeddings))
        count, cache_tokens = fit(size, room, len(whole), count, config.attn_cache_tokens, usual, _most_cache(model))
        settings = replace(settings, blocks=config.block_indices or Blocks(0, count), cache_tokens=cache_tokens)
        logger.info("Taking %d blocks, with room for %d MiB", count, room >> 20)
    return Plan(model=model, settings=settings, pass_tokens=pass_tokens, adapters=adapters, room=room)


def load_first_span(checkpoint: Checkpoint, config: ServerConfig, plan: Plan, blocks: Blocks) -> Span:
    """Loads the span, and logs why any quicker runner was passed over."""
    settings = replace(plan.settings, blocks=blocks)
    if plan.room is None or config.attn_cache_tokens:
        span = load_span(checkpoint, settings)
    else:
        span = _load_and_fill_room(checkpoint, settings, plan.pass_tokens, plan.room, not config.no_training)
    for name, obstacle in select(span.setup).passed_over.items():
        logger.info("Not using %s: %s", name, obstacle)
    return span


def _load_and_fill_room(
    checkpoint: Checkpoint, settings: SpanSettings, pass_tokens: int, room: int, trains: bool
) -> Span:
    """Gives the KV cache what the blocks and a full pass are measured to leave. The plan could only estimate them."""
    count, before = len(settings.blocks), held_on(settings.devices)
    span = load_span(checkpoint, replace(settings, cache_tokens=pass_tokens))
    loaded = held_on(settings.devices)
    stored, working = max(0, loaded - before) // count, warm_up(span, pass_tokens) - loaded
    size = BlockSize.of(span.setup, trains=trains).as_measured(stored, working)
    # A plan may be at its edge, and a somewhat smaller cache is better than a refusal after the download.
    tokens = max(size.cache_in(room, count, _most_cache(span.config)), LEAST_CACHE_TOKENS // 4)
    span.resize_cache(fit(size, room, count, count, tokens)[1])  # which refuses if even that does not fit
    warm_up(span, 1)  # allocates the cache now, so that a lack of room is not found by a session
    logger.info(
        "The blocks take %d MiB and a full pass %d more, which leaves a cache of %d tokens",
        *(stored * count >> 20, working >> 20, span.settings.cache_tokens),
    )
    return span


def _most_cache(model: PreTrainedConfig) -> int:
    return max(USUAL_CACHE_TOKENS, min(model.max_position_embeddings, _MOST_CACHE_TOKENS))


def _check_flags(checkpoint: Checkpoint, config: ServerConfig, devices: int) -> None:
    model = checkpoint.config()
    if devices > 1:
        check_splittable(model, family_of(checkpoint), devices)
    check_libraries(model)
    if stays_quantized(model) and (config.quant_type != "none" or devices > 1):
        raise InvalidRequestError(
            f"{checkpoint.name} is quantised already. Drop --quant_type and --tensor_parallel_devices"
        )


def _wanted_blocks(config: ServerConfig, whole: Blocks, name: str) -> int | None:
    """How many blocks the flags ask for, if they do."""
    count = len(config.block_indices) if config.block_indices else config.num_blocks
    if config.num_blocks not in (None, count):
        raise InvalidRequestError(f"--block_indices has {count} blocks, and --num_blocks differs. Give only one")
    if not whole.holds(config.block_indices or Blocks(0, count or 1)):
        flag = f"--block_indices is {config.block_indices}" if config.block_indices else f"--num_blocks is {count}"
        raise InvalidRequestError(f"{flag}, but {name} has blocks {whole}")
    return count
