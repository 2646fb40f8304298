"""diffusers' pipelines load with a `TextEncoder`, offload it, and draw the same images."""

import diffusers
import numpy as np
import pytest
import torch
import transformers

from flux2_te import TextEncoder
from tests import references as ref
from tests.hosts.transformers.conftest import assert_rows_agree

PROMPTS = ["a red fox", "a lighthouse on a cliff at dusk"]
pytestmark = pytest.mark.usefixtures("no_fallback")


def tokenizer_for(folder):
    (folder / "tokenizer.json").write_bytes(ref.byte_tokenizer())
    return ref.load_tokenizer(folder)


def save_ovis(folder):
    ref.random_model(dtype=torch.float32, num_hidden_layers=3).model.save_pretrained(folder / "e")
    sizes = {"num_layers": 1, "num_single_layers": 1, "attention_head_dim": 16}
    sizes |= {"in_channels": 16, "out_channels": 16, "num_attention_heads": 2}
    return diffusers.OvisImagePipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        diffusers.AutoencoderKL(block_out_channels=(8,), norm_num_groups=2, shift_factor=0.0),
        transformers.Qwen3Model.from_pretrained(folder / "e"),
        tokenizer_for(folder),
        diffusers.OvisImageTransformer2DModel(
            joint_attention_dim=48, axes_dims_rope=(4, 6, 6), **sizes
        ),
    )


def save_klein(folder):
    model = ref.random_model(dtype=torch.float32)
    parts = ref.image_model_parts(3 * 48)
    return diffusers.Flux2KleinPipeline(
        text_encoder=model, tokenizer=tokenizer_for(folder), **parts
    )


@pytest.mark.parametrize("make", [save_ovis, save_klein])
def test_a_pipeline_loads_with_it_and_draws_the_same_image(make, tmp_path):
    theirs = make(tmp_path)
    theirs.save_pretrained(tmp_path / "pipe")
    encoder = TextEncoder.from_pretrained(tmp_path / "pipe")
    ours = type(theirs).from_pretrained(tmp_path / "pipe", text_encoder=encoder).to("cpu")
    how = {"height": 16, "width": 16, "num_inference_steps": 2, "output_type": "np"}

    def draw(pipe, prompt):
        return pipe(prompt=prompt, generator=torch.Generator().manual_seed(0), **how).images

    truth = draw(theirs, PROMPTS[0])
    assert np.abs(draw(ours, PROMPTS[0]) - truth).max() < 1e-5
    assert np.abs(draw(ours, PROMPTS[1]) - truth).max() > 1e-4
    assert isinstance(ours.text_encoder, TextEncoder)


@pytest.mark.gpu
@pytest.mark.parametrize("offload", ["enable_model_cpu_offload", "enable_sequential_cpu_offload"])
def test_a_pipeline_that_offloads_its_models(offload, tmp_path):
    theirs = save_klein(tmp_path)
    theirs.save_pretrained(tmp_path / "pipe")
    encoder = TextEncoder.from_pretrained(tmp_path / "pipe")
    ours = type(theirs).from_pretrained(tmp_path / "pipe", text_encoder=encoder)
    getattr(ours, offload)()
    with torch.no_grad():
        assert_rows_agree(*(pipe.encode_prompt(PROMPTS)[0] for pipe in (ours, theirs.to("cuda"))))
    assert isinstance(encoder, TextEncoder)
