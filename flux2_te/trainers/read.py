"""A config file to its setup. Its keys tell whose it is."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import webencodings

from flux2_te.errors import Flux2TEError, naming_read_errors
from flux2_te.trainers.ai_toolkit import read_ai_toolkit, with_variables
from flux2_te.trainers.musubi import read_musubi
from flux2_te.trainers.section import Section
from flux2_te.trainers.setup import Setup
from flux2_te.trainers.simpletuner import read_simpletuner

MAX_CONFIG_BYTES = 2**24
_KINDS = (
    "musubi-tuner's dataset TOML, ai-toolkit's job YAML, or SimpleTuner's JSON of data backends"
)


def _parse(text: str, ending: str) -> Any:
    if ending == ".toml":
        if sys.version_info >= (3, 11):
            import tomllib
        else:
            import tomli as tomllib
        return tomllib.loads(text)
    if ending in (".json", ".jsonc"):
        document = json.loads(text)
        theirs = isinstance(document, dict) and "config" in document
        return json.loads(with_variables(text)) if theirs else document
    import yaml

    try:
        return yaml.safe_load(with_variables(text))
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from None


def _load(path: Path) -> Any:
    if path.suffix.lower() not in (".toml", ".yaml", ".yml", ".json", ".jsonc"):
        raise Flux2TEError(f"--trainer-config takes {_KINDS}, not {path}")
    with path.open("rb") as file:
        if len(raw := file.read(MAX_CONFIG_BYTES + 1)) > MAX_CONFIG_BYTES:
            raise Flux2TEError(f"{path}: a config may have at most {MAX_CONFIG_BYTES:,} bytes")
    try:
        return _parse(webencodings.decode(raw, webencodings.UTF8, "strict")[0], path.suffix.lower())
    except UnicodeError:
        raise Flux2TEError(
            f"{path} is not UTF-8, which the trainer needs; save it as that"
        ) from None
    except (ValueError, RecursionError) as error:
        raise Flux2TEError(f"cannot read {path}: {error}") from None


def read_trainer_config(path: Path, output: str | None, model: Callable[[], str]) -> Setup:
    """`model` names the recipe or architecture, and is asked only if the config depends on it."""
    with naming_read_errors():
        document = _load(path)
        if isinstance(document, list):
            setup = read_simpletuner(Section({"backends": document}, path), output, model)
        elif isinstance(document, dict) and "config" in document:
            setup = read_ai_toolkit(Section(document, path))
        elif isinstance(document, dict) and "datasets" in document:
            setup = read_musubi(Section(document, path))
        else:
            raise Flux2TEError(f"{path} is not {_KINDS}")
    if not setup.caches:
        raise Flux2TEError(f"{path} names no dataset of images")
    return setup
