"""What a folder holds: caption files, Hugging Face's metadata, or shards.

A folder is read as the one kind that it has. If it has several, a flag must choose.
"""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

from flux2_te.config.options import check_choice
from flux2_te.errors import Flux2TEError
from flux2_te.prompts.prompt import Collector
from flux2_te.prompts.reading import FOLDER_FORMATS, Reading
from flux2_te.prompts.sidecars import caption_files, files_in, read_sidecars

_METADATA = re.compile(r"metadata\.(jsonl|csv|parquet)(\.gz)?", re.IGNORECASE)


def _files_by_kind(files: Sequence[Path], reading: Reading) -> dict[str, list[Path]]:
    metadata = [path for path in files if _METADATA.fullmatch(path.name)]
    shards = [path for path in files if path.suffix.lower() == ".tar"]
    return {
        "captions": caption_files(files, reading.ending),
        "metadata": metadata,
        "tar": shards,
        "parquet": [p for p in files if p.suffix.lower() == ".parquet" and p not in metadata],
    }


def _choose_kind(root: Path, kinds: dict[str, list[Path]], reading: Reading) -> str:
    if reading.input_format:
        check_choice("--input-format for a folder", reading.input_format, FOLDER_FORMATS)
        return reading.input_format
    if reading.caption_ext:
        allowed = ["captions", "tar"]
    elif reading.column is not None or reading.id_column:
        allowed = ["metadata", "parquet"]
    else:
        allowed = list(FOLDER_FORMATS)
    # img2dataset puts a table and a .json of figures beside each shard, under the shard's name.
    shards = {path.with_suffix("") for path in kinds["tar"] if "tar" in allowed}

    def is_an_input(kind: str, path: Path) -> bool:
        return kind == "tar" or path.with_name(path.stem.removesuffix("_stats")) not in shards

    present = [kind for kind in allowed if any(is_an_input(kind, path) for path in kinds[kind])]
    if present[1:]:
        sources = " and in ".join(str(kinds[kind][0]) for kind in present)
        ways = " or ".join(f"--input-format {kind}" for kind in present)
        raise Flux2TEError(f"{root} has prompts in {sources}. Choose with {ways}")
    return present[0] if present else next((k for k in kinds if kinds[k]), "captions")


def read_folder(
    root: Path, reading: Reading, found: Collector, read_file: Callable[[Path], None]
) -> None:
    files = files_in(root, found)
    kinds = _files_by_kind(files, reading)
    kind = _choose_kind(root, kinds, reading)
    if kind == "captions" or (reading.caption_ext and not (reading.input_format or kind == "tar")):
        return read_sidecars(root, files, kinds["captions"], reading, found)
    if not kinds[kind]:
        raise Flux2TEError(f"--input-format {kind}: {root} has no such file")
    found.chose(f"its {kind} files ({len(kinds[kind]):,})")
    for path in kinds[kind]:
        if kind == "metadata":  # its file names are from its own folder
            found.id_prefix = "".join(f"{part}/" for part in path.parent.relative_to(root).parts)
        read_file(path)
