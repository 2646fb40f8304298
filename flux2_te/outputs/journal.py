"""Which files in another program's cache we wrote, and from what.

Its names do not cover the weights, and sometimes not the caption. So each file is noted, before it
gets its name, with its size, its modification time and a hash of all that decided its values.
"""

import os
from pathlib import Path
from typing import NamedTuple

from flux2_te.outputs.atomic import PendingFile, delete, naming_errors
from flux2_te.outputs.checksums import checksum, checksum_of
from flux2_te.outputs.paged import Paged

JOURNAL_VERSION = 2


class Note(NamedTuple):
    """Version 1 has the first four."""

    name: str
    key: str
    size: int
    modified: int
    checksum: str = ""
    source: str = ""  # the input that its caption came from


def _paged(root: Path, tool: str) -> Paged:
    return Paged(root / f".flux2-te-{tool}.jsonl", JOURNAL_VERSION)


def write_noted(
    root: Path, tool: str, name: str, key: str, source: str, parts: list[bytes | memoryview]
) -> None:
    path = root / name
    with naming_errors(path), PendingFile(path) as pending:
        pending.file.writelines(parts)
        pending.file.flush()
        os.fsync(pending.file.fileno())  # a network disk settles the time only now
        status = os.fstat(pending.file.fileno())
        note = Note(name, key, status.st_size, status.st_mtime_ns, checksum(parts), source)
        _paged(root, tool).add(note)


class Journal:
    def __init__(self, root: Path, tool: str) -> None:
        self._root, self._paged = root, _paged(root, tool)
        header, rows = self._paged.read()
        self.weights: dict[str, str] = dict(header.get("weights", {}))  # stamp -> digest
        self.ours: dict[str, Note] = {}  # of the files that are still as we left them
        self.changed: dict[str, Note] = {}  # by damage, or by the tool itself
        for row in rows:
            self._take(row)
        self.changed = {name: n for name, n in self.changed.items() if name not in self.ours}

    def _take(self, row: list) -> None:
        try:
            note = Note(*row)
            status = (path := self._root / note.name).stat()
            note = note._replace(modified=int(note.modified))
        except (ValueError, TypeError, OverflowError, OSError):
            return  # a file that is gone
        if Path(note.name).is_absolute() or ".." in Path(note.name).parts:
            return
        if status.st_size == note.size and (
            status.st_mtime_ns // 100 == note.modified // 100  # NTFS keeps no finer times
            or (note.checksum and note.checksum == checksum_of(path))  # it was copied
        ):
            self.ours[note.name] = note._replace(modified=status.st_mtime_ns)
        else:
            self.changed[note.name] = note

    def save(self) -> None:
        self._paged.save([*self.changed.values(), *self.ours.values()], weights=self.weights)

    def gather(self) -> None:
        self._paged.gather()

    def delete(self, name: str) -> None:
        delete(self._root / name)
        self.ours.pop(name, None)
        self.changed.pop(name, None)
