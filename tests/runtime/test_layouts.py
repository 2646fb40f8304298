"""A layout is data: dev runs on the unchanged runtime whichever side it pads."""

from dataclasses import replace

import pytest
import torch

from flux2_te import Encoder
from flux2_te.config.layouts import padded_right
from flux2_te.config.recipes import DEV, RECIPES
from tests import mistral
from tests import references as ref

TAPS, LENGTH = (1, 3), 240


@pytest.fixture(params=["torch", "triton"])
def encode(request, monkeypatch):
    backend = request.param
    if backend == "triton":
        pytest.importorskip("triton", minversion=None if torch.cuda.is_available() else "3.7")

    def run(recipe, folder, prompts, taps):
        recipe = replace(recipe, name="other", taps=taps)
        monkeypatch.setitem(RECIPES, "other", recipe)
        flags = {"max_length": LENGTH, "precision": "fp32", "batch_size": 3, "backend": backend}
        encoder = Encoder.load(folder, recipe="other", **flags)
        assert encoder._engine.spec.tokenize.prefix
        return encoder, encoder.encode(prompts)

    return run


@pytest.mark.parametrize("side", ["left", "right"])
def test_dev_on_either_side(encode, tmp_path, side):
    model = ref.load_model(mistral.save(tmp_path, num_hidden_layers=3))
    file, prompts = tmp_path / "tokenizer.json", mistral.PROMPTS[1::2]
    truth = mistral.diffusers_embeds(model, file, prompts, TAPS, LENGTH, side)
    recipe = replace(DEV, layout=padded_right) if side == "right" else DEV
    ref.assert_fp32_agrees(encode(recipe, tmp_path, prompts, TAPS)[1], truth, taps=2)
