"""A whole JSON file.

A list holds a prompt or a record in each item. An object is one record, a wrapper of such a list,
or ids with their prompts, and it is an error where it could be two of those, or a structured
prompt.
"""

import re
from collections.abc import Iterator
from typing import Any

from flux2_te.errors import Flux2TEError
from flux2_te.prompts.columns import (
    ID_NAMES,
    PROMPT_NAMES,
    Columns,
    listed,
    matches,
    names_prompts_surely,
)
from flux2_te.prompts.kinds import refuse_config
from flux2_te.prompts.prompt import Collector
from flux2_te.prompts.records import Record, add_records, parse_json

_LIST_NAMES = (*PROMPT_NAMES, *(f"{name}s" for name in PROMPT_NAMES))
_OTHER_WAYS = (
    "--input-format json-ids takes each key for an id; "
    "--input-format whole takes the file as one prompt"
)
_LIKE_AN_ID = re.compile(r"\d|\.\w{2,5}$")  # a number, or a file's name


def _names_in(value: Any, columns: Columns) -> list[str]:
    """The fields that could be the prompt, in a record or in the first record of a list."""
    record = value[0] if isinstance(value, list) and value else value
    names = list(record) if isinstance(record, dict) else []
    return [names[place] for place in columns.prompt_candidates(names)]


def _settle(document: dict[str, Any], name: str, columns: Columns) -> list[Any] | str | None:
    """The object as a list of one record, or the key of its list, or None if its keys are ids."""
    texts = [key for key, value in document.items() if isinstance(value, str)]
    lists = [key for key, value in document.items() if isinstance(value, list)]
    own = [texts[place] for place in columns.prompt_candidates(texts)]
    inner = [key for key, value in document.items() if _names_in(value, columns)]
    named = [lists[n] for n in matches(lists, [columns.prompt] if columns.prompt else _LIST_NAMES)]
    if columns.prompt and (named or own):
        return named[0] if named else [document]
    are_records = len(inner) == len(document) and not lists
    if not own and (are_records or all(map(_LIKE_AN_ID.search, document))):
        return None
    # A structured prompt has several texts, and may name or list the `text` that its image shows.
    others = len(texts) - len(matches(texts, (*ID_NAMES, "negative_prompt")))
    if (
        own
        and others == 1
        and not inner + named
        and (len(document) == 1 or names_prompts_surely(list(document)))
    ):
        return [document]
    of_texts = [key for key in lists if not own and all(isinstance(v, str) for v in document[key])]
    holders = list(dict.fromkeys(inner + named + [key for key in of_texts if document[key]]))
    if not own and len(holders) == 1 and (key := holders[0]) in lists:
        is_sure = not matches(_names_in(document[key], columns) or [key], ("text", "texts"))
        is_alone = len(document) == 1 or (key in inner + named and (columns.prompt or not texts))
        if is_alone or (is_sure and (key in named or (key in inner and len(texts) == 1))):
            return key
    keys = [key for key in own + holders[:5] if key in texts + lists]
    ways = [f"--column {key[:40]} reads only that" for key in keys]
    raise Flux2TEError(
        f"{name} is an object with the keys {listed(list(document))}, and could be read in "
        f"several ways: {'; '.join([*ways, _OTHER_WAYS])}"
    )


def _by_id(document: dict[str, Any], name: str) -> Iterator[Record]:
    """Yields the prompts of an object of ids. Those in a list are numbered after a `#`."""
    for key, value in document.items():
        where = f"{name}, key {key[:80]!r}"
        if isinstance(value, list) and value:
            yield from ((f"{where}, item {n + 1}", v, f"{key}#{n}") for n, v in enumerate(value))
        else:
            yield where, value, key


def read_json_file(text: str, name: str, columns: Columns, by_id: bool, found: Collector) -> None:
    try:
        document = parse_json(text) if text.strip() else []
    except ValueError as error:
        hint = "; for JSON Lines, pass --input-format jsonl" if "Extra data" in str(error) else ""
        raise Flux2TEError(f"{name}: bad JSON ({error}){hint}") from None
    if not isinstance(document, dict if by_id else dict | list):
        raise Flux2TEError(f"{name} must hold a JSON {'object' if by_id else 'list or object'}")
    if not (by_id or columns.prompt or _names_in(document, columns)):
        refuse_config(name, document)
    if isinstance(document, dict):
        items = None if by_id else _settle(document, name, columns)
        if items is None:
            return add_records(_by_id(document, name), name, columns, found)
        if isinstance(items, str):
            found.chose(f"the list {items!r}")
            if matches([items], [columns.prompt or ""]) and not _names_in(document[items], columns):
                columns = Columns(None, columns.id)  # --column named the list, and not a field
        document = document[items] if isinstance(items, str) else items
    records = ((f"{name}, item {n}", value, None) for n, value in enumerate(document, 1))
    add_records(records, name, columns, found)
