"""The whole trunk on the kernels, against transformers and diffusers."""

import pytest
import torch

from flux2_te import Encoder
from flux2_te.config.recipes import KLEIN
from flux2_te.kernels.card import Card
from tests import references as ref
from tests.kernels.devices import CARD, DEVICE, SMALL_HOPPER, has_loops

PROMPTS = ["", "a red fox in the snow", "x" * 200]
ODD = {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64, "hidden_size": 144}
BIASED = {"family": "llama", "attention_bias": True, "mlp_bias": True, "hidden_size": 128}
GELU, TANH, RELU = ({**BIASED, "hidden_act": name} for name in ("gelu", "gelu_new", "relu"))


@has_loops
@pytest.mark.parametrize(
    "settings", [ODD, GELU, {"hidden_act": "gelu_new"}, {"hidden_act": "relu"}]
)
def test_fp32(tmp_path, settings):
    ref.save_random_model(tmp_path, num_hidden_layers=2, **settings)
    ref.edit_json(tmp_path / "config.json", rope_theta=1e6)  # where transformers 4 looks
    options = {"recipe": "klein", "layers": (2, 0, 1), "max_length": 77, "precision": "fp32"}
    out = Encoder.load(tmp_path, backend="triton", **options).encode(PROMPTS)
    model, tokenizer = ref.load_model(tmp_path), ref.load_tokenizer(tmp_path)
    texts = list(map(KLEIN.render, PROMPTS))  # diffusers is not among the oldest releases
    batch = tokenizer(
        texts, padding="max_length", truncation=True, max_length=77, return_tensors="pt"
    )
    states = model(batch.input_ids, batch.attention_mask, output_hidden_states=True).hidden_states
    ref.assert_fp32_agrees(out, torch.cat([states[tap] for tap in (2, 0, 1)], -1))


@has_loops
@pytest.mark.parametrize("settings", [ODD, GELU])
def test_int8_has_under_half_of_fp8s_error(tmp_path, settings):
    ref.save_random_model(tmp_path, num_hidden_layers=3, **settings)
    model, tokenizer = ref.load_model(tmp_path), ref.load_tokenizer(tmp_path)
    truth = ref.diffusers_embeds(model, tokenizer, PROMPTS[1:2], (1, 2), 48)
    peer = ref.diffusers_embeds(ref.emulate_qwen_fp8(model), tokenizer, PROMPTS[1:2], (1, 2), 48)
    options = {"recipe": "klein", "layers": (1, 2), "max_length": 48, "precision": "int8"}
    out = Encoder.load(tmp_path, backend="triton", **options).encode(PROMPTS[1])
    ref.assert_as_close_as(out, peer, truth, 2, "int8")


@pytest.mark.gpu
@pytest.mark.parametrize("card", [CARD, SMALL_HOPPER, Card(89, 99 * 1024, 128)])
@pytest.mark.parametrize("precision", ["bf16", "fp8", "int8"])
@pytest.mark.parametrize("settings", [ODD, BIASED, GELU, TANH, RELU])
def test_each_cards_choices(tmp_path, monkeypatch, settings, precision, card):
    if (card.hopper and not CARD.hopper) or (precision == "fp8" and CARD.capability < 89):
        pytest.skip("this card cannot run those choices")
    monkeypatch.setattr("flux2_te.kernels.warmup.card_of", lambda device: card)
    ref.save_random_model(tmp_path, num_hidden_layers=6, initializer_range=0.05, **settings)
    tokenizer, taps = ref.load_tokenizer(tmp_path), (2, 4, 6)

    def reference(model):
        return ref.diffusers_embeds(model, tokenizer, PROMPTS, taps, 333)

    model = ref.load_model(tmp_path, device=DEVICE)
    truth = reference(model)
    if precision == "bf16":
        peer = reference(ref.load_model(tmp_path, torch.bfloat16, DEVICE))
    else:
        peer = reference(ref.emulate_qwen_fp8(model))
    options = {"recipe": "klein", "layers": taps, "max_length": 333, "precision": precision}
    encoder = Encoder.load(tmp_path, backend="triton", **options)
    eager, _, replayed = (encoder.encode(p) for p in (PROMPTS, PROMPTS[::-1], PROMPTS))
    ref.assert_as_close_as(eager, peer, truth, precision=precision)
    assert torch.equal(eager.prompt_embeds, replayed.prompt_embeds)
