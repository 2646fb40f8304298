"""What the node asks of ComfyUI: its weight files, its tokenizer and its device."""

import os
import sys
from pathlib import Path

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

    if (path := folder_paths.get_full_path("text_encoders", name)) is None:
        raise Flux2TEError(
            f"{name!r} is not in ComfyUI's models/text_encoders. Put the text encoder "
            "there, or give service_url"
        )
    return str(path)


def qwen_tokenizer() -> str | None:
    import folder_paths

    folder = Path(folder_paths.__file__).parent / "comfy/text_encoders/qwen25_tokenizer"
    return str(folder) if folder.is_dir() else None


def device() -> str:
    """Returns the device that ComfyUI was started on, or the CPU if we cannot run there."""
    manager = sys.modules.get("comfy.model_management")
    found = manager.get_torch_device() if manager else "auto"
    return str(found) if str(found).partition(":")[0] in ("auto", "cuda", "mps") else "cpu"
