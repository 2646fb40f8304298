"""Layouts that no shipped recipe has run on the unchanged runtime, and equal diffusers' rows."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from flux2_te import Encoder
from flux2_te.config.layouts import Layout, padded_right
from flux2_te.config.recipes import DEV, KLEIN, RECIPES
from flux2_te.runtime.loop import on_host
from flux2_te.verify.accuracy import row_errors
from tests import mistral
from tests import references as ref

PROMPTS = ["", "a red fox", "\nein Fuchs, 狐. " * 3, "x" * 61, "y" * 62]
TAPS, LENGTH, SUFFIX = (1, 3), 240, 13
USER, ASSISTANT = "<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n"
SYSTEM = "<|im_start|>system\nDescribe it.<|im_end|>\n"
DROPPED = 22  # the tokens of SYSTEM


def text_only(tokens, length):
    return Layout(tokens, range(tokens))


def to_multiple_of_80(tokens, length):
    lands = [*range(tokens), *[tokens] * (-tokens % 80)]
    return Layout(tokens, lands, pads=1, pad_position=1, pad_keys=tokens)


def padded_before_suffix(tokens, length):
    end = tokens - SUFFIX
    lands = [*range(DROPPED, end), *[tokens] * (length - tokens), *range(end, tokens)]
    return Layout(tokens, lands, pads=1, pad_position=end - 1, pad_keys=end)


def less_system_turn(tokens, length):
    return Layout(tokens, range(DROPPED, tokens))


def z_image(model, tokenizer):
    from diffusers import ZImagePipeline

    pipe = SimpleNamespace(text_encoder=model, tokenizer=tokenizer)
    rows = ZImagePipeline._encode_prompt(pipe, list(PROMPTS), "cpu", max_sequence_length=LENGTH)
    return rows, None


def flux3(model, tokenizer):
    from diffusers.modular_pipelines.flux3.encoders import Flux3TextEncoderStep

    both = SimpleNamespace(tokenizer=tokenizer, apply_chat_template=tokenizer.apply_chat_template)
    embed = Flux3TextEncoderStep._get_qwen3_vl_prompt_embeds
    return [embed(model, both, prompt, hidden_states_layers=TAPS)[0] for prompt in PROMPTS], None


def krea_2(model, tokenizer):
    from diffusers import Krea2Pipeline

    pipe = SimpleNamespace(
        text_encoder=lambda position_ids, **rest: model(position_ids=position_ids[0], **rest),
        tokenizer=tokenizer,
        text_encoder_select_layers=TAPS,
        prompt_template_encode_prefix=SYSTEM + USER,
        prompt_template_encode_suffix=ASSISTANT,
        prompt_template_encode_start_idx=DROPPED,
        prompt_template_encode_num_suffix_tokens=SUFFIX,
    )
    embeds, mask = Krea2Pipeline.get_text_hidden_states(pipe, PROMPTS, LENGTH - DROPPED, "cpu")
    return embeds.flatten(2), mask


def qwen_image(model, tokenizer):
    from diffusers import QwenImage21Pipeline

    pipe = SimpleNamespace(
        text_encoder=model,
        processor=tokenizer,
        prompt_template_t2i=SYSTEM + USER + "{}" + ASSISTANT,
        _drop_idx=DROPPED,
        _img_token_id=-1,
        _extract_masked_hidden=lambda *a: QwenImage21Pipeline._extract_masked_hidden(None, *a),
    )
    embeds, mask, _ = QwenImage21Pipeline._get_qwen_prompt_embeds(pipe, PROMPTS[1:], device="cpu")
    return [rows[text.bool()] for rows, text in zip(embeds, mask, strict=True)], mask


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


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """The file lacks a final norm, which none of these models applies."""
    folder = ref.save_random_model(tmp_path_factory.mktemp("m"), num_hidden_layers=3)
    model, tokenizer = ref.load_model(folder), ref.load_tokenizer(folder)
    model.model.norm = torch.nn.Identity()
    ref.drop_tensor(folder / "model.safetensors", "model.norm.weight")
    tokenizer.chat_template = f"{{{{ {USER!r} + messages[0].content + {ASSISTANT!r} }}}}"
    return folder, model, tokenizer


@pytest.mark.parametrize(
    ("reference", "layout", "before", "taps"),
    [
        (z_image, text_only, USER, (2,)),
        (flux3, to_multiple_of_80, USER, TAPS),
        (krea_2, padded_before_suffix, SYSTEM + USER, TAPS),
        (qwen_image, less_system_turn, SYSTEM + USER, (3,)),
    ],
)
def test_other_image_models(encode, small, reference, layout, before, taps):
    folder, model, tokenizer = small
    truth, mask = reference(model, tokenizer)
    recipe, prompts = replace(KLEIN, before=before, after=ASSISTANT, layout=layout), PROMPTS
    prompts = prompts[-len(truth) :]
    encoder, out = encode(recipe, folder / "model.safetensors", prompts, taps)
    assert out.prompt_embeds.shape[1] == max(map(len, truth))
    for ours, theirs in zip(out.prompt_embeds, truth, strict=True):
        assert row_errors(ours[: len(theirs)], theirs).max() <= 1e-3
        assert not ours[len(theirs) :].any()
    assert mask is None or torch.equal(out.attention_mask.cpu(), mask.long())
    engine = encoder._engine
    (fetches,) = on_host(engine, engine.spec.tokenize(prompts[:2]))
    assert [len(fetch()) for fetch in fetches] == [rows.nbytes for rows in truth[:2]]


@pytest.mark.parametrize("side", ["left", "right"])
def test_dev_on_either_side(encode, tmp_path, side):
    model = ref.load_model(mistral.save(tmp_path, num_hidden_layers=3))
    file, prompts = tmp_path / "tokenizer.json", mistral.PROMPTS[1::2]
    truth = mistral.diffusers_embeds(model, file, prompts, TAPS, LENGTH, side)
    recipe = replace(DEV, layout=padded_right) if side == "right" else DEV
    ref.assert_fp32_agrees(encode(recipe, tmp_path, prompts, TAPS)[1], truth, taps=2)
