"""Caption files beside their images: `a.png` and `a.txt`."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from flux2_te.errors import Flux2TEError, cause_of, shortened, too_long, warn
from flux2_te.prompts.columns import Columns
from flux2_te.prompts.kinds import IMAGES, holds_no_captions
from flux2_te.prompts.prompt import MAX_PROMPT_BYTES, Collector
from flux2_te.prompts.reading import Reading
from flux2_te.prompts.records import add_records, parse_json
from flux2_te.prompts.text import read_lines

_ABOUT = re.compile(r"readme.*|licen[cs]e.*|copying|notice|requirements", re.IGNORECASE)


def files_in(root: Path, found: Collector) -> list[Path]:
    """Lists the files that are not hidden, by folder. Links are followed, but not in a circle."""

    def unreadable(error: OSError) -> None:
        found.problem(f"cannot read {error.filename}: {cause_of(error)}")

    files = []
    for folder, inner, names in os.walk(root, onerror=unreadable, followlinks=True):
        here = Path(folder)
        above = {path.resolve() for path in (here, *here.parents)}
        inner[:] = sorted(n for n in inner if n[0] != "." and (here / n).resolve() not in above)
        for path in (here / name for name in sorted(names) if name[0] != "."):
            if path.exists():
                files.append(path)
            else:  # it may have been a whole folder, on a drive that is missing
                found.problem(
                    f"cannot read {path}: it is a link that leads nowhere{too_long(path)}"
                )
    return files


def caption_files(files: Sequence[Path], ending: str) -> list[Path]:
    """The files with that ending, less those that are no captions.

    If there is an image anywhere among `files`, a caption is named after an image or after another
    file, such as a video. Otherwise only a README and its like are left out.
    """
    texts = [path for path in files if path.name.lower().endswith(ending.lower())]
    others = set(files).difference(texts)
    names = {name.casefold() for path in others for name in (path.stem, path.name)}
    has_images = any(path.suffix.lower() in IMAGES for path in others)

    def is_caption(stem: str) -> bool:
        return stem.casefold() in names if has_images else not _ABOUT.fullmatch(stem)

    return [path for path in texts if is_caption(path.name[: -len(ending)])]


def check_caption_size(name: object, size: int, regular: bool) -> None:
    if size > 4 * MAX_PROMPT_BYTES or not regular:
        raise Flux2TEError(
            f"{name}: a caption must be a file of at most {MAX_PROMPT_BYTES:,} bytes"
        )


def counted(endings: Iterable[str]) -> str:
    common = Counter(endings).most_common(12)
    return ", ".join(f"{ending or 'no ending'} ({count:,})" for ending, count in common) or "none"


def no_captions(source: object, ending: str, seen: Iterable[str]) -> Flux2TEError:
    return Flux2TEError(
        f"{source} has no caption file that ends in {ending}. The endings there are "
        f"{counted(seen)}; name the captions' with --caption-ext, or in the trainer's config"
    )


def other_endings(files: Sequence[Path], ending: str) -> list[str]:
    """Returns the ending of each other file beside an image that could be its caption."""
    images = {(path.parent, path.stem) for path in files if path.suffix.lower() in IMAGES}
    endings = (path.suffix for path in files if (path.parent, path.stem) in images)
    return [e for e in endings if e.lower() != ending.lower() and not holds_no_captions(e.lower())]


def note_ending(ending: str, others: Sequence[str], found: Collector) -> None:
    also = f" (--caption-ext would read those in {counted(others)})" if others else ""
    found.chose(f"the files that end in {ending}{also}")


def read_caption(file: BinaryIO, name: str, reading: Reading, found: Collector) -> Any:
    """Returns a caption file's stripped text, or the record in a .json file."""
    text = "".join(read_lines(file, name, reading.text_encoding, found)).strip()
    try:
        return parse_json(text) if reading.has_records else text
    except ValueError as error:
        raise Flux2TEError(f"{name}: bad JSON ({error})") from None


def add_captions(
    captions: Iterable[tuple[str, Any, str]], name: str, reading: Reading, found: Collector
) -> None:
    """Adds captions, each of which is (where, what `read_caption` gave, its id)."""
    obeyed = ("input_format", "column", "id_column", "encoding", "caption_ext")
    reading.refuse_all_but(*obeyed, what=f"the caption files of {name}")
    numbered = reading.id_column == ""
    records = ((where, caption, None if numbered else id) for where, caption, id in captions)
    if reading.has_records:
        # A caption file's name is its id, unless a field is asked for.
        return add_records(records, name, Columns(reading.column, reading.id_column or ""), found)
    if reading.columns.prompt is not None or reading.columns.id:
        raise Flux2TEError(f"--column and --id-column need a table, and {name} has caption files")
    for where, text, id in records:
        found.add(text, where, id)


def read_sidecars(
    root: Path, files: Sequence[Path], paths: Sequence[Path], reading: Reading, found: Collector
) -> None:
    """Reads `paths`, which are the `caption_files` among the folder's `files`."""
    ending = reading.ending
    taken = set(paths)
    left = [p for p in files if p.name.lower().endswith(ending.lower()) and p not in taken]
    if left and not paths:
        raise Flux2TEError(
            f"no {ending} file in {root} is named after an image. If {left[0]} holds prompts, "
            "give it to --file itself"
        )
    if not paths:
        raise no_captions(root, ending, (path.suffix for path in files))
    for path in left:
        found.doubt(str(path), "it belongs to no image, so it is no caption")

    def captions() -> Iterator[tuple[str, Any, str]]:
        for path in paths:
            try:
                check_caption_size(path, path.stat().st_size, path.is_file())
                with path.open("rb") as file:
                    caption = read_caption(file, str(path), reading, found)
                yield str(path), caption, path.relative_to(root).as_posix()
            except OSError as error:
                found.problem(f"cannot read {path}: {error.strerror}")
            except Flux2TEError as error:
                found.problem(str(error))

    note_ending(ending, other_endings(files, ending), found)
    add_captions(captions(), str(root), reading, found)
    stems = {str(path)[: -len(ending)] for path in paths}
    images = (path for path in files if path.suffix.lower() in IMAGES)
    warn_of_bare_images([p for p in images if not {str(p), str(p.with_suffix(""))} & stems])


def warn_of_bare_images(bare: Sequence[object]) -> None:
    if bare:
        warn(f"images with no caption ({len(bare):,}): {shortened(bare, 20)}")
