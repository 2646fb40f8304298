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
        assert (
            cli("verify", next((folder / "out").glob("*.safetensors")), "--layers", "1,2").code == 0
        )


@pytest.mark.parametrize(
    ("settings", "flags", "warning"),
    [
        (None, (), "no tokenizer config says"),
        ({}, (), "no tokenizer config says"),
        ({"padding_side": "right"}, (), "tokenizer_config.json pads on the right"),
        ({"padding_side": "left"}, (), None),
        ({}, ("--pad-side", "left"), None),
    ],
)
def test_the_default_is_warned_of_unless_the_config_agrees(dev, cli, settings, flags, warning):
    if settings is not None:
        (dev / "tokenizer_config.json").write_text(json.dumps(settings))
    error = cli("encode", "a", "--model", dev, "--dry-run", *FLAGS, *flags).err
    assert ("--pad-side" in error) == bool(warning) and (warning or "") in error


def test_klein_has_one_side(refused):
    assert "padded on the right" in refused("encode", "a", "--model", "tiny", "--pad-side", "left")
