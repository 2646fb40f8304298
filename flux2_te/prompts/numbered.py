"""A table with no header, whose columns are given by their numbers.

Its delimiter is the one that splits the first rows evenly. If two do, --delimiter is needed.
"""

import csv

from flux2_te.errors import Flux2TEError
from flux2_te.prompts.columns import PROMPT_NAMES, Columns, column_number, matches
from flux2_te.prompts.header import TOP_LINES, Table
from flux2_te.prompts.prompt import Collector


def _first_rows(top: list[str], delimiter: str) -> list[list[str]]:
    """The rows that end within `top`."""
    quoting = csv.QUOTE_NONE if delimiter == "\t" else csv.QUOTE_MINIMAL
    rows = [row for row in csv.reader(top, delimiter=delimiter, quoting=quoting) if any(row)]  # type: ignore[arg-type]
    return rows[:-1] if len(top) == TOP_LINES and rows[1:] else rows or [[""]]


def _even_delimiter(top: list[str], name: str, delimiters: str, column: int) -> str:
    """Returns the delimiter that splits the rows evenly. Only the first may leave one cell."""
    even = []
    for each in delimiters:
        width, *others = set(map(len, _first_rows(top, each)))
        if not others and width >= column and (width > 1 or each == delimiters[0]):
            if each == delimiters[0] == "\t" and width > 1:  # no prose has a tab in every row
                return each
            even.append(each)
    if even[1:]:
        raise Flux2TEError(
            f"{name} could be split at {even[0]!r} or {even[1]!r}; name one with --delimiter"
        )
    return even[0] if even else delimiters[0]


def numbered_table(
    top: list[str], name: str, delimiters: str, columns: Columns, found: Collector
) -> Table | None:
    """Returns the table, or None if --column is no number or is a header's name, such as a year."""
    prompt = column_number(columns.prompt)
    id = column_number(columns.id)
    if prompt is None:
        return None
    rows = [row for each in delimiters for row in _first_rows(top, each)]
    if prompt > max(map(len, rows)) and any(columns.prompt in row for row in rows):
        return None
    delimiter = _even_delimiter(top, name, delimiters, prompt)
    cells = _first_rows(top, delimiter)[0]
    if columns.prompt in cells:
        raise Flux2TEError(
            f"{name}: its first row holds {columns.prompt!r}. If that row is a header, pass "
            f"--header-line 1, and if it is not, --column '#{prompt}'"
        )
    for flag, given, number in (("column", columns.prompt, prompt), ("id-column", columns.id, id)):
        if given and not 1 <= (number or 0) <= len(cells):
            raise Flux2TEError(f"--{flag} {given}: {name} has columns from 1 to {len(cells)}")
    if matches([cells[prompt - 1]], PROMPT_NAMES):
        raise Flux2TEError(
            f"{name} has a header: pass --column {cells[prompt - 1]}, and not its number"
        )
    ids = f", with ids from column {id}" if id else ""
    found.chose(f"column {prompt} of every line{ids}")
    return Table(0, delimiter, "", len(cells), prompt - 1, id and id - 1)
