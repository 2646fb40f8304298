"""Which files in another program's cache we wrote, and from what.

Its names do not cover the weights, and sometimes not the caption. So each file is noted, before it
gets its name, with its size, its modification time and a hash of all that decided its values.
"""

import json
import os
import threading
from pathlib import Path

from flux2_te.errors import Flux2TEError
from flux2_te.outputs.atomic import PendingFile, naming_errors

JOURNAL_VERSION = 1


class Journal:
    def __init__(self, root: Path, tool: str) -> None:
        self._root, self._path = root, root / f".flux2-te-{tool}.jsonl"
        self._lock = threading.Lock()
        self.weights: dict[str, str] = {}  # the files' stamp -> their digest
        self.ours: dict[str, str] = {}  # name -> key, of the files that are still as we left them
        self._lines: dict[str, bytes] = {}
        if self._path.exists():
            self._read()

    def _read(self) -> None:
        with naming_errors(self._path):
            first, *lines = self._path.read_bytes().split(b"\n")
        try:
            header = json.loads(first)
            if header["format_version"] > JOURNAL_VERSION:
                raise Flux2TEError(f"{self._path} is from a later flux2-te; upgrade to read it")
            self.weights = dict(header["weights"])
        except (ValueError, KeyError, TypeError):
            raise Flux2TEError(f"{self._path} is not a journal that flux2-te wrote") from None
        for line in lines:
            try:
                name, key, size, modified = json.loads(line)
                status = (self._root / name).stat()
            except (ValueError, TypeError, OSError):
                continue  # a line cut by a kill, or a file that is gone
            inside = not Path(name).is_absolute() and ".." not in Path(name).parts
            if inside and (status.st_size, status.st_mtime_ns) == (size, modified):
                self.ours[name], self._lines[name] = key, line

    def save(self) -> None:
        """Writes it anew, without the files that are no longer ours."""
        header = json.dumps({"format_version": JOURNAL_VERSION, "weights": self.weights}).encode()
        with naming_errors(self._path), PendingFile(self._path) as pending:
            pending.file.write(b"\n".join([header, *self._lines.values()]))

    def write(self, name: str, key: str, parts: list[bytes | memoryview]) -> None:
        path = self._root / name
        with naming_errors(path), PendingFile(path) as pending:
            pending.file.writelines(parts)
            pending.file.flush()
            os.fsync(pending.file.fileno())  # a network disk settles the time only now
            status = os.fstat(pending.file.fileno())
            line = json.dumps([name, key, status.st_size, status.st_mtime_ns])
            with self._lock, self._path.open("ab") as journal:
                journal.write(b"\n" + line.encode())

    def delete(self, name: str) -> None:
        with naming_errors(self._root / name):
            (self._root / name).unlink()
        del self.ours[name], self._lines[name]
