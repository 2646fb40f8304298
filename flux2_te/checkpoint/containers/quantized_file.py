"""A file that `flux2-te quantize` wrote. It means what its source meant, wherever it lies."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flux2_te.checkpoint.containers.safetensors_file import SafetensorsFile, read_shards
from flux2_te.checkpoint.inferred import infer_config
from flux2_te.checkpoint.provenance import is_ours, read_provenance
from flux2_te.checkpoint.tensors import FileTensor
from flux2_te.config.recipe_choice import Clue
from flux2_te.config.recipes import Recipe
from flux2_te.config.shapes import Config


class QuantizedFile(SafetensorsFile):
    def __init__(
        self, path: Path, tensors: dict[str, FileTensor], metadata: Mapping[str, str]
    ) -> None:
        self._source = read_provenance(metadata, str(path))
        super().__init__(path, tensors, metadata)

    def _find_config(self) -> Config:
        """Takes nothing from beside the file. An adapter there may be merged into it already."""
        return infer_config(self.name, self._all, self._set.prefix, self._set.length, is_usual=True)

    def clue(self) -> Clue | None:
        name = self._source.image_model
        if name:
            return Clue(str(name), f"{self.name} was made from the encoder of {name}")
        return super().clue()

    def pipeline_settings(self) -> dict[str, Any] | None:
        kept = self._source.pipeline
        return super().pipeline_settings() if kept is None else kept

    def own_tokenizer(self, recipe: Recipe) -> tuple[bytes, str] | None:
        if self._source.tokenizer_settings is None:
            return super().own_tokenizer(recipe)
        if self._source.tokenizer is None:
            return self._tokenizer_inside()
        return self._source.tokenizer.encode(), f"kept in {self._path.name}"

    def tokenizer_settings(self, origin: str, unusual: bool) -> dict[str, Any]:
        if Path(origin).is_file():
            return super().tokenizer_settings(origin, unusual)
        return self._source.tokenizer_settings or {}

    def settings(self, name: str) -> dict[str, Any]:
        return self._source.config if name == "config.json" else {}


def open_safetensors(path: Path) -> SafetensorsFile:
    tensors, metadata = read_shards(path)
    kind = QuantizedFile if is_ours(metadata) else SafetensorsFile
    return kind(path, tensors, metadata)
