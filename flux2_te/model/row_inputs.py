"""What a host has computed for a prompt's rows, as it does where the prompt holds an image."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from flux2_te.model.rotary import Rotary


class DeepStack(NamedTuple):
    """What Qwen3-VL adds to the residual stream after each of its first layers."""

    additions: tuple[Tensor, ...] = ()  # each [rows, hidden], with zeros outside the images
    follows_taps: bool = False  # a layer's hidden state is taken before its addition


class RowInputs(NamedTuple):
    """Each tensor has one line for each row. The engine makes whatever is left out."""

    embeddings: Tensor | None = None  # in place of the embedding table's rows
    rotary: Rotary | None = None  # in place of the table for positions 0, 1, 2 and so on
    deepstack: DeepStack = DeepStack()

    def take(self, rows: slice | Tensor) -> "RowInputs":
        """Returns the inputs of some of the rows."""
        embeddings = None if self.embeddings is None else self.embeddings[rows]
        rotary = None if self.rotary is None else self.rotary.take(rows)
        additions = tuple(addition[rows] for addition in self.deepstack.additions)
        return RowInputs(embeddings, rotary, self.deepstack._replace(additions=additions))

    def to(self, device: torch.device) -> "RowInputs":
        embeddings = None if self.embeddings is None else self.embeddings.to(device)
        rotary = None if self.rotary is None else self.rotary.to(device)
        additions = tuple(addition.to(device) for addition in self.deepstack.additions)
        return RowInputs(embeddings, rotary, self.deepstack._replace(additions=additions))

    def tensors(self) -> list[Tensor]:
        given = (self.embeddings, *(self.rotary or ()), *self.deepstack.additions)
        return [tensor for tensor in given if tensor is not None]


def spread_additions(additions: Sequence[Tensor], is_image: Tensor, like: Tensor) -> list[Tensor]:
    """Hosts give DeepStack's additions for the image rows alone. This gives them `like`'s shape."""
    spread = []
    for addition in additions:
        rows = torch.zeros_like(like)
        rows[is_image.to(like.device)] = addition.to(like)
        spread.append(rows)
    return spread
