"""Images and their sidecars, read as trainers read them: as UTF-8, with nothing forgiven."""

from collections.abc import Callable, Iterator
from pathlib import Path

from flux2_te.errors import Flux2TEError, warn
from flux2_te.prompts.prompt import Collector
from flux2_te.prompts.sidecars import check_caption_file, folders, warn_of_bare_images


def captioned_images(
    root: Path, wanted: Callable[[Path], bool], found: Collector
) -> Iterator[tuple[Path, str | None]]:
    """Each wanted image, relative to `root`, with its sidecar's text or None if it has none."""
    bare, marked = [], []
    for image in (path for files in folders(root, found) for path in files):
        if not wanted(relative := image.relative_to(root)):
            continue
        sidecar = image.with_suffix(".txt")
        if not sidecar.exists():
            bare.append(image)
            yield relative, None
            continue
        try:
            check_caption_file(sidecar)
            text = sidecar.read_bytes().decode()
        except UnicodeDecodeError as error:
            line = error.object.count(b"\n", 0, error.start) + 1
            found.problem(f"{sidecar}, line {line}: the trainer reads only UTF-8; save it as that")
        except (OSError, Flux2TEError) as error:
            found.problem(str(error))
        else:
            marked += [sidecar] * text.startswith("\ufeff")
            yield relative, text
    warn_of_bare_images(bare)
    if marked:
        warn(
            f"captions that begin with a BOM ({len(marked):,}), such as {marked[0]}: "
            "the trainer takes it for part of the text, so it is encoded too"
        )


def as_text_mode_reads(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
