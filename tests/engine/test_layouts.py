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


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_dev_on_either_side(tmp_path, monkeypatch, backend, side):
    if backend == "triton":
        pytest.importorskip("triton", minversion=None if torch.cuda.is_available() else "3.7")
    model = ref.load_model(mistral.save(tmp_path, num_hidden_layers=3))
    file, prompts = tmp_path / "tokenizer.json", mistral.PROMPTS[1::2]
    truth = mistral.diffusers_embeds(model, file, prompts, TAPS, LENGTH, side)
    recipe = replace(DEV, layout=padded_right) if side == "right" else DEV
    monkeypatch.setitem(RECIPES, "other", replace(recipe, name="other", taps=TAPS))
    flags = {"max_length": LENGTH, "precision": "fp32", "batch_size": 3, "backend": backend}
    encoder = Encoder.load(tmp_path, recipe="other", **flags)
    assert encoder.embedder.spec.tokenize.prefix
    ref.assert_fp32_agrees(encoder.encode(prompts), truth, taps=2)
