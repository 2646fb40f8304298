"""Seeded random models with a byte tokenizer: `tiny`, and the real shapes for benchmarks."""

from __future__ import annotations

import math
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from flux2_te.cached_property import cached_property
from flux2_te.checkpoint.base import Checkpoint
from flux2_te.checkpoint.tensor_names import EMBEDDING, needed_shapes
from flux2_te.checkpoint.tensors import Stamp, Stored, Table
from flux2_te.config.recipes import KLEIN, Recipe
from flux2_te.config.shapes import FAMILIES, TRUNKS, Config
from flux2_te.tokenizer.definition import ALPHABET, byte_level_bpe

if TYPE_CHECKING:
    from torch import Tensor

_TINY = Config("qwen3", 64, 160, 28, 4, 2, 32, vocabulary=272, eps=1e-6, theta=1e6)
BUILT_IN = {"tiny": _TINY, "tiny-vl": replace(_TINY, family="qwen3_vl", depth=36, theta=5e6)}
SHAPES = BUILT_IN | {
    name: each for name, each in TRUNKS.items() if FAMILIES[each.family].has_recipes
}
_MOST_DRAWS = 1_048_573  # a prime, so that no two rows of a larger tensor are alike


@dataclass(frozen=True)
class RandomTensor:
    """Values that bf16 holds exactly, the same on every machine. Norm weights are far from 1."""

    name: str
    shape: tuple[int, ...]

    kind = "bfloat16"

    @property
    def size(self) -> int:
        return 2 * math.prod(self.shape)

    def table(self) -> Table:
        return Table.of(self.read())

    @cached_property
    def _draws(self) -> Tensor:
        import torch

        # RandomState's stream is frozen across numpy's releases.
        generator = np.random.RandomState(zlib.crc32(self.name.encode()))
        values = generator.random_sample(min(math.prod(self.shape), _MOST_DRAWS))
        if len(self.shape) == 1:
            values += 0.5
        else:
            values = (values - 0.5) * (12 / (1 if self.name == EMBEDDING else self.shape[1])) ** 0.5
        return torch.from_numpy(values).to(torch.bfloat16)

    def _repeated(self, draws: Tensor) -> Tensor:
        count = math.prod(self.shape)
        return draws.repeat(-(-count // len(draws)))[:count].view(self.shape)

    def read(self) -> Tensor:
        return self._repeated(self._draws)

    def read_into(self, target: Tensor) -> None:
        target.copy_(self._repeated(self._draws.to(target.device)))

    def sample(self) -> bytes:
        return b"random"

    def digest(self) -> str:
        return f"random {self.shape}"

    def files(self) -> dict[Path, Stamp]:
        return {}


def byte_tokenizer(recipe: Recipe = KLEIN) -> bytes:
    ids = {symbol: id for id, symbol in enumerate(ALPHABET)}
    return byte_level_bpe(ids, [], [*recipe.markers, *recipe.family_markers], None)


class RandomCheckpoint(Checkpoint):
    def __init__(self, name: str, config: Config) -> None:
        self.name = name
        self.config = config
        self.notice = f"the model {name} has random weights: its output is no use for images"

    def tokenizer(self, recipe: Recipe) -> tuple[bytes, str]:
        return byte_tokenizer(recipe), "(built in, bytes)"

    def tensors(self, last_tap: int) -> dict[str, Stored]:
        shapes = needed_shapes(self.config, last_tap)
        return {name: RandomTensor(name, shape) for name, shape in shapes.items()}
