"""All that lies between a block's first product and its attention, in one launch: norms, clip, RoPE and cache write."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from tepals.model.triton.attention import Cache, PageTables
from tepals.model.triton.launch import launch

_HEADS_TILE = 8


class Rotation(NamedTuple):
    """Each of the pass's tokens has a cosine and a sine, in float32, for each pair that is rotated."""

    cos: torch.Tensor
    sin: torch.Tensor
    gain: float


class HeadNorms(NamedTuple):
    """RMSNorms of queries and keys. Gains as long as a head normalise each head, and longer ones all heads together."""

    query: torch.Tensor
    key: torch.Tensor
    epsilon: float


def rotate_and_store(
    qkv: torch.Tensor,
    cache: Cache,
    tables: PageTables,
    rotation: Rotation | None,
    norms: HeadNorms | None = None,
    clip: float | None = None,
) -> torch.Tensor:
    """Writes keys, values and the marks of padding to the cache. Returns the queries, as [tokens, heads, head size]."""
    _, key_heads, size = cache.keys.shape
    heads = qkv.shape[1] // size - 2 * key_heads
    queries = qkv.new_empty(len(qkv), heads, size)
    tensors = queries, qkv.contiguous(), *cache[:3], tables.slots, tables.attended
    pairs = rotation.cos.shape[1] if rotation else 0
    is_joint = norms is not None and len(norms.query) > size
    sizes = heads, key_heads, size, triton.next_power_of_2(size), pairs, is_joint, _HEADS_TILE
    grid = len(qkv), triton.cdiv(heads, _HEADS_TILE) + triton.cdiv(key_heads, _HEADS_TILE)
    launch(_rotate_and_store, grid, *tensors, *rotation or [None] * 3, *norms or [None] * 3, clip, *sizes)
    return queries


@triton.jit
def _clipped(values: tl.tensor, clip: tl.tensor) -> tl.tensor:
    if clip is not None:
        values = tl.minimum(tl.maximum(values, -clip), clip)
    return values


@triton.jit
def _turned(
    source: tl.tensor,
    heads: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    rope_gain: tl.tensor,
    gains: tl.tensor,
    epsilon: tl.tensor,
    clip: tl.tensor,
    COUNT: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    JOINT: tl.constexpr,
) -> tl.tensor:
    """Some of a token's COUNT queries or keys. Each number is loaded with the one that RoPE pairs it with."""
    dims = tl.arange(0, WIDTH)[None, :]
    partners = tl.where(dims < PAIRS, dims + PAIRS, tl.where(dims < 2 * PAIRS, dims - PAIRS, dims))
    starts, is_held = heads * SIZE, (heads < COUNT) & (dims < SIZE)
    own = tl.load(source + starts + dims, is_held, 0.0).to(tl.float32)
    other = tl.load(source + starts + partners, is_held, 0.0).to(tl.float32)
    if gains is not None:
        if JOINT:
            squares = tl.zeros((1, WIDTH), tl.float32)
            for head in range(COUNT):
                each = tl.load(source + head * SIZE + dims, dims < SIZE, 0.0).to(tl.float32)
                squares += each * each
            factor = tl.rsqrt(tl.sum(squares, 1) / (COUNT * SIZE) + epsilon)[:, None]
        else:
            factor = tl.rsqrt(tl.sum(own * own, 1) / SIZE + epsilon)[:, None]
            starts *= 0
        own *= factor * tl.load(gains + starts + dims, is_held, 0.0).to(tl.float32)
        other *= factor * tl.load(gains + starts + partners, is_held, 0.0).to(tl.float32)
    own, other = _clipped(own, clip), _clipped(other, clip)
    if PAIRS > 0:
        angle = tl.program_id(0) * PAIRS + dims % PAIRS
        turned = own * tl.load(cos + angle) + tl.where(dims < PAIRS, -other, other) * tl.load(sin + angle)
        own = tl.where(dims < 2 * PAIRS, turned * rope_gain, own)
    return own


@triton.jit(do_not_specialize_on_alignment=["slots", "marks"])
def _rotate_and_store(
    queries: tl.tensor,
    qkv: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    attended: tl.tensor,
    slots: tl.tensor,
    marks: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    rope_gain: tl.tensor,
    query_gains: tl.tensor,
    key_gains: tl.tensor,
    epsilon: tl.tensor,
    clip: tl.tensor,
    HEADS: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    JOINT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A token's first programs take its queries, and the others its keys and values."""
    QUERY_PROGRAMS: tl.constexpr = (HEADS + TILE - 1) // TILE
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    if slot < 0:
        return
    qkv += token * (HEADS + 2 * KEY_HEADS) * SIZE
    heads, dims = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None], tl.arange(0, WIDTH)[None, :]
    if tl.program_id(1) < QUERY_PROGRAMS:
        own = _turned(qkv, heads, cos, sin, rope_gain, query_gains, epsilon, clip, HEADS, SIZE, WIDTH, PAIRS, JOINT)
        tl.store(queries + (token * HEADS + heads) * SIZE + dims, own, (heads < HEADS) & (dims < SIZE))
    else:
        heads -= QUERY_PROGRAMS * TILE
        qkv += HEADS * SIZE
        own = _turned(qkv, heads, cos, sin, rope_gain, key_gains, epsilon, clip, KEY_HEADS, SIZE, WIDTH, PAIRS, JOINT)
        places, is_held = (slot * KEY_HEADS + heads) * SIZE + dims, (heads < KEY_HEADS) & (dims < SIZE)
        tl.store(keys + places, own, is_held)
        given = tl.load(qkv + (KEY_HEADS + heads) * SIZE + dims, is_held, 0.0).to(tl.float32)
        tl.store(values + places, _clipped(given, clip), is_held)
        tl.store(attended + slot, tl.load(marks + token) != 0)
