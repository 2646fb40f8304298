"""Where a table of text begins, and which of its cells are read."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass

from flux2_te.errors import Flux2TEError
from flux2_te.prompts.columns import ID_NAMES, PROMPT_NAMES, Columns, column_number, matches
from flux2_te.prompts.prompt import Collector

TOP_LINES = 21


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


def _width(line: str, delimiter: str) -> int:
    """Up to the last cell that holds anything."""
    return max((n for n, cell in enumerate(_cells(line, delimiter), 1) if cell.strip()), default=0)


def names_prompts_surely(cells: Sequence[str]) -> bool:
    """`text` alone is as likely a tag or a class."""
    sure = matches(cells, ("prompt", "caption"))
    return bool(sure or (matches(cells, ["text"]) and matches(cells, (*ID_NAMES, "image"))))


def _only_titles_above(top: list[str], place: int, delimiter: str) -> bool:
    """Whether the lines above are unlike a table's first rows."""
    header, spaced = top[place], f"{delimiter} "
    prose = [line if spaced in header else line.replace(spaced, " ") for line in top[:place]]
    above = [_width(line, delimiter) for line in prose]
    below = [_width(line, delimiter) for line in top[place + 1 : place + 2]]
    remarks = all(w < 2 and line[0] in "#\n" for line, w in zip(prose, above, strict=True))
    unlike_names = max(above, default=0) < 2 or bool(re.search(r"\d{4}", top[0]))
    return (
        max(above, default=0) < _width(header, delimiter)
        or sum(above) == 1
        or remarks
        or (not above[-1] and all(below))
        or bool(matches(_cells(header, delimiter), ID_NAMES))
        or (unlike_names and names_prompts_surely(_cells(header, delimiter)))
    )


def _find_header(top: list[str], delimiters: str, columns: Columns) -> tuple[int, str] | None:
    splits = ((place, delimiter) for place in range(len(top)) for delimiter in delimiters)
    named = [(i, d) for i, d in splits if columns.prompt_candidates(_cells(top[i], d))]
    if not (named and _only_titles_above(top, *named[0])):
        return None
    first, delimiter = named[0]
    # A lone word such as "Caption" is a title if a header and its table follow it.
    for place, other in named if _width(top[first], delimiter) == 1 else ():
        header = _cells(top[place], other)
        widths = {len(row) for row in csv.reader(top[place:], delimiter=other) if any(row)}
        table = _width(top[place], other) > 1 and widths == {len(header)} and top[place + 1 :]
        if place > first and table and (columns.prompt or names_prompts_surely(header)):
            return place, other
    return first, delimiter


def _widest(top: list[str], delimiters: str) -> tuple[int, str]:
    """The first line that splits, or else the first that holds anything."""
    splits = ((place, delimiter) for place in range(len(top)) for delimiter in delimiters)
    return max(splits, key=lambda split: min(_width(top[split[0]], split[1]), 2))


def _first_rows(top: list[str], delimiter: str) -> list[list[str]]:
    """Those that end within `top`."""
    reader = csv.reader(
        top, delimiter=delimiter, quoting=csv.QUOTE_NONE if delimiter == "\t" else csv.QUOTE_MINIMAL
    )
    rows = [row for row in reader if any(row)]
    return rows[:-1] if len(top) == TOP_LINES and rows[1:] else rows or [[""]]


def _even_delimiter(top: list[str], name: str, delimiters: str, found: Collector) -> str:
    """With no header to show it: the one that splits every row alike, or else the usual one."""
    widths = {each: set(map(len, _first_rows(top, each))) for each in delimiters}
    even = [each for each, some in widths.items() if len(some) == 1 and some != {1}]
    if not even or even[0] == delimiters[0] == "\t":
        return delimiters[0]
    if even[1:]:
        raise Flux2TEError(f"{name} could be split at {even[0]!r} or {even[1]!r}; give it a header")
    if even[0] != delimiters[0]:
        found.doubt(name, f"its rows are split at {even[0]!r}")
    return even[0]


def numbered_table(
    top: list[str], name: str, delimiters: str, columns: Columns, found: Collector
) -> Table:
    delimiter = _even_delimiter(top, name, delimiters, found)
    cells, prompt = _first_rows(top, delimiter)[0], column_number(columns.prompt)
    width = len(cells)
    id = column_number(columns.id)
    for flag, given, number in (("column", columns.prompt, prompt), ("id-column", columns.id, id)):
        if given and not 1 <= (number or 0) <= width:
            raise Flux2TEError(f"--{flag} {given}: {name} has columns from 1 to {width}")
    assert prompt
    if matches(named := cells[prompt - 1 : prompt], PROMPT_NAMES):
        raise Flux2TEError(f"{name} has a header: pass --column {named[0]}, and not its number")
    found.chose(f"column {prompt} of every line" + f", with ids from column {id}" * bool(id))
    return Table(0, delimiter, "", width, prompt - 1, id and id - 1)


def find_table(
    top: list[str], name: str, delimiters: str, columns: Columns, found: Collector
) -> Table:
    header, number = _find_header(top, delimiters, columns), column_number(columns.prompt)
    place, delimiter = _widest(top, delimiters)
    in_a_later_row = header and header[0] > place and (number or 0) <= _width(top[place], delimiter)
    if number is not None and (header is None or in_a_later_row):
        return numbered_table(top, name, delimiters, columns, found)
    place, delimiter = header or (place, delimiter)
    names = _cells(top[place], delimiter)
    if header is None and columns.prompt_candidates(names):
        place = next(place for place, line in enumerate(top) if line.strip())
        names = _cells(top[place], delimiter)
    try:
        prompt_at, id_at = columns.choose(names, name, found)
    except Flux2TEError as error:
        raise Flux2TEError(
            f"{error}{', or by its number if there is no header' * (not header)}"
        ) from None
    if titles := [line.strip() for line in top[:place] if re.search(r"\w", line)]:
        skipped = f"the text above it is skipped: {' / '.join(titles)[:80]!r}"
        found.doubt(name, f"the header is on line {place + 1}, and {skipped}")
    if number is not None and number <= len(names):
        found.doubt(
            f"{name}, line {place + 1}",
            f"this is taken for a header. If there is none, pass --column '#{number}'",
        )
    nameless = [n for n in range(prompt_at + 1, len(names)) if not names[n].strip()]
    return Table(place + 1, delimiter, top[place], len(names), prompt_at, id_at, nameless)
