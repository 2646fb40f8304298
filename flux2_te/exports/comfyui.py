"""ComfyUI: files for its Load Conditioning node, named to be told apart in its menu."""

import re

from flux2_te.config.recipes import CHOICES
from flux2_te.exports.tool import Tool
from flux2_te.outputs.atomic import slug
from flux2_te.outputs.contents import Contents
from flux2_te.outputs.formats import CONDITIONING
from flux2_te.outputs.names import is_device
from flux2_te.prompts.prompt import Prompt


def _place(prompts: list[Prompt], arch: str) -> list[tuple[str, Prompt]]:
    def stem(prompt: Prompt) -> str:
        if prompt.id.isdecimal():
            return f"{prompt.id}-{slug(prompt.text)}"
        plain = re.sub(r"[^\w-]+", "-", re.sub(r"\.[A-Za-z]{3,4}$", "", prompt.id)).strip("-")
        return plain + "-" * (not plain or is_device(plain))

    return [(f"{stem(prompt)}.safetensors", prompt) for prompt in prompts]


def _serialize(contents: Contents, data: memoryview, arch: str) -> list[bytes | memoryview]:
    return [*CONDITIONING.preamble(contents), data]


COMFYUI = Tool(
    "comfyui",
    None,
    _place,
    _serialize,
    lambda path, arch: True,  # its names are the same for every model
    names_by_id=True,
    others={recipe.name: recipe.length for recipe in CHOICES.values() if recipe.trunk},
)
