"""SimpleTuner: `{MD5 of the caption}-{model family}.pt` in its text embeds cache."""

import hashlib
import io
from pathlib import Path

from flux2_te.exports.captions import captioned_images
from flux2_te.exports.tool import MISTRAL_3_1, Tool
from flux2_te.outputs.contents import Contents
from flux2_te.prompts.kinds import IMAGES
from flux2_te.prompts.prompt import Collector, Prompt

DROPOUT = Prompt("", "", "the caption for dropout")


def family_of(model: str) -> str:
    """Its `model_family`, from a recipe or an architecture. FLUX.2's three models share one."""
    return {"z-image": "z_image", "krea-2": "krea2"}.get(model, "flux2")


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
        placed.setdefault(f"{digest}-{family_of(arch)}.pt", prompt._replace(text=text))
    return list(placed.items())


def _serialize(contents: Contents, data: memoryview, arch: str) -> list[bytes | memoryview]:
    import torch

    from flux2_te.model.weights import DTYPES

    embeds = torch.frombuffer(data, dtype=DTYPES[contents.dtype]).view(contents.shape)
    spec, name = contents.spec, "attention_mask"
    mask = torch.from_numpy(spec.mask(contents.token_counts))
    if spec.recipe.varies:  # it batches whole files, and reads no row that the mask hides
        own, mask = embeds[0], torch.zeros(1, spec.length, dtype=torch.bool)
        mask[0, spec.among_pads(len(own), spec.length)] = True
        embeds = own.new_zeros(1, spec.length, spec.width).index_put_((mask,), own)
    if arch == "krea-2":
        embeds, name = embeds.unflatten(2, (len(spec.taps), -1)), "attention_masks"
    file = io.BytesIO()
    torch.save({"prompt_embeds": embeds, name: mask}, file)
    return [file.getbuffer()]


SIMPLETUNER = Tool(
    "simpletuner",
    lambda root, ending, trigger: read_images(root, ending),
    lambda prompts, arch: place_captions([*prompts, DROPOUT], arch),
    _serialize,
    lambda path, arch: path.name.endswith(f"-{family_of(arch)}.pt"),
    dev_weights=MISTRAL_3_1,
    dev_recipe="dev-simpletuner",
    others={"z-image": 512, "krea-2": 512},
    pads=True,
)
