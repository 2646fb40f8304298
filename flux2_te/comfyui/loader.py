"""The node that stands in for Load CLIP."""

import math
from pathlib import Path
from typing import Any

from flux2_te.checkpoint.tensors import stamp_of
from flux2_te.client.service import Service
from flux2_te.comfyui import host
from flux2_te.config.options import PRECISIONS, check_choice, is_url
from flux2_te.config.run_settings import GpuMemory, RunSettings
from flux2_te.errors import Flux2TEError

_NO_FILE = "(none: use service_url)"
_UNCHOSEN = "(choose)"
# Load CLIP's type for each of our own recipes. Nobody would guess Z-Image's.
_TYPES = {"klein": "flux2", "dev": "flux2", "z-image": "lumina2", "krea-2": "krea2"}
_TYPES["qwen-image-2.1"] = "qwen_image"
_CHOOSE = (
    "choose a recipe: flux2 for klein and dev, z-image for Z-Image, krea2 for Krea 2, "
    "or else the type that the workflow's Load CLIP had"
)
_HOLD = "What stays on the GPU between prompts: none, all, or at most a size such as 4GiB."
_URL = "A running `flux2-te serve`, such as http://127.0.0.1:8000, in place of clip_name."
_RECIPE = "The image model, as Load CLIP's type. klein and Z-Image share a file, and differ here."


def _clip_type(recipe: str) -> str:
    kind = _TYPES.get(recipe, recipe)
    if kind not in host.clip_types():
        raise Flux2TEError(f"this ComfyUI's Load CLIP has no type {kind!r}; {_CHOOSE}")
    return kind


class Flux2TELoader:
    CATEGORY = "model/loaders"
    DESCRIPTION = (
        "Load CLIP for Qwen and Mistral encoders, which leaves the GPU to the image model."
    )
    FUNCTION = "load_clip"
    RETURN_TYPES = ("CLIP",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        recipes = list(dict.fromkeys([_UNCHOSEN, "flux2", "z-image", *sorted(host.clip_types())]))
        return {
            "required": {"clip_name": (host.weight_files() or [_NO_FILE],)},
            "optional": {
                "precision": (list(PRECISIONS), {"default": "auto"}),
                "gpu_memory": ("STRING", {"default": "none", "tooltip": _HOLD}),
                "service_url": ("STRING", {"default": "", "tooltip": _URL}),
                "recipe": (recipes, {"default": _UNCHOSEN, "tooltip": _RECIPE}),
                "device": (["default", "cpu"], {"default": "default", "advanced": True}),
            },
        }

    @classmethod
    def VALIDATE_INPUTS(cls, clip_name: object, recipe: object = None) -> bool:
        """Leaves both to loading: a service needs no file, and a recipe has several names."""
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
        device: str = "default",
    ) -> tuple[Any]:
        """Returns the CLIP. The recipe "auto" is FLUX.2, or what a service runs."""
        from flux2_te.comfyui.loading import NodeInputs, from_file, from_service

        check_choice("--precision", precision, PRECISIONS)
        memory = GpuMemory.parse(gpu_memory, "gpu_memory")
        settings = RunSettings(precision=precision, batch_size=1, gpu_memory=memory)
        url = service_url.strip()
        if url:
            if not is_url(url):
                raise Flux2TEError("service_url must begin with http:// or https://")
            served = Service(url)
            name = served.recipe.name.removesuffix("-right").removesuffix("-simpletuner")
            kind = _clip_type(name if recipe in ("auto", _UNCHOSEN) else recipe)
            return (from_service(served, NodeInputs(kind, device, settings)),)
        if recipe == _UNCHOSEN:
            raise Flux2TEError(_CHOOSE)
        inputs = NodeInputs(_clip_type("flux2" if recipe == "auto" else recipe), device, settings)
        return (from_file(host.weight_path(clip_name), inputs, is_chosen=recipe != "auto"),)
