import os
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from flux2_te.checkpoint.containers.synthetic import byte_tokenizer
from tests import references as ref
from tests.recipes import models


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    """For a recipe: its folder and diffusers' pipeline. `real` asks for the real tokenizer."""

    @cache
    def make(recipe, real=False):
        root, data = tmp_path_factory.mktemp("pipe"), os.environ.get("FLUX2_TE_TEST_DATA")
        words = Path(data, "qwen3-tokenizer") if real and data else root
        if words == root:
            (root / "tokenizer.json").write_bytes(byte_tokenizer())
        tokenizer = ref.load_tokenizer(words)
        if words == root or recipe != "z-image":  # Qwen3-VL's own template is not at hand
            tokenizer.chat_template = models.TEMPLATE
        size = {"vocab_size": 272 if words == root else 151936}
        if recipe == "z-image":
            model = ref.random_model(dtype=torch.float32, **models.SIZES, **size)
        else:
            model = models.random_vl(**size)
        definition = (words / "tokenizer.json").read_bytes()
        folder = models.save_pipeline_folder(root / "model", recipe, model, definition)
        pipe = models.pipeline(recipe, tokenizer, model)
        return SimpleNamespace(folder=folder, pipe=pipe, tokenizer=tokenizer, model=model)

    return make


@pytest.fixture(params=list(models.CLASSES))
def recipe(request):
    return request.param
