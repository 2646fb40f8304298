"""What goes into a model's INT8 file beside its trunk, and which models such a file can hold."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from flux2_te.checkpoint.base import Checkpoint
from flux2_te.checkpoint.config_json import text_section
from flux2_te.checkpoint.obeyed import MODEL_KEYS, TOKENIZER_KEYS
from flux2_te.checkpoint.provenance import Provenance
from flux2_te.checkpoint.tensors import FLOATS, FileTensor, Stored
from flux2_te.config.recipes import DEV, KLEIN, RECIPES
from flux2_te.config.shapes import TRUNKS, Config
from flux2_te.errors import Flux2TEError
from flux2_te.tokenizer.files import is_tekken, to_tekken

_TOLD_BY_SHAPES = {"qwen3": "klein-4b", "qwen3_vl": "qwen3-vl-4b", "mistral": "dev"}
_CONFIG_KEYS = (*MODEL_KEYS, "tie_word_embeddings", "max_position_embeddings")


def check_settings(config: Config, name: str) -> None:
    """Raises unless the shapes tell all, since such a file has no config, here or in ComfyUI."""
    if config.family not in _TOLD_BY_SHAPES:
        raise Flux2TEError(f"{name} is {config.family}, and only Qwen3, Qwen3-VL and Mistral fit")
    taken = TRUNKS[_TOLD_BY_SHAPES[config.family]]
    if config.qk_norm:
        taken = replace(taken, head_size=config.head_size)
    for field in ("theta", "eps", "head_size", "activation", "windows", "named_thetas", "mlp_bias"):
        own = getattr(config, field)
        if own != getattr(taken, field):
            raise Flux2TEError(
                f"{name} has the {field.replace('_', ' ')} {own}, and a single file of its kind is "
                f"taken to have {getattr(taken, field)}. So it would give other embeddings"
            )


def other_tensors(checkpoint: Checkpoint) -> dict[str, Stored]:
    """Returns the output head and Qwen's vision tower, which ComfyUI uses, by its names."""
    checkpoint.head()  # which refuses one that an adapter changes
    found: dict[str, Stored] = {}
    for name, stored in checkpoint.others(_is_kept).items():
        if isinstance(stored, FileTensor) and stored.dtype not in FLOATS:
            raise Flux2TEError(f"{checkpoint.name}: {name} is quantised. Start from a bf16 file")
        is_vision = "visual." in name
        found["model.visual." + name.partition("visual.")[2] if is_vision else "lm_head.weight"] = (
            stored
        )
    if checkpoint.config.family == "qwen3_vl" and not any("visual." in name for name in found):
        raise Flux2TEError(
            f"{checkpoint.name} lacks the vision tower, by which a single file is known as "
            "Qwen3-VL. Start from its .safetensors file"
        )
    return found


def _is_kept(name: str) -> bool:
    return "visual." in name or name.endswith("lm_head.weight")


def tekken_of(checkpoint: Checkpoint) -> bytes:
    """Returns Mistral's tokenizer as ComfyUI reads it from the file. It has its own for Qwen."""
    return b"" if checkpoint.config.qk_norm else to_tekken(checkpoint.tokenizer(DEV)[0])


def _only(keys: Iterable[str], settings: dict[str, Any]) -> dict[str, Any]:
    """Returns those settings alone, since others may hold the paths of the user's machine."""
    return {key: settings[key] for key in keys if key in settings}


def provenance_of(checkpoint: Checkpoint) -> Provenance:
    """Collects all that decides an embedding from the files around the weights."""
    clue = checkpoint.clue()
    index = checkpoint.pipeline_settings()
    taps_keys = (recipe.taps_key for recipe in RECIPES.values())
    config = checkpoint.settings("config.json")
    kept = Provenance(
        image_model=clue.name if clue else None,
        pipeline=None if index is None else _only(taps_keys, index),
        config=_only(_CONFIG_KEYS, text_section(config) | config),
    )
    is_qwen = checkpoint.config.qk_norm
    found = checkpoint.own_tokenizer(KLEIN) if is_qwen else checkpoint.tokenizer(DEV)
    if found is None:
        return kept
    definition, origin = found
    settings = checkpoint.tokenizer_settings(origin, unusual=is_qwen)
    return replace(
        kept,
        tokenizer=definition.decode() if is_qwen or not is_tekken(origin) else None,
        tokenizer_settings=_only(TOKENIZER_KEYS, settings),
    )
