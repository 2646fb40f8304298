"""What a .safetensors and a .gguf file share, when one is given by its path."""

import re
from abc import abstractmethod
from collections.abc import Collection
from pathlib import Path
from typing import Any

from flux2_te.checkpoint.base import Checkpoint
from flux2_te.checkpoint.clues import clue_around, clue_inside, pipeline_index, pipeline_root
from flux2_te.checkpoint.hub import Hub, cached_copy
from flux2_te.checkpoint.sources import Folder
from flux2_te.config.recipe_choice import Clue
from flux2_te.config.recipes import PRESETS, Recipe
from flux2_te.errors import Flux2TEError
from flux2_te.tokenizer.files import TOKENIZER_FILES, read_tokenizer

# Its name, size and SHA-256. klein, Z-Image and Qwen3 itself all have this one.
_QWEN3_TOKENIZER = (
    "tokenizer.json",
    11_422_654,
    "aeb13307a71acd8fe81861d94ad54ab689df773318809eed3cbe794b4492dae4",
)


def with_siblings(path: Path) -> list[Path]:
    """The shards of `name-00001-of-00004.ext` that are there. A later one may not be needed."""
    found = re.fullmatch(r"(.*)-\d{5}-of-(\d{5})(\.\w+)", path.name)
    if not found:
        return [path]
    stem, count, suffix = found.groups()
    shards = (path.with_name(f"{stem}-{n:05}-of-{count}{suffix}") for n in range(1, int(count) + 1))
    return [shard for shard in shards if shard.exists()]


class LoneFile(Checkpoint):
    def __init__(self, path: Path, tensor_names: Collection[str]) -> None:
        self.name = str(path)
        self._path = path
        self._tensor_names = tensor_names

    def clue(self) -> Clue | None:
        inside = clue_inside(self._tensor_names, self._path)
        target = self._path.resolve()
        return inside or clue_around(self._path.parent) or clue_around(target.parent)

    def pipeline_settings(self) -> dict[str, Any] | None:
        return pipeline_index(Folder(pipeline_root(self._path.parent)))

    @abstractmethod
    def _tokenizer_inside(self) -> tuple[bytes, str] | None: ...

    def own_tokenizer(self, recipe: Recipe) -> tuple[bytes, str] | None:
        """Returns the tokenizer beside the file if it fits, and otherwise the one inside."""
        folder = Folder(self._path.parent)
        beside = folder.find(*TOKENIZER_FILES, "../tokenizer/tokenizer.json")
        if beside:
            data, origin = read_tokenizer(beside)
            if all(marker.encode() in data for marker in recipe.markers):
                return data, origin
        return self._tokenizer_inside()

    def tokenizer(self, recipe: Recipe) -> tuple[bytes, str]:
        return self.own_tokenizer(recipe) or self._tokenizer_from_hub(recipe)

    def _tokenizer_from_hub(self, recipe: Recipe) -> tuple[bytes, str]:
        repository = PRESETS[recipe.tokenizer_from]
        name = TOKENIZER_FILES[0]
        hub = Hub(repository, f"get {name} of {repository}, and pass it with --tokenizer")
        try:
            found = hub.find(name)
        except Flux2TEError:
            if recipe.tokenizer_from != "klein-4b" or not (copy := cached_copy(*_QWEN3_TOKENIZER)):
                raise
            # Not by its path, since the settings beside it are another model's.
            return copy.read_bytes(), "from the hub's cache"
        if found is None:
            raise Flux2TEError(f"{self._path} has no tokenizer; pass one with --tokenizer")
        if recipe.has_two_sides:
            hub.find("tokenizer/tokenizer_config.json")  # it says which side
        return read_tokenizer(found)
