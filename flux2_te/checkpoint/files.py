"""A checkpoint in the diffusers or the transformers layout, sharded or not."""

import json
from pathlib import Path, PurePosixPath
from typing import Any

from flux2_te.checkpoint.config import parse_config
from flux2_te.checkpoint.layout import find_prefix, needed_shapes, refuse_unread
from flux2_te.checkpoint.shard import read_shard, refuse_lfs_pointer
from flux2_te.checkpoint.sources import Folder, Source
from flux2_te.checkpoint.tensors import Stored
from flux2_te.errors import Flux2TEError

_TOKENIZERS = ("tokenizer/tokenizer.json", "tokenizer.json")


def _read_json(path: Path) -> dict[str, Any]:
    data = path.read_bytes()
    refuse_lfs_pointer(path, data)
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise Flux2TEError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise Flux2TEError(f"{path} must hold a JSON object")
    return value


def read_tokenizer(path: Path) -> tuple[bytes, str]:
    """The bytes and the name of a tokenizer.json, given it or a folder that holds it."""
    found = Folder(path).find(*_TOKENIZERS) if path.is_dir() else path
    if found is None or not found.is_file():
        raise Flux2TEError(f"--tokenizer {path}: there is no tokenizer.json there")
    data = found.read_bytes()
    refuse_lfs_pointer(found, data)
    return data, str(found)


class FileCheckpoint:
    notice = None

    def __init__(self, source: Source) -> None:
        self.name, self._source = source.name, source
        path = source.find("text_encoder/config.json", "config.json")
        if path is None:
            raise Flux2TEError(f"{self.name} has neither text_encoder/config.json nor config.json")
        nested = path.parent.name == "text_encoder" and str(path.parent) != source.name
        self._folder = "text_encoder/" if nested else ""
        self.config = parse_config(_read_json(path), str(path))

    def tokenizer(self) -> tuple[bytes, str]:
        if self._folder:
            path = self._source.find(*_TOKENIZERS, "text_encoder/tokenizer.json")
        else:
            path = self._source.find(*reversed(_TOKENIZERS))
        if path is None and isinstance(self._source, Folder):
            path = self._source.find("../tokenizer/tokenizer.json")  # given text_encoder/ itself
        if path is None:
            raise Flux2TEError(f"{self.name} has no tokenizer.json; pass one with --tokenizer")
        return read_tokenizer(path)

    def tensors(self, last_tap: int) -> dict[str, Stored]:
        """The checked tensors up to `last_tap`. No other shard is fetched or opened."""
        names = ("model.safetensors", "model.safetensors.index.json")  # transformers' order
        listing = self._source.find(*(self._folder + name for name in names))
        if listing is None:
            raise Flux2TEError(
                f"{self.name} has neither {self._folder}{names[0]} nor {self._folder}{names[1]}"
            )
        single = listing.name == names[0]
        files = dict.fromkeys(read_shard(listing), names[0]) if single else _read_index(listing)
        prefix = find_prefix(files, str(listing))
        shapes = needed_shapes(self.config, last_tap)
        refuse_unread(files, prefix, shapes, str(listing))
        for name in shapes:
            if prefix + name not in files:
                raise Flux2TEError(f"{listing}: the tensor {prefix}{name} is missing")

        paths = {}
        for file in sorted({files[prefix + name] for name in shapes}):
            if (path := self._source.find(self._folder + file)) is None:
                raise Flux2TEError(f"the shard {file} is missing, and {listing} lists it")
            paths[file] = path
        shards = {file: read_shard(path) for file, path in paths.items()}
        tensors: dict[str, Stored] = {}
        for name, shape in shapes.items():
            file = files[prefix + name]
            if (tensor := shards[file].get(prefix + name)) is None:
                raise Flux2TEError(f"{paths[file]}: the tensor {prefix}{name} is missing")
            tensor.check(prefix + name, shape)
            tensors[name] = tensor
        return tensors


def _read_index(path: Path) -> dict[str, str]:
    files = _read_json(path).get("weight_map")
    if not isinstance(files, dict):
        raise Flux2TEError(f"{path} has no weight_map")
    for name, file in files.items():
        if not isinstance(file, str) or PurePosixPath(file).name != file or "\\" in file:
            raise Flux2TEError(f"{path}: {name} is in {file!r}, which is not a plain file name")
    return files
