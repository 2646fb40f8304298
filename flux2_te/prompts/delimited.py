"""The rows of a CSV or TSV table.

Quotes around a cell are CSV's, and are taken off. In a TSV whose header is not quoted they are
text, but if a spreadsheet could have added every one of them, --input-format is needed.
"""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator

from flux2_te.errors import Flux2TEError
from flux2_te.prompts.columns import (
    PROMPT_NAMES,
    add_with_id,
    column_number,
    folded,
    listed,
    names_ids,
)
from flux2_te.prompts.header import TOP_LINES, Table, find_header, headed_table
from flux2_te.prompts.lines import refuse_fence, refuse_json
from flux2_te.prompts.numbered import numbered_table
from flux2_te.prompts.prompt import Collector
from flux2_te.prompts.reading import Reading
from flux2_te.prompts.text import MAX_LINE_CHARACTERS

_NO_DELIMITER = "\udfff"  # decoded text cannot hold it
_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)*("?)')  # with no last quote, it goes on past a tab or line
_TEXT_AFTER_QUOTES = re.compile(r'"[^"]+"[^"]')  # which no spreadsheet writes


def read_table(
    lines: Iterator[str], name: str, kind: str, reading: Reading, found: Collector
) -> None:
    """Adds a table's prompts. `kind` is csv, tsv, or lines for text that flags make a table of."""
    columns = reading.columns
    header_line = reading.header_line
    if reading.delimiter:
        delimiters = reading.delimiter.replace("tab", "\t")
    elif kind == "lines":
        delimiters = ",\t;|" if column_number(columns.prompt) is None else "\t"
    else:
        delimiters = ",;\t|" if kind == "csv" else "\t,;|"
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    top = list(itertools.islice(lines, header_line or TOP_LINES))
    if not top:
        return
    if kind == "lines":
        refuse_json(top[0].strip(), f"{name}, line 1", columns)
    if header_line and header_line > len(top):
        raise Flux2TEError(f"--header-line {header_line}: {name} ends at line {len(top)}")
    table = None if header_line else numbered_table(top, name, delimiters, columns, found)
    if table is None:
        place = header_line - 1 if header_line else find_header(top, name, delimiters, columns)
        table = headed_table(top, place, name, delimiters, columns, found)
    literal = kind != "csv" and table.delimiter == "\t" and '"' not in table.style
    rows = _rows(itertools.chain(top[table.first_row :], lines), name, table, literal, found)
    if literal and reading.input_format is None:
        rows = _refusing_a_spreadsheets_quotes(rows, table)
    _add_rows(rows, table, found)


def _is_another_header(cells: list[str], names: list[str], prompt_at: int) -> bool:
    """Whether a row names the prompts and another column, and has such a name for its prompt."""
    prompt_names = {*PROMPT_NAMES, *names[prompt_at : prompt_at + 1]}
    if prompt_names.isdisjoint(cells):
        return False
    known = {c for c in cells if c and (c in prompt_names or c in names or names_ids([c]))}
    return len(known) > 1 and not known.isdisjoint(cells[prompt_at : prompt_at + 1])


def _add_rows(rows: Iterable[tuple[str, list[str]]], table: Table, found: Collector) -> None:
    """Adds the rows' prompts. Where two files were joined, a header comes among them."""
    header = next(csv.reader([table.style], delimiter=table.delimiter, skipinitialspace=True), [])
    names = list(map(folded, header))
    for where, row in rows:
        cells = list(map(folded, row))
        if cells == names and table.width > 1:
            found.doubt(where, "this line equals the header, and is skipped")
            continue
        if cells == names:  # a lone word may be a caption
            found.doubt(where, "this line equals the header, and is read as a prompt")
        elif _is_another_header(cells, names, table.prompt_at):
            raise Flux2TEError(
                f"{where} is a second header, with the columns {listed(row)}. Save each table as "
                "a file of its own, and give each with --file"
            )
        _add_row(row, where, table, found)


def _rows(
    lines: Iterable[str], name: str, table: Table, literal: bool, found: Collector
) -> Iterator[tuple[str, list[str]]]:
    reader = csv.reader(
        lines,
        delimiter=table.delimiter if table.width > 1 else _NO_DELIMITER,
        quoting=csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL,
        skipinitialspace=f"{table.delimiter} " in table.style,
        strict=True,
    )
    while True:
        where = f"{name}, line {table.first_row + 1 + reader.line_num}"
        try:
            row = next(reader)
        except StopIteration:
            break
        except csv.Error:
            found.problem(
                f"{where}: a quoted cell does not end where it should. "
                "Quote the whole cell, and double the quotes inside it"
            )
        else:  # a lone "" is how writers tell an empty cell from an empty line
            if "".join(row).strip() or (row == [""] and table.width == 1):
                yield where, row


def _refusing_a_spreadsheets_quotes(
    rows: Iterator[tuple[str, list[str]]], table: Table
) -> Iterator[tuple[str, list[str]]]:
    doubted = None
    are_text = False
    for where, row in rows:
        for place, cell in enumerate(row):
            are_text = are_text or bool(_TEXT_AFTER_QUOTES.match(cell))
            quoted = _QUOTED.fullmatch(cell)
            if quoted and (place in (table.prompt_at, table.id_at) or not quoted[1]):
                doubted = doubted or where
        yield where, row
    if doubted and not are_text:
        raise Flux2TEError(
            f"{doubted}: a cell is in quotes. If a spreadsheet added them, pass --input-format "
            "csv. If they are part of the text, pass --input-format tsv"
        )


def _add_row(row: list[str], where: str, table: Table, found: Collector) -> None:
    if "".join(row[table.width :]).strip() or len(row) <= max(table.prompt_at, table.id_at or 0):
        first = "header" if table.first_row else "first row"
        return found.problem(f"{where}: {len(row)} cells, where the {first} has {table.width}")
    for place in (n for n in table.nameless if n < len(row) and row[n].strip()):
        return found.problem(
            f"{where}: {row[place].strip()[:40]!r} is under column {place + 1}, which has no name. "
            "Quote a prompt that holds the delimiter, or name that column"
        )
    text = row[table.prompt_at]
    refuse_fence(text, where)
    if table.id_at is None:
        found.add(text, where)
    else:
        add_with_id(found, text, row[table.id_at].strip(), where)
