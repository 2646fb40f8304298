"""Which files in a dataset folder or a tool's cache we wrote, and whether they are still the same.

Each file is noted before it gets its name, so a kill leaves no file of ours without a note. It can
leave a note without a file, so a name may have several notes, and a file may match any of them.
"""

import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from enum import Enum, auto
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from flux2_te.outputs.atomic import PendingFile, naming_errors
from flux2_te.outputs.checksums import READER_THREADS, checksum, checksum_of
from flux2_te.outputs.contents import Parts
from flux2_te.outputs.inputs import located, noted
from flux2_te.outputs.ledger_formats import UNKNOWN, Note, format_of

_FILES_PER_TASK = 32  # handing a thread one small file takes longer than reading it


class State(Enum):
    UNTOUCHED = auto()  # it has a note's size and modification time
    COPIED = auto()  # it was read, and has a note's checksum
    CHANGED = auto()  # it has neither, or there is no note or no checksum to tell by


class Examined(NamedTuple):
    name: str
    status: os.stat_result
    state: State
    note: Note | None  # the latest that the file matches


def write_noted(
    root: Path,
    tool: str | None,
    name: str,
    parts: Parts,
    key: str = "",
    inputs: Sequence[str] = (),
) -> None:
    """Writes one file, in any process of a job. `inputs` are as `Ledger.noted` gives them."""
    path = root / name
    format = format_of(root, tool)
    with naming_errors(path), PendingFile(path) as pending:
        pending.file.writelines(parts)
        pending.file.flush()
        os.fsync(pending.file.fileno())  # a network disk settles the time only now
        status = os.fstat(pending.file.fileno())
        note = Note(name, checksum(parts), status.st_size, status.st_mtime_ns, key)
        format.file.add(format.to_row(note, inputs))


def _same_time(one: int, other: int) -> bool:
    """Whether two modification times in nanoseconds agree, as finely as NTFS keeps them."""
    return one // 100 == other // 100


class Ledger:
    """The notes of `tool`'s cache in `root`, or with no tool those of a dataset folder.

    Opening one looks at none of the noted files.
    """

    def __init__(self, root: Path, tool: str | None = None) -> None:
        self.root = root
        self._format = format_of(root, tool)
        self._noted = cache(partial(noted, folder=root))
        header, rows = self._format.file.read()
        self.weights: dict[str, str] = dict(header.get("weights", {}))  # stamp -> digest
        self.notes: dict[str, list[Note]] = {}  # by name, the oldest first
        locate = cache(partial(located, folder=root))
        for row in rows:
            note = self._format.from_row(row, locate)
            if note:
                self.notes.setdefault(note.name, []).append(note)

    def checksums(self, name: str) -> tuple[str, ...]:
        return tuple(note.checksum for note in self.notes.get(name, ()) if note.checksum)

    def has_size(self, name: str, size: int) -> bool:
        return any(note.size == size for note in self.notes.get(name, ()))

    def examine(
        self, files: Iterable[tuple[str, os.stat_result]], trust_times: bool = True
    ) -> Iterator[Examined]:
        """Gives each file's state, the untouched first. Only the others are read."""
        touched = []
        for name, status in files:
            note = self._match_by_time(name, status)
            if note and trust_times:
                yield Examined(name, status, State.UNTOUCHED, note)
            else:
                touched.append((name, status))
        starts = range(0, len(touched), _FILES_PER_TASK)
        batches = [touched[start : start + _FILES_PER_TASK] for start in starts]
        with ThreadPoolExecutor(READER_THREADS) as pool:
            results = list(pool.map(self._read, batches))
        for result in results:
            yield from result

    def _read(self, files: Iterable[tuple[str, os.stat_result]]) -> list[Examined]:
        examined = []
        for name, status in files:
            note = self._match_by_checksum(name, status)
            state = State.COPIED if note else State.CHANGED
            examined.append(Examined(name, status, state, note))
        return examined

    def _match_by_time(self, name: str, status: os.stat_result) -> Note | None:
        for note in reversed(self.notes.get(name, ())):
            if note.size == status.st_size and _same_time(note.modified, status.st_mtime_ns):
                return note
        return None

    def _match_by_checksum(self, name: str, status: os.stat_result) -> Note | None:
        candidates = [
            note
            for note in self.notes.get(name, ())
            if note.checksum and note.size in (status.st_size, UNKNOWN)
        ]
        if not candidates:
            return None
        found = checksum_of(self.root / name)
        for note in reversed(candidates):
            if note.checksum == found:
                return note
        return None

    def renew(self, file: Examined) -> None:
        """Notes the size and time of a file that was found right, so that it is not read again."""
        if file.note:
            notes = [file.note]
        else:
            notes = self.notes.get(file.name, [Note(file.name, checksum="")])
        size = file.status.st_size
        modified = file.status.st_mtime_ns
        self.notes[file.name] = [note._replace(size=size, modified=modified) for note in notes]

    def noted(self, inputs: Iterable[str]) -> list[str]:
        """Inputs, in the form that the ledger's file holds."""
        return sorted(map(self._noted, inputs))

    def save(self, notes: Iterable[Note]) -> None:
        """Replaces the ledger's file with these notes."""
        rows = (self._format.to_row(note, self.noted(note.inputs)) for note in notes)
        self._format.file.save(rows, **self._format.header(self.weights))

    def gather(self) -> None:
        """Joins what `write_noted` has noted to the ledger's file."""
        self._format.file.gather()
