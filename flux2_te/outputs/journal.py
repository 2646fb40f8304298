"""Which files in another program's cache we wrote, and from what.

Its names do not cover the weights, and sometimes not the caption. So each file is noted, before it
gets its name, with its size, its modification time and a hash of all that decided its values.
"""

import os
from collections.abc import Collection, Iterable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from flux2_te.outputs.atomic import PendingFile, delete, naming_errors
from flux2_te.outputs.checksums import checksum, checksum_of, same_time
from flux2_te.outputs.contents import Parts
from flux2_te.outputs.inputs import located, noted
from flux2_te.outputs.paged import Paged

JOURNAL_VERSION = 3


class Note(NamedTuple):
    """One file that we wrote. Version 1 has four fields, and version 2 one input as text."""

    name: str
    key: str
    size: int
    modified: int
    checksum: str = ""
    inputs: frozenset[str] = frozenset()  # that need this file, by their absolute paths


def _paged(root: Path, tool: str) -> Paged:
    return Paged(root / f".flux2-te-{tool}.jsonl", JOURNAL_VERSION)


def in_a_journal(path: Path, tools: Iterable[str]) -> bool:
    """Whether the journal of its own folder lists this file."""
    return any(row[0] == path.name for tool in tools for row in _paged(path.parent, tool).read()[1])


def write_noted(
    root: Path, tool: str, name: str, key: str, inputs: Sequence[str], parts: Parts
) -> None:
    """Writes one file of the cache. `inputs` are as `Journal.noted` gives them."""
    path = root / name
    with naming_errors(path), PendingFile(path) as pending:
        pending.file.writelines(parts)
        pending.file.flush()
        os.fsync(pending.file.fileno())  # a network disk settles the time only now
        status = os.fstat(pending.file.fileno())
        row = [name, key, status.st_size, status.st_mtime_ns, checksum(parts), inputs]
        _paged(root, tool).add(row)


class Journal:
    def __init__(self, root: Path, tool: str) -> None:
        self._root = root
        self._paged = _paged(root, tool)
        self._noted = cache(partial(noted, folder=root))
        self._located = cache(partial(located, folder=root))
        header, rows = self._paged.read()
        self.weights: dict[str, str] = dict(header.get("weights", {}))  # stamp -> digest
        self.ours: dict[str, Note] = {}  # of the files that are still as we left them
        self.changed: dict[str, Note] = {}  # by damage, or by the tool itself
        for row in rows:
            self._take(row)
        self.changed = {name: n for name, n in self.changed.items() if name not in self.ours}

    def _parse(self, row: list[Any]) -> Note:
        note = Note(*row)
        stored = [note.inputs] if isinstance(note.inputs, str) else note.inputs
        inputs = frozenset(filter(None, map(self._located, stored)))
        return note._replace(modified=int(note.modified), inputs=inputs)

    def _take(self, row: list[Any]) -> None:
        try:
            note = self._parse(row)
            status = (path := self._root / note.name).stat()
        except (ValueError, TypeError, OverflowError, OSError):
            return  # a file that is gone
        if Path(note.name).is_absolute() or ".." in Path(note.name).parts:
            return
        if status.st_size == note.size and (
            same_time(status.st_mtime_ns, note.modified)
            or (note.checksum and note.checksum == checksum_of(path))  # it was copied
        ):
            self.ours[note.name] = note._replace(modified=status.st_mtime_ns)
        else:
            self.changed[note.name] = note

    def noted(self, inputs: Iterable[str]) -> list[str]:
        """Inputs, in the form that the journal's file holds."""
        return sorted(map(self._noted, inputs))

    def save(self) -> None:
        notes = [*self.changed.values(), *self.ours.values()]
        rows = ([*note[:-1], self.noted(note.inputs)] for note in notes)
        self._paged.save(rows, weights=self.weights)

    def gather(self) -> None:
        self._paged.gather()

    def delete(self, name: str) -> None:
        delete(self._root / name)
        self.ours.pop(name, None)
        self.changed.pop(name, None)


class CachePart(NamedTuple):
    """The files of one tool's cache that lie in and below a folder."""

    tool: str
    journal: Journal
    paths: list[Path]  # those that are as we left them
    changed: int  # the count of the others


def caches_in(given: Path, tools: Collection[str]) -> list[CachePart]:
    """Finds the caches that have files there. ai-toolkit's journal may be far above."""
    folder = Path(os.path.abspath(given))  # noqa: PTH100 - a cache may be a link
    for root in (folder, *folder.parents):
        within = "".join(f"{part}/" for part in folder.relative_to(root).parts)
        parts = []
        for tool in tools:
            journal = Journal(root, tool)
            paths = [root / name for name in journal.ours if name.startswith(within)]
            changed = sum(name.startswith(within) for name in journal.changed)
            if paths or changed:
                parts.append(CachePart(tool, journal, paths, changed))
        if parts:
            return parts
    return []
