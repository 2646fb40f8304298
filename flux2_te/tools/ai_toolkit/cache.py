"""ai-toolkit: `_t_e_cache/{image stem}_{hash of the caption}.safetensors` beside each image."""

import base64
import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from flux2_te.config.recipes import InTool
from flux2_te.outputs.contents import Contents, Parts
from flux2_te.outputs.formats import lone_tensor_header
from flux2_te.outputs.stored import stored_prompts
from flux2_te.prompts.prompt import Collector, Prompt
from flux2_te.tools.captions import as_text_mode_reads, captioned_images
from flux2_te.tools.tool import models_in

_IMAGES = (".jpg", ".jpeg", ".png", ".webp")
_FLUX2 = {"klein-4b": "flux2_klein_4b", "klein-9b": "flux2_klein_9b", "dev": "flux2"}
MODELS = models_in(
    "ai-toolkit",
    {arch: InTool(name, "text_embed", has_batch_axis=True) for arch, name in _FLUX2.items()},
)


@dataclass(frozen=True)
class Rules:
    """A dataset's settings. By default, the files that most configs ask for."""

    ending: str
    trigger: str | None
    default: str | None = None  # for an image with no caption, or a blank one
    regularises: bool = False
    dropout: bool = True
    preserved: str | None = None  # the class that takes the trigger's place in a second caption
    follows_links: bool = True

    def _with_trigger(self, text: str) -> str:
        """Adds the trigger as ai-toolkit does, which strips nothing."""
        trigger = self.trigger or ""
        caption = text.replace("[name]", trigger).replace("[trigger]", trigger)
        missing = trigger.strip() and trigger not in caption and not self.regularises
        return f"{trigger} {caption}" if missing else caption

    def captions(self, text: str) -> list[str]:
        text = text if text.strip() or self.default is None else self.default
        # Earlier releases of ai-toolkit add a space after each comma, and later ones do not.
        texts = [text, text.replace(",", ", ")]
        if self.dropout:
            texts.append("")
        captions = [self._with_trigger(each) for each in texts]
        if self.preserved is not None and self.trigger is not None:
            captions += [caption.replace(self.trigger, self.preserved) for caption in captions]
        return list(dict.fromkeys(captions))


def read_images(root: Path, rules: Rules) -> list[Prompt]:
    """Reads the captions of a folder of images. Each prompt's id is its image's path."""

    def wanted(image: Path) -> bool:
        linked = not rules.follows_links and any(
            (root / p).is_symlink() for p in image.parents[:-1]
        )
        controls = (root / image).parent.name == "_controls"
        return image.suffix.lower() in _IMAGES and not (controls or linked)

    found = Collector()
    ids = []
    for image, text in captioned_images(root, rules.ending, wanted, found, rules.default is None):
        for caption in rules.captions(as_text_mode_reads(text or "")):
            found.add(caption, str(root / image), is_made=caption != text)
            ids.append(image.as_posix())
    prompts = found.finish(str(root), "images")
    return [prompt._replace(id=id) for prompt, id in zip(prompts, ids, strict=True)]


def read_folder(root: Path, ending: str, trigger: str | None) -> list[Prompt]:
    return read_images(root, Rules(ending, trigger))


def _ending(caption: str, model: InTool) -> str:
    key = {
        "caption": caption,
        "text_embedding_space_version": model.name,
        "text_embedding_version": 1,
    }
    digest = hashlib.md5(json.dumps(key, sort_keys=True).encode(), usedforsecurity=False)
    return f"_{base64.urlsafe_b64encode(digest.digest()).decode().rstrip('=')}.safetensors"


def place(prompts: Sequence[Prompt], model: InTool) -> list[tuple[str, Prompt]]:
    placed: dict[str, Prompt] = {}
    for prompt in prompts:
        image = PurePosixPath(prompt.id)
        name = image.parent / "_t_e_cache" / (image.stem + _ending(prompt.text, model))
        placed.setdefault(str(name), prompt)
    return list(placed.items())


def is_for(path: Path, model: InTool) -> bool:
    return any(path.name.endswith(_ending(caption, model)) for caption in stored_prompts(path))


def serialize(contents: Contents, data: memoryview, model: InTool) -> Parts:
    header = lone_tensor_header(contents, model.tensor, contents.shape_in(model), model.metadata)
    return [header, data]
