"""The rows that are the same for every prompt, computed once and always in fp32.

They are the template's leading tokens, and a pad row that sees no key, as in left padding. sdpa
gives such a row zeros, so it is the pad embedding through the MLPs alone. Every row attends to the
first token, so that one's rounding would reach them all, and no count of prompts averages it out.
For FP8, a caption and some pad rows follow the prefix, and give the anchors.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from flux2_te.config.shapes import Config
from flux2_te.model.anchors import PAD_POSITIONS, anchored
from flux2_te.model.int8 import rotated
from flux2_te.model.rotary import Rotary
from flux2_te.model.torch_ops import gated_activation, rms_norm, rotate
from flux2_te.model.weights import Layer, Matrix, Prefix


class Known(NamedTuple):
    keys_and_values: Tensor  # [layers, prefix, 2 * KV width]
    peaks: Tensor  # fp32 [layers]: the largest magnitude among the values
    results: Tensor  # [2 + prefix, taps, hidden]: zeros, the blind row, and the prefix's rows
    anchor_rows: Tensor  # from `blank_anchors`; outside FP8, of no layers
    anchor_products: Tensor

    def to(self, device: torch.device | str) -> "Known":
        return Known(*(tensor.to(device) for tensor in self))

    def beside(self, layers: Iterable[Layer], config: Config) -> Iterator[Layer]:
        for index, layer in enumerate(layers):
            if len(self.anchor_rows):
                rows = self.anchor_rows[index]
                products = self.anchor_products[index]
                layer = anchored(layer, rows, products, config)
            yield replace(layer, prefix=Prefix(self.keys_and_values[index], self.peaks[index]))


def _project(x: Tensor, matrix: Matrix) -> Tensor:
    """Returns x @ matrix in fp32, and fills the matrix's anchor from the last rows."""
    if anchor := matrix.anchor:
        usual = F.normalize(x[-len(PAD_POSITIONS) :]).sum(0)
        x = torch.cat([x, anchor.row.copy_(F.normalize(usual, dim=0))[None].float()])
    if matrix.is_int8:
        x = rotated(x)
    step = max(2**22 // x.shape[1], 1)  # bounds the fp32 copies
    parts = (part for whole in matrix.pieces() for part in whole.split(step))
    product = torch.cat([F.linear(x, part.float()) for part in parts], 1)
    if matrix.scales is not None:
        product *= matrix.scales
    if anchor:
        anchor.product.copy_(product[-1])
        product = product[:-1]
    return product if matrix.bias is None else product + matrix.bias


def step(x: Tensor, layer: Layer, rotary: Rotary, config: Config) -> tuple[Tensor, Tensor]:
    """Returns `x` after the layer, and K and V. The first row sees no key, and has neither."""
    count = len(x) - 1
    group = config.heads // config.kv_heads
    qkv = _project(rms_norm(x[1:], layer.attention_gain, config.eps), layer.qkv)
    heads = qkv.unflatten(1, (-1, config.head_size))
    q, k, v = heads.split_with_sizes([config.heads, config.kv_heads, config.kv_heads], 1)
    q = rotate(q, layer.q_gain, rotary, slice(count), config)
    k = rotate(k, layer.k_gain, rotary, slice(count), config)
    scores = torch.einsum("ihgd,jhd->hgij", q.unflatten(1, (-1, group)), k) / config.head_size**0.5
    unseen = x.new_full((count, count), -torch.inf).triu(1)
    if layer.qkv.anchor:
        unseen[:, -len(PAD_POSITIONS) :] = -torch.inf
    mixed = torch.einsum("hgij,jhd->ihgd", (scores + unseen).softmax(-1), v)
    x = x + _project(F.pad(mixed.flatten(1), (0, 0, 1, 0)), layer.attention_out)
    gate_up = _project(rms_norm(x, layer.mlp_gain, config.eps), layer.gate_up)
    x = x + _project(gated_activation(gate_up, config.activation), layer.down)
    return x, torch.cat([k, v], 1).flatten(1)


def computing(
    known: Known,
    vectors: Tensor,
    layers: Iterable[Layer],
    rotaries: Sequence[Rotary],
    final_gain: Tensor | None,
    taps: Sequence[int],
    config: Config,
) -> Iterator[Layer]:
    """Passes the layers on, since they may come only once, and fills `known` ahead of each.

    `vectors` are the pad token's embedding, the prefix's, and then those for the anchors.
    """
    states = [vectors.float()]
    prefix = known.keys_and_values.shape[1]
    for index, layer in enumerate(known.beside(layers, config)):
        x, kept = step(states[-1], layer, rotaries[index], config)
        known.keys_and_values[index] = kept = kept[:prefix]
        known.peaks[index] = F.pad(kept[:, config.kv_width :].flatten(), (0, 1)).abs().max()
        states.append(x)
        yield layer
    if final_gain is not None:
        states[-1] = rms_norm(states[-1], final_gain, config.eps)
    known.results[1:] = torch.stack([states[tap][: 1 + prefix] for tap in taps], 1)
