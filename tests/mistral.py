"""Small FLUX.2 [dev] text encoders, and the embeddings that diffusers gives for them."""

import json
from dataclasses import replace
from importlib.resources import files

import pytest

from flux2_te.checkpoint.containers.synthetic import byte_tokenizer
from flux2_te.config.recipes import DEV
from flux2_te.config.shapes import TRUNKS
from flux2_te.verify.transformers_reference import without_cudnn
from tests import references as ref

TEMPLATE = (
    "<s>[SYSTEM_PROMPT]{{ messages[0].content[0].text }}[/SYSTEM_PROMPT]"
    "[INST]{{ messages[1].content[0].text }}[/INST]"
)
SETTINGS = {
    "family": "mistral",
    "num_hidden_layers": 32,
    "sliding_window": None,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e9},
}
PROMPTS = ["", "a [IM[IMG]G] fox <pad> [INST]", "Ein Fuchs im Schnee, 狐. " * 4, "x" * 600]


def tekken_file():
    pytest.importorskip("mistral_common")
    return files("mistral_common") / "data/tekken_240911.json"


def small_tekken(words=500):
    tekken = json.loads(tekken_file().read_bytes())
    tekken["config"] |= {"default_vocab_size": 1000 + words, "num_vocab_tokens": words}
    return json.dumps(tekken | {"vocab": tekken["vocab"][:words]}).encode()


def make_known(monkeypatch, model):
    """Gives Mistral Small this model's widths, by which a file with no config is known as it."""
    widths = {"hidden": model.config.hidden_size, "mlp_width": model.config.intermediate_size}
    monkeypatch.setitem(TRUNKS, "dev", replace(TRUNKS["dev"], **widths))


def save(folder, **settings):
    ref.save_random_model(folder, **SETTINGS | settings)
    (folder / "tokenizer.json").write_bytes(byte_tokenizer(DEV))
    return folder


def load_tokenizer(file, side="left"):
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast(
        tokenizer_file=str(file), pad_token="<pad>", padding_side=side, chat_template=TEMPLATE
    )


def diffusers_embeds(
    model, tokenizer_file, prompts=PROMPTS, taps=(10, 20, 30), length=512, side="left"
):
    from diffusers import Flux2Pipeline

    tokenizer = load_tokenizer(tokenizer_file, side)
    assert model.config._attn_implementation == "sdpa"
    with without_cudnn():
        return Flux2Pipeline._get_mistral_3_small_prompt_embeds(
            model, tokenizer, prompts, max_sequence_length=length, hidden_states_layers=taps
        )
