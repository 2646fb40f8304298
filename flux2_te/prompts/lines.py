"""Plain text, with a prompt on each line that is not blank.

Text that could as well be JSON or a table is an error, unless --input-format settles it.
"""

import re
from collections.abc import Iterable

from flux2_te.errors import Flux2TEError
from flux2_te.prompts.columns import Columns, names_ids, names_prompts_surely
from flux2_te.prompts.header import TOP_LINES
from flux2_te.prompts.prompt import Collector
from flux2_te.prompts.records import parse_json

AS_LINES = "To take each line as a prompt, pass --input-format lines"
_OPENS_JSON = re.compile(r'\{\s*($|"[^"]*"\s*:)|\[\s*($|["{])')


def refuse_json(line: str, where: str, columns: Columns) -> None:
    """Raises if a line begins JSON or is a record. Any other object is a structured prompt."""
    if not _OPENS_JSON.match(line):
        return
    try:
        value = parse_json(line)
    except ValueError:
        if line.startswith("[") and not line.endswith(("{", "[", ",", '"')):
            return  # text that only begins as JSON does
        value = None
    if not isinstance(value, dict):
        raise Flux2TEError(
            f"{where} begins JSON. If the whole file is one prompt, pass --input-format whole, "
            f"and if it holds several, --input-format json. {AS_LINES}"
        )
    if columns.prompt_candidates(list(value)):
        raise Flux2TEError(
            f"{where} is a JSON record. To read the records' prompts, pass --input-format jsonl. "
            + AS_LINES
        )


def refuse_fence(text: str, where: str) -> None:
    if (text.startswith("```") and text[3:].isalpha()) or text == "```":
        raise Flux2TEError(f"{where} is a Markdown fence, and no prompt; delete that line")


def _refuse_a_header(line: str, name: str, is_first: bool) -> None:
    """Raises if a line is a table's header. Below the first line, it must also name ids."""
    cells = [cell.strip(' "') for cell in re.split("[,;|\t]", line)]
    if names_prompts_surely(cells) and not line.startswith("{") and (is_first or names_ids(cells)):
        column = cells[Columns().prompt_candidates(cells)[0]]
        raise Flux2TEError(
            f"{name} begins with a table's header, {line[:60]!r}. To read the table, pass "
            f"--column {column}. {AS_LINES}"
        )


def read_plain_lines(lines: Iterable[str], name: str, asked: bool, found: Collector) -> None:
    """Adds a prompt for each line. If the format was `asked` for, no line is doubted."""
    found.chose("a prompt on each line")
    count = tabbed = quoted = 0
    for number, line in enumerate(lines, 1):
        text = line.strip()
        if not text:
            continue
        where = f"{name}, line {number}"
        if not asked:
            refuse_json(text, where, Columns())
            refuse_fence(text, where)
            if count < TOP_LINES:
                _refuse_a_header(text, name, count == 0)
            tabbed += "\t" in text
            quoted += text[0] == text[-1] == '"'
        found.add(text, where)
        count += 1
    if 2 * tabbed > count:
        raise Flux2TEError(
            f"{name} has tabs in {tabbed:,} of its lines. To read a table, number its columns, "
            f"as in --column 2 --id-column 1. {AS_LINES}"
        )
    if quoted == count > 1:
        raise Flux2TEError(
            f"every line of {name} is in quotes. To take them off, pass --input-format jsonl, or "
            f"--input-format csv --column 1 for a spreadsheet's. {AS_LINES}"
        )
