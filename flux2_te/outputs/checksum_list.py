"""A dataset folder's list of its files' checksums, sizes and modification times."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from flux2_te.outputs.checksums import same_time
from flux2_te.outputs.paged import Paged

LIST_VERSION = 2


class Entry(NamedTuple):
    """One file's checksum, size and time. Version 1 of the list has the first two fields."""

    name: str
    checksum: str  # empty for a file that was written before there were checksums
    size: int = -1
    modified: int = -1


def _paged(root: Path) -> Paged:
    return Paged(root / ".flux2-te-sums.jsonl", LIST_VERSION)


def add_entry(path: Path, checksum: str, status: os.stat_result) -> None:
    """Notes a file before it gets its name, `path`. Any process of the job may call this."""
    _paged(path.parent).add(Entry(path.name, checksum, status.st_size, status.st_mtime_ns))


class ChecksumList:
    """A folder's checksums. A name has several if a job stopped before it renamed a file."""

    def __init__(self, root: Path) -> None:
        self._paged = _paged(root)
        self._entries: dict[str, list[Entry]] = {}
        for row in self._paged.read()[1]:
            if [type(value) for value in row] in ([str, str], [str, str, int, int]):
                self._entries.setdefault(row[0], []).append(Entry(*row))

    def checksums(self, name: str) -> tuple[str, ...]:
        return tuple(entry.checksum for entry in self._entries.get(name, ()) if entry.checksum)

    def has_size(self, name: str, size: int) -> bool:
        return any(entry.size == size for entry in self._entries.get(name, ()))

    def is_untouched(self, name: str, status: os.stat_result) -> bool:
        return any(
            entry.size == status.st_size and same_time(entry.modified, status.st_mtime_ns)
            for entry in self._entries.get(name, ())
        )

    def note_sound(self, name: str, status: os.stat_result) -> None:
        """Notes the time of a file that was read and found right, so that it is not read again."""
        self._entries[name] = [
            Entry(name, checksum, status.st_size, status.st_mtime_ns)
            for checksum in self.checksums(name) or [""]
        ]

    def save(self, names: Collection[str]) -> None:
        """Writes the entries of these files, and drops all others."""
        self._paged.save(e for name, some in self._entries.items() if name in names for e in some)

    def gather(self) -> None:
        self._paged.gather()
