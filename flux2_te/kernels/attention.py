"""Grouped-query attention over spans: tokens are causal, and pad rows see only tokens.

One program serves all the query heads that share a KV head, so K and V are read once and never
copied. Queries get their norm and rotary here. Rows past the key count are never read as keys or
values, and may hold anything. Softmax is online and fp32; its weights round to V's type.

For FP8 it writes codes itself. A result is a mix of its prompt's values, so their largest magnitude
gives a scale that cannot overflow, without the whole row that no one program sees.
"""

import math
from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from flux2_te.config.shapes import Config
from flux2_te.kernels.activation import fp8_scale
from flux2_te.kernels.hopper.overlap import admit_next, launch_options, wait
from flux2_te.kernels.launch import launch
from flux2_te.kernels.rotary import SPAN, head_constants, load_pairs, load_rotated
from flux2_te.model.forward import Quantized
from flux2_te.model.fp8 import FP8
from flux2_te.model.rotary import Rotary
from flux2_te.model.rows import Rows
from flux2_te.model.weights import KVCache, Prefix


@triton.jit
def softmax_step(qa, qb, ka, kb, v, sees, log2_scale, peak, total, mixed):
    """Takes in a block of keys. Returns the largest score, the sum of weights and their mix."""
    scores = tl.dot(qa, tl.trans(ka), input_precision="ieee")
    scores = tl.dot(qb, tl.trans(kb), scores, input_precision="ieee")
    if sees is not None:
        scores = tl.where(sees, scores, -float("inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1) * log2_scale)
    weights = tl.exp2(scores * log2_scale - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    total = total * decay + tl.sum(weights, 1)
    mixed = tl.dot(weights.to(v.dtype), v, mixed * decay[:, None], input_precision="ieee")
    return new_peak, total, mixed


@triton.jit(do_not_specialize=["prefix_peak", "tiles", "pieces"])
def attention_kernel(
    qkv,
    out,
    out_scales,
    peaks,
    prefix,
    prefix_peak,
    spans,
    norm_weight,
    cos,
    sin,
    eps,
    log2_scale,
    tiles,
    pieces,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    SLOTS: tl.constexpr,
    KEYS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    OVERLAP: tl.constexpr,
    IS_KV_CACHE: tl.constexpr,
    IS_LONG: tl.constexpr,
):
    GROUP: tl.constexpr = HEADS // KV_HEADS
    HEAD: tl.constexpr = 2 * HALF
    STRIDE: tl.constexpr = (HEADS + 2 * KV_HEADS) * HEAD
    kv_head = tl.program_id(0) % KV_HEADS
    tile = tl.program_id(0) // KV_HEADS
    number = (tl.num_programs(0) // KV_HEADS - 1 - tile) // tiles  # L2 still holds the last spans
    span = spans + SPAN * number
    start = tl.load(span).to(tl.int64)
    count = tl.load(span + 1)
    keys = tl.load(span + 2)
    shared = tl.load(span + 3)
    rewind = tl.load(span + 4)
    unseen = tl.load(span + 5)
    first = (tiles - 1 - tile % tiles) * SLOTS  # late rows see the most keys, so they start first
    if IS_KV_CACHE:
        cache_start = tl.load(span + 6).to(tl.int64)
        common = tl.load(span + 7)
    wait(OVERLAP)  # the table is older than the kernel before
    admit_next(OVERLAP)
    if first < count * GROUP:
        slots = first + tl.arange(0, SLOTS)  # a slot is one query head of one row
        rows = slots // GROUP
        positions = shared + tl.where(rows < keys, rows, rows - rewind)
        heads = (kv_head * GROUP + slots % GROUP) * HEAD
        valid = rows < count
        queries = qkv + start * STRIDE + (rows * STRIDE + heads)
        if cos is None:
            qa, qb = load_pairs(queries[:, None], 1, 0, valid[:, None], HALF, BLOCK_HALF, False)
        else:
            qa, qb = load_rotated(
                queries, positions, valid, norm_weight, cos, sin, eps, HALF, BLOCK_HALF
            )
        qa = qa.to(qkv.dtype.element_ty)
        qb = qb.to(qkv.dtype.element_ty)
        widen = 1.0
        if out_scales is not None:
            bounds = tl.zeros([128], tl.float32) + tl.load(prefix_peak)
            for piece in range(0, pieces, 128):
                some = piece + tl.arange(0, 128)
                more = tl.load(peaks + number * pieces + some, some < pieces, 0.0)
                bounds = tl.maximum(bounds, more)
            scale, widen = fp8_scale(tl.max(bounds))
            tl.store(out_scales + start + rows, scale, valid & (heads == 0))

        whole = tl.arange(0, 2 * BLOCK_HALF)[None, :]
        last_key = shared + tl.where(rows < keys, rows, keys - 1 - unseen)[:, None]
        peak = tl.full([SLOTS], -float("inf"), tl.float32)
        total = tl.zeros([SLOTS], tl.float32)
        mixed = tl.zeros([SLOTS, 2 * BLOCK_HALF], tl.float32)
        end = shared + tl.minimum(keys, (first + SLOTS - 1) // GROUP + 1)
        # Most blocks of a long prompt hold only its own keys, which every slot sees.
        plain_begin = 0
        plain_keys = 0
        if IS_LONG:
            plain_begin = tl.cdiv(shared, KEYS) * KEYS
            seen_by_all = shared + tl.minimum(first // GROUP + 1, keys - unseen)
            plain_keys = tl.maximum(seen_by_all // KEYS * KEYS - plain_begin, 0)
            plain = qkv + (start - shared + plain_begin) * STRIDE + (HEADS + kv_head) * HEAD
            for block in range(0, plain_keys, KEYS):
                k = plain + (block + tl.arange(0, KEYS)[:, None]) * STRIDE
                ka, kb = load_pairs(k, 1, 0, True, HALF, BLOCK_HALF, False)
                v = tl.load(k + KV_HEADS * HEAD + whole, whole < HEAD, 0.0)
                peak, total, mixed = softmax_step(
                    qa, qb, ka, kb, v, None, log2_scale, peak, total, mixed
                )
        for block in range(0, end - plain_keys, KEYS):
            j = block + tl.where(block < plain_begin, 0, plain_keys) + tl.arange(0, KEYS)
            own = qkv + (start - shared) * STRIDE + (j * STRIDE + HEADS * HEAD)
            earlier = prefix + j * (2 * KV_HEADS * HEAD)
            if IS_KV_CACHE:
                earlier += tl.where(j < common, 0, cache_start) * (2 * KV_HEADS * HEAD)
            k = tl.where(j < shared, earlier, own)
            # Triton 3.9 loses the alignment in `where`, and would load each element by itself.
            k = tl.multiple_of(k, ALIGNMENT)[:, None] + kv_head * HEAD
            is_key = j[:, None] < shared + keys
            ka, kb = load_pairs(k, 1, 0, is_key, HALF, BLOCK_HALF, False)
            v = tl.load(k + KV_HEADS * HEAD + whole, is_key & (whole < HEAD), 0.0)
            sees = j[None, :] <= last_key
            peak, total, mixed = softmax_step(
                qa, qb, ka, kb, v, sees, log2_scale, peak, total, mixed
            )

        mixed *= (widen / total)[:, None]
        targets = out + start * (HEADS * HEAD) + (rows * (HEADS * HEAD) + heads)[:, None]
        tl.store(targets + whole, mixed.to(out.dtype.element_ty), valid[:, None] & (whole < HEAD))


@dataclass(frozen=True)
class AttentionTile:
    slots: int
    keys: int
    stages: int
    registers: int | None = None  # a thread's most
    warps: int = 4
    is_long: bool = False  # blocks that need no mask have a loop of their own


LONG_ROWS = 2048  # from which a span takes Hopper's large tile


def tile_for(head_bytes: int, hopper: bool = False, rows: int = 0) -> AttentionTile:
    """Chooses a tile that lets programs share an SM. `rows` are those of the longest span."""
    if head_bytes > 256:
        return AttentionTile(slots=32, keys=16, stages=1)
    if not hopper:  # it fits the smallest cards' 99 KiB
        return AttentionTile(slots=64, keys=32, stages=2)
    if rows < LONG_ROWS:
        return AttentionTile(slots=64, keys=32, stages=2, registers=128)
    return AttentionTile(slots=128, keys=64, stages=2, registers=128, warps=8, is_long=True)


def attention(
    qkv: Tensor,
    norm_weight: Tensor | None,
    rotary: Rotary | None,
    rows: Rows,
    config: Config,
    tile: AttentionTile | None = None,
    past: Prefix | KVCache | None = None,
    peaks: Tensor | None = None,
    overlaps: bool = False,
) -> Tensor | Quantized:
    """Returns attention's [rows, heads * head size]. With a `rotary`, it rotates the queries.

    With V's `peaks` it is FP8.
    """
    head_bytes = config.head_size * qkv.element_size()
    tile = tile or tile_for(head_bytes)
    # Without earlier tokens the kernel still needs pointers, though it reads nothing new there.
    kept = past.keys_and_values if past else qkv
    prefix_peak = peaks
    if peaks is not None and isinstance(past, Prefix):
        prefix_peak = past.peak
    out = qkv.new_empty(len(qkv), config.q_width, dtype=qkv.dtype if peaks is None else FP8)
    scales = None if peaks is None else peaks.new_empty(len(qkv))
    tiles = triton.cdiv(rows.longest * config.heads // config.kv_heads, tile.slots)
    launch(
        attention_kernel,
        (config.kv_heads * tiles * len(rows.spans),),
        qkv,
        out,
        scales,
        peaks,
        kept,
        prefix_peak,
        rows.device_spans,
        norm_weight,
        *((rotary.cos, rotary.sin) if rotary else (None, None)),
        config.eps,
        math.log2(math.e) / math.sqrt(config.head_size),
        tiles,
        0 if peaks is None else peaks.shape[1],
        SLOTS=tile.slots,
        KEYS=tile.keys,
        IS_KV_CACHE=isinstance(past, KVCache),
        ALIGNMENT=math.gcd(16, head_bytes, qkv.data_ptr(), kept.data_ptr()),
        num_stages=tile.stages,
        num_warps=tile.warps,
        IS_LONG=tile.is_long,
        **({"maxnreg": tile.registers} if tile.registers else {}),
        **head_constants(config),
        **launch_options(overlaps),
    )
    return out if scales is None else Quantized(out, scales)
