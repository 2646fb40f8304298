"""Any input to a checked list of prompts. The kind follows from the name's ending."""

import sys
from contextlib import nullcontext
from pathlib import Path

import webencodings

from flux2_te.errors import Flux2TEError
from flux2_te.prompts import records
from flux2_te.prompts.columns import Columns
from flux2_te.prompts.delimited import read_delimited
from flux2_te.prompts.prompt import Collector, Prompt
from flux2_te.prompts.sidecars import read_sidecars
from flux2_te.prompts.text import find_encoding, read_lines

_TABLES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet")


def read_prompts(
    source: str, column: str | None = None, id_column: str | None = None, encoding: str = "utf-8"
) -> list[Prompt]:
    """`source` is a file, a folder, or "-" for stdin. All its problems are raised together."""
    found, codec = Collector(), find_encoding(encoding)
    name = "stdin" if source == "-" else source
    try:
        _read(source, name, Columns(column, id_column), codec, found)
    except (OSError, UnicodeError) as error:
        found.problem(f"cannot read {name}: {getattr(error, 'strerror', None) or error}")
    except Flux2TEError as error:
        found.problem(str(error))
    return found.finish(name)


def _read(
    source: str, name: str, columns: Columns, encoding: webencodings.Encoding, found: Collector
) -> None:
    path = Path(source)
    folder = source not in ("", "-") and path.is_dir()
    kind = "" if folder else path.suffix.lower()
    if kind not in _TABLES and columns != Columns():
        raise Flux2TEError(
            f"--column and --id-column need a table ({', '.join(_TABLES)}), not {name}"
        )
    if folder:
        return read_sidecars(path, encoding, found)
    if kind == ".parquet":
        return records.read_parquet(path, columns, found)
    with nullcontext(sys.stdin.buffer) if source == "-" else path.open("rb") as file:
        if kind == ".json":
            lines = read_lines(file, name, encoding, found, records.MAX_JSON_CHARACTERS)
            return records.read_json(lines, name, columns, found)
        lines = read_lines(file, name, encoding, found)
        if kind in (".jsonl", ".ndjson"):
            return records.read_json_lines(lines, name, columns, found)
        if kind in (".csv", ".tsv"):
            return read_delimited(lines, name, kind == ".tsv", columns, found)
        for number, line in enumerate(lines, 1):
            if text := line.strip():
                found.add(text, f"{name}, line {number}")
