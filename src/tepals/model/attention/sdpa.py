"""Attention over a packed pass, and the door through which transformers' layers reach it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

PACKED_ATTENTION = "tepals_packed"

_BATCH = ContextVar[Any]("tepals_packed_batch")  # not every family hands keyword arguments down to its attention
_HARMLESS = {"position_ids", "use_cache", "cache", "position_embeddings", "output_attentions", "output_hidden_states"}


class Group(NamedTuple):
    """Rows that attend in one call, each with `length` new tokens and a context padded to `context`."""

    rows: int
    length: int
    context: int
    mask: torch.Tensor | None


class Scoring(NamedTuple):
    scale: float | None
    softcap: float | None = None
    sinks: torch.Tensor | None = None  # for each head, a score that takes its share of the attention and gives nothing


def attend(
    group: Group, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scoring: Scoring
) -> torch.Tensor:
    (rows, length, context, mask), (scale, softcap, sinks) = group, scoring
    heads, size = keys.shape[1:]
    keys = keys.view(rows, context, heads, size).transpose(1, 2)
    values = values.view(rows, context, heads, -1).transpose(1, 2)
    if length == 1 and softcap is None and sinks is None:
        # The query heads that share a key head stand in for positions, so each key is read once.
        mixed = scaled_dot_product_attention(queries.view(rows, heads, -1, size), keys, values, mask, scale=scale)
        return mixed.reshape(rows, -1)
    queries = queries.view(rows, length, -1, size).transpose(1, 2)
    if softcap is None and sinks is None:
        mixed = scaled_dot_product_attention(queries, keys, values, mask, scale=scale, enable_gqa=True)
    else:
        scores = (queries.reshape(rows, heads, -1, size) @ keys.mT).view(rows, -1, length, context)
        weights = _weights(scores.float() * (scale or size**-0.5), mask, scoring).to(values.dtype)
        mixed = (weights.reshape(rows, heads, -1, context) @ values).view(rows, -1, length, values.shape[-1])
    return mixed.transpose(1, 2).reshape(rows * length, -1)


def _weights(scores: torch.Tensor, mask: torch.Tensor | None, scoring: Scoring) -> torch.Tensor:
    if scoring.softcap is not None:
        scores = (scores / scoring.softcap).tanh() * scoring.softcap
    if mask is not None:
        scores = (scores + mask).clamp(min=torch.finfo(scores.dtype).min)  # padding may have nothing to attend to
    if scoring.sinks is None:
        return scores.softmax(-1)
    sinks = scoring.sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:-1], 1)
    return torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]


@contextmanager
def attending_by(batch: Any) -> Iterator[None]:
    before = _BATCH.set(batch)
    try:
        yield
    finally:
        _BATCH.reset(before)


def _packed_attention(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None = None,
    *,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    sliding_window: int | None = None,
    is_causal: bool | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    """It refuses whatever it would otherwise ignore, and `verify.py` then keeps that family off the paged path."""
    batch = _BATCH.get()
    unknown = [name for name in others.keys() - _HARMLESS if others[name] is not None and others[name] is not False]
    if unknown or attention_mask is not None or is_causal is False or sliding_window not in (None, batch.window):
        raise NotImplementedError(f"packed attention cannot honour {unknown or 'this mask'}")
    query, key, value = (states[0].transpose(0, 1) for states in (query, key, value))
    return batch.attend(query, key, value, Scoring(scaling, softcap, s_aux)).view(1, *query.shape[:2], -1), None


# transformers builds no mask for an attention function that it does not know.
AttentionInterface.register(PACKED_ATTENTION, _packed_attention)
