"""Reads an embedding file back: what it says of itself, and some of its prompts' rows."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from flux2_te.checkpoint.containers.safetensors_header import read_shard_and_metadata
from flux2_te.checkpoint.provenance import is_ours
from flux2_te.checkpoint.tensors import FileTensor
from flux2_te.config.recipes import CHOICES
from flux2_te.errors import Flux2TEError
from flux2_te.outputs.contents import FORMAT_VERSION

if TYPE_CHECKING:
    from torch import Tensor

EMBEDDING_NAMES = ("prompt_embeds", "conditioning", "text_embed", "ctx_vec_bfloat16")
# Only our own metadata tells these from any other tensor of such a name.
_IN_CACHES = {tool.tensor: tool for recipe in CHOICES.values() for tool in recipe.in_tools.values()}


@dataclass(frozen=True)
class StoredEmbeddings:
    path: Path
    shape: tuple[int, ...]
    dtype: str
    metadata: dict[str, str]  # empty in a .npy, or in another program's file
    prompts: list[str]
    tensor: FileTensor | None = None
    mask: FileTensor | None = None

    def rows(self, prompts: list[int]) -> Tensor:
        import torch

        if self.tensor is None:
            return torch.from_numpy(np.load(self.path, mmap_mode="r")[prompts])
        return self.tensor.read().view(self.shape)[prompts]


def open_embeddings(path: Path) -> StoredEmbeddings | None:
    """Opens a file of embeddings, or returns None for a file of another kind."""
    metadata: dict[str, str] = {}
    tensor = None
    ours = False
    try:
        if path.suffix.lower() == ".npy":
            array = np.load(path, mmap_mode="r")
            shape = array.shape
            dtype = str(array.dtype)
        elif path.suffix.lower() == ".safetensors":
            tensors, metadata = read_shard_and_metadata(path)
            ours = is_ours(metadata)
            names = (*EMBEDDING_NAMES, *_IN_CACHES) if ours else EMBEDDING_NAMES
            name = next((name for name in names if name in tensors), None)
            if name is None:
                return None
            tensor = tensors[name]
            tensor.check(name, tensor.shape)
            shape = tensor.shape
            dtype = tensor.kind
            if len(shape) == 2 or (name not in EMBEDDING_NAMES and _IN_CACHES[name].splits_taps):
                shape = (1, shape[0], math.prod(shape[1:]))
        else:
            return None
        if len(shape) != 3 or not all(shape) or "float" not in dtype:
            raise ValueError(f"it holds {dtype} {list(shape)}, not floats [prompts, rows, width]")
        if not ours:
            return StoredEmbeddings(path, shape, dtype, {}, [], tensor)
        version = metadata.get("flux2_te_format_version") or metadata["format_version"]
        if int(version) > int(FORMAT_VERSION):
            raise ValueError("it is from a later flux2-te; upgrade to read it")
        prompts = json.loads(metadata["prompts"])
        if len(prompts) != shape[0] or not all(isinstance(prompt, str) for prompt in prompts):
            raise ValueError("its list of prompts does not match its embeddings")
        missing = {"model", "layers", "recipe", "precision"}.difference(metadata)
        if missing:
            raise ValueError(f"its metadata has no {min(missing)}")
    except (OSError, EOFError, ValueError, KeyError, TypeError) as error:
        raise Flux2TEError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
    mask = tensors.get("attention_mask")
    return StoredEmbeddings(path, shape, dtype, metadata, prompts, tensor, mask)


def stored_prompts(path: Path) -> list[str]:
    """The prompts that one of our .safetensors files names. Any other file names none."""
    try:
        stored = open_embeddings(path)
    except Flux2TEError:
        return []
    return stored.prompts if stored else []
