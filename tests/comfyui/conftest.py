import json
import os
import sys
from functools import wraps
from importlib import import_module
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from flux2_te.comfyui import NODE_CLASS_MAPPINGS, switch
from tests import references as ref


@pytest.fixture(scope="session")
def comfyui_folder():
    if not os.environ.get("FLUX2_TE_TEST_COMFYUI"):
        pytest.skip("FLUX2_TE_TEST_COMFYUI does not name a clone of ComfyUI")
    return Path(os.environ["FLUX2_TE_TEST_COMFYUI"]).resolve()


@pytest.fixture(scope="session")
def comfy(comfyui_folder):
    """The real ComfyUI's package, on the CPU, where its encoder computes in fp32."""
    sys.path.insert(0, str(comfyui_folder))
    import_module("comfy.cli_args").args.cpu = True
    import_module("nodes")
    import_module("tests.comfyui.small_models")
    switch.install()
    return sys.modules["comfy"]


@pytest.fixture(scope="session")
def klein(tmp_path_factory, comfyui_folder):
    """A small random model with the real vocabulary, and the tokenizer that ComfyUI ships."""
    from transformers import Qwen2Tokenizer

    folder = tmp_path_factory.mktemp("klein")
    model = ref.random_model(vocab_size=151936, tie_word_embeddings=True)
    model.save_pretrained(folder / "model")
    save_file(model.model.state_dict(prefix="model."), folder / "klein.safetensors")
    shipped = comfyui_folder / "comfy/text_encoders/qwen25_tokenizer"
    tokenizer = Qwen2Tokenizer.from_pretrained(shipped).backend_tokenizer
    tokenizer.save(str(folder / "model/tokenizer.json"))
    return folder / "model"


@pytest.fixture
def weights(comfy, klein, settings, tmp_path, monkeypatch):
    """ComfyUI's text_encoders folder, with klein.safetensors. No hub can be reached."""
    import folder_paths

    folder = tmp_path / "text_encoders"
    folder.mkdir()
    (folder / "klein.safetensors").write_bytes(klein.with_name("klein.safetensors").read_bytes())
    places = [str(folder)], folder_paths.supported_pt_extensions
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "text_encoders", places)
    monkeypatch.setattr(folder_paths, "filename_list_cache", {})
    monkeypatch.setattr("flux2_te.checkpoint.sources.Hub.find", None)
    return folder


@pytest.fixture
def their_runs(comfy, monkeypatch):
    """The trunks whose own layers ComfyUI has run, but for our check on a miniature."""
    trunk_class = comfy.text_encoders.llama.Llama2_
    forward = trunk_class.forward
    runs = []

    @wraps(forward)
    def noting(trunk, *values, **named):
        if trunk.config.vocab_size > 8:
            runs.append(trunk)
        return forward(trunk, *values, **named)

    monkeypatch.setattr(trunk_class, "forward", noting)
    return runs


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
def their_clip(weights):
    import nodes

    @torch.inference_mode()
    def load(kind="flux2", clip_name="klein.safetensors"):
        return nodes.CLIPLoader().load_clip(clip_name, kind)[0]

    return load


@pytest.fixture
def settings(comfy, tmp_path, monkeypatch):
    """Saves flux2-te's settings as ComfyUI's page does. There are none to begin with."""
    import folder_paths

    monkeypatch.setattr(folder_paths, "user_directory", str(tmp_path / "user"))
    file = tmp_path / "user/default/comfy.settings.json"
    file.parent.mkdir(parents=True)

    def save(**chosen):
        file.write_text(json.dumps({f"flux2-te.{name}": value for name, value in chosen.items()}))

    return save


@pytest.fixture
def reports(monkeypatch):
    """The lines that are sent to ComfyUI's page."""
    lines = []
    monkeypatch.setattr("flux2_te.comfyui.reports._send", lambda text, **_: lines.append(text))
    return lines
