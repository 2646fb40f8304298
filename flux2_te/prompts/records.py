"""Records with named fields, or plain strings: JSON Lines and Parquet."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from flux2_te.errors import Flux2TEError, need_extra
from flux2_te.prompts.columns import Columns, add_with_id
from flux2_te.prompts.prompt import Collector

_PARQUET_ROWS = 1024  # at a time: a small file can repeat a huge value without end


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if key in record:
            raise ValueError(f"the key {key[:40]!r} stands twice")
        record[key] = value
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys)


def parse_json(text: str) -> Any:
    try:
        return _DECODER.decode(text)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def add_records(
    records: Iterable[tuple[str, Any, str | None]], name: str, columns: Columns, found: Collector
) -> None:
    """Each is (where, record, its key if it has one). The first object settles the fields."""
    fields: tuple[str, str | None] | None = None
    for where, record, id in records:
        text = record
        if isinstance(record, dict):
            if fields is None:
                names = list(record)
                prompt_at, id_at = columns.choose(names, name, found)
                fields = names[prompt_at], None if id_at is None else names[id_at]
            if missing := [field for field in fields if field is not None and field not in record]:
                found.problem(f"{where}: there is no {missing[0]!r}")
                continue
            text = record[fields[0]]
            if fields[1] is not None:
                add_with_id(found, text, record[fields[1]], where)
                continue
        elif columns.prompt or columns.id:
            found.problem(f"{where}: --column and --id-column need an object here")
            continue
        else:
            found.chose("each string")
        found.add(text, where, id)


def json_lines(
    lines: Iterable[str], name: str, found: Collector
) -> Iterator[tuple[str, Any, None]]:
    for number, line in enumerate(lines, 1):
        if line.strip() and "\0" not in line:  # undecodable lines are reported already
            try:
                yield f"{name}, line {number}", parse_json(line), None
            except ValueError as error:
                found.problem(f"{name}, line {number}: bad JSON ({getattr(error, 'msg', error)})")


def read_parquet(path: Path, columns: Columns, found: Collector) -> None:
    need_extra(str(path), "parquet", "pyarrow")
    import pyarrow
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file)
            names = table.schema_arrow.names
            wanted = [names[i] for i in columns.choose(names, str(path), found) if i is not None]
            parts = table.iter_batches(_PARQUET_ROWS, columns=list(dict.fromkeys(wanted)))
            for number, row in enumerate((row for part in parts for row in part.to_pylist()), 1):
                if wanted[1:]:
                    add_with_id(found, row[wanted[0]], row[wanted[1]], f"{path}, row {number}")
                else:
                    found.add(row[wanted[0]], f"{path}, row {number}")
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise Flux2TEError(f"{path} cannot be read as Parquet: {error}") from None
