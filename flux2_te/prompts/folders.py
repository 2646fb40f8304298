"""What a folder holds: caption files, Hugging Face's metadata, or shards."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from flux2_te.prompts.kinds import IMAGES
from flux2_te.prompts.prompt import Collector
from flux2_te.prompts.sidecars import files_in, read_sidecars
from flux2_te.prompts.text import Reading

_METADATA = re.compile(r"metadata\.(jsonl|csv|parquet)(\.gz)?", re.IGNORECASE)
_ABOUT = re.compile(r"(readme|licen[cs]e|copying|notice|requirements)\b", re.IGNORECASE)


def _kinds(files: Sequence[Path], reading: Reading) -> dict[str, list[Path]]:
    """Each kind's files, with the kind to read first."""

    def ending_in(ending: str) -> list[Path]:
        return [path for path in files if path.name.lower().endswith(ending.lower())]

    metadata = [path for path in files if _METADATA.fullmatch(path.name)]
    kinds = {
        "caption": [path for path in ending_in(reading.ending) if not _ABOUT.match(path.name)],
        "metadata": metadata,
        "tar": ending_in(".tar"),
        "Parquet": [path for path in ending_in(".parquet") if not _METADATA.fullmatch(path.name)],
    }
    images = {n for path in files if path.suffix.lower() in IMAGES for n in (path.stem, path.name)}
    beside = any(path.stem in images for path in kinds["caption"])
    if reading.caption_ending:
        # img2dataset puts a .json of its figures beside each shard.
        first = ["caption", "tar"] if beside or not reading.has_records else ["tar", "caption"]
    elif reading.columns.prompt is not None or reading.columns.id:
        first = ["metadata", "Parquet"]
    else:
        first = ["metadata"] if images and not beside else []
    return {kind: kinds[kind] for kind in (*first, *kinds) if kinds[kind]}


def read_folder(
    root: Path, reading: Reading, found: Collector, read_file: Callable[[Path], None]
) -> None:
    files = files_in(root, found)
    kinds = _kinds(files, reading)
    kind = next(iter(kinds), "caption")
    for other in list(kinds)[1:]:
        for path in kinds[other]:
            found.doubt(str(path), f"not read, since the folder's {kind} files are")
    if kind == "caption" or (reading.caption_ending and kind != "tar"):
        return read_sidecars(root, files, reading, found)
    found.chose(f"{len(kinds[kind]):,} {kind} file{'s' * bool(kinds[kind][1:])}")
    for path in kinds[kind]:
        if kind == "metadata":  # its file names are from its own folder
            found.id_prefix = "".join(f"{part}/" for part in path.parent.relative_to(root).parts)
        read_file(path)
