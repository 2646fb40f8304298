"""A folder that mflux saved. It has an index and shards with numbers for names, and no config."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from flux2_te.checkpoint.clues import clue_inside
from flux2_te.checkpoint.containers.folder import FolderCheckpoint
from flux2_te.checkpoint.inferred import infer_config
from flux2_te.checkpoint.sources import WEIGHT_LISTS, Folder, Source, read_json_object
from flux2_te.checkpoint.tensor_set import TensorSet
from flux2_te.config.recipe_choice import Clue
from flux2_te.config.shapes import TRUNKS, Config
from flux2_te.errors import Flux2TEError

_INDEX = WEIGHT_LISTS[1]
_ANGLES = "rotary_emb.inv_freq"


def mflux_index(source: Source) -> Path | None:
    """Returns the text encoder's index, if mflux wrote that."""
    path = source.find(f"text_encoder/{_INDEX}", _INDEX)
    metadata = read_json_object(path).get("metadata") if path else None
    return path if isinstance(metadata, dict) and "mflux_version" in metadata else None


def _with_its_theta(config: Config, tensors: TensorSet, name: str) -> Config:
    """Tells Qwen3 from Qwen3-VL, which mflux saves without its vision tower, by its angles."""
    angles = tensors.checked(_ANGLES, (config.head_size // 2,))
    data = angles.raw()
    if angles.dtype == "BF16":  # which is the high half of fp32
        slowest = np.frombuffer(bytes(2) + data[-2:], np.float32)[0]
    else:
        slowest = np.frombuffer(data, angles.kind)[-1]
    for like in (TRUNKS["klein-4b"], TRUNKS["qwen3-vl-4b"]):
        if config.qk_norm and 0.8 < slowest * like.theta ** (1 - 2 / config.head_size) < 1.25:
            return replace(config, family=like.family, theta=like.theta)
    raise Flux2TEError(f"{name}: by its rope theta, it is neither Qwen3 nor Qwen3-VL")


class MfluxFolder(FolderCheckpoint):
    def __init__(self, source: Source, index: Path) -> None:
        self.name = source.name
        self.source = source
        self.folder = index.parent
        is_nested = index.parent.name == "text_encoder" and str(index.parent) != source.name
        self._folder = "text_encoder/" if is_nested else ""
        self._quantization = {}
        tensors = self.tensor_set()
        inferred = infer_config(self.name, tensors.names, tensors.prefix, tensors.length)
        self.config = _with_its_theta(inferred, tensors, self.name)

    def clue(self) -> Clue | None:
        """mflux writes no model_index.json, so the image model is known by its tensors' names."""
        around = Folder(self.folder.parent) if isinstance(self.source, Folder) else self.source
        path = around.find(f"transformer/{_INDEX}")
        if path is None:
            return super().clue()
        names = list(read_json_object(path).get("weight_map") or ())
        return clue_inside(names, path) or Clue(str(path), f"{path} lists an unknown image model")
