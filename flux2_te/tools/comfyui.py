"""ComfyUI: files for its Load Conditioning node, named to be told apart in its menu."""

import re
from collections.abc import Sequence

from flux2_te.config.recipes import CHOICES, InTool
from flux2_te.config.shapes import PUBLISHED
from flux2_te.outputs.atomic import slug
from flux2_te.outputs.contents import Contents, Parts
from flux2_te.outputs.formats import CONDITIONING
from flux2_te.outputs.names import is_device
from flux2_te.prompts.prompt import Prompt
from flux2_te.tools.tool import Tool


def _place(prompts: Sequence[Prompt], model: InTool) -> list[tuple[str, Prompt]]:
    def stem(prompt: Prompt) -> str:
        if prompt.id.isdecimal():
            return f"{prompt.id}-{slug(prompt.text)}"
        plain = re.sub(r"[^\w-]+", "-", re.sub(r"\.[A-Za-z]{3,4}$", "", prompt.id)).strip("-")
        return plain if plain and not is_device(plain) else f"{plain}-"

    return [(f"{stem(prompt)}.safetensors", prompt) for prompt in prompts]


def _serialize(contents: Contents, data: memoryview, model: InTool) -> Parts:
    return [*CONDITIONING.preamble(contents), data]


_OTHERS = [name for name, recipe in CHOICES.items() if not recipe.is_flux2]
COMFYUI = Tool(
    "comfyui",
    dict.fromkeys([*PUBLISHED, *_OTHERS], InTool("", "conditioning")),
    _place,
    _serialize,
    is_for=lambda path, model: True,  # its files are the same for every model
    names_by_id=True,
)
