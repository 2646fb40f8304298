import json

import pytest
import torch

import flux2_te
from flux2_te import Encoder
from tests import mistral
from tests import references as ref

FLAGS = ("--layers", "1,2", "--max-length", 200, "--precision", "fp32", "--dtype", "fp32")


@pytest.fixture
def dev(tmp_path):
    return mistral.save(tmp_path / "dev", num_hidden_layers=3)


def test_each_side_is_transformers_and_has_its_own_cache(dev, cli, folder):
    (folder / "p.json").write_text(json.dumps(mistral.PROMPTS))
    job = ("encode", "--file", "p.json", "-o", "out/", "--model", dev, *FLAGS)
    assert "4 encoded" in cli(*job).err
    for side, encoded in (("left", 0), ("right", 4)):
        file, model = dev / "tokenizer.json", ref.load_model(dev)
        truth = mistral.diffusers_embeds(model, file, taps=(1, 2), length=200, side=side)
        encoder = Encoder.load(dev, layers=(1, 2), max_length=200, precision="fp32", pad_side=side)
        ref.assert_fp32_agrees(out := encoder.encode(mistral.PROMPTS), truth, 2)
        assert out.attention_mask[0, 0] == (side == "right")
        assert f"{encoded} encoded" in cli(*job, "--pad-side", side).err
        stored = flux2_te.load("out")[0]
        assert torch.equal(stored["attention_mask"], out.attention_mask[0].cpu())
        file = next((folder / "out").glob("*.safetensors"))
        assert cli("verify", file, "--layers", "1,2", "--model", dev).code == 0


@pytest.mark.filterwarnings("error:.*pad:flux2_te.Flux2TEWarning")
@pytest.mark.parametrize(
    ("settings", "flags", "side"),
    [
        (None, {}, "left"),
        ({}, {}, "left"),
        ({"padding_side": "right"}, {}, "right"),
        ({"padding_side": "right"}, {"recipe": "dev"}, "right"),
        ({"padding_side": "right"}, {"pad_side": "left"}, "left"),
    ],
)
def test_the_side_is_the_tokenizer_configs_and_else_the_left(dev, settings, flags, side):
    if settings is not None:
        (dev / "tokenizer_config.json").write_text(json.dumps(settings))
    encoder = Encoder.load(dev, layers=(1, 2), max_length=200, precision="fp32", **flags)
    file, model = dev / "tokenizer.json", ref.load_model(dev)
    truth = mistral.diffusers_embeds(model, file, taps=(1, 2), length=200, side=side)
    ref.assert_fp32_agrees(encoder.encode(mistral.PROMPTS), truth, 2)


def test_a_config_that_pads_klein_on_the_left_is_an_error(cli, refused, own_qwen):
    (own_qwen / "tokenizer_config.json").write_text('{"padding_side": "left"}')
    job = ("encode", "a", "--model", own_qwen, "--dry-run")
    assert "--pad-side right" in refused(*job)
    assert cli(*job, "--pad-side", "right").code == 0


def test_klein_has_one_side(refused):
    assert "padded on the right" in refused("encode", "a", "--model", "tiny", "--pad-side", "left")
