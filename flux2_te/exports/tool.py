"""What an export needs to know of a tool."""

from collections.abc import Callable
from dataclasses import dataclass

from flux2_te.outputs.contents import Contents
from flux2_te.prompts.prompt import Prompt


@dataclass(frozen=True)
class Tool:
    name: str
    # The captions of a folder of images, given the trigger word. Ids are the images' paths.
    read_folder: Callable[[str, str | None], list[Prompt]] | None
    # The prompts that get a file, each with that file's path under the output, given the model.
    place: Callable[[list[Prompt], str], list[tuple[str, Prompt]]]
    # One prompt's file, given its embedding's bytes and the model.
    serialize: Callable[[Contents, memoryview, str], list[bytes | memoryview]]
    dtypes: tuple[str, ...] = ("bf16", "fp16", "fp32")
    needs_arch: bool = False
