"""The ops in plain torch: the path for every device without Triton, and the kernels' oracle.

Norms, rotary and the activation compute in fp32 and round once, as the kernels do. Only bf16's
activation on a CPU rounds twice, as in transformers.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from flux2_te.config.shapes import Config
from flux2_te.model import int8
from flux2_te.model.forward import Residual
from flux2_te.model.fp8 import quantize_rows
from flux2_te.model.rotary import Rotary
from flux2_te.model.rows import Rows
from flux2_te.model.weights import Layer, Matrix, Stacked

MOST_SCORES = 2**23  # of one head at a time, so that memory is linear in the length
# cuDNN's attention, which torch prefers on new cards, compiles a kernel for each count of keys.
_NOT_CUDNN = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
}


def inverse_rms(x: Tensor, eps: float) -> Tensor:
    """Returns 1 / RMS of the last axis as fp32, with no copy. A bf16 `x` has its norm rounded."""
    norms = torch.linalg.vector_norm(x, dim=-1, keepdim=True).float()
    return (norms.square_() / x.shape[-1] + eps).rsqrt_()


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """Returns the RMSNorm of `x` in fp32, whatever type `x` has."""
    if x.is_cpu:  # where torch's own makes three temporaries
        x = x.float()
        return (x * inverse_rms(x, eps)).mul_(gain.float())
    return F.rms_norm(x.float(), gain.shape, gain.float(), eps)


def rotary_embedding(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    half = x.shape[-1] // 2
    pairing, axis = ((half, 2), -1) if interleaved else ((2, half), -2)
    a, b = x.float().unflatten(-1, pairing).unbind(axis)
    cos = cos.float()
    sin = sin.float()
    turned = (a * cos).addcmul_(b, sin, value=-1), (b * cos).addcmul_(a, sin)
    return torch.stack(turned, axis).flatten(-2).to(x.dtype)


def rotate(
    heads: Tensor, gain: Tensor | None, rotary: Rotary, positions: Tensor | slice, config: Config
) -> Tensor:
    """Per-head norm and rotary of `heads` [rows, heads, head size]."""
    normed = heads if gain is None else rms_norm(heads, gain, config.eps)
    cos = rotary.cos[positions, None]
    sin = rotary.sin[positions, None]
    return rotary_embedding(normed, cos, sin, interleaved=False).to(heads.dtype)


def gated_activation(gate_up: Tensor, activation: str) -> Tensor:
    gates, ups = gate_up.chunk(2, -1)
    return gated(gates, ups, activation)


def gated(gates: Tensor, ups: Tensor, activation: str) -> Tensor:
    if gates.is_cpu and gates.dtype == torch.bfloat16:  # fp32 copies would cost a tenth of a layer
        return ACTIVATIONS[activation](gates).mul_(ups)
    return ACTIVATIONS[activation](gates.float()).mul_(ups).to(ups.dtype)


def feed_forward(
    x: Tensor, w1: Tensor, b1: Tensor | None, w2: Tensor, b2: Tensor | None, activation: str
) -> Tensor:
    return F.linear(ACTIVATIONS[activation](F.linear(x, w1, b1)), w2, b2)


def _by_piece(x: Tensor, matrix: Matrix, dtype: torch.dtype) -> list[Tensor]:
    if matrix.is_int8:
        return [product.to(dtype) for product in int8.products(x, matrix)]
    return [F.linear(x.to(dtype), piece) for piece in matrix.pieces()]


def project(x: Tensor, matrix: Matrix, dtype: torch.dtype) -> Tensor:
    if matrix.is_int8 or isinstance(matrix, Stacked):
        parts = _by_piece(x, matrix, dtype)
        return torch.cat(parts, -1) if parts[1:] else parts[0]
    if matrix.scales is None:
        return F.linear(x.to(dtype), matrix.weight, matrix.bias)
    if anchor := matrix.anchor:
        shares = (x.float() * anchor.row).sum(-1, keepdim=True)
        x = x - shares * anchor.row
    codes, scales = quantize_rows(x)
    values = codes.float()
    step = max(2**22 // x.shape[1], 1)  # bounds the fp32 copies
    product = torch.cat([F.linear(values, part.float()) for part in matrix.weight.split(step)], 1)
    product.mul_(scales[:, None]).mul_(matrix.scales)
    if anchor:
        product.addcmul_(shares, anchor.product)
    return (product if matrix.bias is None else product + matrix.bias).to(dtype)


def _masked_attention(q: Tensor, k: Tensor, v: Tensor, last_keys: Tensor) -> Tensor:
    """Each row of `q` sees the keys up to its entry in `last_keys`."""
    places = torch.arange(k.shape[2], device=k.device)
    step = MOST_SCORES // k.shape[2]
    parts = zip(q.split(step, 2), last_keys[:, None].split(step), strict=True)
    pieces = [F.scaled_dot_product_attention(rows, k, v, places <= last) for rows, last in parts]
    return torch.cat(pieces, 2) if pieces[1:] else pieces[0]


@dataclass(frozen=True)
class TorchOps:
    config: Config
    wide_stream: bool = False  # the residual stream is fp32, which halves bf16's error

    def for_rows(self, count: int) -> "TorchOps":
        return self

    def qkv(self, x: Residual, layer: Layer, rotary: Rotary, rows: Rows) -> Tensor:
        config = self.config
        dtype = layer.mlp_gain.dtype
        q_width = self.config.q_width
        h = rms_norm(x.total, layer.attention_gain, config.eps)
        if rows.longest == 1:  # new tokens, for which launches take longer than the arithmetic
            qkv = project(h, layer.qkv, dtype)
        else:  # pad rows need no K and V
            qkv = layer.mlp_gain.new_empty(len(h), q_width + 2 * config.kv_width)
            qkv[:, :q_width] = project(h, layer.qkv.part(0, q_width), dtype)
            for start, _, keys, *_ in rows.spans:
                kv = project(h[start : start + keys], layer.qkv.part(q_width, qkv.shape[1]), dtype)
                qkv[start : start + keys, q_width:] = kv
        self.rotate_keys(qkv, layer.k_gain, rotary, rows)
        return qkv

    def rotate_keys(self, qkv: Tensor, gain: Tensor | None, rotary: Rotary, rows: Rows) -> None:
        for start, _, keys, shared, *_ in rows.spans:
            k = self._split(qkv[start : start + keys])[1]
            k.copy_(rotate(k, gain, rotary, slice(shared, shared + keys), self.config))

    def _split(self, qkv: Tensor) -> tuple[Tensor, ...]:
        config = self.config
        heads = qkv.unflatten(1, (-1, config.head_size))
        return heads.split_with_sizes([config.heads, config.kv_heads, config.kv_heads], 1)

    def attend(self, qkv: Tensor, layer: Layer, rotary: Rotary, rows: Rows) -> Tensor:
        config = self.config
        group = self.config.heads // self.config.kv_heads
        out = qkv.new_zeros(len(qkv), config.kv_heads, group, config.head_size)
        cache = layer.prefix.cache if layer.prefix else None
        for number, (span, (positions, last_keys)) in enumerate(
            zip(rows.spans, rows.span_keys, strict=True)
        ):
            start, count, keys, shared, *_ = span
            own = qkv[start : start + count]
            q = rotate(self._split(own)[0], layer.q_gain, rotary, positions, config)
            kept = own[:keys, config.q_width :]
            if cache is not None:
                cache[number, shared : shared + keys] = kept
                kept = cache[number, : shared + keys]
            elif layer.prefix:
                kept = torch.cat([layer.prefix.keys_and_values[:shared], kept])
            k, v = kept.unflatten(1, (2, config.kv_heads, config.head_size)).unbind(1)
            # The query heads of one KV head go in as more rows, so K and V are not copied.
            q = q.transpose(0, 1).reshape(1, config.kv_heads, group * count, config.head_size)
            k = k[None].transpose(1, 2)
            v = v[None].transpose(1, 2)
            with sdpa_kernel(_NOT_CUDNN) if qkv.is_cuda else nullcontext():
                if count == keys == 1:  # a new token sees every key
                    mixed = F.scaled_dot_product_attention(q, k, v)[0]
                else:
                    mixed = _masked_attention(q, k, v, last_keys.repeat(group))[0]
            out[start : start + count] = mixed.unflatten(1, (group, count)).permute(2, 0, 1, 3)
        return out.flatten(1)

    def gate(self, x: Residual, layer: Layer) -> Tensor:
        h = rms_norm(x.total, layer.mlp_gain, self.config.eps)
        dtype = layer.mlp_gain.dtype
        if isinstance(layer.gate_up, Stacked):
            gates, ups = _by_piece(h, layer.gate_up, dtype)
            return gated(gates, ups, self.config.activation)
        return gated_activation(project(h, layer.gate_up, dtype), self.config.activation)

    def add_product(self, x: Residual, h: Tensor, matrix: Matrix) -> None:
        if self.wide_stream:
            x.total = x.total.float()
        x.total += project(h, matrix, h.dtype)

    def read(self, x: Residual, gain: Tensor | None) -> Tensor:
        total = x.total
        return total if gain is None else rms_norm(total, gain, self.config.eps).to(total.dtype)

    def tap(self, x: Residual, gain: Tensor | None, out: Tensor, last: bool = True) -> None:
        out.copy_(self.read(x, gain))

    def land(self, rows: Tensor, sources: Tensor) -> tuple[Tensor, Tensor]:
        out = rows.index_select(0, sources.flatten()).view(*sources.shape, -1)
        flat = out.flatten(1)
        if flat.is_cpu:  # where the norm takes one value at a time, on one core
            return out, torch.maximum(flat.amax(1), -flat.amin(1))
        return out, torch.linalg.vector_norm(flat, torch.inf, 1)
