"""musubi-tuner: `{image stem}_{architecture}_te.safetensors` in its cache directory."""

from collections.abc import Sequence
from pathlib import Path, PureWindowsPath

from flux2_te.checkpoint.containers.safetensors_header import read_shard_and_metadata
from flux2_te.config.recipes import InTool
from flux2_te.errors import Flux2TEError
from flux2_te.outputs.contents import Contents, Parts
from flux2_te.outputs.formats import lone_tensor_header
from flux2_te.prompts.kinds import IMAGES
from flux2_te.prompts.prompt import Collector, Prompt
from flux2_te.tools.captions import as_text_mode_reads, captioned_images
from flux2_te.tools.tool import models_in

_IMAGES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".avif", ".jxl")
_FLUX2 = {"klein-4b": "f2k4b", "klein-9b": "f2k9b", "dev": "f2d"}
MODELS = models_in(
    "musubi",
    {
        arch: InTool(
            name, "ctx_vec_bfloat16", metadata={"architecture": f"flux_2_{arch.replace('-', '_')}"}
        )
        for arch, name in _FLUX2.items()
    },
)


def read_images(root: Path, ending: str, trigger: str | None = None) -> list[Prompt]:
    def wanted(image: Path) -> bool:
        return len(image.parts) == 1 and image.suffix.lower() in _IMAGES

    found = Collector()
    for image, text in captioned_images(root, ending, wanted, found):
        if text is not None:
            found.add(as_text_mode_reads(text).strip(), str(root / image), image.name)
    return found.finish(str(root), "captioned images at its top level")


def place(prompts: Sequence[Prompt], model: InTool) -> list[tuple[str, Prompt]]:
    placed = []
    for prompt in prompts:
        image = PureWindowsPath(prompt.id)  # it splits at either kind of slash
        if image.suffix.lower() not in IMAGES:
            raise Flux2TEError(
                f"{prompt.where}: musubi names its files after images, and the id {prompt.id!r} is "
                "none. Pass a folder of images, or a table with --id-column image_path"
            )
        placed.append((f"{image.stem}_{model.name}_te.safetensors", prompt))
    return placed


def is_for(path: Path, model: InTool) -> bool:
    return path.name.endswith(f"_{model.name}_te.safetensors")


def is_own(path: Path, caption: str) -> bool:
    return read_shard_and_metadata(path)[1].get("caption1") == caption


def serialize(contents: Contents, data: memoryview, model: InTool) -> Parts:
    theirs = {**model.metadata, "caption1": contents.prompts[0], "format_version": "1.0.1"}
    return [lone_tensor_header(contents, model.tensor, contents.shape_in(model), theirs), data]
