"""What the node asks of ComfyUI: its files, its kinds of encoder and its card's memory."""

import math
import os
from pathlib import Path

import torch

from flux2_te.errors import Flux2TEError


def weight_files() -> list[str]:
    """Lists the text encoders' files by ComfyUI's names. Its own list leaves out GGUF files."""
    import folder_paths

    names = set(folder_paths.get_filename_list("text_encoders"))
    for root in folder_paths.get_folder_paths("text_encoders"):
        for folder, _, files in os.walk(root, followlinks=True):
            names.update(os.path.relpath(Path(folder, file), root) for file in files)
    return sorted(
        name for name in names if name.lower().endswith((".safetensors", ".sft", ".gguf"))
    )


def weight_path(name: str) -> str:
    import folder_paths

    path = folder_paths.get_full_path("text_encoders", name)
    if path is None:
        raise Flux2TEError(
            f"{name!r} is not in ComfyUI's models/text_encoders. Put the text encoder "
            "there, or give service_url"
        )
    return str(path)


def embedding_folders() -> list[str]:
    import folder_paths

    return folder_paths.get_folder_paths("embeddings")


def clip_types() -> list[str]:
    """Returns the choices of Load CLIP's `type`, from either form of a node's inputs."""
    import nodes

    choices, *more = nodes.NODE_CLASS_MAPPINGS["CLIPLoader"].INPUT_TYPES()["required"]["type"]
    return list(more[0]["options"] if choices == "COMBO" else choices)


class ComfyUI:
    """The engine's `HostProgram`: the memory that ComfyUI's models hold, and its Cancel button."""

    def check_cancelled(self) -> None:
        import comfy.model_management

        comfy.model_management.throw_exception_if_processing_interrupted()

    def evictable_bytes(self, device: str) -> int:
        """With dynamic VRAM, weights fill the card, and go as soon as anyone allocates."""
        import comfy.memory_management

        if not getattr(comfy.memory_management, "aimdo_enabled", False):
            return 0
        import comfy_aimdo.model_vbar

        return comfy_aimdo.model_vbar.vbars_analyze(torch.device(device).index)

    def make_room(self, size: int, device: str) -> None:
        import comfy.model_management

        comfy.model_management.free_memory(size, torch.device(device))

    def make_room_to_work(self, device: torch.device) -> None:
        """Unloads models, unless the card has what ComfyUI reserves for any model's work."""
        import comfy.model_management as management

        needed = management.minimum_inference_memory()
        evictable = self.evictable_bytes(f"cuda:{device.index or 0}")
        if management.get_free_memory(device) + evictable < needed:
            management.free_memory(needed, device)

    def pinnable_bytes(self) -> float:
        """ComfyUI keeps under what Windows lets a process pin, and its user may allow nothing."""
        import comfy.model_management as management

        limit = getattr(management, "MAX_PINNED_MEMORY", math.inf)
        return max(limit - getattr(management, "TOTAL_PINNED_MEMORY", 0), 0)

    def count_pinned(self, change: int) -> None:
        import comfy.model_management as management

        if hasattr(management, "TOTAL_PINNED_MEMORY"):
            management.TOTAL_PINNED_MEMORY += change
