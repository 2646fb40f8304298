"""SimpleTuner's main config, which says what model its list of data backends is for."""

import json
from pathlib import Path, PureWindowsPath

from flux2_te.config.options import parse_layers
from flux2_te.config.shapes import PUBLISHED
from flux2_te.errors import Flux2TEError
from flux2_te.tools.config_file import parse_config_file
from flux2_te.tools.section import Section
from flux2_te.tools.setup import Model
from flux2_te.tools.simpletuner.cache import FLUX2, MODELS
from flux2_te.tools.tool import MISTRAL_3_1

_OTHER_FAMILIES = {theirs.name: ours for ours, theirs in MODELS.items() if theirs != FLUX2}
_USUAL_ENCODERS = {
    "klein-4b": "black-forest-labs/FLUX.2-klein-base-4B",
    "klein-9b": "black-forest-labs/FLUX.2-klein-base-9B",
    "dev": MISTRAL_3_1,
    "z-image": "TONGYI-MAI/Z-Image-Turbo",  # the hub's cache tells this spelling from ours
}
_OF_FLAVOURS = {
    ("z-image", "base"): "TONGYI-MAI/Z-Image",
    ("krea-2", "turbo"): "krea/Krea-2-Turbo",
}
# What a data backend takes from the main config, unless it says otherwise.
INHERITED = ("caption_strategy", "instance_prompt", "prepend_instance_prompt")
# The keys that are named after text, and that we read or that change no cached file.
_KNOWN = """
    caption_strategy instance_prompt prepend_instance_prompt only_instance_prompt cache_dir_text
    qwen_text_encoder_model_name_or_path pretrained_text_encoder_model_name_or_path
    custom_text_encoder_intermediary_layers tokenizer_max_length caption_dropout_probability
    validation_prompt validation_negative_prompt validation_prompt_library user_prompt_library
    text_cache_ondemand text_embed_full_cache text_encoder_batch_size text_encoder_lr
    text_encoder_limit text_encoder_1_precision text_encoder_2_precision text_encoder_3_precision
    text_encoder_4_precision fully_unload_text_encoder group_offload_text_encoder
    ramtorch_text_encoder ramtorch_text_encoder_percent save_text_encoder freeze_encoder_after
    freeze_encoder_before freeze_encoder_strategy parquet_caption_column hub_token crepa_encoder
    crepa_drop_vae_encoder crepa_encoder_frames_batch_size crepa_encoder_image_size
    urepa_encoder_image_size
"""
NO_CACHE = "makes the trainer read no cache"


def main_config(document: object, path: Path) -> Section | None:
    """Returns the document as a main config, or else None. Its keys may be written as flags."""
    if not isinstance(document, dict):
        return None
    values = {str(key).removeprefix("--"): value for key, value in document.items()}
    return Section(values, path) if "data_backend_config" in values else None


def main_config_beside(backends: Path) -> Section | None:
    """The config.json in the same folder, if it names this list of backends."""
    path = backends.with_name("config.json")
    main = main_config(parse_config_file(path), path) if path.is_file() else None
    named = main.get("data_backend_config", str, "") if main else ""
    return main if PureWindowsPath(named).name == backends.name else None


def backends_file(main: Section) -> Path:
    """Returns the list of data backends. A shipped example's lies beside the examples' folders."""
    named = main.get("data_backend_config", str, "")
    examples = main.file.absolute().parent.parent
    shipped = examples / named.removeprefix("config/examples/")
    if named.startswith("config/examples/") and examples.name == "examples" and shipped.is_file():
        return shipped
    return main.path("data_backend_config")


def _layers(main: Section) -> tuple[int, ...] | None:
    key = "custom_text_encoder_intermediary_layers"
    given = main.values.get(key)
    try:
        return parse_layers(json.loads(given) if isinstance(given, str) else given)
    except (ValueError, Flux2TEError):
        raise main.error(f"{key} must be a list of whole numbers") from None


def read_model(main: Section) -> Model:
    family = main.need("model_family", str)
    arch = _OTHER_FAMILIES.get(family) or main.get("model_flavour", str) or "klein-9b"
    if family not in _OTHER_FAMILIES and (family != "flux2" or arch not in PUBLISHED):
        raise main.error(
            f"model_family {family!r} with model_flavour {main.values.get('model_flavour')!r} is "
            f"not read; those are flux2 ({', '.join(PUBLISHED)}), {' and '.join(_OTHER_FAMILIES)}"
        )
    main.refuse("text_cache_disable", NO_CACHE)
    main.refuse("train_text_encoder", "changes the encoder at every step")
    main.refuse_unknown(_KNOWN, only_of_text=True)
    keys = ["qwen_text_encoder_model_name_or_path"] if arch != "dev" else []
    if family == "flux2":
        keys.append("pretrained_text_encoder_model_name_or_path")
    if arch != "dev":
        keys.append("pretrained_model_name_or_path")
    encoder = next(filter(None, (main.get(key, str) for key in keys)), None)
    if encoder and encoder.endswith((".safetensors", ".gguf")):
        encoder = None  # an image model alone, for which the trainer takes the stock encoder
    length = main.get("tokenizer_max_length", float) if arch == "z-image" else None
    layers = _layers(main) if family == "flux2" else None
    usual = _OF_FLAVOURS.get((arch, main.get("model_flavour", str)), _USUAL_ENCODERS.get(arch))
    return Model(arch, encoder, layers, int(length) if length else None, usual)
