"""Per-head RMSNorm followed by rotary, which pairs element i with i + head/2, or 2i with 2i + 1.

    a, b = the pairs of norm(head) * weight
    out = the pairs (a cos - b sin, b cos + a sin)

Arithmetic is fp32, with one rounding. The kernel here rotates keys; attention rotates its own
queries with the same function, which saves them a trip through memory.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from flux2_te.config.shapes import Config
from flux2_te.kernels.hopper.overlap import admit_next, launch_options, wait
from flux2_te.kernels.launch import launch
from flux2_te.model.rotary import Rotary
from flux2_te.model.rows import Rows, Span

SPAN = tl.constexpr(len(Span._fields))


@triton.jit
def load_pairs(
    heads, step, first, valid, HALF: tl.constexpr, BLOCK: tl.constexpr, INTERLEAVED: tl.constexpr
):
    """Pairs from `first` on, as two [slots, BLOCK]. `heads` and `valid` are [slots, 1]."""
    if INTERLEAVED:
        columns = 2 * first + tl.arange(0, 2 * BLOCK)[None, :]
        both = tl.load(heads + columns * step, valid & (columns < 2 * HALF), 0.0)
        a, b = both.reshape(both.shape[0], BLOCK, 2).split()
    else:
        columns = first + tl.arange(0, BLOCK)[None, :]
        a = tl.load(heads + columns * step, valid & (columns < HALF), 0.0)
        b = tl.load(heads + (HALF + columns) * step, valid & (columns < HALF), 0.0)
    return a, b


@triton.jit
def store_pairs(heads, a, b, first, valid, HALF: tl.constexpr, INTERLEAVED: tl.constexpr):
    BLOCK: tl.constexpr = a.shape[1]
    a = a.to(heads.dtype.element_ty)
    b = b.to(heads.dtype.element_ty)
    if INTERLEAVED:
        columns = 2 * first + tl.arange(0, 2 * BLOCK)[None, :]
        both = tl.join(a, b).reshape(a.shape[0], 2 * BLOCK)
        tl.store(heads + columns, both, valid & (columns < 2 * HALF))
    else:
        columns = first + tl.arange(0, BLOCK)[None, :]
        tl.store(heads + columns, a, valid & (columns < HALF))
        tl.store(heads + HALF + columns, b, valid & (columns < HALF))


@triton.jit
def turn(a, b, cos, sin):
    a = a.to(tl.float32)
    b = b.to(tl.float32)
    cos = cos.to(tl.float32)
    sin = sin.to(tl.float32)
    return a * cos - b * sin, b * cos + a * sin


@triton.jit
def load_rotated(
    heads,
    positions,
    valid,
    norm_weight,
    cos,
    sin,
    eps,
    HALF: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
):
    """The fp32 pairs [slots, BLOCK_HALF] of the heads that start at the pointers `heads`."""
    columns = tl.arange(0, BLOCK_HALF)[None, :]
    inside = valid[:, None] & (columns < HALF)
    a, b = load_pairs(heads[:, None], 1, 0, valid[:, None], HALF, BLOCK_HALF, False)
    a = a.to(tl.float32)
    b = b.to(tl.float32)
    c = tl.load(cos + positions[:, None] * HALF + columns, inside, 0.0)
    s = tl.load(sin + positions[:, None] * HALF + columns, inside, 0.0)
    if norm_weight is not None:
        scale = tl.rsqrt(tl.sum(a * a + b * b, 1) / (2 * HALF) + eps)[:, None]
        weight_a, weight_b = load_pairs(norm_weight, 1, 0, True, HALF, BLOCK_HALF, False)
        a = a * scale * weight_a.to(tl.float32)
        b = b * scale * weight_b.to(tl.float32)
    return turn(a, b, c, s)


@triton.jit(do_not_specialize=["tiles"])
def rotate_keys_kernel(
    qkv,
    peaks,
    cache,
    spans,
    norm_weight,
    cos,
    sin,
    eps,
    tiles,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    SLOTS: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    span = spans + SPAN * (tl.program_id(0) // tiles)
    start = tl.load(span).to(tl.int64)
    keys = tl.load(span + 2)
    shared = tl.load(span + 3)
    first = tl.program_id(0) % tiles * SLOTS
    wait(OVERLAP)  # the table is older than the kernel before
    admit_next(OVERLAP)
    if first < keys * KV_HEADS:
        slots = first + tl.arange(0, SLOTS)  # a slot is one head of one row
        rows = slots // KV_HEADS
        valid = rows < keys
        head = (start + rows) * (HEADS + 2 * KV_HEADS) + HEADS + slots % KV_HEADS
        heads = qkv + head * (2 * HALF)
        a, b = load_rotated(
            heads, shared + rows, valid, norm_weight, cos, sin, eps, HALF, BLOCK_HALF
        )
        if peaks is not None or cache is not None:
            values = heads[:, None] + KV_HEADS * 2 * HALF
            va, vb = load_pairs(values, 1, 0, valid[:, None], HALF, BLOCK_HALF, False)
        if cache is not None:
            lines = tl.load(span + 6).to(tl.int64) + shared + rows
            kept = cache + (lines * 2 * KV_HEADS + slots % KV_HEADS)[:, None] * (2 * HALF)
            store_pairs(kept, a, b, 0, valid[:, None], HALF, False)
            store_pairs(kept + KV_HEADS * 2 * HALF, va, vb, 0, valid[:, None], HALF, False)
        if peaks is not None:
            peak = tl.max(tl.maximum(tl.abs(va.to(tl.float32)), tl.abs(vb.to(tl.float32))))
            tl.store(peaks + tl.program_id(0), peak)
        store_pairs(heads[:, None], a, b, 0, valid[:, None], HALF, False)
    elif peaks is not None:
        tl.store(peaks + tl.program_id(0), 0.0)


def head_constants(config: Config) -> dict[str, int]:
    half = config.head_size // 2
    return {
        "HEADS": config.heads,
        "KV_HEADS": config.kv_heads,
        "HALF": half,
        "BLOCK_HALF": max(triton.next_power_of_2(half), 16),  # tl.dot's smallest side
    }


def rotate_keys(
    qkv: Tensor,
    norm_weight: Tensor | None,
    rotary: Rotary,
    rows: Rows,
    config: Config,
    with_peaks: bool = False,
    cache: Tensor | None = None,
    overlaps: bool = False,
) -> Tensor | None:
    """Norm and rotate, in place, the K columns of the rows that are keys.

    The peaks are [spans, any]: the largest magnitudes in pieces of each span's V. A KV `cache`
    is given the rows' K and V.
    """
    slots = 32
    tiles = triton.cdiv(rows.longest * config.kv_heads, slots)
    peaks = qkv.new_empty(len(rows.spans), tiles, dtype=torch.float32) if with_peaks else None
    launch(
        rotate_keys_kernel,
        (tiles * len(rows.spans),),
        qkv,
        peaks,
        cache,
        rows.device_spans,
        norm_weight,
        rotary.cos,
        rotary.sin,
        config.eps,
        tiles,
        SLOTS=slots,
        **head_constants(config),
        **launch_options(overlaps),
    )
    return peaks
