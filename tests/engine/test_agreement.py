"""Our embeddings against diffusers', text rows and pad rows apart, on the CPU."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from flux2_te import Encoder
from flux2_te.checkpoint.config_json import ACTIVATION_NAMES
from flux2_te.config.recipes import KLEIN, RECIPES
from flux2_te.prompts.read import read_prompts
from flux2_te.verify.accuracy import group_errors, row_errors
from tests import references as ref

CAPTIONS = [
    "a red fox",
    "An old lighthouse on a rocky coast at dusk, waves breaking below, gulls circling, oil paint",
    "Close-up photo of 3 ripe tomatoes on a wooden table. Soft window light, 85mm, shallow focus. "
    'A handwritten label reads "picked today", and a linen cloth lies folded behind them.',
]


def prompts_of_lengths(tokenizer, word, lengths):
    """Prompts of exactly these token counts, and their attention masks, by transformers' count."""

    def count(prompt):
        text = tokenizer.apply_chat_template(
            [{"role": "user", "content": prompt}],
            tokenize=False,
            add_generation_prompt=True,
            enable_thinking=False,
        )
        return len(tokenizer(text).input_ids)

    prompts = [word * (length - count(word) + 1) for length in lengths]
    assert [count(prompt) for prompt in prompts] == lengths
    return prompts, (torch.arange(512) < torch.tensor(lengths)[:, None]).long()


def test_qwen3_with_the_real_tokenizer_at_the_edge_lengths(data, tmp_path):
    source = data / "qwen3-tokenizer"
    ref.save_random_model(tmp_path, tokenizer=source / "tokenizer.json", vocab_size=151936)
    tokenizer = ref.load_tokenizer(source)
    prompts, mask = prompts_of_lengths(tokenizer, " cat", [12, 13, 511, 512, 513, 700])
    assert prompts[0] == ""
    prompts += ["a<|endoftext|>b", *CAPTIONS]
    out = Encoder.load(tmp_path, device="cpu").encode(prompts)
    ref.assert_fp32_agrees(out, ref.diffusers_embeds(ref.load_model(tmp_path), tokenizer, prompts))
    assert torch.equal(out.attention_mask[:6], mask)
    assert out.attention_mask[6].sum() == 15  # the pad token, as text, is a text row


def test_qwen3_in_fp32_and_bf16(qwen):
    tokenizer = ref.load_tokenizer(qwen)
    prompts = ["", *CAPTIONS, *prompts_of_lengths(tokenizer, "x", [511, 512, 600])[0]]
    truth = ref.diffusers_embeds(ref.load_model(qwen), tokenizer, prompts)
    ref.assert_fp32_agrees(Encoder.load(qwen, device="cpu").encode(prompts), truth)
    peer = ref.diffusers_embeds(ref.load_model(qwen, torch.bfloat16), tokenizer, prompts)
    out = Encoder.load(qwen, device="cpu", precision="bf16").encode(prompts)
    ref.assert_as_close_as(out, peer, truth)


@pytest.mark.parametrize(
    ("settings", "taps"),
    [
        ({}, (4, 0, 2, 2)),  # the depth, which has the final norm; any order; twice
        ({}, (0,)),
        ({"attention_bias": True, "dtype": torch.float32}, (3,)),
        ({"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64}, (1, 3)),
        ({"num_key_value_heads": 1, "head_dim": 10, "dtype": torch.float16}, (3,)),
        ({"family": "llama", "attention_bias": True, "mlp_bias": True}, (3, 4)),
        *(({"hidden_act": name}, (3,)) for name in ACTIVATION_NAMES),
        ({"family": "mistral", "sliding_window": 77, "rms_norm_eps": 0.1}, (3,)),
    ],
)
def test_other_trunks_and_taps(tmp_path, settings, taps):
    ref.save_random_model(tmp_path, num_hidden_layers=4, **settings)
    encoder = Encoder.load(tmp_path, recipe="klein", layers=taps, max_length=77, device="cpu")
    model, tokenizer = ref.load_model(tmp_path), ref.load_tokenizer(tmp_path)
    truth = ref.diffusers_embeds(model, tokenizer, CAPTIONS, taps, 77)
    ref.assert_fp32_agrees(encoder.encode(CAPTIONS), truth, len(taps))


@pytest.fixture(scope="module")
def trained(smollm2):
    tokenizer = ref.load_tokenizer(smollm2)
    prompts = ["", *CAPTIONS, *prompts_of_lengths(tokenizer, " cat", [511, 512, 600])[0]]
    return tokenizer, prompts, ref.diffusers_embeds(ref.load_model(smollm2), tokenizer, prompts)


def test_trained_weights_in_fp32(smollm2, trained):
    _, prompts, truth = trained
    ref.assert_fp32_agrees(
        Encoder.load(smollm2, recipe="klein", device="cpu").encode(prompts), truth
    )


@pytest.fixture
def quick_bf16(monkeypatch):
    linear = torch.nn.functional.linear

    def summed_in_fp32(x, weight, bias=None):
        """What a bf16 matmul does, ten times sooner than on a CPU without bf16 instructions."""
        return linear(x.float(), weight.float(), bias if bias is None else bias.float()).to(x.dtype)

    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.nn.functional, "linear", summed_in_fp32)


def peer_model(folder, precision, device="cpu"):
    if precision in ("bf16", "fp16"):
        return ref.load_model(folder, torch.bfloat16, device)
    return ref.emulate_qwen_fp8(ref.load_model(folder, device=device))


@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp8"])
def test_trained_weights_in_low_precision(smollm2, trained, precision, quick_bf16):
    tokenizer, prompts, truth = trained
    count = 5 if precision == "bf16" else 4  # all are slow on a CPU
    peer = ref.diffusers_embeds(peer_model(smollm2, precision), tokenizer, prompts[:count])
    out = Encoder.load(smollm2, recipe="klein", precision=precision).encode(prompts[:count])
    ref.assert_as_close_as(out, peer, truth[:count])


def test_trained_weights_in_int8_on_text_unlike_the_balancing_text(smollm2, data):
    assert_int8_on_unlike_text(smollm2, data, "auto")


def assert_int8_on_unlike_text(smollm2, data, device):
    tokenizer = ref.load_tokenizer(smollm2)
    captions = " ".join(p.text for p in read_prompts(str(data / "prompts/dpg-bench.jsonl"))[:12])
    long = tokenizer.decode(tokenizer(captions).input_ids[:480])  # 500 with the template
    prompts = ["", "雪の森の狐, лиса в снегу, ثعلب", "{'x': [1e-9, 0xFF]} // ...!?", long]
    models = ref.load_model(smollm2), peer_model(smollm2, "int8")
    taps = [min(tap, models[0].config.num_hidden_layers - 1) for tap in (9, 18, 27)]
    truth, peer = (ref.diffusers_embeds(model, tokenizer, prompts, taps) for model in models)
    flags = {"recipe": "klein", "layers": taps, "precision": "int8", "device": device}
    out = Encoder.load(smollm2, **flags).encode(prompts)
    for n in range(len(prompts)):  # apart, or the long one's rows would hide the others'
        one = replace(
            out, prompt_embeds=out.prompt_embeds[[n]], attention_mask=out.attention_mask[[n]]
        )
        ref.assert_as_close_as(one, peer[[n]], truth[[n]], precision="int8")


@pytest.mark.parametrize(
    ("precision", "lean"), [("bf16", False), ("fp8", False), ("int8", False), ("bf16", True)]
)
def test_trained_weights_with_other_first_tokens(smollm2, precision, lean, quick_bf16, monkeypatch):
    monkeypatch.setattr("flux2_te.planning.cpu.has_bf16", lambda: lean)
    device = "cuda" if torch.cuda.is_available() and not lean else "cpu"
    model, peer = ref.load_model(smollm2, device=device), peer_model(smollm2, precision, device)
    tokenizer, depth = ref.load_tokenizer(smollm2), model.config.num_hidden_layers
    taps = [min(tap, depth - 1) for tap in (9, 18, 27)]
    missed = []
    for first in ["<|im_end|>", "A", "\n", "7", "The"]:
        monkeypatch.setitem(RECIPES, "klein", replace(KLEIN, before=first + KLEIN.before))
        tokenizer.chat_template = f"{{{{ {first!r} }}}}{ref.CHAT_TEMPLATE}"
        flags = {"layers": taps, "max_length": 112, "precision": precision, "device": device}
        out = Encoder.load(smollm2, recipe="klein", **flags).encode(CAPTIONS)
        embeds = (ref.diffusers_embeds(m, tokenizer, CAPTIONS, taps, 112) for m in (peer, model))
        theirs, truth = embeds
        groups = (
            group_errors(e, truth, out.attention_mask, 3) for e in (out.prompt_embeds, theirs)
        )
        ratios = [(a.rows, a.mean / b.mean) for a, b in zip(*groups, strict=True)]
        print(repr(first), "mean error, ours/peer:", *(f"{rows} {n:.2f}" for rows, n in ratios))
        missed += [
            (first, rows, ratio) for rows, ratio in ratios if ratio > ref.times_the_peer(precision)
        ]
    assert missed == []


@pytest.mark.parametrize("low", ["bf16", "fp8"])
def test_the_templates_rows_are_fp32s_in_any_arithmetic(qwen, low):
    flags = {"max_length": 40, "dtype": "fp32"}
    exact, rounded = (
        Encoder.load(qwen, precision=precision, device="cpu", **flags)
        .encode("a fox")
        .prompt_embeds[0]
        for precision in ("fp32", low)
    )
    errors = row_errors(rounded, exact)
    assert errors[:6].max() < 1e-5 and errors[6:].min() > 1e-3  # "<|im_start|>user\\n" is six


def test_the_measure_sees_zeroed_pad_rows_behind_a_huge_text_row():
    truth = torch.ones(1, 4, 6)
    truth[0, 0] = 1e4
    ours, mask = truth.clone(), torch.tensor([[1, 1, 0, 0]])
    ours[0, 3, 3:] = 0
    assert group_errors(ours, truth, mask, 2) == [
        (0, "text", 0, 0),
        (0, "pad", 0, 0),
        (1, "text", 0, 0),
        (1, "pad", 0.5, 1),
    ]


def test_a_pipeline_without_a_text_encoder_makes_the_same_image(qwen, cli):
    import diffusers

    parts = {**ref.image_model_parts(3 * 48), "is_distilled": True}

    def image(text_encoder=None, tokenizer=None, **inputs):
        pipe = diffusers.Flux2KleinPipeline(text_encoder=text_encoder, tokenizer=tokenizer, **parts)
        seed = torch.Generator().manual_seed(1)
        size = {"height": 16, "width": 16, "num_inference_steps": 2}
        return pipe(**inputs, **size, generator=seed, output_type="np").images

    flags = ["--model", qwen, "--device", "cpu", "--dtype", "fp32"]
    assert cli("encode", "a red fox", "-o", "fox.safetensors", *flags).code == 0
    stored = load_file("fox.safetensors")
    expected = image(ref.load_model(qwen), ref.load_tokenizer(qwen), prompt="a red fox")
    assert np.abs(image(prompt_embeds=stored["prompt_embeds"]) - expected).max() < 1e-5
    no_pad_rows = stored["prompt_embeds"] * stored["attention_mask"][..., None]
    assert np.abs(image(prompt_embeds=no_pad_rows) - expected).max() > 1e-3
