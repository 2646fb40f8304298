"""The config of a file that has none, from its tensors' shapes."""

import re
from collections.abc import Callable, Collection

from flux2_te.checkpoint.config_json import parse_config
from flux2_te.checkpoint.tensor_names import EMBEDDING
from flux2_te.config.shapes import TRUNKS, Config
from flux2_te.errors import Flux2TEError, warn


def _likeliest_trunk(names: Collection[str], prefix: str, widths: tuple[int, int]) -> Config:
    """Returns a known trunk of the file's family, for its rope theta and eps."""
    has_tower = any("visual." in name for name in names)
    if f"{prefix}layers.0.self_attn.q_norm.weight" in names:
        return TRUNKS["qwen3-vl-4b" if has_tower else "klein-4b"]
    for name in ("qwen2.5-vl-3b", "qwen2.5-vl-7b", "ministral-3-3b"):
        trunk = TRUNKS[name]
        if widths == (trunk.hidden, trunk.mlp_width):
            return trunk
    has_qkv_bias = f"{prefix}layers.0.self_attn.k_proj.bias" in names
    return TRUNKS["qwen2.5-vl-7b" if has_qkv_bias and has_tower else "dev"]


def infer_config(
    origin: str,
    names: Collection[str],
    prefix: str,
    length: Callable[[str], int],
    is_usual: bool = False,
) -> Config:
    """Builds a config. `length` gives a tensor's first side, by its name without the prefix.

    `is_usual` says that the model is known to have its family's rope theta and eps.
    """
    layer = re.compile(re.escape(prefix) + r"layers\.(\d{1,6})\.")
    depth = 1 + max((int(m[1]) for m in map(layer.match, names) if m), default=0)
    widths = length("layers.0.input_layernorm.weight"), length("layers.0.mlp.gate_proj.weight")
    family = _likeliest_trunk(names, prefix, widths)
    head = length("layers.0.self_attn.q_norm.weight") if family.qk_norm else family.head_size
    q, k = (length(f"layers.0.self_attn.{name}_proj.weight") for name in "qk")
    raw = {
        "model_type": family.family,
        "vocab_size": length(EMBEDDING),
        "hidden_size": widths[0],
        "intermediate_size": widths[1],
        "num_hidden_layers": depth,
        "num_attention_heads": q // max(head, 1),
        "num_key_value_heads": k // max(head, 1),
        "head_dim": head,
        "rms_norm_eps": family.eps,
        "rope_theta": family.theta,
        "sliding_window": None,
        "attention_bias": f"{prefix}layers.0.self_attn.o_proj.bias" in names,
    }
    unknown = None
    if not head or q % head or k % head:
        unknown = f"its heads are not {head} wide"
    elif not family.is_qwen and widths == (5120, 14336):
        unknown = "it is Mistral NeMo, not Mistral Small"
    elif not family.is_qwen and not is_usual and widths != (family.hidden, family.mlp_width):
        unknown = "it is neither Qwen3 nor Mistral Small, so its shapes do not tell its rope theta"
    if unknown:
        is_gguf = origin.lower().endswith(".gguf")
        advice = "" if is_gguf else " Put the model's config.json beside it"
        raise Flux2TEError(f"{origin}: {unknown}.{advice}")
    config = parse_config(raw, origin)
    if config.trunk is None and not is_usual:
        warn(
            f"{origin} has no config and the shape of no FLUX.2 encoder; taking it for "
            f"{config.family}, with rope theta {config.theta:g} and eps {config.eps:g}"
        )
    return config
