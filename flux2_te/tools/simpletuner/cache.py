"""SimpleTuner: `{MD5 of the caption}-{model family}.pt` in its text embeds cache."""

import hashlib
import io
from collections.abc import Sequence
from pathlib import Path

from flux2_te.config.recipes import InTool
from flux2_te.config.shapes import PUBLISHED
from flux2_te.outputs.contents import Contents, Parts
from flux2_te.prompts.kinds import IMAGES
from flux2_te.prompts.prompt import Collector, Prompt
from flux2_te.tools.captions import captioned_images
from flux2_te.tools.tool import models_in

DROPOUT = Prompt("", "", "the caption for dropout")
FLUX2 = InTool("flux2", "prompt_embeds", mask="attention_mask")  # its three models share names
MODELS = models_in("simpletuner", dict.fromkeys(PUBLISHED, FLUX2))


def read_images(root: Path, ending: str, lead: str = "", whole: bool = False) -> list[Prompt]:
    """Reads each line of a caption file, or each `whole` file, with `lead` before it."""
    found = Collector()
    for image, text in captioned_images(root, ending, lambda p: p.suffix.lower() in IMAGES, found):
        lines = [] if text is None else [text] if whole else text.split("\n")
        for number, line in enumerate(lines, 1):
            if line or len(lines) == 1:
                found.add(lead + line, f"{root / image.with_suffix('')}{ending}, line {number}")
    return found.finish(str(root), "captioned images")


def place(prompts: Sequence[Prompt], model: InTool) -> list[tuple[str, Prompt]]:
    placed: dict[str, Prompt] = {}
    for prompt in prompts:
        text = prompt.text.strip()
        digest = hashlib.md5(text.encode(), usedforsecurity=False).hexdigest()
        placed.setdefault(f"{digest}-{model.name}.pt", prompt._replace(text=text))
    return list(placed.items())


def is_for(path: Path, model: InTool) -> bool:
    return path.name.endswith(f"-{model.name}.pt")


def serialize(contents: Contents, data: memoryview, model: InTool) -> Parts:
    import torch

    from flux2_te.model.weights import DTYPES

    embeds = torch.frombuffer(data, dtype=DTYPES[contents.dtype]).view(contents.shape)
    spec = contents.spec
    mask = torch.from_numpy(spec.mask(contents.token_counts))
    if spec.recipe.varies:  # it batches whole files, and reads no row that the mask hides
        own = embeds[0]
        mask = torch.zeros(1, spec.length, dtype=torch.bool)
        mask[0, spec.among_pads(len(own), spec.length)] = True
        embeds = own.new_zeros(1, spec.length, spec.width).index_put_((mask,), own)
    if model.splits_taps:
        embeds = embeds.unflatten(2, (len(spec.taps), -1))
    file = io.BytesIO()
    torch.save({model.tensor: embeds, model.mask: mask}, file)
    return [file.getbuffer()]
