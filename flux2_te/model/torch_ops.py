"""The ops in plain torch: the path for every device without Triton, and the kernels' oracle.

Norms, rotary and the activation compute in fp32 and round once, as the kernels do. Only bf16's
activation on a CPU rounds twice, as in transformers.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from flux2_te.config.shapes import Config
from flux2_te.model import cpu_matmul, int8
from flux2_te.model.forward import Residual
from flux2_te.model.fp8 import quantize_rows
from flux2_te.model.rotary import Rotary
from flux2_te.model.rows import Rows
from flux2_te.model.weights import Layer, Matrix

MOST_SCORES = 2**23  # of one head at a time, so that memory is linear in the length
VALUES_AT_ONCE = 2**22  # of a matrix that is widened to fp32
_MOST_METAL_VECTOR_ROWS = 8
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


def rms_norm(x: Tensor, norm_weight: Tensor, eps: float) -> Tensor:
    """Returns the RMSNorm of `x` in fp32, whatever type `x` has."""
    if x.is_cpu:  # where torch's own makes three temporaries
        x = x.float()
        return (x * inverse_rms(x, eps)).mul_(norm_weight.float())
    return F.rms_norm(x.float(), norm_weight.shape, norm_weight.float(), eps)


def rotary_embedding(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    half = x.shape[-1] // 2
    pairing, axis = ((half, 2), -1) if interleaved else ((2, half), -2)
    a, b = x.float().unflatten(-1, pairing).unbind(axis)
    cos = cos.float()
    sin = sin.float()
    turned = (a * cos).addcmul_(b, sin, value=-1), (b * cos).addcmul_(a, sin)
    return torch.stack(turned, axis).flatten(-2).to(x.dtype)


def rotate(
    heads: Tensor,
    norm_weight: Tensor | None,
    rotary: Rotary,
    positions: Tensor | slice,
    config: Config,
) -> Tensor:
    """Per-head norm and rotary of `heads` [rows, heads, head size]."""
    normed = heads if norm_weight is None else rms_norm(heads, norm_weight, config.eps)
    cos = rotary.cos[positions, None]
    sin = rotary.sin[positions, None]
    return rotary_embedding(normed, cos, sin, interleaved=False).to(heads.dtype)


def gated_activation(gate_up: Tensor, activation: str) -> Tensor:
    gates, ups = gate_up.chunk(2, -1)
    return gated(gates, ups, activation)


def gates_and_ups(products: list[Tensor], axis: int) -> Sequence[Tensor]:
    """Takes the products of a gate-and-up matrix, which may be merged or in two pieces."""
    return products[0].chunk(2, axis) if len(products) == 1 else products


def gated(gates: Tensor, ups: Tensor, activation: str) -> Tensor:
    if gates.is_cpu and gates.dtype == torch.bfloat16:  # fp32 copies would cost a tenth of a layer
        return ACTIVATIONS[activation](gates).mul_(ups)
    return ACTIVATIONS[activation](gates.float()).mul_(ups).to(ups.dtype)


def feed_forward(
    x: Tensor, w1: Tensor, b1: Tensor | None, w2: Tensor, b2: Tensor | None, activation: str
) -> Tensor:
    return F.linear(ACTIVATIONS[activation](F.linear(x, w1, b1)), w2, b2)


def _emulated_fp8_product(x: Tensor, matrix: Matrix, weight_scales: Tensor) -> Tensor:
    anchor = matrix.anchor
    if anchor:
        shares = (x.float() * anchor.row).sum(-1, keepdim=True)
        x = x - shares * anchor.row
    codes, scales = quantize_rows(x)
    values = codes.float()
    step = max(VALUES_AT_ONCE // x.shape[1], 1)
    product = torch.cat([F.linear(values, part.float()) for part in matrix.weight.split(step)], 1)
    product.mul_(scales[:, None]).mul_(weight_scales)
    if anchor:
        product.addcmul_(shares, anchor.product)
    if matrix.bias is not None:
        product += matrix.bias
    return product


def _with_bias(product: Tensor, bias: Tensor | None) -> Tensor:
    return product if bias is None else product.add_(bias)


def _joined(parts: list[Tensor], axis: int) -> Tensor:
    """Concatenates the parts. One part is not copied."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def _attention_by_matmuls(q: Tensor, k: Tensor, v: Tensor, sees: Tensor | None) -> Tensor:
    scores = q.float() @ k.float().mT * q.shape[-1] ** -0.5
    if sees is not None:
        scores = scores.masked_fill(~sees, -torch.inf)
    return (scores.softmax(-1) @ v.float()).to(q.dtype)


def _attention(q: Tensor, k: Tensor, v: Tensor, sees: Tensor | None = None) -> Tensor:
    # For so few rows torch has Metal kernels of its own. In 2.8 they misread views, and until 2.11
    # they overran a buffer from 1,024 keys on.
    if q.is_mps and q.shape[2] <= _MOST_METAL_VECTOR_ROWS:
        return _attention_by_matmuls(q, k, v, sees)
    return F.scaled_dot_product_attention(q, k, v, sees)


def _masked_attention(q: Tensor, k: Tensor, v: Tensor, last_keys: Tensor) -> Tensor:
    """Each row of `q` sees the keys up to its entry in `last_keys`."""
    places = torch.arange(k.shape[2], device=k.device)
    step = MOST_SCORES // k.shape[2]
    parts = zip(q.split(step, 2), last_keys[:, None].split(step), strict=True)
    return _joined([_attention(rows, k, v, places <= last) for rows, last in parts], 2)


@dataclass(frozen=True)
class TorchOps:
    config: Config
    wide_stream: bool = False  # the residual stream is fp32, which halves bf16's error

    # cuDNN's attention, which torch prefers on new cards, compiles a kernel for each count of keys.
    cuda_attention: ClassVar = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

    def for_rows(self, count: int) -> "TorchOps":
        return self

    def products(self, x: Tensor, matrix: Matrix, dtype: torch.dtype) -> list[Tensor]:
        """Returns x @ weight.T + bias for each of the matrix's pieces. All matmuls come here."""
        if matrix.is_int8:
            return [product.to(dtype) for product in int8.products(x, matrix)]
        if matrix.scales is not None:
            return [_emulated_fp8_product(x, matrix, matrix.scales).to(dtype)]
        x = x.to(dtype)
        if not x.is_cpu:
            return [F.linear(x, matrix.weight, matrix.bias)]
        return [_with_bias(self.linear(x, piece.weight), piece.bias) for piece in matrix.split()]

    def linear(self, x: Tensor, weight: Tensor) -> Tensor:
        """Returns x @ weight.T on a CPU, where the weight may have another type."""
        return cpu_matmul.linear(x, weight)

    def project(self, x: Tensor, matrix: Matrix, dtype: torch.dtype) -> Tensor:
        return _joined(self.products(x, matrix, dtype), -1)

    def project_qkv(self, h: Tensor, layer: Layer, rows: Rows) -> Tensor:
        """Returns Q, K and V side by side. Pad rows need no K and V, and may get none."""
        dtype = layer.mlp_norm.dtype
        if rows.longest == 1:  # new tokens, for which launches take longer than the arithmetic
            return self.project(h, layer.qkv, dtype)
        q_width = self.config.q_width
        width = q_width + 2 * self.config.kv_width
        qkv = layer.mlp_norm.new_empty(len(h), width)
        qkv[:, :q_width] = self.project(h, layer.qkv.part(0, q_width), dtype)
        kv_matrix = layer.qkv.part(q_width, width)
        for span in rows.spans:
            key_rows = slice(span.start, span.start + span.keys)
            qkv[key_rows, q_width:] = self.project(h[key_rows], kv_matrix, dtype)
        return qkv

    def qkv(self, x: Residual, layer: Layer, rotary: Rotary, rows: Rows) -> Tensor:
        h = rms_norm(x.total, layer.attention_norm, self.config.eps)
        qkv = self.project_qkv(h, layer, rows)
        self.rotate_keys(qkv, layer.k_norm, rotary, rows)
        return qkv

    def rotate_keys(
        self, qkv: Tensor, norm_weight: Tensor | None, rotary: Rotary, rows: Rows
    ) -> None:
        for start, _, keys, shared, *_ in rows.spans:
            k = self._split(qkv[start : start + keys])[1]
            k.copy_(rotate(k, norm_weight, rotary, slice(shared, shared + keys), self.config))

    def _split(self, qkv: Tensor) -> tuple[Tensor, ...]:
        config = self.config
        heads = qkv.unflatten(1, (-1, config.head_size))
        return heads.split_with_sizes([config.heads, config.kv_heads, config.kv_heads], 1)

    def attend(self, qkv: Tensor, layer: Layer, rotary: Rotary, rows: Rows) -> Tensor:
        config = self.config
        group = self.config.heads // self.config.kv_heads
        out = qkv.new_zeros(len(qkv), config.kv_heads, group, config.head_size)
        cache = layer.kv_cache
        for span, (positions, last_keys) in zip(rows.spans, rows.span_keys, strict=True):
            start, count, keys, shared, *_ = span
            own = qkv[start : start + count]
            q = rotate(self._split(own)[0], layer.q_norm, rotary, positions, config)
            kept = own[:keys, config.q_width :]
            if cache is not None:
                end = span.cache_start + shared + keys
                cache[end - keys : end] = kept
                kept = cache[span.cache_start + span.common : end]
                if span.common:
                    kept = torch.cat([cache[: span.common], kept])
            elif layer.past:
                kept = torch.cat([layer.past.keys_and_values[:shared], kept])
            k, v = kept.unflatten(1, (2, config.kv_heads, config.head_size)).unbind(1)
            # The query heads of one KV head go in as more rows, so K and V are not copied.
            q = q.transpose(0, 1).reshape(1, config.kv_heads, group * count, config.head_size)
            k = k[None].transpose(1, 2)
            v = v[None].transpose(1, 2)
            with sdpa_kernel(self.cuda_attention) if qkv.is_cuda else nullcontext():
                if count == keys == 1:  # a new token sees every key
                    mixed = _attention(q, k, v)[0]
                else:
                    mixed = _masked_attention(q, k, v, last_keys.repeat(group))[0]
            out[start : start + count] = mixed.unflatten(1, (group, count)).permute(2, 0, 1, 3)
        return out.flatten(1)

    def gate(self, x: Residual, layer: Layer) -> Tensor:
        h = rms_norm(x.total, layer.mlp_norm, self.config.eps)
        products = self.products(h, layer.gate_up, layer.mlp_norm.dtype)
        gates, ups = gates_and_ups(products, axis=-1)
        return gated(gates, ups, self.config.activation)

    def add_product(self, x: Residual, h: Tensor, matrix: Matrix) -> None:
        if self.wide_stream:
            x.total = x.total.float()
        x.total += self.project(h, matrix, h.dtype)

    def settled(self, x: Residual) -> Tensor:
        return x.total

    def read(self, x: Residual, norm_weight: Tensor | None) -> Tensor:
        total = x.total
        return (
            total
            if norm_weight is None
            else rms_norm(total, norm_weight, self.config.eps).to(total.dtype)
        )

    def tap(self, x: Residual, norm_weight: Tensor | None, out: Tensor, last: bool = True) -> None:
        out.copy_(self.read(x, norm_weight))

    def gather_rows(self, rows: Tensor, sources: Tensor) -> tuple[Tensor, Tensor]:
        out = rows.index_select(0, sources.flatten()).view(*sources.shape, -1)
        flat = out.flatten(1)
        if flat.is_cpu:  # where the norm takes one value at a time, on one core
            return out, torch.maximum(flat.amax(1), -flat.amin(1))
        return out, torch.linalg.vector_norm(flat, torch.inf, 1)
