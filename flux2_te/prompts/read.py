"""Any input to a checked list of prompts.

Its kind is --input-format, or else follows from its name's ending.
"""

import os
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from flux2_te.config.options import check_choice
from flux2_te.errors import Flux2TEError
from flux2_te.prompts.columns import column_number
from flux2_te.prompts.delimited import read_table
from flux2_te.prompts.folders import read_folder
from flux2_te.prompts.json_file import read_json_file
from flux2_te.prompts.kinds import refuse_by_ending
from flux2_te.prompts.lines import read_plain_lines
from flux2_te.prompts.parquet import read_parquet
from flux2_te.prompts.prompt import MAX_PROMPT_BYTES, Collector, Prompt
from flux2_te.prompts.reading import FILE_FORMATS, Reading
from flux2_te.prompts.records import add_records, json_lines
from flux2_te.prompts.shards import read_shard
from flux2_te.prompts.text import Gunzipped, read_lines

_MAX_JSON_LINE = 2**31
_BY_ENDING = {f".{kind}": kind for kind in ("csv", "tsv", "jsonl", "json", "parquet", "tar")}
_BY_ENDING[".ndjson"] = "jsonl"
_FLAGS_OBEYED = {  # by the reader of each kind, besides --input-format
    "lines": ("encoding",),
    "whole": ("encoding",),
    **dict.fromkeys(
        ("csv", "tsv"), ("column", "id_column", "encoding", "header_line", "delimiter")
    ),
    **dict.fromkeys(("jsonl", "json", "json-ids"), ("column", "id_column", "encoding")),
    "parquet": ("column", "id_column"),
    "tar": ("column", "id_column", "encoding", "caption_ext"),
}


def read_prompts(source: str, reading: Reading | None = None) -> list[Prompt]:
    """Reads a file, a folder, or "-" for stdin. All of its problems are raised together."""
    flags = reading or Reading()
    found = Collector()
    name = "stdin" if source == "-" else source

    def read_member(path: Path) -> None:
        with _noting_problems(str(path), found):
            _read_file(str(path), replace(flags, input_format=None), found)

    try:
        with _noting_problems(name, found):
            if source not in ("", "-") and Path(source).is_dir():
                read_folder(Path(source), flags, found, read_member)
            else:
                _read_file(source, flags, found)
        return found.finish(name)
    except MemoryError:
        found = Collector()  # which frees the prompts
    raise Flux2TEError(f"{name} does not fit in this machine's memory; split it into smaller files")


@contextmanager
def _noting_problems(name: str, found: Collector) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError, EOFError, zlib.error) as error:
        found.problem(f"cannot read {name}: {getattr(error, 'strerror', None) or error}")
    except Flux2TEError as error:
        found.problem(str(error))


def read_several(sources: Sequence[str], read: Callable[[str], list[Prompt]]) -> list[Prompt]:
    """Reads each input. With several, each id begins with its input's path, so none comes twice."""
    if len(set(map(os.path.realpath, sources))) < len(sources):
        raise Flux2TEError("--file names one input twice")
    if len(sources) == 1:
        return read(sources[0])
    prompts = [
        prompt._replace(id=f"{Path(source).as_posix()}/{prompt.id}")
        for source in sources
        for prompt in read(source)
    ]
    first: dict[str, Prompt] = {}
    for prompt in prompts:
        if first.setdefault(prompt.id, prompt) is not prompt:
            raise Flux2TEError(f"{prompt.where} is reached through two --file flags")
    return prompts


def _read_file(source: str, reading: Reading, found: Collector) -> None:
    path = Path(source)
    name = "stdin" if source == "-" else source
    zipped = path.suffix.lower() == ".gz"
    ending = (Path(path.stem) if zipped else path).suffix.lower()
    if reading.input_format is None:
        refuse_by_ending(name, ".tgz" if zipped and ending == ".tar" else ending)
    kind = reading.input_format or _BY_ENDING.get(ending, "lines")
    check_choice("--input-format for a file", kind, FILE_FORMATS)
    if kind == "lines" and column_number(reading.column) == 0:  # the whole line, as a column
        reading = replace(reading, input_format="lines", column=None)
    is_table = kind in ("csv", "tsv") or (
        kind == "lines"
        and reading.input_format is None
        and (reading.column, reading.header_line, reading.delimiter) != (None, None, None)
    )
    obeyed = _FLAGS_OBEYED["csv" if is_table else kind]
    reading.refuse_all_but("input_format", *obeyed, what=f"{name}, which is read as {kind}")
    if kind in ("parquet", "tar"):
        if zipped or source == "-":
            raise Flux2TEError(f"{name}: {kind} is read only from a file that is not compressed")
        found.begin_file(name, path.stat().st_size)
        if kind == "tar":
            return read_shard(path, reading, found)
        return read_parquet(path, reading.columns, found)
    found.begin_file(name, path.stat().st_size if zipped else None)
    with nullcontext(sys.stdin.buffer) if source == "-" else path.open("rb") as raw:
        file = Gunzipped(raw, name) if zipped else raw
        if is_table:
            lines = read_lines(file, name, reading.text_encoding, found)
            read_table(lines, name, kind, reading, found)
        else:
            _read_text(file, name, kind, reading, found)


def _read_text(
    file: BinaryIO | Gunzipped, name: str, kind: str, reading: Reading, found: Collector
) -> None:
    if kind in ("json", "json-ids"):
        text = "".join(read_lines(file, name, reading.text_encoding, found, _MAX_JSON_LINE))
        return read_json_file(text, name, reading.columns, kind == "json-ids", found)
    lines = read_lines(file, name, reading.text_encoding, found)
    if kind == "jsonl":
        add_records(json_lines(lines, name, found), name, reading.columns, found)
    elif kind == "lines":
        read_plain_lines(lines, name, reading.input_format is not None, found)
    else:
        text = ""
        while len(text) <= MAX_PROMPT_BYTES and (line := next(lines, "")):
            text += line
        found.chose("the whole file as one prompt")
        found.add(text if len(text) > MAX_PROMPT_BYTES else text.strip(), name)
