"""Hopper's matmuls for at most 128 rows, whose limit is reading the weights.

One multiprocessor takes in about a fortieth of what memory gives, and part of that is the rows. So
each matmul is cut into nearly as many pieces as the card has multiprocessors: by rows for Q, K and
V, by depth for the two that add to the stream, and with a second, narrow tile for the gate. Each
program prefetches the start of its weights while the kernel before it ends.

Every input has 128 rows, of which those past `count` may hold anything: a tile that reaches past
its tensor's end loads more slowly than a whole one.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from flux2_te.config.shapes import Config
from flux2_te.kernels.activation import activate
from flux2_te.kernels.card import Card
from flux2_te.kernels.hopper.overlap import admit_next, launch_options, prefetch, wait
from flux2_te.kernels.launch import launch
from flux2_te.kernels.rotary import SPAN, turn
from flux2_te.model.rotary import Rotary
from flux2_te.model.rows import Rows
from flux2_te.model.weights import Layer

SIDE = 128  # the most rows; a tile's weight rows, which are one head; what every width divides by
_SIDE = tl.constexpr(SIDE)
_HALF = tl.constexpr(SIDE // 2)
_MOST_PARTS = 8


@triton.jit
def _prefetch_rows(first, K, count, lines, OVERLAP: tl.constexpr):
    """Prefetches the first `lines` cache lines of `count` rows. Over a few MB gains nothing."""
    if OVERLAP:
        for done in range(0, count * lines, 256):
            i = done + tl.arange(0, 256)
            prefetch(first + i // lines * K, i % lines, i < count * lines, OVERLAP)


@triton.jit
def _halves(tile):
    return tile.reshape(tile.shape[0], 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def _positions(rows, spans, count):
    """Returns each row's position, and 0 for a row that is in no span."""
    positions = tl.zeros_like(rows)
    for number in range(count):
        span = spans + SPAN * number
        own = rows - tl.load(span)
        keys = tl.load(span + 2)
        position = tl.load(span + 3) + tl.where(own < keys, own, own - tl.load(span + 4))
        positions = tl.where((own >= 0) & (own < tl.load(span + 1)), position, positions)
    return positions


@triton.jit(do_not_specialize=["M", "count"])
def thin_qkv_kernel(
    x,
    weight,
    stored,
    out,
    spans,
    q_norm,
    k_norm,
    cos,
    sin,
    eps,
    M,
    count,
    K: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    """Computes one head for half the rows. The table, norms and angles need no `wait`."""
    head = tl.program_id(0) // 2
    half = tl.program_id(0) % 2
    _prefetch_rows(stored + (head * _SIDE + half * _HALF) * K, K, _HALF, 2, OVERLAP)
    rows = half * _HALF + tl.arange(0, _HALF)[:, None]
    pairs = tl.arange(0, _HALF)[None, :]
    angles = _positions(rows, spans, count) * _HALF + pairs
    c = tl.load(cos + angles)
    s = tl.load(sin + angles)
    if q_norm is not None:
        norm_weight = q_norm if head < HEADS else k_norm
        weight_a = tl.load(norm_weight + pairs)
        weight_b = tl.load(norm_weight + _HALF + pairs)
    wait(OVERLAP)
    product = tl.zeros([_HALF, _SIDE], tl.float32)
    for k in range(0, K, _SIDE):
        w = weight.load([head * _SIDE, k])
        product = tl.dot(x.load([half * _HALF, k]), w.T, product)
    admit_next(OVERLAP)

    a, b = _halves(product)
    if head < HEADS + KV_HEADS:
        if q_norm is not None:
            scale = tl.rsqrt(tl.sum(a * a + b * b, 1) / _SIDE + eps)[:, None]
            a = a * scale * weight_a.to(tl.float32)
            b = b * scale * weight_b.to(tl.float32)
        a, b = turn(a, b, c, s)
    out += (rows * (HEADS + 2 * KV_HEADS) + head) * _SIDE + pairs
    tl.store(out, a.to(out.dtype.element_ty), rows < M)
    tl.store(out + _HALF, b.to(out.dtype.element_ty), rows < M)


@triton.jit(do_not_specialize=["M", "most_lines"])
def thin_parts_kernel(
    x,
    weight,
    stored,
    out,
    M,
    K,
    most_lines,
    N: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    parts = tl.num_programs(0) // (N // WIDTH)
    n = tl.program_id(0) // parts * WIDTH
    part = tl.program_id(0) % parts
    begin = part * (K // DEPTH) // parts * DEPTH
    end = (part + 1) * (K // DEPTH) // parts * DEPTH
    lines = tl.minimum(most_lines, (end - begin) // _HALF)
    _prefetch_rows(stored + n * K + begin, K, WIDTH, lines, OVERLAP)
    wait(OVERLAP)
    product = tl.zeros([_SIDE, WIDTH], tl.float32)
    for k in range(begin, end, DEPTH):
        w = weight.load([n, k])
        product = tl.dot(x.load([0, k]), w.T, product)
    admit_next(OVERLAP)
    rows = tl.arange(0, _SIDE)[:, None]
    out += (part * M + rows) * N + n + tl.arange(0, WIDTH)[None, :]
    tl.store(out, product.to(out.dtype.element_ty), rows < M)


@triton.jit
def _store_gated(out, product, n, M, N: tl.constexpr, ACTIVATION: tl.constexpr):
    gates, ups = _halves(product)
    rows = tl.arange(0, _SIDE)[:, None]
    outputs = n + tl.arange(0, gates.shape[1])[None, :]
    kind: tl.constexpr = out.dtype.element_ty
    result = (activate(gates, ACTIVATION, kind.is_bf16()) * ups).to(kind)
    tl.store(out + rows * N + outputs, result, (rows < M) & (outputs < N))


@triton.jit(do_not_specialize=["M"])
def thin_gate_kernel(
    x,
    weight,
    narrow,
    stored,
    out,
    M,
    N: tl.constexpr,
    K: tl.constexpr,
    MORE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
):
    n = tl.program_id(0) * (_HALF + MORE)
    for side in tl.static_range(2):
        count = tl.minimum(_HALF + MORE, N - n)
        _prefetch_rows(stored + (side * N + n) * K, K, count, 2, OVERLAP)
    wait(OVERLAP)
    product = tl.zeros([_SIDE, _SIDE], tl.float32)
    more = tl.zeros([_SIDE, 2 * MORE if MORE else 1], tl.float32)
    for k in range(0, K, DEPTH):
        w = weight.load([0, n, k]).reshape(_SIDE, DEPTH)
        a = x.load([0, k])
        if MORE:
            rest = narrow.load([0, n + _HALF, k]).reshape(2 * MORE, DEPTH)
        product = tl.dot(a, w.T, product)
        if MORE:
            more = tl.dot(a, rest.T, more)
    admit_next(OVERLAP)
    _store_gated(out, product, n, M, N, ACTIVATION)
    if MORE:
        _store_gated(out, more, n + _HALF, M, N, ACTIVATION)


def _tiled(tensor: Tensor, *box: int) -> Any:
    from triton.tools.tensor_descriptor import TensorDescriptor  # not in an old Triton

    return TensorDescriptor.from_tensor(tensor, list(box))


def qkv(
    x: Tensor, count: int, layer: Layer, rotary: Rotary, rows: Rows, config: Config, overlaps: bool
) -> Tensor:
    """Returns Q, K and V side by side. Q and K have their norm and rotary."""
    weight = layer.qkv.weight
    out = x.new_empty(SIDE, len(weight))
    launch(
        thin_qkv_kernel,
        (2 * len(weight) // SIDE,),
        _tiled(x, SIDE // 2, SIDE),
        _tiled(weight, SIDE, SIDE),
        weight,
        out,
        rows.device_spans,
        layer.q_norm,
        layer.k_norm,
        rotary.cos,
        rotary.sin,
        config.eps,
        count,
        len(rows.spans),
        K=config.hidden,
        HEADS=config.heads,
        KV_HEADS=config.kv_heads,
        num_warps=4,
        num_stages=4,
        **launch_options(overlaps),
    )
    return out


def split_of(outputs: int, card: Card) -> tuple[int, int]:
    """A tile's width and the parts of the depth that make the most programs in one wave."""
    ways = [
        (width, min(max(card.multiprocessors // (outputs // width), 1), _MOST_PARTS))
        for width in (SIDE // 2, SIDE)
    ]
    return max(ways, key=lambda way: way[1] / way[0])


def partial_sums(
    x: Tensor, count: int, weight: Tensor, card: Card, overlaps: bool, after_gate: bool
) -> Tensor:
    """Returns [parts, count, outputs], whose sum is the product.

    The gate's programs fill shared memory until they end, so a long prefetch then only delays.
    """
    n, k = weight.shape
    width, parts = split_of(n, card)
    depth, stages = (128, 4) if width < SIDE else (64, 7)  # small steps keep more loads in flight
    out = x.new_empty(parts, count, n)
    launch(
        thin_parts_kernel,
        (parts * n // width,),
        _tiled(x, SIDE, depth),
        _tiled(weight, width, depth),
        weight,
        out,
        count,
        k,
        2 if after_gate else 8,
        N=n,
        WIDTH=width,
        DEPTH=depth,
        num_warps=8,
        num_stages=stages,
        **launch_options(overlaps),
    )
    return out


def more_outputs(width: int, card: Card) -> int:
    """Returns the outputs to add to each program's 64, so that the last wave is nearly full."""

    def cost(more: int) -> int:
        programs = triton.cdiv(width, SIDE // 2 + more)
        return triton.cdiv(programs, card.multiprocessors) * (SIDE + more)

    return min((0, 16, 32), key=cost)


def gated(
    x: Tensor, count: int, weight: Tensor, activation: str, card: Card, overlaps: bool
) -> Tensor:
    both = weight.view(2, -1, x.shape[1])
    out = x.new_empty(SIDE, both.shape[1])
    more = more_outputs(both.shape[1], card)
    depth, stages = (128, 3) if more < 32 else (64, 5)  # what shared memory holds
    launch(
        thin_gate_kernel,
        (triton.cdiv(out.shape[1], SIDE // 2 + more),),
        _tiled(x, SIDE, depth),
        _tiled(both, 2, SIDE // 2, depth),
        _tiled(both, 2, more, depth) if more else None,
        weight,
        out,
        count,
        N=out.shape[1],
        K=x.shape[1],
        MORE=more,
        ACTIVATION=activation,
        DEPTH=depth,
        num_warps=8,
        num_stages=stages,
        **launch_options(overlaps),
    )
    return out
