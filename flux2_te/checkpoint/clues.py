"""Finds what says which image model some weights belong to."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from flux2_te.checkpoint.hub import repository_of
from flux2_te.checkpoint.sources import Folder, Source, read_json_object
from flux2_te.config.recipe_choice import Clue, recipes_known_as

_INDEXES = ("model_index.json", "modular_model_index.json")
_IMAGE_MODEL_TENSOR = re.compile(r"^transformer\.|(^|\.)(diffusion_model|double_blocks)\.")


def pipeline_index(source: Source) -> dict[str, Any] | None:
    path = source.find(*_INDEXES)
    return read_json_object(path) if path else None


def clue_in_pipeline(source: Source) -> Clue | None:
    """The class of a diffusers pipeline, or else that of its image model."""
    for name in (*_INDEXES, "transformer/config.json"):
        path = source.find(name)
        if path and (kind := read_json_object(path).get("_class_name")):
            return Clue(str(kind), f"{path} names {kind}")
    return None


def pipeline_root(folder: Path) -> Path:
    """Where the index would be, given the folder that holds an encoder's weights."""
    is_in_a_pipeline = Folder(folder.parent).find(*_INDEXES)
    is_renamed = is_in_a_pipeline and not (folder.parent / "text_encoder").exists()
    return folder.parent if folder.name.startswith("text_encoder") or is_renamed else folder


def clue_around(folder: Path) -> Clue | None:
    """Finds a clue in the files around a folder of weights, or in its place in the hub's cache."""
    root = pipeline_root(folder)
    for place in dict.fromkeys([folder, root]):
        clue = clue_in_pipeline(Folder(place))
        if clue:
            return clue
    repository = repository_of(root)
    if repository and (root != folder or recipes_known_as(repository)):
        return Clue(repository, f"{root} is a part of {repository}, without its model_index.json")
    return None


def clue_inside(names: Collection[str], path: Path) -> Clue | None:
    """Finds a clue in the image model's tensors, which an all-in-one checkpoint holds."""
    others = [name for name in names if not name.startswith(("text_encoder", "model.layers."))]
    known = next(filter(recipes_known_as, others), None)
    name = known or next(filter(_IMAGE_MODEL_TENSOR.search, others), None)
    if name:
        return Clue(name, f"{path} also holds an image model ({name})")
    return None
