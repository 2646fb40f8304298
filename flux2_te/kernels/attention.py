"""Grouped-query attention over spans: tokens are causal, and pad rows see only tokens.

One program serves all the query heads that share a KV head, so K and V are read once and never
copied. Queries get their norm and rotary here. Rows past the key count are never read as keys or
values, and may hold anything. Softmax is online and fp32; its weights round to V's type.
"""

import math
from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from flux2_te.config.shapes import Config
from flux2_te.kernels.card import Card
from flux2_te.kernels.rotary import SPAN, head_constants, load_pairs, load_rotated
from flux2_te.model.rotary import Rotary
from flux2_te.model.rows import Rows


@triton.jit(do_not_specialize=["tiles"])
def attention_kernel(
    qkv,
    out,
    spans,
    gain,
    cos,
    sin,
    eps,
    log2_scale,
    tiles,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    SLOTS: tl.constexpr,
    KEYS: tl.constexpr,
):
    GROUP: tl.constexpr = HEADS // KV_HEADS
    HEAD: tl.constexpr = 2 * HALF
    STRIDE: tl.constexpr = (HEADS + 2 * KV_HEADS) * HEAD
    kv_head = tl.program_id(0) % KV_HEADS
    tile = tl.program_id(0) // KV_HEADS
    span = spans + SPAN * (tile // tiles)
    start, count, keys = tl.load(span).to(tl.int64), tl.load(span + 1), tl.load(span + 2)
    shared, rewind, unseen = tl.load(span + 3), tl.load(span + 4), tl.load(span + 5)
    first = (tiles - 1 - tile % tiles) * SLOTS  # late rows see the most keys, so they start first
    if first < count * GROUP:
        slots = first + tl.arange(0, SLOTS)  # a slot is one query head of one row
        rows = slots // GROUP
        positions = shared + tl.where(rows < keys, rows, rows - rewind)
        heads = (kv_head * GROUP + slots % GROUP) * HEAD
        valid = rows < count
        queries = qkv + start * STRIDE + (rows * STRIDE + heads)
        qa, qb = load_rotated(
            queries, positions, valid, gain, cos, sin, eps, HALF, BLOCK_HALF, INTERLEAVED
        )
        qa, qb = qa.to(qkv.dtype.element_ty), qb.to(qkv.dtype.element_ty)

        whole = tl.arange(0, 2 * BLOCK_HALF)[None, :]
        last_key = shared + tl.where(rows < keys, rows, keys - 1 - unseen)[:, None]
        peak = tl.full([SLOTS], -float("inf"), tl.float32)
        total = tl.zeros([SLOTS], tl.float32)
        mixed = tl.zeros([SLOTS, 2 * BLOCK_HALF], tl.float32)
        for block in range(0, shared + tl.minimum(keys, (first + SLOTS - 1) // GROUP + 1), KEYS):
            j = block + tl.arange(0, KEYS)
            k = tl.where(j < shared, qkv, qkv + (start - shared) * STRIDE)[:, None]
            k += j[:, None] * STRIDE + (HEADS + kv_head) * HEAD
            is_key = j[:, None] < shared + keys
            ka, kb = load_pairs(k, 1, 0, is_key, HALF, BLOCK_HALF, INTERLEAVED)
            v = tl.load(k + KV_HEADS * HEAD + whole, is_key & (whole < HEAD), 0.0)
            scores = tl.dot(qa, tl.trans(ka), input_precision="ieee")
            scores = tl.dot(qb, tl.trans(kb), scores, input_precision="ieee")
            scores = tl.where(j[None, :] <= last_key, scores * log2_scale, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1))
            weights = tl.exp2(scores - new_peak[:, None])
            decay = tl.exp2(peak - new_peak)
            total = total * decay + tl.sum(weights, 1)
            mixed = tl.dot(weights.to(v.dtype), v, mixed * decay[:, None], input_precision="ieee")
            peak = new_peak

        mixed *= (1.0 / total)[:, None]
        targets = out + start * (HEADS * HEAD) + (rows * (HEADS * HEAD) + heads)[:, None]
        tl.store(targets + whole, mixed.to(out.dtype.element_ty), valid[:, None] & (whole < HEAD))


@dataclass(frozen=True)
class AttentionTile:
    slots: int
    keys: int
    stages: int


def tiles_for(head_bytes: int) -> tuple[AttentionTile, AttentionTile]:
    """For few programs, and for many. Each fits the 99 KiB of the smallest cards.

    Few programs wait on latency, which longer steps cut. Many gain more from sharing an SM.
    """
    if head_bytes <= 256:
        return AttentionTile(slots=64, keys=64, stages=2), AttentionTile(64, keys=32, stages=3)
    return (AttentionTile(slots=32, keys=16, stages=1),) * 2


def attention(
    qkv: Tensor,
    gain: Tensor | None,
    rotary: Rotary,
    rows: Rows,
    config: Config,
    card: Card,
    tile: AttentionTile | None = None,
) -> Tensor:
    """[rows, heads * head size], from `qkv` with raw queries and rotated keys."""
    if tile is None:
        few, many = tiles_for(config.head_size * qkv.element_size())
        tile = few if len(qkv) * config.heads <= 2 * few.slots * card.multiprocessors else many
    out = qkv.new_empty(len(qkv), config.q_width)
    tiles = triton.cdiv(rows.longest * config.heads // config.kv_heads, tile.slots)
    attention_kernel[(config.kv_heads * tiles * len(rows.spans),)](
        qkv,
        out,
        rows.device_spans,
        gain,
        rotary.cos,
        rotary.sin,
        config.eps,
        math.log2(math.e) / math.sqrt(config.head_size),
        tiles,
        SLOTS=tile.slots,
        KEYS=tile.keys,
        num_stages=tile.stages,
        **head_constants(config),
    )
    return out
