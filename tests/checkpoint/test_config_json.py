import json
import random
import re
from contextlib import suppress

import pytest

from flux2_te import Flux2TEError
from flux2_te.checkpoint.config_json import parse_config
from flux2_te.checkpoint.containers.synthetic import SHAPES
from tests import references as ref

BASE = {"model_type": "qwen3", "rms_norm_eps": 1e-6, **ref.SMALL}
FULL, SLIDING = "full_attention", "sliding_attention"


@pytest.mark.parametrize("name", ["klein-4b", "klein-9b"])
def test_the_benchmarks_shapes_are_the_published_ones(data, name):
    assert parse_config(json.loads((data / name / "config.json").read_text()), "") == SHAPES[name]


def test_the_nested_theta_wins():
    assert parse_config({**BASE, "rope_theta": 5}, "").theta == 1e6
    assert parse_config({**BASE, "rope_theta": 5, "rope_parameters": None}, "").theta == 5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "qwen3_moe", "num_experts": 8}, "MoE"),
        ({"model_type": "gemma3"}, "model_type 'gemma3'"),
        ({"model_type": "llama", "rope_scaling": {"rope_type": "llama3"}}, "rope scaling"),
        ({"rope_scaling": {"type": "yarn"}}, "rope scaling"),
        ({"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e6}}, "rope scaling"),
        ({"rope_parameters": None}, "rope_theta is missing"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised.*awq"),
        ({"rope_parameters": {FULL: {"rope_type": "yarn"}}}, f"rope_parameters.{FULL} has type"),
        ({"rope_parameters": {FULL: {"partial_rotary_factor": 0.5}}}, "partial_rotary_factor"),
        ({"rope_parameters": {FULL: None}, "rope_theta": 5}, "without rotary"),
        ({"rope_parameters": {SLIDING: {"rope_theta": 5}}}, f"{FULL}: rope_theta is missing"),
        ({"rope_parameters": {"global": {"rope_theta": 5}}}, "'global', which is no layer type"),
        ({"rope_parameters": {FULL: {"rope_theta": 5}}, "layer_types": [FULL]}, "1 entries for 28"),
        ({"rope_scaling": {FULL: {"rope_theta": 5}}}, "rope scaling"),
        ({"hidden_act": "quick_gelu"}, "hidden_act 'quick_gelu'"),
        ({"hidden_act": "mish"}, "hidden_act 'mish'"),
        ({"hidden_act": "SiLU"}, "hidden_act 'SiLU'.*read are silu, "),
        ({"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 26}, "window"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"head_dim": 15}, "head_dim"),
        ({"hidden_size": "48"}, "hidden_size"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(refused, tmp_path, changes, message):

    (tmp_path / "config.json").write_text(json.dumps({**BASE, **changes}))
    assert re.search(message, refused("encode", "a", "--model", tmp_path))


@pytest.mark.parametrize("seed", range(20))
def test_sliding_windows_are_where_transformers_puts_them(seed):
    from transformers import Qwen3Config

    rng = random.Random(seed)
    choices = {
        "use_sliding_window": [True, True, False],
        "sliding_window": [None, 64],
        "max_window_layers": [0, 5, 40],
    }
    extra = {key: rng.choice(values) for key, values in choices.items() if rng.random() < 0.8}
    theirs = Qwen3Config(**ref.SMALL, **extra)
    expected = [
        (layer, theirs.sliding_window)
        for layer, kind in enumerate(theirs.layer_types)
        if kind == "sliding_attention"
    ]
    assert list(parse_config({**BASE, **extra}, "").windows) == expected
    assert list(parse_config(theirs.to_dict(), "").windows) == expected


@pytest.mark.parametrize("seed", range(30))
def test_each_layers_theta_is_transformers_own(seed):
    from transformers import Qwen3Config

    if not hasattr(Qwen3Config, "nested_rope_parameter_keys"):
        pytest.skip("this transformers cannot fill in a nested rope_parameters for Qwen3")
    rng = random.Random(seed)
    sections = [{}, {"rope_theta": 1e4}, {"rope_theta": 1e6, "rope_type": "default"}]
    raw = {"rope_theta": 777.0, "use_sliding_window": True, "max_window_layers": rng.randint(0, 28)}
    raw["rope_parameters"] = {kind: dict(rng.choice(sections)) for kind in (FULL, SLIDING)}
    if rng.random() < 0.5:
        raw["layer_types"] = rng.choices([FULL, SLIDING], k=28)
    ours = parse_config({**BASE, **raw}, "")
    theirs = Qwen3Config(**{**ref.SMALL, **raw})
    expected = [theirs.rope_parameters[kind]["rope_theta"] for kind in theirs.layer_types]
    assert ours.variations.get("layer_thetas", [ours.theta] * 28) == expected
    assert bool(ours.variations) == (len(set(expected)) > 1)  # one theta keeps the usual hashes


def test_any_value_in_any_field_is_read_or_refused():
    keys = [*BASE, "layer_types", "sliding_window", "max_window_layers", "quantization_config"]
    for key in [*keys, "rope_scaling", "hidden_act"]:
        for value in [None, True, -1, 0, 1.5, float("nan"), "x", [], [[]], {"a": {}}, {FULL: 3}]:
            with suppress(Flux2TEError):
                config = parse_config({**BASE, "use_sliding_window": True, key: value}, "")
                assert config.layer_parameters > 0 and config.theta > 0 and config.eps > 0
