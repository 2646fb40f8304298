"""Runs the docs' recipes as they are written, with small models under the real ones' names."""

import re
import shlex
from pathlib import Path

import torch

from flux2_te.checkpoint.containers.synthetic import SHAPES
from flux2_te.config.shapes import PUBLISHED
from flux2_te.spec import open_checkpoint
from tests import references as ref

PAGE = (Path(__file__).parents[2] / "docs/tools.md").read_text("utf-8")


def test_every_recipe_runs(cli, monkeypatch):
    from diffusers import Flux2KleinPipeline
    from PIL import Image

    monkeypatch.setenv("FLUX2_TE_MODEL", "tiny")
    monkeypatch.setitem(PUBLISHED, "klein-4b", SHAPES["tiny"])
    Path("ComfyUI/models/embeddings").mkdir(parents=True)
    Path("images").mkdir()
    Path("images/a.png").touch()
    Path("images/a.txt").write_text("a cat")
    dataset = {"image_directory": "images", "caption_extension": ".txt", "cache_directory": "mine"}
    Path("dataset.toml").write_text(
        "[[datasets]]\n" + "".join(f"{k}={v!r}\n" for k, v in dataset.items())
    )
    for line in "".join(re.findall(r"(?s)```sh\n(.*?)```", PAGE)).splitlines():
        assert cli(*shlex.split(line.replace("klein-4b", "tiny"), comments=True)[1:]).code == 0, (
            line
        )
    folders = (
        "ComfyUI/models/embeddings",
        "images/cache",
        "images/_t_e_cache",
        "cache/text",
        "mine",
    )
    assert [len(list(Path(folder).glob("[!.]*"))) for folder in folders] == [1, 1, 2, 2, 1]

    parts = ref.image_model_parts(3 * SHAPES["tiny"].hidden, halvings=5)
    pipe = Flux2KleinPipeline(text_encoder=None, tokenizer=None, **parts)
    pipe.to(torch.bfloat16).save_pretrained("black-forest-labs/FLUX.2-klein-base-4B")
    names = {}
    exec(re.search(r"(?s)```python\n(.*?)```", PAGE)[1], names)
    assert names["pipe"].do_classifier_free_guidance and Image.open("fox.png").size == (512, 512)


def test_the_readmes_program_runs(folder, monkeypatch):
    from diffusers import Flux2KleinPipeline

    monkeypatch.setattr("flux2_te.spec.open_checkpoint", lambda _: open_checkpoint("tiny"))
    parts = ref.image_model_parts(3 * SHAPES["tiny"].hidden, halvings=5)
    pipe = Flux2KleinPipeline(text_encoder=None, tokenizer=None, **parts)
    pipe.save_pretrained("black-forest-labs/FLUX.2-klein-4B")
    readme, names = (Path(__file__).parents[2] / "README.md").read_text("utf-8"), {}
    exec(re.search(r"(?s)```python\n(.*?)```", readme)[1], names)
    assert names["pipe"].dtype == torch.bfloat16 and names["image"].size == (512, 512)
