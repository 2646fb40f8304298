"""A ledger's record, and the rows that hold it on the disk. docs/formats.md describes them."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from flux2_te.outputs.paged import Paged

UNKNOWN = -1

# Gives the absolute path of an input as a row holds it, or None if that names no file.
Locate = Callable[[str], str | None]


class Note(NamedTuple):
    """One file that we wrote."""

    name: str  # from the ledger's folder
    checksum: str  # empty for a file that was written before there were checksums
    size: int = UNKNOWN
    modified: int = UNKNOWN  # in nanoseconds
    key: str = ""  # a hash of all that decided its values, where its name is not one
    inputs: frozenset[str] = frozenset()  # that need this file, by their absolute paths


class ChecksumListFormat:
    """A dataset folder's ledger. The folder's own record has the weights and the inputs."""

    VERSION = 2

    def __init__(self, root: Path) -> None:
        self.file = Paged(root / ".flux2-te-sums.jsonl", self.VERSION)

    def header(self, weights: dict[str, str]) -> dict[str, object]:
        return {}

    def to_row(self, note: Note, inputs: Sequence[str]) -> list[object]:
        return [note.name, note.checksum, note.size, note.modified]

    def from_row(self, row: list[Any], locate: Locate) -> Note | None:
        """Version 1 has no size and no time."""
        if list(map(type, row)) not in ([str, str, int, int], [str, str]):
            return None
        return Note(*row)


class JournalFormat:
    """The ledger of a tool's cache."""

    VERSION = 3

    def __init__(self, root: Path, tool: str) -> None:
        self.file = Paged(root / f".flux2-te-{tool}.jsonl", self.VERSION)

    def header(self, weights: dict[str, str]) -> dict[str, object]:
        return {"weights": weights}

    def to_row(self, note: Note, inputs: Sequence[str]) -> list[object]:
        return [note.name, note.key, note.size, note.modified, note.checksum, inputs]

    def from_row(self, row: list[Any], locate: Locate) -> Note | None:
        """Version 1 has no checksum and no inputs, and version 2 has one input as text."""
        if len(row) in (4, 5):
            row = [*row, "", ""][:6]
        try:
            name, key, size, modified, checksum, stored_inputs = row
            if isinstance(stored_inputs, str):
                stored_inputs = [stored_inputs]
            inputs = frozenset(filter(None, map(locate, stored_inputs)))
            return Note(name, checksum, size, int(modified), key, inputs)
        except (ValueError, TypeError, OverflowError, OSError):
            return None


def format_of(root: Path, tool: str | None) -> ChecksumListFormat | JournalFormat:
    """The format of the ledger of `tool`'s cache in `root`, or with no tool of a dataset folder."""
    if tool is None:
        return ChecksumListFormat(root)
    return JournalFormat(root, tool)
