"""The config of a file that has none, from its tensors' shapes."""

import re
from collections.abc import Callable, Collection

from flux2_te.checkpoint.config_json import parse_config
from flux2_te.checkpoint.tensor_names import EMBEDDING
from flux2_te.config.shapes import TRUNKS, Config
from flux2_te.errors import Flux2TEError, warn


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
    qwen = f"{prefix}layers.0.self_attn.q_norm.weight" in names
    sees = any("visual." in name for name in names)
    family = TRUNKS["dev" if not qwen else "qwen3-vl-4b" if sees else "klein-4b"]
    head = length("layers.0.self_attn.q_norm.weight") if qwen else family.head_size
    q, k = (length(f"layers.0.self_attn.{name}_proj.weight") for name in "qk")
    raw = {
        "model_type": family.family,
        "vocab_size": length(EMBEDDING),
        "hidden_size": length("layers.0.input_layernorm.weight"),
        "intermediate_size": length("layers.0.mlp.gate_proj.weight"),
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
    widths = (raw["hidden_size"], raw["intermediate_size"])
    if not head or q % head or k % head:
        unknown = f"its heads are not {head} wide"
    elif not qwen and widths == (5120, 14336):
        unknown = "it is Mistral NeMo, not Mistral Small"
    elif not qwen and not is_usual and widths != (family.hidden, family.mlp_width):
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
