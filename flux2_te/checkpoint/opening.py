"""Opens whatever --model names: a preset, a hub id, a folder or a file."""

import warnings

from flux2_te.checkpoint.base import Checkpoint
from flux2_te.checkpoint.containers.folder import FolderCheckpoint, NoConfig
from flux2_te.checkpoint.containers.gguf_file import GgufFile
from flux2_te.checkpoint.containers.mflux_folder import MfluxFolder, mflux_index
from flux2_te.checkpoint.containers.quantized_file import open_safetensors
from flux2_te.checkpoint.containers.synthetic import BUILT_IN, RandomCheckpoint
from flux2_te.checkpoint.sources import Folder, Source, open_source
from flux2_te.config.options import is_url, user_path
from flux2_te.config.recipes import PRESETS
from flux2_te.errors import Flux2TEError, Flux2TEWarning, naming_read_errors


def _open_folder(source: Source) -> Checkpoint:
    try:
        return FolderCheckpoint(source)
    except NoConfig:
        index = mflux_index(source)
        if index:
            return MfluxFolder(source, index)
        raise


def open_checkpoint(model: str) -> Checkpoint:
    if is_url(model):
        raise Flux2TEError("this needs the weights themselves, not a service: pass their path")
    if model in BUILT_IN:
        return RandomCheckpoint(model, BUILT_IN[model])
    path = user_path(model).absolute()  # not resolved: the hub's cache links names to blobs
    if model in PRESETS or not path.is_file():
        return _open_folder(open_source(model))
    if path.stem.isdecimal() and mflux_index(Folder(path.parent)):  # one of its shards
        return _open_folder(Folder(path.parent))
    if path.suffix.lower() in (".bin", ".pt", ".pth", ".ckpt", ".pkl"):
        raise Flux2TEError(f"{path} is a pickle, which is never loaded; use .safetensors or .gguf")
    return GgufFile(path) if path.suffix.lower() == ".gguf" else open_safetensors(path)


def open_without_warnings(name: str) -> Checkpoint:
    """For a host that has the model's config, so that our guesses at its settings do not matter."""
    with naming_read_errors(), warnings.catch_warnings():
        warnings.simplefilter("ignore", Flux2TEWarning)
        return open_checkpoint(name)
