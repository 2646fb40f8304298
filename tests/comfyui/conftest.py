import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from flux2_te.comfyui import NODE_CLASS_MAPPINGS
from tests import references as ref


@pytest.fixture
def comfy(tmp_path, monkeypatch):
    """The stand-in's `comfy.sd`. No hub can be reached."""
    monkeypatch.syspath_prepend(Path(__file__).with_name("small_comfyui"))
    import comfy.sd
    import folder_paths

    monkeypatch.setattr(folder_paths, "models", tmp_path / "models")
    monkeypatch.setattr(comfy.sd, "loaded", [])
    monkeypatch.setattr("flux2_te.checkpoint.sources.Hub.find", None)
    return sys.modules["comfy.sd"]


@pytest.fixture
def weights(comfy, tmp_path, qwen):
    """Its text_encoders folder, with klein.safetensors."""
    (folder := tmp_path / "models/text_encoders").mkdir(parents=True)
    save_file(ref.load_model(qwen).model.state_dict(prefix="model."), folder / "klein.safetensors")
    return folder


@pytest.fixture
def load_clip(weights):
    """Runs the node as ComfyUI does."""
    node = NODE_CLASS_MAPPINGS["Flux2TELoader"]

    @torch.inference_mode()
    def load(clip_name="klein.safetensors", **inputs):
        (clip,) = getattr(node(), node.FUNCTION)(clip_name=clip_name, **inputs)
        return clip

    return load


@pytest.fixture
def their_clip(comfy, weights):
    file = str(weights / "klein.safetensors")
    return lambda kind="FLUX2": comfy.load_clip([file], clip_type=comfy.CLIPType[kind])
