"""Attention for spans of one new token each, which it also adds to the KV cache.

One token has too few heads to fill a card. So several programs share its cached keys, and a second
kernel merges their parts. Each program's softmax starts from the token's own score.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from flux2_te.config.shapes import Config
from flux2_te.kernels.attention import softmax_step
from flux2_te.kernels.card import Card
from flux2_te.kernels.hopper.overlap import admit_next, launch_options, wait
from flux2_te.kernels.launch import launch
from flux2_te.kernels.rotary import SPAN, head_constants, load_pairs, load_rotated, store_pairs
from flux2_te.model.rotary import Rotary
from flux2_te.model.rows import Rows
from flux2_te.model.weights import Layer

MOST_PARTS = 16
_MOST_PARTS = tl.constexpr(MOST_PARTS)


@triton.jit
def token_attention_kernel(
    qkv,
    out,
    softmax,
    cache,
    spans,
    q_norm,
    k_norm,
    cos,
    sin,
    eps,
    log2_scale,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    SLOTS: tl.constexpr,
    KEYS: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    GROUP: tl.constexpr = HEADS // KV_HEADS
    HEAD: tl.constexpr = 2 * HALF
    KV_WIDTH: tl.constexpr = KV_HEADS * HEAD
    TYPE: tl.constexpr = qkv.dtype.element_ty
    kv_head = tl.program_id(0) % KV_HEADS
    span = spans + SPAN * (tl.program_id(0) // KV_HEADS)
    row = tl.load(span).to(tl.int64)
    position = tl.load(span + 3)
    cache_start = tl.load(span + 6).to(tl.int64)
    common = tl.load(span + 7)
    part = tl.program_id(1)
    share = tl.cdiv(position, tl.num_programs(1) * KEYS) * KEYS
    begin = part * share
    end = tl.minimum(begin + share, position)
    cache += kv_head * HEAD
    wait(OVERLAP)  # the table is older than the kernel before
    admit_next(OVERLAP)

    slots = tl.arange(0, SLOTS)  # a slot is one query head
    valid = slots < GROUP
    heads = kv_head * GROUP + slots
    positions = tl.zeros_like(slots) + position
    own = qkv + row * (HEADS * HEAD + 2 * KV_WIDTH)
    own_key = own + (tl.zeros_like(slots) + HEADS + kv_head) * HEAD
    qa, qb = load_rotated(
        own + heads * HEAD, positions, valid, q_norm, cos, sin, eps, HALF, BLOCK_HALF
    )
    own_a, own_b = load_rotated(own_key, positions, valid, k_norm, cos, sin, eps, HALF, BLOCK_HALF)
    whole = tl.arange(0, 2 * BLOCK_HALF)[None, :]
    inside = valid[:, None] & (whole < HEAD)
    is_first = tl.zeros_like(whole) + part == 0  # Triton 3.9's interpreter takes no scalar mask
    own_value = tl.load(own_key[:, None] + KV_WIDTH + whole, inside & is_first, 0.0)
    qa = qa.to(TYPE)
    qb = qb.to(TYPE)
    own_a = own_a.to(TYPE)
    own_b = own_b.to(TYPE)

    products = qa.to(tl.float32) * own_a.to(tl.float32) + qb.to(tl.float32) * own_b.to(tl.float32)
    peak = tl.sum(products, 1) * log2_scale
    total = tl.zeros([SLOTS], tl.float32) + (part == 0).to(tl.float32)
    mixed = own_value.to(tl.float32)
    for block in range(begin, end, KEYS):
        j = block + tl.arange(0, KEYS)
        k = cache + (j + tl.where(j < common, 0, cache_start))[:, None] * (2 * KV_WIDTH)
        is_key = j[:, None] < end
        ka, kb = load_pairs(k, 1, 0, is_key, HALF, BLOCK_HALF, False)
        v = tl.load(k + KV_WIDTH + whole, is_key & (whole < HEAD), 0.0)
        sees = j[None, :] < end
        peak, total, mixed = softmax_step(qa, qb, ka, kb, v, sees, log2_scale, peak, total, mixed)

    kept = cache + (tl.zeros_like(slots) + cache_start + position)[:, None] * (2 * KV_WIDTH)
    keeps = slots[:, None] + part == 0  # the first slot of the first part
    store_pairs(kept, own_a, own_b, 0, keeps, HALF, False)
    tl.store(kept + KV_WIDTH + whole, own_value, keeps & (whole < HEAD))
    places = (row * HEADS + heads) * tl.num_programs(1) + part
    if softmax is None:
        mixed /= total[:, None]
    else:
        tl.store(softmax + 2 * places, peak, valid)
        tl.store(softmax + 2 * places + 1, total, valid)
    tl.store(out + places[:, None] * HEAD + whole, mixed.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["count"])
def merge_kernel(
    parts, softmax, out, count, HEAD: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr
):
    head = tl.program_id(0).to(tl.int64)
    numbers = tl.arange(0, _MOST_PARTS)[:, None]
    columns = tl.arange(0, BLOCK)
    places = head * count + numbers
    is_part = numbers < count
    wait(OVERLAP)
    admit_next(OVERLAP)
    peaks = tl.load(softmax + 2 * places, is_part, -float("inf"))
    totals = tl.load(softmax + 2 * places + 1, is_part, 0.0)
    mixed = tl.load(parts + places * HEAD + columns, is_part & (columns < HEAD), 0.0)
    weights = tl.exp2(peaks - tl.max(peaks))
    merged = tl.sum(mixed * weights, 0) / tl.sum(totals * weights)
    tl.store(out + head * HEAD + columns, merged.to(out.dtype.element_ty), columns < HEAD)


def parts_for(spans: int, config: Config, card: Card) -> int:
    """Returns how many programs share a span's keys, so that each SM has about one."""
    return min(max(card.multiprocessors // (spans * config.kv_heads), 1), MOST_PARTS)


def token_attention(
    qkv: Tensor,
    layer: Layer,
    rotary: Rotary,
    rows: Rows,
    config: Config,
    parts: int,
    overlaps: bool,
) -> Tensor:
    """Returns attention's [rows, heads * head size]. Q and K have no norm and no rotary yet."""
    out = qkv.new_empty(len(qkv), config.q_width)
    mixed = out
    softmax = None  # each part's largest score, and its sum of weights
    if parts > 1:
        shape = len(qkv), config.heads, parts
        mixed = qkv.new_empty(*shape, config.head_size, dtype=torch.float32)
        softmax = qkv.new_empty(*shape, 2, dtype=torch.float32)
    launch(
        token_attention_kernel,
        (config.kv_heads * len(rows.spans), parts),
        qkv,
        mixed,
        softmax,
        layer.kv_cache,
        rows.device_spans,
        layer.q_norm,
        layer.k_norm,
        rotary.cos,
        rotary.sin,
        config.eps,
        math.log2(math.e) / math.sqrt(config.head_size),
        SLOTS=max(triton.next_power_of_2(config.heads // config.kv_heads), 16),
        KEYS=64 if config.head_size * qkv.element_size() <= 256 else 16,
        num_stages=3,
        **head_constants(config),
        **launch_options(overlaps),
    )
    if parts > 1:
        launch(
            merge_kernel,
            (len(qkv) * config.heads,),
            mixed,
            softmax,
            out,
            parts,
            HEAD=config.head_size,
            BLOCK=triton.next_power_of_2(config.head_size),
            **launch_options(overlaps),
        )
    return out
