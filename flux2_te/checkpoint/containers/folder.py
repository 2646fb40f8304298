"""A checkpoint in the diffusers or the transformers layout, sharded or not."""

from collections.abc import Callable, Collection
from pathlib import Path, PurePosixPath
from typing import Any

from flux2_te.cached_property import cached_property
from flux2_te.checkpoint.adapter import ADAPTER_WEIGHTS, with_adapter
from flux2_te.checkpoint.base import Checkpoint
from flux2_te.checkpoint.clues import clue_around, clue_in_pipeline, pipeline_index, pipeline_root
from flux2_te.checkpoint.config_json import describes_trunk, parse_config_file, text_section
from flux2_te.checkpoint.containers.safetensors_header import read_shard, read_shard_and_metadata
from flux2_te.checkpoint.hub import ADAPTER_CONFIG
from flux2_te.checkpoint.sources import WEIGHT_LISTS, Folder, Source, read_json_object
from flux2_te.checkpoint.tensor_names import FINAL_NORM, HEAD, Shape, needed_shapes
from flux2_te.checkpoint.tensor_set import TensorSet
from flux2_te.checkpoint.tensors import FileTensor, Stored
from flux2_te.config.recipe_choice import Clue, recipes_known_as
from flux2_te.config.recipes import Recipe
from flux2_te.errors import Flux2TEError
from flux2_te.tokenizer.files import TOKENIZER_FILES, read_tokenizer

_NESTED_CONFIG = "text_encoder/config.json"
_LISTING_ENDINGS = (".safetensors", ".safetensors.index.json")


class NoConfig(Flux2TEError):
    """The folder has no config.json of any kind."""


def _find_config(source: Source) -> Path:
    """The encoder's config.json. One at the top may be the image model's, as FLUX.3's is."""
    path = source.find(_NESTED_CONFIG, "config.json")
    if path and not describes_trunk(raw := read_json_object(path)):
        path = source.find(_NESTED_CONFIG) or path
        if "model_type" not in raw and path.parent.name != "text_encoder":
            raise Flux2TEError(
                f"{path} has no model_type, so it is not a text encoder's config, and "
                f"{source.name} has no {_NESTED_CONFIG}"
            )
    if path is None and source.find(ADAPTER_CONFIG):
        raise Flux2TEError(
            f"{source.name} is an adapter alone; put its files in the model's folder"
        )
    if path is None:
        raise NoConfig(f"{source.name} has neither {_NESTED_CONFIG} nor config.json")
    return path


def quantization_beside(path: Path, config: dict[str, Any]) -> dict[str, Any]:
    """Returns a config's quantization_config, which SDNQ may keep in a file of its own."""
    own = path.with_name("quantization_config.json")
    found = text_section(config).get("quantization_config")
    return found or (read_json_object(own) if own.is_file() else {})


class FolderCheckpoint(Checkpoint):
    _weights_name: object = None  # the file that the config names, in place of the usual ones

    def __init__(self, source: Source) -> None:
        self.name = source.name
        self.source = source
        path = _find_config(source)
        nested = path.parent.name == "text_encoder" and str(path.parent) != source.name
        self._folder = "text_encoder/" if nested else ""
        self.folder = path.parent
        raw = read_json_object(path)
        self.config = parse_config_file(raw, path)
        self._weights_name = raw.get("transformers_weights")
        self._quantization = quantization_beside(path, raw)

    def clue(self) -> Clue | None:
        if isinstance(self.source, Folder):
            return clue_around(self.source.given / self._folder) or clue_around(self.folder)
        if recipes_known_as(self.name):
            return Clue(self.name, f"the model is {self.name}")
        return clue_in_pipeline(self.source) if self._folder else None

    def pipeline_settings(self) -> dict[str, Any] | None:
        if isinstance(self.source, Folder):
            return pipeline_index(Folder(pipeline_root(self.source.given / self._folder)))
        return pipeline_index(self.source) if self._folder else None

    def own_tokenizer(self, recipe: Recipe) -> tuple[bytes, str] | None:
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
        return read_tokenizer(path) if path else None

    def beside_tokenizer(self, origin: str, name: str, unusual: bool = False) -> Path | None:
        root = self.folder.parent if self._folder else self.folder
        path = Path(origin).parent / name
        if not path.is_relative_to(root):
            return super().beside_tokenizer(origin, name)
        inside = path.relative_to(root).as_posix()
        return self.source.find_unusual(inside) if unusual else self.source.find(inside)

    def tensor_set(self) -> TensorSet:
        listing, files, open_tensor = list_tensors(self.source, self._folder, self._weights_name)
        single = listing.suffix == ".safetensors"
        metadata = read_shard_and_metadata(listing)[1] if single else {}
        return TensorSet(str(listing), files, open_tensor, metadata, self._quantization)

    def outside_trunk(self, ending: str, shape: Shape) -> Stored | None:
        if ending == HEAD:
            return self.head()
        return self._listed_once.outside_trunk(ending, shape)

    @cached_property
    def _listed_once(self) -> TensorSet:
        return self.tensor_set()

    def head(self) -> Stored | None:
        refuse_adapted_head(self.source, self._folder)
        return self.tensor_set().head(self.config)

    def settings(self, name: str) -> dict[str, Any]:
        path = self.source.find_unusual(self._folder + name)
        return read_json_object(path) if path else {}

    def tensors(self, last_tap: int) -> dict[str, Stored]:
        """The checked tensors up to `last_tap`. No other shard is fetched or opened."""
        found = self.tensor_set()
        # Mistral is passed around pruned. Elsewhere a final norm that is missing is a fault.
        has_norm = found.has(FINAL_NORM) or self.config.family != "mistral"
        weights = found.weights(needed_shapes(self.config, last_tap, has_norm))
        return adapted(weights, self.source, self._folder)

    def others(self, is_wanted: Callable[[str], bool]) -> dict[str, Stored]:
        _, names, open_tensor = list_tensors(self.source, self._folder, self._weights_name)
        return {name: open_tensor(name) for name in names if is_wanted(name)}


def adapted(weights: dict[str, Stored], source: Source, folder: str = "") -> dict[str, Stored]:
    """Returns the weights with the folder's adapter merged in, as transformers would apply it."""
    path = source.find_unusual(folder + ADAPTER_CONFIG)
    if path is None:
        return weights
    factors = source.find(folder + ADAPTER_WEIGHTS)
    return with_adapter(weights, path, read_json_object(path), factors)


def refuse_adapted_head(source: Source, folder: str = "") -> None:
    path = source.find_unusual(folder + ADAPTER_CONFIG) and source.find(folder + ADAPTER_WEIGHTS)
    if path and any("lm_head" in name for name in read_shard(path)):
        raise Flux2TEError(
            f"{path} changes the output head, which is not merged here. To write text, merge the "
            "adapter with peft's merge_and_unload"
        )


def _is_plain_name(name: object) -> bool:
    return isinstance(name, str) and PurePosixPath(name).name == name and "\\" not in name


def _find_listing(source: Source, folder: str, named: object) -> Path:
    if named is None:
        listing = source.find(*(folder + name for name in WEIGHT_LISTS))
        fault = f"has neither {folder}{WEIGHT_LISTS[0]} nor {folder}{WEIGHT_LISTS[1]}"
    else:
        is_readable = _is_plain_name(named) and str(named).endswith(_LISTING_ENDINGS)
        listing = source.find(f"{folder}{named}") if is_readable else None
        fault = (
            f"has transformers_weights set to {named!r}, which is no .safetensors file or index "
            "beside its config.json"
        )
    if listing is None:
        raise Flux2TEError(f"{source.name} {fault}. Pickled weights (.bin, .pt) are never loaded")
    return listing


def list_tensors(
    source: Source, folder: str = "", named: object = None
) -> tuple[Path, Collection[str], Callable[[str], FileTensor]]:
    """The file that lists a model's tensors, their names, and a function that opens one."""
    listing = _find_listing(source, folder, named)
    single = listing.suffix == ".safetensors"
    files = dict.fromkeys(read_shard(listing), listing.name) if single else _read_index(listing)
    shards: dict[str, tuple[Path, dict[str, FileTensor]]] = {}

    def open_tensor(name: str) -> FileTensor:
        file = files[name]
        if file not in shards:
            path = source.find(folder + file)
            if path is None:
                raise Flux2TEError(f"the shard {file} is missing, and {listing} lists it")
            shards[file] = path, read_shard(path)
        path, tensors = shards[file]
        if name not in tensors:
            raise Flux2TEError(f"{path}: the tensor {name} is missing")
        return tensors[name]

    return listing, files, open_tensor


def _read_index(path: Path) -> dict[str, str]:
    files = read_json_object(path).get("weight_map")
    if not isinstance(files, dict):
        raise Flux2TEError(f"{path} has no weight_map")
    for name, file in files.items():
        if not _is_plain_name(file):
            raise Flux2TEError(f"{path}: {name} is in {file!r}, which is not a plain file name")
    return files
