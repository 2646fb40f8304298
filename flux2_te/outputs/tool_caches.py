"""Finds our files in other programs' caches, by their ledgers."""

import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from flux2_te.outputs.ledger import Ledger
from flux2_te.outputs.ledger_formats import JournalFormat, Note


class Survey(NamedTuple):
    """The noted files that are still there, each with one note, by name."""

    ours: dict[str, Note]  # those that are as we left them
    changed: dict[str, Note]  # by damage, or by the tool itself


def _existing_files(ledger: Ledger) -> Iterator[tuple[str, os.stat_result]]:
    for name in ledger.notes:
        relative = Path(name)
        if relative.is_absolute() or ".." in relative.parts:
            continue  # a job may delete a noted file, so none may lie outside the cache
        try:
            status = (ledger.root / name).stat()
        except (ValueError, OSError):
            continue
        yield name, status


def survey(ledger: Ledger) -> Survey:
    ours = {}
    changed = {}
    for file in ledger.examine(_existing_files(ledger)):
        if file.note:
            ours[file.name] = file.note._replace(modified=file.status.st_mtime_ns)
        else:
            changed[file.name] = ledger.notes[file.name][-1]
    return Survey(ours, changed)


def in_a_cache(path: Path, tools: Iterable[str]) -> bool:
    """Whether the ledger of a cache in its own folder lists this file."""
    for tool in tools:
        _, rows = JournalFormat(path.parent, tool).file.read()
        if any(row[0] == path.name for row in rows):
            return True
    return False


class CachePart(NamedTuple):
    """The files of one tool's cache that lie in and below a folder."""

    tool: str
    paths: list[Path]  # those that are as we left them
    changed: int  # the count of the others
    notes: dict[str, Note]  # of the whole cache's files that are as we left them
    weights: dict[str, str]  # stamp -> digest


def caches_in(given: Path, tools: Collection[str]) -> list[CachePart]:
    """Finds the caches that have files there. ai-toolkit's ledger may be far above."""
    folder = Path(os.path.abspath(given))  # noqa: PTH100 - a cache may be a link
    for root in (folder, *folder.parents):
        within = "".join(f"{part}/" for part in folder.relative_to(root).parts)
        parts = []
        for tool in tools:
            ledger = Ledger(root, tool)
            ours, changed = survey(ledger)
            paths = [root / name for name in ours if name.startswith(within)]
            changed_count = sum(name.startswith(within) for name in changed)
            if paths or changed_count:
                parts.append(CachePart(tool, paths, changed_count, ours, ledger.weights))
        if parts:
            return parts
    return []
