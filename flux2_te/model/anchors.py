"""For FP8: a usual input of each matrix, and its product with the weights as they were stored.

    x W = share * (anchor W) + (x - share * anchor) W,    share = x . anchor

Only the second product is in FP8, and its input is never longer than x. Pad rows are nearly
alike, so without this they would all take one and the same rounding error. Attention's output has
no anchor, since no program of its kernel sees a whole row.
"""

from dataclasses import replace

import torch
from torch import Tensor

from flux2_te.config.shapes import Config
from flux2_te.model.fp8 import FP8
from flux2_te.model.weights import Anchor, Layer

# The anchors are the mean of the pad rows at these positions, after a caption. These are Qwen's ids
# for one, which serve where a host keeps the tokenizer. Other words would do as well.
CAPTION_IDS = (32, 6548, 315, 264, 5562, 429, 8473, 3941, 264, 6176, 2070, 304, 279, 6556, 13)
PAD_POSITIONS = (96, 160, 256, 416)


def _widths(config: Config) -> dict[str, tuple[int, int]]:
    return {
        "qkv": (config.hidden, config.q_width + 2 * config.kv_width),
        "gate_up": (config.hidden, 2 * config.mlp_width),
        "down": (config.mlp_width, config.hidden),
    }


def blank_anchors(config: Config, layers: int, device: torch.device | str) -> tuple[Tensor, Tensor]:
    """Returns zeroed anchor rows and products. Each layer has its matrices' side by side."""
    inputs, outputs = map(sum, zip(*_widths(config).values(), strict=True))
    return (
        torch.zeros(layers, inputs, dtype=torch.bfloat16, device=device),
        torch.zeros(layers, outputs, dtype=torch.float32, device=device),
    )


def anchored(layer: Layer, rows: Tensor, products: Tensor, config: Config) -> Layer:
    """Returns the layer with views of its part of `blank_anchors`."""
    widths = _widths(config)
    inputs, outputs = zip(*widths.values(), strict=True)
    anchors = map(Anchor, rows.split_with_sizes(inputs), products.split_with_sizes(outputs))
    changed = {
        field: replace(getattr(layer, field), anchor=anchor)
        for field, anchor in zip(widths, anchors, strict=True)
    }
    return replace(layer, **changed)


def with_blank_anchors(layer: Layer, config: Config) -> Layer:
    """Returns an FP8 layer with zeroed anchors, as the ops take it, and any other unchanged."""
    if layer.qkv.weight.dtype != FP8:
        return layer
    rows, products = blank_anchors(config, 1, layer.mlp_norm.device)
    return anchored(layer, rows[0], products[0], config)
