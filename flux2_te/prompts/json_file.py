"""A whole JSON file: a list, an object around a list of prompts, one record, or ids to prompts."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from flux2_te.errors import Flux2TEError
from flux2_te.prompts.columns import ID_NAMES, PROMPT_NAMES, Columns, listed, matches
from flux2_te.prompts.kinds import CONFIG
from flux2_te.prompts.prompt import Collector
from flux2_te.prompts.records import add_records, parse_json

MAX_JSON_CHARACTERS = 2**31
_LIST_NAMES = (*PROMPT_NAMES, *(f"{name}s" for name in PROMPT_NAMES))
_CONFIG_KEYS = {"dataset_type", "instance_data_dir", "datasets", "job", "model_type", "_class_name"}
_CONFIG_KEYS |= {"data_backend_config", "--data_backend_config", "model_family", "--model_family"}


def _is_config(document: Any, columns: Columns) -> bool:
    first = document[0] if isinstance(document, list) and document else document
    if not isinstance(first, dict) or columns.prompt_candidates(list(first)):
        return False
    plain = all(isinstance(value, str) for value in first.values()) and first is document
    # "job" could well be an id, where the longer names could not.
    marks = {key for key in _CONFIG_KEYS.intersection(first) if "_" in key or not plain}
    return bool(marks) and not _holds_prompts(first, columns)


def _holds_prompts(value: Any, columns: Columns) -> bool:
    """Whether the prompts' column is named anywhere within."""
    waiting = [value]
    while waiting:
        inner = waiting.pop()
        if isinstance(inner, dict) and columns.prompt_candidates(list(inner)):
            return True
        if isinstance(inner, dict | list):
            waiting += inner.values() if isinstance(inner, dict) else inner
    return False


def _choose_list(document: dict[str, Any], name: str, columns: Columns) -> str | None:
    """The one that is asked for, holds records with prompts, or is named for prompts."""
    lists = [key for key, value in document.items() if isinstance(value, list)]
    keys = [key for key in lists if _holds_prompts(document[key][:1], columns)]
    if not keys or columns.prompt is None:
        named = matches(lists, _LIST_NAMES if columns.prompt is None else [columns.prompt])
        keys = list(dict.fromkeys(keys + [lists[place] for place in named]))
    if keys[1:]:
        raise Flux2TEError(f"{name} has prompts in {listed(keys)}; name one list with --column")
    if keys or len(lists) != 1:
        return next(iter(keys), None)
    texts = [key for key, value in document.items() if isinstance(value, str)]
    records = all(isinstance(item, dict) for item in document[lists[0]])
    return lists[0] if not texts or (records and not columns.prompt_candidates(texts)) else None


def _unwrap(
    document: dict[str, Any], name: str, columns: Columns, found: Collector
) -> tuple[Any, Columns]:
    keys = list(document)
    texts = [key for key in keys if isinstance(document[key], str)]
    named = [texts[place] for place in columns.prompt_candidates(texts)]
    key = _choose_list(document, name, columns)
    if (
        key
        and named
        and (matches(keys, ID_NAMES) or not _holds_prompts(document[key], Columns(named[0])))
    ):
        key = None  # it is one record's list of parts, and not a list of records like this one
    if key is None and not named:
        return document, columns
    others = [other for other in keys if other != key]
    unread = [other for other in others if _holds_prompts(document[other], columns)]
    if key is None:
        if texts[1:] and columns == Columns() and not matches(keys, ID_NAMES):
            raise Flux2TEError(
                f"{name} could be one record, or ids with their prompts. Put records in a list"
            )
        inner, what = [document], "the object is read as one record"
    else:
        inner, what = document[key], f"the list {key!r} is read"
        unread += named
        found.chose(f"the list {key!r}" + f" (and not {listed(others)})" * bool(others))
        if matches([key], [columns.prompt or ""]) and not _holds_prompts(inner[:1], columns):
            columns = replace(columns, prompt=None)
    if unread:
        found.doubt(name, f"{what}, and not the prompts in {listed(unread)}")
    return inner, columns


def read_json(lines: Iterable[str], name: str, columns: Columns, found: Collector) -> None:
    text = "".join(lines)
    try:
        document = parse_json(text) if text.strip() else []
    except ValueError as error:
        hint = "; name JSON Lines files .jsonl" if "Extra data" in str(error) else ""
        raise Flux2TEError(f"{name}: bad JSON ({error}){hint}") from None
    if _is_config(document, columns):
        raise Flux2TEError(f"{name} is {CONFIG}")
    if isinstance(document, dict):
        document, columns = _unwrap(document, name, columns, found)
    records: Iterable[tuple[str, Any, str | None]]
    if isinstance(document, dict):
        records = ((f"{name}, key {key!r}", value, key) for key, value in document.items())
    elif isinstance(document, list):
        records = ((f"{name}, item {n}", value, None) for n, value in enumerate(document, 1))
    else:
        raise Flux2TEError(f"{name} must hold a JSON list or object")
    add_records(records, name, columns, found)
