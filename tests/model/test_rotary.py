"""Rotary tables, and trunks with two thetas."""

import math
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from flux2_te import Encoder, Flux2TEError
from flux2_te.kernels import rotary_tables
from tests import references as ref

PROMPTS = ["", "a red fox in the snow", "x" * 200]
FULL, SLIDING = "full_attention", "sliding_attention"
TWO_THETAS = {
    "layer_types": [SLIDING, FULL, SLIDING],
    "rope_parameters": {
        FULL: {"rope_type": "default", "rope_theta": 1e6},
        SLIDING: {"rope_type": "default", "rope_theta": 50.0},
    },
}
OPTIONS = {"layers": (1, 2, 3), "max_length": 60, "precision": "fp32"}
BACKENDS = ["torch", "triton"] if find_spec("triton") else ["torch"]


def test_tables_are_exact_at_far_positions():
    positions = torch.tensor([[0, 1, 511], [32767, 10**6, 7]])
    tables = rotary_tables(16, positions, 1e6, {"local": 1e4, "same": 10**6})
    assert list(tables) == ["default", "local", "same"] and tables["same"] is tables["default"]
    for name, theta in (("default", 1e6), ("local", 1e4)):
        for table, function in zip(tables[name], (math.cos, math.sin), strict=True):
            angles = [p * theta ** (-i / 8) for p in positions.flatten().tolist() for i in range(8)]
            expected = torch.tensor(list(map(function, angles))).view(2, 3, 8)
            torch.testing.assert_close(table, expected, rtol=0, atol=6e-8)
    counted, listed = (rotary_tables(16, p, 1e4)["default"] for p in (3, range(3)))
    assert torch.equal(counted.sin, listed.sin) and counted.sin.shape == (3, 8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((7, 4, 1e4), "head_dim must be even"),
        ((8, -1, 1e4), "positions must be"),
        ((8, 2.5, 1e4), "positions must be"),
        ((8, None, 1e4), "positions must be"),
        ((8, [[1], [2, 3]], 1e4), "positions must be"),
        ((8, 4, 1e4, ["a"]), "named must map"),
        ((8, 4, 0), "theta of 'default'"),
        ((8, 4, 1e4, {"a": {"rope_theta": 5}}), "theta of 'a'"),
        ((8, 4, 1e4, {"default": 5}), "theta's own table"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(Flux2TEError, match=message):
        rotary_tables(*arguments)


@pytest.mark.parametrize("backend", BACKENDS)
def test_each_layer_takes_its_types_table(tmp_path, backend):
    """transformers' Qwen3 has one theta, so its layers are given OLMo 3's tables by type."""
    from transformers.models.olmo3.modeling_olmo3 import Olmo3Config, Olmo3RotaryEmbedding

    ref.save_random_model(tmp_path, num_hidden_layers=3)
    model, tokenizer = ref.load_model(tmp_path), ref.load_tokenizer(tmp_path)
    one_theta = ref.diffusers_embeds(model, tokenizer, PROMPTS, (1, 2, 3), 60)
    tables = Olmo3RotaryEmbedding(Olmo3Config(num_hidden_layers=3, head_dim=16, **TWO_THETAS))
    for layer, kind in zip(model.model.layers, TWO_THETAS["layer_types"], strict=True):
        own = {"position_embeddings": tables(one_theta, torch.arange(60)[None], kind)}
        layer.register_forward_pre_hook(lambda _, a, k, own=own: (a, k | own), with_kwargs=True)
    truth = ref.diffusers_embeds(model, tokenizer, PROMPTS, (1, 2, 3), 60)
    assert (truth - one_theta).abs().max() > 0.1
    ref.edit_json(tmp_path / "config.json", **TWO_THETAS)
    encoder = Encoder.load(tmp_path, backend=backend, **OPTIONS)
    for _ in range(3):  # the last is a graph's replay, on a GPU
        ref.assert_fp32_agrees(encoder.encode(PROMPTS[1:2]), truth[1:2])


def test_another_theta_or_activation_is_never_taken_for_done(cli, tmp_path):
    model = ref.save_random_model(tmp_path / "model", num_hidden_layers=3)
    flags = ("--model", model, "--layers", 3, "--max-length", 40)
    other_layers = {"layer_types": [SLIDING, SLIDING, FULL]}
    for change in ({}, {"hidden_act": "gelu"}, {"hidden_act": "relu"}, TWO_THETAS, other_layers):
        ref.edit_json(model / "config.json", **change)
        assert "1 encoded" in cli("encode", "a fox", "-o", "out/", *flags).err
    from safetensors import safe_open

    files = list(Path("out").glob("*.safetensors"))
    assert len({safe_open(file, "pt").metadata()["model_fingerprint"] for file in files}) == 5
    checked = cli("verify", *flags, "--precision", "bf16")
    assert checked.code == 1 and "has only one rope theta" in checked.err

    both = {"rope_type": "default", "rope_theta": 1e4, FULL: {"rope_theta": 1e6}}
    ref.edit_json(model / "config.json", rope_parameters=both, layer_types=[FULL] * 3)
    checked = cli("encode", "a fox", *flags)
    assert checked.code == 1 and "would give every layer the outer one, 10000" in checked.err
