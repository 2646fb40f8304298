"""A safetensors file given by its path, as ComfyUI keeps them, or the first of several shards."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from flux2_te.checkpoint.config_json import parse_config_file, text_section
from flux2_te.checkpoint.containers.folder import adapted, quantization_beside, refuse_adapted_head
from flux2_te.checkpoint.containers.lone_file import LoneFile, with_siblings
from flux2_te.checkpoint.containers.safetensors_header import read_shard_and_metadata
from flux2_te.checkpoint.inferred import infer_config
from flux2_te.checkpoint.sources import Folder, read_json_object
from flux2_te.checkpoint.tensor_names import EMBEDDING, FINAL_NORM, Shape, needed_shapes
from flux2_te.checkpoint.tensor_set import TensorSet
from flux2_te.checkpoint.tensors import FileTensor, Stored
from flux2_te.config.shapes import Config
from flux2_te.tokenizer.files import from_tekken


def read_shards(path: Path) -> tuple[dict[str, FileTensor], dict[str, str]]:
    """Returns the tensors and the metadata of a file, and of its other shards."""
    tensors: dict[str, FileTensor] = {}
    metadata: dict[str, str] = {}
    for shard in with_siblings(path):
        own_tensors, own_metadata = read_shard_and_metadata(shard)
        tensors |= own_tensors
        metadata |= own_metadata
    return tensors, metadata


class SafetensorsFile(LoneFile):
    def __init__(
        self, path: Path, tensors: dict[str, FileTensor], metadata: Mapping[str, str]
    ) -> None:
        super().__init__(path, tensors)
        self._all = tensors
        self._set = TensorSet(self.name, tensors, tensors.__getitem__, metadata)
        self.folder: Path | None = None  # the file's, if that has the model's config
        self.config = self._find_config()

    def _find_config(self) -> Config:
        beside = self._config_beside()
        if beside:
            self.folder = self._path.parent
            return beside
        return infer_config(self.name, self._all, self._set.prefix, self._set.length)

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
        config = parse_config_file(raw, path)
        self._set.quantization = quantization_beside(path, raw)
        return config

    def _tokenizer_inside(self) -> tuple[bytes, str] | None:
        tekken = self._all.get("tekken_model")
        return (from_tekken(tekken.raw(), self.name), f"inside {self._path}") if tekken else None

    def tensors(self, last_tap: int) -> dict[str, Stored]:
        weights = self._set.weights(needed_shapes(self.config, last_tap, self._set.has(FINAL_NORM)))
        return adapted(weights, Folder(self.folder)) if self.folder else weights

    def others(self, is_wanted: Callable[[str], bool]) -> dict[str, Stored]:
        return {name: tensor for name, tensor in self._all.items() if is_wanted(name)}

    def outside_trunk(self, ending: str, shape: Shape) -> Stored | None:
        return self._set.outside_trunk(ending, shape)

    def head(self) -> Stored | None:
        if self.folder:
            refuse_adapted_head(Folder(self.folder))
        return self._set.head(self.config)

    def settings(self, name: str) -> dict[str, Any]:
        path = self.folder and Folder(self.folder).find(name)
        return read_json_object(path) if path else {}
