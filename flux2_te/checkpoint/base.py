"""What every kind of checkpoint offers."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from flux2_te.checkpoint.sources import read_json_object
from flux2_te.checkpoint.tensors import Stored
from flux2_te.config.recipe_choice import Clue
from flux2_te.config.recipes import PRESETS, Recipe
from flux2_te.config.shapes import Config
from flux2_te.errors import Flux2TEError


def public_name(name: str) -> str:
    """A model's name for others to see: a hub id as it is, and only the last part of a path."""
    if Path(name).is_absolute():
        name = Path(name).name
        if name in PRESETS or name.startswith("tiny"):
            name = f"./{name}"
    return name.encode(errors="replace").decode()


class Checkpoint(Protocol):
    name: str
    config: Config
    notice: str | None = None  # what users must be told of every result from these weights

    def clue(self) -> Clue | None:
        """What says which image model these weights belong to, if anything does."""
        return None

    def pipeline_settings(self) -> dict[str, Any] | None:
        """The index of the diffusers pipeline that it is part of, if any."""
        return None

    def own_tokenizer(self, recipe: Recipe) -> tuple[bytes, str] | None:
        """The tokenizer.json that comes with the weights, and a name for it."""
        return None

    def tokenizer(self, recipe: Recipe) -> tuple[bytes, str]:
        """That, or one that can stand in for it."""
        found = self.own_tokenizer(recipe)
        if found:
            return found
        raise Flux2TEError(f"{self.name} has no tokenizer.json; pass one with --tokenizer")

    def tokenizer_settings(self, origin: str, unusual: bool) -> dict[str, Any]:
        """The config of the tokenizer of that name, with what transformers reads beside it."""
        path = self.beside_tokenizer(origin, "tokenizer_config.json", unusual)
        if path is None:
            return {}
        settings = read_json_object(path)
        template = self._if_in_reach(origin, "chat_template.jinja")
        if template:
            settings["chat_template"] = template.read_text("utf-8", "replace")
        if "added_tokens_decoder" in settings:  # which replaced the two files below
            return settings
        special = self._if_in_reach(origin, "special_tokens_map.json")
        if special:
            settings |= read_json_object(special)
        added = self._if_in_reach(origin, "added_tokens.json")
        if added:
            settings["added_tokens_decoder"] = list(read_json_object(added))
        return settings

    def _if_in_reach(self, origin: str, name: str) -> Path | None:
        """Finds a file that is only checked, so that a cached model needs no network for it."""
        with suppress(Flux2TEError):
            return self.beside_tokenizer(origin, name, unusual=True)
        return None

    def beside_tokenizer(self, origin: str, name: str, unusual: bool = False) -> Path | None:
        """A file that belongs with the tokenizer of that name. See `Source.find_unusual`."""
        path = Path(origin).parent / name
        return path if Path(origin).is_file() and path.is_file() else None

    def tensors(self, last_tap: int) -> dict[str, Stored]: ...

    def others(self, is_wanted: Callable[[str], bool]) -> dict[str, Stored]:
        """Unchecked tensors outside the trunk, such as the output head, by their stored names."""
        return {}

    def head(self) -> Stored | None:
        """The checked output head, if one is stored."""
        return None

    def outside_trunk(self, ending: str, shape: tuple[int, ...]) -> Stored | None:
        """The checked tensor whose name has this ending, such as one of a vision tower's."""
        return None

    def settings(self, name: str) -> dict[str, Any]:
        """A JSON file that transformers keeps beside the weights, or nothing if there is none."""
        return {}


class ServedCheckpoint(Checkpoint):
    """A checkpoint that a service has described. Its files are on that machine."""

    def __init__(self, name: str, config: Config, notice: str | None) -> None:
        self.name = name
        self.config = config
        self.notice = notice

    def tokenizer(self, recipe: Recipe) -> tuple[bytes, str]:
        return b"", self.name

    def tensors(self, last_tap: int) -> dict[str, Stored]:
        return {}
