"""The tiny-model trial: finds out how a model can be split, by splitting a tiny one of its kind, or refuses it."""

import inspect
import itertools
import json
import logging
import warnings
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedConfig

from tepals.core.blocks import Blocks
from tepals.core.errors import CheckpointError
from tepals.core.limits import PAGE_TOKENS
from tepals.core.pages import pages_for
from tepals.model.attention.batch import Segment
from tepals.model.checkpoint.checkpoint import Checkpoint
from tepals.model.checkpoint.prequantized import check_method
from tepals.model.families import tiny
from tepals.model.families.introspect import (
    CACHE_KEY,
    CountingCache,
    building,
    find_layers,
    labels_of,
    parent_of,
    remote_layer_stubs,
    with_layers,
)
from tepals.model.families.traits import CacheKind, Family, short_rope_limit
from tepals.model.result_cache import remembered
from tepals.model.runners.hf_paged import StockBlocks
from tepals.model.settings import CPU, Setup, SpanSettings
from tepals.model.span import Span
from tepals.model.states.inputs import Inputs
from tepals.model.versions import version_of

logger = logging.getLogger(__name__)

_KINDS: tuple[CacheKind, ...] = ("paged", "session", "stepwise")
_EDGES = (0, 7, 8, 13, 14, 15, 18, 19)  # of the steps: prefill in three chunks, decoding, and a window of drafts
_PADDING = 9  # tokens of padding in one row: enough to reach into the third chunk of the prefill
_SWAP_AT = 14  # where the two rows change places, as beams do
_TOLERANCE = 1e-3  # of the logits' spread. Rounding stays far below it, and a fault goes far above


def family_of(checkpoint: Checkpoint) -> Family:
    """The trial's result for this checkpoint. It needs no weights, and is remembered."""
    config = checkpoint.config()
    versions = [version_of(name) for name in ("tepals", "transformers", "torch")]

    def ask() -> str:
        try:
            return json.dumps(asdict(examine(config)))
        except CheckpointError as error:
            raise CheckpointError(f"{checkpoint.source} ({config.model_type}) cannot be served: {error}") from error

    answer = remembered(["family", json.loads(config.to_json_string()), versions], ask)
    try:
        return Family(**json.loads(answer))
    except (ValueError, TypeError):
        return examine(config)


def check_config(config: PreTrainedConfig) -> None:
    """Refuses what can be refused without a trial."""
    check_method(config)
    text = config.get_text_config(decoder=True)
    obstacles = {
        "it is made to attend to an encoder": config.is_encoder_decoder or getattr(text, "add_cross_attention", False),
        "its attention is bidirectional": not getattr(text, "is_causal", True)
        or getattr(text, "use_bidirectional_attention", None) in (True, "all"),
        "its blocks share their keys and values": getattr(text, "num_kv_shared_layers", 0),
        "each block takes an input of its own from the embeddings": getattr(text, "hidden_size_per_layer_input", 0),
    }
    if obstacle := next((obstacle for obstacle, present in obstacles.items() if present), None):
        raise CheckpointError(obstacle)


def examine(config: PreTrainedConfig) -> Family:
    check_config(config)
    small = tiny.shrink(config)
    with building(), warnings.catch_warnings(action="ignore"), torch.inference_mode():
        return _Trial(small, seed=0).best_family()


class _Trial:
    """Compares a tiny random model with itself, split."""

    def __init__(self, config: PreTrainedConfig, seed: int) -> None:
        self._config, generator = config, torch.Generator().manual_seed(seed)
        self._ids = torch.randint(tiny.FIRST_WORD, tiny.VOCABULARY, (2, _EDGES[-1]), generator=generator)
        try:
            self._model = tiny.random_model(config, seed)
            self._path = find_layers(self._model)
            self._takes = inspect.signature(self._model.forward).parameters
            if CACHE_KEY not in self._takes:
                raise CheckpointError("it does not keep its state in one of transformers' caches")
            if "inputs_embeds" not in inspect.signature(parent_of(self._model, self._path).forward).parameters:
                raise CheckpointError("its blocks are run by an encoder, or by a decoder that takes no embeddings")
            self._results = self._watch_a_layer()
        except CheckpointError:
            raise
        except Exception as error:
            raise tiny.NoTinyModelError(f"a tiny model of its kind does not run ({tiny.describe(error)})") from error

    def best_family(self) -> Family:
        """The quickest kind of cache that is exact. One that fails gets a second try: rounding may change an expert."""
        fault, second = "", None
        for pads, kind in itertools.product((True, False), _KINDS):
            family = Family(cache=kind, pads=pads, results=self._results)
            if kind == "paged" and not self._may_page():
                continue
            if (fault := self.fault(family)).startswith("its logits") and pads and kind != "stepwise":
                second = second or _Trial(self._config, seed=1)
                fault = second.fault(family) and fault
            if not fault:
                return family
            logger.debug("As %s, %s", family, fault)
        text = self._config.get_text_config(decoder=True)
        has_stray_window = getattr(text, "sliding_window", None) and not hasattr(type(text), "sliding_window")
        if has_stray_window and fault.startswith("its logits"):
            fault += ". Its config has a sliding_window, which this family's cache obeys and its attention ignores"
        raise CheckpointError(f"when it is split, {fault}")

    def fault(self, family: Family) -> str:
        """What goes wrong when it is cut into spans of one block, or of three, if anything does."""
        mask = torch.ones_like(self._ids)
        mask[0, :_PADDING] = not family.pads
        # Unless it is given positions, a model may work them out from the mask, or not.
        counted = (mask.cumsum(1) - 1).clamp(min=0) if "position_ids" in self._takes else None
        for position_ids, length in (counted, 1), (None, 3):
            try:
                given = {} if position_ids is None else {"position_ids": position_ids}
                expected = self._model(self._ids, attention_mask=mask, use_cache=False, **given).logits
                actual = self._split_logits(mask, position_ids, family, length)
            except Exception as error:
                logger.debug("The tiny model failed", exc_info=True)
                return f"it fails ({tiny.describe(error)})"
            compared = mask.bool()[..., None] & (expected.abs() < 1e30)  # some models rule tokens out
            error_size = float((actual - expected)[compared].abs().max() / expected[compared].std())
            if not error_size <= _TOLERANCE:
                return f"its logits differ by {error_size:.0e} of their spread"
        return ""

    def _may_page(self) -> bool:
        text = self._config.get_text_config(decoder=True)
        kinds = set(getattr(text, "layer_types", None) or ())
        return self._model._supports_attention_backend and kinds <= {"full_attention", "sliding_attention"}

    def _watch_a_layer(self) -> int:
        """Runs the model once. Returns the length of the tuple that a layer returns, or 0 for a tensor."""
        seen: list[Any] = []
        with self._model.get_submodule(self._path)[0].register_forward_hook(lambda *call: seen.append(call[2])):
            self._model(self._ids, use_cache=False)
        hidden = seen[0] if isinstance(seen[0], torch.Tensor) else seen[0][0]
        if hidden.shape != (*self._ids.shape, self._config.get_text_config(decoder=True).hidden_size):
            raise CheckpointError("its blocks pass on more than one stream of hidden states")
        return 0 if hidden is seen[0] else len(seen[0])

    def _split_logits(
        self, mask: torch.Tensor, position_ids: torch.Tensor | None, family: Family, length: int
    ) -> torch.Tensor:
        """The logits, step by step, as a client and servers with spans of `length` blocks would make them."""
        layers = self._model.get_submodule(self._path)
        whole = Blocks(0, len(layers))
        stack = StockBlocks(self._model, self._path, whole, family)
        settings = SpanSettings(
            blocks=whole, devices=(CPU,), dtype=torch.float32, cache_tokens=5 * PAGE_TOKENS, tuned=False
        )
        span = Span(Setup.of(self._config, family, settings), stack)
        memories = {part: dict[str, Any]() for part in whole.split(-(-len(whole) // length))}
        rows, logits = torch.arange(2), []

        def blocks(hidden: torch.Tensor) -> torch.Tensor:
            for part, memory in memories.items():
                own = replace(step, inputs=replace(step.inputs, hidden=hidden), memory=memory)
                strangers = [Segment(Inputs(hidden[:1, :2].flip(2)), 0, [[4]])] * (family.cache == "paged")
                hidden = span.run([*strangers, own], part)[-1]
            return hidden

        client = with_layers(self._model, self._path, remote_layer_stubs(blocks, labels_of(layers), family.results))
        try:
            for start, end in itertools.pairwise(_EDGES):
                order = (1, 0) if start == _SWAP_AT else None
                rows = rows.flip(0) if order else rows
                given = {} if position_ids is None else {"position_ids": position_ids[rows, start:end]}
                inputs = Inputs(torch.empty(2, end - start, 0), mask[rows, start:end].byte(), given.get("position_ids"))
                inputs = inputs.with_long_rope(_EDGES[-1], short_rope_limit(self._config))
                table = [[2 * row, 2 * row + 1][: pages_for(end)] for row in rows.tolist()]
                step = Segment(inputs, start, table, padded=family.pads, order=order)
                cache, ids = CountingCache(partial(int, start)), self._ids[rows, start:end]
                logits.append(
                    client(ids, attention_mask=mask[rows, :end], use_cache=True, **given, **{CACHE_KEY: cache}).logits[
                        rows
                    ]
                )
        finally:
            stack.use_plain_attention()
        return torch.cat(logits, 1)
