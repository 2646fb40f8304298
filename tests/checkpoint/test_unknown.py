"""Files that we cannot read, and a tokenizer that the hub cannot give."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from flux2_te import Flux2TEError
from flux2_te.checkpoint.opening import open_checkpoint
from flux2_te.config.recipes import DEV, KLEIN
from tests import references as ref


@pytest.fixture
def file(tmp_path):
    (tmp_path / "own").mkdir()
    model = ref.random_model(num_hidden_layers=2).model
    save_file(model.state_dict(prefix="model."), tmp_path / "own/m.safetensors")
    return tmp_path / "own/m.safetensors"


@pytest.mark.parametrize("layer", ["layers.0.self_attn.q_proj", "layers.1.mlp.up_proj"])
@pytest.mark.parametrize(
    ("part", "message"),
    [
        ("weight._data._data", "is optimum-quanto in 2 or 4 bits"),
        ("codes", "stored as .*codes, in a quantisation, which is not implemented"),
        ("weight_scale", "is missing"),
        ("_weight_qdata", "stored as .*_weight_qdata, in a quantisation"),
    ],
)
def test_an_unknown_quantisation_is_no_missing_tensor(file, layer, part, message):
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    tensors[f"model.{layer}.{part}"] = tensors.pop(f"model.{layer}.weight").to(torch.int8)
    tensors[f"model.{layer}._weight_scale"] = torch.ones(1)  # which is stored first
    save_file(tensors, file)
    with pytest.raises(Flux2TEError, match=message):
        open_checkpoint(str(file)).tensors(2)


def test_offline_the_tokenizer_comes_from_any_true_copy_in_the_cache(
    file, data, tmp_path, monkeypatch
):
    def offline(*_):
        raise Flux2TEError("offline")

    monkeypatch.setattr("flux2_te.checkpoint.hub.Hub.find", offline)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    real, checkpoint = data / "qwen3-tokenizer/tokenizer.json", open_checkpoint(str(file))
    for owner in "ab":
        (tmp_path / f"hub/models--{owner}--m/snapshots/1").mkdir(parents=True)
    edited = real.read_bytes().replace(b"<think>", b"<thunk>")
    (tmp_path / "hub/models--a--m/snapshots/1/tokenizer.json").write_bytes(edited)
    with pytest.raises(Flux2TEError, match="offline"):
        checkpoint.tokenizer(KLEIN)
    shutil.copy(real, tmp_path / "hub/models--b--m/snapshots/1")
    assert checkpoint.tokenizer(KLEIN)[0] == real.read_bytes()
    with pytest.raises(Flux2TEError, match="offline"):
        checkpoint.tokenizer(DEV)
