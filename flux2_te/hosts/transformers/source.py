"""A loaded model's weights and settings, as the engine reads them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from flux2_te.checkpoint.base import Checkpoint
from flux2_te.checkpoint.config_json import unscaled_positions
from flux2_te.checkpoint.tensors import Stored
from flux2_te.checkpoint.whole_model import WholeModel
from flux2_te.config.recipes import Recipe
from flux2_te.config.shapes import Config
from flux2_te.errors import Flux2TEError


@dataclass
class Source(Checkpoint):
    name: str
    config: Config
    config_json: dict[str, Any]
    check_files: Callable[[], None]  # raises if one has been rewritten
    # By their names in the text model, with the rotary's buffers.
    stored: dict[str, Stored] = field(default_factory=dict)
    stored_head: Stored | None = None
    # transformers has no head and no generation config for one weight file, so these stand in.
    whole_file: Callable[[], WholeModel] | None = None
    stops: Callable[[], list[int]] | None = None

    @property
    def most_positions(self) -> int | None:
        return unscaled_positions(self.config_json)

    def tokenizer(self, recipe: Recipe) -> tuple[bytes, str]:
        raise Flux2TEError(f"the program that loaded {self.name} has its tokenizer")

    def tensors(self, last_tap: int) -> dict[str, Stored]:
        return {k: v for k, v in self.stored.items() if not k.startswith("rotary_emb.")}

    def head(self) -> Stored | None:
        return self.stored_head

    def settings(self, name: str) -> dict[str, Any]:
        return self.config_json
