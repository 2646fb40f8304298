"""Lines of text: a prompt on each, or the rows of a CSV or TSV table."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator

from flux2_te.errors import Flux2TEError
from flux2_te.prompts.columns import Columns, add_with_id, column_number
from flux2_te.prompts.header import (
    TOP_LINES,
    Table,
    find_table,
    names_prompts_surely,
    numbered_table,
)
from flux2_te.prompts.prompt import Collector
from flux2_te.prompts.text import MAX_LINE_CHARACTERS

_NO_DELIMITER = "\udfff"  # decoded text cannot hold it
_SPREADSHEET_QUOTED = re.compile(r'"[^"]*(?:""[^"]*)*"')
_EITHER_WAY = (
    "To read a table, number its columns, as in --column 2 --id-column 1. "
    "To take whole lines, pass --column 0"
)


def _refuse_a_header(line: str, name: str) -> None:
    cells = re.split("[,;|\t]", line)
    if cells[1:] and " " not in line and names_prompts_surely(cells):
        column = cells[Columns().prompt_candidates(cells)[0]]
        raise Flux2TEError(
            f"{name} begins with a table's header, {line[:60]!r}. To read the table, pass "
            f"--column {column}. To take whole lines, pass --column 0"
        )


def _read_whole_lines(lines: Iterable[str], name: str, asked: bool, found: Collector) -> None:
    found.chose("a prompt on each line")
    tabs, count = [], 0
    for number, line in enumerate(lines, 1):
        if text := line.strip():
            if not (count or asked):
                _refuse_a_header(text, name)
            found.add(text, f"{name}, line {number}")
            count += 1
            tabs += [number] * ("\t" in text and not asked)
    if 2 * len(tabs) > count:
        raise Flux2TEError(f"{name} has tabs in {len(tabs):,} of its lines. {_EITHER_WAY}")
    for number in tabs:
        found.doubt(f"{name}, line {number}", "a tab is read as part of the prompt")


def read_text(
    lines: Iterator[str], name: str, ending: str, columns: Columns, found: Collector
) -> None:
    delimiters, number = (
        {".csv": ",;\t|", ".tsv": "\t,;|"}.get(ending),
        column_number(columns.prompt),
    )
    if not delimiters and (columns == Columns() or (number == 0 and not columns.id)):
        return _read_whole_lines(lines, name, number == 0, found)
    if not delimiters and columns.prompt is None:
        raise Flux2TEError(f"--id-column needs a table, and {name} is plain text. {_EITHER_WAY}")
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    if top := list(itertools.islice(lines, TOP_LINES)):
        if delimiters or number is None:
            table = find_table(top, name, delimiters or ",\t;|", columns, found)
        else:
            table = numbered_table(top, name, "\t", columns, found)
        # In a TSV file quotes are part of the text, unless its writer quoted the header too.
        literal = ending != ".csv" and table.delimiter == "\t" and '"' not in table.style
        _read_rows(itertools.chain(top[table.first_row :], lines), name, table, literal, found)


def _read_rows(
    lines: Iterable[str], name: str, table: Table, literal: bool, found: Collector
) -> None:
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
                _add_row(row, where, table, literal, found)


def _add_row(row: list[str], where: str, table: Table, literal: bool, found: Collector) -> None:
    if "".join(row[table.width :]).strip() or len(row) <= max(table.prompt_at, table.id_at or 0):
        first = "header" if table.first_row else "first row"
        return found.problem(f"{where}: {len(row)} cells, where the {first} has {table.width}")
    for place in (n for n in table.nameless if n < len(row) and row[n].strip()):
        return found.problem(
            f"{where}: {row[place].strip()[:40]!r} is under column {place + 1}, which has no name. "
            "Quote a prompt that holds the delimiter, or name that column"
        )
    text = row[table.prompt_at]
    if literal and len(row) < table.width and text.startswith('"') and text.count('"') % 2:
        found.problem(f"{where}: a TSV cell cannot go on over a line's end; save it as CSV")
    elif literal and (_SPREADSHEET_QUOTED.fullmatch(text) or any(map(_opens_a_quote, row))):
        found.doubt(
            where, "quotes in a TSV file are kept; if a spreadsheet added them, save it as CSV"
        )
    elif not text:
        found.doubt(where, "an empty cell is read as the empty prompt")
    if table.id_at is None:
        found.add(text, where)
    else:
        add_with_id(found, text, row[table.id_at].strip(), where)


def _opens_a_quote(text: str) -> bool:
    """As the first part of a quoted cell that holds a tab or a line's end."""
    return text.startswith('"') and bool(_SPREADSHEET_QUOTED.fullmatch(text + '"'))
