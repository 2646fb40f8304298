"""What an export needs to know of a tool."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from flux2_te.outputs.contents import Contents
from flux2_te.prompts.prompt import Prompt

MISTRAL_3_1 = "mistralai/Mistral-Small-3.1-24B-Instruct-2503"


@dataclass(frozen=True)
class Tool:
    name: str
    # The captions of a folder of images, given their ending and the trigger word.
    read_folder: Callable[[Path, str, str | None], list[Prompt]] | None
    # The prompts that get a file, each with that file's path under the output, given the model.
    place: Callable[[list[Prompt], str], list[tuple[str, Prompt]]]
    # One prompt's file, given its embedding's bytes and the model.
    serialize: Callable[[Contents, memoryview, str], list[bytes | memoryview]]
    # Whether one of our files is named for this model, and not for another in the same cache.
    is_for: Callable[[Path, str], bool]
    dtypes: tuple[str, ...] = ("bf16", "fp16", "fp32")
    needs_arch: bool = False
    beside_images: bool = False  # so that one cache can lie within another
    names_by_id: bool = False  # so that two inputs can claim one name
    keeps_using_files: bool = False  # whose captions have gone
    dev_weights: str = ""  # what it loads for dev, if that is not dev's own encoder
    dev_recipe: str = "dev"
    # The recipes besides FLUX.2's whose files we write, each with the length that it cuts at.
    others: Mapping[str, int] = field(default_factory=dict)
    pads: bool = False  # every file has the most rows, whatever the recipe
