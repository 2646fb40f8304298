"""A safetensors file given by its path, as ComfyUI keeps them, or the first of several shards."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from flux2_te.checkpoint.config_json import parse_config, text_section
from flux2_te.checkpoint.containers.folder import adapted, quantization_beside, refuse_adapted_head
from flux2_te.checkpoint.containers.lone_file import LoneFile, with_siblings
from flux2_te.checkpoint.containers.safetensors_header import read_shard_and_metadata
from flux2_te.checkpoint.inferred import infer_config
from flux2_te.checkpoint.sources import Folder, read_json_object
from flux2_te.checkpoint.tensor_names import EMBEDDING, FINAL_NORM, needed_shapes
from flux2_te.checkpoint.tensor_set import TensorSet
from flux2_te.checkpoint.tensors import FileTensor, Stored
from flux2_te.config.recipe_choice import Clue
from flux2_te.config.recipes import Recipe
from flux2_te.config.shapes import Config
from flux2_te.tokenizer.files import from_tekken

IMAGE_MODEL = "image_model"  # in the header of a file that we quantised from a known pipeline's


class SafetensorsFile(LoneFile):
    def __init__(self, path: Path) -> None:
        self._all: dict[str, FileTensor] = {}
        metadata: dict[str, str] = {}
        for shard in with_siblings(path):
            tensors, more = read_shard_and_metadata(shard)
            self._all |= tensors
            metadata |= more
        super().__init__(path, self._all)
        self._set = TensorSet(self.name, self._all, self._all.__getitem__, metadata)
        self._image_model = (
            metadata.get(IMAGE_MODEL) if "flux2-te" in str(metadata.get("producer")) else None
        )
        beside = self._config_beside()
        self.config = beside or infer_config(
            self.name, self._all, self._set.prefix, self._set.length
        )
        self.folder = path.parent if beside else None  # where that is the model's own

    def _config_beside(self) -> Config | None:
        """Returns the config.json beside the file if its sizes fit, since models share folders."""
        path = self._path.with_name("config.json")
        if not path.is_file():
            return None
        raw = read_json_object(path)
        sizes = [text_section(raw).get(key) for key in ("vocab_size", "hidden_size")]
        ours = [self._set.length(EMBEDDING), self._set.length("layers.0.input_layernorm.weight")]
        if sizes != ours:
            return None
        config, self._set.quantization = (
            parse_config(raw, str(path)),
            quantization_beside(path, raw),
        )
        return config

    def clue(self) -> Clue | None:
        if name := self._image_model:
            return Clue(str(name), f"{self.name} was made from the encoder of {name}")
        return super().clue()

    def tokenizer(self, recipe: Recipe) -> tuple[bytes, str]:
        tekken = self._all.get("tekken_model")
        inside = (lambda: from_tekken(tekken.raw(), self.name)) if tekken else None
        return self._tokenizer(recipe, inside)

    def tensors(self, last_tap: int) -> dict[str, Stored]:
        weights = self._set.weights(needed_shapes(self.config, last_tap, self._set.has(FINAL_NORM)))
        return adapted(weights, Folder(self.folder)) if self.folder else weights

    def others(self, is_wanted: Callable[[str], bool]) -> dict[str, Stored]:
        return {name: tensor for name, tensor in self._all.items() if is_wanted(name)}

    def head(self) -> Stored | None:
        if self.folder:
            refuse_adapted_head(Folder(self.folder))
        return self._set.head(self.config)

    def settings(self, name: str) -> dict[str, Any]:
        path = self.folder and Folder(self.folder).find(name)
        return read_json_object(path) if path else {}
