"""A checkpoint in the diffusers or the transformers layout, sharded or not."""

import json
from collections.abc import Callable, Collection
from pathlib import Path, PurePosixPath
from typing import Any

from flux2_te.cached import cached_property
from flux2_te.checkpoint.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, with_adapter
from flux2_te.checkpoint.assemble import TensorSet
from flux2_te.checkpoint.base import Checkpoint
from flux2_te.checkpoint.config_json import parse_config
from flux2_te.checkpoint.layout import FINAL_NORM, needed_shapes
from flux2_te.checkpoint.shard import read_shard, read_shard_and_metadata, refuse_lfs_pointer
from flux2_te.checkpoint.sources import Folder, Source
from flux2_te.checkpoint.tensors import FileTensor, Stored
from flux2_te.checkpoint.vocabulary import TOKENIZER_FILES, read_tokenizer
from flux2_te.config.recipes import Recipe
from flux2_te.errors import Flux2TEError

_INDEXES = ("model_index.json", "modular_model_index.json")


def read_json(path: Path) -> dict[str, Any]:
    data = path.read_bytes()
    refuse_lfs_pointer(path, data)
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise Flux2TEError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise Flux2TEError(f"{path} must hold a JSON object")
    return value


class FileCheckpoint(Checkpoint):
    def __init__(self, source: Source) -> None:
        self.name, self.source = source.name, source
        path = source.find("text_encoder/config.json", "config.json")
        if path is None and source.find_rare(ADAPTER_CONFIG):
            raise Flux2TEError(
                f"{self.name} is an adapter alone; put its files in the model's folder"
            )
        if path is None:
            raise Flux2TEError(f"{self.name} has neither text_encoder/config.json nor config.json")
        nested = path.parent.name == "text_encoder" and str(path.parent) != source.name
        self._folder = "text_encoder/" if nested else ""
        self.folder = path.parent
        self.config = parse_config(read_json(path), str(path))

    def pipeline(self) -> dict[str, Any]:
        return self._pipeline

    @cached_property
    def _pipeline(self) -> dict[str, Any]:
        ask = self._folder and not self.name.startswith("black-forest-labs/FLUX.2-")
        for name in _INDEXES if self.folder.name == "text_encoder" else ():
            found = self.source.find_rare(name, download=True) if ask else None
            if (path := found or self.folder.parent / name).is_file():
                return read_json(path)
        return {}

    def tokenizer(self, recipe: Recipe) -> tuple[bytes, str]:
        if self._folder:
            path = self.source.find(*TOKENIZER_FILES, "text_encoder/tokenizer.json")
            path = path or self.source.find("processor/tokenizer.json")
        else:
            path = self.source.find(*reversed(TOKENIZER_FILES))
        if path is None and isinstance(self.source, Folder):
            # It may be text_encoder/ itself.
            path = self.source.find("../tokenizer/tokenizer.json", "../processor/tokenizer.json")
        path = path or self.source.find("tekken.json", "tokenizer/tekken.json")
        if path is None and isinstance(self.source, Folder):
            path = self.source.find("vocab.json", "tokenizer/vocab.json")
        if path is None:
            raise Flux2TEError(f"{self.name} has no tokenizer.json; pass one with --tokenizer")
        return read_tokenizer(path)

    def beside_tokenizer(self, origin: str, name: str, download: bool = False) -> Path | None:
        root, path = self.folder.parent if self._folder else self.folder, Path(origin).parent / name
        if path.is_relative_to(root):
            return self.source.find_rare(path.relative_to(root).as_posix(), download)
        return super().beside_tokenizer(origin, name)

    def tensors(self, last_tap: int) -> dict[str, Stored]:
        """The checked tensors up to `last_tap`. No other shard is fetched or opened."""
        listing, files, open_tensor = list_tensors(self.source, self._folder)
        single = listing.suffix == ".safetensors"
        metadata = read_shard_and_metadata(listing)[1] if single else {}
        found = TensorSet(str(listing), files, open_tensor, metadata)
        # Mistral is passed around pruned. Elsewhere a final norm that is missing is a fault.
        has_norm = found.has(FINAL_NORM) or self.config.family != "mistral"
        weights = found.weights(needed_shapes(self.config, last_tap, has_norm))
        return adapted(weights, self.source, self._folder)


def adapted(weights: dict[str, Stored], source: Source, folder: str = "") -> dict[str, Stored]:
    """With the folder's adapter, which transformers would apply."""
    if (path := source.find_rare(folder + ADAPTER_CONFIG)) is None:
        return weights
    return with_adapter(weights, path, read_json(path), source.find(folder + ADAPTER_WEIGHTS))


def list_tensors(
    source: Source, folder: str = ""
) -> tuple[Path, Collection[str], Callable[[str], FileTensor]]:
    """The file that lists a model's tensors, their names, and a function that opens one."""
    names = ("model.safetensors", "model.safetensors.index.json")  # transformers' order
    listing = source.find(*(folder + name for name in names))
    if listing is None:
        raise Flux2TEError(
            f"{source.name} has neither {folder}{names[0]} nor {folder}{names[1]}. "
            "Pickled weights (.bin, .pt) are never loaded"
        )
    single = listing.name == names[0]
    files = dict.fromkeys(read_shard(listing), names[0]) if single else _read_index(listing)
    shards: dict[str, tuple[Path, dict[str, FileTensor]]] = {}

    def open_tensor(name: str) -> FileTensor:
        file = files[name]
        if file not in shards:
            if (path := source.find(folder + file)) is None:
                raise Flux2TEError(f"the shard {file} is missing, and {listing} lists it")
            shards[file] = path, read_shard(path)
        path, tensors = shards[file]
        if name not in tensors:
            raise Flux2TEError(f"{path}: the tensor {name} is missing")
        return tensors[name]

    return listing, files, open_tensor


def _read_index(path: Path) -> dict[str, str]:
    files = read_json(path).get("weight_map")
    if not isinstance(files, dict):
        raise Flux2TEError(f"{path} has no weight_map")
    for name, file in files.items():
        if not isinstance(file, str) or PurePosixPath(file).name != file or "\\" in file:
            raise Flux2TEError(f"{path}: {name} is in {file!r}, which is not a plain file name")
    return files
