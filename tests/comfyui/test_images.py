"""Prompts with images in the real ComfyUI, against its own encoder."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from flux2_te import Flux2TEError
from tests.comfyui import vision
from tests.comfyui.test_node import assert_same, encode, generate

FILES = {
    "krea2": "qwen3vl_4b.safetensors",
    "mage": "qwen3vl_4b.safetensors",
    "boogu": "qwen3vl_8b.safetensors",
    "joyimage": "qwen3vl_8b.safetensors",
    "qwen_image": "qwen_2.5_vl.safetensors",
}
ALL_IN_ONE = "text_encoders.qwen3vl_4b.transformer."
IMAGE_MARK = "<|vision_start|><|image_pad|><|vision_end|>"


@pytest.fixture(scope="session")
def vision_files(comfy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("vision")
    vision.save_all(folder)
    return folder


@pytest.fixture
def pair(weights, vision_files, load_clip, their_clip):
    """Returns our CLIP and Load CLIP's."""
    for file in vision_files.iterdir():
        (weights / file.name).symlink_to(file)

    def load(kind, **inputs):
        return load_clip(FILES[kind], recipe=kind, **inputs), their_clip(kind, FILES[kind])

    return load


def tokens_with(clip, images):
    template = (
        "<|im_start|>system\n" + "Edit it. " * 12 + "<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n"
    )
    text = f"Picture: {IMAGE_MARK}" * len(images) + "make it a fox"
    return clip.tokenize(text, images=images, llama_template=template)


@pytest.mark.parametrize("kind", FILES)
def test_conditioning_is_load_clips_for_each_number_of_images(pair, their_runs, kind):
    ours, theirs = pair(kind)
    first = vision.image(1)
    cases = [[], [first], [vision.image(2)], [first, vision.image(3, 128, 64)]]
    results = [encode(ours, tokens_with(ours, images)) for images in cases]
    assert their_runs == [] and not torch.equal(results[1], results[2])
    for images, result in zip(cases, results, strict=True):
        assert_same(result, encode(theirs, tokens_with(theirs, images)))


@pytest.mark.parametrize("kind", ["krea2", "boogu"])
def test_text_generated_after_an_image_is_load_clips(pair, their_runs, kind):
    ours, theirs = pair(kind, precision="fp32")  # as Load CLIP's is on a CPU
    images = [vision.image(1), vision.image(2, 256, 256)]
    prompts = [ours.tokenize("Describe it", image=image) for image in images]
    written = [generate(ours, tokens) for tokens in prompts]
    assert their_runs == [] and written[0] != written[1]
    assert written == [generate(theirs, tokens) for tokens in prompts]


@pytest.mark.parametrize(
    ("kind", "architecture", "theta"), [("qwen_image", "qwen2vl", 1e6), ("krea2", "qwen3vl", 5e6)]
)
def test_a_gguf_file_takes_text_alone(pair, weights, load_clip, kind, architecture, theta):
    _, theirs = pair(kind)
    vision.save_as_gguf(load_file(weights / FILES[kind]), weights / "q.gguf", architecture, theta)
    ours = load_clip("q.gguf", recipe=kind)
    assert_same(encode(ours), encode(theirs))
    with pytest.raises(Flux2TEError, match="has no vision tower"):
        encode(ours, tokens_with(ours, [vision.image(1)]))


def save_all_in_one(weights):
    tensors = {}
    for name, tensor in load_file(weights / FILES["krea2"]).items():
        tensors[ALL_IN_ONE + name.replace("model.visual", "visual")] = tensor
    save_file(tensors, weights / "all.safetensors")
    return tensors


def test_the_tower_is_read_from_a_file_that_comfyui_cannot_load(pair, weights, load_clip):
    _, theirs = pair("krea2")
    tensors = save_all_in_one(weights)
    tokens = tokens_with(theirs, [vision.image(1)])
    ours = load_clip("all.safetensors", recipe="krea2")
    assert_same(encode(ours, tokens), encode(theirs, tokens))

    del tensors[f"{ALL_IN_ONE}visual.merger.linear_fc1.weight"]
    save_file(tensors, weights / "less.safetensors")
    with pytest.raises(Flux2TEError, match="has no vision tower"):
        encode(load_clip("less.safetensors", recipe="krea2"), tokens)


def test_the_tower_is_read_where_comfyui_makes_no_weights_until_it_loads_them(
    pair, weights, load_clip, comfy, monkeypatch
):
    _, theirs = pair("krea2")
    tokens = tokens_with(theirs, [vision.image(1)])
    expected = encode(theirs, tokens)
    save_all_in_one(weights)
    with monkeypatch.context() as on_windows:
        on_windows.setattr(comfy.model_management, "WINDOWS", True)
        on_windows.setattr(comfy.memory_management, "aimdo_enabled", True)
        ours = load_clip("all.safetensors", recipe="krea2")
    assert_same(encode(ours, tokens), expected)


def test_a_lora_that_another_clone_left_on_the_tower_does_not_count(pair, their_runs):
    ours, theirs = pair("krea2")
    other = ours.clone()
    weight = "qwen3vl_4b.transformer.visual.merger.linear_fc2.weight"
    assert other.add_patches({weight: ("diff", (torch.ones(32, 128),))})
    tokens = tokens_with(ours, [vision.image(1)])
    patched = encode(other, tokens)
    expected = encode(theirs, tokens)
    assert_same(encode(ours, tokens), expected)
    assert len(their_runs) == 2 and not torch.allclose(patched, expected)
