"""A folder of images with their captions beside them: `a.png` and `a.txt`."""

import os
from collections.abc import Iterator
from pathlib import Path

import webencodings

from flux2_te.errors import Flux2TEError, warn
from flux2_te.prompts.prompt import MAX_PROMPT_BYTES, Collector
from flux2_te.prompts.text import read_lines

IMAGES = {".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff"}
IMAGES |= {".avif", ".jxl", ".heic"}


def folders(root: Path, found: Collector) -> Iterator[list[Path]]:
    """Each folder's files, sorted, less hidden names. Links are followed, but not in a circle."""

    def unreadable(error: OSError) -> None:
        found.problem(f"cannot read {error.filename}: {error.strerror}")

    for folder, inner, names in os.walk(root, onerror=unreadable, followlinks=True):
        here = Path(folder)
        above = {path.resolve() for path in (here, *here.parents)}
        inner[:] = sorted(n for n in inner if n[0] != "." and (here / n).resolve() not in above)
        yield [here / name for name in sorted(names) if name[0] != "."]


def check_caption_file(path: Path) -> None:
    if path.stat().st_size > 4 * MAX_PROMPT_BYTES or not path.is_file():
        raise Flux2TEError(
            f"{path}: a caption must be a file of at most {MAX_PROMPT_BYTES:,} bytes"
        )


def _read_caption(path: Path, encoding: webencodings.Encoding, found: Collector) -> str:
    check_caption_file(path)
    with path.open("rb") as file:
        return "".join(read_lines(file, str(path), encoding, found)).strip()


def read_sidecars(root: Path, encoding: webencodings.Encoding, found: Collector) -> None:
    bare = []
    for files in folders(root, found):
        captions = [path for path in files if path.suffix.lower() == ".txt"]
        stems = {path.stem for path in captions}
        bare += [p for p in files if p.suffix.lower() in IMAGES and not {p.stem, p.name} & stems]
        for path in captions:
            try:
                text = _read_caption(path, encoding, found)
            except OSError as error:
                found.problem(f"cannot read {path}: {error.strerror}")
            except Flux2TEError as error:
                found.problem(str(error))
            else:
                found.add(text, str(path), path.relative_to(root).as_posix())
    warn_of_bare_images(bare)


def warn_of_bare_images(bare: list[Path]) -> None:
    if bare:
        names = ", ".join(map(str, bare[:20])) + ", ..." * (len(bare) > 20)
        warn(f"images with no caption ({len(bare):,}): {names}")
