"""The prompt code of every diffusers pipeline on our trunks runs its text on our layers."""

import re
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import diffusers
import pytest
import torch
import transformers

from flux2_te import Encoder, Flux2TEError, TextEncoder, attach
from flux2_te.checkpoint.containers.synthetic import byte_tokenizer
from flux2_te.config.recipes import DEV
from tests import mistral
from tests import references as ref
from tests.recipes.models import SIZES, TEMPLATE, Processor, random_vl

PROMPTS = ["a red fox", "a lighthouse on a cliff at dusk"]
CPU = torch.device("cpu")
# These name such a class, and are not ours: for its family or its music.
NOT_OURS = {"pan2", "minimax_music3"}


class TextProcessor(Processor):
    def __call__(self, images=None, **arguments):
        return self.tokenizer(**arguments)

    def create_mm_token_type_ids(self, batch):
        return [[0] * len(ids) for ids in batch]


def pipe(name, encoder, tokenizer, **settings):
    """A pipeline with no image model."""
    kind = getattr(diffusers, name)
    code = kind.__init__.__code__
    needed = code.co_varnames[1 : code.co_argcount - len(kind.__init__.__defaults__ or ())]
    parts = {"text_encoder": encoder, "tokenizer": tokenizer, "processor": TextProcessor(tokenizer)}
    return kind(**{name: parts.get(name) for name in needed}, **settings)


def modular(folder):
    return import_module(f"diffusers.modular_pipelines.{folder}.encoders")


def encode_prompt(name, *values, **named):
    return lambda *parts: pipe(name, *parts).encode_prompt(*values, **named)


def static(function, **named):
    return lambda encoder, tokenizer: function()(encoder, tokenizer, list(PROMPTS), **named)


def from_ids(folder):
    def encode(encoder, tokenizer):
        ids = tokenizer(PROMPTS[1]).input_ids
        embed = modular(folder).get_qwen3vl_prompt_embeds
        return embed(encoder, TextProcessor(tokenizer), ids, text_encoder_layer=30)

    return encode


def p_image(encoder, tokenizer):
    embed = modular("p_image_oss").get_p_image_oss_prompt_embeds
    return embed(encoder, torch.stack, TextProcessor(tokenizer), tokenizer(PROMPTS[1]).input_ids)


def anima(encoder, tokenizer):
    parts = SimpleNamespace(text_encoder=encoder, tokenizer=tokenizer)
    embed = modular("anima").AnimaTextEncoderStep._get_qwen_prompt_embeds
    return embed(parts, PROMPTS, 64, CPU, torch.float32)


def krea_2_blocks(encoder, tokenizer):
    step = modular("krea2").Krea2TextEncoderStep()
    parts = SimpleNamespace(text_encoder=encoder, tokenizer=tokenizer)
    return step._encode_prompt(parts, PROMPTS, 300, CPU)


def flux_3(encoder, tokenizer):
    embed = modular("flux3").Flux3TextEncoderStep._get_qwen3_vl_prompt_embeds
    return embed(encoder, Processor(tokenizer), PROMPTS[0])


def qwen_image_blocks(encoder, tokenizer):
    embed = modular("qwenimage21").get_qwenimage21_prompt_embeds
    return embed(encoder, TextProcessor(tokenizer), PROMPTS, device=CPU)


def ideogram_4_6_blocks(encoder, tokenizer):
    pytest.importorskip("transformers", minversion="5.18")  # as those blocks demand
    return modular("ideogram4_6")._encode_prompts(encoder, tokenizer, PROMPTS, 99, True, CPU)


def with_positions(function):
    def encode(encoder, tokenizer):
        batch = tokenizer(PROMPTS, padding=True, padding_side="left", return_tensors="pt")
        positions = (batch.attention_mask.cumsum(1) - 1).clamp(min=0)
        return function()(encoder, batch.input_ids, batch.attention_mask, positions)

    return encode


def ideogram_4():
    return diffusers.Ideogram4Pipeline._get_text_encoder_hidden_states


def ideogram_4_6():
    return import_module(diffusers.Ideogram46Pipeline.__module__)._get_text_encoder_hidden_states


def joy_image_plus(encoder, tokenizer):
    return pipe("JoyImageEditPlusPipeline", encoder, tokenizer).encode_prompt_multiple_images(
        PROMPTS, CPU
    )


def prx(encoder, tokenizer):
    module = import_module(diffusers.PRXPixelPipeline.__module__)
    with patch.object(module, "_basic_clean", str):  # which needs ftfy
        return pipe("PRXPixelPipeline", encoder, tokenizer).encode_prompt(PROMPTS, CPU)


QWEN, QWEN_TEXT = "Qwen3ForCausalLM", "Qwen3Model"
VL, VL_BODY, VL_TEXT = "Qwen3VLForConditionalGeneration", "Qwen3VLModel", "Qwen3VLTextModel"
MISTRAL = "Mistral3ForConditionalGeneration"
# By its folder in diffusers, and its variant: the encoder's class, and the call.
PIPELINES = {
    "flux2 klein": (QWEN, encode_prompt("Flux2KleinPipeline", PROMPTS)),
    "flux2 klein KV": (
        QWEN,
        static(lambda: diffusers.Flux2KleinKVPipeline._get_qwen3_prompt_embeds),
    ),
    "flux2 klein inpainting": (QWEN, encode_prompt("Flux2KleinInpaintPipeline", PROMPTS)),
    "flux2 klein blocks": (
        QWEN,
        static(lambda: modular("flux2").Flux2KleinTextEncoderStep._get_qwen3_prompt_embeds),
    ),
    "flux2 dev": (MISTRAL, encode_prompt("Flux2Pipeline", PROMPTS)),
    "flux2 dev blocks": (
        MISTRAL,
        static(lambda: modular("flux2").Flux2TextEncoderStep._get_mistral_3_prompt_embeds),
    ),
    "ernie_image": (MISTRAL, encode_prompt("ErnieImagePipeline", PROMPTS, CPU)),
    "flux3": (VL, flux_3),
    "z_image": (QWEN_TEXT, lambda *parts: pipe("ZImagePipeline", *parts).encode_prompt(PROMPTS[0])),
    "z_image blocks": (
        QWEN_TEXT,
        static(lambda: modular("z_image").get_qwen_prompt_embeds, device=CPU),
    ),
    "ovis_image": (QWEN_TEXT, encode_prompt("OvisImagePipeline", PROMPTS)),
    "anima": (QWEN_TEXT, anima),
    "ace_step": (QWEN_TEXT, encode_prompt("AceStepPipeline", PROMPTS, ["la la", "oh"], CPU)),
    "krea2": (VL_BODY, encode_prompt("Krea2Pipeline", PROMPTS)),
    "krea2 blocks": (VL_BODY, krea_2_blocks),
    "qwenimage21": (VL, encode_prompt("QwenImage21Pipeline", PROMPTS)),
    "qwenimage21 blocks": (VL, qwen_image_blocks),
    "nucleusmoe_image": (VL, encode_prompt("NucleusMoEImagePipeline", PROMPTS)),
    "bria_fibo2": (VL, encode_prompt("BriaFibo2Pipeline", PROMPTS)),
    "prx": (VL_TEXT, prx),
    "dreamlite": (VL, encode_prompt("DreamLitePipeline", "generate", PROMPTS, CPU, torch.float32)),
    "dreamlite mobile": (
        VL,
        encode_prompt("DreamLiteMobilePipeline", "generate", PROMPTS, CPU, torch.float32),
    ),
    "joyimage": (VL, encode_prompt("JoyImageEditPipeline", PROMPTS)),
    "joyimage plus": (VL, joy_image_plus),
    "ideogram4_6": (VL_BODY, with_positions(ideogram_4_6)),
    "ideogram4_6 blocks": (VL_BODY, ideogram_4_6_blocks),
    "minimax_h3": (VL, from_ids("minimax_h3")),
    "minimax_h3_image": (VL, from_ids("minimax_h3_image")),
    "pika_h3_flex": (VL, from_ids("pika_h3_flex")),
    "p_image_oss": (VL, p_image),
    "ideogram4": (VL_BODY, with_positions(ideogram_4)),  # which calls each layer itself
}


def random_mistral3():
    text = ref.random_model(**mistral.SETTINGS | SIZES, dtype=torch.float32)
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "model_type": "pixtral"}
    config = transformers.Mistral3Config(vision_config=vision, text_config=text.config)
    model = transformers.Mistral3ForConditionalGeneration(config)
    model.model.language_model = text.model
    return model


@pytest.fixture(scope="module")
def encoders(tmp_path_factory):
    """By its class's name: our model, transformers' own, and their tokenizer."""
    qwen, vl = ref.random_model(dtype=torch.float32, **SIZES), random_vl()
    found = {}
    for model in (qwen, qwen.model, vl, vl.model, vl.model.language_model, random_mistral3()):
        name = type(model).__name__
        model.save_pretrained(folder := tmp_path_factory.mktemp(name))
        if name == MISTRAL:
            (folder / "tokenizer.json").write_bytes(byte_tokenizer(DEV))
            tokenizer = mistral.load_tokenizer(folder / "tokenizer.json")
        else:
            (folder / "tokenizer.json").write_bytes(byte_tokenizer())
            tokenizer = ref.load_tokenizer(folder)
            tokenizer.chat_template = TEMPLATE
        ours = TextEncoder.from_pretrained(folder, cache_memory="none")
        found[name] = ours, type(model).from_pretrained(folder), tokenizer
    return found


@pytest.mark.parametrize("name", PIPELINES)
def test_it_gives_diffusers_values_from_our_layers(name, encoders, no_fallback, computed):
    kind, encode = PIPELINES[name]
    ours, theirs, tokenizer = encoders[kind]
    assert type(ours).__name__ == kind
    expected = encode(theirs, tokenizer)
    torch.testing.assert_close(encode(ours, tokenizer), expected, rtol=1e-3, atol=1e-3)
    assert bool(computed) == (name != "ideogram4")


@pytest.mark.parametrize("name", ["OvisImagePipeline", "NucleusMoEImagePipeline"])
@pytest.mark.parametrize("way", ["its own weights", "a folder", "an Encoder"])
def test_attach_serves_a_pipeline_that_has_no_recipe(name, way, encoders, no_fallback, computed):
    _, theirs, tokenizer = encoders[QWEN_TEXT if name == "OvisImagePipeline" else VL]
    expected = pipe(name, theirs, tokenizer).encode_prompt(PROMPTS)
    own = type(theirs).from_pretrained(theirs.name_or_path)
    pipeline = pipe(name, own, tokenizer)
    if way != "its own weights":
        own.get_input_embeddings().weight.zero_()
    if way == "an Encoder":
        recipe = "krea-2" if "Nucleus" in name else "klein"
        Encoder.load(theirs.name_or_path, recipe=recipe, precision="fp32").attach(pipeline)
    else:
        assert attach(pipeline, theirs.name_or_path if way == "a folder" else None) is pipeline
    torch.testing.assert_close(pipeline.encode_prompt(PROMPTS), expected, rtol=1e-3, atol=1e-3)
    assert computed and isinstance(pipeline.text_encoder, TextEncoder)


def test_attach_keeps_what_was_done_to_the_weights_and_says_what_it_refuses(encoders, no_fallback):
    _, theirs, tokenizer = encoders[QWEN_TEXT]
    changed = type(theirs).from_pretrained(theirs.name_or_path)
    changed.layers[1].mlp.up_proj.weight.mul_(3)
    pipeline = pipe("OvisImagePipeline", changed, tokenizer)
    expected = pipeline.encode_prompt(PROMPTS)
    with pytest.raises(Flux2TEError, match=r"is a mistral of .* text_encoder is a qwen3 of"):
        attach(pipeline, encoders[MISTRAL][1].name_or_path)
    changed._hf_hook = None
    with pytest.raises(Flux2TEError, match="Call attach before"):
        attach(pipeline)
    del changed._hf_hook
    served = attach(attach(pipeline)).encode_prompt(PROMPTS)
    torch.testing.assert_close(served, expected, rtol=1e-3, atol=1e-3)


CHANGES = {
    "act_fn has been added, replaced": lambda text: setattr(
        text.layers[3].mlp, "act_fn", torch.nn.ReLU()
    ),
    "scaling has been changed": lambda text: setattr(text.layers[3].self_attn, "scaling", 1.0),
    "norm has been added, replaced": lambda text: setattr(text, "norm", torch.nn.Identity()),
    "several dtypes": lambda text: text.norm.bfloat16(),
}


@pytest.mark.parametrize("with_weights", [False, True])
@pytest.mark.parametrize("message", CHANGES)
def test_attach_refuses_an_encoder_that_has_been_changed(encoders, message, with_weights):
    _, theirs, tokenizer = encoders[QWEN_TEXT]
    changed = type(theirs).from_pretrained(theirs.name_or_path)
    CHANGES[message](changed)
    weights = theirs.name_or_path if with_weights else None
    with pytest.raises(Flux2TEError, match=f"{message}.* Call attach before"):
        attach(pipe("OvisImagePipeline", changed, tokenizer), weights)


@pytest.mark.parametrize("kind", [QWEN, VL, MISTRAL])
def test_attach_takes_an_encoder_that_was_cast_and_used(encoders, kind, no_fallback):
    _, theirs, _ = encoders[kind]
    ids = torch.arange(20, 40)[None]
    cast = type(theirs).from_pretrained(theirs.name_or_path).to(torch.bfloat16)
    cast(ids, output_hidden_states=True)
    attach(SimpleNamespace(components={"text_encoder": cast}))
    loaded = TextEncoder.from_pretrained(theirs.name_or_path, dtype=torch.bfloat16)
    assert torch.allclose(cast(ids).logits, loaded(ids).logits, 0.05, 0.05)


def test_other_weights_stay_frozen_and_must_agree_with_their_own_config(encoders, tmp_path):
    _, theirs, tokenizer = encoders[QWEN_TEXT]
    frozen = type(theirs).from_pretrained(theirs.name_or_path).requires_grad_(False)
    pipeline = attach(pipe("OvisImagePipeline", frozen, tokenizer), theirs.name_or_path)
    assert not any(parameter.requires_grad for parameter in pipeline.text_encoder.parameters())
    theirs.save_pretrained(tmp_path)
    ref.edit_json(tmp_path / "config.json", rms_norm_eps=0.5)
    with pytest.raises(Flux2TEError, match=r"has the eps 0\.5"):
        attach(pipeline, tmp_path)


def test_no_pipeline_on_our_trunks_is_left_out():
    root = Path(diffusers.__file__).parent
    if not diffusers.__version__.startswith("0.44."):
        pytest.skip("the list is that of diffusers 0.44")
    files = root.glob("*pipelines/*/*.py")
    named = {f.parent.name for f in files if re.search("Qwen3|Mistral3", f.read_text("utf-8"))}
    assert named - NOT_OURS == {name.split()[0] for name in PIPELINES}
