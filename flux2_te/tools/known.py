"""The tools that are known, and which of them a config file belongs to."""

from collections.abc import Callable
from pathlib import Path

from flux2_te.errors import Flux2TEError, naming_read_errors
from flux2_te.prompts.prompt import from_source
from flux2_te.tools.ai_toolkit import AI_TOOLKIT
from flux2_te.tools.comfyui import COMFYUI
from flux2_te.tools.config_file import ENDINGS, parse_config_file
from flux2_te.tools.musubi import MUSUBI
from flux2_te.tools.setup import ConfigFile, Setup
from flux2_te.tools.simpletuner import SIMPLETUNER
from flux2_te.tools.tool import Tool

TOOLS = {tool.name: tool for tool in (AI_TOOLKIT, MUSUBI, SIMPLETUNER, COMFYUI)}
ARCHITECTURES = {arch: None for tool in TOOLS.values() if tool.needs_arch for arch in tool.models}
_KINDS = " or ".join(tool.config_kind for tool in TOOLS.values() if tool.read_config)


def _read(config: ConfigFile) -> tuple[Tool, Setup]:
    for tool in TOOLS.values():
        if tool.read_config and (setup := tool.read_config(config)):
            return tool, setup
    raise Flux2TEError(f"{config.path} is not {_KINDS}")


def read_trainer_config(
    path: Path, output: str | None, model: Callable[[], str]
) -> tuple[Tool, Setup]:
    """The trainer whose config this is, and what it asks for. See `ConfigFile` for the rest."""
    if path.suffix.lower() not in ENDINGS:
        raise Flux2TEError(f"--trainer-config takes {_KINDS}, not {path}")
    try:
        with naming_read_errors():
            tool, setup = _read(ConfigFile(path, parse_config_file(path), output, model))
    except MemoryError:
        raise Flux2TEError(f"{path} and its captions do not fit in this machine's memory") from None
    if not setup.caches:
        raise Flux2TEError(f"{path} names no dataset of images")
    if not tool.names_by_id:  # the config makes the captions, so it is their input
        source = str(setup.file.resolve())
        setup.caches = {root: from_source(some, source) for root, some in setup.caches.items()}
    return tool, setup
