"""SimpleTuner: `{MD5 of the caption}-flux2.pt` in its text embeds cache, for all three models."""

import hashlib
import io
from pathlib import Path

from flux2_te.exports.captions import captioned_images
from flux2_te.exports.tool import Tool
from flux2_te.outputs.contents import Contents
from flux2_te.prompts.prompt import Collector, Prompt
from flux2_te.prompts.sidecars import IMAGES


def _read_folder(source: str, trigger: str | None) -> list[Prompt]:
    found = Collector()
    for image, text in captioned_images(Path(source), lambda p: p.suffix.lower() in IMAGES, found):
        for number, line in enumerate([] if text is None else text.split("\n"), 1):
            if line.strip() or number == 1:
                found.add(line, f"{(source / image).with_suffix('.txt')}, line {number}")
    return found.finish(source, "captioned images")


def _place(prompts: list[Prompt], arch: str) -> list[tuple[str, Prompt]]:
    """Equal captions share a file, and dropout takes the empty one's."""
    placed: dict[str, Prompt] = {}
    for prompt in (*prompts, Prompt("", "", "the caption for dropout")):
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


SIMPLETUNER = Tool("simpletuner", _read_folder, _place, _serialize)
