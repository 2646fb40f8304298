"""A config file to its setup. Its keys tell whose it is."""

from collections.abc import Callable
from pathlib import Path

from flux2_te.errors import Flux2TEError, naming_read_errors
from flux2_te.prompts.prompt import from_source
from flux2_te.trainers.ai_toolkit import read_ai_toolkit
from flux2_te.trainers.musubi import read_musubi
from flux2_te.trainers.parse import ENDINGS, parse_config_file
from flux2_te.trainers.section import Section
from flux2_te.trainers.setup import Setup
from flux2_te.trainers.simpletuner import read_simpletuner
from flux2_te.trainers.simpletuner_model import main_config, main_config_beside

_KINDS = (
    "musubi-tuner's dataset TOML, ai-toolkit's job YAML, or SimpleTuner's config.json or its "
    "JSON of data backends"
)


def _read(path: Path, output: str | None, model: Callable[[], str]) -> tuple[Setup, Path]:
    """The setup, and the file that lists its datasets."""
    document = parse_config_file(path)
    if main := main_config(document, path):
        document = parse_config_file(path := main.path("data_backend_config"))
    if main or isinstance(document, list):
        backends = Section({"backends": document}, path)
        return read_simpletuner(backends, main or main_config_beside(path), output, model), path
    keys = document.keys() if isinstance(document, dict) else set()
    if "config" in keys:
        return read_ai_toolkit(Section(document, path)), path
    if {"datasets", "model"} <= keys:
        raise Flux2TEError(f"{path} is one process of ai-toolkit's; pass the whole job file")
    if "datasets" in keys:
        return read_musubi(Section(document, path)), path
    raise Flux2TEError(f"{path} is not {_KINDS}")


def read_trainer_config(path: Path, output: str | None, model: Callable[[], str]) -> Setup:
    """`model` names the recipe or architecture, and is asked only if the config depends on it."""
    if path.suffix.lower() not in ENDINGS:
        raise Flux2TEError(f"--trainer-config takes {_KINDS}, not {path}")
    try:
        with naming_read_errors():
            setup, datasets = _read(path, output, model)
    except MemoryError:
        raise Flux2TEError(f"{path} and its captions do not fit in this machine's memory") from None
    if not setup.caches:
        raise Flux2TEError(f"{path} names no dataset of images")
    if not setup.tool.names_by_id:  # the config makes the captions, so it is their input
        source = str(datasets.resolve())
        setup.caches = {root: from_source(some, source) for root, some in setup.caches.items()}
    return setup
