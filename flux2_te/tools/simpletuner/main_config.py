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

_OTHER_FAMILIES = {theirs.name: ours for ours, theirs in MODELS.items() if theirs != FLUX2}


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
    return Model(arch, encoder, layers, int(length) if length else None)
