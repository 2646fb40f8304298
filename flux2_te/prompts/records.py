"""Records with named fields, or plain strings: the items of JSON and of JSON Lines."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

from flux2_te.prompts.columns import Columns, add_with_id
from flux2_te.prompts.prompt import Collector

Record = tuple[str, Any, str | None]  # where it is, its value, and its key if it has one


_STRUCTURED = (
    ". For structured prompts, pass --input-format lines if each is on a line, or whole for one"
)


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


def add_records(records: Iterable[Record], name: str, columns: Columns, found: Collector) -> None:
    """Adds each record's prompt. The first object settles the fields."""
    fields: tuple[str, str | None] | None = None
    for where, record, id in records:
        text = record
        if isinstance(record, dict):
            if fields is None:
                names = list(record)
                prompt_at, id_at = columns.choose(names, name, found, _STRUCTURED)
                fields = names[prompt_at], None if id_at is None else names[id_at]
            missing = [field for field in fields if field is not None and field not in record]
            if missing:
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
