"""Images and their caption files, read as trainers read them: as UTF-8, with nothing forgiven."""

from collections.abc import Callable
from pathlib import Path

from flux2_te.errors import Flux2TEError
from flux2_te.prompts import sidecars
from flux2_te.prompts.prompt import Collector

Captioned = list[tuple[Path, str | None]]


def captioned_images(
    root: Path, ending: str, wanted: Callable[[Path], bool], found: Collector, needed: bool = True
) -> Captioned:
    """Each wanted image, relative to `root`, with its caption file's text or None if it has none.

    Where caption files are not `needed`, a folder with none of any ending is no error.
    """
    files = sidecars.files_in(root, found)
    images = Captioned()
    for image in (path for path in files if wanted(path.relative_to(root))):
        sidecar = image.with_name(image.stem + ending)
        text = _read(sidecar, found) if sidecar.exists() else None
        images.append((image.relative_to(root), text))
    bare = [root / image for image, text in images if text is None]
    others = sidecars.other_endings(files, ending)
    if images and len(bare) == len(images) and (needed or others):
        raise sidecars.no_captions(root, ending, (path.suffix for path in files))
    sidecars.note_ending(ending, others, found)
    sidecars.warn_of_bare_images(bare)
    return images


def _read(sidecar: Path, found: Collector) -> str:
    text = ""
    try:
        sidecars.check_caption_size(sidecar, sidecar.stat().st_size, sidecar.is_file())
        text = sidecar.read_bytes().decode()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        found.problem(f"{sidecar}, line {line}: the trainer reads only UTF-8; save it as that")
    except (OSError, Flux2TEError) as error:
        found.problem(str(error))
    if text.startswith("\ufeff"):
        found.doubt(str(sidecar), "the trainer takes its BOM for text, so that is encoded too")
    return text


def as_text_mode_reads(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
