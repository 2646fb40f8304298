"""Reads a trunk from a transformers `config.json`. What is not implemented is refused."""

import math
from pathlib import Path
from typing import Any

from flux2_te.checkpoint.quant.known import FORMATS, READ
from flux2_te.config.shapes import FAMILIES, Config
from flux2_te.errors import Flux2TEError

_TEXT_MODELS = {"mistral3": "mistral", "qwen3_vl": "qwen3_vl", "qwen2_5_vl": "qwen2_5_vl"}
_FIXED_SCALINGS = ("yarn", "linear", "llama3")  # whose frequencies do not depend on the length
MAX_HEAD_SIZE = 256  # attention holds whole heads on chip

ACTIVATION_NAMES = {  # transformers' names, and ours
    **dict.fromkeys(("silu", "swish"), "silu"),
    **dict.fromkeys(("gelu", "gelu_python"), "gelu"),
    **dict.fromkeys(
        ("gelu_pytorch_tanh", "gelu_python_tanh", "gelu_new", "gelu_fast", "gelu_accurate"),
        "gelu_tanh",
    ),
    "relu": "relu",
}

_LAYER_TYPES = ("full_attention", "sliding_attention")
_EXPERT_KEYS = ("num_experts", "num_local_experts", "n_routed_experts")


def text_section(raw: dict[str, Any]) -> dict[str, Any]:
    """Returns the text model's values, which a model with a vision tower nests."""
    text = raw.get("text_config")
    kind = raw.get("model_type")
    if kind in tuple(_TEXT_MODELS) and isinstance(text, dict):
        outer = {"quantization_config": raw.get("quantization_config")}
        raw = {"model_type": _TEXT_MODELS[str(kind)], **outer, **text}
    kind = raw.get("model_type")
    if kind in ("qwen3_vl_text", "qwen2_5_vl_text"):
        return raw | {"model_type": kind.removesuffix("_text")}
    return raw


def describes_trunk(raw: dict[str, Any]) -> bool:
    return text_section(raw).get("model_type") in tuple(FAMILIES)


def parse_config(raw: dict[str, Any], origin: str, may_scale_rope: bool = False) -> Config:
    """The trunk that `raw` describes. Errors begin with `origin`, the file's name.

    With `may_scale_rope`, the caller must give the result its `frequencies`.
    """
    try:
        _refuse_unimplemented(text_section(raw), may_scale_rope)
        return _parse(text_section(raw))
    except ValueError as error:
        raise Flux2TEError(f"{origin}: {error}") from None


def parse_config_file(raw: dict[str, Any], path: Path) -> Config:
    """The same for a config as it is stored, which may send transformers on to another file."""
    if raw.get("configuration_files"):
        raise Flux2TEError(
            f"{path}: configuration_files is not implemented. Save the config that is meant as "
            "config.json, without that key"
        )
    return parse_config(raw, str(path))


def _positive(raw: dict[str, Any], key: str, default: Any = None, whole: bool = True) -> Any:
    value = default if raw.get(key) is None else raw[key]
    if value is None:
        raise ValueError(f"{key} is missing")
    if type(value) not in ((int,) if whole else (int, float)) or not 0 < value < math.inf:
        kind = "whole number" if whole else "number"
        raise ValueError(f"{key} must be a positive {kind}, not {value!r}")
    return value


def _section(raw: dict[str, Any], key: str) -> dict[str, Any]:
    section = raw.get(key) or {}
    if not isinstance(section, dict):
        raise ValueError(f"{key} must be an object, not {section!r}")
    return section


def _nested(rope: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {kind: value for kind, value in rope.items() if isinstance(value, dict)}


def unscaled_positions(raw: dict[str, Any]) -> int | None:
    """Ministral 3 scales its queries from this position on, which is not implemented."""
    rope = _section(text_section(raw), "rope_parameters")
    return (
        rope.get("original_max_position_embeddings") if rope.get("llama_4_scaling_beta") else None
    )


def has_nested_rope(raw: dict[str, Any]) -> bool:
    rope = _section(text_section(raw), "rope_parameters")
    return bool(rope.keys() & _LAYER_TYPES or _nested(rope))


def _refuse_unimplemented(raw: dict[str, Any], may_scale_rope: bool) -> None:
    for key in _EXPERT_KEYS:
        if raw.get(key):
            raise ValueError(f"mixture-of-experts (MoE) models are not implemented ({key} is set)")
    if raw.get("model_type") not in tuple(FAMILIES):
        raise ValueError(
            f"model_type {raw.get('model_type')!r} is not implemented; "
            f"the types read are {', '.join(FAMILIES)}"
        )
    quantization = _section(raw, "quantization_config") or _section(raw, "quantization")
    if quantization and not any(format.is_configured(quantization) for format in FORMATS):
        method = quantization.get("quant_method") or quantization
        raise ValueError(f"checkpoints quantised with {method} are not implemented; {READ}")
    ropes = {key: _section(raw, key) for key in ("rope_scaling", "rope_parameters")}
    if _nested(ropes["rope_scaling"]):
        raise ValueError("rope scaling is not implemented (rope_scaling has layer types)")
    ropes |= {f"rope_parameters.{k}": v for k, v in _nested(ropes["rope_parameters"]).items()}
    for key, rope in ropes.items():
        kind = rope.get("rope_type", rope.get("type", "default"))
        is_plain = kind in ("default", "mrope")  # the second is an older name
        if not (is_plain or (may_scale_rope and kind in _FIXED_SCALINGS)):
            raise ValueError(f"rope scaling is not implemented ({key} has type {kind!r})")
    for section in (raw, *ropes.values()):
        if section.get("partial_rotary_factor") not in (None, 1):
            raise ValueError("partial_rotary_factor is not implemented")
    if raw.get("hidden_act", "silu") not in tuple(ACTIVATION_NAMES):
        raise ValueError(
            f"hidden_act {raw['hidden_act']!r} is not implemented; "
            f"the names read are {', '.join(ACTIVATION_NAMES)}"
        )
    if raw.get("per_layer_config"):
        raise ValueError("layers that differ are not implemented (per_layer_config is set)")
    if raw.get("is_causal") is False:
        raise ValueError("bidirectional attention is not implemented (is_causal is false)")


def _windows(raw: dict[str, Any], depth: int) -> tuple[tuple[int, int], ...]:
    """Returns (layer, window) for each layer that slides, by transformers' rules and defaults."""
    kinds = raw.get("layer_types") or []
    if not isinstance(kinds, list):
        raise ValueError(f"layer_types must be a list, not {kinds!r}")
    for kind in kinds:
        if kind not in _LAYER_TYPES:
            raise ValueError(f"layer_types holds {kind!r}, which is not implemented")
    family = raw["model_type"]
    is_optional = family in ("qwen3", "qwen2_5_vl")
    slides = raw.get("use_sliding_window") if is_optional else family in ("mistral", "ministral3")
    if not slides or raw.get("sliding_window", 4096) is None:
        return ()
    window = _positive(raw, "sliding_window", 4096)
    if kinds:
        return tuple((i, window) for i, kind in enumerate(kinds) if kind == "sliding_attention")
    first = raw.get("max_window_layers", 28) if is_optional else 0
    if type(first) is not int:
        raise ValueError(f"max_window_layers must be a whole number, not {first!r}")
    return tuple((i, window) for i in range(first, depth))


def _thetas(raw: dict[str, Any], depth: int, sliding: set[int]) -> dict[str, Any]:
    """Returns Config's theta fields. None has a default: transformers' 10000 would be wrong."""
    rope = _section(raw, "rope_parameters")
    shared = raw.get("rope_theta") if rope.get("rope_theta") is None else rope["rope_theta"]
    if not has_nested_rope(raw):
        return {"theta": float(_positive(rope, "rope_theta", shared, whole=False))}
    unknown = _nested(rope).keys() - _LAYER_TYPES
    if unknown:
        raise ValueError(f"rope_parameters holds {min(unknown)!r}, which is no layer type")
    kinds = raw.get("layer_types") or [_LAYER_TYPES[layer in sliding] for layer in range(depth)]
    if len(kinds) != depth:
        raise ValueError(f"layer_types has {len(kinds)} entries for {depth} layers")
    thetas = {}
    for kind in dict.fromkeys(kinds):
        if rope.get(kind, {}) is None:
            raise ValueError(f"layers without rotary are not implemented ({kind} is null)")
        try:
            thetas[kind] = float(_positive(_section(rope, kind), "rope_theta", shared, whole=False))
        except ValueError as error:
            raise ValueError(f"rope_parameters for {kind}: {error}") from None
    if "rope_type" in rope and any(theta != shared for theta in thetas.values()):
        raise ValueError(
            f"rope_parameters has thetas for layer types, and transformers' {raw['model_type']} "
            f"would give every layer the outer one, {shared}. Delete whichever is not meant"
        )
    theta = thetas[kinds[0]]
    named = tuple((kind, other) for kind, other in thetas.items() if other != theta)
    return {"theta": theta, "named_thetas": named, "layer_types": tuple(kinds) if named else ()}


def _parse(raw: dict[str, Any]) -> Config:
    family = raw["model_type"]
    hidden = _positive(raw, "hidden_size")
    heads = _positive(raw, "num_attention_heads")
    depth = _positive(raw, "num_hidden_layers")
    kv_heads = _positive(raw, "num_key_value_heads", heads)
    head_size = _positive(raw, "head_dim", 128 if FAMILIES[family].qk_norm else hidden // heads)
    if heads % kv_heads:
        raise ValueError(f"num_key_value_heads ({kv_heads}) must divide the {heads} heads")
    if head_size % 2 or head_size > MAX_HEAD_SIZE:
        raise ValueError(f"head_dim must be even and at most {MAX_HEAD_SIZE}, not {head_size}")
    windows = _windows(raw, depth)
    return Config(
        family=family,
        hidden=hidden,
        mlp_width=_positive(raw, "intermediate_size"),
        depth=depth,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        vocabulary=_positive(raw, "vocab_size"),
        eps=float(_positive(raw, "rms_norm_eps", 1e-6, whole=False)),
        attention_bias=family in ("qwen3", "qwen3_vl", "llama") and bool(raw.get("attention_bias")),
        mlp_bias=family == "llama" and bool(raw.get("mlp_bias")),
        windows=windows,
        activation=ACTIVATION_NAMES[raw.get("hidden_act", "silu")],
        **_thetas(raw, depth, {layer for layer, _ in windows}),
    )
