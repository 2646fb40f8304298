"""The one vector of every pad row that sees no key, as in left padding.

sdpa gives such a row zeros, so it is the pad embedding through the MLPs alone.
It fills most of every result and is computed once, so its arithmetic is always fp32.
"""

from collections.abc import Iterable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from flux2_te.config.shapes import Config
from flux2_te.model.torch_ops import gated_activation, rms_norm
from flux2_te.model.weights import Layer, Matrix


def _project(x: Tensor, matrix: Matrix) -> Tensor:
    parts = matrix.weight.split(max(2**22 // len(x), 1))  # bounds the fp32 copies
    product = torch.cat([F.linear(x, part.float()) for part in parts])
    if matrix.scales is not None:
        product *= matrix.scales
    return product if matrix.bias is None else product + matrix.bias


class BlindRow:
    def __init__(self, embedding: Tensor, config: Config) -> None:
        self._states, self._eps = [embedding.float()], config.eps
        self._activation = config.activation

    def beside(self, layers: Iterable[Layer]) -> Iterator[Layer]:
        """Passes the layers on, and takes its own step through each: they may come only once."""
        for layer in layers:
            x = self._states[-1]
            if layer.attention_out.bias is not None:
                x = x + layer.attention_out.bias
            gate_up = _project(rms_norm(x, layer.mlp_gain, self._eps), layer.gate_up)
            h = gated_activation(gate_up, self._activation)
            self._states.append(x + _project(h, layer.down))
            yield layer

    def tapped(self, taps: Sequence[int], final_gain: Tensor | None) -> Tensor:
        *states, last = self._states
        states.append(last if final_gain is None else rms_norm(last, final_gain, self._eps))
        return torch.stack([states[tap] for tap in taps])
