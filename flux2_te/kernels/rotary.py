"""Per-head RMSNorm followed by rotary, which pairs element i with i + head/2.

    a, b = the halves of norm(head) * gain
    out = [a cos - b sin, b cos + a sin]

Arithmetic is fp32, with one rounding. The kernel here rotates keys; attention rotates its own
queries with the same function, which saves them a trip through memory.
"""

import triton
import triton.language as tl
from torch import Tensor

from flux2_te.checkpoint.config import Config
from flux2_te.model.rows import Rows
from flux2_te.model.weights import Rotary


@triton.jit
def load_rotated(
    heads, positions, valid, gain, cos, sin, eps, HALF: tl.constexpr, BLOCK_HALF: tl.constexpr
):
    """The two fp32 halves [slots, BLOCK_HALF] of the heads that start at the pointers `heads`."""
    columns = tl.arange(0, BLOCK_HALF)[None, :]
    inside = valid[:, None] & (columns < HALF)
    a = tl.load(heads[:, None] + columns, inside, 0.0).to(tl.float32)
    b = tl.load(heads[:, None] + HALF + columns, inside, 0.0).to(tl.float32)
    c = tl.load(cos + positions[:, None] * HALF + columns, inside, 0.0)
    s = tl.load(sin + positions[:, None] * HALF + columns, inside, 0.0)
    if gain is not None:
        scale = tl.rsqrt(tl.sum(a * a + b * b, 1) / (2 * HALF) + eps)[:, None]
        a = a * scale * tl.load(gain + columns, columns < HALF, 0.0).to(tl.float32)
        b = b * scale * tl.load(gain + HALF + columns, columns < HALF, 0.0).to(tl.float32)
    return a * c - b * s, b * c + a * s


@triton.jit(do_not_specialize=["tiles"])
def rotate_keys_kernel(
    qkv,
    spans,
    gain,
    cos,
    sin,
    eps,
    tiles,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    SLOTS: tl.constexpr,
):
    span = spans + 3 * (tl.program_id(0) // tiles)
    start, keys = tl.load(span).to(tl.int64), tl.load(span + 2)
    first = tl.program_id(0) % tiles * SLOTS
    if first < keys * KV_HEADS:
        slots = first + tl.arange(0, SLOTS)  # a slot is one head of one row
        positions = slots // KV_HEADS
        valid = positions < keys
        head = (start + positions) * (HEADS + 2 * KV_HEADS) + HEADS + slots % KV_HEADS
        heads = qkv + head * (2 * HALF)
        a, b = load_rotated(heads, positions, valid, gain, cos, sin, eps, HALF, BLOCK_HALF)
        columns = tl.arange(0, BLOCK_HALF)[None, :]
        inside = valid[:, None] & (columns < HALF)
        tl.store(heads[:, None] + columns, a.to(qkv.dtype.element_ty), inside)
        tl.store(heads[:, None] + HALF + columns, b.to(qkv.dtype.element_ty), inside)


def head_constants(config: Config) -> dict[str, int]:
    half = config.head_size // 2
    return {
        "HEADS": config.heads,
        "KV_HEADS": config.kv_heads,
        "HALF": half,
        "BLOCK_HALF": max(triton.next_power_of_2(half), 16),  # tl.dot's smallest side
    }


def rotate_keys(
    qkv: Tensor, gain: Tensor | None, rotary: Rotary, rows: Rows, config: Config
) -> None:
    """Norm and rotate, in place, the K columns of the rows that are keys."""
    slots = 32
    tiles = triton.cdiv(rows.longest * config.kv_heads, slots)
    rotate_keys_kernel[(tiles * len(rows.spans),)](
        qkv,
        rows.device_spans,
        gain,
        rotary.cos,
        rotary.sin,
        config.eps,
        tiles,
        SLOTS=slots,
        **head_constants(config),
    )
