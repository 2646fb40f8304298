"""The node that stands in for Load CLIP."""

import math
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flux2_te.checkpoint.base import Checkpoint
from flux2_te.checkpoint.tensors import Stored, stamp_of
from flux2_te.client.service import Service
from flux2_te.comfyui import host
from flux2_te.config.options import LEAST_MEMORY, PRECISIONS, Options, is_url, parse_size
from flux2_te.config.recipe_choice import Clue
from flux2_te.config.recipes import Recipe
from flux2_te.config.shapes import QWENS
from flux2_te.errors import Flux2TEError, naming_read_errors
from flux2_te.runtime.holder import EngineHolder
from flux2_te.spec import Spec, open_checkpoint, resolve
from flux2_te.tokenizer.definition import QWEN_SPLIT, with_split

if TYPE_CHECKING:
    from flux2_te.comfyui.clip import Clip

_NO_FILE = "(none: use service_url)"
_HOLD = "What stays on the GPU between prompts: none, all, or at most a size such as 4GiB."
_URL = "A running `flux2-te serve`, such as http://127.0.0.1:8000, in place of clip_name."
_RECIPE = "The image model. auto is FLUX.2 klein or dev, or what a service runs."


class _ComfyMistral(Checkpoint):
    """dev's file with ComfyUI's tokenizer, which splits words by Llama 3's pattern."""

    def __init__(self, file: Checkpoint) -> None:
        self._file, self.name, self.config = file, file.name, file.config

    def tokenizer(self, recipe: Recipe) -> tuple[bytes, str]:
        definition, origin = self._file.tokenizer(recipe)
        split = QWEN_SPLIT.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
        return with_split(definition, split), f"that ComfyUI makes of the one {origin}"

    def clue(self) -> Clue | None:
        return self._file.clue()

    def tensors(self, last_tap: int) -> dict[str, Stored]:
        return self._file.tensors(last_tap)


def _memory_cap(gpu_memory: str) -> int | None:
    word = gpu_memory.strip().lower()
    if word in ("none", "0", "", "all"):
        return None if word == "all" else LEAST_MEMORY
    try:
        return parse_size(word)
    except Flux2TEError:
        raise Flux2TEError(
            f"gpu_memory is none, all or a size with its unit, such as 4GiB, not {word!r}"
        ) from None


def _served(url: str, precision: str, recipe: str | None) -> Spec:
    if not is_url(url):
        raise Flux2TEError("service_url must begin with http:// or https://")
    return resolve(Options(url, recipe=recipe, max_length=Service(url).length, precision=precision))


def _local(clip_name: str, precision: str, gpu_memory: str, recipe: str | None) -> Spec:
    path, cap = host.weight_path(clip_name), _memory_cap(gpu_memory)
    options = Options(path, batch_size=1, device=host.device(), precision=precision, max_memory=cap)
    options = replace(options, recipe=recipe)
    with naming_read_errors():
        checkpoint = open_checkpoint(path)
    if checkpoint.config.family == "qwen3_vl" and not recipe:
        raise Flux2TEError(f"{clip_name} is Qwen3-VL: set recipe to krea-2, if it is for that")
    if checkpoint.config.family in QWENS:
        options = replace(options, tokenizer=host.qwen_tokenizer(), pad_side="right")
        return resolve(options, checkpoint)
    return resolve(replace(options, pad_side="left"), _ComfyMistral(checkpoint))


class Flux2TELoader:
    CATEGORY = "model/loaders"
    DESCRIPTION = "Load CLIP for FLUX.2, Z-Image and Krea 2, which leaves the GPU to the model."
    FUNCTION = "load_clip"
    RETURN_TYPES = ("CLIP",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        return {
            "required": {"clip_name": (host.weight_files() or [_NO_FILE],)},
            "optional": {
                "precision": (list(PRECISIONS), {"default": "auto"}),
                "gpu_memory": ("STRING", {"default": "none", "tooltip": _HOLD}),
                "service_url": ("STRING", {"default": "", "tooltip": _URL}),
                "recipe": (["auto", "z-image", "krea-2"], {"default": "auto", "tooltip": _RECIPE}),
            },
        }

    @classmethod
    def VALIDATE_INPUTS(cls, clip_name: object) -> bool:
        """Accepts any name. A service needs no file, and loading reports one that is missing."""
        return True

    @classmethod
    def IS_CHANGED(cls, clip_name: str | None, service_url: str | None = "", **_: object) -> object:
        """Returns a value that changes with the model. An input from another node is None."""
        if service_url is None:
            return math.nan
        if service_url.strip():
            return Service(service_url.strip()).tag
        names = host.weight_files() if clip_name is None else [clip_name]
        return str([stamp_of(Path(host.weight_path(name)).stat()) for name in names])

    def load_clip(
        self,
        clip_name: str,
        precision: str = "auto",
        gpu_memory: str = "none",
        service_url: str = "",
        recipe: str = "auto",
    ) -> tuple["Clip"]:
        from flux2_te.comfyui.clip import Clip

        asked = None if recipe == "auto" else recipe
        if url := service_url.strip():
            return (Clip(EngineHolder(_served(url, precision, asked))),)
        return (Clip(EngineHolder(_local(clip_name, precision, gpu_memory, asked))),)
