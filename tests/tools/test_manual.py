"""Runs the docs' recipes as they are written, with small models under the real ones' names."""

import re
import shlex
from pathlib import Path

import torch

from flux2_te.checkpoint.containers.synthetic import SHAPES
from flux2_te.checkpoint.opening import open_checkpoint
from flux2_te.config.shapes import PUBLISHED
from tests import references as ref

ROOT = Path(__file__).parents[2]


def blocks(language, *pages):
    text = "".join((ROOT / page).read_text("utf-8") for page in pages)
    return re.findall(rf"(?s)```{language}\n(.*?)```", text)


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
    pages = (f"docs/{name}.md" for name in ("diffusers", "comfyui", "training", "tools"))
    for line in "".join(blocks("sh", *pages)).splitlines():
        program, *arguments = shlex.split(line.replace("klein-4b", "tiny"), comments=True)
        assert program == "python" or cli(*arguments).code == 0, line  # pip is left out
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
    exec(blocks("python", "docs/diffusers.md")[1], names)
    assert names["pipe"].do_classifier_free_guidance and Image.open("fox.png").size == (512, 512)


def test_the_program_with_attach_runs(folder, monkeypatch):
    from diffusers import Flux2KleinPipeline

    monkeypatch.setattr("flux2_te.spec.open_checkpoint", lambda _: open_checkpoint("tiny"))
    parts = ref.image_model_parts(3 * SHAPES["tiny"].hidden, halvings=5)
    pipe = Flux2KleinPipeline(text_encoder=None, tokenizer=None, **parts)
    pipe.save_pretrained("black-forest-labs/FLUX.2-klein-4B")
    exec(blocks("python", "docs/diffusers.md")[0], names := {})
    assert names["pipe"].dtype == torch.bfloat16 and names["image"].size == (512, 512)


def test_the_readmes_program_runs(folder, qwen, computed):
    from diffusers import Flux2KleinPipeline

    parts = ref.image_model_parts(3 * ref.SMALL["hidden_size"], halvings=5)
    encoder, tokenizer = ref.load_model(qwen), ref.load_tokenizer(qwen)
    pipe = Flux2KleinPipeline(text_encoder=encoder, tokenizer=tokenizer, **parts)
    pipe.to(torch.bfloat16).save_pretrained("black-forest-labs/FLUX.2-klein-4B")
    exec(blocks("python", "README.md")[0], names := {})
    assert computed and names["image"].size == (512, 512)


def test_every_link_between_pages_leads_to_a_page_and_a_heading():
    def anchors(page):
        headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
        return {"", *(re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings)}

    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"]\(([\w./-]*\.md|)#?([\w-]*)\)", page.read_text("utf-8")):
            target = page.parent / name if name else page
            if not target.exists() or anchor not in anchors(target):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert broken == []
