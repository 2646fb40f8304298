"""SimpleTuner: `{MD5 of the caption}-flux2.pt` in its text embeds cache, for all three models."""

import hashlib
import io
from pathlib import Path

from flux2_te.exports.captions import captioned_images
from flux2_te.exports.tool import MISTRAL_3_1, Tool
from flux2_te.outputs.contents import Contents
from flux2_te.prompts.kinds import IMAGES
from flux2_te.prompts.prompt import Collector, Prompt

DROPOUT = Prompt("", "", "the caption for dropout")


def read_images(root: Path, ending: str, lead: str = "", whole: bool = False) -> list[Prompt]:
    """Each line is a caption with `lead` before it, or each `whole` file is."""
    found = Collector()
    for image, text in captioned_images(root, ending, lambda p: p.suffix.lower() in IMAGES, found):
        lines = [] if text is None else [text] if whole else text.split("\n")
        for number, line in enumerate(lines, 1):
            if line or len(lines) == 1:
                found.add(lead + line, f"{root / image.with_suffix('')}{ending}, line {number}")
    return found.finish(str(root), "captioned images")


def place_captions(prompts: list[Prompt], arch: str) -> list[tuple[str, Prompt]]:
    """Equal captions share a file."""
    placed: dict[str, Prompt] = {}
    for prompt in prompts:
        text = prompt.text.strip()
        digest = hashlib.md5(text.encode(), usedforsecurity=False).hexdigest()
        placed.setdefault(f"{digest}-flux2.pt", prompt._replace(text=text))
    return list(placed.items())


def _serialize(contents: Contents, data: memoryview, arch: str) -> list[bytes | memoryview]:
    import torch

    from flux2_te.model.weights import DTYPES

    embeds = torch.frombuffer(data, dtype=DTYPES[contents.dtype]).view(contents.shape)
    mask = contents.spec.mask(contents.token_counts)
    file = io.BytesIO()
    torch.save({"prompt_embeds": embeds, "attention_mask": torch.from_numpy(mask)}, file)
    return [file.getbuffer()]


SIMPLETUNER = Tool(
    "simpletuner",
    lambda root, ending, trigger: read_images(root, ending),
    lambda prompts, arch: place_captions([*prompts, DROPOUT], arch),
    _serialize,
    dev_weights=MISTRAL_3_1,
    dev_recipe="dev-simpletuner",
)
