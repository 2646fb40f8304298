"""A stand-in for the little of ComfyUI that the node uses."""

import json
import sys
from types import SimpleNamespace

import pytest

from flux2_te.checkpoint.containers.synthetic import byte_tokenizer
from flux2_te.comfyui import NODE_CLASS_MAPPINGS
from tests import references as ref


@pytest.fixture
def weights(tmp_path, monkeypatch):
    """Its text_encoders folder. No hub can be reached."""
    root = tmp_path / "ComfyUI"
    folder = root / "models/text_encoders"
    folder.mkdir(parents=True)
    ref.save_as_merges(json.loads(byte_tokenizer()), root / "comfy/text_encoders/qwen25_tokenizer")
    paths = SimpleNamespace(
        __file__=str(root / "folder_paths.py"),
        get_folder_paths=lambda kind: [str(root / "models" / kind)],
        get_filename_list=lambda kind: [
            str(file.relative_to(folder))
            for file in (root / "models" / kind).rglob("*.*")
            if file.suffix in (".safetensors", ".pt")
        ],
        get_full_path=lambda kind, name: (
            str(file) if (file := root / "models" / kind / name).is_file() else None
        ),
    )
    monkeypatch.setitem(sys.modules, "folder_paths", paths)
    monkeypatch.setattr("flux2_te.checkpoint.sources.Hub.find", None)
    return folder


@pytest.fixture
def load_clip(weights):
    """Runs the node as ComfyUI does."""
    import torch

    node = NODE_CLASS_MAPPINGS["Flux2TELoader"]

    @torch.inference_mode()
    def load(clip_name="klein.safetensors", **inputs):
        (clip,) = getattr(node(), node.FUNCTION)(clip_name=clip_name, **inputs)
        return clip

    return load
