"""`attach` on the modular pipelines and Z-Image Omni, against each with its own text encoder."""

import copy
import pickle

import diffusers
import pytest
import torch
from diffusers.modular_pipelines.qwenimage21.encoders import QwenImage21TextEncoderStep
from PIL import Image

from flux2_te import Encoder, Flux2TEError
from tests.recipes.test_rows import images

PICTURE = Image.effect_mandelbrot((64, 64), (-2, -1, 1, 1), 50).convert("RGB")
PROMPTS = ["a red fox", "an owl " * 9]
GUIDED = {"negative_prompt": ["", "blur"]}


def pipeline(kind, plain, own):
    """With the parts of the `plain` pipeline, and its text encoder and tokenizer if `own`."""
    words = ("text_encoder", "tokenizer", "processor")
    parts = {
        name: part if own or name not in words else None for name, part in plain.components.items()
    }
    if kind.endswith("Pipeline"):
        return getattr(diffusers, kind)(**parts, siglip=None, siglip_processor=None)
    pipe = getattr(diffusers, kind)().init_pipeline()
    pipe.update_components(**{name: part for name, part in parts.items() if part is not None})
    if "guider" in pipe.components:
        pipe.update_components(guider=diffusers.ClassifierFreeGuidance(3.0))
    return pipe


@pytest.mark.parametrize(
    ("recipe", "kind", "more"),
    [
        ("z-image", "ZImageAutoBlocks", GUIDED | {"max_sequence_length": 64}),
        ("z-image", "ZImageOmniPipeline", GUIDED | {"max_sequence_length": 64}),
        ("krea-2", "Krea2AutoBlocks", GUIDED | {"max_sequence_length": 64}),
        ("krea-2", "Krea2TurboAutoBlocks", {"max_sequence_length": 64}),
        ("qwen-image-2.1", "QwenImage21AutoBlocks", GUIDED),
        ("qwen-image-2.1", "QwenImage21TurboAutoBlocks", {}),
    ],
)
def test_the_same_image(made, monkeypatch, recipe, kind, more):
    case = made(recipe)
    if recipe == "krea-2":  # diffusers' two counts are those of the real tokenizer
        for name in ("start_idx", "num_suffix_tokens"):
            monkeypatch.setattr(
                f"diffusers.modular_pipelines.krea2.encoders._PROMPT_TEMPLATE_ENCODE_{name.upper()}",
                getattr(case.pipe, f"prompt_template_encode_{name}"),
            )
    encoder = Encoder.load(case.folder, precision="fp32")
    ours = encoder.attach(pipeline(kind, case.pipe, own=False))

    def image(pipe, prompts):  # Z-Image's own functions write to their lists
        return images(pipe, list(prompts), num_images_per_prompt=2, **copy.deepcopy(more))

    found = image(ours, PROMPTS)
    moved = (image(ours, ["a hound, " * 3] * 2) - found).abs().max()
    difference = (image(pipeline(kind, case.pipe, own=True), PROMPTS) - found).abs().max()
    assert difference < min(1e-5, moved / 10)


@pytest.mark.parametrize(
    ("recipe", "kind"),
    [
        ("z-image", "ZImageOmniPipeline"),
        ("qwen-image-2.1", "QwenImage21AutoBlocks"),
        ("qwen-image-2.1", "QwenImage21TurboAutoBlocks"),
    ],
)
def test_images_are_refused(made, recipe, kind):
    pipe = Encoder.load(made(recipe).folder).attach(pipeline(kind, made(recipe).pipe, own=False))
    with pytest.raises(Flux2TEError, match="prompts with images"):
        images(pipe, "a fox", image=[PICTURE])


def test_a_text_block_alone_copied_and_attached_again(made, computed):
    case = made("qwen-image-2.1")
    block = QwenImage21TextEncoderStep()
    encoder = Encoder.load(case.folder, precision="fp32")
    pipe, other = encoder.attach(block.init_pipeline()), block.init_pipeline()
    other.update_components(text_encoder=case.model, processor=case.pipe.processor)
    truth = other(prompt="a fox", output="prompt_embeds")
    assert not computed
    for each in (copy.deepcopy(pipe), pickle.loads(pickle.dumps(pipe)), encoder.attach(pipe)):
        found = each(prompt="a fox", output="prompt_embeds")
        torch.testing.assert_close(found, truth, rtol=1e-4, atol=1e-4)


def test_a_look_at_the_blocks_copies_no_model(made, monkeypatch):
    case, copied = made("z-image"), []
    pipe = Encoder.load(case.folder).attach(pipeline("ZImageAutoBlocks", case.pipe, own=False))
    monkeypatch.setattr(type(pipe.transformer), "__deepcopy__", lambda *_: copied.append(1), False)
    assert "text_encoder" in pipe.blocks.sub_blocks and not copied
