"""This folder stands in for ComfyUI. It has the names that the node uses, over transformers."""

from pathlib import Path

models = Path()


def get_folder_paths(kind):
    return [str(models / kind)]


def get_filename_list(kind):
    files = (models / kind).rglob("*.*")
    return [str(f.relative_to(models / kind)) for f in files if f.suffix in (".safetensors", ".pt")]


def get_full_path(kind, name):
    return str(file) if (file := models / kind / name).is_file() else None
