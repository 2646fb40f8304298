"""`attach`, against the same pipeline with its own text encoder."""

import copy
import gc
import pickle
import weakref
from dataclasses import replace

import diffusers
import pytest
import torch
from PIL import Image

from flux2_te import Encoder, Flux2TEError, Flux2TEWarning
from tests import mistral
from tests import references as ref

WIDTH = 3 * ref.SMALL["hidden_size"]
PICTURE = Image.effect_mandelbrot((64, 64), (-2, -1, 1, 1), 50).convert("RGB")
MASK = Image.linear_gradient("L").resize((64, 64))
CALL = {"height": 64, "width": 64, "num_inference_steps": 2, "output_type": "pt"}


@pytest.fixture(scope="module")
def encoder(qwen):
    return Encoder.load(qwen, precision="fp32")


@pytest.fixture(scope="module")
def own(qwen):
    return {"text_encoder": ref.load_model(qwen), "tokenizer": ref.load_tokenizer(qwen)}


@pytest.fixture(scope="module")
def dev(tmp_path_factory):
    folder = mistral.save(tmp_path_factory.mktemp("dev"))
    tokenizer = mistral.load_tokenizer(folder / "tokenizer.json")
    parts = {"text_encoder": ref.load_model(folder), "tokenizer": tokenizer}
    return Encoder.load(folder, precision="fp32"), parts


def pipeline(kind="Flux2KleinPipeline", width=WIDTH, text_encoder=None, tokenizer=None):
    parts = ref.image_model_parts(width, halvings=3)
    parts |= {"text_encoder": text_encoder, "tokenizer": tokenizer}
    if kind.endswith("Blocks"):
        pipe = getattr(diffusers, kind)().init_pipeline()
        pipe.update_components(**{name: part for name, part in parts.items() if part is not None})
        return pipe
    return getattr(diffusers, kind)(**parts)


def images(pipe, **arguments):
    arguments = CALL | {"generator": torch.Generator().manual_seed(0)} | arguments
    if isinstance(pipe, diffusers.ModularPipeline):
        return pipe(**arguments, output="images")
    return pipe(**arguments).images


def assert_same_images(encoder, own, kind, **arguments):
    pipe = encoder.attach(pipeline(kind))
    expected = images(pipeline(kind, **own), **arguments)
    assert (images(pipe, **arguments) - expected).abs().max() < 1e-5
    other = ["an owl, " * 9] * len(arguments["prompt"])
    assert (images(pipe, **arguments | {"prompt": other}) - expected).abs().max() > 1e-4


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("Flux2KleinPipeline", {"num_images_per_prompt": 2, "guidance_scale": 4.0}),
        ("Flux2KleinPipeline", {"max_sequence_length": 36}),
        ("Flux2KleinKVPipeline", {"image": PICTURE}),
        ("Flux2KleinInpaintPipeline", {"image": PICTURE, "mask_image": MASK}),
        ("Flux2KleinAutoBlocks", {"num_images_per_prompt": 2}),
        ("Flux2KleinBaseAutoBlocks", {"max_sequence_length": 64}),
    ],
)
def test_kleins_images(encoder, own, kind, arguments):
    assert_same_images(encoder, own, kind, prompt=["a fox", "a hound in the snow"], **arguments)


@pytest.mark.parametrize("kind", ["Flux2Pipeline", "Flux2AutoBlocks"])
def test_devs_images(dev, kind):
    """The two differ in their system message."""
    assert_same_images(*dev, kind, prompt=["a [IMG]fox", ""])


def test_a_longer_sequence_than_the_encoders_and_a_cut(encoder, own):
    ours, theirs = encoder.attach(pipeline()), pipeline(**own)
    with pytest.warns(Flux2TEWarning, match="is cut to 600"):
        found = ours.encode_prompt(["x" * 550, "y" * 600], max_sequence_length=600)
    expected = theirs.encode_prompt(["x" * 550, "y" * 600], max_sequence_length=600)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


def test_it_follows_the_pipelines_dtype(encoder):
    pipe = encoder.attach(pipeline())
    assert images(pipe, prompt="a fox").dtype == torch.float32
    assert images(pipe.to(torch.bfloat16), prompt="a fox").dtype == torch.bfloat16
    assert pipe.encode_prompt("a fox", device=torch.device("meta"))[0].is_meta


def test_the_negative_and_other_recent_prompts_are_computed_once(encoder, computed, monkeypatch):
    monkeypatch.setattr("flux2_te.hosts.recent.FOR_ONE_PERSON", 4 * 32 * WIDTH * 4)  # four prompts
    pipe = encoder.attach(pipeline())
    for n in range(9):
        for _ in range(2):
            images(pipe, prompt=f"fox {n}", guidance_scale=4.0, max_sequence_length=32)
    assert len(computed) == 10
    first = pipe.encode_prompt("fox 5", max_sequence_length=32)[0]
    assert len(computed) == 11
    expected = first.clone()
    first.zero_()
    assert torch.equal(pipe.encode_prompt("fox 5", max_sequence_length=32)[0], expected)
    assert pipe.encode_prompt("fox 0", max_sequence_length=33)[0].shape[1] == 33


def test_other_taps_are_followed_or_refused(qwen, encoder, own):
    taps = {"text_encoder_out_layers": (2, 5, 9)}
    with pytest.raises(Flux2TEError, match=r"text_encoder_out_layers is 2,5,9.*9,18,27"):
        images(encoder.attach(pipeline()), prompt="a", **taps)
    other = Encoder.load(qwen, precision="fp32", layers=(2, 5, 9))
    assert_same_images(other, own, "Flux2KleinPipeline", prompt=["a fox"], **taps)


def test_the_wrong_pipeline_is_refused_at_once(encoder, dev):
    with pytest.raises(Flux2TEError, match=rf"embeddings 192 wide.*gives {WIDTH}"):
        encoder.attach(pipeline(width=192))
    with pytest.raises(Flux2TEError, match="Flux2Pipeline needs an encoder for dev"):
        encoder.attach(pipeline("Flux2Pipeline"))
    with pytest.raises(Flux2TEError, match=r"needs a diffusers pipeline .* this str has none"):
        encoder.attach("a pipeline")


def test_a_prompt_is_upsampled_as_the_pipeline_would(dev, monkeypatch):
    from diffusers.pipelines.flux2.system_messages import SYSTEM_MESSAGE_UPSAMPLING_T2I
    from transformers import AutoModelForCausalLM

    from flux2_te.engine.decoder import Decoder

    write, asked = Decoder.generate, []

    def shortened(decoder, prompts, sampling, watch, numbers):
        asked.append((prompts, sampling))
        (ids,) = write(decoder, prompts, replace(sampling, max_new_tokens=6))
        watch(numbers[0], ids + [271] * 506)  # up to the limit, with an id that has no text

    monkeypatch.setattr(Decoder, "generate", shortened)
    ours, folder = dev[0].attach(pipeline("Flux2Pipeline")), dev[0].embedder.spec.checkpoint.folder
    (text,) = ours.upsample_prompt("a fox", temperature=1e-6)
    ((ids,), sampling), tokenizer = asked[0], mistral.load_tokenizer(folder / "tokenizer.json")
    turns = [{"content": [{"text": each}]} for each in (SYSTEM_MESSAGE_UPSAMPLING_T2I, "a fox")]
    assert list(ids) == tokenizer.apply_chat_template(turns, return_dict=True)["input_ids"]
    assert (sampling.max_new_tokens, sampling.top_k) == (512, 50)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    new = model.generate(torch.tensor([ids]), max_new_tokens=6)[0, len(ids) :].tolist()
    assert text == dev[0].embedder.spec.tokenize.text_of(new)
    upsampled = images(ours, prompt="a fox", caption_upsample_temperature=1e-6)
    assert (upsampled == images(ours, prompt=text)).all()
    with pytest.raises(Flux2TEError, match="prompts with images"):
        ours.upsample_prompt("a fox", images=[object()])


def test_a_dropped_pipeline_is_freed_without_the_collector(encoder):
    pipe = encoder.attach(pipeline())
    gc.disable()
    try:
        watch = weakref.ref(pipe)
        del pipe
        assert watch() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda p: pickle.loads(pickle.dumps(p))])
def test_a_copied_pipeline_follows_its_own_dtype(encoder, duplicate):
    pipe = encoder.attach(pipeline())
    assert images(duplicate(pipe).to(torch.bfloat16), prompt="a").dtype == torch.bfloat16


def test_a_pipelines_own_encoder_is_said_to_be_still_loaded(encoder, own, caplog):
    encoder.attach(pipeline())
    assert "still loaded" not in caplog.text
    encoder.attach(pipeline(**own))
    assert "text_encoder=None" in caplog.text
