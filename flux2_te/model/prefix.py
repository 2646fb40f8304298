"""The prefix cache: the rows that many prompts share, computed once and always in fp32.

They are the prompts' leading tokens, and the blind row. That is a pad row that sees no key, as in
left padding. sdpa gives such a row zeros, so it is the pad embedding through the MLPs alone. Every
row attends to the first token, so that one's rounding would reach them all, and no count of prompts
averages it out. For FP8, a caption and some pad rows follow the prefix, and give the anchors.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from flux2_te.config.shapes import Config
from flux2_te.model.anchors import anchored, blank_anchors
from flux2_te.model.exact_ops import ExactOps
from flux2_te.model.forward import Residual, run_layer
from flux2_te.model.rotary import Rotary
from flux2_te.model.rows import CONSTANT_ROWS, Rows
from flux2_te.model.weights import KVCache, Layer, Prefix


class PrefixCache(NamedTuple):
    keys_and_values: Tensor  # [layers, tokens, 2 * KV width]
    peaks: Tensor  # fp32 [layers]: the largest magnitude among the values
    states: Tensor  # [2 + tokens, taps, hidden]: zeros, the blind row, and the tokens' rows
    anchor_rows: Tensor  # from `blank_anchors`; outside FP8, of no layers
    anchor_products: Tensor

    @classmethod
    def blank(
        cls,
        config: Config,
        tokens: int,
        taps: Sequence[int],
        has_anchors: bool,
        kv_dtype: torch.dtype,
        states_dtype: torch.dtype,
        device: torch.device,
    ) -> "PrefixCache":
        depth = max(taps)
        zeros = partial(torch.zeros, device=device)
        return cls(
            zeros(depth, tokens, 2 * config.kv_width, dtype=kv_dtype),
            zeros(depth, dtype=torch.float32),
            zeros(CONSTANT_ROWS + tokens, len(taps), config.hidden, dtype=states_dtype),
            *blank_anchors(config, depth if has_anchors else 0, device),
        )

    @property
    def has_anchors(self) -> bool:
        return len(self.anchor_rows) > 0

    def attach(self, layers: Iterable[Layer], config: Config) -> Iterator[Layer]:
        """Yields the layers as the ops take them: with their part of the cache, and anchors."""
        for index, layer in enumerate(layers):
            if self.has_anchors:
                rows = self.anchor_rows[index]
                products = self.anchor_products[index]
                layer = anchored(layer, rows, products, config)
            yield replace(layer, past=Prefix(self.keys_and_values[index], self.peaks[index]))

    def fill(
        self,
        embedded: Tensor,
        layers: Iterable[Layer],
        rotaries: Sequence[Rotary],
        rows: Rows,
        final_norm: Tensor | None,
        taps: Sequence[int],
        config: Config,
    ) -> Iterator[Layer]:
        """Yields what `attach` does, and fills each layer's part of the cache just before.

        So a streamed layer is copied once, for both the cache and the first batch. `embedded` has
        the pad token, the prefix, and then any rows for the anchors.
        """
        ops = ExactOps(config)
        tokens = self.keys_and_values.shape[1]
        x = Residual(embedded.to(torch.float32, copy=True))
        kv_cache = KVCache(x.total.new_empty(len(embedded) - 1, 2 * config.kv_width))

        def tap(depth: int) -> None:
            norm_weight = final_norm if depth == max(taps) else None
            for slot, wanted in enumerate(taps):
                if wanted == depth:
                    self.states[1:, slot] = ops.read(x, norm_weight)[: 1 + tokens]

        tap(0)
        for index, layer in enumerate(self.attach(layers, config)):
            run_layer(ops, x, replace(layer, past=kv_cache), rotaries[index], rows)
            keys_and_values = kv_cache.keys_and_values[:tokens]
            self.keys_and_values[index] = keys_and_values
            self.peaks[index] = keys_and_values[:, config.kv_width :].abs().max()
            tap(index + 1)
            yield layer
