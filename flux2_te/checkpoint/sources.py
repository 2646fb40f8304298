"""Where a model's files are: in a folder, or in a hub repository and its cache."""

import json
from pathlib import Path
from typing import Any, Protocol

from flux2_te.checkpoint.hub import Hub, is_hub_id
from flux2_te.config.options import user_path
from flux2_te.config.recipes import PRESETS
from flux2_te.errors import Flux2TEError, refuse_lfs_pointer

WEIGHT_LISTS = ("model.safetensors", "model.safetensors.index.json")  # in transformers' order


class Source(Protocol):
    name: str

    def find(self, *names: str) -> Path | None:
        """The first of these files that the model has, as a local path."""

    def find_unusual(self, name: str) -> Path | None:
        """Finds a file that is rarely there, without using the network for a published encoder."""


class Folder:
    def __init__(self, root: Path) -> None:
        self.given = root.absolute()  # a link may lie in another pipeline than its target
        self.root = root.resolve()
        self.name = str(self.root)

    def find(self, *names: str) -> Path | None:
        return next((self.root / name for name in names if (self.root / name).is_file()), None)

    def find_unusual(self, name: str) -> Path | None:
        return self.find(name)


def open_source(model: str) -> Source:
    """The folder of that name, or else the hub's. Only a folder with a model hides a preset."""
    path = user_path(model)
    if model and path.is_dir():
        folder = Folder(path)
        if model not in PRESETS or folder.find("text_encoder/config.json", *WEIGHT_LISTS):
            return folder
    if model in PRESETS or is_hub_id(model):
        return Hub(PRESETS.get(model, model))
    raise Flux2TEError(
        f"--model {model!r} is not a file, a folder, a hub id (owner/name), "
        f"or one of {', '.join(PRESETS)} and tiny"
    )


def read_json_object(path: Path) -> dict[str, Any]:
    data = path.read_bytes()
    refuse_lfs_pointer(path, data)
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise Flux2TEError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise Flux2TEError(f"{path} must hold a JSON object")
    return value
