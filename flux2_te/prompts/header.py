"""Where a table of text begins, and which of its cells are read.

The header is the first line that names the prompts' column, at whichever delimiter splits it so.
The lines above it must be narrower, as a title is, or --header-line is needed.
"""

import csv
from collections.abc import Sequence
from dataclasses import dataclass

from flux2_te.errors import Flux2TEError
from flux2_te.prompts.columns import Columns, listed, matches, names_ids, names_prompts_surely
from flux2_te.prompts.prompt import Collector

TOP_LINES = 21
_OTHER_COLUMN = "name one with --column, or by its number if there is no header"


@dataclass(frozen=True)
class Table:
    first_row: int  # among the file's lines, from 0
    delimiter: str
    style: str  # the line that shows whether cells are quoted or spaced
    width: int
    prompt_at: int
    id_at: int | None
    nameless: Sequence[int] = ()  # after the prompts, where a prompt's own commas would spill


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _width(cells: list[str]) -> int:
    """The count of cells, up to the last that holds anything."""
    return max((n for n, cell in enumerate(cells, 1) if cell.strip()), default=0)


def _delimiter(line: str, delimiters: str, columns: Columns) -> str:
    """Returns the delimiter at which a line names the column, or else that splits it most."""
    naming = (each for each in delimiters if columns.prompt_candidates(_cells(line, each)))
    return next(naming, None) or max(delimiters, key=lambda each: _width(_cells(line, each)))


def _is_below_a_title(
    above: list[str], header: list[str], delimiter: str, columns: Columns
) -> bool:
    """Whether the lines above a header are comments, or have fewer cells than it has."""
    rows = (_cells(line, delimiter) for line in above if not line.startswith(("# ", "sep=")))
    widest = max((sum(bool(cell.strip()) for cell in row) for row in rows), default=0)
    is_surely_a_header = bool(columns.prompt) or names_prompts_surely(header)
    return widest == 0 or (is_surely_a_header and widest < max(_width(header), 2))


def find_header(top: list[str], name: str, delimiters: str, columns: Columns) -> int:
    """The header's place among the first lines."""
    splits = [_delimiter(line, delimiters, columns) for line in top]
    rows = [_cells(line, split) for line, split in zip(top, splits, strict=True)]
    wide = [place for place, row in enumerate(rows) if _width(row) > 1]
    naming = [place for place, row in enumerate(rows) if columns.prompt_candidates(row)]
    if not naming:
        wanted = "the prompt" if columns.prompt is None else repr(columns.prompt)
        names = listed(rows[min(wide, default=0)])
        raise Flux2TEError(
            f"{name}: no column is {wanted}. The columns found are {names}; {_OTHER_COLUMN}"
        )
    first = naming[0]
    if first not in wide:  # a lone word, such as "Caption", may be the title of a wider header
        for place in (place for place in naming if place in wide):
            if names_ids(rows[place]):
                return place
            if columns.prompt or matches(rows[place], ("prompt", "caption")):
                raise Flux2TEError(
                    f"{name}: line {first + 1} or line {place + 1} could be the header; "
                    "name one with --header-line"
                )
    if not _is_below_a_title(top[:first], rows[first], splits[first], columns):
        names = listed(next(row for row in rows if any(row)))
        raise Flux2TEError(
            f"{name}: if line {first + 1} is the header, pass --header-line {first + 1}. "
            f"Otherwise the columns found are {names}; {_OTHER_COLUMN}"
        )
    return first


def headed_table(
    top: list[str], place: int, name: str, delimiters: str, columns: Columns, found: Collector
) -> Table:
    """The table whose header is `top[place]`."""
    delimiter = _delimiter(top[place], delimiters, columns)
    names = _cells(top[place], delimiter)
    prompt_at, id_at = columns.choose(names, name, found)
    if place:
        found.chose(f"the table below line {place + 1}")
    nameless = [n for n in range(prompt_at + 1, len(names)) if not names[n].strip()]
    return Table(place + 1, delimiter, top[place], len(names), prompt_at, id_at, nameless)
