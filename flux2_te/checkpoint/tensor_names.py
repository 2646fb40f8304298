"""The names and shapes of the tensors that a trunk needs."""

import re
from collections.abc import Collection

from flux2_te.config.shapes import Config
from flux2_te.errors import Flux2TEError

Shape = tuple[int, ...]

EMBEDDING = "embed_tokens.weight"
FINAL_NORM = "norm.weight"
HEAD = "lm_head.weight"
_PREFIXES = ("model.", "", "language_model.model.", "model.language_model.", "language_model.")
_ALL_IN_ONE = re.compile(r"(text_encoders\.\w+\.transformer\.model\.)embed_tokens\.weight")
_OTHER_MODELS = {
    r"\.lora_(A|down)\.": "a LoRA",
    r"(^|\.)(double_blocks|transformer_blocks|diffusion_model)\.": "an image model",
    r"(^|\.)decoder\.conv_in\.": "a VAE",
}
WHICH_FILE = "--model takes the Qwen3 or Mistral file that ComfyUI keeps in models/text_encoders"
# Each field of a loaded layer, and its names in a checkpoint's layer.
NORMS = {
    "attention_norm": "input_layernorm",
    "q_norm": "self_attn.q_norm",
    "k_norm": "self_attn.k_norm",
    "mlp_norm": "post_attention_layernorm",
}
MATRICES = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "attention_out": ("self_attn.o_proj",),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
}


def layer_shapes(config: Config) -> dict[str, Shape]:
    hidden = config.hidden
    mlp = config.mlp_width
    shapes: dict[str, Shape] = {
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
    }
    if config.qk_norm:
        shapes["self_attn.q_norm.weight"] = shapes["self_attn.k_norm.weight"] = (config.head_size,)
    for name, shape, bias in (
        ("self_attn.q_proj", (config.q_width, hidden), config.qkv_bias),
        ("self_attn.k_proj", (config.kv_width, hidden), config.qkv_bias),
        ("self_attn.v_proj", (config.kv_width, hidden), config.qkv_bias),
        ("self_attn.o_proj", (hidden, config.q_width), config.attention_bias),
        ("mlp.gate_proj", (mlp, hidden), config.mlp_bias),
        ("mlp.up_proj", (mlp, hidden), config.mlp_bias),
        ("mlp.down_proj", (hidden, mlp), config.mlp_bias),
    ):
        shapes[f"{name}.weight"] = shape
        if bias:
            shapes[f"{name}.bias"] = shape[:1]
    return shapes


def needed_shapes(config: Config, last_tap: int, has_norm: bool = True) -> dict[str, Shape]:
    """Every tensor up to `last_tap`. Only a tap at the whole model's depth has the final norm.

    A pruned model is not whole: it has lost that norm, or has fewer layers than were published.
    """
    shapes: dict[str, Shape] = {EMBEDDING: (config.vocabulary, config.hidden)}
    for index in range(last_tap):
        shapes |= {f"layers.{index}.{name}": shape for name, shape in layer_shapes(config).items()}
    if has_norm and last_tap == config.whole_depth:
        shapes[FINAL_NORM] = (config.hidden,)
    return shapes


def find_prefix(names: Collection[str], origin: str) -> str:
    for lead in ("", "text_encoder."):
        for prefix in _PREFIXES:
            if lead + prefix + EMBEDDING in names:
                return lead + prefix
    # An all-in-one checkpoint has its text encoders beside the image model and the VAE.
    inside = [found[1] for found in map(_ALL_IN_ONE.fullmatch, names) if found]
    if inside[1:]:
        raise Flux2TEError(f"{origin} holds several text encoders: {', '.join(sorted(inside))}")
    if inside:
        return inside[0]
    for pattern, kind in _OTHER_MODELS.items():
        if any(re.search(pattern, name) for name in names):
            raise Flux2TEError(f"{origin} is {kind}, not a text encoder. {WHICH_FILE}")
    raise Flux2TEError(
        f"{origin}: the tensor model.{EMBEDDING} is missing, under every known prefix "
        f"(the first names are {', '.join(sorted(names)[:3]) or 'none'})"
    )


def refuse_unread(
    names: Collection[str], prefix: str, needed: Collection[str], origin: str
) -> None:
    """Raises if a layer that we run holds a tensor that we do not read, such as a scale."""
    layers = tuple(f"{prefix}layers.{n}." for n in set(map(layer_of, needed)) - {None})
    layers += (prefix + EMBEDDING.removesuffix("weight"),)
    for name in names:
        unread = name.startswith(layers) and name.removeprefix(prefix) not in needed
        if unread and not name.endswith("rotary_emb.inv_freq"):  # a buffer that old files kept
            raise Flux2TEError(
                f"{origin}: the config does not account for the tensor {name}. "
                "Other quantisations and unmerged adapters are not implemented"
            )


def layer_of(name: str) -> int | None:
    """Returns the layer's number in a name from `needed_shapes`, or None if it has none."""
    return int(name.split(".")[1]) if name.startswith("layers.") else None
