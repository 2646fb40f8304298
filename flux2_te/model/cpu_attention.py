"""Attention for a CPU with quick matmuls, in as few passes over the rows as torch allows.

Beside such quick matmuls each pass counts. So Q is never copied or widened, and rounds as it does
in transformers; K is rotated in fp32. What all layers share is worked out once.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from flux2_te.config.shapes import Config
from flux2_te.model.rotary import Rotary
from flux2_te.model.rows import Rows
from flux2_te.model.torch_ops import inverse_rms
from flux2_te.model.weights import Layer

_STEP = 32  # counts of keys are rounded to it, since oneDNN compiles anew for each size


class Turns(NamedTuple):
    cos: Tensor  # [rows, 1, head size], the same in both halves
    sin: Tensor  # [rows, 1, head size / 2]

    @classmethod
    def at(cls, positions: Tensor, rotary: Rotary, dtype: torch.dtype) -> "Turns":
        cos, sin = (table[positions, None].to(dtype) for table in rotary)
        return cls(cos.repeat(1, 1, 2), sin)


class SpanKeys(NamedTuple):
    """What one span's attention needs. It does not depend on the other prompts."""

    rows: slice
    key_rows: slice  # its keys, and some masked rows after them
    shared: int
    turns: Turns  # of the key rows
    mask: Tensor  # [rows, shared + key rows], to be added


class Geometry(NamedTuple):
    turns: Turns  # of every row
    span_keys: list[SpanKeys]

    @classmethod
    def of(cls, rows: Rows, count: int, rotary: Rotary, dtype: torch.dtype) -> "Geometry":
        ends = [*(span.start for span in rows.spans[1:]), count]
        positions = []
        span_keys = []
        for span, end, (own, last) in zip(rows.spans, ends, rows.span_keys, strict=True):
            start = span.start
            shared = span.shared
            unused = (0, end - span.start - span.rows)
            keys = min(span.keys + -(shared + span.keys) % _STEP, span.rows)
            unseen = torch.arange(shared + keys, device="cpu") > F.pad(last, unused)[:, None]
            mask = torch.where(unseen, -torch.inf, 0).to(dtype)
            turns = Turns.at(own[:keys], rotary, torch.float32)
            key_rows = slice(start, start + keys)
            span_keys.append(SpanKeys(slice(start, end), key_rows, shared, turns, mask))
            positions.append(F.pad(own, unused))
        return cls(Turns.at(torch.cat(positions), rotary, dtype), span_keys)


class Raw(NamedTuple):
    """Q, K and V before their norms and rotary."""

    q: Tensor
    keys_and_values: list[list[Tensor]]  # of each span's key rows
    geometry: Geometry


def _rotated(rows: Tensor, norm_weight: Tensor | None, turns: Turns, config: Config) -> Tensor:
    """[rows, heads, head size] under the norm and rotary. `rows` is overwritten."""
    heads = rows.unflatten(1, (-1, config.head_size)).to(turns.cos.dtype)
    if norm_weight is not None:
        heads.mul_(inverse_rms(heads, config.eps).to(heads.dtype)).mul_(norm_weight.to(heads.dtype))
    a, b = heads.chunk(2, -1)
    turned = heads * turns.cos
    first, second = turned.chunk(2, -1)
    first.addcmul_(b, turns.sin, value=-1)
    second.addcmul_(a, turns.sin)
    return turned.to(rows.dtype)


def attention(raw: Raw, layer: Layer, config: Config) -> Tensor:
    q = _rotated(raw.q, layer.q_norm, raw.geometry.turns, config)
    mixed = []
    for span, (k, v) in zip(raw.geometry.span_keys, raw.keys_and_values, strict=True):
        k = _rotated(k, layer.k_norm, span.turns, config).flatten(1)
        if layer.past:
            before = layer.past.keys_and_values[: span.shared].chunk(2, 1)
            k, v = map(torch.cat, zip(before, (k, v), strict=True))
        k, v = (t.view(1, len(t), -1, config.head_size).transpose(1, 2) for t in (k, v))
        own = q[None, span.rows].transpose(1, 2)
        result = F.scaled_dot_product_attention(own, k, v, span.mask, enable_gqa=True)
        mixed.append(result[0].transpose(0, 1).flatten(1))
    return torch.cat(mixed) if mixed[1:] else mixed[0]
