"""JSON Lines, JSON and Parquet: records with named fields, or plain strings."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from flux2_te.errors import Flux2TEError, need_extra
from flux2_te.prompts.columns import Columns, add_with_id
from flux2_te.prompts.prompt import Collector

MAX_NESTING = 100
MAX_JSON_CHARACTERS = 2**31

_STRING_OR_BRACKET = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?|[][{}]')
_DEPTH = {"[": 1, "{": 1, "]": -1, "}": -1}


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record: dict[str, Any] = {}
    for key, value in pairs:
        if key in record:
            raise ValueError(f"the key {key[:40]!r} stands twice")
        record[key] = value
    return record


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys)


def _parse(text: str) -> Any:
    if text.count("[") + text.count("{") > MAX_NESTING:
        steps = (_DEPTH.get(match[0], 0) for match in _STRING_OR_BRACKET.finditer(text))
        if any(depth > MAX_NESTING for depth in itertools.accumulate(steps)):
            raise ValueError(f"nested more than {MAX_NESTING} deep")
    return _DECODER.decode(text)


def _add_records(
    records: Iterable[tuple[str, Any, str | None]], name: str, columns: Columns, found: Collector
) -> None:
    """Each is (where, record, its key if it has one). The first object settles the fields."""
    fields: tuple[str, str | None] | None = None
    for where, record, id in records:
        text = record
        if isinstance(record, dict):
            if fields is None:
                names = list(record)
                prompt_at, id_at = columns.choose(names, name)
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
        found.add(text, where, id)


def read_json_lines(lines: Iterable[str], name: str, columns: Columns, found: Collector) -> None:
    def records() -> Iterator[tuple[str, Any, None]]:
        for number, line in enumerate(lines, 1):
            if line.strip() and "\0" not in line:  # undecodable lines are reported already
                try:
                    yield f"{name}, line {number}", _parse(line), None
                except ValueError as error:
                    found.problem(
                        f"{name}, line {number}: bad JSON ({getattr(error, 'msg', error)})"
                    )

    _add_records(records(), name, columns, found)


def _unwrap(document: dict[str, Any], name: str, columns: Columns) -> Any:
    """The list in an object around one, a lone record as a list, and otherwise the object."""
    keys = list(document)
    named = [keys[i] for i in columns.prompt_candidates(keys)]
    texts = [key for key in keys if isinstance(document[key], str)]
    lists = [key for key in keys if isinstance(document[key], list)]
    if set(named) & set(texts):
        if len(texts) > 1 and columns.prompt is None and columns.choose(keys, name)[1] is None:
            raise Flux2TEError(
                f"{name} could be one record, or ids with their prompts. Put records in a list"
            )
        return [document]
    if len(lists) == 1 and (
        not texts or all(isinstance(item, dict) for item in document[lists[0]])
    ):
        return document[lists[0]]
    return document


def read_json(lines: Iterable[str], name: str, columns: Columns, found: Collector) -> None:
    """A list, an object around one list, one record, or an object from ids to records."""
    text = "".join(lines)
    try:
        document = _parse(text) if text.strip() else []
    except ValueError as error:
        hint = "; name JSON Lines files .jsonl" if "Extra data" in str(error) else ""
        raise Flux2TEError(f"{name}: bad JSON ({error}){hint}") from None
    if isinstance(document, dict):
        document = _unwrap(document, name, columns)
    records: Iterable[tuple[str, Any, str | None]]
    if isinstance(document, dict):
        records = ((f"{name}, key {key!r}", value, key) for key, value in document.items())
    elif isinstance(document, list):
        records = ((f"{name}, item {n}", value, None) for n, value in enumerate(document, 1))
    else:
        raise Flux2TEError(f"{name} must hold a JSON list or object")
    _add_records(records, name, columns, found)


def read_parquet(path: Path, columns: Columns, found: Collector) -> None:
    need_extra(str(path), "parquet", "pyarrow")
    import pyarrow
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file)
            names = table.schema_arrow.names
            wanted = {names[i] for i in columns.choose(names, str(path)) if i is not None}
            rows = (
                row for part in table.iter_batches(columns=list(wanted)) for row in part.to_pylist()
            )
            records = ((f"{path}, row {n}", row, None) for n, row in enumerate(rows, 1))
            _add_records(records, str(path), columns, found)
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise Flux2TEError(f"{path} cannot be read as Parquet: {error}") from None
