import re

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from tests import references as ref

SHORT = ("--max-length", 400)


def failures(result):
    return re.findall(r"(\d+) (text|pad) .*FAILED", result.out)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp8"])
def test_a_right_path_passes(cli, tmp_path, precision):
    # A prompt's pad rows err alike, so a mean over them needs some width to be steady.
    ref.save_random_model(tmp_path / "m", hidden_size=256, initializer_range=0.05)
    result = cli("verify", "--model", tmp_path / "m", "--precision", precision, *SHORT)
    assert result.code == 0 and "reference: transformers in fp32\n" in result.out, result
    assert len(re.findall(r"(?m)^ *(9|18|27) (text|pad) .* ok$", result.out)) == 6


def test_a_wrong_path_fails(cli, qwen, monkeypatch):
    from flux2_te.model.rotary import Rotary

    monkeypatch.setattr("flux2_te.model.rotary.Rotary", lambda cos, sin: Rotary(cos, -sin))
    result = cli("verify", "--model", qwen, *SHORT)
    assert result.code == 1 and len(failures(result)) == 6


@pytest.fixture(params=["fp32", "bf16"])
def stored(request, cli, own_qwen):
    """Writes a right file, and gives a function that spoils its embeddings and verifies it."""
    flags = ("--model", own_qwen, "--precision", request.param, "--max-length", 96)
    cli("encode", "a red fox", "-o", "fox.safetensors", *flags)

    def verify(spoil=lambda embeds, mask: embeds):
        with safe_open("fox.safetensors", "pt") as file:
            embeds = spoil(file.get_tensor("prompt_embeds"), file.get_tensor("attention_mask"))
            save_file({"prompt_embeds": embeds}, "spoilt.safetensors", file.metadata())
        return cli("verify", "spoilt.safetensors", "--model", own_qwen)

    return verify


def test_a_right_file_passes(stored):
    assert stored().code == 0


def test_zeroed_pad_rows_are_caught(stored):
    result = stored(lambda embeds, mask: embeds * mask[..., None])
    assert result.code == 1 and failures(result) == [("9", "pad"), ("18", "pad"), ("27", "pad")]


def test_wrong_taps_are_caught_under_a_right_label(stored, own_qwen):
    from flux2_te import Encoder

    other = Encoder.load(
        own_qwen, layers=(9, 19, 27), max_length=96, precision="fp32", dtype="bf16"
    )
    result = stored(lambda *_: other.encode("a red fox").prompt_embeds.cpu())
    assert result.code == 1 and failures(result) == [("18", "text"), ("18", "pad")]


def test_other_weights_are_caught(stored, own_qwen):
    ref.edit_tensor(own_qwen, "model.layers.20.mlp.up_proj.weight", lambda w: w.flip(0))
    result = stored()
    assert result.code == 1 and "made with other weights" in result.err
    assert failures(result) == [("27", "text"), ("27", "pad")]


def test_nan_is_caught(stored):
    assert len(failures(stored(lambda embeds, _: embeds * torch.nan))) == 6


def test_other_taps_than_the_recipes_must_be_asked_for(cli, refused):
    cli("encode", "a", "--model", "tiny", "--layers", "10,20,28", "--max-length", 40)
    assert "holds layers 10,20,28, not 9,18,27" in refused("verify", "a.safetensors")
    assert cli("verify", "a.safetensors", "--layers", "10,20,28").code == 0


@pytest.mark.parametrize("name", ["a.npy", "gone.safetensors", "a.txt"])
def test_a_file_without_prompts_is_refused(cli, refused, name):
    cli("encode", "a", "--model", "tiny", "--max-length", 40, "-o", "a.npy")
    assert name in refused("verify", name)


def test_devs_zeroed_pad_rows_are_caught(cli, tmp_path):
    from tests import mistral

    model = mistral.save(tmp_path / "dev", head_dim=128, hidden_size=256, initializer_range=0.05)
    cli("encode", "a", "--model", model, "--precision", "bf16", "--max-length", 256)
    assert cli("verify", "a.safetensors", "--model", model).code == 0
    with safe_open("a.safetensors", "pt") as file:
        embeds = file.get_tensor("prompt_embeds") * file.get_tensor("attention_mask")[..., None]
        save_file({"prompt_embeds": embeds}, "b.safetensors", file.metadata())
    assert failures(cli("verify", "b.safetensors", "--model", model)) == [
        ("10", "pad"),
        ("20", "pad"),
        ("30", "pad"),
    ]


def test_a_wrong_mask_is_caught(cli, refused):
    cli("encode", "a", "--model", "tiny", "--max-length", 40)
    with safe_open("a.safetensors", "pt") as file:
        tensors = {
            "prompt_embeds": file.get_tensor("prompt_embeds"),
            "attention_mask": torch.ones(1, 40).long(),
        }
        save_file(tensors, "b.safetensors", file.metadata())
    assert "attention_mask" in refused("verify", "b.safetensors")


def test_the_limit_leaves_room_for_kernels_that_round_as_transformers_does(cli, monkeypatch):
    from flux2_te.model.torch_ops import TorchOps

    with monkeypatch.context() as patch:
        patch.setattr("flux2_te.engine.engine.TorchOps", lambda config, **_: TorchOps(config))
        flags = ("--model", "tiny", "--precision", "bf16", "--backend", "torch", "--max-length", 40)
        cli("encode", "a", *flags)
    assert cli("verify", "a.safetensors").code == 0


@pytest.mark.parametrize("flag", [("--max-length", 41), ("--precision", "fp8")])
def test_a_flag_that_a_file_settles_is_refused(cli, refused, flag):
    cli("encode", "a", "--model", "tiny", "--max-length", 40, "--layers", 1)
    assert "was made with" in refused("verify", "a.safetensors", "--layers", 1, *flag)
    assert "described as it is" in refused("inspect", "a.safetensors", *flag)
