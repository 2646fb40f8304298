"""What every kind of checkpoint offers."""

from pathlib import Path
from typing import Any, Protocol

from flux2_te.checkpoint.tensors import Stored
from flux2_te.config.recipes import Recipe
from flux2_te.config.shapes import Config


class Checkpoint(Protocol):
    name: str
    config: Config
    notice: str | None = None  # what users must be told of every result from these weights

    def pipeline(self) -> dict[str, Any]:
        """The index of the diffusers pipeline that it is part of, if any."""
        return {}

    def tokenizer(self, recipe: Recipe) -> tuple[bytes, str]:
        """The model's own tokenizer.json, and a name for it."""

    def beside_tokenizer(self, origin: str, name: str, download: bool = False) -> Path | None:
        """A file that belongs with the tokenizer of that name."""
        path = Path(origin).parent / name
        return path if Path(origin).is_file() and path.is_file() else None

    def tensors(self, last_tap: int) -> dict[str, Stored]: ...


class ServedCheckpoint(Checkpoint):
    """One that a service has described. Its files are there, not here."""

    def __init__(self, name: str, config: Config, notice: str | None) -> None:
        self.name, self.config, self.notice = name, config, notice

    def tokenizer(self, recipe: Recipe) -> tuple[bytes, str]:
        return b"", self.name

    def tensors(self, last_tap: int) -> dict[str, Stored]:
        return {}
