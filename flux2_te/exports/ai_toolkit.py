"""ai-toolkit: `_t_e_cache/{image stem}_{hash of the caption}.safetensors` beside each image."""

import base64
import hashlib
import json
from pathlib import Path, PurePosixPath

from flux2_te.exports.captions import as_text_mode_reads, captioned_images
from flux2_te.exports.tool import Tool
from flux2_te.outputs.contents import Contents
from flux2_te.outputs.formats import lone_tensor_header
from flux2_te.prompts.prompt import Collector, Prompt

_IMAGES = (".jpg", ".jpeg", ".png", ".webp")
_ARCHITECTURES = {"klein-4b": "flux2_klein_4b", "klein-9b": "flux2_klein_9b", "dev": "flux2"}
_DROPOUT = " (dropout)"  # ends the id of an image's second prompt


def _caption(text: str, trigger: str) -> str:
    """Its own quirks included: nothing is stripped, and every comma gains a space."""
    caption = text.replace(",", ", ").replace("[name]", trigger).replace("[trigger]", trigger)
    return f"{trigger} {caption}" if trigger.strip() and trigger not in caption else caption


def _read_folder(source: str, trigger: str | None) -> list[Prompt]:
    def wanted(image: Path) -> bool:
        return image.suffix.lower() in _IMAGES and (source / image).parent.name != "_controls"

    found = Collector()
    for image, text in captioned_images(Path(source), wanted, found):
        caption, dropped = (
            _caption(t, trigger or "") for t in (as_text_mode_reads(text or ""), "")
        )
        found.add(caption, str(source / image), image.as_posix())
        if dropped != caption:
            found.add(dropped, str(source / image), image.as_posix() + _DROPOUT)
    return found.finish(source, "images")


def _place(prompts: list[Prompt], arch: str) -> list[tuple[str, Prompt]]:
    placed = []
    for prompt in prompts:
        key = {
            "caption": prompt.text,
            "text_embedding_space_version": _ARCHITECTURES[arch],
            "text_embedding_version": 1,
        }
        digest = hashlib.md5(json.dumps(key, sort_keys=True).encode(), usedforsecurity=False)
        code = base64.urlsafe_b64encode(digest.digest()).decode().rstrip("=")
        image = PurePosixPath(prompt.id.removesuffix(_DROPOUT))
        placed.append(
            (str(image.parent / "_t_e_cache" / f"{image.stem}_{code}.safetensors"), prompt)
        )
    return placed


def _serialize(contents: Contents, data: memoryview, arch: str) -> list[bytes | memoryview]:
    return [lone_tensor_header(contents, "text_embed", contents.shape), data]


AI_TOOLKIT = Tool("ai-toolkit", _read_folder, _place, _serialize, needs_arch=True)
