"""CSV and TSV. The header is the first line that names the prompt column."""

import csv
import itertools
import re
from collections.abc import Iterator

from flux2_te.errors import warn
from flux2_te.prompts.columns import Columns, add_with_id
from flux2_te.prompts.prompt import Collector
from flux2_te.prompts.text import MAX_LINE_CHARACTERS

_LINES_ABOVE_HEADER = 20
_NO_DELIMITER = "\udfff"  # decoded text cannot hold it
_SPREADSHEET_QUOTED = re.compile(r'"(?:[^"]*"")+[^"]*"')


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _find_header(top: list[str], delimiters: str, columns: Columns) -> tuple[int, str]:
    """The header's place and delimiter; failing that, those of the line that is most like one."""
    splits = [(i, d, _cells(line, d)) for i, line in enumerate(top) for d in delimiters]
    named = [split for split in splits if columns.prompt_candidates(split[2])]
    if not named:
        return max(splits, key=lambda split: len(split[2]) > 1)[:2]
    first, _, cells = named[0]
    # A lone word such as "Caption" is a title if a header and its table follow it.
    for place, delimiter, header in named if sum(map(bool, cells)) == 1 else ():
        widths = {len(row) for row in csv.reader(top[place:], delimiter=delimiter) if any(row)}
        if place > first and len(header) > 1 and widths == {len(header)} and top[place + 1 :]:
            return place, delimiter
    return named[0][:2]


def read_delimited(
    lines: Iterator[str], name: str, tsv: bool, columns: Columns, found: Collector
) -> None:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    top = list(itertools.islice(lines, _LINES_ABOVE_HEADER + 1))
    if not top:
        return
    place, delimiter = _find_header(top, "\t,;|" if tsv else ",;\t|", columns)
    header = _cells(top[place], delimiter)
    prompt_at, id_at = columns.choose(header, name)
    if any(re.search(r"\w", line) for line in top[:place]):
        warn(f"{name}: the header is on line {place + 1}, and the text above it is skipped")
    # In a TSV file quotes are part of the text, unless its writer quoted the header too.
    literal = tsv and delimiter == "\t" and '"' not in top[place]
    reader = csv.reader(
        itertools.chain(top[place + 1 :], lines),
        delimiter=delimiter if len(header) > 1 else _NO_DELIMITER,
        quoting=csv.QUOTE_NONE if literal else csv.QUOTE_MINIMAL,
        skipinitialspace=f"{delimiter} " in top[place],
        strict=True,
    )
    empty: list[str] = []
    quoted: list[str] = []
    while True:
        where = f"{name}, line {place + 2 + reader.line_num}"
        try:
            row = next(reader)
        except StopIteration:
            break
        except csv.Error:
            found.problem(
                f"{where}: a quoted cell does not end where it should. "
                "Quote the whole cell, and double the quotes inside it"
            )
            continue
        if not "".join(row).strip():
            continue
        if any(cell.strip() for cell in row[len(header) :]) or len(row) <= max(
            prompt_at, id_at or 0
        ):
            found.problem(f"{where}: {len(row)} cells, where the header has {len(header)}")
            continue
        text = row[prompt_at]
        if literal and len(row) < len(header) and text.startswith('"') and text.count('"') % 2:
            found.problem(f"{where}: a TSV cell cannot go on over a line's end; save it as CSV")
        elif not text:
            empty.append(where)
        elif literal and _SPREADSHEET_QUOTED.fullmatch(text):
            quoted.append(where)
        if id_at is None:
            found.add(text, where)
        else:
            add_with_id(found, text, row[id_at].strip(), where)
    _warn_of(empty, "an empty cell is read as the empty prompt")
    _warn_of(quoted, "quotes in a TSV file are kept; if a spreadsheet added them, save it as CSV")


def _warn_of(places: list[str], what: str) -> None:
    if places:
        warn(f"{places[0]}{f' and {len(places) - 1:,} more' if places[1:] else ''}: {what}")
