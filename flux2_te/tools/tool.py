"""What a job needs to know of a tool."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from flux2_te.config.recipes import CHOICES, InTool
from flux2_te.outputs.contents import Contents, Parts
from flux2_te.prompts.prompt import Prompt
from flux2_te.tools.setup import ConfigFile, Setup

MISTRAL_3_1 = "mistralai/Mistral-Small-3.1-24B-Instruct-2503"


def models_in(tool: str, flux2: Mapping[str, InTool]) -> dict[str, InTool]:
    """How a tool names each model, by our `--arch`: FLUX.2's three, and those of other recipes."""
    return {**flux2, **{n: r.in_tools[tool] for n, r in CHOICES.items() if tool in r.in_tools}}


@dataclass(frozen=True)
class Tool:
    name: str  # its --format
    models: Mapping[str, InTool]  # from `models_in`
    # The prompts that get a file, each with that file's path under the output.
    place: Callable[[Sequence[Prompt], InTool], list[tuple[str, Prompt]]]
    # One prompt's file, given its embedding's bytes.
    serialize: Callable[[Contents, memoryview, InTool], Parts]
    # Whether one of our files is named for this model, and not for another in the same cache.
    is_for: Callable[[Path, InTool], bool]
    # The captions of a folder of images, given their ending and the trigger word.
    read_folder: Callable[[Path, str, str | None], list[Prompt]] | None = None
    # What a config asks for, or None if it is not this tool's.
    read_config: Callable[[ConfigFile], Setup | None] | None = None
    # Whether a file that the trainer wrote itself, under one of our names, is for this caption.
    is_own: Callable[[Path, str], bool] | None = None
    config_kind: str = ""  # that config, for messages
    extra_prompts: tuple[Prompt, ...] = ()  # that it asks for beside any input's
    dtypes: tuple[str, ...] = ("bf16", "fp16", "fp32")
    needs_arch: bool = False  # its names tell FLUX.2's three models apart
    takes_trigger: bool = False
    beside_images: bool = False  # its files lie in the input, so one cache can lie within another
    names_by_id: bool = False  # and not by caption, so two inputs can claim one name
    keeps_using_files: bool = False  # even those whose captions have gone
    pads: bool = False  # every file has the most rows, whatever the recipe
    dev_weights: str = ""  # what it loads for dev, if that is not dev's own encoder
    dev_recipe: str = "dev"
