"""musubi-tuner: `{image stem}_{architecture}_te.safetensors` in its cache directory."""

from pathlib import Path, PureWindowsPath

from flux2_te.errors import Flux2TEError
from flux2_te.exports.captions import as_text_mode_reads, captioned_images
from flux2_te.exports.tool import Tool
from flux2_te.outputs.contents import Contents
from flux2_te.outputs.formats import lone_tensor_header
from flux2_te.prompts.kinds import IMAGES
from flux2_te.prompts.prompt import Collector, Prompt

_IMAGES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".avif", ".jxl")
_ARCHITECTURES = {
    "klein-4b": ("f2k4b", "flux_2_klein_4b"),
    "klein-9b": ("f2k9b", "flux_2_klein_9b"),
    "dev": ("f2d", "flux_2_dev"),
    "z-image": ("zi", "z_image"),
    "krea-2": ("kr2", "krea2"),
}


def read_images(root: Path, ending: str, trigger: str | None = None) -> list[Prompt]:
    def wanted(image: Path) -> bool:
        return len(image.parts) == 1 and image.suffix.lower() in _IMAGES

    found = Collector()
    for image, text in captioned_images(root, ending, wanted, found):
        if text is not None:
            found.add(as_text_mode_reads(text).strip(), str(root / image), image.name)
    return found.finish(str(root), "captioned images at its top level")


def _place(prompts: list[Prompt], arch: str) -> list[tuple[str, Prompt]]:
    placed = []
    for prompt in prompts:
        image = PureWindowsPath(prompt.id)  # it splits at either kind of slash
        if image.suffix.lower() not in IMAGES:
            raise Flux2TEError(
                f"{prompt.where}: musubi names its files after images, and the id {prompt.id!r} is "
                "none. Pass a folder of images, or a table with --id-column image_path"
            )
        placed.append((f"{image.stem}_{_ARCHITECTURES[arch][0]}_te.safetensors", prompt))
    return placed


def _serialize(contents: Contents, data: memoryview, arch: str) -> list[bytes | memoryview]:
    theirs = {
        "architecture": _ARCHITECTURES[arch][1],
        "caption1": contents.prompts[0],
        "format_version": "1.0.1",
    }
    (_, rows, width), taps = contents.shape, len(contents.spec.taps)
    name, shape = {
        "z-image": ("varlen_llm_embed", (rows, width)),
        "krea-2": ("varlen_krea2_vl_embed", (rows, taps, width // taps)),
    }.get(arch, ("ctx_vec", (rows, width)))
    return [lone_tensor_header(contents, f"{name}_bfloat16", shape, theirs), data]


MUSUBI = Tool(
    "musubi",
    read_images,
    _place,
    _serialize,
    lambda path, arch: path.name.endswith(f"_{_ARCHITECTURES[arch][0]}_te.safetensors"),
    ("bf16",),
    needs_arch=True,
    names_by_id=True,
    keeps_using_files=True,
    others={"z-image": 512, "krea-2": 512},
)
